"""What the native schedules ask about a nest's accesses, and the merging of axes that follows."""

from collections.abc import Callable, Iterable

from meshloom.core.bounds import Axis, Ranges, upper_bound
from meshloom.core.sizes import Size, ceildiv, leaves
from meshloom.dialects.tir.kernel import Block
from meshloom.dialects.tir.lanes import stride_along
from meshloom.dialects.tir.terms import Load, Term, loads, sizes_in
from meshloom.passes.analysis.reindex import merge_axes


def strides(reads: Iterable[Load], axis: Axis, lanes: int) -> set[Size | None]:
    """Those of the accesses that move along the axis. None stands for a gather."""
    return {stride_along(read, axis.var, lanes) for read in reads} - {0}


def is_contiguous(term: Term, axis: Axis, lanes: int) -> bool:
    """Whether no load in the term needs more than one access for a vector along the axis."""
    return strides(loads(term), axis, lanes) <= {1}


def is_windowed(term: Term, axes: Ranges, depth: Ranges) -> bool:
    """Whether one subscript adds one of these axes to a reduction axis, as a convolution's do."""
    entries = (leaves(entry) for read in loads(term) for entry in sizes_in(read.index))
    return any(all(not each.isdisjoint(dict(some)) for some in (axes, depth)) for each in entries)


def merge_while(
    nest: Block, axes: Ranges, is_good: Callable[[Block, Axis], bool]
) -> tuple[Block, Ranges]:
    """Merges as many of the last axes as leave a good nest. Gives it, and what the axes became."""
    for count in range(len(axes), 1, -1):
        merged = merge_axes(nest, axes[-count:])
        axis = next(each for each in merged.spatial if each.var == axes[-1].var)
        if is_good(merged, axis):
            return merged, (*axes[:-count], axis)
    return nest, axes


def even_tile(extent: Size, most: int, multiple: int = 1) -> int:
    """A tile of at most about `most`, with which the last one is nearly as large as the others."""
    if (bound := upper_bound(extent)) is None:
        return most
    count = ceildiv(bound, most)
    assert isinstance(count, int)
    return max(bound, 1) if count <= 1 else -(bound // -(count * multiple)) * multiple
