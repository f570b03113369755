"""The rows, the panels and the depth that one program of a matmul takes."""

import math

from meshloom.core.bounds import typical, typical_points
from meshloom.core.cpus import Cpu
from meshloom.core.dtypes import DType
from meshloom.core.sizes import ceildiv
from meshloom.dialects.tir.kernel import Grid
from meshloom.dialects.tir.terms import loads, reductions
from meshloom.passes.analysis.structure import most_points, result_mask, used_by
from meshloom.passes.schedule.cpu.accesses import even_tile, is_contiguous, strides
from meshloom.passes.schedule.cpu.matmul_sides import (
    USUAL_ROWS,
    Sides,
    depth_axes,
    is_packed,
    is_panel,
)
from meshloom.passes.schedule.tiling import Tiling

FEW_ROWS = 24
"""Up to here the weights stream from memory past the rows, and are widened where they are used."""

_STREAM_AHEAD = 1024
_SOME_ROWS = 128
"""Up to here a panel is used so briefly that the next one is worth prefetching."""

_GEMV_PANELS = (2, 4, 1)
_INTEGER_TILES = ((132, 2), (72, 2), (48, 4))
_GEMM_TILES = ((USUAL_ROWS, 2), (132, 8), (132, 4), (264, 4), (528, 1))
"""The rows and the panels of one program, the default first."""

_SHORT, _WIDE, _LARGE = (66, 12), (132, 8), (264, 8)
"""What a large matmul in f32 takes in place of the default. See `_gemm_tiles`."""

_MASKED = 264, 4
"""Narrow, so that few of its results are computed only to be masked."""

_MANY_PROGRAMS = 24
"""With fewer programs than these, some threads would wait for the last."""

_CACHED = 1 << 21
"""Panels of so many elements in all stay in the last cache from one tile of rows to the next."""

_LEAST_CHUNK = 4096


def has_few_rows(most_rows: int | None) -> bool:
    return most_rows is not None and most_rows <= FEW_ROWS


def _programs(sides: Sides, tile: tuple[int, int], cpu: Cpu) -> int:
    tiles = {sides.rows[-1]: tile[0], sides.columns[-1]: tile[1] * cpu.panel}
    return math.prod(-(typical(a.extent) // -tiles.get(a, 1)) for a in sides.nest.spatial)


def depth_chunks(sides: Sides, cpu: Cpu) -> int:
    """Into how many equal parts to cut the first axis of a long depth, if the result is too small
    to give each thread a large tile, as a weight's gradient may be.
    """
    (term, *others), nest = reductions(sides.nest.value), sides.nest
    if others or sides.rounded or not sides.rows or result_mask(nest, sides.columns):
        return 1
    is_static = all(isinstance(axis.extent, int) for axis in (*nest.spatial, *term.axes))
    if not is_static or nest.target.operands or is_packed(term, cpu):
        return 1
    wanted = -(_MANY_PROGRAMS // -max(_programs(sides, _LARGE, cpu), 1))
    most = min(wanted, (most_points(term.axes) or 0) // _LEAST_CHUNK)
    return next((n for n in range(most, 1, -1) if term.axes[0].extent % n == 0), 1)


def _is_straight(sides: Sides, cpu: Cpu) -> bool:
    """A store that transposes touches too many cache lines for a wide tile, or to prefetch."""
    return strides([sides.nest.target], sides.columns[-1], cpu.lanes) == {1}


def _gemm_tiles(sides: Sides, cpu: Cpu) -> tuple[tuple[int, int], ...]:
    """A wide tile writes long runs of each row. Few rows stay in the second cache for all its
    panels, but those are then fetched oftener, or even staged.
    """
    operands, column = sides.operands(), sides.columns[-1]
    is_f32 = all(read.dtype is DType.F32 for *_, right in operands for read in loads(right))
    if not is_f32 or not _is_straight(sides, cpu):
        return _GEMM_TILES
    if (mask := result_mask(sides.nest, sides.columns)) and all(
        used_by(mask, side) for side in (sides.rows, sides.columns)
    ):
        return (_MASKED, *_GEMM_TILES)
    is_direct = all(
        is_panel(right, depth_axes(term)[-1], cpu) and is_contiguous(right, column, cpu.lanes)
        for term, _, right in operands
    )
    depth = sum(typical_points(term.axes) for term, *_ in operands)
    is_cached = depth * typical(column.extent) <= _CACHED
    best = _LARGE if not is_direct else _SHORT if is_cached else _WIDE
    fitting = (tile for tile in (best, _WIDE) if _programs(sides, tile, cpu) >= _MANY_PROGRAMS)
    return (*fitting, *_GEMM_TILES)


def tilings(sides: Sides, cpu: Cpu, most_rows: int | None) -> list[Tiling]:
    """The default is first."""
    is_few, column = has_few_rows(most_rows), sides.columns[-1]
    if is_few:
        shapes = tuple((FEW_ROWS, panels) for panels in _GEMV_PANELS)
        grid = Grid(prefetch=_STREAM_AHEAD)
    else:
        shapes = _INTEGER_TILES if sides.rounded else _gemm_tiles(sides, cpu)
        ahead = cpu.depth * cpu.panel * 4 if (most_rows or math.inf) <= _SOME_ROWS else 0
        grid = Grid(prefetch=ahead, early_results=_is_straight(sides, cpu))
    padded, found = ceildiv(column.extent, cpu.panel) * cpu.panel, []
    # A store that transposes needs tiles that start where a vector of rows does.
    step = cpu.rows if is_few or _is_straight(sides, cpu) else math.lcm(cpu.rows, cpu.lanes)
    for rows, panels in shapes:
        most = panels * cpu.panel
        width = cpu.columns if padded % cpu.columns == most % cpu.columns == 0 else cpu.panel
        tiles = {column.var: max(even_tile(padded, most, width), cpu.panel)}
        tiles |= {axis.var: even_tile(axis.extent, rows, step) for axis in sides.rows[-1:]}
        found.append(Tiling(tiles, grid))
    return found
