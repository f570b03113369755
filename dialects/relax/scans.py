"""Operators that take the elements along an axis one after another: scans and scatters.

Values combine in a fixed order, so a sum of floats is the same in every run.
"""

from collections.abc import Callable
from functools import partial

from meshloom.core.bounds import Axis
from meshloom.core.dtypes import DType
from meshloom.core.precision import PrecisionClass
from meshloom.core.sizes import Shape, format_shape, var
from meshloom.dialects.relax.operator import FOLLOW, NEVER, expect, operator
from meshloom.dialects.relax.rules import (
    broadcast_index,
    common_dtype,
    dimension,
    expect_float,
    expect_index,
    reindexed,
    resized,
)
from meshloom.dialects.tir.builder import KernelBuilder, axes_over
from meshloom.dialects.tir.kernel import Block
from meshloom.dialects.tir.terms import (
    COMBINERS,
    Buffer,
    Load,
    Term,
    apply,
    cast,
    const,
    identity,
    select,
    widen,
)


def _rounded(k: KernelBuilder, wide: Buffer, x: Buffer) -> Buffer:
    return k.compute(x.shape, lambda i: cast(wide[i], x.dtype)) if x.dtype.is_narrow else wide


def _scan(
    k: KernelBuilder,
    x: Buffer,
    axis: int,
    combiner: str,
    combine: Callable[[Term, Term], Term] | None = None,
) -> Buffer:
    """`combine` takes the place of the combiner, whose identity it shares."""
    axis = dimension(x, axis)
    is_exact = combiner in ("min", "max") and combine is None
    dtype = DType.F64 if x.dtype.is_float and not is_exact else x.dtype.wide
    shape, step = x.shape[:axis] + x.shape[axis + 1 :], Axis(var("t"), x.shape[axis])
    # Minus zero leaves either zero as it is.
    nothing = const(-0.0, dtype) if combiner == "sum" else identity(combiner, dtype)
    carry, out = k.compute(shape, lambda _: nothing, "carry"), k.buffer(x.shape, x.dtype, "out")
    axes, i = axes_over(shape)
    here, combine = (*i[:axis], step.var, *i[axis:]), combine or partial(apply, COMBINERS[combiner])
    k.repeat(
        step,
        Block(axes, carry[i], combine(carry[i], cast(x[here], dtype))),
        Block(axes, out[here], cast(cast(carry[i], x.dtype.wide), x.dtype)),
    )
    return out


@operator(NEVER)
def cumsum(k: KernelBuilder, x: Buffer, *, axis: int) -> Buffer:
    """The running result along `axis`, which includes each element itself. Floats add in f64."""
    return _scan(k, x, axis, "sum")


def _running(combiner: str, precision: PrecisionClass) -> None:
    @operator(precision, f"cum{combiner}")
    def define(k: KernelBuilder, x: Buffer, *, axis: int) -> Buffer:
        """The running result along `axis`, which includes each element itself."""
        return _scan(k, x, axis, combiner)


def log_add_exp(a: Term, b: Term) -> Term:
    """Equal infinities have no difference."""
    gap = select(apply("eq", a, b), const(0, a.dtype), a - b)
    return apply("max", a, b) + apply("log", apply("exp", -apply("abs", gap)) + 1)


@operator(NEVER)
def logcumsumexp(k: KernelBuilder, x: Buffer, *, axis: int) -> Buffer:
    """The running `logsumexp` along `axis`."""
    expect_float(x)
    return _scan(k, x, axis, "max", log_add_exp)


def _places(
    x: Buffer, indices: Buffer, values: Buffer, axis: int
) -> Callable[[Buffer, Shape], Load]:
    """The element of a buffer like `x` to which each of `values` goes."""
    expect_index(indices)
    common_dtype(x, values)
    agree = len({(len(b.shape), resized(b.shape, axis, 0)) for b in (x, values)}) == 1
    expect(agree, f"the values may differ from {format_shape(x.shape)} only on axis {axis}")
    fits = len(indices.shape) == len(x.shape) and all(
        own == n or (own == 1 and dim != axis)
        for dim, (own, n) in enumerate(zip(indices.shape, values.shape, strict=True))
    )
    expect(fits, f"the indices must have the shape {format_shape(values.shape)}, or 1 off the axis")
    return lambda out, i: out[reindexed(i, axis, (indices[broadcast_index(indices.shape, i)],))]


@operator(FOLLOW)
def scatter(k: KernelBuilder, x: Buffer, indices: Buffer, values: Buffer, *, axis: int) -> Buffer:
    """`x`, with each value at the position along `axis` that its index names.

    The indices may have 1 for a size off the axis. Of two values with one place, either may stay.
    """
    place = _places(x, indices, values, dimension(x, axis))
    out, (axes, i) = k.compute(x.shape, lambda i: x[i]), axes_over(values.shape)
    k.add(Block(axes, place(out, i), values[i]))
    return out


def _combining_scatter(combiner: str, precision: PrecisionClass) -> None:
    @operator(precision, f"scatter_{combiner}")
    def define(
        k: KernelBuilder, x: Buffer, indices: Buffer, values: Buffer, *, axis: int
    ) -> Buffer:
        """`x`, with the values combined into the places of `scatter`, in their order."""
        axis = dimension(x, axis)
        place = _places(x, indices, values, axis)
        out, step = k.compute(x.shape, lambda i: widen(x[i])), Axis(var("t"), values.shape[axis])
        axes, row = axes_over(resized(values.shape, axis, 1))
        target = place(out, i := resized(row, axis, step.var))
        k.repeat(step, Block(axes, target, apply(COMBINERS[combiner], target, widen(values[i]))))
        return _rounded(k, out, x)


for _combiner, _precision in (("prod", NEVER), ("min", FOLLOW), ("max", FOLLOW)):
    _running(_combiner, _precision)
    _combining_scatter(_combiner, _precision)
_combining_scatter("sum", NEVER)
