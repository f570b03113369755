"""A chain on the `numpy` target: all its stages advance together, a strip at a time.

Each stage computes only the rows that are new in a strip, and runs ahead of its reader by as many
rows as that one's window reaches. `compact-buffers` then makes its buffer a rolling one.
"""

import math
from collections.abc import Sequence

from meshloom.core.bounds import Axis, Ranges, simplify, upper_bound
from meshloom.core.sizes import Size, ceildiv, minimum, power_of_two, total, var
from meshloom.dialects.tir.kernel import Block, Grid
from meshloom.passes.analysis.cost import bytes_moved, flops
from meshloom.passes.analysis.reindex import reindexed
from meshloom.passes.fusion.stencils import Chain, Slide
from meshloom.passes.schedule import numpy_tiles
from meshloom.passes.schedule.launches import Launches
from meshloom.passes.schedule.tiler import fits_one_tile

_STRIP_ELEMENTS = 1 << 16
_USUAL_LENGTH = 256
"""What is assumed of a length that is a symbol."""


def launch_chain(out: Launches, chain: Chain) -> None:
    *earlier, last = stages = chain.stages
    out.tiler.scratch += (stage.buffer for stage in earlier)
    moved = bytes_moved(stages[0].spatial, stages[0].value) + bytes_moved(last.spatial, last.target)
    with out.tiler.loop((), {}, Grid(cost=(moved, total(map(flops, stages))))):
        _write(out, stages, chain.tracks, ())


def _part(stage: Block, axis: Axis, start: Size, most: int, ranges: Ranges) -> Block:
    """The stage for up to `most` values of one axis."""
    short = Axis(axis.var, simplify(minimum(most, axis.extent - start), ranges))
    spatial = tuple(short if each.var == axis.var else each for each in stage.spatial)
    return reindexed(stage, spatial, {axis.var: start + axis.var})


def _cross_section(stage: Block, axis: Axis) -> int:
    others = (upper_bound(each.extent) for each in stage.spatial if each.var != axis.var)
    return math.prod(power_of_two(bound or _USUAL_LENGTH) for bound in others)


def _write(
    out: Launches, stages: Sequence[Block], tracks: Sequence[tuple[Slide, ...]], ranges: Ranges
) -> None:
    """Divides the stages along the first track, and along the next while strips are too large."""
    track = tracks[0] if tracks else ()
    pairs = list(zip(stages, track, strict=False))
    steps = [math.prod(slide.stride for slide in track[n:]) for n in range(len(track))]
    sizes = (_cross_section(s, slide.axis) * n for (s, slide), n in zip(pairs, steps, strict=True))
    height = _STRIP_ELEMENTS // power_of_two(max(sizes, default=1))
    if not track or fits_one_tile(track[-1].axis, height):
        for stage in stages:
            out.write(stage, numpy_tiles.tilings(stage)[0], None)
        return
    leads = [0]
    for slide in reversed(track[:-1]):
        leads.insert(0, max(slide.stride * (leads[0] - 1) + slide.high + 1, 0))
    first = [_part(s, e.axis, 0, n, ranges) for (s, e), n in zip(pairs, leads, strict=True) if n]
    _write(out, first, (), ranges)
    goes_on = height == 0 and not any(slide.overlaps for slide in track)
    height = max(height, 1)
    strip = Axis(var(f"strip.{len(ranges)}"), ceildiv(track[-1].axis.extent, height))
    ranges += (strip,)
    parts = [
        _part(stage, slide.axis, lead + step * height * strip.var, step * height, ranges)
        for (stage, slide), lead, step in zip(pairs, leads, steps, strict=True)
    ]
    with out.tiler.loop((strip,), {}):
        _write(out, parts, tracks[1:] if goes_on else (), ranges)
