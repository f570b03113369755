"""Fusing a large matmul with all that reads its result, until only small tensors are left."""

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from meshloom.core.sizes import product
from meshloom.dialects.relax.function import is_overwritten
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.rewriting import Kernels
from meshloom.dialects.tir.kernel import Kernel
from meshloom.passes.analysis.attention import Attention
from meshloom.passes.analysis.nests import nests
from meshloom.passes.analysis.streaming import expected
from meshloom.passes.analysis.structure import matmuls
from meshloom.passes.fusion.groups import Call, composed, ends_of, replace_group

_LARGE = 1 << 18
"""The elements from which a matmul's result is worth not holding."""

_MOST_CALLS = 24


def _elements(value: SSAValue) -> int:
    return expected(product(spec_of(value).shape))


def is_large(value: SSAValue) -> bool:
    return _elements(value) >= _LARGE


def has_matmul(kernel: Kernel) -> bool:
    return kernel.is_flat and any(map(matmuls, nests(kernel)))


def _readers(seed: Call, kernels: Kernels) -> set[Operation] | None:
    """With the seed. Most groups fail here, before a walk to a reader in a far backward pass."""
    least = _elements(seed.results[0]) * 3 // 4
    waiting = [use.operation for use in seed.results[0].uses]
    found: set[Operation] = {seed}
    for op in waiting:
        if op not in found:
            if not isinstance(op, Call) or len(found) == _MOST_CALLS:
                return None
            found.add(op)
            large = [] if has_matmul(kernels.of(op)) else op.results
            waiting += [use.operation for v in large if _elements(v) >= least for use in v.uses]
    return found


def stream_group(seed: Call, kernels: Kernels) -> list[Call] | None:
    """The calls that read the result or something as large that is made from it, and those that
    lie between them, in order. A second matmul ends a path.
    """
    if (members := _readers(seed, kernels)) is None:
        return None
    later: dict[Operation, None] = {seed: None}
    op: Operation | None = seed
    waiting = members - {seed}
    while waiting and op and (op := op.next_op):
        waiting.discard(op)
        if any(value.owner in later for value in op.operands):
            later[op] = None
    for op in reversed(later):
        if op in members:
            members.update(
                v.owner for v in op.operands if isinstance(v.owner, Operation) and v.owner in later
            )
    calls = [op for op in later if op in members and isinstance(op, Call)]
    if not 1 < len(calls) == len(members) <= _MOST_CALLS:
        return None
    # All of them, and what reads them on the way, will run where the last one does.
    is_movable = not any(
        is_overwritten(value) for op in later for value in (*op.operands, *op.results)
    )
    return calls if is_movable and all(kernels.of(call).is_flat for call in calls) else None


def _fuse(calls: list[Call], kernels: Kernels) -> None:
    inputs, outputs = ends_of(calls)
    kernel, _ = composed(calls, list(map(kernels.of, calls)), inputs, outputs)
    found, scores = nests(kernel), _elements(calls[0].results[0])
    held = (nest.buffer for nest in found if not Attention.match(nest))
    is_lean = all(4 * expected(product(buffer.shape)) <= scores for buffer in held)
    if outputs and is_lean and any(map(Attention.match, found)):
        replace_group(calls, kernel, inputs, outputs, kernels)


def fuse_streams(function: func.FuncOp, kernels: Kernels) -> None:
    """So attention holds no scores however it is spelled, and a loss holds no logits."""
    for op in list(function.body.block.ops):
        if not (op.parent and isinstance(op, CallTIROp) and len(op.outputs) == 1):
            continue
        is_seed = is_large(op.outputs[0]) and has_matmul(kernels.of(op))
        if is_seed and (calls := stream_group(op, kernels)):
            _fuse(calls, kernels)
