"""Quantising one worker's piece of a weight.

The worker reads every block that its piece touches, whole, so the result is the same on any mesh.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from meshloom.core.dtypes import DType
from meshloom.core.quantization import GREATEST, Quantized
from meshloom.runtime.arrays import Array
from meshloom.runtime.shard_map import Ranges, index_of
from meshloom.runtime.weights.stored import (
    BLOCK_BYTES,
    Block,
    Stored,
    along,
    moved,
    shape_of,
    within,
)

_PORTIONS = 16
"""The arithmetic takes a few times its input's size in f32, so a large piece is made in parts."""


def _whole_blocks(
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


def _quantize(source: Stored, how: Quantized, wanted: Ranges) -> Array:
    whole = np.asarray(source.read(), np.float32)
    pairs = zip(whole.shape, how.block, strict=True)
    blocks = whole.reshape([n for size, block in pairs for n in (size // block, block)])
    inner = tuple(range(1, blocks.ndim, 2))
    magnitudes = np.maximum(blocks.max(inner, keepdims=True), -blocks.min(inner, keepdims=True))
    if not (greatest := magnitudes.max(initial=0)) <= how.dtype.limits[1]:
        raise OverflowError(f"holds {greatest:g}, which cannot be quantised for {how.dtype}")
    limit = GREATEST[how.format]
    scales = magnitudes / np.float32(limit)
    if how.part == "scales":
        return np.asarray(scales.squeeze(inner)[index_of(wanted)])
    scaled = (blocks / np.where(scales > 0, scales, 1)).reshape(whole.shape)[index_of(wanted)]
    # A subnormal scale is too coarse to keep the quotient within the limit.
    np.clip(scaled, -limit, limit, out=scaled)
    if how.format == "int8":
        return np.asarray(np.rint(scaled, out=scaled), np.int8)
    import ml_dtypes

    return np.asarray(scaled.astype(ml_dtypes.float8_e4m3fn).view(np.int8))


class _Quantized(Stored):
    """The indices `wanted` of the values or the scales of `source`, which has whole blocks."""

    def __init__(self, source: Stored, how: Quantized, wanted: Ranges) -> None:
        super().__init__(shape_of(wanted), DType.I8 if how.part == "values" else DType.F32)
        self.source, self.how, self.wanted = source, how, wanted

    def piece(self, ranges: Ranges) -> "_Quantized":
        return quantized(self.source, self.how, within(self.wanted, ranges))

    def blocks(self) -> Iterator[Block]:
        if 0 in self.shape:
            return
        axis = self.how.block.index(min(self.how.block))
        count = min(_PORTIONS, 1 + 4 * math.prod(self.source.shape) // BLOCK_BYTES)
        step, origin = -(self.shape[axis] // -count), (0,) * len(self.shape)
        for start in range(0, self.shape[axis], step):
            span = range(start, min(start + step, self.shape[axis]))
            part = self.piece(along(self.shape, axis, [span]))
            yield moved(origin, axis, start), _quantize(part.source, part.how, part.wanted)


def quantized(stored: Stored, how: Quantized, ranges: Ranges) -> _Quantized:
    """A piece of the values or of the scales."""
    read, wanted = zip(*map(_whole_blocks, ranges, how.strides, how.block), strict=True)
    return _Quantized(stored.piece(read), how, wanted)
