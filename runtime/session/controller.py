"""The caller's end of a session: it starts the workers, and gives threads their turns at them."""

import os
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any, TypeVar

from meshloom.core.errors import ExecutionError
from meshloom.core.mesh import Mesh
from meshloom.core.targets import TargetName
from meshloom.runtime.collectives import BACKENDS
from meshloom.runtime.collectives.backend import Membership
from meshloom.runtime.execute.host import Host
from meshloom.runtime.session.functions import CURRENT_WORKER
from meshloom.runtime.session.options import DEFAULT_TIMEOUT, SessionOptions
from meshloom.runtime.session.requests import Replies, Request, Workers
from meshloom.runtime.targets import devices
from meshloom.runtime.workers import start_workers

T = TypeVar("T")


class Controller:
    """Shared by a session, the programs on it and its references. The last to go closes it."""

    def __init__(self, mesh: Mesh, target: TargetName, options: SessionOptions) -> None:
        devices.require(target)
        self.mesh, self.target, self.options = mesh, target, options
        self.gpus = devices.place_workers(mesh, target, options)
        self.kind = options.kind or ("process" if len({*self.gpus.values()}) > 1 else "thread")
        self.backend = options.backend or _default_backend(self.kind, target)
        self._connect = BACKENDS[self.backend]
        self._operations: list[str] | None = None
        self.turns = 0
        self._lock = threading.RLock()
        self._depth = 0
        self._handles = count()
        self._released: deque[int] = deque()
        self._process = os.getpid()
        _warn_if_shared(self.gpus)
        self.threads = devices.place_threads(self.kind, list(self.gpus), options.threads)
        timeout = options.timeout or DEFAULT_TIMEOUT
        membership = Membership(mesh, self.gpus, None, timeout, self.kind, self.threads)
        self.workers = start_workers(target, membership, is_watched=options.timeout is not None)
        self._finalizer = weakref.finalize(self, _close, self.workers, self._process)
        if options.backend is not None:
            try:
                self.require(())
            except BaseException:
                self.close()
                raise

    @property
    def is_closed(self) -> bool:
        return not self._finalizer.alive or self.workers.failure is not None

    def in_turn(self, work: Callable[..., T], *arguments: Any, after: int | None = None) -> T:
        """Holds the workers while it calls `work`. A thread may take turns inside its own. A
        loop's step must come directly `after` the turn of that number.
        """
        self._check_caller()
        with self._lock:
            self._begin_turn(after)
            try:
                return work(*arguments)
            finally:
                self._end_turn()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """The same around a block, for a microsecond or two more."""
        self._check_caller()
        with self._lock:
            self._begin_turn(None)
            try:
                yield
            finally:
                self._end_turn()

    def ask(self, request: Request) -> Replies:
        return self.in_turn(self.workers.ask, request)

    def from_first(self, value: T) -> T:
        with self.turn():
            return self.workers.from_first(value)

    def require(self, operations: Collection[str]) -> None:
        """Connects the back end, which may take seconds, and raises unless it has these."""
        with self.turn():
            if self._operations is None:
                # A worker that is already stuck should not get the time that a start may take.
                self.ask(Request(Host.synchronize))
                request = Request(Host.connect, (self._connect,), collective=True, slow=True)
                self._operations = self.ask(request)[0]
        if missing := [each for each in operations if each not in self._operations]:
            raise ExecutionError(
                f'the collective back end "{self.backend}" has no {" or ".join(missing)}; '
                f"it has {', '.join(self._operations) or 'no operation'}"
            )

    def new_handle(self) -> int:
        """Ranks must agree on handles, so only a thread whose turn it is may take one."""
        return next(self._handles)

    def release(self, handle: int) -> None:
        """Garbage collection calls this anywhere, so it never waits for a turn."""
        self._released.append(handle)
        if os.getpid() == self._process and self._lock.acquire(blocking=False):
            try:
                self._free()
            finally:
                self._lock.release()

    def close(self) -> None:
        with self._lock:
            self._finalizer()

    def _check_caller(self) -> None:
        if CURRENT_WORKER.get() is not None:
            raise ExecutionError("a function that runs on a worker cannot use a session")
        if os.getpid() != self._process:
            raise ExecutionError("a session cannot be used after a fork; open another one")

    def _begin_turn(self, after: int | None) -> None:
        if self.is_closed:
            reason = self.workers.failure
            raise ExecutionError("the session is closed" + f", since {reason}" * bool(reason))
        if after is not None and after != self.turns:
            raise ExecutionError(
                "the program was used while this loop over it was paused, so its state "
                "has changed; finish one loop or generation before the next call"
            )
        self.turns += not self._depth
        self._depth += 1

    def _end_turn(self) -> None:
        self._depth -= 1
        if self._released:
            self._free()

    def _free(self) -> None:
        if self._depth:
            return
        self._depth += 1
        try:
            while self._released:
                handles = [self._released.popleft() for _ in range(len(self._released))]
                # If the workers have stopped, the next request says why.
                with suppress(ExecutionError):
                    if not self.is_closed:
                        self.workers.drop(handles)
        finally:
            self._depth -= 1


def _close(workers: Workers, process: int) -> None:
    """A fork runs the finalisers too, but the workers are not its own."""
    if os.getpid() == process:
        workers.close()


def _default_backend(kind: str, target: TargetName) -> str:
    if kind == "thread":
        return "local"
    return "nccl" if target == "cuda" else "gloo"


def _warn_if_shared(gpus: Mapping[int, int | None]) -> None:
    if 0 < (used := len({*gpus.values()} - {None})) < len(gpus):
        warnings.warn(
            f"{len(gpus)} workers share {used} GPU{'s' * (used > 1)}: "
            "the results are the same, but sharing gains no speed or memory",
            stacklevel=4,
        )
