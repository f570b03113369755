"""Several calls of a model: checking them before anything is compiled, and making them."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace

from xdsl.dialects.builtin import ModuleOp

from meshloom.core.binding import bind_symbols
from meshloom.core.convention import ByInput, listed_calls
from meshloom.core.errors import Error, ExecutionError
from meshloom.core.executable import Executable
from meshloom.core.sizes import format_shape, substitute
from meshloom.dialects.relax.function import entry_function, parameters
from meshloom.dialects.relax.types import spec_of
from meshloom.frontends.imported import Imported
from meshloom.runtime.arrays import Array, numpy_dtype, to_numpy
from meshloom.runtime.session.options import SessionChoice
from meshloom.runtime.session.session import open_session
from meshloom.runtime.session.signature import FailedCheckError
from meshloom.runtime.weights.checkpoint import Weights


def flat_calls(imported: Imported, calls: object, argument: str) -> list[list[Array]]:
    """Each call is a tuple or list of arguments, a mapping of them by name, or a single one."""
    found = []
    for number, call in enumerate(listed_calls(calls, argument)):
        try:
            found.append(_flat(imported, call))
        except Error as error:
            raise ExecutionError(f"{argument}[{number}]: {error}") from None
    return found


def _flat(imported: Imported, call: object) -> list[Array]:
    names = {parameter.name for parameter in imported.convention.parameters}
    if isinstance(call, ByInput):
        if call.keys() != set(inputs := imported.convention.inputs):
            raise ExecutionError(
                f"it has ({', '.join(call)}), but the inputs are ({', '.join(inputs)})"
            )
        given = [call[name] for name in inputs]
    elif isinstance(call, Mapping) and call.keys() <= names:
        given = imported.flatten((), call)
    else:
        given = imported.flatten(call if isinstance(call, tuple | list) else (call,), {})
    check_inputs(imported.module, arrays := list(map(to_numpy, given)))
    return arrays


def check_inputs(module: ModuleOp, arrays: Sequence[Array]) -> None:
    ports = [p for p in parameters(entry_function(module)) if p.role == "input"]
    triples = [(p.name, spec_of(p.value), x) for p, x in zip(ports, arrays, strict=True)]
    sizes = bind_symbols(
        pair for _, spec, array in triples for pair in zip(spec.shape, array.shape, strict=False)
    )
    for name, (shape, dtype), array in triples:
        if array.dtype != numpy_dtype(dtype):
            raise ExecutionError(
                f'the input "{name}" must be {dtype.library_name}, not {array.dtype}'
            )
        if tuple(substitute(size, sizes) for size in shape) != array.shape:
            raise ExecutionError(
                f'the input "{name}" must have shape {format_shape(shape)}, '
                f"not {format_shape(array.shape)}"
            )


def results_of(
    executable: Executable,
    weights: Weights,
    session: SessionChoice,
    calls: Sequence[Sequence[Array]],
) -> tuple[list[list[Array]], str | None]:
    """From zeroed state. The program is loaded only for as long as that takes.

    An overflow or a division by zero gives its message, beside the results that it led to.
    """
    fault = None
    while True:
        try:
            with closing(open_session(executable, weights, session)) as opened:
                return [opened.call(inputs) for inputs in calls], fault
        except FailedCheckError as error:
            if not any(str(error) in port.faults for port in executable.checks):
                raise
            unchecked = tuple(replace(port, faults=()) for port in executable.checks)
            executable, fault = replace(executable, checks=unchecked), str(error)
