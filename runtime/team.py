"""The workers of one process, and the plans that they have resolved."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from meshloom.core.executable import Executable
from meshloom.core.sizes import Expr, evaluate
from meshloom.runtime.arrays import Array
from meshloom.runtime.collectives import connect
from meshloom.runtime.collectives.backend import Membership
from meshloom.runtime.faults import blame
from meshloom.runtime.loader import Parcel
from meshloom.runtime.pieces import is_replica
from meshloom.runtime.plan import plan_stages
from meshloom.runtime.targets import open_device
from meshloom.runtime.targets.device import Action
from meshloom.runtime.worker import Frame, Worker

KEPT_PLANS = 16

Symbols: TypeAlias = tuple[tuple[Expr, int], ...]
"""The value of each symbol, in a form that can be a key."""

Results: TypeAlias = dict[int, dict[int, Array]]
"""By worker, then by position among the outputs and checks. Replicas are left out."""


class Workers(Protocol):
    """What a session asks of its workers, wherever they run. Mappings are keyed by worker."""

    @property
    def pids(self) -> list[int]: ...

    def load(self, weight: int, parcels: Mapping[int, Parcel]) -> dict[int, int]:
        """Loads the weight at this position, and returns the bytes that it occupies."""

    def run(self, symbols: Symbols, inputs: Mapping[int, list[Array]]) -> Results: ...

    def reset(self) -> None: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class _Plan:
    frames: dict[int, Frame]
    stages: list[Action]


class Team(Workers):
    """All of a thread session's workers, or the one in a process of a process session."""

    def __init__(self, executable: Executable, backend: str, membership: Membership) -> None:
        self._executable = executable
        self._backend = connect(backend, membership)
        devices = {gpu: open_device(executable.target, gpu) for gpu in membership.gpus.values()}
        self._workers = []
        for number, gpu in membership.gpus.items():
            with blame(number, "to allocate its state"):
                self._workers.append(Worker(executable, number, devices[gpu]))
        ports = list(enumerate((*executable.outputs, *executable.checks)))
        self._reported = {
            number: {i: port.tensor for i, port in ports if not is_replica(port.layout, number)}
            for number in membership.gpus
        }
        self._plans: dict[Symbols, _Plan] = {}
        self._arena_bytes = 0

    @property
    def pids(self) -> list[int]:
        return [os.getpid()] * len(self._workers)

    def load(self, weight: int, parcels: Mapping[int, Parcel]) -> dict[int, int]:
        sizes = {}
        for worker in self._workers:
            number = worker.number
            with blame(number, "to load a weight"):
                sizes[number] = worker.load(self._executable.weights[weight], parcels[number])
        return sizes

    def run(self, symbols: Symbols, inputs: Mapping[int, list[Array]]) -> Results:
        # A dict keeps its order, so inserting again makes the first entry the least recent.
        plan = self._plans.pop(symbols) if symbols in self._plans else self._resolve(symbols)
        self._plans[symbols] = plan
        for number, frame in plan.frames.items():
            with blame(number, "to take its inputs"):
                for port, piece in zip(self._executable.inputs, inputs[number], strict=True):
                    frame.device.write(frame.buffers[port.tensor], piece)
        with blame(min(plan.frames), "in a call"):
            for stage in plan.stages:
                stage()
        results: Results = {}
        for number, frame in plan.frames.items():
            # A GPU reports a kernel's fault only when it is waited for.
            with blame(number, "in a call"):
                frame.device.synchronize()
                reported = self._reported[number].items()
                results[number] = {i: frame.device.read(frame.buffers[t]) for i, t in reported}
        return results

    def reset(self) -> None:
        for worker in self._workers:
            with blame(worker.number, "to reset its state"):
                worker.reset()
                worker.device.synchronize()

    def close(self) -> None:
        self._plans.clear()
        self._workers.clear()

    def _resolve(self, symbols: Symbols) -> _Plan:
        values = dict(symbols)
        self._reserve_arena(values)
        if len(self._plans) >= KEPT_PLANS:
            del self._plans[next(iter(self._plans))]
        frames = {}
        for worker in self._workers:
            with blame(worker.number, "to allocate its tensors"):
                frames[worker.number] = worker.frame(values)
        return _Plan(frames, plan_stages(self._executable, frames, self._backend))

    def _reserve_arena(self, values: Mapping[Expr, int]) -> None:
        # Every arena is as large as the mesh's largest, so that all processes drop their plans
        # together: NCCL needs a collective to be captured on all of its ranks or on none.
        mesh, size = self._executable.mesh, self._executable.arena_bytes
        needed = max(evaluate(size, {**values, **mesh.rank_values(w)}) for w in range(mesh.size))
        if needed <= self._arena_bytes:
            return
        self._plans.clear()
        # Until all have grown, an arena may be missing: after a failure the next call starts over.
        self._arena_bytes = -1
        for worker in self._workers:
            with blame(worker.number, "to allocate its arena"):
                worker.replace_arena(needed)
        self._arena_bytes = needed
