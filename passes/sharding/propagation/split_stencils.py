"""Splitting a kernel before a block that reads its scratch through a window, for a halo between."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from xdsl.ir import Operation
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from meshloom.core.sizes import Leaf, atoms
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.rewriting import Kernels, kernel_name
from meshloom.dialects.tir.kernel import Kernel
from meshloom.dialects.tir.terms import Term
from meshloom.passes.sharding.axis_graph import strategies
from meshloom.passes.sharding.partials import part_of
from meshloom.passes.sharding.propagation.inference import Inferred
from meshloom.passes.sharding.reshard_steps import sends


@lru_cache(maxsize=1 << 12)
def _halves(kernel: Kernel) -> tuple[Kernel, Kernel] | None:
    """Only where every index is a polynomial, unlike those of a sort's stages."""
    entries = (
        at for block in kernel.blocks for a in (*block.reads, block.target) for at in a.index
    )
    if any(
        isinstance(at, Term) or not all(isinstance(a, Leaf) for a in atoms(at)) for at in entries
    ):
        return None
    written = [block.buffer for block in kernel.blocks]
    for end in range(1, len(written)) if kernel.is_flat and not kernel.is_in_place else ():
        if set(written[:end]).isdisjoint(written[end:]):
            first, second = part_of(kernel, 0, end), part_of(kernel, end, len(written))
            halos = (halo for strategy in strategies(second) for halo in strategy.halos)
            if any(second.inputs[halo.position] in first.outputs for halo in halos):
                return first, second
    return None


def blocked_stencils(inferred: Inferred) -> dict[Operation, tuple[Kernel, Kernel]]:
    """The calls that get an operand resharded, and can be split."""
    return {
        node.op: halves
        for node, needs in inferred.needs.items()
        if isinstance(node.op, CallTIROp) and node.kernel
        if any(
            sends(inferred.layouts[v], need) for v, need in zip(node.operands, needs, strict=True)
        )
        if (halves := _halves(node.kernel))
    }


@dataclass
class SplitStencil(RewritePattern):
    kernels: Kernels
    halves: Mapping[Operation, tuple[Kernel, Kernel]]

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: CallTIROp, rewriter: PatternRewriter) -> None:
        if op not in self.halves:
            return
        kernel = self.kernels.of(op)
        values = dict(zip(kernel.inputs, op.inputs, strict=True))
        for half in self.halves[op]:
            call = self.kernels.call(kernel_name(op), half, [values[b] for b in half.inputs])
            call.attributes |= op.attributes
            values.update(zip(half.outputs, rewriter.insert(call).outputs, strict=True))
        rewriter.replace(op, [], [values[buffer] for buffer in kernel.outputs])
