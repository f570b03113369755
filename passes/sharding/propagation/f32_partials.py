"""The type of partial results: the user's choice, or else not f16, in which a worker's share can
overflow though the total fits.
"""

from collections.abc import Set
from dataclasses import dataclass, replace

from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from meshloom.core.dtypes import DType
from meshloom.core.placement import Partial
from meshloom.dialects.relax.marks import partial_sums_of
from meshloom.dialects.relax.operator import TensorOp
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.rewriting import Kernels, kernel_name
from meshloom.dialects.tir.kernel import Block, Kernel, map_blocks
from meshloom.dialects.tir.terms import Apply, Load, Term, cast, transform
from meshloom.passes.precision.retyping import retyped
from meshloom.passes.sharding.propagation.graph import Node
from meshloom.passes.sharding.strategy import Strategy


def needs_other_type(node: Node, strategy: Strategy) -> bool:
    """Whether dividing its reduction leaves a partial sum or product in a type that is unwanted."""
    if not (strategy.reducing and node.kernel):
        return False
    partial = [*strategy.exchanges]
    for buffer, entry in zip(node.kernel.outputs, strategy.results, strict=True):
        partial += [(buffer, entry.reduction)] if isinstance(entry, Partial) else []
    types = {buffer.dtype for buffer, reduction in partial if reduction in ("sum", "prod")}
    if (chosen := partial_sums_of(node.op)) and not strategy.exchanges:
        return any(dtype.is_float and dtype is not chosen for dtype in types)
    return DType.F16 in types


def _unrounded(kernel: Kernel) -> Kernel:
    """The kernel with f32 in place of its 16-bit outputs and scratch."""
    narrow = (b for b in (*kernel.outputs, *kernel.scratch) if b not in kernel.inputs)
    wide = {b: replace(b, dtype=DType.F32) for b in narrow if b.dtype.is_narrow}

    def read(term: Term) -> Term:
        if isinstance(term, Load) and term.buffer in wide:
            return cast(wide[term.buffer][term.index], term.dtype)
        return term

    def write(block: Block) -> Block:
        value = transform(block.value, read)
        index = tuple(transform(e, read) if isinstance(e, Term) else e for e in block.target.index)
        if block.buffer in wide:
            exact = value.args[0] if isinstance(value, Apply) and value.op == "cast" else value
            value = cast(exact, DType.F32)
        return replace(block, target=wide.get(block.buffer, block.buffer)[index], value=value)

    outputs, scratch = (
        tuple(wide.get(b, b) for b in side) for side in (kernel.outputs, kernel.scratch)
    )
    return Kernel(kernel.inputs, outputs, map_blocks(kernel.body, write), scratch)


@dataclass
class RoundAfterwards(RewritePattern):
    """The op gives f32 or the chosen type, and a cast, which no partial result passes, follows."""

    kernels: Kernels
    ops: Set[Operation]

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: TensorOp | CallTIROp, rewriter: PatternRewriter) -> None:
        if op not in self.ops:
            return
        kernel = _unrounded(self.kernels.of(op))
        if chosen := partial_sums_of(op):
            outputs = [chosen if b.dtype.is_float else b.dtype for b in kernel.outputs]
            kernel = retyped(kernel, [buffer.dtype for buffer in kernel.inputs], outputs)
        call = rewriter.insert(self.kernels.call(kernel_name(op), kernel, op.operands))
        call.attributes |= op.attributes
        results: list[SSAValue] = []
        for old, new in zip(op.results, call.outputs, strict=True):
            if old.type != new.type:
                rounding = self.kernels.call_operator("cast", new, dtype=spec_of(old).dtype)
                (new,) = rewriter.insert(rounding).outputs
            results.append(new)
        rewriter.replace(op, [], results)
