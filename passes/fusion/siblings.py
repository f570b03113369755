"""Merging the matmuls that share an input."""

from dataclasses import dataclass
from itertools import accumulate

from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from meshloom.core.sizes import Size
from meshloom.dialects.locations import fused_location
from meshloom.dialects.recipes import held_share
from meshloom.dialects.relax.function import is_overwritten
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.rewriting import Kernels
from meshloom.passes.buffers.load_steps import is_stored_once
from meshloom.passes.fusion.columns import Columnwise, columnwise, to_front


@dataclass
class MergeSiblingMatmuls(RewritePattern):
    """Matmuls of one input with several weights become one, with the weights stacked at load.

    Their kernels must be the same but for the columns, so their weights have one encoding, in any
    layout. If each has a bias, those are stacked too, so that they stay the matmul's epilogue.
    """

    kernels: Kernels
    weights: set[SSAValue]
    order: dict[Operation, int]

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: CallTIROp, rewriter: PatternRewriter) -> None:
        if (kind := self._kind(op, is_matmul=True)) is None:
            return
        x = op.inputs[0]
        siblings = [
            user
            for use in x.uses
            if isinstance(user := use.operation, CallTIROp) and use.index == 0
            if self._kind(user, is_matmul=True) == kind
        ]
        if len(siblings) < 2 or is_overwritten(x):
            return
        siblings.sort(key=self.order.__getitem__)
        replaced, whole = siblings, self._merged(siblings, x, rewriter)
        whole.location = fused_location(siblings) or whole.location
        users = (each.outputs[0].get_user_of_unique_use() for each in siblings)
        biases = [user for user in users if isinstance(user, CallTIROp)]
        kinds = {self._kind(each, is_matmul=False) for each in biases}
        if len(biases) == len(siblings) and len(kinds) == 1 and None not in kinds:
            replaced, whole = biases, self._merged(biases, whole.outputs[0], rewriter)
        shapes = [spec_of(each.outputs[0]).shape for each in replaced]
        starts: list[Size] = [0, *accumulate(shape[-1] for shape in shapes)]
        parts = [
            self.kernels.call_operator("slice", *whole.outputs, shape=s, axis=-1, start=at)
            for s, at in zip(shapes, starts, strict=False)
        ]
        rewriter.insert(parts)
        for old, part in zip(replaced, parts, strict=True):
            rewriter.replace(old, [], part.outputs)
        for old in siblings if replaced is biases else ():
            rewriter.erase(old)

    def _kind(self, op: CallTIROp, is_matmul: bool) -> object | None:
        """What calls must share to merge. A matmul sums over its first operand, and an epilogue
        takes that a column at a time. The other operands are weights with columns.
        """
        weights = op.inputs[1:]
        if not (weights and all(is_stored_once(value, self.weights) for value in weights)):
            return None
        if (found := columnwise(self.kernels.of(op))) is None or None in found.dims[1:]:
            return None
        reduces = any(block.reduce for block in found.kernel.blocks)
        first = None if is_matmul else len(spec_of(op.inputs[0]).shape) - 1
        fits = reduces == is_matmul and found.dims[0] == first
        return (found.form, tuple(map(held_share, weights))) if fits else None

    def _merged(self, calls: list[CallTIROp], x: SSAValue, rewriter: PatternRewriter) -> CallTIROp:
        forms: list[Columnwise] = list(
            filter(None, (columnwise(self.kernels.of(c)) for c in calls))
        )

        def loaded(name: str, *inputs: SSAValue, **options: object) -> SSAValue:
            (weight,) = rewriter.insert(
                self.kernels.call_operator(name, *inputs, **options)
            ).outputs
            self.weights.add(weight)
            return weight

        def columns_first(weight: SSAValue, dim: int | None) -> SSAValue:
            order = to_front(len(spec_of(weight).shape), dim or 0)
            return loaded("transpose", weight, order=order) if dim else weight

        def stacked(n: int) -> SSAValue:
            parts = (
                columns_first(c.inputs[n], f.dims[n]) for c, f in zip(calls, forms, strict=True)
            )
            return loaded("concat", *parts, axis=0)

        weights = list(map(stacked, range(1, len(calls[0].inputs))))
        kernel = forms[0].of_width(spec_of(weights[0]).shape[0])
        return rewriter.insert(self.kernels.call(calls[0].kernel_name, kernel, [x, *weights]))
