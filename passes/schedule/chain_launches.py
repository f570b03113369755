"""Letting each launch start while the one before it ends."""

from collections.abc import Set
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import (
    PatternRewriter,
    PatternRewriteWalker,
    RewritePattern,
    op_type_rewrite_pattern,
)
from xdsl.rewriter import InsertPoint

from meshloom.core.sizes import evaluate
from meshloom.dialects import tile
from meshloom.dialects.relax.function import graph_functions, role_of
from meshloom.dialects.relax.ops import CallTIROp

_EARLY_BYTES_A_WARP = 8192
"""What is loaded early waits in registers, and this is a quarter of them."""


def _weights(module: ModuleOp) -> set[SSAValue]:
    """The parameters of kernels for which every call passes a weight."""
    kernels = {op.sym_name.data: op for op in module.ops if isinstance(op, tile.KernelOp)}
    ops = (op for function in graph_functions(module) for op in function.body.block.ops)
    calls = (op for op in ops if isinstance(op, CallTIROp) and op.kernel_name in kernels)
    weights, others = set[SSAValue](), set[SSAValue]()
    for call in calls:
        for parameter, value in zip(kernels[call.kernel_name].inputs, call.inputs, strict=True):
            (weights if role_of(value) == "weight" else others).add(parameter)
    return weights - others


def _touches_memory(op: Operation) -> bool:
    return any(isinstance(inner, tile.MEMORY_OPS) for inner in op.walk())


def _early(block: Block, weights: Set[SSAValue], budget: int) -> list[Operation]:
    """Loads of weights at addresses that no memory decides, and the ops that give those."""
    needs: dict[Operation, set[Operation]] = {}
    chosen: set[Operation] = set()
    for op in block.ops:
        sources = [value.owner for value in op.operands if value.owner.parent is block]
        if op.regions or not all(source in needs for source in sources):
            continue
        needed = {op}.union(*(needs[source] for source in sources if isinstance(source, Operation)))
        if not _touches_memory(op):
            needs[op] = needed
        elif isinstance(op, tile.LoadOp) and op.args[0] in weights:
            nbytes = evaluate(op.spec.nbytes, {})
            if nbytes <= budget:
                chosen |= needed
                budget -= nbytes
    return [op for op in block.ops if op in chosen]


@dataclass
class WaitAfterWeights(RewritePattern):
    weights: Set[SSAValue]

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: tile.LaunchOp, rewriter: PatternRewriter) -> None:
        if not op.is_dependent:
            self._chain(op.body.block, op.grid.data.warps * _EARLY_BYTES_A_WARP, rewriter)

    def _chain(self, block: Block, budget: int, rewriter: PatternRewriter) -> None:
        touching = list(filter(_touches_memory, block.ops))
        if touching and all(isinstance(op, tile.IfOp) for op in touching):
            for branch in touching:
                self._chain(branch.regions[0].block, budget, rewriter)
            # The next launch relies on this one to end after the last, in every program.
            rewriter.insert(tile.WaitOp([], None), InsertPoint.at_end(block))
            return
        early = _early(block, self.weights, budget)
        for op in early:
            block.detach_op(op)
        rewriter.insert([*early, tile.WaitOp([], None)], InsertPoint.at_start(block))


@dataclass(frozen=True)
class ChainLaunches(ModulePass):
    """Gives each `tile.launch` a `tile.wait`, for cards with dependent launch.

    Only loads of weights come before it, because no launch writes those. Every other read, and
    every write, waits: the launch before may still be using the same part of the arena.
    """

    name = "chain-launches"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        walker = PatternRewriteWalker(WaitAfterWeights(_weights(op)), apply_recursively=False)
        for kernel in op.ops:
            if isinstance(kernel, tile.KernelOp):
                walker.rewrite_region(kernel.body)
