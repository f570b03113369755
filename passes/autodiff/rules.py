"""The operators whose gradient is written out, because the derived one would be slower, less exact
or unlike PyTorch's at a tie.

A rule takes a builder, the result `y`, its cotangent `g`, and then what the operator takes. It
gives a gradient for each operand, of which only those that are wanted get computed.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from meshloom.core.dtypes import DType
from meshloom.core.sizes import Shape, Size
from meshloom.dialects.relax import contractions, scans
from meshloom.dialects.relax.reductions import Element, Rows
from meshloom.dialects.relax.rules import broadcast_index, dimension, reindexed, resized
from meshloom.dialects.tir.builder import axes_over
from meshloom.dialects.tir.kernel import Block
from meshloom.dialects.tir.terms import Buffer, Load, Term, apply, cast, const, widen
from meshloom.passes.autodiff.attention import attention, dropout_attention
from meshloom.passes.autodiff.chain_rule import except_where, only_where, scaled
from meshloom.passes.autodiff.steps import GradientBuilder, combining_store

Gradients: TypeAlias = Sequence[Buffer | None]


def _pointwise(derivative: Callable[[Term, Term, Term], Term]) -> Callable[..., Gradients]:
    def rule(k: GradientBuilder, y: Buffer, g: Buffer, x: Buffer) -> Gradients:
        return [k.gradient(x, lambda i: derivative(widen(g[i]), widen(y[i]), widen(x[i])))]

    return rule


def _silu(g: Term, y: Term, x: Term) -> Term:
    sigmoid = apply("div", 1, apply("exp", -x) + 1)
    return scaled(g, sigmoid * (x * apply("sub", 1, sigmoid) + 1))


def _softmax(k: GradientBuilder, y: Buffer, g: Buffer, x: Buffer, *, axis: int) -> Gradients:
    rows = Rows.of(k, y, axis)
    mean = rows.reduce("sum", lambda i: scaled(widen(g[i]), rows.wide(i)), "mean")
    return [k.gradient(x, lambda i: scaled(widen(g[i]) - mean(i), rows.wide(i)))]


def _log_softmax(k: GradientBuilder, y: Buffer, g: Buffer, x: Buffer, *, axis: int) -> Gradients:
    rows = Rows.of(k, g, axis)
    total = rows.reduce("sum", rows.wide, "total")
    return [k.gradient(x, lambda i: rows.wide(i) - scaled(total(i), apply("exp", widen(y[i]))))]


def _logsumexp(
    k: GradientBuilder, y: Buffer, g: Buffer, x: Buffer, *, axes: tuple[int, ...], keepdims: bool
) -> Gradients:
    rows = Rows.of(k, x, *axes)

    def element(i: Shape) -> Term:
        row = broadcast_index(y.shape, i) if keepdims else rows.across(i)
        return scaled(widen(g[row]), apply("exp", rows.wide(i) - widen(y[row])))

    return [k.gradient(x, element)]


def _norm(
    k: GradientBuilder,
    y: Buffer,
    g: Buffer,
    x: Buffer,
    *affine: Buffer,
    axis: int,
    epsilon: float,
    is_centred: bool,
) -> Gradients:
    first, wide = dimension(x, axis), x.dtype.wide
    rows = Rows.of(k, x, *range(first, len(x.shape)))
    centre = rows.mean(rows.wide, "sum") if is_centred else None

    def centred(i: Shape) -> Term:
        return rows.wide(i) - centre(i) if centre else rows.wide(i)

    power = rows.mean(lambda i: centred(i) * centred(i), "squares")
    rate = k.compute(x.shape[:first], lambda i: apply("rsqrt", power(i) + epsilon), "rate")

    def normed(i: Shape) -> Term:
        return centred(i) * rate[i[:first]]

    def inner(i: Shape) -> Term:
        """The cotangent of the normalised value."""
        return widen(g[i]) * cast(affine[0][i[first:]], wide) if affine else widen(g[i])

    along = rows.mean(lambda i: scaled(inner(i), normed(i)), "along")
    level = rows.mean(inner, "level") if is_centred else None

    def of_input(i: Shape) -> Term:
        rest = inner(i) - scaled(along(i), normed(i))
        return scaled(rest - level(i) if level else rest, rate[i[:first]])

    def summed(like: Buffer, element: Element) -> Buffer:
        sums = k.reduce("sum", like.shape, x.shape[:first], lambda i, r: element(r + i), "sums")
        return k.rounded(sums, like)

    elements: list[Element] = [lambda i: scaled(widen(g[i]), normed(i)), lambda i: widen(g[i])]
    return [k.gradient(x, of_input), *map(summed, affine, elements)]


def _convolution(
    k: GradientBuilder,
    y: Buffer,
    g: Buffer,
    x: Buffer,
    weight: Buffer,
    *,
    shape: Shape,
    dtype: DType,
    transposed: bool,
    **options: Any,
) -> Gradients:
    """The input's gradient is a convolution in the other direction."""
    if g.dtype is not x.dtype:
        g = k.compute(g.shape, lambda i, wide=g: cast(wide[i], x.dtype), "rounded")  # type: ignore[misc]
    convolve = partial(contractions.convolution, k, g, weight, shape=x.shape, **options)
    slid, fixed = (g, x) if transposed else (x, g)
    rank = len(x.shape) - 2
    strides, gaps = (options[name] or (1,) * rank for name in ("strides", "dilation"))
    padding, filters = options["padding"] or (0,) * rank, weight.shape[0] // options["groups"] or 1

    def element(i: Shape, r: Shape) -> Term:
        (out, channel, *taps), (batch, *at) = i, r
        steps = zip(at, taps, strides, gaps, padding, strict=True)
        window = (p * stride + tap * gap - pad for p, tap, stride, gap, pad in steps)
        group = out // filters if options["groups"] > 1 else 0
        source = slid[(batch, group * weight.shape[1] + channel, *window)]
        return widen(fixed[(batch, out, *at)]) * widen(source)

    of_input = k.whole(lambda: convolve(transposed=not transposed))
    sums = k.reduce("sum", weight.shape, (x.shape[0], *fixed.shape[2:]), element, "d_weight")
    return [of_input, k.rounded(sums, weight)]


def _cumsum(k: GradientBuilder, y: Buffer, g: Buffer, x: Buffer, *, axis: int) -> Gradients:
    axis = dimension(x, axis)

    def flipped(buffer: Buffer) -> Buffer:
        last: Size = x.shape[axis] - 1
        return k.compute(x.shape, lambda i: buffer[resized(i, axis, last - i[axis])], "flipped")

    backwards = flipped(g)
    return [flipped(k.whole(lambda: scans.cumsum(k, backwards, axis=axis)))]


def _scatter(
    k: GradientBuilder,
    y: Buffer,
    g: Buffer,
    x: Buffer,
    indices: Buffer,
    values: Buffer,
    *,
    axis: int,
    combiner: str | None,
) -> Gradients:
    """Equal extremes share their gradient evenly."""
    axis, (axes, point) = dimension(x, axis), axes_over(values.shape)

    def placed(buffer: Buffer, i: Shape) -> Load:
        return buffer[reindexed(i, axis, (indices[broadcast_index(indices.shape, i)],))]

    if combiner in (None, "sum"):
        kept = g
        if combiner is None:
            kept = k.compute(x.shape, lambda i: g[i], "kept")
            k.add(Block(axes, placed(kept, point), const(0, g.dtype)))
        return [kept, None, k.gradient(values, lambda i: placed(g, i))]

    def wins(i: Shape) -> Term:
        return apply("eq", widen(values[i]), widen(placed(y, i)))

    def stays(i: Shape) -> Term:
        return apply("eq", widen(x[i]), widen(y[i]))

    ties = k.compute(x.shape, lambda i: cast(stays(i), x.dtype.wide), "ties")
    k.append(combining_store(placed(ties, point), cast(wins(point), ties.dtype), axes))
    shares = k.compute(x.shape, lambda i: widen(g[i]) / ties[i], "shares")
    return [
        k.gradient(x, lambda i: only_where(stays(i), shares[i])),
        None,
        k.gradient(values, lambda i: only_where(wins(i), placed(shares, i))),
    ]


RULES: dict[str, Callable[..., Gradients]] = {
    "relu": _pointwise(lambda g, y, x: except_where(apply("le", y, 0), g)),
    "sigmoid": _pointwise(lambda g, y, x: scaled(g, apply("sub", 1, y) * y)),
    "silu": _pointwise(_silu),
    "atan": _pointwise(lambda g, y, x: scaled(g, x * x + 1, "div")),
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    "logsumexp": _logsumexp,
    "rms_norm": partial(_norm, is_centred=False),
    "layer_norm": partial(_norm, is_centred=True),
    "convolution": _convolution,
    "attention": attention,
    "dropout_attention": dropout_attention,
    "cumsum": _cumsum,
    "scatter": partial(_scatter, combiner=None),
    **{f"scatter_{each}": partial(_scatter, combiner=each) for each in ("sum", "min", "max")},
}
