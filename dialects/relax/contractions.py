"""Matmuls, convolution and attention. They accumulate in f32 or f64, and round only the result."""

import math
from collections.abc import Callable
from typing import NamedTuple

from meshloom.core.dtypes import DType
from meshloom.core.sizes import Shape, Size, ceildiv, format_shape
from meshloom.dialects.relax.operator import ALWAYS, expect, operator
from meshloom.dialects.relax.random import is_kept
from meshloom.dialects.relax.rules import (
    broadcast_index,
    broadcast_shapes,
    common_dtype,
    expect_float,
    expect_index,
    resized,
)
from meshloom.dialects.tir.builder import KernelBuilder
from meshloom.dialects.tir.terms import Buffer, Term, apply, cast, const, is_less, select, widen


def _contract(
    k: KernelBuilder,
    shape: Shape,
    length: Size,
    factors: Callable[[Shape, Size], tuple[Term, Term]],
    name: str = "product",
) -> Buffer:
    def element(i: Shape, r: Shape) -> Term:
        left, right = factors(i, r[0])
        return widen(left) * widen(right)

    return k.reduce("sum", shape, (length,), element, name)


def _mismatch(*buffers: Buffer) -> str:
    return f"the shapes {' and '.join(format_shape(b.shape) for b in buffers)} do not fit"


def _rounded(k: KernelBuilder, product: Buffer, dtype: DType) -> Buffer:
    if dtype is product.dtype:
        return product
    return k.compute(product.shape, lambda i: cast(product[i], dtype))


@operator(ALWAYS)
def matmul(k: KernelBuilder, a: Buffer, b: Buffer, *, dtype: DType | None = None) -> Buffer:
    """`[..., m, k]` by `[..., k, n]`, rounded once. The leading dimensions broadcast."""
    expect(min(len(a.shape), len(b.shape)) >= 2 and a.shape[-1] == b.shape[-2], _mismatch(a, b))
    operand_type = common_dtype(a, b)
    shape = (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])

    def factors(i: Shape, r: Size) -> tuple[Term, Term]:
        left, right = (broadcast_index(x.shape[:-2], i[:-2]) for x in (a, b))
        return a[(*left, i[-2], r)], b[(*right, r, i[-1])]

    return _rounded(k, _contract(k, shape, a.shape[-1], factors), dtype or operand_type)


@operator(ALWAYS)
def linear(k: KernelBuilder, x: Buffer, weight: Buffer, *, dtype: DType | None = None) -> Buffer:
    """`[..., k]` by the transpose of `[n, k]`, rounded once."""
    expect(len(weight.shape) == 2 and x.shape[-1:] == weight.shape[1:], _mismatch(x, weight))
    operand_type = common_dtype(x, weight)
    shape = (*x.shape[:-1], weight.shape[0])
    product = _contract(k, shape, x.shape[-1], lambda i, r: (x[(*i[:-1], r)], weight[i[-1], r]))
    return _rounded(k, product, dtype or operand_type)


@operator(ALWAYS)
def routed_matmul(
    k: KernelBuilder, x: Buffer, weight: Buffer, chosen: Buffer, *, dtype: DType | None = None
) -> Buffer:
    """`[tokens, k or 1, in]` by the matrices of `[experts, in, out]` that `[tokens, k]` names."""
    expect_index(chosen)
    fits = tuple(len(each.shape) for each in (x, weight, chosen)) == (3, 3, 2)
    fits = fits and (x.shape[0], x.shape[2]) == (chosen.shape[0], weight.shape[1])
    expect(fits and x.shape[1] in (1, chosen.shape[1]), _mismatch(x, weight, chosen))

    def factors(i: Shape, r: Size) -> tuple[Term, Term]:
        return x[(*broadcast_index(x.shape[:2], i[:2]), r)], weight[chosen[i[:2]], r, i[2]]

    product = _contract(k, (*chosen.shape, weight.shape[2]), x.shape[2], factors)
    return _rounded(k, product, dtype or common_dtype(x, weight))


class _Tap(NamedTuple):
    """Along one dimension, the input and the weight that a transposed convolution multiplies."""

    source: Size
    weight: Size
    hits: Term | None = None


def _tapped(at: Size, number: Size, stride: int, gap: int, taps: Size) -> _Tap:
    """Without dilation only every `stride`-th tap reaches `at`, and `number` counts those."""
    if gap == 1:
        tap = at % stride + stride * number
        return _Tap(at // stride - number, tap, is_less(tap, taps) if taps % stride != 0 else None)
    # Nothing that is divided is negative, so no target has to mend its rounding.
    moved = at - number * gap + taps * gap * stride
    hits = is_less(moved % stride, 1) if stride > 1 else None
    return _Tap(moved // stride - taps * gap, number, hits)


@operator(ALWAYS)
def convolution(
    k: KernelBuilder,
    x: Buffer,
    weight: Buffer,
    *,
    shape: Shape,
    dtype: DType | None = None,
    strides: tuple[int, ...] = (),
    padding: tuple[Size, ...] = (),
    dilation: tuple[int, ...] = (),
    groups: int = 1,
    transposed: bool = False,
) -> Buffer:
    """`[batch, in, ...]` by `[out, in / groups, ...]`, or if transposed `[in, out / groups, ...]`.

    `padding` counts the zeros in front. Behind, there are as many as the result's shape needs.
    """
    operand_type, rank = common_dtype(x, weight), len(x.shape) - 2
    expect(rank > 0 and len(weight.shape) == len(x.shape), _mismatch(x, weight))
    strides, dilation = strides or (1,) * rank, dilation or (1,) * rank
    padding = padding or (0,) * rank
    counts = {len(strides), len(padding), len(dilation)}
    expect(counts == {rank}, f"strides, padding and dilation each need {rank} entries")
    expect(min(groups, *strides, *dilation) > 0, "groups, strides and dilation must be positive")
    expect(weight.shape[0] % groups == 0, f"{weight.shape[0]} channels are not {groups} groups")
    sides, taps = (weight.shape[0] // groups, weight.shape[1]), weight.shape[2:]
    reads, gives = sides if transposed else sides[::-1]
    expect(x.shape[1] == groups * reads, _mismatch(x, weight))
    wanted = (x.shape[0], groups * gives)
    fits = len(shape) == len(x.shape) and shape[:2] == wanted
    expect(fits, f"the result has rank {len(x.shape)} and starts with {format_shape(wanted)}")

    def element(i: Shape, r: Shape) -> Term:
        (batch, group, out, *at), (channel, *tap) = i, r
        source = group * reads + channel
        steps = list(zip(at, tap, strides, padding, dilation, taps, strict=True))
        if not transposed:
            window = (p * stride + t * gap - pad for p, t, stride, pad, gap, _ in steps)
            factor = weight[(group * gives + out, channel, *tap)]
            return widen(x[(batch, source, *window)]) * widen(factor)
        found = [_tapped(p + pad, t, stride, gap, n) for p, t, stride, pad, gap, n in steps]
        value: Term = x[(batch, source, *(each.source for each in found))]
        for hits in filter(None, (each.hits for each in found)):
            value = select(hits, value, const(0, operand_type))
        return widen(value) * widen(weight[(source, out, *(each.weight for each in found))])

    spans = zip(taps, strides, dilation, strict=True)
    counted = (ceildiv(n, stride) if transposed and gap == 1 else n for n, stride, gap in spans)
    dtype, extents = dtype or operand_type, (reads, *counted)
    if groups == 1:
        whole = k.reduce("sum", shape, extents, lambda i, r: element((i[0], 0, *i[1:]), r), "sums")
        return _rounded(k, whole, dtype)
    sums = k.reduce("sum", (shape[0], groups, gives, *shape[2:]), extents, element, "sums")
    size = gives or 1
    return k.compute(shape, lambda i: cast(sums[(i[0], i[1] // size, i[1] % size, *i[2:])], dtype))


@operator(ALWAYS, exempt=(3, 4))
def attention(
    k: KernelBuilder,
    query: Buffer,
    key: Buffer,
    value: Buffer,
    mask: Buffer | None = None,
    sinks: Buffer | None = None,
    *,
    scale: float,
    causal: bool = False,
    softcap: float = 0.0,
) -> Buffer:
    """`softmax(scale * query key^T) value`, on `[..., heads, tokens, width]`.

    Key and value may have fewer heads, each serving a run of query heads. A boolean mask keeps the
    scores where it is true, and a float mask is added to them. With `causal`, query `i` sees the
    keys up to `i`. A row with no score left gives zero.

    With `softcap`, a score `s` is first limited to `softcap * tanh(s / softcap)`. `sinks` has a
    further score for each head, which takes its share of the softmax and has no value.
    """
    return _attention(k, query, key, value, mask, sinks, scale, causal, softcap)


@operator(ALWAYS, exempt=(3, 4))
def dropout_attention(
    k: KernelBuilder,
    query: Buffer,
    key: Buffer,
    value: Buffer,
    seed: Buffer,
    mask: Buffer | None = None,
    *,
    scale: float,
    dropout: float,
    causal: bool = False,
) -> Buffer:
    """`attention`, with dropout on its weights. The mask follows from `seed`, a key of `threefry`,
    and from each weight's position, so it is never held.
    """
    kept = dropout_factor(seed, (*query.shape[:-1], *key.shape[-2:-1]), dropout, query.dtype.wide)
    return _attention(k, query, key, value, mask, None, scale, causal, 0.0, kept)


def dropout_factor(
    seed: Buffer, shape: Shape, dropout: float, dtype: DType
) -> Callable[[Shape], Term]:
    """By which dropout multiplies each element."""
    expect(seed.spec == ((), DType.I64), "the seed is one i64")
    expect(0 <= dropout <= 1, f"its probability must be between 0 and 1, not {dropout}")
    gain, zero = const(1 / (1 - dropout) if dropout < 1 else 0, dtype), const(0, dtype)
    return lambda i: select(is_kept(seed[()], shape, i, dropout), gain, zero)


def _attention(
    k: KernelBuilder,
    query: Buffer,
    key: Buffer,
    value: Buffer,
    mask: Buffer | None,
    sinks: Buffer | None,
    scale: float,
    causal: bool,
    softcap: float,
    kept: Callable[[Shape], Term] | None = None,
) -> Buffer:
    dtype, rank = expect_float(query, key, value), len(query.shape)
    wide, mismatch = dtype.wide, _mismatch(query, key, value)
    expect(rank >= 3 and len(key.shape) == rank and key.shape[:-1] == value.shape[:-1], mismatch)
    expect(key.shape[-1] == query.shape[-1] and key.shape[:-3] == query.shape[:-3], mismatch)
    heads, shared = query.shape[-3], key.shape[-3]
    expect(0 not in (heads, shared) and heads % shared == 0, mismatch)
    group, rows, keys = heads // shared, query.shape[:-1], key.shape[-2]
    if mask:
        expect(broadcast_shapes(mask.shape, (*rows, keys)) == (*rows, keys), _mismatch(mask, query))
        expect(mask.dtype.is_float or mask.dtype is DType.BOOL, "the mask is i1 or a float")
    if sinks:
        expect(sinks.shape == (heads,) and sinks.dtype.is_float, "each head has one float sink")

    def head(i: Shape) -> Shape:
        return resized(i[: rank - 2], rank - 3, i[rank - 3] // group)

    scores = _contract(
        k,
        (*rows, keys),
        query.shape[-1],
        lambda i, r: (query[(*i[:-1], r)], key[(*head(i), i[-1], r)]),
        "scores",
    )

    def score(row: Shape, j: Size) -> Term:
        result, hidden = scores[(*row, j)] * scale, const(-math.inf, wide)
        if softcap:
            result = apply("tanh", result * (1 / softcap)) * softcap
        if mask:
            given = mask[broadcast_index(mask.shape, (*row, j))]
            result = (
                result + cast(given, wide) if mask.dtype.is_float else select(given, result, hidden)
            )
        return select(is_less(j, row[-1] + 1), result, hidden) if causal else result

    top = k.reduce("max", rows, (keys,), lambda i, r: score(i, r[0]), "top")

    def relative(row: Shape, given: Term) -> Term:
        return apply("exp", given - apply("max", top[row], wide.limits[0]))

    def weight(row: Shape, j: Size) -> Term:
        return relative(row, score(row, j))

    total = k.reduce("sum", rows, (keys,), lambda i, r: weight(i, r[0]), "total")
    shape = (*rows, value.shape[-1])

    def factors(i: Shape, j: Size) -> tuple[Term, Term]:
        share = weight(i[:-1], j) * kept((*i[:-1], j)) if kept else weight(i[:-1], j)
        return cast(share, dtype), value[(*head(i), j, i[-1])]

    mixed = _contract(k, shape, keys, factors, "mixed")

    def divisor(row: Shape) -> Term:
        # The greatest score has weight 1, so the total is zero only if the whole row is hidden.
        seen = apply("max", total[row], 0.5)
        return seen + relative(row, cast(sinks[row[-2:-1]], wide)) if sinks else seen

    return k.compute(shape, lambda i: cast(mixed[i] / divisor(i[:-1]), dtype))
