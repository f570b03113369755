"""The launches of a nest that is attention."""

from meshloom.core.bounds import Ranges, upper_bound
from meshloom.core.gpus import Gpu
from meshloom.core.sizes import Call, atoms, product
from meshloom.dialects.tir.kernel import Block
from meshloom.dialects.tir.terms import loads, reductions, sizes_in
from meshloom.passes.analysis.structure import Attention, has_at_most
from meshloom.passes.fusion.multi_output import MultiOutput, updated_rows
from meshloom.passes.schedule import gpu_tiles, numpy_tiles
from meshloom.passes.schedule.launches import Conditions, Launches
from meshloom.passes.schedule.online_softmax import write_attention
from meshloom.passes.schedule.reindex import capped, merge_axes, split_axis
from meshloom.passes.schedule.tiling import Tiling

_SEPARATE_QUERIES = 128
"""Up to this many queries in all, each takes programs of its own, and reads its keys for itself."""


def _matched(nest: Block) -> Attention:
    match = Attention.match(nest)
    assert match is not None
    return match


def _unbounded(axes: Ranges) -> Ranges:
    return tuple(axis for axis in axes if upper_bound(axis.extent) is None)


def launch_attention(out: Launches, work: MultiOutput) -> None:
    """With symbolic sizes, a card gets a launch for one token, one for a batch of single tokens,
    and one for more.
    """
    if out.target.generator == "numpy":
        out.write_each(work.sides, ())
        nest = _grouped(work.main)
        write_attention(out, nest, out.choose(numpy_tiles.attention(_matched(nest)), ()), ())
        return
    match = _matched(work.main)
    free, tokens = _unbounded(match.scored), _unbounded(match.queries)
    count, length = (product(axis.extent for axis in axes) for axes in (free, tokens))
    updates = [axis for side in work.sides for axis in updated_rows(side) or ()]
    one_row = all(
        has_at_most((axis,), 1) or axis.extent in (each.extent for each in tokens)
        for axis in updates
    )
    single, few = capped(work.main, free, 1), capped(work.alone, free, 1)
    conditions: Conditions = ((count, 1),) * bool(free)
    if work.sides and one_row and has_at_most(_matched(few).scored, _SEPARATE_QUERIES):
        tiling = out.choose(gpu_tiles.each_query(_matched(few), out.target.gpu), conditions)
        _write(out, few, tiling, conditions, work.sides)
    else:
        _after_updates(out, out.target.gpu, work.sides, single, conditions)
    if free != tokens:
        conditions = ((2, count), *((length, 1),) * bool(tokens))
        _after_updates(out, out.target.gpu, work.sides, capped(work.main, tokens, 1), conditions)
    if tokens:
        _after_updates(out, out.target.gpu, work.sides, work.main, ((2, length),))


def _after_updates(
    out: Launches, gpu: Gpu, sides: tuple[Block, ...], nest: Block, conditions: Conditions
) -> None:
    with out.as_one():
        out.write_each(sides, conditions)
    match = _matched(nest)
    if not (has_at_most(match.queries, 1) and has_at_most(match.scored, _SEPARATE_QUERIES)):
        queries = _matched(grouped := _grouped(nest)).queries
        if has_at_most(queries, gpu_tiles.FEW_QUERIES):
            merged = merge_axes(grouped, tuple(a for a in queries if not has_at_most((a,), 1)))
            nest = merged if Attention.match(merged) else grouped
            match = _matched(nest)
    tilings = gpu_tiles.each_query if has_at_most(match.queries, 1) else gpu_tiles.attention
    _write(out, nest, out.choose(tilings(match, gpu), conditions), conditions)


def _grouped(nest: Block) -> Block:
    """Where keys are read at `h // g`, the `g` heads that share them become an axis of queries."""
    match = _matched(nest)
    entries = (entry for read in loads(match.scores.right) for entry in sizes_in(read.index))
    for atom in (atom for entry in entries for atom in atoms(entry)):
        if not (isinstance(atom, Call) and isinstance(group := atom.right, int)):
            continue
        for axis in (a for a in match.scored if a.var == atom.left and a.extent % group == 0):
            found = Attention.match(split := split_axis(nest, axis, group))
            if found and len(found.queries) > len(match.queries):
                return split
    return nest


def _write(
    out: Launches,
    nest: Block,
    tiling: Tiling,
    conditions: Conditions,
    beside: tuple[Block, ...] = (),
) -> None:
    with out.as_one():
        out.write_each(beside, conditions)
        rest = write_attention(out, nest, tiling, conditions)
    if rest:
        whole = {axis.var: tiling.tiles[axis.var] for axis in _matched(nest).widths}
        splits = {a.var: tiling.splits for term in reductions(rest.value) for a in term.axes}
        out.write(rest, Tiling(whole | splits), conditions)
