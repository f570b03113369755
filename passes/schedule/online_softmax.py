"""Attention in one pass over the keys, rescaling its sums whenever the greatest score rises."""

from collections.abc import Callable

from meshloom.core.bounds import Axis, upper_bound
from meshloom.core.sizes import minimum, var
from meshloom.dialects.tir.kernel import Block, Grid
from meshloom.dialects.tir.terms import (
    Load,
    Reduce,
    Term,
    apply,
    cast,
    const,
    replace_terms,
    substitute_term,
    unwidened,
)
from meshloom.passes.fusion.structure import Attention, used_by
from meshloom.passes.schedule.tile_sizes import Tiling
from meshloom.passes.schedule.tiler import Tiler


def _accumulate(
    tiler: Tiler, match: Attention, tiling: Tiling, turn: Axis | None
) -> tuple[Load, list[Load]]:
    """The greatest score, and each sum relative to it, over this program's keys."""
    dtype, keys, tiles = match.top.dtype, match.keys, tiling.tiles
    with tiler.loop(match.scores.term.axes, tiles):
        tiler.hold("query", unwidened(match.query))
    top = tiler.allocate("top", match.top)
    # Not minus infinity: the difference of two of those is NaN.
    tiler.emit(top, const(dtype.limits[0], dtype))
    sums = [tiler.allocate("mixed" if s.value else "total", s.term) for s in match.sums]
    for element in sums:
        tiler.emit(element, const(0, dtype))
    if (last := match.last_key()) is not None:
        visible = tiler.bind_greatest("visible", last + 1, keys.extent)
        keys = Axis(
            keys.var, minimum(visible, keys.extent) if upper_bound(keys.extent) else visible
        )
    with tiler.loop((keys,), tiles, turn=turn):
        tiler.reduce_all(match.score, tiles, lanes=False)
        score = tiler.hold("score", match.score)
        risen = tiler.allocate("risen", top)
        tiler.emit(risen, top)
        tiler.emit(risen, score, "max", (keys,), accumulate=True)
        fade = tiler.hold("fade", apply("exp", top - risen))
        weight = tiler.hold("weight", apply("exp", score - risen))
        for each, element in zip(match.sums, sums, strict=True):
            term: Term = weight
            if each.value:
                term = cast(cast(weight, unwidened(each.value).dtype), dtype) * each.value
            tiler.emit(element, element * fade)
            tiler.emit(element, term, "sum", (keys,), accumulate=True)
        tiler.emit(top, risen)
    return top, sums


def _result(nest: Block, match: Attention, top: Term, sums: list[Term]) -> Term:
    known: dict[Term, Term] = {match.top: top}
    # Inner sums come first, so a factor such as the softmax's total is known when it is needed.
    for each, value in zip(match.sums, sums, strict=True):
        for op, factor in each.factors:
            value = apply(op, value, replace_terms(factor, known))
        known[each.term] = value
    return replace_terms(nest.value, known)


def write_attention(
    tiler: Tiler,
    nest: Block,
    match: Attention,
    tiling: Tiling,
    grid: Grid,
    workspace: Callable[[str, Term, tuple[Axis, ...]], Load],
) -> Block | None:
    """With few queries, `tiling.splits` programs share the keys of each, to fill the device.

    They leave their sums in workspace, and the nest that is returned combines them.
    """
    turn = Axis(var("split.turn"), tiling.splits) if tiling.splits > 1 else None
    split = (turn,) if turn else ()
    with tiler.loop((*match.scored, *split, *match.widths), tiling.tiles, grid):
        top, sums = _accumulate(tiler, match, tiling, turn)
        if turn is None:
            tiler.emit(nest.target, _result(nest, match, top, list(sums)))
            return None
        saved = []
        for element in (top, *sums):
            saved.append(
                workspace("parts", element, (*match.scored, turn, *used_by(element, match.widths)))
            )
            tiler.emit(saved[-1], element)

    def over_splits(combiner: str, level: int, term: Term) -> Term:
        axis = Axis(var(f"k{level}.0"), tiling.splits)
        return Reduce(term.dtype, combiner, (axis,), substitute_term(term, {turn.var: axis.var}))

    greatest = over_splits("max", 1, saved[0])
    joined = [over_splits("sum", 2, part * apply("exp", saved[0] - greatest)) for part in saved[1:]]
    return Block(nest.spatial, nest.target, _result(nest, match, greatest, joined))
