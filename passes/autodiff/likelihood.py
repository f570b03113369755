"""A `log_softmax` that only a loss reads, and their gradient as one pointwise kernel.

The cotangent of the logarithms would be as large as they are, and a row's sum of it another pass.
Both follow from the few numbers that the loss takes from each row.
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from xdsl.ir import SSAValue

from meshloom.core.dtypes import DType
from meshloom.core.sizes import Shape
from meshloom.dialects.relax.function import is_overwritten
from meshloom.dialects.relax.operator import TensorOp, is_named
from meshloom.dialects.relax.rules import broadcast_index, resized
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.syntax import Spec
from meshloom.dialects.tir.builder import KernelBuilder
from meshloom.dialects.tir.kernel import Kernel
from meshloom.dialects.tir.terms import Buffer, Term, apply, cast, index_value, widen
from meshloom.passes.autodiff.chain_rule import only_where, scaled


class Likelihood(NamedTuple):
    """`pick` looks up each row's label in `logs`. With label smoothing, `spread` sums each row, or
    else the result of `weighting`, which multiplies the classes by their weights.
    """

    logs: TensorOp
    pick: TensorOp
    spread: TensorOp | None = None
    weighting: TensorOp | None = None

    @property
    def axis(self) -> int:
        return _axis(self.logs, self.logs.options["axis"])

    @property
    def readers(self) -> list[TensorOp]:
        return [op for op in (self.pick, self.spread) if op]

    @property
    def weights(self) -> list[SSAValue]:
        return list(self.weighting.inputs[1:]) if self.weighting else []

    @staticmethod
    def match(logs: object) -> Likelihood | None:
        if not is_named(logs, "log_softmax") or any(use.index for use in logs.result.uses):
            return None
        users = [use.operation for use in logs.result.uses]
        picks = [op for op in users if is_named(op, "take_along")]
        if len(picks) != 1 or len(users) > 2:
            return None
        found = Likelihood(logs, picks[0])
        axis, shape = found.axis, spec_of(logs.result).shape
        if _axis(logs, found.pick.options["axis"]) != axis:
            return None
        if spec_of(found.pick.result).shape[axis] != 1:
            return None
        for other in (op for op in users if op is not found.pick):
            weighting = other if is_named(other, "multiply") else None
            spread = weighting.result.get_user_of_unique_use() if weighting else other
            if not is_named(spread, "sum") or spread.options.get("keepdims"):
                return None
            if [_axis(logs, each) for each in spread.options["axes"]] != [axis]:
                return None
            found = found._replace(spread=spread, weighting=weighting)
        by_class = (shape[axis], *(1,) * len(shape[axis + 1 :]))
        if any(spec_of(each).shape != by_class for each in found.weights):
            return None
        return None if any(map(is_overwritten, (*found.pick.inputs, *found.weights))) else found


def _axis(logs: TensorOp, given: int) -> int:
    return given % len(spec_of(logs.result).shape)


@lru_cache(maxsize=1 << 8)
def likelihood_backward(axis: int, *operands: Spec) -> Kernel:
    """It takes the logarithms, the labels and the cotangent of `pick`; then that of any `spread`;
    and then any weights and their sum.
    """
    names = "logs", "labels", "d_picked", "d_spread", "weights", "total"
    k = KernelBuilder([Buffer(name, *spec) for name, spec in zip(names, operands, strict=False)])
    logs, labels, picked, *smoothing = k.inputs
    classes = index_value(logs.shape[axis])

    def element(i: Shape) -> Term:
        label, g = cast(labels[resized(i, axis, 0)], DType.I64), widen(picked[resized(i, axis, 0)])
        own = only_where(apply("eq", label, index_value(i[axis])), g)
        total = only_where(apply("and", apply("le", 0, label), apply("lt", label, classes)), g)
        if smoothing:
            spread, *weights = smoothing
            g = widen(spread[i[:axis] + i[axis + 1 :]])
            shares = [widen(each[broadcast_index(each.shape, i)]) for each in weights]
            own += scaled(g, shares[0]) if shares else g
            total += scaled(g, shares[1] if shares else cast(classes, g.dtype))
        return cast(own - scaled(total, apply("exp", widen(logs[i]))), logs.dtype)

    return k.finish(k.compute(logs.shape, element, "d_x"))
