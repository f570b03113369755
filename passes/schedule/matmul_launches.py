"""The launches of a nest that holds matmuls."""

from dataclasses import replace

from meshloom.core.bounds import Ranges, typical, typical_points
from meshloom.core.gpus import Gpu
from meshloom.core.sizes import product
from meshloom.dialects.tir.kernel import Block
from meshloom.dialects.tir.terms import Load, Term, loads, reductions, replace_terms, unwidened
from meshloom.passes.analysis.cost import pays_to_stage
from meshloom.passes.analysis.reindex import capped, merge_axes, reindexed
from meshloom.passes.analysis.structure import matmuls, most_points, used_by
from meshloom.passes.fusion.inlining import has_arithmetic
from meshloom.passes.fusion.multi_output import MultiOutput
from meshloom.passes.schedule import gpu_tiles, numpy_tiles
from meshloom.passes.schedule.launches import Conditions, Launches
from meshloom.passes.schedule.norm_folding import fold_norms
from meshloom.passes.schedule.row_launches import after_chunks_of_depth, launch_rows

_LOW_ROWS, _USUAL_TILE = 64, 128
_BUCKETS = ((_LOW_ROWS, _LOW_ROWS), (1024, 512), (None, 2048))
"""Past one row, where the count is a symbol: each bucket's limit, and the rows it is tiled for."""


def launch_matmuls(out: Launches, work: MultiOutput) -> None:
    if out.target.generator == "numpy":
        out.write_each(work.sides, ())
        out.write(work.main, out.choose(numpy_tiles.matmul(work.main), ()), ())
        return

    def launch_part(part: Block) -> None:
        if matmuls(part):
            launch_matmuls(out, MultiOutput((), part, part))
        else:
            launch_rows(out, part)

    if (
        not work.sides
        and (rest := after_chunks_of_depth(out, work.main, launch_part)) is not work.main
    ):
        launch_part(rest)
        return
    rows = matmuls(work.main)[0].rows
    count, most = product(axis.extent for axis in rows), most_points(rows)
    if most is None:
        _stream(out, work.sides, capped(work.alone, rows, 1), ((count, 1),))
        nest, least = _after_prologues(out, work, ((2, count),)), 2
        for limit, usual in _BUCKETS:
            below: Conditions = ((count, limit),) if limit else ()
            _tile(out, out.target.gpu, nest, usual, ((least, count), *below))
            least = (limit or 0) + 1
    elif most <= gpu_tiles.FEW_ROWS:
        _stream(out, work.sides, work.alone, ())
    else:
        _tile(out, out.target.gpu, _after_prologues(out, work, ()), most, ())


def _stream(out: Launches, sides: tuple[Block, ...], nest: Block, conditions: Conditions) -> None:
    nest = fold_norms(nest)
    with out.as_one():
        out.write_beside(sides, conditions)
        out.write(nest, out.choose(gpu_tiles.streaming(nest), conditions), conditions)


def _tile(out: Launches, gpu: Gpu, nest: Block, usual: int, conditions: Conditions) -> None:
    if gpu_tiles.takes_dot(match := matmuls(nest)[0]):
        nest = merge_axes(nest, match.rows)
        if conditions and usual <= _LOW_ROWS:
            nest = capped(nest, matmuls(nest)[0].rows, _LOW_ROWS)
        tilings = gpu_tiles.dots(nest, gpu, usual)
    else:
        tilings = gpu_tiles.streaming(nest)
    out.write(nest, out.choose(tilings, conditions), conditions)


def _is_dear(out: Launches, operand: Term, axes: Ranges, others: Ranges) -> bool:
    """Whether each tile along the other axes should not compute it again. One that is larger than
    what it reads, as a window or a quantised weight is, never goes to memory.
    """
    size, across = (typical_points(each) for each in (axes, others))
    read = sum(typical(buffer.spec.nbytes) for buffer in {each.buffer for each in loads(operand)})
    is_small = size * operand.dtype.itemsize <= read and has_arithmetic(operand)
    return is_small and pays_to_stage(operand, axes, across // _USUAL_TILE, out.target.gpu.rates)


def _can_read_sides(work: MultiOutput) -> bool:
    """Whether the rows are plain loads, and nothing that may be staged reads an extra output,
    which that same launch writes.
    """
    found = matmuls(work.main)
    operands = (side for match in found for side in (match.left, match.right))
    staged = (each for each in operands if has_arithmetic(each) or reductions(each))
    results = {side.buffer for side in work.sides}
    is_plain = all(isinstance(unwidened(match.left), Load) for match in found)
    return is_plain and results.isdisjoint(read.buffer for read in loads(*staged))


def _after_prologues(out: Launches, work: MultiOutput, conditions: Conditions) -> Block:
    """Every tile of columns would repeat a norm before a matmul, so it gets a launch of its own.

    So does a costly operand. So do the extra outputs, in the launch that prepares the rows.
    """
    nest, sides = work.main if _can_read_sides(work) else work.alone, list(work.sides)
    outlined: dict[Term, Term] = {}
    with out.as_one():
        for match in matmuls(nest):
            for side, others in ((match.left, match.columns), (match.right, match.rows)):
                operand = unwidened(side)
                is_rows = nest is not work.main and side is match.left
                axes = used_by(operand, nest.spatial + match.term.axes)
                is_ahead = is_rows or reductions(operand) or _is_dear(out, operand, axes, others)
                if operand in outlined or not is_ahead:
                    continue
                target = outlined[operand] = out.new_workspace("operand", operand, axes)
                prologue = Block(axes, target, operand)
                beside = {side: _on_axes(side, axes, operand) for side in sides if is_rows}
                sides = [side for side in sides if not beside.get(side)]
                also = list(filter(None, beside.values()))
                out.write(prologue, out.row_tilings(prologue)[0], conditions, also)
        out.write_each(sides, conditions)
    return replace(nest, value=replace_terms(nest.value, outlined))


def _on_axes(side: Block, axes: Ranges, operand: Term) -> Block | None:
    """The side on the operand's axes, if it can share the operand's loops."""
    if [axis.extent for axis in side.spatial] != [axis.extent for axis in axes]:
        return None
    bound = {axis.var for term in reductions(side.value) for axis in term.axes}
    if not bound.isdisjoint(axis.var for axis in axes):
        return None
    moved = reindexed(side, axes, {a.var: b.var for a, b in zip(side.spatial, axes, strict=True)})
    return moved if set(reductions(moved.value)) <= set(reductions(operand)) else None
