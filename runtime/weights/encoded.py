"""A weight that a checkpoint stores quantised."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from meshloom.core.dtypes import DType
from meshloom.core.quantization import Format, Part, WeightEncoding
from meshloom.runtime.arrays import Array
from meshloom.runtime.shard_map import Ranges
from meshloom.runtime.weights.stored import Block, Stored, dense_portions

_FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)


def _levels(values: Array, format: Format) -> Array:
    if format == "fp4":
        return np.concatenate([_FP4, -_FP4])[values]
    if format == "fp8":
        import ml_dtypes

        values = values.view(ml_dtypes.float8_e4m3fn)
    return values.astype(np.float32)


class _Decoded(Stored):
    """`blocks` has, along each dimension, the index of each value's scale and zero point."""

    def __init__(
        self, format: Format, tensors: Mapping[Part, Stored], blocks: Sequence[Array]
    ) -> None:
        super().__init__(tensors["values"].shape, DType.F32)
        self._format, self._tensors, self._blocks = format, tensors, blocks

    def piece(self, ranges: Ranges) -> _Decoded:
        blocks = [
            np.concatenate([own[span.start : span.stop] for span in spans])
            for own, spans in zip(self._blocks, ranges, strict=True)
        ]
        sides = [range(at.min(), at.max() + 1) if at.size else range(0) for at in blocks]
        tensors = {
            part: each.piece(ranges if part == "values" else [[side] for side in sides])
            for part, each in self._tensors.items()
        }
        inside = [at - side.start for at, side in zip(blocks, sides, strict=True)]
        return _Decoded(self._format, tensors, inside)

    def blocks(self) -> Iterator[Block]:
        for corner, ranges in dense_portions(self.shape, 4 * self.dtype.itemsize):
            yield corner, self.piece(ranges)._floats()

    def _floats(self) -> Array:
        arrays = {part: each.read() for part, each in self._tensors.items()}
        levels, at = _levels(arrays["values"], self._format), np.ix_(*self._blocks)
        if "zeros" in arrays:
            levels -= arrays["zeros"][at]
        levels *= arrays["scales"].astype(np.float32)[at]
        return levels


class Encoded(Stored):
    """It reads as floats, so any use of it is right. A kernel that decodes it takes its `parts`.

    If the encoding is reordered, `groups` has the block of each index.
    """

    def __init__(
        self, encoding: WeightEncoding, parts: Mapping[Part, Stored], groups: Array | None = None
    ) -> None:
        super().__init__(parts["values"].shape, DType.F32)
        self.encoding, self.parts, self.groups = encoding, parts, groups

    def piece(self, ranges: Ranges) -> Stored:
        how = self.encoding
        blocks = [np.arange(size) // n for size, n in zip(self.shape, how.block, strict=True)]
        if self.groups is not None:
            blocks[how.grouped] = self.groups
        return _Decoded(how.format, self.parts, blocks).piece(ranges)


def rearranged(
    tensors: Sequence[Stored],
    step: Callable[[Sequence[Stored]], Stored],
    block: Callable[[tuple[int, ...]], Sequence[int]] = tuple,
) -> Encoded | None:
    """What a step that only moves elements makes of weights of one encoding, part by part."""
    weights = [each for each in tensors if isinstance(each, Encoded) and each.groups is None]
    if len(weights) < len(tensors) or len({each.encoding for each in weights}) != 1:
        return None
    how = weights[0].encoding
    parts = {part: step([each.parts[part] for each in weights]) for part in how.parts}
    return Encoded(replace(how, block=tuple(block(how.block))), parts)
