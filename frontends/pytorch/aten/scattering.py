"""Ops that replace a part of a tensor, or combine values into it."""

from collections.abc import Callable, Sequence

import torch

from meshloom.core.dtypes import DType
from meshloom.core.errors import ModelError
from meshloom.core.sizes import Size
from meshloom.dialects.relax.rules import resized
from meshloom.dialects.tir.terms import identity
from meshloom.frontends.composites import indexing, scattering, sorting
from meshloom.frontends.composites.scattering import Combiner
from meshloom.frontends.graph import Operand, Value
from meshloom.frontends.pytorch.aten.indexing import (
    diagonal,
    indexed_together,
    is_mask,
    matrices_last,
    span,
)
from meshloom.frontends.pytorch.table import Call, axis_of, rule

_COMBINERS: dict[str, Combiner] = {
    "": None,
    **dict.fromkeys(("sum", "add", "mean"), "sum"),
    **dict.fromkeys(("prod", "multiply"), "prod"),
    "amin": "min",
    "amax": "max",
}


@rule("slice_scatter")
def replace_slice(
    call: Call, x: Value, src: Value, dim: int, start: Size | None, end: Size | None, step: int
) -> Value:
    axis = axis_of(x, dim)
    first, length = span(x, axis, start, end, step)
    call.graph.assumptions.require_equal(length, src.shape[axis])
    return scattering.replace_slice(x, call.typed(src), axis, first, step)


@rule("select_scatter")
def replace_selection(call: Call, x: Value, src: Value, dim: int, index: Size) -> Value:
    axis = axis_of(x, dim)
    first, piece = indexing.from_front(x, axis, index), src.reshape(resized(x.shape, axis, 1))
    call.graph.assumptions.require(first)
    call.graph.assumptions.require(x.shape[axis] - first - 1)
    return scattering.replace_slice(x, call.typed(piece), axis, first)


@rule("diagonal_scatter")
def replace_diagonal(call: Call, x: Value, src: Value, offset: int, dim1: int, dim2: int) -> Value:
    if 0 in src.shape:
        return x
    order = matrices_last(x, dim1, dim2)
    matrices = x.transpose(order)
    src = src.fit(diagonal(call, x, offset, dim1, dim2).shape)
    rows, columns = (call.graph.positions(matrices.shape, axis) for axis in (-2, -1))
    on = (rows + offset).equals(columns)
    values = call.graph.emit("take", src, rows.apply("minimum", columns).where(on, 0), axis=-1)
    return _restored(call.typed(values).where(on, matrices), order)


def _restored(x: Value, order: Sequence[int]) -> Value:
    """Undoes a transposition."""
    return x.transpose([order.index(axis) for axis in range(x.rank)])


def _put_masked(x: Value, axis: int, mask: Value, values: Value, accumulate: bool) -> Value:
    """The mask's dimensions stand for one, along which `values` has 1, or one for each truth."""
    graph, mask, rank = x.graph, mask.cast(DType.BOOL), x.rank - mask.rank + 1
    values = values.reshape(((1,) * rank + values.shape)[-rank:])
    if (count := values.shape[axis]) == 0:
        raise ModelError("it has no values to put")
    if count == 1:
        values = values.reshape(
            (*values.shape[:axis], *(1,) * mask.rank, *values.shape[axis + 1 :])
        )
    else:
        truths = graph.emit("sum", mask.cast(DType.I64), axes=tuple(range(mask.rank)))
        surplus = indexing.checked(truths - count, 1)
        values = graph.emit("take", values, scattering.ordinals(mask) + surplus, axis=axis)
    mask = mask.reshape(mask.shape + (1,) * (x.rank - axis - mask.rank))
    return (x + values if accumulate else values).where(mask, x)


@rule("index_put", "index_put_", "_unsafe_index_put")
def put_indexed(
    call: Call, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool
) -> Value:
    (axis, first), *others = ((n, index) for n, index in enumerate(indices) if index is not None)
    if is_mask(first) and not others:
        return _put_masked(x, axis, first, call.typed(values), accumulate)
    order, axis, wrapped = indexed_together(x, indices)
    rank = x.rank - len(wrapped) + max(index.rank for index in wrapped)
    values = call.typed(values).reshape(values.shape[-rank:] if rank else ())
    how: Combiner = "sum" if accumulate else None
    return _restored(scattering.put_jointly(x.transpose(order), axis, wrapped, values, how), order)


@rule("put")
def put_flat(call: Call, x: Value, index: Value, source: Value, accumulate: bool) -> Value:
    flat, values = x.flatten(), source.reshape(index.shape)
    return put_indexed(call, flat, [index], values, accumulate).reshape(x.shape)


@rule("masked_scatter")
def put_in_order(call: Call, x: Value, mask: Value, source: Value) -> Value:
    mask, flat = mask.broadcast(call.shape), source.flatten()
    if flat.shape == (0,):
        # Only a mask without a truth passes the check.
        none = indexing.checked(mask.cast(DType.I64), 1)
        return x.where(none.equals(0), 0)
    return call.graph.emit("take", flat, scattering.ordinals(mask)).where(mask, x)


def _reduced(
    put: Callable[[Value, Value, Combiner], Value], x: Value, values: Value, how: str, own: bool
) -> Value:
    """`put` takes a tensor, values and a combiner. With `own`, what `x` holds there counts too."""
    combiner = _COMBINERS[how]
    if combiner and not own:
        nothing = x.like(identity(combiner, x.dtype).value)
        x = put(x, nothing.broadcast(values.shape), None)
    if how != "mean":
        return put(x, values, combiner)
    one = x.graph.tensor(1, DType.I64)
    counts = put(one.like(own).broadcast(x.shape), one.broadcast(values.shape), "sum")
    sums, counts = put(x.wide, values.wide, "sum"), counts.apply("maximum", 1)
    return sums / counts if x.dtype.is_float else sums.apply("floor_divide", counts)


@rule("scatter", "scatter_reduce")
def scatter(
    call: Call,
    x: Value,
    dim: int,
    index: Value,
    src: Value | None = None,
    value: Operand = 0,
    reduce: str = "",
    include_self: bool = True,
) -> Value:
    if 0 in index.shape:
        return x
    source = call.typed(value).broadcast(index.shape) if src is None else src
    rows, index, source = (each.reshape(each.shape or (1,)) for each in (x, index, source))

    def put(into: Value, values: Value, combiner: Combiner) -> Value:
        return scattering.scatter(into, axis_of(x, dim), index, values, combiner)

    return _reduced(put, rows, source, reduce, include_self).reshape(x.shape)


@rule("scatter_add")
def scatter_add(call: Call, x: Value, dim: int, index: Value, src: Value) -> Value:
    return scatter(call, x, dim, index, src, reduce="sum")


@rule("index_copy", "index_copy_", "index_reduce")
def put_slices(
    call: Call,
    x: Value,
    dim: int,
    index: Value,
    source: Value,
    reduce: str = "",
    include_self: bool = True,
) -> Value:
    rows, axis = x.reshape(x.shape or (1,)), axis_of(x, dim)
    index = index.flatten()
    source = call.typed(source).reshape(resized(rows.shape, axis, index.shape[0]))

    def put(into: Value, values: Value, combiner: Combiner) -> Value:
        return scattering.put_jointly(into, axis, [index], values, combiner)

    return _reduced(put, rows, source, reduce, include_self).reshape(x.shape)


@rule("index_fill")
def fill_slices(call: Call, x: Value, dim: int, index: Value, value: Operand) -> Value:
    rows, before = x.reshape(x.shape or (1,)), [None] * axis_of(x, dim)

    def filled(target: Value, source: Value) -> Value:
        return put_indexed(call, target, [*before, index], source, False).reshape(x.shape)

    def selected() -> Value:
        """An index that is named twice gives the value its gradient once."""
        is_filled = filled(rows.like(0).broadcast(rows.shape), rows.like(1)) > 0
        return call.typed(value).where(is_filled, x)

    return filled(rows, call.typed(value)).with_gradient_of(selected)


@rule("index_add")
def add_slices(call: Call, x: Value, dim: int, index: Value, source: Value, alpha: float) -> Value:
    return put_slices(call, x, dim, index, source if alpha == 1 else source * alpha, "sum")


@rule("histc")
def histogram(call: Call, x: Value, bins: int, min: float, max: float) -> Value:
    """What lies outside the range goes into one more bin, which is dropped."""
    graph, flat = call.graph, x.flatten().wide
    low, high = flat.like(min), flat.like(max)
    if min == max:
        low, high = (graph.emit(each, flat, axes=(0,)) for each in ("min", "max"))
        is_point = low.equals(high).cast(flat.dtype)
        low, high = low - is_point, high + is_point
    is_inside = (low <= flat) & (flat <= high)
    scaled = ((flat - low) * bins / (high - low)).where(is_inside, 0)
    places = scaled.cast(DType.I64).apply("minimum", bins - 1).where(is_inside, bins)
    zeros = graph.tensor(0, DType.I64).broadcast((bins + 1,))
    counts = scattering.put_jointly(zeros, 0, [places], zeros.like(1), "sum")
    return counts.slice(0, 0, bins).cast(call.dtype)


@rule(
    *("embedding_bag", "_embedding_bag", "_embedding_bag_forward_only"),
    ignores=["scale_grad_by_freq", "sparse", "include_last_offset"],
)
def embedding_bag(
    call: Call,
    weight: Value,
    indices: Value,
    offsets: Value,
    mode: int,
    per_sample_weights: Value | None,
    padding_idx: int | None = None,
) -> list[Value]:
    """What belongs in no bag goes into one more, which is dropped."""
    graph, (count, width) = call.graph, call.shape
    places = graph.positions(indices.shape, 0)
    bags = sorting.insertion_points(offsets.cast(DType.I64), places, after_equals=True) - 1
    # The op's own -1 is no row, but `embedding_bag` has not yet counted its row from the front.
    if padding_idx is not None:
        is_public = call.node.target is torch.ops.aten.embedding_bag.padding_idx
        row = indexing.from_front(weight, 0, padding_idx) if is_public else padding_idx
        bags = bags.like(count).where(indices.equals(row), bags)
    rows = call.wide(graph.emit("take", weight, indices))
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.reshape((*indices.shape, 1))

    def put(into: Value, values: Value, combiner: Combiner) -> Value:
        return scattering.put_jointly(into, 0, [bags], values, combiner)

    empty, how = call.wide(0).broadcast((count + 1, width)), ("sum", "mean", "amax")[mode]
    return [_reduced(put, empty, rows, how, own=how == "sum").slice(0, 0, count)]
