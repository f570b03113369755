"""Quantising one worker's shard of a weight.

The worker reads every block that its shard touches, whole, so the result is the same on any mesh.
"""

import math
from collections.abc import Iterator

import numpy as np

from meshloom.core.errors import ModelError
from meshloom.core.quantization import GREATEST, ROUNDED, Format, Quantized
from meshloom.runtime.arrays import Array, numpy_dtype
from meshloom.runtime.shard_map import Ranges, index_of
from meshloom.runtime.weights.encoded import Encoded
from meshloom.runtime.weights.stored import (
    BLOCK_BYTES,
    Block,
    Stored,
    along,
    moved,
    shape_of,
    whole_blocks,
    within,
)

_PORTIONS = 16
"""The arithmetic takes a few times its input's size in f32, so a large shard is made in parts."""

_INT4_REACHES = (8, 7.2), (8.5, 7.49)
"""The tries for a block: the level that its greatest magnitude is taken to, with a minus sign, and
the level that the elements of the other sign may not pass.
"""

_CACHED_ELEMENTS = 1 << 15


def _fit_int4(blocks: Array) -> tuple[Array, Array]:
    """The levels of each column, and its scale. Of the tries, the least squared error wins."""
    high, low = blocks.max(0), blocks.min(0)
    top = np.where(high > -low, high, low)
    with np.errstate(invalid="ignore"):
        shares = blocks / np.where(top == 0, 1, -top)
    opposite = np.maximum(shares.max(0), np.float32(0.5))
    tries = []
    for reach, room in _INT4_REACHES:
        levels = shares * np.minimum(np.float32(reach), np.float32(room) / opposite)
        np.rint(levels, out=levels)
        overlap, norm = (levels * shares).sum(0), np.maximum(np.square(levels).sum(0), 1)
        tries.append((levels, overlap / norm, overlap * overlap / norm))
    (first, first_scale, first_fit), (second, second_scale, second_fit) = tries
    is_better = second_fit > first_fit
    first += (second - first) * is_better
    return first, -top * np.where(is_better, second_scale, first_scale)


def _round_to_int4(blocks: Array) -> tuple[Array, Array]:
    """`blocks` has one in each row. They turn into columns, so that each step is a vector's."""
    values, scales = np.empty(blocks.shape, np.int8), np.empty((len(blocks), 1), np.float32)
    step = max(2, _CACHED_ELEMENTS // blocks.shape[1])
    for start in range(0, len(blocks), step):
        rows = slice(start, start + step)
        part = blocks[rows]
        # NumPy would sum a lone column in another order, and the mesh must not change the result.
        columns = np.tile(part.T, 2) if len(part) == 1 else part.T
        levels, found = _fit_int4(np.ascontiguousarray(columns))
        with np.errstate(invalid="ignore"):
            values[rows], scales[rows, 0] = (
                levels.astype(np.int8).T[: len(part)],
                found[: len(part)],
            )
    return values, scales


def _round_to_bytes(blocks: Array, scales: Array, format: Format) -> Array:
    limit, scaled = GREATEST[format], blocks / np.where(scales > 0, scales, 1)
    # A subnormal scale is too coarse to keep the quotient within the limit.
    np.clip(scaled, -limit, limit, out=scaled)
    if format == "int8":
        return np.asarray(np.rint(scaled, out=scaled), np.int8)
    import ml_dtypes

    return np.asarray(scaled.astype(ml_dtypes.float8_e4m3fn).view(np.int8))


def _check_range(greatest: float, how: Quantized) -> None:
    if not greatest <= how.dtype.limits[1]:
        raise OverflowError(f"holds {greatest:g}, which cannot be quantised for {how.dtype}")


def _quantize(source: Stored, how: Quantized) -> Array:
    """The part of a source that has whole blocks."""
    whole = np.asarray(source.read(), np.float32)
    counts = [size // block for size, block in zip(whole.shape, how.block, strict=True)]
    blocks = whole.reshape([n for pair in zip(counts, how.block, strict=True) for n in pair])
    outer, inner = (tuple(range(first, blocks.ndim, 2)) for first in (0, 1))
    if how.format == "int4":
        _check_range(np.maximum(whole.max(), -whole.min()), how)
        rows = blocks.transpose(outer + inner).reshape(math.prod(counts), -1)
        values, scales = _round_to_int4(rows)
        if how.part == "values":
            in_order = np.argsort(outer + inner)
            return values.reshape(*counts, *how.block).transpose(in_order).reshape(whole.shape)
    else:
        tops = np.maximum(blocks.max(inner, keepdims=True), -blocks.min(inner, keepdims=True))
        _check_range(tops.max(), how)
        scales = tops / np.float32(GREATEST[how.format])
        if how.part == "values":
            return _round_to_bytes(blocks, scales, how.format).reshape(whole.shape)
    return scales.reshape(counts).astype(numpy_dtype(how.scale))


class _Quantized(Stored):
    """The indices `wanted` of the values or the scales of `source`, which has whole blocks."""

    def __init__(self, source: Stored, how: Quantized, wanted: Ranges) -> None:
        super().__init__(shape_of(wanted), how.parts[how.part])
        self.source, self.how, self.wanted = source, how, wanted

    def piece(self, ranges: Ranges) -> "_Quantized":
        return _rounded(self.source, self.how, within(self.wanted, ranges))

    def blocks(self) -> Iterator[Block]:
        if 0 in self.shape:
            return
        axis = self.how.block.index(min(self.how.block))
        count = min(_PORTIONS, 1 + 4 * math.prod(self.source.shape) // BLOCK_BYTES)
        step, origin = -(self.shape[axis] // -count), (0,) * len(self.shape)
        for start in range(0, self.shape[axis], step):
            span = range(start, min(start + step, self.shape[axis]))
            part = self.piece(along(self.shape, axis, [span]))
            yield (
                moved(origin, axis, start),
                _quantize(part.source, part.how)[index_of(part.wanted)],
            )


def _rounded(stored: Stored, how: Quantized, ranges: Ranges) -> _Quantized:
    read, wanted = zip(*map(whole_blocks, ranges, how.strides, how.block), strict=True)
    return _Quantized(stored.piece(read), how, wanted)


def quantized(stored: Stored, how: Quantized, ranges: Ranges) -> Stored:
    """A piece of one part. A weight that is stored in this very encoding is not rounded again."""
    if isinstance(stored, Encoded) and stored.encoding == how.encoding:
        return stored.parts[how.part].piece(ranges)
    if how.format not in ROUNDED or how.zero_points or how.reordered:
        raise ModelError(
            f'"{how.source}" must be stored in {how.format}, as it was when this was compiled'
        )
    return _rounded(stored, how, ranges)
