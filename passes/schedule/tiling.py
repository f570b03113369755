"""How a nest is cut into tiles, and what the choices of every target build on."""

import math
from dataclasses import dataclass, field
from typing import Literal

from meshloom.core.bounds import Axis, Ranges, upper_bound
from meshloom.core.sizes import Expr, leaves, power_of_two
from meshloom.dialects.tir.kernel import Block, Grid
from meshloom.dialects.tir.terms import Term, loads, reductions, sizes_in
from meshloom.passes.analysis.attention import MAX_HEAD_WIDTH, Attention
from meshloom.passes.analysis.structure import has_at_most

_PART_OF_HEAD = 128


@dataclass(frozen=True)
class Tiling:
    """`lanes` is explained at `Tiler.reduce_all`, and `splits` at `write_attention`. With
    `apart`, attention has one loop for the keys that need a mask and one for those that do not.
    With `early_values`, it asks for a tile of values before it works on that tile's keys.
    `staging` says what it first widens into scratch, of which the keys are also transposed.
    """

    tiles: dict[Expr, int] = field(default_factory=dict)
    grid: Grid = field(default_factory=Grid)
    lanes: bool = False
    splits: int = 1
    apart: bool = False
    early_values: bool = False
    staging: Literal["keys", "both"] | None = None


def cover(axis: Axis, limit: int) -> int:
    """The widest useful tile for an axis."""
    bound = upper_bound(axis.extent)
    return limit if bound is None else min(limit, power_of_two(bound))


def share(axes: Ranges, budget: int) -> dict[Expr, int]:
    """Spends a budget of elements on the axes, the last one first."""
    tiles = {}
    for axis in reversed(axes):
        tiles[axis.var] = cover(axis, max(budget, 1))
        budget //= tiles[axis.var]
    return tiles


def volume(tiles: dict[Expr, int], axes: Ranges | None = None) -> int:
    return math.prod(tiles.values() if axes is None else (tiles[axis.var] for axis in axes))


def widest(axes: Ranges) -> Ranges:
    """The one axis of several that gets a tile; the others go over the grid."""
    return tuple(sorted(axes, key=lambda axis: cover(axis, 1 << 20))[-1:])


def is_contiguous(term: Term, axes: Ranges) -> bool:
    """Whether the largest buffer that the term reads has one of these axes innermost."""
    accesses = sorted(loads(term), key=lambda access: len(access.leaves))
    inner = leaves(*sizes_in(accesses[-1].index[-1:])) if accesses else frozenset()
    return any(axis.var in inner for axis in axes)


def reduction_tiles(budget: int, *roots: Term) -> dict[Expr, int]:
    tiles: dict[Expr, int] = {}
    for term in reductions(*roots):
        for name, tile in share(term.axes, budget).items():
            tiles[name] = max(tile, tiles.get(name, 1))
    return tiles


def head_tiles(match: Attention) -> dict[Expr, int]:
    """A head's query, key and value vectors are each one tile, unless they are very wide."""
    whole: dict[Expr, int] = {}
    for axis in (*match.widths, *(axis for each in match.matmuls for axis in each.term.axes)):
        tile = (
            cover(axis, MAX_HEAD_WIDTH) if has_at_most((axis,), MAX_HEAD_WIDTH) else _PART_OF_HEAD
        )
        whole[axis.var] = max(tile, whole.get(axis.var, 2))
    return reduction_tiles(max(whole.values()), *match.before) | whole


def grid_axes(nest: Block) -> Ranges:
    """The axes that programs divide. A program walks the others, after its reductions."""
    found = reductions(nest.value)
    return tuple(a for a in nest.spatial if not found or any(a.var in r.leaves for r in found))


def row_tiles(nest: Block, rows: Ranges, row_budget: int, budget: int) -> dict[Expr, int]:
    """A tile has up to `row_budget` elements of a row, and more `rows` up to `budget` in all."""
    found = reductions(nest.value)
    strided = bool(found and rows) and not is_contiguous(found[0].body, found[0].axes)
    # Neighbours in memory are then in different rows, so a tile needs many rows, and shorter ones.
    row_budget //= 32 if strided else 1
    along = reduction_tiles(row_budget, nest.value)
    after = share(tuple(axis for axis in nest.spatial if axis not in rows), row_budget)
    longest = max([volume(after), *(volume(along, term.axes) for term in found)])
    return along | after | share(rows, max(budget // longest, 32 if strided else 1))
