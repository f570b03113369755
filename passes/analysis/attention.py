"""Nests that reduce a matmul along one of its sides in a single pass, as FlashAttention does.

The side is called the keys, whatever it counts. Each reduction over the keys gets an accumulator.
A sum of `exp(score - shift) * value` is kept relative to the greatest score so far, for any shift
that ignores the key. So it need not wait for the reductions that the shift holds.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial, reduce
from typing import NamedTuple

from meshloom.core.bounds import Axis, Ranges
from meshloom.core.dtypes import DType
from meshloom.core.sizes import Expr
from meshloom.dialects.tir.kernel import Block
from meshloom.dialects.tir.terms import (
    Apply,
    Reduce,
    Term,
    apply,
    cast,
    const,
    loads,
    reductions,
    substitute_term,
)
from meshloom.passes.analysis.masks import MaskBound, visible_range, visible_where
from meshloom.passes.analysis.structure import Matmul, used_by

MAX_HEAD_WIDTH = 256
"""The widest tile of a query or of a value."""


@dataclass(frozen=True)
class WeightedSum:
    """A sum over the keys of `weight * scale * value`, times and over `factors` that ignore them.

    The weight is `exp` of the score less each of `shifts`, or without any the score itself. Only
    `value` varies along the nest's widths.
    """

    term: Reduce
    value: Term | None
    factors: tuple[tuple[str, Term], ...] = ()
    shifts: tuple[Term, ...] = ()
    scale: Term | None = None

    @property
    def is_total(self) -> bool:
        """Whether it sums the bare weights of a softmax."""
        return not (self.value or self.scale)


class Plain(NamedTuple):
    """A reduction over the keys that needs no other."""

    term: Reduce
    body: Term


@dataclass(frozen=True)
class Attention:
    """`matmuls` are those in the `score`, and `top` is its greatest value, if the nest has that.

    Of the nest's axes, the score varies along `scored` and not along `widths`. Along `queries`,
    the keys and values stay the same. `before` are the reductions, such as a query's norm, that
    are the same for every key.
    """

    keys: Axis
    score: Term
    matmuls: tuple[Matmul, ...]
    top: Reduce | None
    sums: tuple[WeightedSum, ...]
    plain: tuple[Plain, ...]
    scored: Ranges
    queries: Ranges
    widths: Ranges
    before: tuple[Reduce, ...]

    @property
    def scores(self) -> Matmul:
        return self.matmuls[0]

    @property
    def query(self) -> Term:
        return self.scores.left

    @property
    def is_softmax(self) -> bool:
        return any(each.shifts for each in self.sums)

    @property
    def dtype(self) -> DType:
        return self.score.dtype

    @staticmethod
    def match(nest: Block) -> Attention | None:
        return _match(nest)

    def is_top(self, shifts: tuple[Term, ...]) -> bool:
        """Whether they are just the greatest score, or that kept above minus infinity."""
        least = const(self.dtype.limits[0], self.dtype)
        return self.top is not None and shifts in ((self.top,), (apply("max", self.top, least),))

    def mask_bound(self) -> MaskBound | None:
        """The keys outside which no accumulator changes, if a mask compares the key's index."""
        if self.plain or not self.sums:
            return None
        bound = visible_range(self.score, -math.inf if self.is_softmax else 0, self.keys.var)
        return bound if bound.first or bound.reach else None

    def loaded_mask(self) -> Term | None:
        """Where an accumulator may change, if that takes a look at each key's entry in a tensor."""
        if self.plain or not self.sums:
            return None
        mask = visible_where(self.score, -math.inf if self.is_softmax else 0)
        is_loaded = mask and any(self.keys.var in read.leaves for read in loads(mask))
        return mask if is_loaded else None


def is_closed(term: Term, nest: Block) -> bool:
    """Whether it lies outside every other reduction's loop."""
    spatial = {axis.var for axis in nest.spatial}
    return all(name in spatial for name in term.leaves if name.leaf.kind == "var")


def looping(nest: Block) -> list[Reduce]:
    """The nest's own reductions that have another one inside their loops, inner ones first."""
    closed = (term for term in reductions(nest.value) if is_closed(term, nest))
    return [t for t in closed if any(used_by(inner, t.axes) for inner in reductions(t.body))]


@lru_cache(maxsize=1 << 12)
def _match(nest: Block) -> Attention | None:
    found = looping(nest)
    if not found or len({tuple(a.extent for a in t.axes) for t in found}) > 1 or found[0].axes[1:]:
        return None
    (keys,) = found[0].axes
    bodies = {term: substitute_term(term.body, {term.axes[0].var: keys.var}) for term in found}
    inner = [t for t in reductions(*bodies.values()) if keys.var in t.leaves]
    matmuls = [Matmul.match(term, (*nest.spatial, keys)) for term in inner]
    known = tuple(m for m in matmuls if m and keys in m.columns and len(m.term.axes) == 1)
    if len(known) < len(inner) or any(_holds(m.term.body, (*inner, *found)) for m in known):
        return None
    if any(keys.var in dict(m.term.axes) for m in known):
        return None
    # Such as a projection of the query, which varies along a matmul's depth.
    own = tuple(term.axes[0] for term in found)
    if not all(used_by(t, own) or is_closed(t, nest) for t in reductions(*bodies.values())):
        return None
    scored = tuple(a for a in nest.spatial if any(a.var in term.leaves for term in inner))
    split = {t: _split(t, body, keys.var, scored, nest, found) for t, body in bodies.items()}
    weights = [pair for pair in split.values() if pair]
    score = next((s for s, each in weights if each.shifts), weights[0][0] if weights else inner[0])
    is_softmax = any(each.shifts for _, each in weights)
    sums = tuple(each for s, each in weights if s is score and bool(each.shifts) == is_softmax)
    # The accumulator of the greatest score stays finite. Only the total tells that all are hidden.
    has_total = any(each.is_total for each in sums)
    top = next((t for t in found if has_total and t.combiner == "max" and bodies[t] is score), None)
    taken = {top, *(each.term for each in sums)}
    plain = tuple(Plain(term, body) for term, body in bodies.items() if term not in taken)
    scored = tuple(a for a in nest.spatial if a in scored or a.var in score.leaves)
    widths = tuple(
        a for a in nest.spatial if a not in scored and any(a.var in t.leaves for t in found)
    )
    if len(scored) + len(widths) < len(nest.spatial) or widths[1:] or score.dtype.is_narrow:
        return None
    if any(_holds(each.body, found) or used_by(each.body, widths) for each in plain):
        return None
    values = [each.value for each in sums if each.value]
    queries = tuple(a for a in known[0].rows if not any(a.var in v.leaves for v in values))
    closed = (term for term in reductions(nest.value) if is_closed(term, nest))
    before = tuple(term for term in closed if term not in found)
    if any(_holds(term, found) for term in before):
        return None
    return Attention(keys, score, known, top, sums, plain, scored, queries, widths, before)


def _holds(term: Term, wanted: Sequence[Reduce]) -> bool:
    return not set(reductions(term)).isdisjoint(wanted)


@dataclass
class _Factors:
    """A product, as the parts that depend on the key and those that do not."""

    key: Expr
    dtype: DType
    moving: list[Term] = field(default_factory=list)
    fixed: list[tuple[str, Term]] = field(default_factory=list)

    def add(self, term: Term) -> None:
        """Roundings on the way to a matmul are left out. The schedule has its own."""
        match term:
            case _ if self.key not in term.leaves:
                self.fixed.append(("mul", cast(term, self.dtype)))
            case Apply(dtype, "cast", (operand,)) if _rounds_a_weight(dtype, operand, self.key):
                self.add(operand)
            case Apply(_, "mul", (left, right)) if any(
                self.key in t.leaves for t in reductions(term)
            ):
                self.add(left)
                self.add(right)
            case Apply(_, "div", (left, right)) if self.key not in right.leaves and reductions(
                right
            ):
                self.add(left)
                self.fixed.append(("div", cast(right, self.dtype)))
            case _:
                self.moving.append(cast(term, self.dtype))


def _rounds_a_weight(dtype: DType, operand: Term, key: Expr) -> bool:
    is_weight = any(key in term.leaves for term in reductions(operand))
    return dtype.is_float and operand.dtype.is_float and is_weight


def _split(
    term: Reduce, body: Term, key: Expr, scored: Ranges, nest: Block, found: Sequence[Reduce]
) -> tuple[Term, WeightedSum] | None:
    """A sum as a score and what weights it, if that frees it of the other reductions, or makes it
    a second matmul.
    """
    if term.combiner != "sum" or not term.dtype.is_float:
        return None
    factors = _Factors(key, term.dtype)
    factors.add(body)
    weights = [t for t in factors.moving if any(key in each.leaves for each in reductions(t))]
    others = [each for each in factors.moving if each not in weights]
    widths = tuple(
        a for a in nest.spatial if a not in scored and not any(a.var in w.leaves for w in weights)
    )
    value = _product([each for each in others if used_by(each, widths)])
    others = [each for each in others if not used_by(each, widths)]
    if any(_holds(each, found) for each in (*others, *filter(None, [value]))):
        return None
    shifted = [(each, parts) for each in weights if (parts := _shifted_score(each, key))]
    if shifted:
        weight, (score, shifts) = shifted[0]
        weights.remove(weight)
        scale = _product([*weights, *others])
        is_free = not any(_holds(each, found) for each in (score, *weights))
        return (
            (score, WeightedSum(term, value, tuple(factors.fixed), shifts, scale))
            if is_free
            else None
        )
    if isinstance(body, Apply) and body.op == "mul" and not _holds(body, found):
        # Nothing has to wait, so the weight keeps the factors that hold it in its type's range.
        for weight, other in (body.args, body.args[::-1]):
            if other is value and not used_by(weight, widths):
                return (weight, WeightedSum(term, value)) if weights else None
    whole = _product([*weights, *others])
    if value is None or whole is None or _holds(whole, found):
        return None
    return whole, WeightedSum(term, value, tuple(factors.fixed))


def _shifted_score(weight: Term, key: Expr) -> tuple[Term, tuple[Term, ...]] | None:
    """`exp(score - a - b)` as the score and `(a, b)`."""
    if not (isinstance(weight, Apply) and weight.op == "exp"):
        return None
    score, shifts = weight.args[0], list[Term]()
    while isinstance(score, Apply) and score.op == "sub" and key not in score.args[1].leaves:
        shifts.insert(0, score.args[1])
        score = score.args[0]
    return (score, tuple(shifts)) if shifts else None


def _product(factors: Sequence[Term]) -> Term | None:
    return reduce(partial(apply, "mul"), factors) if factors else None
