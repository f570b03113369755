"""Which scratch buffers need no memory, because a Python variable can name their contents."""

from meshloom.core.bounds import Ranges
from meshloom.core.sizes import Size, leaves
from meshloom.dialects.tir.kernel import Bind, Block, Statement, buffers_used, statements
from meshloom.dialects.tir.terms import Buffer, Load
from meshloom.lowering.numpy.slices import runs

Region = tuple[tuple[Size, ...], ...]


def _region(access: Load, block: Block, around: Ranges, depth: int) -> Region | None:
    """The elements that an access covers, if the loops below `depth` do not move them."""
    region = []
    for run in runs(access, block, around):
        if run is None or not run.is_inside or len(run.axes) > 1:
            return None
        region.append((run.start, run.step, *(axis.extent for axis in run.axes)))
    used = leaves(*(size for sizes in region for size in sizes))
    return tuple(region) if used.isdisjoint(axis.var for axis in around[depth:]) else None


def is_variable(buffer: Buffer, body: tuple[Statement, ...], ranges: Ranges) -> bool:
    """Whether the body first writes some elements, and from then on only uses just those."""
    first = next((each for each in body if buffer in buffers_used((each,))), None)
    if not isinstance(first, Block) or first.accumulate:
        return False
    if any(access.buffer is buffer for access in first.reads):
        return False
    bound = [each for each in body[: body.index(first)] if isinstance(each, Bind)]
    regions = {
        _region(access, block, around, len(ranges) + len(bound))
        for block, around in statements(body, ranges)
        if isinstance(block, Block)
        for access in (*block.reads, block.target)
        if access.buffer is buffer
    }
    return len(regions) == 1 and None not in regions
