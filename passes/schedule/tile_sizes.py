"""How large the tiles are, for each structure and target."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from meshloom.core.bounds import Axis, Ranges, upper_bound
from meshloom.core.dtypes import DType
from meshloom.core.sizes import Expr, leaves, power_of_two
from meshloom.dialects.tile import MIN_DOT_DEPTH
from meshloom.dialects.tir.kernel import Block
from meshloom.dialects.tir.terms import Load, Term, loads, reductions, sizes_in, unwidened, walk
from meshloom.passes.fusion.structure import MAX_HEAD_WIDTH, Attention, Product, is_narrow_product

FEW_ROWS = 4
"""Up to here, a product streams its weights past the rows, and uses no tensor cores."""

ROW_BUCKETS = (1, 64, 1024)
"""Where the number of rows is a symbol, each of these limits gets a schedule of its own."""


@dataclass(frozen=True)
class Tiling:
    """`lanes` and `splits` are explained at `Tiler.reduce_all` and `write_attention`."""

    tiles: dict[Expr, int] = field(default_factory=dict)
    warps: int = 4
    stages: int = 1
    lanes: bool = False
    splits: int = 1


def _cover(axis: Axis, limit: int) -> int:
    """The widest useful tile for an axis."""
    bound = upper_bound(axis.extent)
    return limit if bound is None else min(limit, power_of_two(bound))


def _share(axes: Ranges, budget: int) -> dict[Expr, int]:
    """Spends a budget of elements on the axes, the last one first."""
    tiles = {}
    for axis in reversed(axes):
        tiles[axis.var] = _cover(axis, max(budget, 1))
        budget //= tiles[axis.var]
    return tiles


def _volume(tiles: dict[Expr, int]) -> int:
    return math.prod(tiles.values())


def _widest(axes: Ranges) -> Ranges:
    """The one axis of several that gets a tile; the others go over the grid."""
    return tuple(sorted(axes, key=lambda axis: _cover(axis, 1 << 20))[-1:])


def _is_contiguous(term: Term, axes: Ranges) -> bool:
    """Whether the largest buffer that the term reads has one of these axes innermost."""
    accesses = sorted(loads(term), key=lambda access: len(access.leaves))
    inner = leaves(*sizes_in(accesses[-1].index[-1:])) if accesses else frozenset()
    return any(axis.var in inner for axis in axes)


def _reduction_tiles(root: Term, budget: int) -> dict[Expr, int]:
    tiles: dict[Expr, int] = {}
    for term in reductions(root):
        for name, tile in _share(term.axes, budget).items():
            tiles[name] = max(tile, tiles.get(name, 1))
    return tiles


def _head_tiles(match: Attention) -> dict[Expr, int]:
    """A head's query, key and value vectors are each one tile."""
    axes = (*match.widths, *match.scores.term.axes)
    return {axis.var: max(_cover(axis, MAX_HEAD_WIDTH), 2) for axis in axes}


def grid_axes(nest: Block) -> Ranges:
    """The axes that programs divide. A program walks the others, after its reductions."""
    found = reductions(nest.value)
    return tuple(a for a in nest.spatial if not found or any(a.var in r.leaves for r in found))


def _row_tiling(nest: Block, row_budget: int, budget: int) -> dict[Expr, int]:
    rows, found = grid_axes(nest), reductions(nest.value)
    strided = bool(found and rows) and not _is_contiguous(found[0].body, found[0].axes)
    along = _reduction_tiles(nest.value, row_budget // (32 if strided else 1))
    after = _share(tuple(axis for axis in nest.spatial if axis not in rows), row_budget)
    widest = max([_volume(after), *(_volume({a.var: along[a.var] for a in r.axes}) for r in found)])
    return along | after | _share(rows, max(budget // widest, 32 if strided else 1))


@dataclass(frozen=True)
class Gpu:
    """Tiles for Triton. `shared_memory` is the most bytes that one program may stage."""

    shared_memory: int

    def rows(self, nest: Block) -> Tiling:
        return Tiling(_row_tiling(nest, 2048, 1024), lanes=True)

    def product(self, nest: Block, found: Sequence[Product], rows: int | None) -> Tiling:
        """`rows` is the most rows that there can be, if that is known."""
        match = found[0]
        depth = _widest(match.term.axes)
        streams = rows is not None and rows <= FEW_ROWS
        if (
            streams
            or _cover(depth[0], MIN_DOT_DEPTH) < MIN_DOT_DEPTH
            or match.term.dtype is not DType.F32
        ):
            return self._streaming(nest, match)
        narrow = is_narrow_product(match)
        # Rows, columns, depth, warps, stages.
        if not narrow:
            m, n, k, warps, stages = 64, 64, 32, 4, 2
        elif rows is not None and rows <= 64:
            m, n, k, warps, stages = 64, 128, 128, 4, 4
        elif rows is not None and rows <= 1024:
            m, n, k, warps, stages = 128, 128, 64, 8, 5
        else:
            m, n, k, warps, stages = 128, 256, 64, 8, 3
        (row,), (column,) = _widest(match.rows), _widest(match.columns)
        n = max(n // power_of_two(len(found)), 16)
        # With a single tile of rows, only the columns can keep the card's processors busy.
        while rows is not None and rows <= m and n > 32 and _cover(column, 64 * n) < 64 * n:
            n //= 2
        m, n, k = _cover(row, m), _cover(column, n), _cover(depth[0], k)

        def staged() -> int:
            operands = {side for each in found for side in (each.left, each.right)}
            return stages * sum(
                t.dtype.itemsize * k * (m if row.var in t.leaves else n)
                for t in walk(*operands)
                if isinstance(t, Load) and (row.var in t.leaves or column.var in t.leaves)
            )

        while staged() > self.shared_memory and (stages > 1 or k > MIN_DOT_DEPTH):
            if stages > 3 or k == MIN_DOT_DEPTH:
                stages -= 1
            else:
                k //= 2
        tiles = _reduction_tiles(nest.value, k) | {a.var: 1 for a in match.term.axes}
        return Tiling(tiles | {row.var: m, column.var: n, depth[0].var: k}, warps, stages)

    def _streaming(self, nest: Block, match: Product) -> Tiling:
        (column,) = _widest(match.columns)
        if _is_contiguous(match.right, match.term.axes):
            n, k = (8 if _cover(column, 1 << 15) == 1 << 15 else 4), 1024
        else:
            n, k = 32, 128
        tiles = _share(match.rows, FEW_ROWS)
        tiles |= _reduction_tiles(nest.value, k // _volume(tiles))
        # A short inner dimension leaves room for more columns, while enough programs remain.
        depth = _volume({axis.var: tiles[axis.var] for axis in match.term.axes})
        n = max(n, 512 // depth, min(4096 // depth, _cover(column, 1 << 20) // 256))
        return Tiling(tiles | {column.var: _cover(column, n)}, lanes=True)

    def attention(self, match: Attention, rows: int | None) -> Tiling:
        whole = _head_tiles(match)
        keys = match.keys
        if rows is not None and rows <= 1:
            splits = max(_cover(keys, 64 * 16) // 64, 1)
            return Tiling(whole | {keys.var: max(_cover(keys, 64), 2)}, splits=splits)
        narrow, width = is_narrow_product(match.scores), max(whole.values())
        m, n, stages = (128, 64, 2) if narrow and width <= 128 else (32, 32, 1)
        if match.top.dtype is not DType.F32 or min(whole.values()) < MIN_DOT_DEPTH:
            # Without `tl.dot`, a product takes a register for each query, key and element.
            m, n, stages = max(256 // width, 1), 32, 1
        itemsize = unwidened(match.query).dtype.itemsize
        while itemsize * (width * (m + 2 * n * stages) + m * n) > self.shared_memory and m > 16:
            m, n = m // 2, max(n // 2, 16)
        tiles = {axis.var: _cover(axis, m) for axis in _widest(match.queries)}
        return Tiling(whole | tiles | {keys.var: max(_cover(keys, n), 2)}, stages=stages)


@dataclass(frozen=True)
class Cpu:
    """Tiles for NumPy: large enough to hide its cost per call, small enough to stay in cache."""

    def rows(self, nest: Block) -> Tiling:
        return Tiling(_row_tiling(nest, 1 << 16, 1 << 18))

    def product(self, nest: Block, found: Sequence[Product], rows: int | None) -> Tiling:
        match = found[0]
        tiles = _reduction_tiles(nest.value, 1 << 14)
        depth = _volume({axis.var: tiles[axis.var] for axis in match.term.axes})
        # BLAS reads a plain operand where it lies. Any other is computed a tile at a time.
        plain = all(isinstance(each.right, Load) for each in found)
        columns = _share(match.columns, 1 << 13 if plain else max((1 << 19) // depth, 16))
        across = _share(match.rows, 256)
        batch = tuple(a for a in nest.spatial if a not in (*match.rows, *match.columns))
        largest = max(_volume(across), _volume(columns)) * max(depth, _volume(columns))
        return Tiling(tiles | columns | across | _share(batch, (1 << 20) // largest))

    def attention(self, match: Attention, rows: int | None) -> Tiling:
        whole = _head_tiles(match)
        tiles = _share(match.queries, 128) | {match.keys.var: max(_cover(match.keys, 1024), 2)}
        batch = tuple(a for a in match.scored if a not in match.queries)
        return Tiling(whole | tiles | _share(batch, (1 << 21) // _volume(tiles)))
