"""Keeping partial results out of f16, where a worker's share can overflow though the total fits."""

from collections.abc import Set
from dataclasses import dataclass, replace

from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from meshloom.core.dtypes import DType
from meshloom.core.placement import Partial
from meshloom.dialects.relax.operator import TensorOp
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.rewriting import Kernels, kernel_name
from meshloom.dialects.tir.kernel import Block, Kernel
from meshloom.dialects.tir.terms import Apply, Load, Term, cast, transform
from meshloom.passes.sharding.axis_graph import Way
from meshloom.passes.sharding.graph import Node


def can_overflow(node: Node, way: Way) -> bool:
    """Whether dividing its reduction leaves a partial sum or product in f16."""
    return bool(way.axes) and any(
        entry in (Partial("sum"), Partial("prod")) and spec_of(value).dtype is DType.F16
        for value, entry in zip(node.results, way.results, strict=True)
    )


def _unrounded(kernel: Kernel) -> Kernel:
    """The kernel with f32 in place of its f16 outputs."""
    wide = {b: replace(b, dtype=DType.F32) for b in kernel.outputs if b.dtype is DType.F16}

    def read(term: Term) -> Term:
        if isinstance(term, Load) and term.buffer in wide:
            return cast(wide[term.buffer][term.index], DType.F16)
        return term

    def write(block: Block) -> Block:
        value = transform(block.value, read)
        if block.buffer not in wide:
            return replace(block, value=value)
        exact = value.args[0] if isinstance(value, Apply) and value.op == "cast" else value
        target = wide[block.buffer][block.target.index]
        return replace(block, target=target, value=cast(exact, DType.F32))

    outputs = tuple(wide.get(buffer, buffer) for buffer in kernel.outputs)
    return replace(kernel, outputs=outputs, body=tuple(map(write, kernel.blocks)))


@dataclass
class RoundAfterwards(RewritePattern):
    """The op gives f32, and a cast, which no partial result passes, rounds it."""

    kernels: Kernels
    ops: Set[Operation]

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: TensorOp | CallTIROp, rewriter: PatternRewriter) -> None:
        if op not in self.ops:
            return
        kernel = _unrounded(self.kernels.of(op))
        call = rewriter.insert(self.kernels.call(kernel_name(op), kernel, op.operands))
        results: list[SSAValue] = []
        for old, new in zip(op.results, call.outputs, strict=True):
            if old.type != new.type:
                rounding = self.kernels.call_operator("cast", new, dtype=DType.F16)
                (new,) = rewriter.insert(rounding).outputs
            results.append(new)
        rewriter.replace(op, [], results)
