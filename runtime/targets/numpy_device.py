"""The `numpy` target: NumPy kernels on NumPy arrays."""

import mmap
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial

import numpy as np

from meshloom.core.dtypes import DType
from meshloom.core.executable import KernelCode
from meshloom.runtime.arrays import Array, aligned, numpy_dtype
from meshloom.runtime.reductions import reduce_arrays
from meshloom.runtime.targets.device import Action, Device
from meshloom.runtime.targets.source import define

_define = cache(define)


class CpuDevice(Device[Array]):
    shares_host_memory = True

    def allocate(self, nbytes: int) -> Array:
        return aligned(nbytes)

    def allocate_sparse(self, nbytes: int) -> tuple[Array, Action]:
        """Only the pages that are written become resident, so they must not be huge."""
        if sys.platform != "linux":
            return super().allocate_sparse(nbytes)
        pages = mmap.mmap(-1, max(nbytes, 1), mmap.MAP_PRIVATE)
        with suppress(OSError):  # The kernel may have no huge pages.
            pages.madvise(mmap.MADV_NOHUGEPAGE)
        return np.frombuffer(pages, np.uint8, nbytes), partial(pages.madvise, mmap.MADV_DONTNEED)

    def view(self, memory: Array, offset: int, shape: tuple[int, ...], dtype: DType) -> Array:
        return np.ndarray(shape, numpy_dtype(dtype), memory, offset)

    def bytes_of(self, buffer: Array) -> Array:
        return buffer.reshape(-1).view(np.uint8)

    def fill(self, target: Array, byte: int) -> None:
        self.bytes_of(target).fill(byte)

    def write(self, target: Array, array: Array) -> None:
        target[...] = array

    def read(self, source: Array) -> Array:
        return source.copy()

    def copy(self, target: Array, source: Array) -> None:
        target[...] = source

    def reduce(self, reduction: str, parts: Sequence[Array], target: Array) -> None:
        reduce_arrays(reduction, parts, target)

    def bind(
        self, kernel: KernelCode, buffers: Sequence[Array], sizes: Sequence[int], programs: int
    ) -> Action:
        return partial(_define(kernel.name, kernel.source), *buffers, *sizes)

    def schedule(self, work: Action) -> Action:
        return np.errstate(all="ignore")(work)

    def synchronize(self) -> None:
        pass
