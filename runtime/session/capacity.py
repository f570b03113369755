"""Whether the workers fit the memory of their devices."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from meshloom.core.errors import ExecutionError, ShardingError
from meshloom.core.executable import Executable
from meshloom.core.memory import format_bytes, parse_limit
from meshloom.core.sizes import Expr, evaluate, product, total

VARIABLE = "MESHLOOM_DEVICE_MEMORY"

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def capacity(gpu: int | None) -> int:
    """The bytes of a GPU's memory, or else of the host's, whether or not they are free."""
    if setting := os.environ.get(VARIABLE):
        try:
            return parse_limit(setting)
        except ShardingError as error:
            raise ExecutionError(f"{VARIABLE}: {error}") from None
    if gpu is not None:
        import torch

        return int(torch.cuda.get_device_properties(gpu).total_memory)
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CONTAINER_LIMITS:
        # Without a limit, the file is missing or says "max".
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


class Footprint(NamedTuple):
    """In bytes."""

    weights: int
    state: int
    arena: int


def footprints(executable: Executable, symbols: Mapping[Expr, int]) -> list[Footprint]:
    """What each worker holds during a call with these sizes."""
    found = {}
    for workers in executable.stages:
        resident = (
            [each.tensor for each in kind if executable.holds(workers[0], each.tensor)]
            for kind in (executable.weights, executable.states)
        )
        sizes = [total(executable.tensors[n].nbytes for n in tensors) for tensors in resident]
        for worker in workers:
            values = {**symbols, **executable.mesh.rank_values(worker)}
            figures = (evaluate(size, values) for size in (*sizes, executable.arena_bytes))
            found[worker] = Footprint(*figures)
    return [found[worker] for worker in sorted(found)]


@dataclass(frozen=True)
class Shortfall:
    """The workers on one device hold more than it has. `gpu` is None for the host."""

    gpu: int | None
    workers: Sequence[int]
    held: Footprint
    capacity: int

    def __str__(self) -> str:
        device = "the host" if self.gpu is None else f"GPU {self.gpu}"
        who = f"the {len(self.workers)} workers that share it need"
        who = who if self.workers[1:] else f"worker {self.workers[0]} needs"
        parts = (f"\n  {name}: {format_bytes(n)}" for name, n in self.held._asdict().items())
        return (
            f"{device} has {format_bytes(self.capacity)} of memory, and {who} "
            f"{format_bytes(sum(self.held))}{''.join(parts)}"
        )


def shortfall(
    executable: Executable, symbols: Mapping[Expr, int], gpus: Mapping[int, int | None]
) -> Shortfall | None:
    """That of the device which lacks most, if any does."""
    each, sharing = footprints(executable, symbols), defaultdict(list)
    for worker, gpu in gpus.items():
        # A job with more ranks than workers is refused once the ranks have met.
        if worker < len(each):
            sharing[gpu].append(worker)
    devices = [
        Shortfall(
            gpu, ws, Footprint(*map(sum, zip(*(each[w] for w in ws), strict=True))), capacity(gpu)
        )
        for gpu, ws in sharing.items()
    ]
    worst = max(devices, key=lambda device: sum(device.held) - device.capacity, default=None)
    return worst if worst and sum(worst.held) > worst.capacity else None


def results_shortfall(
    executable: Executable, symbols: Mapping[Expr, int], gpus: Mapping[int, int | None]
) -> str | None:
    """The results are put together on the first worker's device."""
    gpu = next(iter(gpus.values()))
    ports = ((p.layout.shape, executable.tensors[p.tensor].dtype) for p in executable.outputs)
    needed = sum(evaluate(product(shape), symbols) * dtype.itemsize for shape, dtype in ports)
    if needed <= (room := capacity(gpu)):
        return None
    device = "the host" if gpu is None else f"GPU {gpu}"
    return f"its results take {format_bytes(needed)}, and {device} has {format_bytes(room)}"
