"""The accumulators of one pass over the keys, and the reductions that follow from them."""

from functools import reduce
from operator import sub
from typing import NamedTuple

from meshloom.dialects.tir.terms import Term, apply, const, identity, is_less, replace_terms, select
from meshloom.passes.analysis.attention import Attention


class Totals(NamedTuple):
    """The accumulators. In a softmax, `sums` are relative to `top`, the greatest score."""

    top: Term | None
    sums: list[Term]
    plain: list[Term]


def finished(match: Attention, totals: Totals) -> dict[Term, Term]:
    """The value of each of the nest's reductions over the keys."""
    known: dict[Term, Term] = dict(
        zip((term for term, _ in match.plain), totals.plain, strict=True)
    )
    pairs = list(zip(match.sums, totals.sums, strict=True))
    if match.top and totals.top:
        # The greatest score weighs 1, unless all are minus infinity.
        is_hidden = apply("eq", next(total for each, total in pairs if each.is_total), 0)
        known[match.top] = select(is_hidden, identity("max", match.dtype), totals.top)
    # Inner sums come first, so a factor such as the softmax's total is known when it is needed.
    for each, value in pairs:
        if totals.top and not match.is_top(each.shifts):
            # One at a time, as the model does: beside a large shift, a small one would be lost.
            gap = reduce(sub, (replace_terms(shift, known) for shift in each.shifts), totals.top)
            value = value * apply("exp", gap)
        for op, factor in each.factors:
            value = apply(op, value, replace_terms(factor, known))
        if value not in totals.sums:
            # A sum over no keys is zero, whatever its factors are.
            value = select(is_less(0, match.keys.extent), value, const(0, value.dtype))
        known[each.term] = value
    return known
