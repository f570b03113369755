"""The type of partial results: the user's choice, or else f32.

In a 16-bit float a worker's share would be rounded, or overflow, though the total is exact.
"""

from collections.abc import Set
from dataclasses import dataclass

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from meshloom.core.dtypes import DType
from meshloom.core.placement import Partial
from meshloom.dialects.relax.marks import NARROWED, partial_sums_of
from meshloom.dialects.relax.operator import TensorOp, build
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.rewriting import Kernels, kernel_name
from meshloom.passes.precision.retyping import retyped, unrounded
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
    return any(dtype.is_narrow for dtype in types)


@dataclass
class RoundAfterwards(RewritePattern):
    """The op gives f32 or the chosen type, and a cast, which no partial result passes, follows."""

    kernels: Kernels
    ops: Set[Operation]

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: TensorOp | CallTIROp, rewriter: PatternRewriter) -> None:
        if op not in self.ops:
            return
        chosen, wide = partial_sums_of(op), rewriter.insert(self._widened(op))
        wide.attributes |= op.attributes
        narrowed = wide.attributes.pop(NARROWED, None)
        if chosen is DType.F16:
            wide.attributes[NARROWED] = StringAttr(f"a partial sum of {kernel_name(op)}")
        results: list[SSAValue] = []
        for old, new in zip(op.results, wide.results, strict=True):
            if old.type != new.type:
                rounding = self.kernels.call_operator("cast", new, dtype=spec_of(old).dtype)
                rounding.attributes |= {NARROWED: narrowed} if narrowed else {}
                (new,) = rewriter.insert(rounding).outputs
            results.append(new)
        rewriter.replace(op, [], results)

    def _widened(self, op: TensorOp | CallTIROp) -> Operation:
        chosen = partial_sums_of(op)
        if isinstance(op, TensorOp) and op.OPERATOR.name in ("linear", "matmul", "routed_matmul"):
            options = op.options | {"dtype": chosen or DType.F32}
            return build(op.OPERATOR.name, *op.inputs, **options)
        kernel = unrounded(self.kernels.of(op))
        if chosen:
            outputs = [chosen if b.dtype.is_float else b.dtype for b in kernel.outputs]
            kernel = retyped(kernel, [buffer.dtype for buffer in kernel.inputs], outputs)
        return self.kernels.call(kernel_name(op), kernel, op.operands)
