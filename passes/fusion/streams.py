"""Fusing a large matmul with all that reads its result, until only small tensors are left."""

from dataclasses import replace

from xdsl.dialects import func
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from meshloom.core.naming import Namer
from meshloom.core.sizes import product
from meshloom.dialects.locations import fused_location
from meshloom.dialects.relax.function import is_overwritten
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.rewriting import Kernels
from meshloom.dialects.tir.kernel import Kernel, Statement
from meshloom.dialects.tir.terms import Buffer
from meshloom.passes.analysis.attention import Attention
from meshloom.passes.analysis.nests import nests
from meshloom.passes.analysis.streaming import expected
from meshloom.passes.analysis.structure import matmuls
from meshloom.passes.fusion.merge import fused_name

_LARGE = 1 << 18
"""The elements from which a matmul's result is worth not holding."""

_MOST_CALLS = 24


def _elements(value: SSAValue) -> int:
    return expected(product(spec_of(value).shape))


def _has_matmul(kernel: Kernel) -> bool:
    return kernel.is_flat and any(map(matmuls, nests(kernel)))


def _group(seed: CallTIROp, kernels: Kernels) -> list[CallTIROp] | None:
    """The calls that read the result or something as large that is made from it, and those that
    lie between them, in order. A second matmul ends a path.
    """
    least = _elements(seed.outputs[0]) * 3 // 4
    waiting = {use.operation for use in seed.outputs[0].uses}
    members: set[Operation] = {seed}
    later: dict[Operation, None] = {seed: None}
    op: Operation | None = seed
    while waiting and op and (op := op.next_op):
        if any(value.owner in later for value in op.operands):
            later[op] = None
        if op in waiting:
            if not isinstance(op, CallTIROp) or len(members) == _MOST_CALLS:
                return None
            waiting.remove(op)
            members.add(op)
            large = [] if _has_matmul(kernels.of(op)) else op.outputs
            waiting |= {u.operation for v in large if _elements(v) >= least for u in v.uses}
    for op in reversed(later):
        if op in members:
            members.update(
                v.owner for v in op.operands if isinstance(v.owner, Operation) and v.owner in later
            )
    calls = [op for op in later if op in members and isinstance(op, CallTIROp)]
    # All of them, and what reads them on the way, will run where the last one does.
    is_movable = not any(
        is_overwritten(value) for op in later for value in (*op.operands, *op.results)
    )
    is_flat = all(kernels.of(call).is_flat for call in calls)
    return (
        calls if 1 < len(calls) == len(members) <= _MOST_CALLS and is_movable and is_flat else None
    )


def _composed(
    calls: list[CallTIROp], inputs: list[SSAValue], outputs: list[SSAValue], kernels: Kernels
) -> Kernel:
    name, wired = Namer(), dict[SSAValue, Buffer]()
    body, scratch = list[Statement](), list[Buffer]()
    for call in calls:
        kernel = kernels.of(call)
        ends = dict(zip(kernel.parameters, (*call.inputs, *call.outputs), strict=True))
        for buffer, value in ends.items():
            if value not in wired:
                wired[value] = replace(buffer, name=name(buffer.name))
        own = {buffer: replace(buffer, name=name(buffer.name)) for buffer in kernel.scratch}
        body += kernel.with_buffers(own | {b: wired[value] for b, value in ends.items()}).body
        scratch += [*own.values(), *(wired[v] for v in call.outputs if v not in outputs)]
    given, made = (tuple(wired[value] for value in values) for values in (inputs, outputs))
    return Kernel(given, made, tuple(body), tuple(scratch))


def _fuse(block: Block, calls: list[CallTIROp], kernels: Kernels) -> None:
    made = [value for call in calls for value in call.outputs]
    inputs = list(dict.fromkeys(v for call in calls for v in call.inputs if v not in made))
    outputs: list[SSAValue] = [v for v in made if any(use.operation not in calls for use in v.uses)]
    found = nests(kernel := _composed(calls, inputs, outputs, kernels))
    held = (nest.buffer for nest in found if not Attention.match(nest))
    is_lean = all(4 * expected(product(b.shape)) <= _elements(made[0]) for b in held)
    if not (outputs and is_lean and any(map(Attention.match, found))):
        return
    fused = kernels.call(fused_name(calls), kernel, inputs)
    fused.location = fused_location(calls) or calls[-1].location
    Rewriter.insert_op(fused, InsertPoint.after(calls[-1]))
    readers: dict[Operation, None] = dict.fromkeys(calls)
    op: Operation | None = calls[0]
    while op and (op := op.next_op) is not fused:
        if op and any(value.owner in readers for value in op.operands):
            readers[op] = None
    for reader in reversed([each for each in readers if each not in calls]):
        block.detach_op(reader)
        Rewriter.insert_op(reader, InsertPoint.after(fused))
    for old, new in zip(outputs, fused.outputs, strict=True):
        new.name_hint = old.name_hint
        old.replace_all_uses_with(new)
    for call in reversed(calls):
        Rewriter.erase_op(call)


def fuse_streams(function: func.FuncOp, kernels: Kernels) -> None:
    """So attention holds no scores however it is spelled, and a loss holds no logits."""
    for op in list(function.body.block.ops):
        if not (op.parent and isinstance(op, CallTIROp) and len(op.outputs) == 1):
            continue
        is_seed = _elements(op.outputs[0]) >= _LARGE and _has_matmul(kernels.of(op))
        if is_seed and (calls := _group(op, kernels)):
            _fuse(function.body.block, calls, kernels)
