"""Merging the products that share an input."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from meshloom.core.sizes import Size
from meshloom.dialects.locations import fused_location
from meshloom.dialects.relax.function import is_overwritten
from meshloom.dialects.relax.operator import computes
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.rewriting import Kernels
from meshloom.dialects.tir.kernel import Kernel
from meshloom.passes.buffers.load_steps import is_stored_once
from meshloom.passes.precision.widening import linear_format, quantized_linear


@lru_cache(maxsize=1 << 12)
def _is_linear(kernel: Kernel) -> bool:
    return bool(linear_format(kernel)) or computes(kernel, "linear", dtype=kernel.outputs[0].dtype)


@lru_cache(maxsize=1 << 12)
def _adds_bias(kernel: Kernel) -> bool:
    return computes(kernel, "add") and kernel.inputs[1].shape == kernel.inputs[0].shape[-1:]


@dataclass
class MergeSiblingMatmuls(RewritePattern):
    """Products of one input with several weights become one, with the weights stacked at load.

    If each has a bias, those are stacked too, so that they stay the product's epilogue.
    """

    kernels: Kernels
    weights: set[SSAValue]
    order: dict[Operation, int]

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: CallTIROp, rewriter: PatternRewriter) -> None:
        if not self._qualifies(op):
            return
        x, dtype = op.inputs[0], spec_of(op.outputs[0]).dtype
        format = linear_format(self.kernels.of(op))
        siblings = [
            user
            for use in x.uses
            if isinstance(user := use.operation, CallTIROp) and use.index == 0
            if self._qualifies(user) and self._kind(user) == self._kind(op)
        ]
        if len(siblings) < 2 or is_overwritten(x):
            return
        siblings.sort(key=self.order.__getitem__)

        def call(name: str, *inputs: SSAValue, **options: object) -> CallTIROp:
            return rewriter.insert(self.kernels.call_operator(name, *inputs, **options))

        def stacked(calls: list[CallTIROp], position: int = 1) -> SSAValue:
            (weight,) = call("concat", *(each.inputs[position] for each in calls), axis=0).outputs
            self.weights.add(weight)
            return weight

        replaced, weights = siblings, [stacked(siblings, n) for n in range(1, len(op.inputs))]
        if format:
            values, counts = (spec_of(weight).shape for weight in weights)
            kernel = quantized_linear(self.kernels.of(op).inputs[0], values, counts, format, dtype)
            whole = rewriter.insert(self.kernels.call("linear", kernel, [x, *weights]))
        else:
            whole = call("linear", x, *weights, dtype=dtype)
        whole.location = fused_location(siblings) or whole.location
        if len(biases := list(filter(None, map(self._bias_after, siblings)))) == len(siblings):
            whole, replaced = call("add", *whole.outputs, stacked(biases)), biases
        shapes = [spec_of(each.outputs[0]).shape for each in replaced]
        starts: list[Size] = [0, *accumulate(shape[-1] for shape in shapes)]
        parts = [
            call("slice", *whole.outputs, shape=s, axis=-1, start=at)
            for s, at in zip(shapes, starts, strict=False)
        ]
        for old, part in zip(replaced, parts, strict=True):
            rewriter.replace(old, [], part.outputs)
        for old in siblings if replaced is biases else ():
            rewriter.erase(old)

    def _takes_weight(self, op: CallTIROp) -> bool:
        return len(op.inputs) > 1 and all(is_stored_once(v, self.weights) for v in op.inputs[1:])

    def _kind(self, op: CallTIROp) -> object:
        """What siblings have in common: the result's type, and how their weights are held."""
        rows = [spec_of(weight).shape[1:] for weight in op.inputs[1:]]
        return spec_of(op.outputs[0]).dtype, linear_format(self.kernels.of(op)), rows

    def _qualifies(self, op: CallTIROp) -> bool:
        return self._takes_weight(op) and _is_linear(self.kernels.of(op))

    def _bias_after(self, op: CallTIROp) -> CallTIROp | None:
        user = op.outputs[0].get_user_of_unique_use()
        if isinstance(user, CallTIROp) and self._takes_weight(user):
            return user if _adds_bias(self.kernels.of(user)) else None
        return None
