"""What a worker needs from a target: memory, and a way to launch kernels on it."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from time import perf_counter
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from meshloom.core.dtypes import DType
from meshloom.core.executable import KernelCode
from meshloom.runtime.arrays import Array
from meshloom.runtime.targets.native.commands import Recording

Buffer = TypeVar("Buffer")
"""A dense tensor in a device's memory. It has `shape` and `nbytes`, and indexing gives views."""

Action: TypeAlias = Callable[[], object]

POISON = 0xFF
"""Memory that is full of this byte reads as NaN in each float type, and as -1 in an integer."""


class Activity(NamedTuple):
    """A kernel or a copy that a device ran, with times in seconds."""

    name: str
    start: float
    end: float


class Clock:
    """Numbered marks in a device's work, each of which holds the time when it was last passed."""

    def __init__(self) -> None:
        self._times: dict[int, float] = {}

    def mark(self, number: int) -> None:
        self._times[number] = perf_counter()

    def between(self, first: int, second: int) -> float:
        return self._times[second] - self._times[first]


class Device(Protocol[Buffer]):
    """Workers of one process that use the same hardware share one device."""

    shares_host_memory: bool = False
    """Whether its buffers are NumPy arrays, and each call may bind its kernels to other ones."""

    is_native: bool = False
    """Whether it has `record` and `replay`."""

    compiles_late: bool = False
    """Whether a kernel is compiled in `prepare`, which then also gets the launches that only other
    sizes make, so that those compile nothing.
    """

    poisons_scratch: bool = False
    """Whether each call starts with `POISON` in the arena and in its results."""

    def allocate(self, nbytes: int) -> Buffer:
        """Aligned bytes, all zero."""

    def allocate_sparse(self, nbytes: int) -> tuple[Buffer, Action]:
        """The same, for bytes of which few may ever be written, and what makes them zero again."""
        memory = self.allocate(nbytes)
        return memory, lambda: self.fill(memory, 0)

    def view(self, memory: Buffer, offset: int, shape: tuple[int, ...], dtype: DType) -> Buffer:
        """A tensor in the bytes of `memory`."""

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> Buffer:
        """A tensor in memory of its own."""
        return self.view(self.allocate(math.prod(shape) * dtype.itemsize), 0, shape, dtype)

    def place_near(self, worker: int, memory: Buffer) -> None:
        """Puts memory that has just been allocated where this worker reads it fastest."""
        return

    def populate(self, worker: int, memory: Buffer) -> None:
        """Readies memory that has just been allocated, and is about to be written whole."""
        return

    def bytes_of(self, buffer: Buffer) -> Buffer:
        """The memory that a tensor lies in."""

    def fill(self, target: Buffer, byte: int) -> None:
        """Sets each of its bytes. Unlike `write`, this may be part of scheduled work."""

    def write(self, target: Buffer, array: Array) -> None:
        """Copies from the host. A scalar fills the target."""

    def read(self, source: Buffer) -> Array:
        """A copy on the host."""

    def fetch(self, sources: Sequence[Buffer]) -> Callable[[], list[Array]]:
        """Starts copies to the host. What it returns waits for them, and for no later work."""
        arrays = [self.read(source) for source in sources]
        return lambda: arrays

    def copy(self, target: Buffer, source: Buffer) -> None:
        """Copies between any two devices of this kind."""

    def reduce(self, reduction: str, parts: Sequence[Buffer], target: Buffer) -> None:
        """Combines `parts` in order and rounds once. `target` may be one of them."""

    def bind(
        self, kernel: KernelCode, buffers: Sequence[Buffer], sizes: Sequence[int], programs: int
    ) -> Action:
        """A launch with all of its arguments."""

    def prepare(self, actions: Sequence[Action | Recording]) -> None:
        """Gets ready for the first run of these, among which are all the launches of a plan."""
        return

    def schedule(self, work: Action) -> Action:
        """Prepares to repeat `work`, which touches only this device and never waits for it."""

    def record(self, workers: Sequence[int], work: Callable[[Any], object]) -> Recording:
        """Gives `work` a stand-in for the device, with `copy`, `fill` and `reduce` on spans."""
        raise TypeError("only the target cpu runs native code")

    def replay(self, recordings: Sequence[Recording]) -> Action:
        """Prepares to repeat them in one native call."""
        raise TypeError("only the target cpu runs native code")

    def reset_graphs(self) -> None:
        """Frees what `schedule` has captured, without waiting. Work in flight still ends."""
        return

    def close(self) -> None:
        """Any thread may call it. A native call that is running ends with an error."""
        return

    def selected(self) -> AbstractContextManager[object]:
        """Makes it the device that libraries use when none is named."""
        return nullcontext()

    def resume(self) -> None:
        """Puts what follows behind the work in flight, whichever thread or stream started that."""
        return

    def synchronize(self) -> None:
        """Waits for the work that has been started."""

    def clock(self) -> Clock:
        return Clock()

    def trace(self, work: Action) -> list[Activity]:
        """Runs `work`, which waits for the device, and gives the device's own record, if any."""
        work()
        return []
