"""Timing one call of a workload on each system, and checking its answer against f32."""

import statistics
import sys
import time
from functools import cache

import torch
from torch import Tensor

from meshloom.core.precision import parse_dtype
from meshloom.runtime.targets.peak_rates import Limits, measure_limits
from settings import DEVICE, ON_GPU, Figures, Settings, release_memory, synchronize
from systems import SYSTEMS, Step, fill_cache
from workloads import Workload, randomized

# Meshloom and torch.compile each record their CUDA graph in one of the first calls.
_WARM_UP = 5


@cache
def limits(precision: str) -> Limits:
    return measure_limits("cuda" if ON_GPU else "cpu", parse_dtype(precision))


def _median_seconds(step: Step, runs: int) -> float:
    """From the host's call to the device's end, so the cost of launching counts."""

    def seconds() -> float:
        synchronize()
        start = time.perf_counter()
        step()
        synchronize()
        return time.perf_counter() - start

    return statistics.median([seconds() for _ in range(_WARM_UP + runs)][_WARM_UP:])


def _reference(work: Workload, settings: Settings) -> Tensor:
    model = randomized(work.construct, settings.dtype).float()
    fill_cache(model, work)
    result: Tensor = model(*work.inputs)
    return result


def _measure(system: str, work: Workload, settings: Settings, wanted: Tensor) -> dict[str, float]:
    with SYSTEMS[system](randomized(work.construct, settings.dtype), work, settings) as step:
        seconds = _median_seconds(step, settings.runs)
        error = torch.dist(step().to(DEVICE, wanted.dtype), wanted) / wanted.norm()
    devices = min(settings.mesh.size, torch.cuda.device_count()) if system == "meshloom" else 1
    floor = limits(settings.precision).floor(
        work.elements * settings.dtype.itemsize, work.operations
    )
    share = floor / max(devices, 1) / seconds
    return {"ms": seconds * 1e3, "share of limit": share, "error": float(error)}


@torch.no_grad()
def measure_step(work: Workload, settings: Settings) -> Figures:
    """One model is on the device at a time. Each time is printed at once, since the next system may
    take minutes to start, or never.
    """
    wanted, figures = _reference(work, settings), Figures()
    for system in ("meshloom", *settings.peers):
        release_memory()
        figures[system] = _measure(system, work, settings, wanted)
        print(f"{system}: {figures[system]['ms']:.3f} ms", file=sys.stderr, flush=True)
    for peer in settings.peers:
        figures["meshloom"][f"over {peer}"] = figures[peer]["ms"] / figures["meshloom"]["ms"]
    return figures
