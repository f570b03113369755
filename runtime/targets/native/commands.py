"""Native launches as data."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from meshloom.core.dtypes import DType


class Span:
    """Where a dense tensor lies: `offset` bytes after the address in the word at `origin`, which
    may change between calls. Without an origin, `offset` is the address.
    """

    __slots__ = ("dtype", "offset", "origin", "shape")

    def __init__(self, origin: int, offset: int, shape: tuple[int, ...], dtype: DType) -> None:
        self.origin, self.offset, self.shape, self.dtype = origin, offset, shape, dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __getitem__(self, index: tuple[int, Any] | slice) -> "Span":
        """`span[row, ...]` or `span[first:end]`, as of an array."""
        if isinstance(index, slice):
            shape = (index.stop - index.start, *self.shape[1:])
            return Span(self.origin, self[index.start, ...].offset, shape, self.dtype)
        start = self.offset + index[0] * self.nbytes // self.shape[0]
        return Span(self.origin, start, self.shape[1:], self.dtype)


class Command(NamedTuple):
    """A launch of the function `name` in `source`. `work` is its bytes and FLOPs together."""

    name: str
    source: str
    spans: Sequence[Span]
    sizes: Sequence[int]
    programs: int
    scratch: int = 0
    work: int = 0


class Recording(NamedTuple):
    """Commands that run in order, after all earlier ones of these workers and before later ones."""

    workers: Sequence[int]
    commands: Sequence[Command]
