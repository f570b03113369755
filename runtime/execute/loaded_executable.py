"""A program on the workers of one process, and the plans that they have resolved."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, TypeAlias

from meshloom.core.errors import ExecutionError
from meshloom.core.executable import Executable
from meshloom.core.sizes import Expr, Size, evaluate, total
from meshloom.runtime.arrays import Array
from meshloom.runtime.collectives.backend import Backend
from meshloom.runtime.execute.loop import Feeds, Loop
from meshloom.runtime.execute.plan import Plan, Results
from meshloom.runtime.execute.timing import Times, time_by_marks, time_by_trace
from meshloom.runtime.execute.worker import Worker
from meshloom.runtime.faults import blame
from meshloom.runtime.targets.device import Device
from meshloom.runtime.weights.loader import Parcel

KEPT_PLANS = 64
"""A server has one for each size of batch, and must not lose those to its prompts' lengths."""

Symbols: TypeAlias = tuple[tuple[Expr, int], ...]
"""The value of each symbol, in a form that can be a key."""


class LoadedExecutable:
    """One executable on the workers of a `Host`. Mappings are keyed by worker."""

    def __init__(
        self,
        executable: Executable,
        backend: Backend,
        devices: Mapping[int, Device[Any]],
        checking: bool = False,
    ) -> None:
        self._executable, self._backend, self._checking = executable, backend, checking
        self._workers = []
        for number, device in devices.items():
            with blame(number, "to allocate its state"):
                self._workers.append(Worker(executable, number, device))
        self._plans: dict[tuple[Symbols, Feeds], Plan] = {}
        self._steps: Iterator[Results] = iter(())
        self._arena_bytes = [0] * executable.mesh.size
        self._port_bytes = [0] * executable.mesh.size

    @property
    def device(self) -> Any:
        """The first worker's."""
        return self._workers[0].device

    def load(self, weight: int, parcels: Mapping[int, Parcel]) -> dict[int, int]:
        """Loads the weight at this position where it has a parcel, and gives its bytes there."""
        sizes = {}
        for worker in (each for each in self._workers if each.number in parcels):
            number = worker.number
            with blame(number, "to load a weight"):
                sizes[number] = worker.load(self._executable.residents[weight], parcels[number])
        return sizes

    def run(self, symbols: Symbols, inputs: Mapping[int, list[Array]]) -> Results:
        """The shards of a result that has several are good only until the next request."""
        return self.plan(symbols).run(inputs)

    def begin(self, symbols: Symbols, inputs: Mapping[int, list[Array]], loop: Loop) -> None:
        """Sets up a loop, which any request but `advance` ends."""
        self._steps = _steps(self._loaded(symbols, inputs, loop.feeds), loop)

    def advance(self) -> Results:
        """What the loop's next step reports. All workers start the same steps beyond it."""
        return next(self._steps)

    def time(
        self, symbols: Symbols, inputs: Mapping[int, list[Array]], runs: int, traced: bool
    ) -> dict[int, Times | None]:
        """Times the first worker of each stage or process, and leaves the states as they were."""
        plan, measure = self._loaded(symbols, inputs), time_by_trace if traced else time_by_marks
        with blame(min(plan.bindings), "to time a call"), ExitStack() as stack:
            for worker in self._workers:
                stack.enter_context(worker.state_kept())
            firsts = [first for first, *_ in self._executable.stages if first in plan.bindings]
            return {w: measure(self._executable, plan, w, runs) for w in firsts or plan.bindings}

    def read(self, weight: int, workers: Sequence[int]) -> dict[int, Array]:
        """Copies of what these workers hold of the weight at this position."""
        shards = {}
        for worker in (each for each in self._workers if each.number in workers):
            with blame(worker.number, "to read a weight"):
                shards[worker.number] = worker.read(self._executable.residents[weight])
        return shards

    def reset(self) -> None:
        for worker in self._workers:
            with blame(worker.number, "to reset its state"):
                worker.device.resume()
                worker.reset()
                worker.device.synchronize()

    def close(self) -> None:
        self._steps = iter(())
        # After a fault, a GPU refuses even to be waited for.
        with suppress(ExecutionError):
            self._settle()
        self._plans.clear()
        self._workers.clear()

    def plan(self, symbols: Symbols, feeds: Feeds = ()) -> Plan:
        """The plan for this binding, ready to take inputs."""
        self._steps, key = iter(()), (symbols, feeds)
        # A dict keeps its order, so inserting again makes the first entry the least recent.
        plan = self._plans.pop(key, None) or self._resolve(dict(symbols), feeds)
        self._plans[key] = plan
        plan.resume()
        return plan

    def _loaded(
        self, symbols: Symbols, inputs: Mapping[int, list[Array]], feeds: Feeds = ()
    ) -> Plan:
        plan = self.plan(symbols, feeds)
        plan.write(inputs)
        return plan

    def _settle(self) -> None:
        """Memory can be freed only when no step in flight uses it."""
        for worker in self._workers:
            with blame(worker.number, "in a call"):
                worker.device.synchronize()

    def _resolve(self, values: Mapping[Expr, int], feeds: Feeds) -> Plan:
        self._settle()
        self._reserve_arena(values)
        if len(self._plans) >= KEPT_PLANS:
            del self._plans[next(iter(self._plans))]
        bindings = {}
        for worker in self._workers:
            with blame(worker.number, "to allocate its tensors"):
                bindings[worker.number] = worker.binding(values)
        return Plan(self._executable, bindings, self._backend, feeds, self._checking)

    def _reserve_arena(self, values: Mapping[Expr, int]) -> None:
        # When any arena grows, all processes drop their plans together: NCCL needs a collective
        # to be captured on all of its ranks or on none.
        executable, mesh = self._executable, self._executable.mesh

        def grown(size: Size, held: list[int]) -> list[int]:
            sizes = (evaluate(size, {**values, **mesh.rank_values(w)}) for w in range(mesh.size))
            return list(map(max, sizes, held))

        # An old plan would keep the memory that larger inputs or results have outgrown.
        ports = {port.tensor for port in (*executable.inputs, *executable.outputs)}
        around = grown(total(executable.tensors[n].nbytes for n in ports), self._port_bytes)
        needed = grown(executable.arena_bytes, self._arena_bytes)
        if (needed, around) == (self._arena_bytes, self._port_bytes):
            return
        self._plans.clear()
        self._port_bytes = around
        # Until all have grown, an arena may be missing: after a failure the next call starts over.
        self._arena_bytes = [-1] * mesh.size
        for worker in self._workers:
            with blame(worker.number, "to allocate its arena"):
                worker.replace_arena(needed[worker.number])
        self._arena_bytes = needed


def _steps(plan: Plan, loop: Loop) -> Iterator[Results]:
    started: deque[Callable[[], Results]] = deque()
    for _ in range(loop.count):
        plan.resume()
        plan.start()
        started.append(plan.fetch(loop.reported))
        if len(started) > loop.ahead:
            yield started.popleft()()
    yield from (collect() for collect in started)
