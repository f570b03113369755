"""The named steps that make a weight from stored tensors.

A step takes a list of tensors and its options, and gives a tensor without reading any. It says
only which of its inputs' elements a piece of its result needs, so one function serves every
placement and every element type.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from meshloom.core.dtypes import DType
from meshloom.core.errors import ModelError
from meshloom.core.sizes import format_shape
from meshloom.runtime.arrays import Array, dtype_of, numpy_dtype
from meshloom.runtime.shard_map import Ranges
from meshloom.runtime.weights.encoded import rearranged
from meshloom.runtime.weights.stored import (
    Block,
    InMemory,
    Stored,
    along,
    moved,
    overlaps,
    shape_of,
    within,
)


def convert(array: Array, dtype: DType) -> Array:
    """Raises `OverflowError` rather than make a finite value infinite, or an integer inexact."""
    with np.errstate(all="ignore"):
        result = array.astype(numpy_dtype(dtype), copy=False)
        if result is array:
            return result
        if not dtype.is_float and (changed := array[result != array]).size:
            raise OverflowError(f"holds {changed[0]}, which is no value of {dtype}")
    if dtype.is_float and dtype.limits[1] < dtype_of(array.dtype).limits[1]:
        infinite = array[np.isinf(result)].astype(np.float64)
        lost = infinite[np.isfinite(infinite)]
        if lost.size:
            raise OverflowError(f"holds {lost[0]:g}, which is infinite in {dtype}")
    return result


class _Cast(Stored):
    def __init__(self, source: Stored, dtype: DType) -> None:
        super().__init__(source.shape, dtype)
        self.source = source

    def piece(self, ranges: Ranges) -> Stored:
        return _Cast(self.source.piece(ranges), self.dtype)

    def blocks(self) -> Iterator[Block]:
        return ((corner, convert(block, self.dtype)) for corner, block in self.source.blocks())


def cast(tensors: Sequence[Stored], dtype: str) -> Stored:
    source = _one(tensors)
    if (wanted := DType.named(str(dtype))) is None:
        raise ModelError(
            f'"{dtype}" is not an element type; there are {", ".join(map(str, DType))}'
        )
    # A 16-bit checkpoint of a model that was exported in f32 need not be widened and rounded.
    if isinstance(source, _Cast) and source.source.dtype.wide is source.dtype:
        source = source.source
    return source if source.dtype is wanted else _Cast(source, wanted)


class _Transposed(Stored):
    def __init__(self, source: Stored, order: Sequence[int]) -> None:
        super().__init__([source.shape[dim] for dim in order], source.dtype)
        self._source, self._order = source, order

    def piece(self, ranges: Ranges) -> Stored:
        wanted = [ranges[self._order.index(dim)] for dim in range(len(ranges))]
        return _Transposed(self._source.piece(wanted), self._order)

    def blocks(self) -> Iterator[Block]:
        for corner, block in self._source.blocks():
            yield tuple(corner[dim] for dim in self._order), block.transpose(self._order)


def transpose(tensors: Sequence[Stored], order: Sequence[int] | None = None) -> Stored:
    source = _one(tensors)
    dims = list(range(len(source.shape)))
    wanted = dims[::-1] if order is None else [_axis(n, len(dims)) for n in _list("order", order)]
    if sorted(wanted) != dims:
        raise ModelError(f"the order {order} must name each dimension of {describe(source)} once")
    step = partial(transpose, order=wanted)
    encoded = rearranged(tensors, step, lambda block: [block[dim] for dim in wanted])
    return encoded or _Transposed(source, wanted)


class _Joined(Stored):
    def __init__(
        self, parts: Sequence[Stored], axis: int, shape: Sequence[int], dtype: DType
    ) -> None:
        super().__init__(shape, dtype)
        self._parts, self._axis = parts, axis

    def piece(self, ranges: Ranges) -> Stored:
        axis = self._axis
        parts = [
            self._parts[number].piece([*ranges[:axis], [span], *ranges[axis + 1 :]])
            for number, span in overlaps([part.shape[axis] for part in self._parts], ranges[axis])
        ]
        return _Joined(parts, axis, shape_of(ranges), self.dtype)

    def blocks(self) -> Iterator[Block]:
        start = 0
        for part in self._parts:
            yield from ((moved(corner, self._axis, start), x) for corner, x in part.blocks())
            start += part.shape[self._axis]


def concatenate(tensors: Sequence[Stored], axis: int = 0) -> Stored:
    first = tensors[0]
    axis = _axis(axis, len(first.shape))
    kinds = {(t.dtype, len(t.shape), t.shape[:axis], t.shape[axis + 1 :]) for t in tensors}
    if len(kinds) > 1:
        listed = ", ".join(map(describe, tensors))
        raise ModelError(f"{listed} may differ only in the length of dimension {axis}")
    shape = moved(first.shape, axis, sum(each.shape[axis] for each in tensors[1:]))
    encoded = rearranged(tensors, partial(concatenate, axis=axis))
    return encoded or _Joined(tensors, axis, shape, first.dtype)


class _Layer(Stored):
    """With a new dimension of 1. It is only ever a part of a `_Joined`, which never cuts that."""

    def __init__(self, source: Stored, axis: int) -> None:
        super().__init__((*source.shape[:axis], 1, *source.shape[axis:]), source.dtype)
        self._source, self._axis = source, axis

    def piece(self, ranges: Ranges) -> Stored:
        axis = self._axis
        return _Layer(self._source.piece([*ranges[:axis], *ranges[axis + 1 :]]), axis)

    def blocks(self) -> Iterator[Block]:
        for corner, block in self._source.blocks():
            yield (
                (*corner[: self._axis], 0, *corner[self._axis :]),
                np.expand_dims(block, self._axis),
            )


def stack(tensors: Sequence[Stored], axis: int = 0) -> Stored:
    if len(kinds := dict.fromkeys(map(describe, tensors))) > 1:
        raise ModelError(f"the tensors must be alike, not {' and '.join(kinds)}")
    axis = _axis(axis, len(tensors[0].shape) + 1)
    encoded = rearranged(tensors, partial(stack, axis=axis), lambda b: (*b[:axis], 1, *b[axis:]))
    return encoded or concatenate([_Layer(each, axis) for each in tensors], axis)


class _Selected(Stored):
    def __init__(self, source: Stored, axis: int, spans: Sequence[range]) -> None:
        self._source, self._ranges = source, along(source.shape, axis, spans)
        super().__init__(shape_of(self._ranges), source.dtype)

    def piece(self, ranges: Ranges) -> Stored:
        return self._source.piece(within(self._ranges, ranges))


def slice_(
    tensors: Sequence[Stored], start: int = 0, stop: int | None = None, axis: int = 0
) -> Stored:
    source = _one(tensors)
    length = source.shape[axis := _axis(axis, len(source.shape))]
    start = _integer("start", start, 0, length)
    stop = _integer("stop", length if stop is None else stop, start, length)
    return _Selected(source, axis, [range(start, stop)])


def reorder_qkv(
    tensors: Sequence[Stored],
    heads: int,
    kv_heads: int | None = None,
    axis: int = 0,
    to: str = "blocks",
) -> Stored:
    """Between "groups", each of a KV head's queries, its key and its value, and "blocks" of all
    the queries, all the keys and all the values.
    """
    source = _one(tensors)
    length = source.shape[axis := _axis(axis, len(source.shape))]
    heads = _integer("heads", heads, 1, length)
    groups = _integer("kv_heads", heads if kv_heads is None else kv_heads, 1, heads)
    if heads % groups or length % (heads + 2 * groups):
        raise ModelError(
            f"dimension {axis} of {describe(source)} cannot hold {heads} query heads "
            f"that share {groups} key and {groups} value heads"
        )
    width = length // (heads + 2 * groups)
    sizes = width * heads // groups, width, width
    kinds = [(sum(sizes[:kind]), size) for kind, size in enumerate(sizes)]
    if to == "blocks":
        runs = [(g * sum(sizes) + before, size) for before, size in kinds for g in range(groups)]
    elif to == "groups":
        runs = [(before * groups + g * size, size) for g in range(groups) for before, size in kinds]
    else:
        raise ModelError(f'"to" is "blocks" or "groups", not {to!r}')
    return _Selected(source, axis, [range(start, start + size) for start, size in runs])


class Computed(Stored):
    """A tensor that can only be made whole. That is done where a piece is asked for, and once for
    all the pieces that are wanted at the same time.
    """

    def __init__(self, make: Callable[[], Array], shape: Sequence[int], dtype: DType) -> None:
        super().__init__(shape, dtype)
        self._make = make
        self._made: Callable[[], Array | None] = lambda: None

    def piece(self, ranges: Ranges) -> Stored:
        if (whole := self._made()) is None:
            self._made = weakref.ref(whole := self._make())
        return InMemory(whole).piece(ranges)


def reshape(tensors: Sequence[Stored], shape: Sequence[int]) -> Stored:
    source = _one(tensors)
    count = math.prod(source.shape)
    sizes = [
        _integer("a size", size, -1, max(count, *source.shape, 1)) for size in _list("shape", shape)
    ]
    try:
        wanted = np.broadcast_to(False, count).reshape(sizes).shape
    except ValueError:
        raise ModelError(f"{describe(source)} cannot take the shape {sizes}") from None
    return Computed(lambda: source.read().reshape(wanted), wanted, source.dtype)


BUILT_IN: dict[str, Callable[..., Stored]] = {
    "cast": cast,
    "concatenate": concatenate,
    "reorder_qkv": reorder_qkv,
    "reshape": reshape,
    "slice": slice_,
    "stack": stack,
    "transpose": transpose,
}


def describe(tensor: Stored) -> str:
    return f"{tensor.dtype} {format_shape(tensor.shape)}"


def _one(tensors: Sequence[Stored]) -> Stored:
    if len(tensors) != 1:
        raise ModelError(f"it takes one tensor, not {len(tensors)}")
    return tensors[0]


def _integer(option: str, value: Any, least: int, most: int) -> int:
    if type(value) is not int or not least <= value <= most:
        raise ModelError(f"{option} must be an integer from {least} to {most}, not {value!r}")
    return value


def _axis(value: Any, rank: int) -> int:
    return _integer("an axis", value, -rank, rank - 1) % rank


def _list(option: str, value: Any) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        raise ModelError(f"{option} must be a list, not {value!r}")
    return value
