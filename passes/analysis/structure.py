"""The matmuls in a nest, and the axes along which its terms vary.

A nest is a block whose value may contain `Reduce` terms.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from meshloom.core.bounds import Ranges, upper_bound
from meshloom.core.dtypes import DType
from meshloom.core.sizes import product
from meshloom.dialects.tir.kernel import Block
from meshloom.dialects.tir.terms import (
    Apply,
    Reduce,
    Term,
    apply,
    const,
    reductions,
    replace_terms,
    unwidened,
    walk,
)
from meshloom.passes.analysis.masks import is_mask


def used_by(term: Term, axes: Ranges) -> Ranges:
    return tuple(axis for axis in axes if axis.var in term.leaves)


def most_points(axes: Ranges) -> int | None:
    """How many points the axes have at most, if that is known."""
    bounds = [upper_bound(axis.extent) for axis in axes]
    if None in bounds:
        return upper_bound(product(axis.extent for axis in axes))
    return math.prod(bound or 0 for bound in bounds)


def has_at_most(axes: Ranges, limit: int) -> bool:
    return (points := most_points(axes)) is not None and points <= limit


@dataclass(frozen=True)
class Matmul:
    """A sum of `left * right`. Only `left` varies along `rows`, only `right` along `columns`."""

    term: Reduce
    left: Term
    right: Term
    rows: Ranges
    columns: Ranges

    @staticmethod
    def match(term: Term, axes: Ranges) -> Matmul | None:
        if not (isinstance(term, Reduce) and term.combiner == "sum"):
            return None
        if not (isinstance(term.body, Apply) and term.body.op == "mul"):
            return None
        if not all(used_by(factor, term.axes) for factor in term.body.args):
            return None
        sides = [
            (ours, tuple(axis for axis in used_by(ours, axes) if axis.var not in theirs.leaves))
            for ours, theirs in (term.body.args, term.body.args[::-1])
        ]
        sides.sort(key=lambda side: axes.index(side[1][-1]) if side[1] else -1)
        (left, rows), (right, columns) = sides
        return Matmul(term, left, right, rows, columns) if columns else None


def matmuls(nest: Block) -> list[Matmul]:
    found = (Matmul.match(term, nest.spatial) for term in reductions(nest.value))
    return [match for match in found if match]


def is_16_bit_matmul(match: Matmul) -> bool:
    """Whether both factors are the same 16-bit type, which tensor cores multiply."""
    left, right = unwidened(match.left).dtype, unwidened(match.right).dtype
    return left is right and left.is_narrow


def row_mask(nest: Block, columns: Ranges) -> Term | None:
    """A condition that ignores the columns, and without which no matmul's result is used."""
    return next((mask for mask in _result_masks(nest) if not used_by(mask, columns)), None)


def result_mask(nest: Block, columns: Ranges) -> Term | None:
    """The same, or else a mask such as a causal one, which depends on the columns too."""
    return row_mask(nest, columns) or next(filter(is_mask, _result_masks(nest)), None)


def _result_masks(nest: Block) -> Iterator[Term]:
    others = set(reductions(nest.value)) - {match.term for match in matmuls(nest)}
    for term in walk(nest.value):
        if not (isinstance(term, Apply) and term.op == "select"):
            continue
        condition = term.args[0]
        if reductions(condition) or not condition.leaves:
            continue
        for holds in (True, False):
            rest = replace_terms(nest.value, {condition: const(not holds, DType.BOOL)})
            # A mask inside a matmul leaves another reduction, which still has to be computed.
            if others.issuperset(reductions(rest)):
                yield condition if holds else apply("xor", condition, 1)
