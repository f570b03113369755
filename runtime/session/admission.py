"""Checking that the workers can run a program, or a call, before it is sent to them."""

from collections.abc import Mapping

from meshloom.core.errors import ExecutionError
from meshloom.core.executable import Collective, Executable
from meshloom.runtime.session.capacity import results_shortfall, shortfall
from meshloom.runtime.session.signature import Signature, check_addressable
from meshloom.runtime.targets.devices import check_gpu
from meshloom.runtime.weights.checkpoint import Weights
from meshloom.runtime.weights.loader import check_weights


def check_program(executable: Executable, weights: Weights, gpus: Mapping[int, int | None]) -> None:
    check_addressable(executable, {})
    check_weights(executable, weights, list(gpus))
    for gpu in dict.fromkeys(gpus.values()):
        if gpu is not None:
            check_gpu(executable, gpu)
    if lack := shortfall(executable, dict.fromkeys(executable.symbols, 1), gpus):
        raise ExecutionError(f"the program does not fit: {lack}")


def operations_needed(executable: Executable) -> list[str]:
    """Workers that never exchange anything are spared the start of a back end."""
    kinds = [step.kind for step in executable.steps if isinstance(step, Collective)]
    kinds = ["send" if kind == "halo_exchange" else kind for kind in kinds]
    # A loop may send a result from one stage to another.
    return list(dict.fromkeys(kinds + ["send"] * (len(executable.stages) > 1)))


def checked_signature(
    executable: Executable, gpus: Mapping[int, int | None], shapes: tuple[tuple[int, ...], ...]
) -> Signature:
    signature = Signature(executable, shapes)
    symbols = dict(signature.symbols)
    if lack := shortfall(executable, symbols, gpus) or results_shortfall(executable, symbols, gpus):
        sizes = ", ".join(f"{name} = {value}" for name, value in signature.symbols)
        call = f"a call with {sizes}" if sizes else "the call"
        raise ExecutionError(f"{call} does not fit: {lack}\n  use smaller inputs, or more devices")
    return signature
