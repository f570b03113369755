"""The device that runs native kernels on NumPy arrays."""

import ctypes
import mmap
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from meshloom.core.errors import ExecutionError
from meshloom.runtime.arrays import Array
from meshloom.runtime.cores import ThreadGroups, pinned
from meshloom.runtime.faults import StoppedError
from meshloom.runtime.targets.device import Action
from meshloom.runtime.targets.native import jit
from meshloom.runtime.targets.native.commands import Recording
from meshloom.runtime.targets.native.interrupts import run_interruptibly
from meshloom.runtime.targets.native.pool import Pools, pools_for
from meshloom.runtime.targets.native.recorder import Recorder
from meshloom.runtime.targets.native.table import Table
from meshloom.runtime.targets.numpy_device import CpuDevice

_PAGES_PER_THREAD = 1 << 12
_LONG_SECONDS = 0.25
_LONG_WORK = 1 << 34
"""A call counts as long if it last took that time, or may take that many bytes and FLOPs."""


class NativeDevice(CpuDevice):
    """A kernel in Python, as programs of format 1 have them, runs on NumPy."""

    is_native = True

    def __init__(self, groups: ThreadGroups) -> None:
        self._pools: Pools | None = pools_for(groups)
        self._threads = sum(group.threads for group in groups)
        self._cores = {worker: group.cores for group in groups for worker in group.workers}
        self._stop = ctypes.c_int32()
        self._is_waiting = False

    def place_near(self, worker: int, memory: Array) -> None:
        # Linux takes a page from the node of the thread that touches it first.
        if cores := self._cores[worker]:
            with pinned(cores):
                self.bytes_of(memory)[:: mmap.PAGESIZE] = 0

    def populate(self, worker: int, memory: Array) -> None:
        # Linux clears each new page, which takes as long as copying a weight into it.
        pages = self.bytes_of(memory)[:: mmap.PAGESIZE]
        threads = min(self._threads, len(pages) // _PAGES_PER_THREAD)
        if threads > 1 and not self._cores[worker]:
            with ThreadPoolExecutor(threads, "meshloom-pages") as pool:
                list(pool.map(lambda part: np.copyto(part, 0), np.array_split(pages, threads)))

    def record(self, workers: Sequence[int], work: Callable[[Any], object]) -> Recording:
        work(recorder := Recorder())
        return Recording(workers, recorder.commands)

    def prepare(self, actions: Sequence[Action | Recording]) -> None:
        self.compile([each for each in actions if isinstance(each, Recording)])

    def compile(self, recordings: Sequence[Recording]) -> dict[str, jit.Module]:
        sources = (command.source for each in recordings for command in each.commands)
        return jit.load_all(sources, self._threads)

    def replay(self, recordings: Sequence[Recording]) -> "Replay":
        streams = {worker: number for number, worker in enumerate(self._cores)}
        stop = ctypes.addressof(self._stop)
        return Replay(self, Table(recordings, streams, self.compile(recordings), stop))

    def run(self, table: Table, may_be_long: bool) -> None:
        if (pools := self._pools) is None:
            pass
        elif may_be_long and threading.current_thread() is threading.main_thread():
            call = partial(pools.run, table.address, table.scratch, table.is_parallel)
            try:
                self._is_waiting = True
                run_interruptibly(call, self._interrupt)
            except Exception as error:
                raise StoppedError(f"the call was stopped by {error!r}") from error
            finally:
                self._is_waiting, self._stop.value = False, self._pools is None
        else:
            pools.run(table.address, table.scratch, table.is_parallel)
        if self._pools is None:
            raise ExecutionError("the session was closed during the call")

    def resume(self) -> None:
        # A signal's handler may run in the middle of a call, while native code uses its memory.
        if self._is_waiting:
            raise ExecutionError("a session cannot be used from inside one of its own calls")

    def close(self) -> None:
        self._pools = None
        self._interrupt()

    def _interrupt(self) -> None:
        self._stop.value = 1


class Replay:
    """Runs a table each time that it is called. The first call may always be long."""

    def __init__(self, device: NativeDevice, table: Table) -> None:
        self._device, self._table = device, table
        self._may_be_long = True

    def __call__(self) -> None:
        start = perf_counter()
        self._device.run(self._table, self._may_be_long)
        self._may_be_long = perf_counter() - start > _LONG_SECONDS or self._table.work > _LONG_WORK

    def timed(self) -> list[float]:
        """Runs it, and gives the seconds of each recording."""
        self._table.start_timing()
        self()
        return self._table.end_timing()
