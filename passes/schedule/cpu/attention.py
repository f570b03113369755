"""FlashAttention on a CPU.

Keys come in tiles at fixed positions, so a query gets the same bits whether it is decoded alone or
prefilled with others.
"""

from meshloom.core.sizes import product
from meshloom.dialects.tir.kernel import Block, Grid
from meshloom.passes.analysis.attention import Attention
from meshloom.passes.analysis.reindex import capped, merge_axes
from meshloom.passes.analysis.structure import has_at_most, most_points
from meshloom.passes.schedule.attention_launches import grouped, matched, unbounded
from meshloom.passes.schedule.cpu.accesses import even_tile
from meshloom.passes.schedule.launches import Conditions, Launches
from meshloom.passes.schedule.online_softmax import write_attention
from meshloom.passes.schedule.tiling import Tiling, cover, head_tiles, widest

_KEYS, _WIDEST = 64, 512
_QUERIES = (96, 48, 192)
"""Of one program. The default is first."""


def launch_attention(out: Launches, nest: Block) -> None:
    """Where the number of queries is a symbol, decoding one token gets a launch of its own."""
    nest = grouped(nest)
    if not (tokens := unbounded(matched(nest).queries)):
        _launch(out, nest, ())
        return
    length = product(axis.extent for axis in tokens)
    _launch(out, capped(nest, tokens, 1), ((length, 1),))
    _launch(out, nest, ((2, length),))


def _launch(out: Launches, nest: Block, conditions: Conditions) -> None:
    queries = matched(nest).queries
    if has_at_most(queries, _QUERIES[0]):
        merged = merge_axes(nest, tuple(a for a in queries if not has_at_most((a,), 1)))
        nest = merged if Attention.match(merged) else nest
    match, rows = matched(nest), out.target.cpu.rows
    is_causal = match.mask_bound() is not None and not has_at_most(match.queries, _QUERIES[0])
    depths = [axis for each in match.matmuls for axis in each.term.axes]
    whole = {a.var: max(even_tile(b.extent, _WIDEST, 32) for b in depths) for a in depths}
    whole |= {axis.var: even_tile(axis.extent, _WIDEST, 32) for axis in match.widths}
    whole[match.keys.var] = cover(match.keys, _KEYS)
    tiles = head_tiles(match) | {name: max(tile, 2) for name, tile in whole.items()}
    # A few queries do so little with a tile of keys that they would wait for the next.
    grid = Grid(reversed=is_causal, stages=2 if has_at_most(match.queries, _QUERIES[0]) else 1)
    tilings = []
    for count in _QUERIES:
        own = {axis.var: even_tile(axis.extent, count, rows) for axis in widest(match.queries)}
        is_shared = (most_points(match.queries) or count) > rows
        tilings.append(Tiling(tiles | own, grid, staging="both" if is_shared else "keys"))
    write_attention(out, nest, out.choose(tilings, conditions), conditions)
