"""Tiles for NumPy: large enough to hide its cost per call, small enough to stay in cache.

Each function lists its choices, the default first.
"""

import itertools

from meshloom.core.bounds import upper_bound
from meshloom.core.sizes import Expr, linear_in
from meshloom.dialects.tir.kernel import Block
from meshloom.dialects.tir.terms import Load, loads, reductions, sizes_in
from meshloom.passes.analysis.attention import Attention
from meshloom.passes.analysis.structure import has_at_most, matmuls
from meshloom.passes.fusion.stencils import SHORT_WINDOW
from meshloom.passes.schedule.tiling import (
    Tiling,
    cover,
    grid_axes,
    head_tiles,
    reduction_tiles,
    row_tiles,
    share,
    volume,
    widest,
)

_MOST_TAPS = 32


def is_one_tile(block: Block) -> bool:
    return has_at_most(block.axes, 1 << 18)


def _taps(nest: Block) -> dict[Expr, int]:
    """Tiles of one for the axes of windows. A tap is a slice, and a whole window is a gather."""
    found = {}
    for term in reductions(nest.value):
        entries = (entry for read in loads(term) for entry in sizes_in(read.index))
        for entry, axis, tap in itertools.product(entries, nest.spatial, term.axes):
            stride, gap = ((linear_in(entry, each.var) or (0, 0))[0] for each in (axis, tap))
            count = upper_bound(tap.extent) or _MOST_TAPS + 1
            if not (isinstance(stride, int) and isinstance(gap, int) and min(stride, gap) > 0):
                continue
            if count <= (_MOST_TAPS if stride < gap * count else SHORT_WINDOW):
                found[tap.var] = 1
    return found


def tilings(nest: Block) -> list[Tiling]:
    return matmul(nest) if matmuls(nest) else rows(nest)


def rows(nest: Block) -> list[Tiling]:
    if taps := _taps(nest):
        along = reduction_tiles(1 << 12, nest.value) | taps
        return [Tiling(along | share(nest.spatial, (1 << n) // volume(along))) for n in (16, 18)]
    # A symbol may be 1, and would then waste its share of the tile. So it is served last.
    axes = tuple(sorted(grid_axes(nest), key=lambda axis: upper_bound(axis.extent) is not None))
    return [Tiling(row_tiles(nest, axes, 1 << 16, 1 << budget)) for budget in (18, 16, 20)]


def matmul(nest: Block) -> list[Tiling]:
    found = matmuls(nest)
    match, tiles = found[0], reduction_tiles(1 << 14, nest.value) | _taps(nest)
    depth = volume(tiles, match.term.axes)
    batch = tuple(a for a in nest.spatial if a not in (*match.rows, *match.columns))
    # BLAS reads a plain operand where it lies. Any other is computed a tile at a time.
    plain = all(isinstance(each.right, Load) for each in found)

    def tiling(elements: int, height: int) -> Tiling:
        columns = share(match.columns, elements >> 6 if plain else max(elements // depth, 16))
        across = share(match.rows, height)
        largest = max(volume(across), volume(columns)) * max(depth, volume(columns))
        return Tiling(tiles | columns | across | share(batch, (1 << 20) // largest))

    return [tiling(1 << 19, 256), tiling(1 << 17, 256), tiling(1 << 21, 1024), tiling(1 << 16, 128)]


def attention(match: Attention) -> list[Tiling]:
    # The heads that share a key are queries too, and must not wait for what the tokens leave.
    tokens = widest(match.queries)
    batch = tuple(a for a in match.scored if a not in tokens)
    # A symbol may be 1, which leaves most of a tile empty. A full tile should stay in cache.
    scores = 1 << (18 if all(upper_bound(a.extent) is not None for a in tokens) else 21)

    def tiling(queries: int, keys: int) -> Tiling:
        tiles = share(tokens, queries) | {match.keys.var: max(cover(match.keys, keys), 2)}
        return Tiling(head_tiles(match) | tiles | share(batch, scores // volume(tiles)))

    return [tiling(128, 1024), tiling(256, 512), tiling(64, 4096)]
