"""Tiles for Triton. Each function lists its choices, the default first."""

from collections.abc import Callable
from typing import NamedTuple

from meshloom.core.bounds import Axis, upper_bound
from meshloom.core.dtypes import DType
from meshloom.core.gpus import Gpu
from meshloom.core.sizes import Expr, power_of_two
from meshloom.dialects.tile import MIN_DOT_DEPTH
from meshloom.dialects.tir.kernel import Block, Grid
from meshloom.dialects.tir.terms import Load, Term, loads, unwidened, walk
from meshloom.passes.analysis.attention import Attention
from meshloom.passes.analysis.structure import (
    Matmul,
    has_at_most,
    is_16_bit_matmul,
    matmuls,
    most_points,
)
from meshloom.passes.schedule.tiling import (
    Tiling,
    cover,
    grid_axes,
    head_tiles,
    is_contiguous,
    reduction_tiles,
    row_tiles,
    share,
    volume,
    widest,
)

FEW_ROWS = 4
"""Up to here, a matmul is a GEMV: it streams its weights past the rows, without tensor cores."""

FEW_QUERIES = 16
"""Up to here, the queries that read the same keys are one tile, and programs split the keys."""

_MANY_KEYS = 8192
_BARRIER_BYTES = 1024
_TILE_BYTES_A_WARP = 24 << 10
"""Three quarters of a warp's registers. Tiles that take more leave too few, and spill."""
_REARRANGING_BYTES = 1 << 16
"""The most shared memory through which Triton moves a tile from one layout to another."""


def rows(nest: Block) -> list[Tiling]:
    """An f64 takes two registers, and its functions many more, so such tiles are smaller."""
    less = 4 if any(term.dtype is DType.F64 for term in walk(nest.value)) else 1
    axes = grid_axes(nest)
    return [
        Tiling(row_tiles(nest, axes, row // less, whole // less), Grid(warps=warps), lanes=True)
        for row, whole, warps in ((2048, 1024, 4), (4096, 2048, 8), (1024, 512, 2), (4096, 4096, 4))
    ]


def streaming(nest: Block) -> list[Tiling]:
    """A GEMV, for a matmul of few rows or one that `tl.dot` cannot take."""
    found = matmuls(nest)
    match, (column,) = found[0], widest(found[0].columns)
    across = share(match.rows, FEW_ROWS)

    def tiling(n: int, k: int, warps: int = 4) -> Tiling:
        tiles = across | reduction_tiles(k // volume(across), nest.value)
        # A short inner dimension leaves room for more columns, while enough programs remain.
        # Each row has its own sums, so more rows leave no more room.
        depth = volume(tiles, match.term.axes)
        room = n * k // (depth * volume(across))
        n = max(n, 512 // depth, min(room, cover(column, 1 << 20) // 256))
        grid = Grid(warps=warps, streaming=has_at_most(match.rows, FEW_ROWS))
        return Tiling(tiles | {column.var: cover(column, n)}, grid, lanes=True)

    if not is_contiguous(match.right, match.term.axes):
        return [tiling(32, 128), tiling(16, 256), tiling(64, 128, 8), tiling(8, 512)]
    n, k = (8 if cover(column, 1 << 15) == 1 << 15 and not found[1:] else 4), 1024
    # One masked tile is better than a full one and a short one, since it is all fetched at once.
    if k < (most_points(match.term.axes) or 0) * volume(across) < 2 * k:
        n, k = n // 2, 2 * k
    others = (1, 2048), (2, 1024), (2, 2048), (2, 4096, 8), (4, 2048, 8), (8, 512), (8, 1024, 8)
    return [tiling(n, k), *(tiling(*each) for each in others)]


class _Dot(NamedTuple):
    """`speed` is the rate of an SM that has such a tile, relative to the best."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    speed: float = 1.0


_LARGE = (
    _Dot(128, 256, 64, 8, 3),
    _Dot(128, 128, 64, 8, 5, 0.93),
    _Dot(128, 128, 64, 4, 4, 0.9),
    _Dot(64, 128, 64, 4, 5, 0.7),
    _Dot(64, 64, 64, 4, 5, 0.5),
)
# With one tile of rows, the weights' bytes set the time, and only narrow tiles fill the GPU.
_LOW = (
    _Dot(64, 128, 128, 4, 4),
    _Dot(64, 64, 128, 4, 4, 0.98),
    _Dot(64, 32, 256, 4, 4, 0.9),
    _Dot(64, 16, 256, 4, 4, 0.7),
)
_WIDE = (_Dot(64, 64, 32, 4, 2), _Dot(32, 64, 32, 4, 2, 0.7), _Dot(64, 32, 32, 4, 3, 0.7))

_HEAVY_TILE = 64 * 64

_MOST_ROW_ELEMENTS = 128 * 64
"""The addresses for a larger tile of rows would spill."""

_EPILOGUE_DEPTH = 1 / 96
"""What an epilogue costs, in steps of the inner dimension for each element of the tile."""


def takes_dot(match: Matmul) -> bool:
    (depth,) = widest(match.term.axes)
    deep = cover(depth, MIN_DOT_DEPTH) == MIN_DOT_DEPTH
    return deep and match.term.dtype is DType.F32 and bool(match.rows)


def dots(nest: Block, gpu: Gpu, usual_rows: int) -> list[Tiling]:
    """Ordered by an estimate of the time for `usual_rows`, which counts whole waves of tiles."""
    found = matmuls(nest)
    match = found[0]
    (row,), (column,), (depth,) = map(widest, (match.rows, match.columns, match.term.axes))
    others = tuple(axis for axis in nest.spatial if axis not in (row, column))
    width, length = (upper_bound(axis.extent) or 1024 for axis in (column, depth))
    large = is_16_bit_matmul(match) and usual_rows > _LOW[0].rows
    boxes = large and gpu.has_descriptors
    # A TMA store stages its whole tile. There is room unless it is f32, or another tile joins it.
    joined = [read for read in nest.reads if {row.var, column.var} <= read.leaves]
    # The bytes that join each element. A gather also holds its addresses.
    joining = sum(read.dtype.itemsize + bool(read.operands) for read in joined)
    stores_box = boxes and nest.buffer.dtype.is_narrow and not joining

    def fitted(dot: _Dot) -> tuple[float, Tiling]:
        m = cover(row, dot.rows)
        k = deepest = cover(depth, min(dot.depth, _MOST_ROW_ELEMENTS // m))
        n = cover(column, max(dot.columns // power_of_two(len(found)), 16))
        count = -(usual_rows // -m) * -(width // -n) * (most_points(others) or 1)
        persistent = boxes and count > gpu.processors

        def staged(k: int, stages: int) -> int:
            operands = {side for each in found for side in (each.left, each.right)}
            tiles = {row.var: m, column.var: n, depth.var: k}
            # The next tile's operands arrive while a persistent program still holds its result.
            result = 2 * m * n if stores_box else min(4 * m * n, _REARRANGING_BYTES)
            loop = sum(_staged(operand, tiles, stages) for operand in operands)
            return loop + result if persistent else max(loop, result)

        k, stages = _within_memory(staged, k, min(dot.stages, _most_stages(gpu)), gpu)
        tiles = reduction_tiles(k, nest.value) | {axis.var: 1 for axis in match.term.axes}
        # Without tensor cores a thread also holds its operands, and four warps may spill those.
        is_heavy = not is_16_bit_matmul(match) and m * n * len(found) >= _HEAVY_TILE
        grid = Grid(
            warps=2 * dot.warps if is_heavy else dot.warps,
            stages=stages,
            programs=gpu.processors * persistent,
            band=8 * (usual_rows > 8 * m),
            load_boxes=boxes,
            store_boxes=stores_box,
        )
        area, waves = m * n * len(found), -(count // -gpu.processors)
        time = waves * area * (length + area * _EPILOGUE_DEPTH) / dot.speed
        # Each halving of the depth to make room costs about a sixth.
        time *= (deepest / k) ** 0.25
        fits = staged(k, stages) + _BARRIER_BYTES <= gpu.shared_memory
        fits &= 4 * area + joining * m * n <= dot.warps * _TILE_BYTES_A_WARP
        tiling = Tiling(tiles | {row.var: m, column.var: n, depth.var: k}, grid)
        return time * (1 if fits else float("inf")), tiling

    choices = _LARGE if large else _LOW if is_16_bit_matmul(match) else _WIDE
    ranked = sorted(map(fitted, choices), key=lambda each: each[0])
    return [tiling for time, tiling in ranked if time < float("inf")] or streaming(nest)


def _most_stages(gpu: Gpu) -> int:
    """AMD's GPUs stage through registers, and gain nothing past two."""
    return 8 if gpu.capability else 2


def _staged(operand: Term, tiles: dict[Expr, int], stages: int) -> int:
    """The shared memory for an operand of `tl.dot`. A computed one needs a tile of its own."""

    def nbytes(term: Term) -> int:
        return term.dtype.itemsize * volume({v: n for v, n in tiles.items() if v in term.leaves})

    operand = unwidened(operand)
    computed = 0 if isinstance(operand, Load) else 2 * nbytes(operand)
    return stages * sum(map(nbytes, loads(operand))) + computed


def _within_memory(
    staged: Callable[[int, int], int], depth: int, stages: int, gpu: Gpu
) -> tuple[int, int]:
    """Gives up stages past three, then depth, then the other stages."""
    while staged(depth, stages) + _BARRIER_BYTES > gpu.shared_memory:
        if stages > 3 or (depth <= MIN_DOT_DEPTH and stages > 1):
            stages -= 1
        elif depth > MIN_DOT_DEPTH:
            depth //= 2
        else:
            break
    return depth, stages


def _splits(keys: Axis, least: int, programs: int | None, gpu: Gpu) -> int:
    """Among how many programs to split the keys, each with at least `least`, to fill the GPU."""
    wanted = power_of_two(4 * gpu.processors // max(programs or gpu.processors, 1))
    return max(min(cover(keys, least * 32) // least, wanted), 1)


def _long_splits(match: Attention, queries: int, gpu: Gpu) -> int:
    """For a few tiles of that many queries on very many keys, as a short text's loss has."""
    programs = -((most_points(match.scored) or 0) // -queries)
    is_idle = (
        0 < programs <= gpu.processors // 4 and (most_points((match.keys,)) or 0) >= _MANY_KEYS
    )
    return _splits(match.keys, _MANY_KEYS // 8, programs, gpu) if is_idle else 1


def each_query(match: Attention, gpu: Gpu) -> list[Tiling]:
    """Flash-Decoding: a program takes one query and some of its keys, without tensor cores."""

    def tiling(n: int, warps: int) -> Tiling:
        splits = _splits(match.keys, n, most_points(match.scored), gpu)
        tiles = head_tiles(match) | {match.keys.var: max(cover(match.keys, n), 2)}
        return Tiling(tiles, Grid(warps=warps), splits=splits, early_values=True)

    # With a page table, 64 keys would take too many registers for all programs to run at once.
    is_paged = any(read.operands for read in loads(match.scores.right))
    first = [tiling(32, 4), tiling(64, 4)] if is_paged else [tiling(64, 4), tiling(32, 4)]
    return [*first, tiling(128, 8), tiling(64, 8), tiling(32, 2)]


def attention(match: Attention, gpu: Gpu) -> list[Tiling]:
    """FlashAttention: a program takes a tile of queries."""
    whole, keys, (query,) = head_tiles(match), match.keys, widest(match.queries)
    width, few = max(whole.values()), has_at_most(match.queries, FEW_QUERIES)
    narrow = is_16_bit_matmul(match.scores) and width <= 128
    # Queries, keys, warps and stages. Four warps hold 128 queries only of a narrow head, and only
    # without the second loop that a mask bound brings.
    choices = [(128, 64, 8, 3), (128, 128, 8, 3), (64, 64, 4, 3), (64, 64, 4, 2)]
    if few or (width <= 64 and match.mask_bound() is None):
        choices.insert(0, (128, 64, 4, 3 if few else 2))
    if not narrow:
        choices = [(32, 32, 4, 1), (16, 32, 4, 1), (32, 32, 8, 2)]
        if width > 64:
            choices = [(32, 16, 8, 1), (16, 16, 4, 1), (16, 32, 8, 1)]
    if match.dtype is not DType.F32 or min(whole.values()) < MIN_DOT_DEPTH:
        # Without `tl.dot`, a matmul takes a register for each query, key and element.
        choices, narrow = [(max(256 // width, 1), 32, 4, 1)], False
    values = [each.value for each in match.sums if each.value]

    def tiling(m: int, n: int, warps: int, stages: int) -> Tiling:
        def staged(n: int, stages: int) -> int:
            tiles = whole | {keys.var: n}
            held = unwidened(match.query).dtype.itemsize * m * (width + n)
            return held + sum(_staged(t, tiles, stages) for t in (match.scores.right, *values))

        m = cover(query, m)
        while m > 16 and staged(MIN_DOT_DEPTH, 1) + _BARRIER_BYTES > gpu.shared_memory:
            m //= 2
        n, stages = _within_memory(staged, n, min(stages, _most_stages(gpu)), gpu)
        others = tuple(axis for axis in match.scored if axis not in match.queries)
        splits = (
            _splits(keys, 256, most_points(others), gpu) if few else _long_splits(match, m, gpu)
        )
        is_whole = not few and splits == 1
        grid = Grid(
            warps=warps,
            stages=stages,
            load_boxes=narrow and gpu.has_descriptors and is_whole,
            store_boxes=narrow and gpu.has_descriptors and is_whole,
            # The last queries see the most keys, so they should not be left for the last wave.
            reversed=match.mask_bound() is not None and is_whole,
        )
        tiles = whole | {query.var: m, keys.var: max(cover(keys, n), 2)}
        return Tiling(tiles, grid, splits=splits, apart=narrow and is_whole)

    return [tiling(*each) for each in choices]
