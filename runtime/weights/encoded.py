"""A weight that a checkpoint stores quantised."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from meshloom.core.dtypes import DType
from meshloom.core.quantization import Format, Part, WeightEncoding
from meshloom.runtime.arrays import Array
from meshloom.runtime.shard_map import Ranges
from meshloom.runtime.weights.stored import (
    Block,
    Stored,
    bounds,
    dense_portions,
    everything,
    shape_of,
    within,
)

_FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)


def _levels(values: Array, format: Format) -> Array:
    if format == "fp4":
        return np.concatenate([_FP4, -_FP4])[values]
    if format == "fp8":
        import ml_dtypes

        values = values.view(ml_dtypes.float8_e4m3fn)
    return values.astype(np.float32)


@dataclass(frozen=True)
class Parts:
    """The tensors that hold a whole weight. `groups` is there if its encoding is reordered."""

    encoding: WeightEncoding
    tensors: Mapping[Part, Stored]
    groups: Array | None = None

    def decoded(self, ranges: Ranges) -> Array:
        indices = [np.concatenate([np.arange(s.start, s.stop) for s in spans]) for spans in ranges]
        blocks = [at // size for at, size in zip(indices, self.encoding.block, strict=True)]
        if self.groups is not None:
            blocks[self.encoding.grouped] = self.groups[indices[self.encoding.grouped]]
        box = [[range(int(at.min()), int(at.max()) + 1)] for at in blocks]
        inside = np.ix_(*(at - side.start for at, side in zip(blocks, bounds(box), strict=True)))
        levels = _levels(self.tensors["values"].read(ranges), self.encoding.format)
        if self.encoding.zero_points:
            levels -= self.tensors["zeros"].read(box)[inside]
        levels *= self.tensors["scales"].read(box).astype(np.float32)[inside]
        return levels


class Encoded(Stored):
    """It reads as floats, so any use of it is right. A kernel that decodes it takes its `parts`."""

    def __init__(self, parts: Parts, ranges: Ranges | None = None) -> None:
        self._parts, self._is_whole = parts, ranges is None
        self._ranges = ranges or everything(parts.tensors["values"].shape)
        super().__init__(shape_of(self._ranges), DType.F32)

    def piece(self, ranges: Ranges) -> Stored:
        return Encoded(self._parts, within(self._ranges, ranges))

    def blocks(self) -> Iterator[Block]:
        for corner, ranges in dense_portions(self.shape, 4 * self.dtype.itemsize):
            yield corner, self._parts.decoded(within(self._ranges, ranges))


def parts_of(stored: Stored) -> Parts | None:
    """If it is the whole of a weight that is stored quantised."""
    return stored._parts if isinstance(stored, Encoded) and stored._is_whole else None
