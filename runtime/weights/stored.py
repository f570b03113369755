"""Tensors that are not read until a piece of them is wanted, and then a block at a time.

A piece is any selection of index ranges, such as a worker's shard. Sharding asks for a `piece`, and
knows nothing of how the tensor is made. A step makes one tensor from others, and knows nothing of
meshes. They meet only here.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from meshloom.core.dtypes import DType
from meshloom.runtime.arrays import Array, dtype_of, numpy_dtype
from meshloom.runtime.shard_map import Ranges, index_of

BLOCK_BYTES = 8 << 20

Block: TypeAlias = tuple[tuple[int, ...], Array]
"""The index of a part's first element, and its values."""


class Stored(ABC):
    def __init__(self, shape: Sequence[int], dtype: DType) -> None:
        self.shape, self.dtype = tuple(shape), dtype

    @abstractmethod
    def piece(self, ranges: Ranges) -> Stored:
        """The elements at these indices. It can be pickled, and then carries no others."""

    def blocks(self) -> Iterator[Block]:
        """Parts that cover it once. A class whose `piece` gives another class can inherit it."""
        return self.piece(everything(self.shape)).blocks()

    def read(self, ranges: Ranges | None = None) -> Array:
        """A piece, or else the whole. It may share memory with the source."""
        if ranges is not None:
            return self.piece(ranges).read()
        return self.read_into(np.empty(self.shape, numpy_dtype(self.dtype)))

    def read_into(self, whole: Array) -> Array:
        for corner, block in self.blocks():
            whole[*(slice(i, i + n) for i, n in zip(corner, block.shape, strict=True))] = block
        return whole


class InMemory(Stored):
    """An array, or some of its indices."""

    def __init__(self, array: Array, ranges: Ranges | None = None) -> None:
        self._array, self._ranges = array, ranges or everything(array.shape)
        super().__init__(shape_of(self._ranges), dtype_of(array.dtype))

    def piece(self, ranges: Ranges) -> Stored:
        return InMemory(self._array, within(self._ranges, ranges))

    def blocks(self) -> Iterator[Block]:
        for corner, ranges in portions(self._ranges, [abs(n) for n in self._array.strides]):
            yield corner, self._array[index_of(ranges)]

    def read(self, ranges: Ranges | None = None) -> Array:
        wanted = self._ranges if ranges is None else within(self._ranges, ranges)
        return np.asarray(self._array[index_of(wanted)])

    def __reduce__(self) -> tuple[Any, ...]:
        return InMemory, (self.read(),)


def everything(shape: Sequence[int]) -> list[list[range]]:
    return [[range(size)] for size in shape]


def along(shape: Sequence[int], axis: int, spans: Sequence[range]) -> Ranges:
    """These indices of one dimension, and all of the others."""
    return [spans if dim == axis else [range(size)] for dim, size in enumerate(shape)]


def shape_of(ranges: Ranges) -> tuple[int, ...]:
    return tuple(sum(map(len, spans)) for spans in ranges)


def overlaps(lengths: Sequence[int], spans: Sequence[range]) -> Iterator[tuple[int, range]]:
    """Where spans fall among parts of these lengths, end to end: a part, and indices within it."""
    for span in spans:
        start = 0
        for number, length in enumerate(lengths):
            if found := range(max(span.start - start, 0), min(span.stop - start, length)):
                yield number, found
            start += length


def within(outer: Ranges, inner: Ranges) -> Ranges:
    """A piece of a piece, in the indices of the whole."""
    return [
        [held[n][found.start : found.stop] for n, found in overlaps(list(map(len, held)), wanted)]
        or [range(0)]
        for held, wanted in zip(outer, inner, strict=True)
    ]


def bounds(ranges: Ranges) -> list[range]:
    """The least box that holds them."""
    return [range(min(s.start for s in spans), max(s.stop for s in spans)) for spans in ranges]


def portions(
    ranges: Ranges, strides: Sequence[int], corner: tuple[int, ...] | None = None
) -> Iterator[tuple[tuple[int, ...], Ranges]]:
    """Halves a piece until each part lies within `BLOCK_BYTES` of memory with these strides."""
    shape = shape_of(ranges)
    if 0 in shape:
        return
    corner = corner or (0,) * len(shape)
    reach = [(len(box) - 1) * stride for box, stride in zip(bounds(ranges), strides, strict=True)]
    if sum(reach) <= BLOCK_BYTES:
        yield corner, ranges
        return
    axis = reach.index(max(reach))
    for half in range(shape[axis] // 2), range(shape[axis] // 2, shape[axis]):
        part = within(ranges, along(shape, axis, [half]))
        yield from portions(part, strides, moved(corner, axis, half.start))


def dense_portions(shape: Sequence[int], itemsize: int) -> Iterator[tuple[tuple[int, ...], Ranges]]:
    """The portions of a whole row-major tensor."""
    strides = [itemsize * math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    return portions(everything(shape), strides)


def whole_blocks(
    spans: Sequence[range], stride: int, block: int
) -> tuple[list[range], list[range]]:
    """What to read along one dimension, and where the spans then lie in the part made from it."""
    read, found, start = [], [], 0
    for span in spans:
        first, last = span.start * stride // block * block, -(span.stop * stride // -block) * block
        read.append(range(first, last if span else first))
        offset = (start + span.start * stride - first) // stride
        found.append(range(offset, offset + len(span)))
        start += len(read[-1])
    return read, found


def moved(corner: tuple[int, ...], axis: int, distance: int) -> tuple[int, ...]:
    return (*corner[:axis], corner[axis] + distance, *corner[axis + 1 :])
