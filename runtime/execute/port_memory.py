"""Memory for a worker's inputs and results, for which the arena has no place."""

import weakref
from collections import defaultdict, deque
from typing import Any

import numpy as np

from meshloom.core.executable import ALIGNMENT
from meshloom.runtime.arrays import Array
from meshloom.runtime.targets.device import Device

_RECYCLED_BYTES = 1 << 20
"""From about this size, the C library gives freed memory back, and each page faults again."""


class PortMemory:
    """All of a worker's bindings share it. Each method gives bytes for the tensor at a position."""

    def __init__(self, device: Device[Any]) -> None:
        self._device = device
        self._kept: dict[int, Any] = {}
        self._returned: dict[int, deque[Array]] = defaultdict(lambda: deque(maxlen=1))

    def kept(self, tensor: int, nbytes: int) -> Any:
        """Memory that stays the worker's. It only grows."""
        if tensor not in self._kept or self._kept[tensor].nbytes < nbytes:
            self._kept.pop(tensor, None)
            self._kept[tensor] = self._device.allocate(nbytes)
        return self._kept[tensor]

    def fresh(self, tensor: int, nbytes: int) -> Array:
        """Host memory for the caller to keep, with any contents, and with room to align it.

        Once nothing refers to a large result, its memory serves the next one of that size.
        """
        if nbytes < _RECYCLED_BYTES:
            return np.empty(nbytes + ALIGNMENT, np.uint8)
        returned = self._returned[tensor]
        block = returned.pop() if returned else None
        if block is None or block.nbytes != nbytes + ALIGNMENT:
            del block
            block = np.empty(nbytes + ALIGNMENT, np.uint8)
        # Each view of the result refers to this array, which refers to the block only as a buffer.
        lent = np.frombuffer(block.data, np.uint8)
        weakref.finalize(lent, _give_back, weakref.ref(returned), block).atexit = False
        return lent


def _give_back(place: "weakref.ref[deque[Array]]", block: Array) -> None:
    if (returned := place()) is not None:
        returned.append(block)
