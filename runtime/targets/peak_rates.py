"""How fast the device copies and multiplies: the roofline that kernels are compared with."""

import math
from collections.abc import Callable
from dataclasses import astuple, dataclass, replace
from functools import partial

from meshloom.core.cpus import Cpu
from meshloom.core.dtypes import DType
from meshloom.core.errors import ExecutionError
from meshloom.core.targets import TargetName
from meshloom.runtime.cores import default_threads
from meshloom.runtime.targets import devices

_RUNS = 5

# The copies are larger than any cache, and the matmuls large enough to fill the device.
_GPU_BYTES, _GPU_SIDE = 1 << 30, 8192


@dataclass(frozen=True)
class Limits:
    """In a second: bytes read and written, and multiplications and additions."""

    copy_rate: float
    multiply_rate: float

    def floor(self, nbytes: int, flops: int) -> float:
        """The seconds that this much work takes at the tighter of the two limits."""
        return max(nbytes / self.copy_rate, flops / self.multiply_rate)


def measure_limits(
    target: TargetName, dtype: DType, gpu: int | None = None, threads: int | None = None
) -> Limits:
    """For `cuda`, the best of a few runs of PyTorch's copy and matmul, on this GPU or the current
    one. The host copies and multiplies on that many threads, and 16-bit floats in f32.
    """
    devices.require(target)
    return _on_gpu(dtype, gpu) if target == "cuda" else host_limits(threads, dtype, anew=True)


def host_limits(threads: int | None, dtype: DType = DType.F32, anew: bool = False) -> Limits:
    """From the cache, where it has them."""
    from meshloom.runtime.targets.native.rates import cpu_rates

    return Limits(*cpu_rates(threads or default_threads(), dtype, anew))


def measured(cpu: Cpu) -> Cpu:
    """With the rates of one of this machine's cores, so that a plan does not depend on the threads.

    They are rounded to powers of two, so that noise seldom changes it.
    """
    copy, multiply = (2 ** round(math.log2(rate)) for rate in astuple(host_limits(1)))
    return replace(cpu, copy_rate=copy, multiply_rate=multiply)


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
        # A GPU multiplies constants faster than real data, because they draw less power.
        element, generator = getattr(torch, dtype.library_name), torch.Generator("cuda")
        shape = 3, _GPU_SIDE, _GPU_SIDE
        left, right, product = torch.randn(shape, dtype=element, device="cuda", generator=generator)
        return 2 * _GPU_SIDE**3 / least(partial(torch.mm, left, right, out=product))

    try:
        with torch.cuda.device(gpu):
            return Limits(copy_rate(), multiply_rate())
    except torch.OutOfMemoryError:
        raise ExecutionError("measuring the GPU's limits needs 2 GiB of free memory") from None
