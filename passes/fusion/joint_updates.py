"""Pointwise updates of several states in one pass, and of several tiny ones in one launch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block as Graph
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from meshloom.dialects.dist import TRAINING, expect_local_view
from meshloom.dialects.relax.function import graph_functions
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.rewriting import Kernels, editing_kernels
from meshloom.dialects.tir.kernel import Block, Kernel
from meshloom.dialects.tir.terms import also_storing, reductions
from meshloom.passes.analysis.structure import has_at_most
from meshloom.passes.fusion.groups import composed, ends_of

_TINY = 1 << 13
"""So many elements are one program's work."""


def as_one_nest(kernel: Kernel) -> Block | None:
    """The kernel's blocks, if they update states over the same axes, and each point of those reads
    only its own element of each. Then a tile can go through all the blocks before the next starts.
    """
    blocks = kernel.blocks
    if not (kernel.is_flat and blocks and {b.buffer for b in blocks} <= set(kernel.inputs)):
        return None
    targets = {block.buffer: block.target for block in blocks}
    if len(targets) < len(blocks) or any(
        block.spatial != blocks[0].spatial
        or not block.defines_buffer
        or block.reduce
        or reductions(block.value)
        or any(targets.get(read.buffer, read) is not read for read in block.reads)
        for block in blocks
    ):
        return None
    *earlier, last = blocks
    value = last.value
    for block in reversed(earlier):
        value = also_storing(value, block.target, block.value)
    return replace(last, value=value)


def _is_tiny(call: object, kernels: Kernels) -> bool:
    """An update whose results nothing reads, so that it can move down."""
    if not (isinstance(call, CallTIROp) and call.updated and kernels.is_tir(call)):
        return False
    nest = as_one_nest(kernels.of(call))
    return bool(nest and has_at_most(nest.spatial, _TINY)) and not any(x.uses for x in call.outputs)


def _join(calls: Sequence[CallTIROp], kernels: Kernels) -> None:
    inputs, _ = ends_of(calls)
    states = [call.inputs[position] for call in calls for position in call.updated]
    kernel, _ = composed(calls, list(map(kernels.of, calls)), inputs, states)
    joined = kernels.call(calls[0].kernel_name, kernel, inputs)
    joined.location = calls[-1].location
    Rewriter.insert_op(joined, InsertPoint.after(calls[-1]))
    for call in calls:
        Rewriter.erase_op(call)


def _join_all(graph: Graph, kernels: Kernels, count: int) -> None:
    waiting: dict[Kernel, list[CallTIROp]] = {}
    for op in list(graph.ops):
        if not isinstance(op, CallTIROp):
            continue
        # A call cannot move past an update of what it reads.
        overwritten = {op.inputs[position] for position in op.updated}
        for calls in waiting.values() if overwritten else ():
            calls[:] = [call for call in calls if overwritten.isdisjoint(call.inputs)]
        if _is_tiny(op, kernels):
            (calls := waiting.setdefault(kernels.of(op), [])).append(op)
            if len(calls) == count:
                _join(waiting.pop(kernels.of(op)), kernels)


@dataclass(frozen=True)
class JoinUpdates(ModulePass):
    """In a module with `dist.training`, makes one call of every `count` that update tiny states
    with the same kernel, as an optimiser does for biases and norms.

    Any that are left over stay as they are, so that there is only one more kernel to compile.
    """

    name = "join-updates"
    count: int = 8

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if TRAINING not in op.attributes:
            return
        expect_local_view(op, self.name)
        with editing_kernels(op) as kernels:
            for function in graph_functions(op):
                _join_all(function.body.block, kernels, self.count)
