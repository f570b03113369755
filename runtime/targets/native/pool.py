"""The threads that run tables. ir/pool.ll has what they do, and the fields of their records."""

import ctypes
import os
import threading
import time
import weakref
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace

import numpy as np

from meshloom.core.executable import ALIGNMENT
from meshloom.runtime.arrays import Array, address_of, aligned
from meshloom.runtime.cores import ThreadGroups, pinned, share
from meshloom.runtime.targets.native import jit

SPIN_NANOSECONDS = 300_000
"""Longer than a program, and than the host's work between two decode steps."""

_JOIN_SECONDS = 1.0
_WORDS = ALIGNMENT // 8
_SCRATCH = 4
"""The field of a thread's record that points to its scratch."""

_new_lock = ctypes.CFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_free_lock = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))
_take_lock = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)


@cache
def _native() -> SimpleNamespace:
    module = jit.load(jit.with_intrinsics("pool"))

    def function(name: str, pointers: int) -> Callable[..., None]:
        return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * pointers)(module.address(name))

    counts = {"run": 2, "serve": 1, "dismiss": 1}
    return SimpleNamespace(module=module, **{n: function(n, c) for n, c in counts.items()})


def _records(count: int) -> Array:
    return aligned(count * ALIGNMENT).view(np.int64).reshape(count, _WORDS)


def _put(record: Array, *fields: int) -> None:
    record[: len(fields)] = fields


class Pool:
    """Runs one table at a time. The caller is its first thread, and the others start when a table
    first has work for them. It has a stream for each worker, in the order of the groups.
    """

    def __init__(self, groups: ThreadGroups) -> None:
        workers = sum(len(group.workers) for group in groups)
        self._cores = [group.cores for group in groups for _ in range(group.threads)]
        self._native, count = _native(), len(self._cores)
        self._pool, self._threads, self._streams = _records(1)[0], *map(_records, (count, workers))
        self._slots = _records(count + workers)
        self._address = address_of(self._pool)
        self._helpers: list[threading.Thread] = []
        self._servers: dict[int, threading.Thread] = {}
        self._scratch: list[Array] = []
        self._scratch_bytes = 0
        self._locks = [_new_lock() for _ in range(count)]
        weakref.finalize(self, _free_locks, self._locks).atexit = False
        for lock in self._locks:
            _take_lock(lock, 1)
        places = map(address_of, (self._threads, self._streams))
        _put(self._pool, 0, *places, 0, 2 * (count > 1), SPIN_NANOSECONDS, time.CLOCK_MONOTONIC)
        first_thread = first_stream = 0
        for group in groups:
            self._lay_out(first_thread, group.threads, first_stream, len(group.workers))
            first_thread += group.threads
            first_stream += len(group.workers)

    def run(self, table: int, scratch: int, is_parallel: bool) -> None:
        """`table` is its address, and `scratch` the most bytes that any of its kernels asks for."""
        if scratch > self._scratch_bytes:
            self._grow_scratch(scratch)
        while is_parallel and len(self._helpers) + 1 < len(self._cores):
            self._start_helper(len(self._helpers) + 1)
        if self._cores[0]:
            with pinned(self._cores[0]):
                self._native.run(self._address, table)
        else:
            self._native.run(self._address, table)

    def close(self) -> None:
        for record in self._threads[1:]:
            self._native.dismiss(address_of(record))
        # Garbage collection may close it anywhere, even under a lock that an exiting thread needs.
        for helper in self._helpers:
            if helper is not threading.current_thread():
                helper.join(_JOIN_SECONDS)

    def _lay_out(self, first_thread: int, threads: int, first_stream: int, streams: int) -> None:
        """The threads of one group are divided among its streams, and may serve any of them."""
        servers = address_of(self._threads[first_thread]), threads
        served = address_of(self._streams[first_stream]), streams
        for home in range(streams):
            own = range(threads)[share(threads, streams, home)]
            slots = address_of(self._slots[first_thread + own.start + first_stream + home])
            fields = slots, len(own) or 1, *servers, own.start % threads
            _put(self._streams[first_stream + home], 0, 0, 0, 0, *fields)
            for slot, thread in enumerate(first_thread + each for each in own):
                lock = self._locks[thread]
                _put(self._threads[thread], self._address, 0, 0, lock, 0, *served, home, slot)

    def _grow_scratch(self, nbytes: int) -> None:
        # Each thread's pages come from its own NUMA node, since it is the first to touch them.
        scratch = [aligned(nbytes, np.empty) for _ in self._cores]
        self._threads[:, _SCRATCH] = list(map(address_of, scratch))
        self._scratch, self._scratch_bytes = scratch, nbytes

    def _start_helper(self, number: int) -> None:
        def serve() -> None:
            # An interrupt inside `start` can leave it unknown whether a thread has started.
            if self._servers.setdefault(number, helper) is helper:
                with pinned(self._cores[number]):
                    self._native.serve(address_of(self._threads[number]))

        helper = threading.Thread(target=serve, name=f"meshloom-pool-{number}", daemon=True)
        helper.start()
        self._helpers.append(helper)


def _free_locks(locks: list[int]) -> None:
    for lock in locks:
        _free_lock(lock)


class Pools:
    """The pools of one shape, which all sessions of that shape share. Calls that come one after
    the other use the same threads, and calls at the same time each have their own.
    """

    def __init__(self, groups: ThreadGroups) -> None:
        self._groups = groups
        self._idle: list[Pool] = []
        self._all: list[Pool] = []
        weakref.finalize(self, _close, self._all, os.getpid()).atexit = False

    def run(self, table: int, scratch: int, is_parallel: bool) -> None:
        try:
            pool = self._idle.pop()
        except IndexError:
            self._all.append(pool := Pool(self._groups))
        try:
            pool.run(table, scratch, is_parallel)
        finally:
            self._idle.append(pool)


def _close(pools: list[Pool], process: int) -> None:
    """A fork has none of the threads."""
    if os.getpid() == process:
        for pool in pools:
            pool.close()


_SHARED = weakref.WeakValueDictionary[ThreadGroups, Pools]()
os.register_at_fork(after_in_child=_SHARED.clear)


def pools_for(groups: ThreadGroups) -> Pools:
    return _SHARED.setdefault(groups, Pools(groups))
