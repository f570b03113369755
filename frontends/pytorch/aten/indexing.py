"""Ops that read a part of a tensor."""

from collections.abc import Sequence
from itertools import accumulate

from meshloom.core.dtypes import DType
from meshloom.core.errors import ModelError
from meshloom.core.sizes import Size, ceildiv, maximum, minimum
from meshloom.frontends.composites import indexing, sorting
from meshloom.frontends.graph import Value
from meshloom.frontends.pytorch.table import Call, axis_of, rule

# How ATen writes a slice without an end.
_NO_END = 2**63 - 1


def span(x: Value, axis: int, start: Size | None, end: Size | None, step: int) -> tuple[Size, Size]:
    """The first index and the length of a slice, whose ends are clamped as Python's are."""
    if not isinstance(step, int):
        raise ModelError("its step depends on a dynamic size")
    size, simplify = x.shape[axis], x.graph.assumptions.simplify
    first = simplify(maximum(indexing.from_front(x, axis, start or 0), 0))
    stop = (
        size if end is None or end == _NO_END else minimum(indexing.from_front(x, axis, end), size)
    )
    return first, simplify(ceildiv(maximum(stop - first, 0), step))


@rule("slice")
def slice_(
    call: Call, x: Value, dim: int, start: Size | None, end: Size | None, step: int
) -> Value:
    axis = axis_of(x, dim)
    first, length = span(x, axis, start, end, step)
    call.graph.assumptions.require_equal(length, call.shape[axis])
    return x.slice(axis, first, call.shape[axis], step)


@rule("narrow.default", "narrow_copy")
def narrow(call: Call, x: Value, dim: int, start: Size, length: Size) -> Value:
    axis = axis_of(x, dim)
    return indexing.piece(x, axis, indexing.from_front(x, axis, start), length)


@rule("select")
def select(call: Call, x: Value, dim: int, index: Size) -> Value:
    return narrow(call, x, dim, index, 1).reshape(call.shape)


@rule(
    *("split", "split_with_sizes", "chunk", "unsafe_split", "unsafe_chunk"),
    ignores=["split_size", "split_sizes", "chunks"],
)
def split(call: Call, x: Value, dim: int) -> list[Value]:
    axis = axis_of(x, dim)
    lengths = [result.shape[axis] for result in call.results]
    starts: list[Size] = [0, *accumulate(lengths)]
    call.graph.assumptions.require_equal(starts[-1], x.shape[axis])
    return [
        indexing.piece(x, axis, at, length) for at, length in zip(starts, lengths, strict=False)
    ]


@rule("unbind", "unbind_copy")
def unbind(call: Call, x: Value, dim: int) -> list[Value]:
    call.graph.assumptions.require_equal(len(call.results), x.shape[dim])
    return [select(call, x, dim, index) for index in range(len(call.results))]


@rule("embedding", ignores=["sparse"])
def embedding(
    call: Call, weight: Value, indices: Value, padding_idx: Size, scale_grad_by_freq: bool
) -> Value:
    graph = call.graph
    rows = graph.emit("take", weight, indices)
    if not graph.is_differentiated:
        return rows
    ids = indices.reshape((*indices.shape, 1))

    def by_frequency() -> Value:
        flat, zeros = indices.flatten(), rows.wide.like(0).broadcast(weight.shape[:1])
        counts = graph.emit("scatter_sum", zeros, flat, zeros.like(1).broadcast(flat.shape), axis=0)
        return rows.wide / graph.emit("take", counts, ids)

    scaled = rows.with_gradient_of(by_frequency) if scale_grad_by_freq else rows
    if padding_idx == -1:
        return scaled
    return scaled.with_gradient_of(lambda: scaled.where(~ids.equals(padding_idx), 0))


@rule("index_select")
def index_select(call: Call, x: Value, dim: int, index: Value) -> Value:
    taken = call.graph.emit("take", x.reshape(x.shape or (1,)), index, axis=axis_of(x, dim))
    return taken.reshape(call.shape)


@rule("take")
def take(call: Call, x: Value, index: Value) -> Value:
    flat = x.flatten()
    return call.graph.emit("take", flat, indexing.all_from_front(flat, 0, index))


def indexed_together(
    x: Value, indices: Sequence[Value | None]
) -> tuple[list[int], int, list[Value]]:
    """An order of dimensions in which the indexed are adjacent, the first of them, and the indices.

    They stay where they are if they are adjacent already, and otherwise come first.
    """
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(map(is_mask, given.values())):
        raise ModelError("a size depends on the values in a tensor")
    wrapped = [indexing.all_from_front(x, axis, index) for axis, index in given.items()]
    if max(given) - min(given) < len(given):
        return list(range(x.rank)), min(given), wrapped
    return [*given, *(axis for axis in range(x.rank) if axis not in given)], 0, wrapped


def is_mask(index: Value) -> bool:
    return index.dtype in (DType.BOOL, DType.U8)


@rule("index.Tensor", "_unsafe_index.Tensor")
def index_by_tensors(call: Call, x: Value, indices: Sequence[Value | None]) -> Value:
    order, axis, wrapped = indexed_together(x, indices)
    return indexing.take_jointly(x.transpose(order), axis, wrapped)


def matrices_last(x: Value, dim1: int, dim2: int) -> list[int]:
    """The order of dimensions that ends with these two."""
    last = [axis_of(x, dim1), axis_of(x, dim2)]
    return [axis for axis in range(x.rank) if axis not in last] + last


@rule("diagonal", "diagonal_copy")
def diagonal(call: Call, x: Value, offset: int, dim1: int, dim2: int) -> Value:
    if not isinstance(offset, int):
        raise ModelError("its offset depends on a dynamic size")
    return indexing.diagonal(x.transpose(matrices_last(x, dim1, dim2)), offset)


@rule("unfold", "unfold_copy")
def unfold(call: Call, x: Value, dimension: int, size: Size, step: Size) -> Value:
    if x.rank == 0:
        return x.broadcast(call.shape)
    axis = axis_of(x, dimension)
    return indexing.windows(x, axis, call.shape[axis], size, step)


@rule("gather", ignores=["sparse_grad"])
def gather(call: Call, x: Value, dim: int, index: Value) -> Value:
    if 0 in index.shape:
        return call.typed(0).broadcast(call.shape)
    x, index = (each.reshape(each.shape or (1,)) for each in (x, index))
    return indexing.gather(x, axis_of(x, dim), index).reshape(call.shape)


@rule("one_hot", ignores=["num_classes"])
def one_hot(call: Call, x: Value) -> Value:
    return call.typed(indexing.one_hot(x, call.shape[-1]))


@rule("repeat_interleave.Tensor", ignores=["output_size"])
def repeated_positions(call: Call, repeats: Value) -> Value:
    """Each position as often as `repeats` says. Their sum must be the size that was promised."""
    graph, counts = call.graph, repeats.cast(DType.I64)
    surplus = indexing.checked(graph.emit("sum", counts, axes=(0,)) - call.shape[0], 1)
    ends, places = graph.emit("cumsum", counts, axis=0), graph.positions(call.shape, 0)
    return call.typed(sorting.insertion_points(ends, places, after_equals=True) + surplus)
