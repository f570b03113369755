"""Attention in one pass over the keys, rescaling its sums whenever the greatest score rises."""

from dataclasses import replace

from meshloom.core.bounds import Axis, upper_bound
from meshloom.core.sizes import Size, minimum, var
from meshloom.dialects.tir.kernel import Block
from meshloom.dialects.tir.terms import (
    Load,
    Reduce,
    Term,
    apply,
    cast,
    const,
    loads,
    replace_terms,
    substitute_term,
    unwidened,
    walk,
)
from meshloom.passes.analysis.structure import Attention, used_by
from meshloom.passes.schedule.launches import Conditions, Launches
from meshloom.passes.schedule.tiler import Tiler
from meshloom.passes.schedule.tiling import Tiling
from meshloom.passes.schedule.work import attention_costs


def _prepare(tiler: Tiler, match: Attention, tiling: Tiling) -> None:
    """Computes once what is the same for every key: the query, and a key that is being added."""
    tiles, query = tiling.tiles, match.query if tiling.staging else unwidened(match.query)
    for reduction in match.before:
        tiler.reduce_all(reduction, tiles, lanes=False)
    depth, key = match.scores.term.axes, match.keys.var
    operands = match.scores.right, *(each.value for each in match.sums if each.value)
    varying = (term for term in walk(*operands) if key in term.leaves)
    fixed = (t for term in varying for t in term.operands if key not in t.leaves and loads(t))
    for term in dict.fromkeys((query, *fixed)):
        with tiler.loop(used_by(term, depth), tiles):
            tiler.hold("query" if term is query else "fixed", term)


def _stage(tiler: Tiler, match: Attention, tiling: Tiling) -> None:
    """Native code runs its lanes across the keys for the scores, and then across the values."""
    with tiler.loop(match.scores.term.axes, tiling.tiles):
        tiler.hold("keys", match.scores.right, last=match.keys.var)
    queries, key = {axis.var for axis in match.queries}, match.keys.var
    by_query = (term for term in tiler.unknown(match.score) if not queries.isdisjoint(term.leaves))
    for part in dict.fromkeys(part for term in by_query for part in term.operands):
        is_shared = key in part.leaves and queries.isdisjoint(part.leaves)
        if is_shared and part.operands and loads(part) and part not in tiler.computed:
            tiler.hold("of_keys", part, last=key)
    for value in (each.value for each in match.sums if each.value and tiling.staging == "both"):
        tiler.hold("values", value, last=match.widths[0].var)


def _runs(tiler: Tiler, match: Attention, tiling: Tiling) -> list[tuple[Size, Size, Term]]:
    """The keys that can be seen, as runs with their start, length and score.

    For a tile of queries, the first run is the whole tiles that all of them see, so it needs no
    masks.
    """
    name, extent = match.keys
    visible, clear, score, tile = extent, extent, match.score, tiling.tiles[name]
    if mask_bound := match.mask_bound():
        visible = tiler.bind("visible", "max", mask_bound.reach, extent)
        visible = minimum(visible, extent) if upper_bound(extent) else visible
    if not tiling.apart or (upper_bound(extent) or tile + 1) <= tile:
        return [(0, visible, score)]
    if mask_bound:
        clear = tiler.bind("clear", "min", mask_bound.reach, extent)
        score = replace_terms(score, {mask_bound.comparison: mask_bound.outcome})
    whole = clear // tile * tile
    runs = (0, whole, score), (whole, visible - whole, match.score)
    return [run for run in runs if run[1] != 0]


def _accumulate(
    tiler: Tiler, match: Attention, tiling: Tiling, turn: Axis | None
) -> tuple[Load, list[Load]]:
    """The greatest score, and each sum relative to it, over this program's keys."""
    dtype, key, tiles = match.top.dtype, match.keys.var, tiling.tiles
    _prepare(tiler, match, tiling)
    top = tiler.allocate("top", match.top)
    # Not minus infinity: the difference of two of those is NaN.
    tiler.emit(top, const(dtype.limits[0], dtype))
    sums = [tiler.allocate("mixed" if s.value else "total", s.term) for s in match.sums]
    for element in sums:
        tiler.emit(element, const(0, dtype))
    prepared = tiler.computed
    for start, length, score in _runs(tiler, match, tiling):
        keys, score = Axis(key, length), substitute_term(score, {key: start + key})
        tiler.computed = dict(prepared)
        with tiler.loop((keys,), tiles, turn=turn):
            values = [s.value and substitute_term(s.value, {key: start + key}) for s in match.sums]
            for read in loads(*filter(None, values)) if tiling.early_values else ():
                if key in read.leaves:
                    tiler.hold("values", read)
            if tiling.staging:
                _stage(tiler, match, tiling)
            tiler.reduce_all(score, tiles, lanes=False)
            score = tiler.hold("score", score)
            risen = tiler.allocate("risen", top)
            tiler.emit(risen, top)
            tiler.emit(risen, score, "max", (keys,), accumulate=True)
            fade = tiler.hold("fade", apply("exp", top - risen))
            weight = tiler.hold("weight", apply("exp", score - risen))
            for value, element in zip(values, sums, strict=True):
                term: Term = weight
                if value:
                    operand = dtype if tiling.staging else unwidened(value).dtype
                    term = cast(cast(weight, operand), dtype) * value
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
    out: Launches, nest: Block, tiling: Tiling, conditions: Conditions
) -> Block | None:
    """With few queries, `tiling.splits` programs share the keys of each, to fill the device.

    They leave their sums in workspace, and the nest that is returned combines them.
    """
    match, tiler = Attention.match(nest), out.tiler
    assert match is not None
    turn = Axis(var("split.turn"), tiling.splits) if tiling.splits > 1 else None
    cost = attention_costs(match, *(() if turn else (nest.target,)))
    # The order of the programs follows the queries if it is reversed, and else the keys' buffer.
    scored = sorted(match.scored, key=lambda a: tiling.grid.reversed and a not in match.queries)
    axes = (*scored, *((turn,) if turn else ()), *match.widths)
    tiler.computed = {}
    with tiler.loop(axes, tiling.tiles, replace(tiling.grid, conditions=conditions, cost=cost)):
        top, sums = _accumulate(tiler, match, tiling, turn)
        if turn is None:
            tiler.emit(nest.target, _result(nest, match, top, list(sums)))
            return None
        saved = []
        for element in (top, *sums):
            spans = (*match.scored, turn, *used_by(element, match.widths))
            saved.append(out.new_workspace("parts", element, spans))
            tiler.emit(saved[-1], element)

    def over_splits(combiner: str, level: int, term: Term) -> Term:
        axis = Axis(var(f"k{level}.0"), tiling.splits)
        return Reduce(term.dtype, combiner, (axis,), substitute_term(term, {turn.var: axis.var}))

    greatest = over_splits("max", 1, saved[0])
    joined = [over_splits("sum", 2, part * apply("exp", saved[0] - greatest)) for part in saved[1:]]
    return Block(nest.spatial, nest.target, _result(nest, match, greatest, joined))
