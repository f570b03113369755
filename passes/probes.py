"""Following a model's values through the passes, and making some of them extra results."""

from collections.abc import Iterable, Iterator, Set
from typing import NamedTuple

from xdsl.dialects.builtin import ArrayAttr, FusedLoc, IntAttr, ModuleOp
from xdsl.ir import Operation, SSAValue

from meshloom.dialects.dist import ReshardOp
from meshloom.dialects.relax.function import (
    entry_function,
    is_overwritten,
    result_attributes,
    return_op,
    update_signature,
)
from meshloom.dialects.relax.operator import TensorOp
from meshloom.dialects.relax.ops import KernelCallOp
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.rewriting import kernel_name
from meshloom.dialects.stages import PORT, entry_functions, integer, stage_functions


class ProbePoint(NamedTuple):
    """A result of the op at this position in the entry function, before any pass."""

    position: int
    result: int = 0


def graph_ops(module: ModuleOp) -> list[Operation]:
    return list(entry_function(module).body.block.ops)[:-1]


def numbered(module: ModuleOp) -> ModuleOp:
    """A copy in which each op's location also has its position, which rewrites hand on."""
    module = module.clone()
    for position, op in enumerate(graph_ops(module)):
        own = op.location.locations if isinstance(op.location, FusedLoc) else None
        parts = own if isinstance(own, ArrayAttr) else ArrayAttr([op.location])
        op.location = FusedLoc(parts, IntAttr(position))
    return module


def origin(op: object) -> int | None:
    """The position of the op that this one was made from."""
    location = op.location if isinstance(op, Operation) else None
    number = location.metadata if isinstance(location, FusedLoc) else None
    return number.data if isinstance(number, IntAttr) else None


def is_cast(op: Operation) -> bool:
    return isinstance(op, TensorOp | KernelCallOp) and kernel_name(op) == "cast"


def _survivors(module: ModuleOp, original: list[Operation]) -> dict[ProbePoint, SSAValue]:
    """Of the ops that one has become, the last of its shape has its value. The rest prepare it."""
    found: dict[ProbePoint, SSAValue] = {}
    for op in (op for function in entry_functions(module) for op in function.body.block.ops):
        if (position := origin(op)) is None or any(map(is_overwritten, op.results)):
            continue
        old = original[position]
        if is_cast(op) and not is_cast(old) and origin(op.operands[0].owner) != position:
            continue
        if len(op.results) == len(old.results):
            for index, (before, after) in enumerate(zip(old.results, op.results, strict=True)):
                if spec_of(before).shape == spec_of(after).shape:
                    found[ProbePoint(position, index)] = after
    return found


def _with_reshards(value: SSAValue) -> Iterator[SSAValue]:
    yield value
    for use in value.uses:
        if isinstance(use.operation, ReshardOp):
            yield from _with_reshards(use.operation.result)


def _return_too(module: ModuleOp, values: Iterable[SSAValue]) -> None:
    results = {function: result_attributes(function) for function in entry_functions(module)}
    ports = sum(PORT in attributes for each in results.values() for attributes in each)
    by_block = {function.body.block: function for function in results}
    extra: dict[Operation, list[SSAValue]] = {function: [] for function in results}
    is_pipeline = bool(stage_functions(module))
    for port, value in enumerate(values, ports):
        assert isinstance(value.owner, Operation) and value.owner.parent is not None
        function = by_block[value.owner.parent]
        extra[function].append(value)
        results[function].append({PORT: integer(port)} if is_pipeline else {})
    for function, attributes in results.items():
        return_op(function).operands = [*return_op(function).operands, *extra[function]]
        update_signature(function, None, attributes)


def expose(module: ModuleOp, original: list[Operation], sites: Set[ProbePoint]) -> list[ProbePoint]:
    """Appends results to a `numbered` module, and gives the site of each.

    Types, placements and stages must have been decided, so that they stay the real program's. A
    value is returned as it is placed, and again after each of its reshards.
    """
    found = _survivors(module, original)
    pairs = [(s, v) for s in sorted(sites & found.keys()) for v in _with_reshards(found[s])]
    _return_too(module, (value for _, value in pairs))
    return [site for site, _ in pairs]
