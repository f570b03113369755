"""The load steps that lay out a worker's shard as its kernels read it, and their inverses."""

from collections.abc import Iterator, Sequence

import numpy as np

from meshloom.runtime.arrays import Array, numpy_dtype
from meshloom.runtime.shard_map import Ranges
from meshloom.runtime.weights.stored import Block, InMemory, Stored, moved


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
