"""Native kernels on NumPy arrays."""

import ctypes
from collections.abc import Callable, Sequence

import numpy as np

from meshloom.core.executable import KernelCode
from meshloom.runtime.arrays import Array
from meshloom.runtime.targets.device import Action
from meshloom.runtime.targets.native import jit
from meshloom.runtime.targets.numpy_device import CpuDevice

_KERNEL = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)


class NativeDevice(CpuDevice):
    """A kernel in Python, as programs of format 1 have them, runs on NumPy."""

    def bind_native(
        self,
        kernel: KernelCode,
        buffers: Sequence[Array],
        sizes: Sequence[int],
        programs: int,
        scratch: int,
    ) -> Action:
        code, memory = jit.load(kernel.name, kernel.source), self.allocate(scratch)
        function: Callable[..., None] = _KERNEL(code.address)

        def launch(_: object = code) -> None:
            words = np.array([*(each.ctypes.data for each in buffers), *sizes, 0], np.int64)
            start = words.ctypes.data
            function(start, 0, programs, memory.ctypes.data, start + words.nbytes - 8)

        return launch
