"""Attention in one pass over the keys, rescaling its sums whenever the greatest score rises."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from meshloom.core.bounds import Axis, upper_bound
from meshloom.core.sizes import Expr, Size, minimum, var
from meshloom.dialects.tir.kernel import Block
from meshloom.dialects.tir.terms import (
    Load,
    Reduce,
    Term,
    apply,
    cast,
    const,
    identity,
    loads,
    replace_terms,
    substitute_term,
    unwidened,
    walk,
)
from meshloom.passes.analysis.attention import Attention
from meshloom.passes.analysis.cost import attention_costs
from meshloom.passes.analysis.masks import MaskBound
from meshloom.passes.analysis.structure import used_by
from meshloom.passes.analysis.totals import Totals, finished
from meshloom.passes.schedule.cpu.sums import reduce_in_tiles
from meshloom.passes.schedule.launches import Conditions, Launches
from meshloom.passes.schedule.tiler import Tiler, fits_one_tile
from meshloom.passes.schedule.tiling import Tiling, widest


def _prepare(tiler: Tiler, match: Attention, tiling: Tiling) -> None:
    """Computes once what is the same for every key: the query, and a key that is being added."""
    tiles, key = tiling.tiles, match.keys.var
    for reduction in match.before:
        tiler.reduce_all(reduction, tiles, lanes=False)
    values = [each.value for each in match.sums if each.value]
    for matmul in match.matmuls:
        depth, query = matmul.term.axes, matmul.left if tiling.staging else unwidened(matmul.left)
        varying = (term for term in walk(matmul.right, *values) if key in term.leaves)
        fixed = (t for term in varying for t in term.operands if key not in t.leaves and loads(t))
        for term in dict.fromkeys((query, *fixed)):
            axes = used_by(term, depth)
            if term not in tiler.computed and all(fits_one_tile(a, tiles[a.var]) for a in axes):
                with tiler.loop(axes, tiles):
                    element = tiler.hold("query" if term is query else "fixed", term)
                # Its one tile is the whole axis, so it outlasts that loop.
                tiler.computed[term] = element


class _Run(NamedTuple):
    """Some consecutive keys, and the comparisons whose outcome is known for all of them."""

    start: Size
    length: Size
    decided: Mapping[Term, Term]

    def at(self, term: Term, key: Expr) -> Term:
        return substitute_term(replace_terms(term, self.decided), {key: self.start + key})


def _runs(tiler: Tiler, match: Attention, tiling: Tiling) -> list[_Run]:
    """The keys that a tile of queries can see, from the start of a tile of keys.

    With `apart`, the first run is the whole tiles that are below the reach of all the queries, so
    it needs no causal mask.
    """
    name, extent = match.keys
    first, reach, decided = match.mask_bound() or MaskBound()
    start: Size = 0
    visible, clear, tile = extent, extent, tiling.tiles[name]
    if first:
        start = tiler.bind("hidden", "min", first, extent) // tile * tile
    if reach:
        visible = tiler.bind("visible", "max", reach, extent)
        visible = minimum(visible, extent) if upper_bound(extent) else visible
    if first or not tiling.apart or (upper_bound(extent) or tile + 1) <= tile:
        return [_Run(start, visible - start, {})]
    if reach:
        clear = tiler.bind("clear", "min", reach, extent)
    whole = clear // tile * tile
    runs = _Run(0, whole, dict(decided)), _Run(whole, visible - whole, {})
    return [run for run in runs if run.length != 0]


def _stage(tiler: Tiler, match: Attention, tiling: Tiling, at: Callable[[Term], Term]) -> None:
    """Native code runs its lanes across the keys for the scores, and then across the values."""
    queries, key = {axis.var for axis in match.queries}, match.keys.var
    for matmul in match.matmuls:
        keys = partial(tiler.hold, "keys", at(matmul.right), last=key)
        term = at(matmul.term)
        assert isinstance(term, Reduce)
        reduce_in_tiles(tiler, term, tiling.tiles, prepare=keys)
    by_query = (t for t in tiler.unknown(at(match.score)) if not queries.isdisjoint(t.leaves))
    for part in dict.fromkeys(part for term in by_query for part in term.operands):
        is_shared = key in part.leaves and queries.isdisjoint(part.leaves)
        if is_shared and part.operands and loads(part) and part not in tiler.computed:
            tiler.hold("of_keys", part, last=key)
    for value in (each.value for each in match.sums if each.value and tiling.staging == "both"):
        tiler.hold("values", at(value), last=match.widths[0].var)


def _accumulate(tiler: Tiler, match: Attention, tiling: Tiling, turn: Axis | None) -> Totals:
    """Over this program's keys."""
    dtype, key, tiles = match.dtype, match.keys.var, tiling.tiles
    _prepare(tiler, match, tiling)

    def accumulator(name: str, like: Term, start: Term) -> Load:
        tiler.emit(element := tiler.allocate(name, like), start)
        return element

    top = None
    if match.is_softmax:
        # Not minus infinity: the difference of two of those is NaN.
        top = accumulator("top", match.score, const(dtype.limits[0], dtype))
    sums = [
        accumulator("mixed" if s.value else "total", s.term, const(0, dtype)) for s in match.sums
    ]
    plain = [accumulator(t.combiner, t, identity(t.combiner, t.dtype)) for t, _ in match.plain]
    prepared, row = tiler.computed, next(iter(widest(match.queries)), None)
    # On a GPU, a branch in the loop would keep the next tile's loads from starting early.
    mask = match.loaded_mask() if tiling.staging else None
    for run in _runs(tiler, match, tiling):
        keys, at = Axis(key, run.length), partial(run.at, key=key)
        tiler.computed = dict(prepared)
        with (
            tiler.loop((keys,), tiles, turn=turn),
            tiler.only_where(at(mask), row) if mask else nullcontext(),
        ):
            values = [each.value and at(each.value) for each in match.sums]
            for read in loads(*filter(None, values)) if tiling.early_values else ():
                if key in read.leaves:
                    tiler.hold("values", read)
            if tiling.staging:
                _stage(tiler, match, tiling, at)
            for matmul in match.matmuls:
                tiler.reduce_all(at(matmul.term), tiles, lanes=False)
            score = at(match.score)
            weight: Term = tiler.computed.get(score) or tiler.hold("score", score)
            for (term, body), element in zip(match.plain, plain, strict=True):
                tiler.emit(element, at(body), term.combiner, (keys,), accumulate=True)
            if top:
                risen = tiler.allocate("risen", top)
                tiler.emit(risen, top)
                finite = (
                    weight if _is_plain_softmax(match) else apply("min", weight, dtype.limits[1])
                )
                tiler.emit(risen, finite, "max", (keys,), accumulate=True)
                fade = tiler.hold("fade", apply("exp", top - risen))
                weight = tiler.hold("weight", apply("exp", weight - risen))
            for each, value, element in zip(match.sums, values, sums, strict=True):
                part = tiler.hold("scaled", weight * at(each.scale)) if each.scale else weight
                if value:
                    narrow = unwidened(value).dtype
                    # Only the weights of a softmax, or those that the model rounds, surely fit.
                    fits = (top and not each.scale) or unwidened(match.score).dtype is narrow
                    part = cast(cast(part, narrow), dtype) if fits and not tiling.staging else part
                    part *= value
                if top:
                    tiler.emit(element, element * fade)
                tiler.emit(element, part, "sum", (keys,), accumulate=True)
            if top:
                tiler.emit(top, risen)
    tiler.computed = prepared
    return Totals(top, list(sums), list(plain))


def _is_plain_softmax(match: Attention) -> bool:
    """Any other shift may be finite where a score is infinite, as that of a log-sum-exp is."""
    return all(match.is_top(each.shifts) for each in match.sums)


def write_attention(
    out: Launches, nest: Block, tiling: Tiling, conditions: Conditions
) -> Block | None:
    """With few queries, `tiling.splits` programs share the keys of each, to fill the device. They
    leave their totals in workspace, and the nest that is returned combines them.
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
        totals = _accumulate(tiler, match, tiling, turn)
        if turn is None:
            tiler.emit(nest.target, replace_terms(nest.value, finished(match, totals)))
            return None

        def saved(element: Term) -> Term:
            spans = (*match.scored, turn, *used_by(element, match.widths))
            tiler.emit(place := out.new_workspace("parts", element, spans), element)
            return place

        top = totals.top and saved(totals.top)
        sums, plain = list(map(saved, totals.sums)), list(map(saved, totals.plain))

    def over_splits(combiner: str, level: int, term: Term) -> Term:
        axis = Axis(var(f"k{level}.0"), tiling.splits)
        return Reduce(term.dtype, combiner, (axis,), substitute_term(term, {turn.var: axis.var}))

    greatest = top and over_splits("max", 1, top)
    if top and greatest:
        sums = [part * apply("exp", top - greatest) for part in sums]
    combiners = (term.combiner for term, _ in match.plain)
    joined = [
        over_splits(combiner, 1, part) for combiner, part in zip(combiners, plain, strict=True)
    ]
    known = finished(
        match, Totals(greatest, [over_splits("sum", 2, part) for part in sums], joined)
    )
    return replace(nest, value=replace_terms(nest.value, known))
