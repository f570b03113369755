"""Kernels with loops of their own, such as scans: threads share what the loop treats apart."""

from collections.abc import Sequence
from dataclasses import replace

from meshloom.core.bounds import Axis, Ranges, is_nonnegative, is_within
from meshloom.core.sizes import Size, has_variables, linear_in, substitute
from meshloom.dialects.tir.kernel import Bind, Block, Grid, Loop, Statement, blocks, statements
from meshloom.dialects.tir.terms import Buffer, Term
from meshloom.passes.buffers.regions import touched_region
from meshloom.passes.fusion.inlining import as_one_term
from meshloom.passes.schedule.cpu.accesses import in_memory_order, strides
from meshloom.passes.schedule.cpu.rows import write_rows
from meshloom.passes.schedule.launches import Launches
from meshloom.passes.schedule.tiling import share

_ROWS, _COLUMNS = 8, 512
"""A program takes rows to hide the latency of each step, or neighbours to fill its vectors."""


def launch_loop(out: Launches, loop: Loop) -> None:
    if _has_independent_iterations(loop):
        with out.tiler.loop(loop.axes[:1], {}, Grid()):
            write_in_order(out, (replace(loop, axes=loop.axes[1:]),))
        return
    axes, targets = _independent_axes(loop), [block.target for block in blocks(loop.body)]
    is_across = bool(axes) and strides(targets, axes[-1], out.target.cpu.lanes) == {1}
    with out.tiler.loop(axes, share(axes, _COLUMNS if is_across else _ROWS), Grid()):
        write_in_order(out, (loop,), axes)


def write_in_order(out: Launches, body: tuple[Statement, ...], opened: Ranges = ()) -> None:
    """Inside the current program, which has a tile of the `opened` axes."""
    tiler = out.tiler
    for statement in body:
        if isinstance(statement, Loop):
            before, tiler.body = tiler.body, []
            write_in_order(out, statement.body, opened)
            tiler.body = [*before, Loop(statement.axes, tuple(tiler.body), statement.scratch)]
        elif isinstance(statement, Bind):
            tiler.body.append(statement)
        else:
            nest = as_one_term(statement)
            write_rows(
                out, replace(nest, spatial=tuple(a for a in nest.spatial if a not in opened))
            )


def _written(loop: Loop) -> set[Buffer]:
    return {block.buffer for block in blocks(loop.body)}


def _has_independent_iterations(loop: Loop) -> bool:
    """Whether the values of its first axis touch disjoint parts of each buffer that it writes."""
    if not loop.axes:
        return False
    axis, inner = loop.axes[0], (replace(loop, axes=loop.axes[1:]),)
    own = {b for s, _ in statements(inner) if isinstance(s, Loop) for b in s.scratch}

    def is_divided(buffer: Buffer) -> bool:
        spans = filter(None, touched_region(buffer, inner, (axis,)))
        steps = ((substitute(s.start, {axis.var: axis.var + 1}) - s.start, s.length) for s in spans)
        return any(is_nonnegative(step - length, (axis,)) for step, length in steps)

    return all(map(is_divided, _written(loop) - own))


def _independent_axes(loop: Loop) -> Ranges:
    """Those that every block has, and along which no point reads or writes another's elements."""
    found, written = blocks(loop.body), _written(loop)
    if not found or any(isinstance(s, Bind) for s, _ in statements(loop.body)):
        return ()
    accesses = [a for block in found for a in (block.target, *block.reads) if a.buffer in written]

    def is_independent(axis: Axis, buffer: Buffer) -> bool:
        subscripts = (access.index for access in accesses if access.buffer is buffer)
        return any(_divides(axis, entries, loop.axes) for entries in zip(*subscripts, strict=True))

    def is_shared(axis: Axis, block: Block) -> bool:
        return axis in block.spatial and not has_variables(axis.extent)

    return tuple(
        axis
        for axis in in_memory_order(found[-1])
        if all(is_shared(axis, block) for block in found)
        and all(is_independent(axis, buffer) for buffer in written)
    )


def _divides(axis: Axis, entries: Sequence[Size | Term], steps: Ranges) -> bool:
    """Whether each value of the axis has a run of the dimension, inside which the entries stay."""
    parts = [None if isinstance(entry, Term) else linear_in(entry, axis.var) for entry in entries]
    known = [part for part in parts if part and isinstance(part[0], int)]
    is_alike = len(known) == len(parts) and len({scale for scale, _ in known}) == 1
    return is_alike and all(is_within(rest, scale, steps) for scale, rest in known)
