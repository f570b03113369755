"""The launches of a nest that is attention."""

from meshloom.core.bounds import Ranges, upper_bound
from meshloom.core.gpus import Gpu
from meshloom.core.sizes import product
from meshloom.dialects.tir.kernel import Block
from meshloom.dialects.tir.terms import reductions
from meshloom.passes.analysis.attention import Attention
from meshloom.passes.analysis.reindex import capped, groupings, merge_axes
from meshloom.passes.analysis.structure import has_at_most
from meshloom.passes.fusion.multi_output import MultiOutput, updated_rows
from meshloom.passes.schedule import gpu_tiles, numpy_tiles
from meshloom.passes.schedule.launches import Conditions, Launches
from meshloom.passes.schedule.online_softmax import write_attention
from meshloom.passes.schedule.tiling import Tiling

_SEPARATE_QUERIES = 128
"""Up to this many queries in all, each takes programs of its own, and reads its keys for itself."""


def matched(nest: Block) -> Attention:
    match = Attention.match(nest)
    assert match is not None
    return match


def unbounded(axes: Ranges) -> Ranges:
    return tuple(axis for axis in axes if upper_bound(axis.extent) is None)


def launch_attention(out: Launches, work: MultiOutput) -> None:
    """With symbolic sizes, a GPU gets a launch for one token, one for a batch of single tokens,
    and one for more.
    """
    if out.target.generator == "numpy":
        out.write_each(work.sides, ())
        nest = grouped(work.main)
        write_attention(out, nest, out.choose(numpy_tiles.attention(matched(nest)), ()), ())
        return
    match = matched(work.main)
    free, tokens = unbounded(match.scored), unbounded(match.queries)
    count, length = (product(axis.extent for axis in axes) for axes in (free, tokens))
    updates = [axis for side in work.sides for axis in updated_rows(side) or ()]
    one_row = all(
        has_at_most((axis,), 1) or axis.extent in (count, *(each.extent for each in free))
        for axis in updates
    )
    single, few = capped(work.main, free, 1), capped(work.alone, free, 1)
    conditions: Conditions = ((count, 1),) * bool(free)
    if work.sides and one_row and has_at_most(matched(few).scored, _SEPARATE_QUERIES):
        tiling = out.choose(gpu_tiles.each_query(matched(few), out.target.gpu), conditions)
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
    match = matched(nest)
    if not (has_at_most(match.queries, 1) and has_at_most(match.scored, _SEPARATE_QUERIES)):
        queries = matched(by_group := grouped(nest)).queries
        if has_at_most(queries, gpu_tiles.FEW_QUERIES):
            merged = merge_axes(by_group, tuple(a for a in queries if not has_at_most((a,), 1)))
            nest = merged if Attention.match(merged) else by_group
            match = matched(nest)
    tilings = gpu_tiles.each_query if has_at_most(match.queries, 1) else gpu_tiles.attention
    _write(out, nest, out.choose(tilings(match, gpu), conditions), conditions)


def grouped(nest: Block) -> Block:
    """Where keys are read at `h // g`, the `g` heads that share them become an axis of queries."""
    match = matched(nest)
    for split in groupings(nest, match.scores.right):
        if (found := Attention.match(split)) and len(found.queries) > len(match.queries):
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
        out.write_beside(beside, conditions)
        rest = write_attention(out, nest, tiling, conditions)
    if rest:
        whole = {axis.var: tiling.tiles[axis.var] for axis in matched(nest).widths}
        splits = {a.var: tiling.splits for term in reductions(rest.value) for a in term.axes}
        out.write(rest, Tiling(whole | splits), conditions)
