"""A chain on a CPU: a program runs all the stages for one tile of the result.

It keeps each stage's tile, with the border that the next stage's window reaches, in its scratch. So
only the borders are computed twice.
"""

from dataclasses import replace
from functools import partial

from meshloom.core.bounds import Axis
from meshloom.core.sizes import Expr, Size, ceildiv, minimum, total, var
from meshloom.dialects.tir.kernel import Block, Grid
from meshloom.dialects.tir.terms import Buffer, Load, Term, const, is_less, select
from meshloom.passes.analysis.cost import bytes_moved, flops
from meshloom.passes.analysis.reindex import reindexed
from meshloom.passes.fusion.stencils import Chain
from meshloom.passes.schedule.cpu.rows import write_rows
from meshloom.passes.schedule.launches import Launches
from meshloom.passes.schedule.tiler import fits_one_tile
from meshloom.passes.schedule.tiling import cover, share

_TILE, _WIDEST = 8192, 256
"""The points of the result in one program, and how many of them may lie in one row of an image."""

_Region = dict[Expr, tuple[Size, Size]]
"""The start and the length of a stage's tile, along each axis that is divided."""


def _regions(chain: Chain) -> tuple[tuple[Axis, ...], list[_Region]]:
    """The grid, and each stage's tile."""
    tracks = {track[-1].axis: track for track in chain.tracks}
    *outer, inner = (axis for axis in chain.stages[-1].in_memory_order if axis in tracks)
    is_image = any(slide.overlaps for axis in outer for slide in tracks[axis])
    width = cover(inner, _WIDEST if is_image else _TILE)
    tiles = share(tuple(outer), _TILE // width) | {inner.var: width}
    grid, regions = list[Axis](), [_Region() for _ in chain.stages]
    for axis in (*outer, inner):
        if fits_one_tile(axis, length := tiles[axis.var]):
            continue
        grid.append(Axis(var(f"{axis.var.leaf.name}.strip"), ceildiv(axis.extent, length)))
        start = grid[-1].var * length
        regions[-1][axis.var] = start, minimum(length, axis.extent - start)
        for region, slide in zip(regions[-2::-1], tracks[axis][-2::-1], strict=True):
            start = slide.stride * start + slide.low
            length = slide.stride * (length - 1) + slide.width
            region[slide.axis.var] = start, length
    return tuple(grid), regions


def _in_tile(whole: Buffer, tile: Buffer, starts: list[Size], term: Term) -> Term:
    if not (isinstance(term, Load) and term.buffer is whole):
        return term
    pairs = zip(term.index, starts, strict=True)
    return tile[tuple(at if isinstance(at, Term) else at - start for at, start in pairs)]


def launch_tiled_chain(out: Launches, chain: Chain) -> None:
    first, last = chain.stages[0], chain.stages[-1]
    moved = bytes_moved(first.spatial, first.value) + bytes_moved(last.spatial, last.target)
    (grid, regions), stages = _regions(chain), list(chain.stages)
    with out.tiler.loop(grid, {}, Grid(cost=(moved, total(map(flops, stages))))):
        for n, (stage, region) in enumerate(zip(stages, regions, strict=True)):
            spans = {name: region.get(name, (0, extent)) for name, extent in stage.spatial}
            if stage.buffer is not last.buffer:
                entries = (
                    spans[at] if isinstance(at, Expr) else (0, 1) for at in stage.target.index
                )
                starts, shape = zip(*entries, strict=True)
                tile = out.tiler.new_scratch("stage", shape, stage.buffer.dtype)
                moving = partial(_in_tile, stage.buffer, tile, list(starts))
                stages[n + 1] = stages[n + 1].map_terms(moving)
                stage = stage.map_terms(moving)
            axes = tuple(Axis(name, length) for name, (_, length) in spans.items())
            part = reindexed(stage, axes, {name: at + name for name, (at, _) in spans.items()})
            write_rows(out, _zero_outside(part, stage, spans, grid))


def _zero_outside(part: Block, stage: Block, spans: _Region, grid: tuple[Axis, ...]) -> Block:
    """A border may lie outside the stage's result, where a load gives zero."""
    value, zero, ranges = part.value, const(0, part.value.dtype), grid + part.spatial
    for name, extent in stage.spatial:
        at = spans[name][0] + name
        value = select(is_less(at, 0, ranges), zero, value)
        value = select(is_less(at, extent, ranges), value, zero)
    return replace(part, value=value)
