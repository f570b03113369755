"""How fast the device copies and multiplies: the limits that kernels are held against."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import perf_counter

import numpy as np

from meshloom.core.dtypes import DType
from meshloom.core.errors import ExecutionError
from meshloom.core.targets import TargetName
from meshloom.runtime.arrays import numpy_dtype
from meshloom.runtime.targets import devices

_RUNS = 5

# The copies are larger than any cache, and the products large enough to fill the device.
_HOST_BYTES, _HOST_SIDE = 1 << 27, 1024
_GPU_BYTES, _GPU_SIDE = 1 << 30, 8192


@dataclass(frozen=True)
class Limits:
    """In a second: bytes read and written, and multiplications and additions."""

    copy_rate: float
    multiply_rate: float

    def floor(self, traffic: int, operations: int) -> float:
        """The seconds that this much work takes at the tighter of the two limits."""
        return max(traffic / self.copy_rate, operations / self.multiply_rate)


def measure_limits(target: TargetName, dtype: DType, gpu: int | None = None) -> Limits:
    """The best of a few runs of the library's own copy and product, for `cuda` on this GPU or the
    current one, and otherwise on the host, which multiplies narrow floats in f32.
    """
    devices.require(target)
    return _on_gpu(dtype, gpu) if target == "cuda" else _on_host(dtype.wide)


def _on_host(dtype: DType) -> Limits:
    def least(work: Callable[[], object]) -> float:
        times = []
        for _ in range(_RUNS):
            start = perf_counter()
            work()
            times.append(perf_counter() - start)
        return min(times)

    source, target = np.ones((2, _HOST_BYTES), np.uint8)
    matrix, product = np.ones((2, _HOST_SIDE, _HOST_SIDE), numpy_dtype(dtype))
    return Limits(
        2 * _HOST_BYTES / least(partial(np.copyto, target, source)),
        2 * _HOST_SIDE**3 / least(partial(np.matmul, matrix, matrix, out=product)),
    )


def _on_gpu(dtype: DType, gpu: int | None) -> Limits:
    import torch

    from meshloom.runtime.targets.cuda import EventClock

    def least(work: Callable[[], object]) -> float:
        # All are queued at once, so that only the first includes the time to launch it.
        clock = EventClock()
        for run in range(_RUNS + 1):
            work()
            clock.mark(run)
        torch.cuda.synchronize()
        return min(clock.between(run, run + 1) for run in range(_RUNS))

    def copy_rate() -> float:
        source, target = torch.ones(2, _GPU_BYTES, dtype=torch.uint8, device="cuda")
        return 2 * _GPU_BYTES / least(partial(target.copy_, source))

    def multiply_rate() -> float:
        # A card multiplies constants faster than real data, because they draw less power.
        element, generator = getattr(torch, dtype.library_name), torch.Generator("cuda")
        shape = 3, _GPU_SIDE, _GPU_SIDE
        left, right, product = torch.randn(shape, dtype=element, device="cuda", generator=generator)
        return 2 * _GPU_SIDE**3 / least(partial(torch.mm, left, right, out=product))

    try:
        with torch.cuda.device(gpu):
            return Limits(copy_rate(), multiply_rate())
    except torch.OutOfMemoryError:
        raise ExecutionError("measuring the GPU's limits needs 2 GiB of free memory") from None
