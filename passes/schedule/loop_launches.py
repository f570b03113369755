"""The launches of a kernel with loops of its own, such as a scan or a recurrence.

Programs divide what a loop treats apart: its iterations, or the rows that each step works on. A
program then keeps its rows of the state in its own scratch, which on a GPU is registers.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from meshloom.core.bounds import Axis, Ranges, typical_points
from meshloom.core.sizes import Expr, power_of_two, var
from meshloom.dialects.tir.axes import ParallelAxis, parallel_axes
from meshloom.dialects.tir.kernel import (
    Bind,
    Block,
    Grid,
    Kernel,
    Loop,
    Statement,
    blocks,
    buffers_used,
    map_blocks,
    statements,
)
from meshloom.dialects.tir.terms import Buffer, Load, reductions, substitute_term
from meshloom.passes.analysis.cost import launch_cost
from meshloom.passes.analysis.independence import has_independent_iterations
from meshloom.passes.analysis.structure import most_points
from meshloom.passes.buffers.compact_buffers import compact
from meshloom.passes.fusion.inlining import as_one_term
from meshloom.passes.schedule import numpy_tiles
from meshloom.passes.schedule.cpu.accesses import strides
from meshloom.passes.schedule.cpu.rows import write_rows
from meshloom.passes.schedule.launches import Launches
from meshloom.passes.schedule.scatter_launches import Scatter, launch_scatter, with_chunked_scatters
from meshloom.passes.schedule.tiler import Tiles
from meshloom.passes.schedule.tiling import Tiling, cover, share, volume

Body = tuple[Statement, ...]

_ROWS, _COLUMNS = 8, 512
"""A CPU takes rows to hide the latency of each step, or neighbours to fill its vectors."""

_CACHED, _LEAST_PROGRAMS = 4096, 8
"""The points of a step that a CPU's program takes, while that leaves so many programs."""

_THREADS = 64
"""A GPU takes at least an element for each thread."""

_IN_REGISTERS = 4096
"""The most points of a step in one program on a GPU, if the state is to stay in registers."""


class _Group(NamedTuple):
    """A loop, with the blocks that start and end its state. All of them name the `axes` alike.

    `inner` counts the points that a block has for each point of those, if that is bounded.
    """

    body: Body
    axes: Ranges
    private: frozenset[Buffer]
    inner: int | None


def launch_loops(out: Launches, kernel: Kernel, launch: Callable[[Block], None]) -> None:
    """`launch` takes each block that stands outside the loops."""
    # Workspace cannot shrink later.
    kernel, generator = compact(kernel), out.target.generator
    kernel = with_chunked_scatters(kernel) if generator == "triton" else kernel
    if generator == "numpy":
        out.tiler.scratch += kernel.scratch
        _launch_in_order(out, kernel.body)
        return
    # Triton needs workspace for any scratch that it must index.
    held = buffers_used(kernel.body) if generator == "triton" else kernel.scratch
    held = [buffer for buffer in held if buffer not in kernel.parameters]
    # No launch can have a grid that depends on data.
    end = next((n for n, s in enumerate(kernel.body) if isinstance(s, Bind)), len(kernel.body))
    groups, taken = dict[int, _Group](), set[int]()
    for at, loop in enumerate(kernel.body[:end]):
        if isinstance(loop, Loop) and not has_independent_iterations(loop, shared=held):
            places, groups[at] = _grouped(kernel, at, set(range(end)) - taken, generator)
            taken.update(places)
    private = frozenset[Buffer]().union(*(group.private for group in groups.values()))
    out.workspace += (buffer for buffer in held if buffer not in private)
    out.tiler.scratch += (buffer for buffer in kernel.scratch if buffer in private)
    for at, statement in enumerate(kernel.body[:end]):
        if at in groups:
            in_order = partial(_launch_group, out, groups[at])
            is_alone = generator == "triton" and not groups[at].private
            if is_alone and (scatter := Scatter.match(statement)):
                launch_scatter(out, scatter, launch, in_order)
            else:
                in_order()
        elif isinstance(statement, Loop):
            with out.tiler.loop(statement.axes[:1], {}, Grid()):
                _write(out, (replace(statement, axes=statement.axes[1:]),), ())
        elif isinstance(statement, Block) and at not in taken:
            launch(as_one_term(statement))
    if kernel.body[end:]:
        _launch_in_order(out, kernel.body[end:])


def _launch_in_order(out: Launches, body: Body) -> None:
    with out.tiler.loop((), {}, Grid()):
        _write(out, body, ())


def _is_tile(buffer: Buffer, body: Body) -> bool:
    """Whether each access spans it, with an axis of its own for each dimension."""

    def spans(block: Block, access: Load) -> bool:
        pairs = [pair for pair in zip(access.index, buffer.shape, strict=True) if pair != (0, 1)]
        return len(set(pairs)) == len(pairs) and all(pair in block.axes for pair in pairs)

    pairs = ((b, access) for b in blocks(body) for access in (b.target, *b.reads))
    return all(spans(block, access) for block, access in pairs if access.buffer is buffer)


def _grouped(
    kernel: Kernel, at: int, free: Collection[int], generator: str
) -> tuple[list[int], _Group]:
    """The places of a loop and of the blocks that join it, and their group."""
    loop, is_gpu = kernel.body[at], generator == "triton"
    own = {b for s, _ in statements((loop,)) if isinstance(s, Loop) for b in s.scratch}
    state = {b for b in kernel.scratch if b in buffers_used((loop,)) and _is_tile(b, kernel.body)}

    def joins(place: int) -> bool:
        if place not in free or not isinstance(block := kernel.body[place], Block) or block.reduce:
            return False
        between = kernel.body[min(place, at) + 1 : max(place, at)]
        reads, written = {r.buffer for r in block.reads}, {b.buffer for b in blocks(between)}
        commutes = reads.isdisjoint(written) and block.buffer not in buffers_used(between)
        return commutes and not state.isdisjoint([block.buffer] if place < at else reads)

    places = [place for place in range(len(kernel.body)) if place == at or joins(place)]
    body = tuple(kernel.body[place] for place in places)
    state -= set(buffers_used(tuple(s for n, s in enumerate(kernel.body) if n not in places)))
    tiles = {buffer for buffer in own if not is_gpu or _is_tile(buffer, body)}
    whole, alone = _group(body, state | tiles), _group((loop,), set() if is_gpu else own)
    fits = not is_gpu or (whole.inner or _IN_REGISTERS + 1) <= _IN_REGISTERS
    has_bind = any(isinstance(s, Bind) for s, _ in statements(body))
    if fits and not has_bind and typical_points(whole.axes) >= typical_points(alone.axes):
        return places, whole
    return [at], alone


def _group(body: Body, private: Collection[Buffer]) -> _Group:
    found = parallel_axes(body, frozenset(private))
    steps = {a.var for s, _ in statements(body) if isinstance(s, Loop) for a in s.axes}
    names = [next(iter(each.axes.values())).var for each in found]
    names = [var(f"{name.leaf.name}.row") if name in steps else name for name in names]
    axes = tuple(Axis(name, each.extent) for name, each in zip(names, found, strict=True))
    body = map_blocks(body, lambda block: _named_alike(block, dict(zip(names, found, strict=True))))
    sizes = [_padded(tuple(a for a in block.axes if a not in axes)) for block in blocks(body)]
    inner = None if None in sizes else max(filter(None, sizes), default=1)
    return _Group(body, axes, frozenset(private), inner)


def _padded(axes: Ranges) -> int | None:
    """The elements of one tile that covers the axes."""
    return None if most_points(axes) is None else volume(share(axes, 1 << 60))


def _named_alike(block: Block, shared: dict[Expr, ParallelAxis]) -> Block:
    names = {a.var: var(f"{a.var.leaf.name}.own") for a in block.axes if a.var in shared}
    names |= {each.axes[block].var: name for name, each in shared.items() if block in each.axes}
    spatial, reduce = (
        tuple(Axis(names.get(axis.var, axis.var), axis.extent) for axis in side)
        for side in (block.spatial, block.reduce)
    )
    target, value = (substitute_term(term, names) for term in (block.target, block.value))
    assert isinstance(target, Load)
    return replace(block, spatial=spatial, reduce=reduce, target=target, value=value)


def _launch_group(out: Launches, group: _Group) -> None:
    is_gpu = out.target.generator == "triton"
    tiles, grid = _gpu_tiles(out, group) if is_gpu else (_cpu_tiles(out, group), Grid())
    with out.tiler.loop(group.axes, tiles, replace(grid, cost=launch_cost(group.body))):
        _write(out, group.body, group.axes, is_gpu and bool(group.private))


def _gpu_tiles(out: Launches, group: _Group) -> tuple[Tiles, Grid]:
    """Steps wait for each other, so programs are as many and as small as still fills a warp."""
    if not group.private:
        return share(group.axes, _THREADS if group.inner == 1 else 1), Grid()
    inner = group.inner or 1
    each = power_of_two(typical_points(group.axes) * inner // (8 * out.target.gpu.processors))
    tiles = share(group.axes, max(min(each, _IN_REGISTERS // 2), _THREADS) // inner)
    return tiles, Grid(warps=min(max(volume(tiles) * inner // 512, 1), 8))


def _cpu_tiles(out: Launches, group: _Group) -> Tiles:
    axes, lanes = group.axes, out.target.cpu.lanes
    targets = [block.target for block in blocks(group.body)]
    if group.inner == 1:
        is_across = bool(axes) and strides(targets, axes[-1], lanes) == {1}
        # A scatter's steps do not wait for each other, and its rows would share cache sets.
        is_scatter = any(target.operands for target in targets)
        return share(axes, _COLUMNS if is_across else 1 if is_scatter else _ROWS)
    most = min(_CACHED // (group.inner or _CACHED), typical_points(axes) // _LEAST_PROGRAMS)
    return share(axes, max(power_of_two(most + 1) // 2, 4 * lanes))


def _write(out: Launches, body: Body, opened: Ranges, is_whole: bool = False) -> None:
    """In order, inside the current program, which has a tile of the `opened` axes. With
    `is_whole`, each other axis is one tile.
    """
    tiler, generator = out.tiler, out.target.generator
    for statement in body:
        if isinstance(statement, Loop):
            before, tiler.body = tiler.body, []
            _write(out, statement.body, opened, is_whole)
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
            elif is_whole:
                axes = (*nest.spatial, *(a for term in reductions(nest.value) for a in term.axes))
                out.write(nest, Tiling({a.var: cover(a, _IN_REGISTERS) for a in axes}), None)
            else:
                tilings = numpy_tiles.tilings if generator == "numpy" else out.row_tilings
                out.write(nest, tilings(nest)[0], None)
