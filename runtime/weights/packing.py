"""The load steps that lay out a worker's shard as its kernels read it, and their inverses."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from meshloom.core.dtypes import DType
from meshloom.core.errors import ModelError
from meshloom.core.quantization import WORD_BITS
from meshloom.runtime.arrays import Array, numpy_dtype
from meshloom.runtime.shard_map import Ranges, index_of
from meshloom.runtime.weights.stored import (
    Block,
    InMemory,
    Stored,
    along,
    dense_portions,
    moved,
    shape_of,
    whole_blocks,
    within,
)


class _Panels(Stored):
    def __init__(self, source: Stored, axis: int, panel: int) -> None:
        shape = list(source.shape)
        shape[axis] = -(shape[axis] // -panel)
        super().__init__((*shape, panel), source.dtype)
        self._source, self._axis, self._panel = source, axis, panel

    def piece(self, ranges: Ranges) -> Stored:
        return InMemory(self.read(), ranges)

    def blocks(self) -> Iterator[Block]:
        """Views of the source's blocks, so each element is copied only to its final place."""
        axis, panel = self._axis, self._panel
        for corner, block in self._source.blocks():
            start, stop = corner[axis], corner[axis] + block.shape[axis]
            first_whole = min(start + -start % panel, stop)
            last_whole = max(stop - stop % panel, first_whole)
            for low, high in (start, first_whole), (first_whole, last_whole), (last_whole, stop):
                if low == high:
                    continue
                part = block[*(slice(None),) * axis, low - start : high - start]
                width = min(high - low, panel)
                split = (*part.shape[:axis], (high - low) // width, width, *part.shape[axis + 1 :])
                at = (*moved(corner, axis, low // panel - start), low % panel)
                yield at, np.moveaxis(part.reshape(split), axis + 1, -1)
        if used := self._source.shape[axis] % panel:
            shape = (*self.shape[:axis], 1, *self.shape[axis + 1 : -1], panel - used)
            at = (*moved((0,) * (len(shape) - 1), axis, self.shape[axis] - 1), used)
            yield at, np.broadcast_to(np.zeros((), numpy_dtype(self.dtype)), shape)


def panels(tensors: Sequence[Stored], axis: int, panel: int) -> Stored:
    """Dimension `axis` counts panels of that many indices, and a new last one counts in a panel."""
    (source,) = tensors
    return _Panels(source, axis, panel)


def from_panels(packed: Array, axis: int, shape: Sequence[int]) -> Array:
    padded = (*shape[:axis], packed.shape[axis] * packed.shape[-1], *shape[axis + 1 :])
    return np.moveaxis(packed, -1, axis + 1).reshape(padded)[*(slice(None),) * axis, : shape[axis]]


def nibbles(values: Array, multiple: int = 2) -> Array:
    """Two values of 4 bits to a byte, along a last dimension that is padded to that multiple."""
    *rows, length = values.shape
    padded = np.zeros((*rows, length + -length % multiple), np.int8)
    padded[..., :length] = values
    pairs = padded.view("<u2")
    return np.asarray(pairs & 0x0F | pairs >> 4 & 0xF0, np.uint8)


class _Words(Stored):
    def __init__(self, source: Stored, count: int) -> None:
        *rows, length = source.shape
        super().__init__((*rows, -(length // -count)), DType.I32)
        self._source, self._count = source, count

    def piece(self, ranges: Ranges) -> Stored:
        return InMemory(self.read(), ranges)

    def blocks(self) -> Iterator[Block]:
        # Whole rows at a time, since the source's own blocks may end inside a word.
        *rows, length = self._source.shape
        for corner, ranges in dense_portions(rows, 4 * length) if length else ():
            values = self._source.read([*ranges, [range(length)]])
            yield (*corner, 0), nibbles(values, self._count).view("<i4")


def words(tensors: Sequence[Stored], bits: int) -> Stored:
    """Consecutive values of the last dimension share an i32, the first in its lowest bits."""
    (source,) = tensors
    if bits != 4:
        raise ModelError(f"only values of 4 bits are packed into words, not of {bits}")
    return _Words(source, WORD_BITS // bits)


@dataclass(frozen=True)
class BitFields:
    """Integers of 4 or 8 `bits` that share the elements of a tensor along `axis`, lowest first.

    They are in two's complement, or if `biased`, they count from the least value. `order` has the
    field that holds each of an element's values, if not in turn.
    """

    axis: int
    bits: int
    biased: bool = False
    order: tuple[int, ...] = ()

    def values(self, packed: Array) -> Array:
        fields = np.ascontiguousarray(np.moveaxis(packed, self.axis, -1)).view(np.uint8)
        if self.bits == 4:
            pairs = fields.astype("<u2")
            fields = np.asarray(pairs << 4 & 0x00F0 | pairs << 8 & 0xF000, "<u2").view(np.uint8)
        if self.order:
            split = fields.reshape(*fields.shape[:-1], -1, len(self.order))
            fields = split[..., list(self.order)].reshape(fields.shape)
        signed = (fields ^ np.uint8(0x80 * self.biased)).view(np.int8) >> 8 - self.bits
        return np.moveaxis(signed, -1, self.axis)


class Unpacked(Stored):
    """The values at the indices `spans` of the packed dimension, one to an element."""

    def __init__(self, packed: Stored, fields: BitFields, spans: Sequence[range]) -> None:
        self._packed, self._fields = packed, fields
        self._wanted = along(packed.shape, fields.axis, spans)
        super().__init__(shape_of(self._wanted), DType.I8)

    def piece(self, ranges: Ranges) -> "Unpacked":
        axis, wanted = self._fields.axis, list(within(self._wanted, ranges))
        count = 8 * self._packed.dtype.itemsize // self._fields.bits
        read, spans = whole_blocks(wanted[axis], 1, count)
        wanted[axis] = [range(span.start // count, span.stop // count) for span in read]
        return Unpacked(self._packed.piece(wanted), self._fields, spans)

    def blocks(self) -> Iterator[Block]:
        for corner, ranges in dense_portions(self.shape, 4):
            part = self.piece(ranges)
            yield corner, self._fields.values(part._packed.read())[index_of(part._wanted)]
