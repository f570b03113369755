"""Reductions in tiles. The order of a sum depends on its own length and layout alone."""

from collections.abc import Callable

from meshloom.core.bounds import Ranges
from meshloom.core.dtypes import DType
from meshloom.core.sizes import Expr, ceildiv
from meshloom.dialects.tir.terms import Reduce, Term, cast, identity
from meshloom.passes.analysis.structure import has_at_most
from meshloom.passes.schedule.cpu.accesses import even_tile
from meshloom.passes.schedule.tiler import Tiler, Tiles, fits_one_tile

_MOST_TILES_IN_F32 = 64
"""The sums of more tiles than these are added in f64, so that the error stops growing."""

_TILE_MULTIPLE = 32
"""Tiles start where a quantised weight's groups and words do."""


def depth_tiles(axes: Ranges, budget: int) -> dict[Expr, int]:
    """Spends a budget of points on reduction axes, the last one first."""
    tiles = {}
    for axis in reversed(axes):
        most = max(budget, 1)
        tiles[axis.var] = even_tile(axis.extent, most, _TILE_MULTIPLE if most % 32 == 0 else 1)
        budget //= tiles[axis.var]
    return tiles


def reduce_in_tiles(
    tiler: Tiler,
    term: Reduce,
    tiles: Tiles,
    axes: Ranges | None = None,
    prepare: Callable[[], object] = lambda: None,
    last: Expr | None = None,
) -> None:
    """Each tile is reduced by itself, and then joins those before it. `axes` are the term's in
    another order, and `prepare` writes what each tile needs first. The open axis `last` is
    innermost in the results.
    """
    axes, combiner = axes or term.axes, term.combiner
    looped = not all(fits_one_tile(axis, tiles[axis.var]) for axis in axes)
    counts = tuple(a._replace(extent=ceildiv(a.extent, tiles[a.var])) for a in axes)
    is_long = term.dtype is DType.F32 and not has_at_most(counts, _MOST_TILES_IN_F32)
    part = total = tiler.allocate(combiner, term, last=last)
    if is_long and combiner == "sum":
        total = tiler.allocate("total", cast(term, DType.F64), last=last)
    if looped:
        tiler.emit(total, identity(combiner, total.dtype))
    with tiler.loop(axes, tiles):
        prepare()
        tiler.emit(part, term.body, combiner, axes, looped and part is total)
        if part is not total:
            tiler.emit(total, cast(part, DType.F64), combiner, accumulate=True)
    result: Term = cast(total, term.dtype)
    tiler.computed[term] = result
