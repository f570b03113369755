"""Matmuls and convolutions: GEMV for one row, and cache-blocked GEMM for more.

Vector lanes run across the columns, and every element sums its depth in one fixed order. So the
bits of a row do not depend on the other rows, on the tiles or on the threads.
"""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from meshloom.core.bounds import Axis, Ranges, typical_points, upper_bound
from meshloom.core.cpus import Cpu
from meshloom.core.sizes import Size, ceildiv, leaves, var
from meshloom.dialects.tir.kernel import Block
from meshloom.dialects.tir.terms import (
    Buffer,
    Load,
    Reduce,
    Term,
    loads,
    reductions,
    replace_terms,
    substitute_term,
    unwidened,
)
from meshloom.passes.analysis.cost import bytes_moved, flops
from meshloom.passes.analysis.reindex import capped
from meshloom.passes.analysis.structure import (
    has_at_most,
    matmuls,
    most_points,
    result_mask,
    used_by,
)
from meshloom.passes.schedule.cpu.accesses import (
    is_contiguous,
    is_windowed,
)
from meshloom.passes.schedule.cpu.integer_dots import (
    Rounded,
    launch_rounding,
    packed_weight,
    sum_in_integers,
)
from meshloom.passes.schedule.cpu.matmul_sides import (
    USUAL_ROWS,
    Sides,
    depth_axes,
    is_packed,
    is_packed_ahead,
    is_panel,
    is_read_in_place,
    merged_sides,
    relative_cost,
)
from meshloom.passes.schedule.cpu.matmul_tiles import (
    FEW_ROWS,
    depth_chunks,
    has_few_rows,
    tilings,
)
from meshloom.passes.schedule.cpu.rows import launch_rows, reduce_all
from meshloom.passes.schedule.cpu.staging import (
    after_reductions,
    in_panels,
    launch_with_padding,
    staged,
    without_repeats,
)
from meshloom.passes.schedule.cpu.sums import depth_tiles, reduce_in_tiles
from meshloom.passes.schedule.launches import Conditions, Launches
from meshloom.passes.schedule.tiler import Tiler


def launch_matmuls(out: Launches, nest: Block) -> None:
    cpu, nest = out.target.cpu, replace(nest, spatial=nest.in_memory_order)
    match = matmuls(nest)[0]
    pairs = ((match.rows, match.columns), (match.columns, match.rows))
    options = [merged_sides(nest, rows, columns, cpu.lanes) for rows, columns in pairs if columns]
    windowed = {
        m.right: m.term.axes for m in matmuls(nest) if is_windowed(m.right, m.columns, m.term.axes)
    }
    if windowed and (most_points(match.rows) or cpu.panel) < cpu.panel // 2:
        # Too few filters share an input to fill the lanes, so those run along the input.
        launch_with_padding(out, nest, windowed)
        return
    if not match.rows and not any(is_packed(m.right, cpu) for m in matmuls(nest)):
        # With one row, nothing would repay the copy into panels.
        launch_rows(out, without_repeats(out, nest))
        return
    best = min(options, key=partial(relative_cost, cpu=cpu))
    rows, columns = pairs[options.index(best)]
    ready = _after_staging(out, Sides(nest, rows, columns))
    sides = merged_sides(ready.nest, rows, columns, cpu.lanes)._replace(rounded=ready.rounded)
    if (chunks := depth_chunks(sides, cpu)) > 1:
        _launch_in_chunks(out, sides, chunks)
        return
    count = sides.rows[-1].extent if sides.rows else 1
    if (most := upper_bound(count)) is not None:
        _launch(out, _after_packing(out, sides), most, ())
        return
    for limit, conditions in _few_rows(count, cpu):
        few = capped(sides.nest, sides.rows[-1:], limit)
        row = next(axis for axis in few.spatial if axis.var == sides.rows[-1].var)
        _launch(out, sides._replace(nest=few, rows=(*sides.rows[:-1], row)), limit, conditions)
    with out.only_if(((FEW_ROWS + 1, count),)):
        sides = _after_packing(out, sides)
    _launch(out, sides, None, ((FEW_ROWS + 1, count),))


def _launch_in_chunks(out: Launches, sides: Sides, count: int) -> None:
    """Split-K: the chunks of the depth are a batch of matmuls, which another launch adds up."""
    ((term, *_),), chunk = sides.operands(), Axis(var("chunk.number"), count)
    (name, extent), *others = term.axes
    body = substitute_term(term.body, {name: chunk.var * (extent // count) + name})
    part = Reduce(term.dtype, "sum", (Axis(name, extent // count), *others), body)
    sided = (*sides.rows, *sides.columns)
    axes = (chunk, *(axis for axis in sides.nest.spatial if axis not in sided), *sided)
    saved = out.new_workspace("chunks", term, axes)
    parts = _after_packing(out, sides._replace(nest=Block(axes, saved, part)))
    _launch(out, parts, upper_bound(sides.rows[-1].extent), ())
    each = substitute_term(saved, {chunk.var: name})
    total = Reduce(term.dtype, "sum", (Axis(name, count),), each)
    launch_rows(out, replace(sides.nest, value=replace_terms(sides.nest.value, {term: total})))


def _few_rows(count: Size, cpu: Cpu) -> list[tuple[int, Conditions]]:
    """The most rows of each GEMV, and when it runs. A batch of sequences mostly has a few rows, so
    it also gets a shorter register tile, for the counts at which that takes no more passes.
    """
    one, few = ((1, count), (count, 1)), ((2, count), (count, FEW_ROWS))
    if len(leaves(count)) < 2:
        return [(1, one), (FEW_ROWS, few)]
    short = 2 * cpu.rows // 3
    more, usual = ceildiv(count, short), ceildiv(count, cpu.rows)
    return [
        (1, one),
        (2 * short, ((2, count), (count, 2 * short), (more, usual))),
        (FEW_ROWS, (*few, (usual + 1, more))),
    ]


def _is_gathered_often(right: Term, sides: Sides, depth: Ranges, out: Launches) -> bool:
    """Whether each of several tiles of rows would fetch the panels an element at a time."""
    cpu, axes = out.target.cpu, (*sides.columns, depth[-1])
    if is_packed(right, cpu) or any(read.operands for read in loads(right)):
        return False
    is_gathered = not any(is_contiguous(right, axis, cpu.lanes) for axis in axes)
    is_tall = typical_points(sides.rows) > USUAL_ROWS
    return is_gathered and is_tall and not is_windowed(right, sides.columns, depth)


def _after_staging(out: Launches, sides: Sides) -> Sides:
    """Every tile of columns would compute the rows again, so they get a launch of their own."""
    nest, held, rounded = sides.nest, dict[Term, Term](), dict[Buffer, Rounded]()
    for term, left, right in sides.operands():
        depth = depth_axes(term)
        if left not in held and not is_read_in_place(left, nest.spatial + depth, depth[-1]):
            held[left] = element = staged(out, left, nest.spatial, depth, depth_last=True)
            is_whole = element.index[-1] == depth[-1].var
            if is_whole and unwidened(left).dtype.is_narrow and packed_weight(term, right):
                rounded[element.buffer] = launch_rounding(out, element.buffer)
        if right not in held and (
            reductions(right) or _is_gathered_often(right, sides, depth, out)
        ):
            held[right] = staged(out, right, nest.spatial, depth, depth_last=False)
    ready = replace(nest, value=replace_terms(nest.value, held))
    return sides._replace(nest=ready, rounded=rounded)


def _after_packing(out: Launches, sides: Sides) -> Sides:
    """What several programs of a GEMM would each compute gets a launch of its own: the panels that
    tiles of rows share, and the reductions of a row that tiles of columns share.
    """
    nest, held = sides.nest, dict[Term, Term]()
    for term, _, right in sides.operands():
        if right not in held and is_packed_ahead(right, sides, depth_axes(term), out.target.cpu):
            held[right] = in_panels(out, right, nest.spatial, depth_axes(term), sides.columns[-1])
    value = replace_terms(nest.value, held)
    if not has_at_most(sides.rows, FEW_ROWS):
        # Over one axis, the order of a sum is the same in a launch of its own as in a GEMV.
        of_rows = [t for t in reductions(value) if not (t.axes[1:] or used_by(t, sides.columns))]
        value = after_reductions(out, value, nest.spatial, of_rows)
    return sides._replace(nest=replace(nest, value=value))


def _launch(out: Launches, sides: Sides, most_rows: int | None, conditions: Conditions) -> None:
    cpu, tiler, nest, column = out.target.cpu, out.tiler, sides.nest, sides.columns[-1]
    tiling = out.choose(tilings(sides, cpu, most_rows), conditions)
    cost = bytes_moved(nest.spatial, nest.target, nest.value), flops(nest)
    tiled = (*sides.rows[-1:], column)
    axes = (*(axis for axis in nest.spatial if axis not in tiled), *tiled)
    tiler.computed = {}
    with tiler.loop(axes, tiling.tiles, replace(tiling.grid, conditions=conditions, cost=cost)):
        width = cpu.lanes if has_at_most((column,), cpu.lanes) else cpu.panel
        padded: Size = ceildiv(column.extent, width) * width
        mask, row = result_mask(nest, sides.columns), next(reversed(sides.rows), None)
        with (
            tiler.extended(column.var, padded),
            tiler.only_where(mask, row) if mask else nullcontext(),
        ):
            for operands in sides.operands():
                _sum(tiler, sides, *operands, cpu, has_few_rows(most_rows))
        reduce_all(tiler, nest.value, cpu.lanes)
        tiler.emit(nest.target, nest.value)


def _sum(
    tiler: Tiler, sides: Sides, term: Reduce, left: Term, right: Term, cpu: Cpu, is_few: bool
) -> None:
    depth, column = depth_axes(term), sides.columns[-1]
    is_direct = is_contiguous(right, column, cpu.lanes) and (
        is_few or is_panel(right, depth[-1], cpu)
    )
    stage = None if is_direct else partial(_stage_panels, tiler, column=column, cpu=cpu)
    weight = packed_weight(term, right)
    if weight and isinstance(left, Load) and left.buffer in sides.rounded:
        sum_in_integers(tiler, term, left, sides.rounded[left.buffer], weight, column.var, stage)
    else:
        reduce_in_tiles(
            tiler, term, depth_tiles(depth, cpu.depth), depth, lambda: stage and stage(right)
        )


def _stage_panels(tiler: Tiler, right: Term, column: Axis, cpu: Cpu) -> None:
    """Widens a tile of the columns' factor into scratch, one contiguous panel after another."""
    *others, (lane, width) = tiler.open_axes(right, last=column.var)
    shape = (ceildiv(width, cpu.panel), *(axis.extent for axis in others), cpu.panel)
    panels = tiler.new_scratch("panels", shape, right.dtype)
    element = panels[(lane // cpu.panel, *(axis.var for axis in others), lane % cpu.panel)]
    tiler.emit(element, right)
    tiler.computed[right] = element
