"""The launches of a kernel with loops of its own, such as a scan.

Programs divide what a loop treats apart: its iterations, or the rows that each step works on.
"""

from collections.abc import Callable
from dataclasses import replace

from meshloom.core.bounds import Ranges
from meshloom.dialects.tir.kernel import (
    Bind,
    Block,
    Grid,
    Kernel,
    Loop,
    Statement,
    blocks,
    buffers_used,
)
from meshloom.passes.analysis.independence import has_independent_iterations, independent_axes
from meshloom.passes.buffers.compact_buffers import compact
from meshloom.passes.fusion.inlining import as_one_term
from meshloom.passes.schedule import numpy_tiles
from meshloom.passes.schedule.cpu.accesses import strides
from meshloom.passes.schedule.cpu.rows import write_rows
from meshloom.passes.schedule.launches import Launches
from meshloom.passes.schedule.tiler import Tiles
from meshloom.passes.schedule.tiling import share

_ROWS, _COLUMNS = 8, 512
"""A CPU takes rows to hide the latency of each step, or neighbours to fill its vectors."""

_THREADS = 64
"""A GPU takes an element for each thread."""


def launch_loops(out: Launches, kernel: Kernel, launch: Callable[[Block], None]) -> None:
    """`launch` takes each block that stands outside the loops."""
    # Workspace cannot shrink later.
    kernel, generator = compact(kernel), out.target.generator
    if generator == "numpy":
        out.tiler.scratch += kernel.scratch
        _launch_in_order(out, kernel.body)
        return
    # Triton needs workspace for any scratch that it must index.
    held = buffers_used(kernel.body) if generator == "triton" else kernel.scratch
    out.workspace += (buffer for buffer in held if buffer not in kernel.parameters)
    for position, statement in enumerate(kernel.body):
        if isinstance(statement, Bind):
            # No launch can have a grid that depends on data.
            _launch_in_order(out, kernel.body[position:])
            return
        if isinstance(statement, Loop):
            _launch_loop(out, statement)
        else:
            launch(as_one_term(statement))


def _launch_in_order(out: Launches, body: tuple[Statement, ...]) -> None:
    with out.tiler.loop((), {}, Grid()):
        _write(out, body, ())


def _launch_loop(out: Launches, loop: Loop) -> None:
    if has_independent_iterations(loop, shared=out.workspace):
        with out.tiler.loop(loop.axes[:1], {}, Grid()):
            _write(out, (replace(loop, axes=loop.axes[1:]),), ())
        return
    axes = independent_axes(loop)
    with out.tiler.loop(axes, _tiles(out, blocks(loop.body), axes), Grid()):
        _write(out, (loop,), axes)


def _tiles(out: Launches, steps: list[Block], axes: Ranges) -> Tiles:
    if out.target.generator == "triton":
        return share(axes, _THREADS if all(set(b.axes) <= set(axes) for b in steps) else 1)
    targets = [block.target for block in steps]
    is_across = bool(axes) and strides(targets, axes[-1], out.target.cpu.lanes) == {1}
    # A scatter's steps do not wait for each other, and several rows of it would share cache sets.
    is_scatter = any(target.operands for target in targets)
    return share(axes, _COLUMNS if is_across else 1 if is_scatter else _ROWS)


def _write(out: Launches, body: tuple[Statement, ...], opened: Ranges) -> None:
    """In order, inside the current program, which has a tile of the `opened` axes."""
    tiler, generator = out.tiler, out.target.generator
    for statement in body:
        if isinstance(statement, Loop):
            before, tiler.body = tiler.body, []
            _write(out, statement.body, opened)
            own = tuple(buffer for buffer in statement.scratch if buffer not in out.workspace)
            inner = tuple(tiler.body)
            tiler.body = [
                *before,
                *([Loop(statement.axes, inner, own)] if statement.axes or own else inner),
            ]
        elif isinstance(statement, Bind) or (
            generator == "numpy" and numpy_tiles.is_one_tile(statement)
        ):
            tiler.body.append(statement)
        else:
            nest = as_one_term(statement)
            nest = replace(nest, spatial=tuple(a for a in nest.spatial if a not in opened))
            if generator == "llvm":
                write_rows(out, nest)
            else:
                tilings = numpy_tiles.tilings if generator == "numpy" else out.row_tilings
                out.write(nest, tilings(nest)[0], None)
