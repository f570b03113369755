"""The general nest: pointwise work, gathers and scatters, and reductions along any axes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from meshloom.core.bounds import Axis, Ranges, is_within, typical, typical_points
from meshloom.core.sizes import Expr, has_variables, leaves, power_of_two
from meshloom.dialects.tir.kernel import Block, Grid
from meshloom.dialects.tir.lanes import is_transposed
from meshloom.dialects.tir.terms import (
    Index,
    Load,
    Reduce,
    Term,
    loads,
    reductions,
    replace_terms,
    sizes_in,
    substitute_term,
    transform,
    walk,
)
from meshloom.passes.analysis.cost import bytes_moved, flops, is_costly
from meshloom.passes.analysis.reindex import merged_axis
from meshloom.passes.analysis.structure import has_at_most, most_points, used_by
from meshloom.passes.fusion.inlining import height, one_range_each
from meshloom.passes.schedule.cpu.accesses import merge_while, strides
from meshloom.passes.schedule.cpu.sums import depth_tiles, reduce_in_tiles
from meshloom.passes.schedule.cpu.vectorize import reduction_lanes
from meshloom.passes.schedule.launches import Conditions, Launches
from meshloom.passes.schedule.row_launches import after_chunks
from meshloom.passes.schedule.tiler import Tiler, Tiles
from meshloom.passes.schedule.tiling import Tiling, cover, grid_axes, share, volume, widest

_BUDGETS = (8192, 2048, 32768)
"""The points of one program, the default first."""

_ROW_TILE, _WINDOW_TILE, _FAR_TILE = 4096, 256, 16
"""The points that one tile of a reduction takes: of a row, of near rows, and of rows that are each
a stream of their own for the prefetcher.
"""

_FAR_STRIDE = 256
_COLUMNS = 256
"""A reduction across rows reads at least this many neighbours of each."""

_LEAST_PROGRAMS = 4

_WHOLE_AXIS = 1 << 40
"""A stride that holds for this many lanes holds everywhere."""

_TRANSPOSED_SIDE = 64
_LONG_ROW = 1 << 17
_FEW_ROWS = 8


def launch_rows(out: Launches, nest: Block, conditions: Conditions = ()) -> None:
    lanes = out.target.cpu.lanes
    nest = _with_long_vectors(replace(nest, spatial=nest.in_memory_order), lanes)
    nest = replace(nest, value=one_range_each(transform(nest.value, _with_long_rows)))
    if _would_idle(nest, lanes):
        nest = after_chunks(out, nest, partial(_launch, out, conditions=conditions), _outermost)
        if len(grid_axes(nest)) < len(nest.spatial):
            nest = _with_long_vectors(_after_totals(out, nest, conditions), lanes)
    _launch(out, nest, conditions)


def _after_totals(out: Launches, nest: Block, conditions: Conditions) -> Block:
    """The chunks are combined once, and not by each program that takes a part of a long row."""
    held: dict[Term, Term] = {}
    for term in reductions(nest.value):
        axes = used_by(term, nest.spatial)
        total = out.new_workspace(term.combiner, term, axes)
        _launch(out, Block(axes, total, replace_terms(term, held)), conditions)
        held[term] = total
    return replace(nest, value=replace_terms(nest.value, held))


def _launch(out: Launches, nest: Block, conditions: Conditions) -> None:
    outer = grid_axes(nest)
    if nest.target.operands and not reductions(nest.value):
        # One program makes all the stores that may collide, so the same one stays in every call.
        outer = tuple(axis for axis in outer if axis.var in leaves(*sizes_in(nest.target.index)))
    tilings = [Tiling(_tiles(nest, outer, out.target.cpu.lanes, each)) for each in _BUDGETS]
    cost = bytes_moved(nest.spatial, nest.target, nest.value), flops(nest)
    grid = Grid(conditions, cost=cost)
    _write(
        out.tiler, nest, outer, out.choose(tilings, conditions).tiles, out.target.cpu.lanes, grid
    )


def write_rows(out: Launches, nest: Block) -> None:
    """As loops inside the current program."""
    nest, lanes = replace(nest, spatial=nest.in_memory_order), out.target.cpu.lanes
    outer = grid_axes(nest)
    _write(out.tiler, nest, outer, _tiles(nest, outer, lanes, _BUDGETS[0]), lanes, None)


def _write(
    tiler: Tiler, nest: Block, outer: Ranges, tiles: Tiles, lanes: int, grid: Grid | None
) -> None:
    after = tuple(axis for axis in nest.spatial if axis not in outer)
    tiler.computed = {}
    with tiler.loop(outer, tiles, grid):
        reduce_all(tiler, nest.value, lanes, after)
        with tiler.loop(after, tiles):
            tiler.emit(nest.target, nest.value)


def reduce_all(tiler: Tiler, root: Term, lanes: int, after: Ranges = ()) -> None:
    """Computes the reductions in a term that are not known yet, inner ones first."""
    pending = sorted((t for t in tiler.unknown(root) if isinstance(t, Reduce)), key=height)
    for n, term in enumerate(pending):
        readers = [*((later.axes, later.body) for later in pending[n + 1 :]), (after, root)]
        keep = partial(_keep_shared, tiler, term, readers, lanes)
        reduce_in_tiles(tiler, term, _reduction_tiles(term, lanes), prepare=keep)


def _keep_shared(
    tiler: Tiler, term: Reduce, readers: Sequence[tuple[Ranges, Term]], lanes: int
) -> None:
    """Keeps for the whole row a costly part of the body that a later pass over the row needs too,
    such as the exponentials of a softmax.
    """
    extents = [axis.extent for axis in term.axes]
    passes = [
        ({old.var: new.var for old, new in zip(term.axes, axes, strict=True)}, set(walk(body)))
        for axes, body in readers
        if [axis.extent for axis in axes] == extents
    ]
    if not passes or any(map(has_variables, extents)):
        return
    for part in reversed(tiler.unknown(term.body)):
        if used_by(part, term.axes) != term.axes or not is_costly(part):
            continue
        if shared := [names for names, held in passes if substitute_term(part, names) in held]:
            around = () if _along_row(term, lanes) else _around(part)
            across = (a.var for a in around if strides(loads(part), a, lanes) == {1})
            element = tiler.allocate("kept", part, term.axes, last=next(across, None))
            tiler.emit(element, part)
            for names in ({}, *shared):
                tiler.computed[substitute_term(part, names)] = substitute_term(element, names)
            return


def _around(term: Term) -> Ranges:
    """The axes that it varies along, without their extents."""
    names = sorted((name for name in term.leaves if name.leaf.kind == "var"), key=str)
    return tuple(Axis(name, 0) for name in names)


def _along_row(term: Reduce, lanes: int) -> Axis | None:
    return reduction_lanes(loads(term.body), _around(term), term.axes, lanes)


def _reduction_tiles(term: Reduce, lanes: int) -> dict[Expr, int]:
    if along := _along_row(term, lanes):
        return depth_tiles((*(axis for axis in term.axes if axis != along), along), _ROW_TILE)
    steps = strides(loads(term.body), term.axes[-1], 1)
    is_far = any(step is not None and typical(step) >= _FAR_STRIDE for step in steps)
    return depth_tiles(term.axes, _FAR_TILE if is_far else _WINDOW_TILE)


def _tiles(nest: Block, outer: Ranges, lanes: int, budget: int) -> dict[Expr, int]:
    after = share(tuple(axis for axis in nest.spatial if axis not in outer), _ROW_TILE)
    if found := reductions(nest.value):
        longest = power_of_two(max(volume(_reduction_tiles(term, lanes)) for term in found))
        if all(_along_row(term, lanes) for term in found):
            return after | share(outer, budget // max(volume(after), longest))
        if after:
            # The columns are read again, so all their rows should stay in the second cache.
            rows = max(1, *(typical_points(term.axes) for term in found))
            least, most = 4 * lanes, 16 * budget // rows
        else:
            least, most = _COLUMNS, typical_points(outer) // _LEAST_PROGRAMS
        return after | share(outer, max(min(4 * budget // longest, power_of_two(most)), least))
    axes = nest.spatial
    for across in axes[:-1]:
        if any(is_transposed(r, axes[-1].var, across.var, lanes, ()) for r in nest.reads):
            square = {across.var: cover(across, _TRANSPOSED_SIDE)}
            others = tuple(axis for axis in axes if axis != across)
            return square | share(others, budget // volume(square))
    return share(axes, budget)


def _counts(term: Term, axis: Axis) -> bool:
    """Whether it needs the parts of a merged axis, as a value or for a mask."""
    ranges = (axis,)
    for each in walk(term):
        if isinstance(each, Index) and axis.var in each.leaves:
            return True
        pairs = zip(each.index, each.buffer.shape, strict=True) if isinstance(each, Load) else ()
        moving = ((at, n) for at, n in pairs if isinstance(at, Expr) and at.leaves == {axis.var})
        if not all(is_within(at, length, ranges) for at, length in moving):
            return True
    return False


def _with_long_vectors(nest: Block, lanes: int) -> Block:
    """Merges the last axes, where they are short and lie one after the other in every buffer."""
    axes = grid_axes(nest)
    if not axes or axes[-1].extent % (4 * lanes) == 0 or not has_at_most(axes[-1:], 32 * lanes):
        return nest

    def is_linear(merged: Block, axis: Axis) -> bool:
        steps = strides((merged.target, *merged.reads), axis, _WHOLE_AXIS)
        return None not in steps and not _counts(merged.value, axis)

    return merge_while(nest, axes, is_linear)[0]


def _with_long_rows(term: Term) -> Term:
    """The same for the axes of a reduction."""
    if not isinstance(term, Reduce):
        return term
    for count in range(len(term.axes), 1, -1):
        axis, values = merged_axis(term.axes[-count:])
        body = substitute_term(term.body, values)
        if not _counts(body, axis) and strides(loads(body), axis, _WHOLE_AXIS) <= {1}:
            return replace(term, axes=(*term.axes[:-count], axis), body=body)
    return term


def _outermost(axes: Ranges) -> Ranges:
    """The axis along which a long reduction is cut, so that its chunks stay contiguous."""
    return tuple(axis for axis in axes if not has_at_most((axis,), _FEW_ROWS))[:1] or widest(axes)


def _would_idle(nest: Block, lanes: int) -> bool:
    """Whether the reductions are long, and their rows too few to give each thread a program."""
    found = reductions(nest.value)
    is_long = min((most_points(term.axes) or 0 for term in found), default=0) >= _LONG_ROW
    along_rows = is_long and all(_along_row(term, lanes) for term in found)
    return is_long and has_at_most(grid_axes(nest), _FEW_ROWS if along_rows else 2 * _COLUMNS)
