"""Loop bounds from masks: the range of an axis outside which a condition cannot hold."""

import math
from functools import partial, reduce
from typing import NamedTuple

from meshloom.core.bounds import Ranges
from meshloom.core.dtypes import DType
from meshloom.core.sizes import Expr, Size, linear_in
from meshloom.dialects.tir.terms import (
    Apply,
    Const,
    Index,
    Reduce,
    Term,
    apply,
    cast,
    const,
    index_value,
    is_less,
    select,
    transform,
    walk,
)

_NEAR, _FAR = 1 << 32, 1 << 40
"""A bound is clamped to the second, so that arithmetic on it cannot wrap around."""

_MASK_TERMS = 16


class MaskBound(NamedTuple):
    """Only the values in `[first, reach)` pass the mask. None stands for no bound.

    Below `reach`, each comparison in `decided` has that outcome.
    """

    first: Term | None = None
    reach: Term | None = None
    decided: tuple[tuple[Term, Term], ...] = ()

    def __and__(self, other: "MaskBound") -> "MaskBound":
        first, reach = (
            _of_both("max", self.first, other.first),
            _of_both("min", self.reach, other.reach),
        )
        return MaskBound(first, reach, self.decided + other.decided)

    def __or__(self, other: "MaskBound") -> "MaskBound":
        first = self.first and other.first and apply("min", self.first, other.first)
        return MaskBound(
            first, self.reach and other.reach and apply("max", self.reach, other.reach)
        )


def _of_both(op: str, *terms: Term | None) -> Term | None:
    known = list(filter(None, terms))
    return reduce(partial(apply, op), known) if known else None


def visible_range(value: Term, hidden: float, axis: Expr) -> MaskBound:
    """Where the value can differ from `hidden`, which is minus infinity or zero."""

    def is_hidden(term: Term) -> bool:
        return isinstance(term, Const) and term.value == hidden

    within = partial(visible_range, hidden=hidden, axis=axis)
    match value:
        case Apply(_, "select", (condition, then, otherwise)) if is_hidden(otherwise):
            return _where(condition, True, axis) & within(then)
        case Apply(_, "select", (condition, then, otherwise)) if is_hidden(then):
            return _where(condition, False, axis) & within(otherwise)
        case Apply(dtype, "cast", (operand,)) if dtype.is_float and operand.dtype.is_float:
            return within(operand)
        case Apply(_, "add", (left, right)) if hidden == -math.inf:
            return within(left) & within(right)
        case Apply(_, "mul" | "div", (operand, Const(_, factor))) if 0 < factor < math.inf:
            return within(operand)
    return MaskBound()


def visible_where(value: Term, hidden: float) -> Term | None:
    """A mask that is cheap to evaluate, outside which the value is `hidden`."""
    match value:
        case Apply(_, "select", (condition, then, Const(_, other))) if other == hidden:
            return _of_both("and", _if_mask(condition), visible_where(then, hidden))
        case Apply(_, "select", (condition, Const(_, other), otherwise)) if other == hidden:
            own = _if_mask(apply("xor", condition, 1))
            return _of_both("and", own, visible_where(otherwise, hidden))
        case Apply(dtype, "cast", (operand,)) if dtype.is_float and operand.dtype.is_float:
            return visible_where(operand, hidden)
        case Apply(_, "add", args) if hidden == -math.inf:
            return _of_both("and", *(visible_where(each, hidden) for each in args))
        case Apply(_, "mul" | "div", (operand, Const(_, factor))) if 0 < factor < math.inf:
            return visible_where(operand, hidden)
    return None


def is_mask(condition: Term) -> bool:
    """Whether it is short, and made of flags and positions. What compares floats, or draws random
    bits, seldom fails for a whole tile.
    """
    parts = list(walk(condition))
    is_plain = not any(part.dtype.is_float or isinstance(part, Reduce) for part in parts)
    return is_plain and len(parts) <= _MASK_TERMS


def _if_mask(condition: Term) -> Term | None:
    return condition if is_mask(condition) else None


def _where(condition: Term, holds: bool, axis: Expr) -> MaskBound:
    match condition:
        case Apply(DType.BOOL, "and" | "or" as op, (first, second)):
            left, right = _where(first, holds, axis), _where(second, holds, axis)
            return left & right if (op == "and") == holds else left | right
        case Apply(DType.BOOL, "xor", (operand, Const(_, flips))):
            return _where(operand, holds != bool(flips), axis)
        case Apply(_, "lt" | "le" | "eq" | "ne" as op, (left, right)) if not left.dtype.is_float:
            if op in ("eq", "ne"):
                is_equal = (op == "eq") == holds and left.dtype is not DType.BOOL
                both = _ordered(left, right, 0, axis) & _ordered(right, left, 0, axis)
                return both if is_equal else MaskBound()
            low, high = (left, right) if holds else (right, left)
            bound = _ordered(low, high, int((op == "lt") == holds), axis)
            is_exact = isinstance(low, Index) and low.size == axis and bound.reach
            return bound._replace(decided=((condition, const(holds, DType.BOOL)),) * bool(is_exact))
    return MaskBound()


def _ordered(low: Term, high: Term, gap: int, axis: Expr) -> MaskBound:
    """Where `low + gap <= high`."""
    if (axis in low.leaves) == (axis in high.leaves):
        return MaskBound()
    if axis in low.leaves:
        return _solved(low, _shifted(_fixed(high), 1 - gap), True, axis)
    return _solved(high, _shifted(_fixed(low), gap), False, axis)


def _fixed(term: Term) -> Term:
    match cast(term, DType.I64):
        case Const(dtype, value):
            return const(max(min(value, _FAR), -_FAR), dtype)
        case Index() as index:
            return index
        case loaded:
            return apply("max", apply("min", loaded, _FAR), -_FAR)


def _unless_far(offset: Term, bound: MaskBound) -> MaskBound:
    """A large offset may cancel a limit that was clamped. The bound then hides nothing."""
    if isinstance(wide := _fixed(offset), Index):
        return bound
    if isinstance(wide, Const):
        return bound if abs(wide.value) < _NEAR else MaskBound()
    is_near = apply("lt", apply("abs", wide), _NEAR)
    first = bound.first and select(is_near, bound.first, index_value(0))
    return MaskBound(first, bound.reach and select(is_near, bound.reach, index_value(_FAR)))


def _shifted(term: Term, amount: int) -> Term:
    return term + amount if amount else term


def _solved(moving: Term, limit: Term, is_below: bool, axis: Expr) -> MaskBound:
    """Where `moving < limit`, or else where `moving >= limit`."""
    match moving:
        case Index(_, size) if (parts := linear_in(size, axis)) and parts[0] in (1, -1):
            scale, rest = parts
            if axis in index_value(rest).leaves:
                return MaskBound()
            bound = limit if rest == 0 else limit - index_value(rest)
            bound = bound if scale == 1 else apply("sub", 1, bound)
            return MaskBound(reach=bound) if is_below == (scale == 1) else MaskBound(first=bound)
        case Apply(DType.I64 | DType.I32, "cast", (operand,)) if operand.dtype in (
            DType.I64,
            DType.I32,
        ):
            return _solved(operand, limit, is_below, axis)
        case Apply(_, "add" | "sub" as op, (left, right)) if axis not in right.leaves:
            moved = limit - _fixed(right) if op == "add" else limit + _fixed(right)
            return _unless_far(right, _solved(left, moved, is_below, axis))
        case Apply(_, "add", (left, right)) if axis not in left.leaves:
            return _unless_far(left, _solved(right, limit - _fixed(left), is_below, axis))
        case Apply(_, "sub", (left, right)) if axis not in left.leaves:
            return _unless_far(left, _solved(right, _fixed(left) - limit + 1, not is_below, axis))
        case Apply(_, "floordiv", (operand, Const(_, divisor))) if 0 < divisor < 1 << 20:
            return _solved(operand, limit * divisor, is_below, axis)
        case Apply(_, "abs", (operand,)) if is_below:
            above = _solved(operand, apply("sub", 1, limit), False, axis)
            return _solved(operand, limit, True, axis) & above
    return MaskBound()


def _size_of(term: Term) -> Size | None:
    if isinstance(term, Const) and not term.dtype.is_float:
        return int(term.value)
    return term.size if isinstance(term, Index) else None


def compared_sizes(term: Term) -> tuple[Size, Size] | None:
    """The two sides, if the term is `left < right` on indices alone."""
    if isinstance(term, Apply) and term.op == "lt":
        left, right = map(_size_of, term.args)
        return None if left is None or right is None else (left, right)
    return None


def decided(root: Term, ranges: Ranges) -> Term:
    """Without the comparisons of indices that the ranges settle."""

    def rewrite(term: Term) -> Term:
        sizes = compared_sizes(term)
        outcome = is_less(*sizes, ranges) if sizes else term
        return outcome if isinstance(outcome, Const) else term

    return transform(root, rewrite)
