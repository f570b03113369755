"""A tensor whose elements lie in a file, of which only one block at a time is mapped."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np

from meshloom.core.dtypes import DType
from meshloom.core.errors import ModelError
from meshloom.runtime.arrays import Array, numpy_dtype
from meshloom.runtime.shard_map import Ranges, index_of
from meshloom.runtime.weights.stored import (
    Block,
    Stored,
    bounds,
    everything,
    portions,
    shape_of,
    within,
)

Contents: TypeAlias = Mapping[str, Stored | str]
"""Tensors by name. In place of one that cannot be read stands the rest of a sentence about it."""


@dataclass(frozen=True)
class File:
    """A file as it was when its table of contents was read."""

    path: Path
    size: int
    modified: int

    @staticmethod
    def of(path: Path, status: os.stat_result) -> File:
        return File(path, status.st_size, status.st_mtime_ns)


class FileTensor(Stored):
    """The indices `ranges` of a tensor that starts at `offset`. That and `strides` are in bytes."""

    def __init__(
        self, file: File, offset: int, strides: Sequence[int], dtype: DType, ranges: Ranges
    ) -> None:
        super().__init__(shape_of(ranges), dtype)
        self._file, self._offset, self._strides, self._ranges = file, offset, strides, ranges

    @staticmethod
    def dense(file: File, offset: int, shape: Sequence[int], dtype: DType) -> FileTensor:
        strides = [dtype.itemsize * math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
        return FileTensor(file, offset, strides, dtype, everything(shape))

    def piece(self, ranges: Ranges) -> Stored:
        wanted = within(self._ranges, ranges)
        return FileTensor(self._file, self._offset, self._strides, self.dtype, wanted)

    def blocks(self) -> Iterator[Block]:
        for corner, ranges in portions(self._ranges, self._strides):
            box = bounds(ranges)
            local = [
                [range(span.start - side.start, span.stop - side.start) for span in spans]
                for spans, side in zip(ranges, box, strict=True)
            ]
            yield corner, self._mapped(box)[index_of(local)]

    def _mapped(self, box: Sequence[range]) -> Array:
        sides, path = list(zip(box, self._strides, strict=True)), self._file.path
        start = self._offset + sum(side.start * stride for side, stride in sides)
        length = self.dtype.itemsize + sum((len(side) - 1) * stride for side, stride in sides)
        try:
            with path.open("rb") as stream:
                # Otherwise a model could come half from one checkpoint and half from the next.
                if File.of(path, os.fstat(stream.fileno())) != self._file:
                    raise ModelError(f"{path} has changed since it was opened; load it again")
                memory = np.memmap(stream, np.uint8, "r", start, (length,))
        except OSError as error:
            raise ModelError(f"{path} can no longer be read: {error.strerror}") from None
        shape = [len(side) for side in box]
        return np.ndarray(shape, numpy_dtype(self.dtype), memory, strides=self._strides)
