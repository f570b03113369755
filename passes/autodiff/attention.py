"""The gradient of attention, which keeps nothing of the forward pass but its result.

As in FlashAttention, the scores are computed again. For long sequences each gradient does that for
itself, a tile at a time, so that memory stays linear.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import add

from meshloom.core.sizes import Shape, Size
from meshloom.dialects.relax.contractions import dropout_factor
from meshloom.dialects.relax.rules import broadcast_index, resized
from meshloom.dialects.tir.terms import Buffer, Term, apply, cast, const, is_less, select, widen
from meshloom.passes.analysis.streaming import expected
from meshloom.passes.autodiff.chain_rule import scaled
from meshloom.passes.autodiff.steps import GradientBuilder

_LONG = 1024
"""From this many queries and keys on, no score is held."""

_Element = Callable[[Shape], Term]


class _Scores:
    """Its methods take an index `[..., head, query, key]`."""

    def __init__(
        self,
        k: GradientBuilder,
        query: Buffer,
        key: Buffer,
        mask: Buffer | None,
        scale: float,
        causal: bool,
        softcap: float,
    ) -> None:
        self._k, self._mask, self._causal = k, mask, causal
        self._scale, self._softcap = scale, softcap
        self.shape = (*query.shape[:-1], key.shape[-2])
        self.group = query.shape[-3] // key.shape[-3]
        self.is_long = min(map(expected, self.shape[-2:])) >= _LONG
        raw = self.products(query, key, "scores")
        self._raw = raw
        if not self.is_long and (causal or (mask and not mask.dtype.is_float)):
            # With the mask beside it, the matmul may skip what that hides.
            self._raw = k.compute(self.shape, lambda i: self.where_visible(i, raw[i]), "visible")

    def shared(self, i: Shape, column: Size) -> Shape:
        """The element of a key or a value."""
        return (*i[:-3], i[-3] // self.group, i[-1], column)

    def products(self, rows: Buffer, columns: Buffer, name: str) -> Buffer:
        def element(i: Shape, r: Shape) -> Term:
            return widen(rows[i[:-1] + r]) * widen(columns[self.shared(i, r[0])])

        made = self._k.reduce("sum", self.shape, rows.shape[-1:], element, name)
        self._k.private.update([made] * self.is_long)
        return made

    def held(self, element: _Element, name: str) -> _Element:
        """Computed once for all its readers, if the sequences are short."""
        return element if self.is_long else self._k.compute(self.shape, element, name).__getitem__

    def where_visible(self, i: Shape, value: Term, hidden: float = 0) -> Term:
        tests = [is_less(i[-1], i[-2] + 1)] if self._causal else []
        if self._mask and not self._mask.dtype.is_float:
            tests.append(self._mask[broadcast_index(self._mask.shape, i)])
        if not tests:
            return value
        return select(reduce(partial(apply, "and"), tests), value, const(hidden, value.dtype))

    def _capped(self, i: Shape) -> Term:
        return apply("tanh", self._raw[i] * self._scale * (1 / self._softcap))

    def score(self, i: Shape) -> Term:
        result = self._capped(i) * self._softcap if self._softcap else self._raw[i] * self._scale
        if self._mask and self._mask.dtype.is_float:
            result += cast(self._mask[broadcast_index(self._mask.shape, i)], result.dtype)
        return result

    def weight(self, i: Shape, softmax: Callable[[Shape, Term], Term]) -> Term:
        """Written as in the sum of the row, it shares that sum's exponentials."""
        score = self.score(i) if self.is_long else self.where_visible(i, self.score(i), -math.inf)
        return self.where_visible(i, softmax(i[:-1], score))

    def pulled_back(self, i: Shape, cotangent: Term) -> Term:
        """From a score to the product of its query and key."""
        if self._softcap:
            cotangent *= apply("sub", 1, self._capped(i) * self._capped(i))
        return cotangent * self._scale

    def softmax(self, sinks: Buffer | None) -> Callable[[Shape, Term], Term]:
        """The weight that a score has in a row."""
        k, rows, wide = self._k, self.shape[:-1], self._raw.dtype

        def masked(i: Shape, r: Shape) -> Term:
            return self.where_visible(i + r, self.score(i + r), -math.inf)

        top = k.reduce("max", rows, self.shape[-1:], masked, "top")

        def shift(row: Shape) -> Term:
            return apply("max", top[row], wide.limits[0])

        def weight(i: Shape, r: Shape) -> Term:
            return apply("exp", masked(i, r) - shift(i))

        total = k.reduce("sum", rows, self.shape[-1:], weight, "total")

        def divisor(row: Shape) -> Term:
            return apply("max", total[row], 0.5)

        if not (self.is_long or sinks):
            return lambda row, score: (
                apply("exp", score - shift(row)) * apply("div", 1, divisor(row))
            )
        if self.is_long and not (sinks or (self._mask and self._mask.dtype.is_float)):
            # One pass over the keys gives their log-sum-exp.
            k.private |= {top, total}
            logs = k.compute(rows, lambda i: shift(i) + apply("log", divisor(i)), "logs")
            return lambda row, score: apply("exp", score - logs[row])

        # Beside a mask of -1e30 the logarithm would be lost, so it is kept apart.
        def log_total(row: Shape) -> Term:
            logs = apply("log", divisor(row))
            if sinks is None:
                return logs
            sink = cast(sinks[row[-2:-1]], wide) - shift(row)
            gap = apply("exp", -apply("abs", sink - logs))
            return apply("max", sink, logs) + apply("log", gap + 1)

        logs = k.compute(rows, log_total, "logs")
        return lambda row, score: apply("exp", score - shift(row) - logs[row])


def attention(
    k: GradientBuilder,
    y: Buffer,
    g: Buffer,
    query: Buffer,
    key: Buffer,
    value: Buffer,
    mask: Buffer | None = None,
    sinks: Buffer | None = None,
    kept: _Element | None = None,
    **options: float,
) -> Sequence[Buffer | None]:
    """`kept` gives the factor by which dropout has multiplied each weight."""
    scores = _Scores(
        k, query, key, mask, options["scale"], bool(options["causal"]), options["softcap"]
    )
    *outer, heads, queries, keys = scores.shape
    softmax, of_weights = scores.softmax(sinks), scores.products(g, value, "d_weights")
    mean = k.reduce(
        "sum", y.shape[:-1], y.shape[-1:], lambda i, r: widen(g[i + r]) * widen(y[i + r]), "mean"
    )
    weight = scores.held(partial(scores.weight, softmax=softmax), "p")

    kept = kept and scores.held(kept, "kept")

    def dropped(i: Shape, term: Term) -> Term:
        return term * kept(i) if kept else term

    def of_score(i: Shape) -> Term:
        return weight(i) * (dropped(i, of_weights[i]) - mean[i[:-1]])

    def narrowed(term: Term) -> Term:
        return widen(cast(term, query.dtype))

    # Held in the queries' type, its matmuls can use tensor cores.
    d_scores = scores.held(
        lambda i: cast(scores.where_visible(i, scores.pulled_back(i, of_score(i))), query.dtype),
        "d_scores",
    )

    def of_product(i: Shape) -> Term:
        return widen(d_scores(i))

    def of_query(i: Shape, r: Shape) -> Term:
        return of_product(i[:-1] + r) * widen(key[scores.shared(i[:-1] + r, i[-1])])

    def over_queries(like: Buffer, factor: _Element, rows: Buffer) -> Buffer:
        """For each query head, and then over those that share a key head."""

        def element(i: Shape, r: Shape) -> Term:
            return factor(i[:-2] + r + i[-2:-1]) * widen(rows[i[:-2] + r + i[-1:]])

        shape = (*outer, heads, keys, like.shape[-1])
        each = k.reduce("sum", shape, (queries,), element, f"d_{like.name}")
        if scores.group == 1:
            return k.rounded(each, like)

        def of_group(i: Shape, r: Shape) -> Term:
            return each[resized(i, len(outer), i[-3] * scores.group + r[0])]

        return k.rounded(k.reduce("sum", like.shape, (scores.group,), of_group, "sums"), like)

    found: list[Buffer | None] = [
        k.rounded(k.reduce("sum", query.shape, (keys,), of_query, "d_query"), query),
        over_queries(key, of_product, query),
        over_queries(value, lambda i: narrowed(dropped(i, weight(i))), g),
    ]
    if mask and mask.dtype.is_float:
        found.append(k.rounded(_summed_to(k, mask.shape, scores.shape, of_score), mask))
    elif mask:
        found.append(None)
    if sinks:

        def of_sink(row: Shape) -> Term:
            return scaled(-mean[row], softmax(row, cast(sinks[row[-2:-1]], mean.dtype)))

        sums = _summed_to(k, (heads, 1), y.shape[:-1], of_sink)
        found.append(k.gradient(sinks, lambda i: sums[(*i, 0)]))
    return found


def dropout_attention(
    k: GradientBuilder,
    y: Buffer,
    g: Buffer,
    query: Buffer,
    key: Buffer,
    value: Buffer,
    seed: Buffer,
    mask: Buffer | None = None,
    *,
    dropout: float,
    **options: float,
) -> Sequence[Buffer | None]:
    kept = dropout_factor(seed, (*query.shape[:-1], key.shape[-2]), dropout, query.dtype.wide)
    found = attention(k, y, g, query, key, value, mask, None, kept, softcap=0.0, **options)
    return [*found[:3], None, *found[3:]]


def _summed_to(k: GradientBuilder, own: Shape, shape: Shape, element: _Element) -> Buffer:
    """Undoes a broadcast. The last axis that it repeats goes first, so that it can be streamed."""
    padded = (1,) * (len(shape) - len(own)) + own

    def summed(kept: Shape, whole: Shape, summand: _Element) -> Buffer:
        pairs = zip((1,) * (len(whole) - len(kept)) + kept, whole, strict=True)
        extents = tuple(n if size == 1 else 1 for size, n in pairs)

        def at(i: Shape, r: Shape) -> Term:
            return summand(tuple(map(add, (0,) * (len(r) - len(i)) + i, r)))

        return k.reduce("sum", kept, extents, at, "sums")

    repeated = [dim for dim in (-2, -1) if padded[dim] != shape[dim]]
    if not repeated:
        return summed(own, shape, element)
    first = summed(resized(shape, repeated[-1] % len(shape), 1), shape, element)
    return summed(own, first.shape, first.__getitem__)
