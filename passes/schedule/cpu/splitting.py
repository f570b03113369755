"""Splitting a large nest where a comparison of its indices changes, so that no part needs a mask.

A vector pays for both sides of a select, which triples the cost of a concatenation.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from meshloom.core.bounds import Axis, is_nonnegative
from meshloom.core.sizes import Size, leaves, linear_in
from meshloom.dialects.tir.kernel import Block
from meshloom.dialects.tir.terms import (
    Apply,
    Const,
    Load,
    Reduce,
    Term,
    loads,
    reductions,
    substitute_term,
    transform,
    walk,
)
from meshloom.passes.analysis.masks import compared_sizes, decided
from meshloom.passes.analysis.reindex import reindexed
from meshloom.passes.analysis.structure import most_points
from meshloom.passes.fusion.inlining import one_range_each

_LARGE = 1 << 16
"""Smaller nests would not repay the launches."""

_MOST_PARTS, _MOST_PHASES = 16, 4
_SHORTEST_ROW = 64


def parts(nest: Block) -> list[Block]:
    """Nests that together store what this one does."""
    found = [nest]
    for axis in nest.spatial if (most_points(nest.spatial) or 0) >= _LARGE else ():
        cuts = sorted({0, *_cuts(nest, axis)})
        if isinstance(axis.extent, int) and 1 < len(cuts) <= _MOST_PARTS // len(found):
            spans = list(pairwise([*cuts, axis.extent]))
            found = [_part(each, axis, start, end) for each in found for start, end in spans]
    return found


def _differences(root: Term) -> Iterator[Size]:
    """Each is negative where a comparison holds."""
    return (left - right for left, right in filter(None, map(compared_sizes, walk(root))))


def _cuts(nest: Block, axis: Axis) -> Iterator[int]:
    name, extent = axis
    if not isinstance(extent, int) or nest.target.operands:
        return
    if found := reductions(nest.value):
        # The phases of a transposed convolution have different numbers of taps.
        taps = {each.var for term in found for each in term.axes}
        moving = (leaves(difference) for difference in _differences(nest.value))
        is_phase = any(name in each and each - {name} <= taps for each in moving)
        if extent <= _MOST_PHASES and is_phase and _shortens(nest, axis):
            yield from range(extent)
    elif axis != nest.spatial[-1] or extent >= _SHORTEST_ROW:
        for scale, rest in filter(None, (linear_in(d, name) for d in _differences(nest.value))):
            if scale in (1, -1) and isinstance(rest, int):
                cut = -rest if scale == 1 else rest + 1
                yield from [cut] * (0 < cut < extent)


def _shortens(nest: Block, axis: Axis) -> bool:
    """Whether, for some value of the axis, a sum loses a fair part of its terms."""
    assert isinstance(axis.extent, int)

    def depth(block: Block) -> int:
        return sum(
            most_points(term.axes) or 0 for term in reductions(block.value) if len(loads(term)) > 1
        )

    depths = (depth(_part(nest, axis, n, n + 1)) for n in range(axis.extent))
    return any(_MOST_PHASES * each <= (_MOST_PHASES - 1) * depth(nest) for each in depths)


def _part(nest: Block, axis: Axis, start: int, end: int) -> Block:
    if end - start == 1:
        others = tuple(each for each in nest.spatial if each.var != axis.var)
        moved = reindexed(nest, others, {axis.var: start})
    else:
        spatial = tuple(Axis(a.var, end - start) if a.var == axis.var else a for a in nest.spatial)
        moved = reindexed(nest, spatial, {axis.var: axis.var + start})
    value = transform(decided(moved.value, moved.spatial), _shortened)
    return replace(moved, value=one_range_each(value))


def _shortened(term: Term) -> Term:
    """A sum of products without its last terms, if both factors of each of those are zero."""
    if not (isinstance(term, Reduce) and term.combiner == "sum"):
        return term

    def is_zero(part: Term) -> bool:
        match part:
            case Apply(_, "select", (_, then, otherwise)):
                return is_zero(then) and is_zero(otherwise)
            case Apply(_, "mul" | "cast", args):
                return all(map(is_zero, args))
            case Load(_, buffer, index):
                sizes = zip(index, buffer.shape, strict=True)
                return any(not isinstance(at, Term) and is_nonnegative(at - n) for at, n in sizes)
        return isinstance(part, Const) and part.value == 0

    axes = list(term.axes)
    for n, (name, extent) in enumerate(axes):
        if isinstance(extent, int) and extent > 1:
            last = decided(substitute_term(term.body, {name: extent - 1}), ())
            axes[n] = Axis(name, extent - is_zero(last))
    return replace(term, axes=tuple(axes), body=decided(term.body, tuple(axes)))
