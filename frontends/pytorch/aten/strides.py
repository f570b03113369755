"""Ops that see a tensor as memory. Meshloom has no strides, so it follows those of the trace."""

from collections.abc import Sequence

import torch

from meshloom.core.dtypes import DType
from meshloom.core.errors import ModelError
from meshloom.core.sizes import Shape, Size, product, total
from meshloom.frontends.composites import indexing, padding, scattering
from meshloom.frontends.graph import Graph, Value
from meshloom.frontends.pytorch.table import Call, rule


def _dense_order(graph: Graph, shape: Shape, strides: Sequence[Size]) -> list[int] | None:
    """The dimensions from the outermost in memory, if they have neither gaps nor overlaps."""
    order = sorted(range(len(shape)), key=lambda dim: -graph.assumptions.example(strides[dim]))
    is_dense = 0 in shape or all(
        shape[dim] == 1 or strides[dim] == product(shape[inner] for inner in order[n + 1 :])
        for n, dim in enumerate(order)
    )
    return order if is_dense else None


def _from_memory(flat: Value, shape: Shape, order: Sequence[int]) -> Value:
    stored = flat.reshape(tuple(shape[dim] for dim in order))
    return stored.transpose([order.index(dim) for dim in range(len(shape))])


def _memory(call: Call, x: Value, offset: Size | None) -> tuple[Value, list[int], Size]:
    """The first operand's elements as they lie, its `_dense_order`, and `offset` from its start."""
    traced, size = call.node.all_input_nodes[0].meta["val"], call.symbols.size
    if (order := _dense_order(call.graph, x.shape, list(map(size, traced.stride())))) is None:
        raise ModelError("its operand has gaps or overlaps in memory; make it contiguous")
    start = 0 if offset is None else offset - size(traced.storage_offset())
    return x.transpose(order).flatten(), order, start


def _places(flat: Value, shape: Shape, strides: Sequence[Size], start: Size) -> Value:
    graph = flat.graph
    room = (
        flat.shape[0] - 1 - start - total((n - 1) * s for n, s in zip(shape, strides, strict=True))
    )
    if 0 not in shape and min(map(graph.assumptions.example, (start, room))) < 0:
        raise ModelError("it reaches memory outside its operand")
    places = graph.tensor(start, DType.I64)
    for dim, stride in enumerate(strides):
        places = places + graph.positions(shape, dim) * stride
    return places


@rule("as_strided", "as_strided_copy", ignores=["size"])
def strided(call: Call, x: Value, stride: Sequence[Size], storage_offset: Size | None) -> Value:
    flat, _, start = _memory(call, x, storage_offset)
    places = _places(flat, call.shape, stride, start)
    if (order := _dense_order(call.graph, call.shape, stride)) is None or 0 in call.shape:
        return call.graph.emit("take", flat, places)
    return _from_memory(indexing.piece(flat, 0, start, product(call.shape)), call.shape, order)


@rule("as_strided_scatter", ignores=["size"])
def replace_strided(
    call: Call, x: Value, src: Value, stride: Sequence[Size], storage_offset: Size | None
) -> Value:
    flat, order, start = _memory(call, x, storage_offset)
    places = _places(flat, src.shape, stride, start)
    return _from_memory(scattering.put_jointly(flat, 0, [places], call.typed(src)), x.shape, order)


@rule("resize", "resize_as", ignores=["size", "the_template"])
def resize(call: Call, x: Value) -> Value:
    """New elements, which PyTorch leaves undefined, are zero."""
    flat, _, _ = _memory(call, x, None)
    if call.shape == x.shape:
        return x
    if call.node.kwargs.get("memory_format") not in (None, torch.contiguous_format):
        raise ModelError('its argument "memory_format" is not supported')
    return padding.padded(flat, {0: (0, product(call.shape) - flat.shape[0])}).reshape(call.shape)
