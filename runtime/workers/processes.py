"""The controller's side of a process session: one child process for each worker."""

import os
import select
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

from meshloom.core.errors import Error, ExecutionError
from meshloom.core.targets import TargetName
from meshloom.runtime.collectives.backend import Membership
from meshloom.runtime.cores import group_of
from meshloom.runtime.faults import headline
from meshloom.runtime.session.options import START_SECONDS
from meshloom.runtime.session.requests import Replies, Request, Workers
from meshloom.runtime.workers.messages import decode, encode
from meshloom.runtime.workers.stacks import describe_silence

_EXIT_SECONDS = 1.0
"""How long a process whose connection has closed may take to be reported dead."""

_SETTLE_SECONDS = 0.2
"""How long to wait, after a worker's error, for the death of another that may have caused it."""

_WATCH_SECONDS = 0.25
"""A death need not close a connection: a fork of the worker may still hold it."""


class Processes(Workers):
    """Forwards each request to the `Host` in every child, and watches them while it waits.

    A death, a timeout, an interrupt or a failed collective request stops all of them.
    """

    def __init__(self, target: TargetName, membership: Membership) -> None:
        gpus, self._timeout = membership.gpus, membership.timeout
        self.served = gpus.keys()
        self._children: list[subprocess.Popen[bytes]] = []
        self._connections: list[Connection] = []
        self._unanswered: list[Request] = []
        self._folder = Path(tempfile.mkdtemp(prefix="meshloom-"))
        # The controller keeps the time, so the back end must not give up before it does.
        patience = self._timeout + 2 * START_SECONDS
        shared = replace(membership, rendezvous=self._folder / "rendezvous", timeout=patience)
        threads = {worker: group_of(membership.threads, worker) for worker in gpus}
        with self._all_or_none():
            for worker in gpus:
                self._spawn(worker, _environment(worker, gpus, threads[worker].threads))
            self.pids = [child.pid for child in self._children]
            own = (replace(shared, gpus={w: gpus[w]}, threads=(threads[w],)) for w in gpus)
            self._send([encode((target, each)) for each in own])
            self._receive(collective=True, slow=True)

    def ask(self, request: Request) -> Replies:
        # These are the replies to an abandoned loop.
        while self._unanswered:
            self._oldest_reply()
        self._post(request)
        return self._oldest_reply()

    def repeat(self, request: Request, count: int, ahead: int) -> Iterator[Replies]:
        # With requests waiting in its pipe, a child never waits for the controller.
        for left in range(count, 0, -1):
            while len(self._unanswered) < min(left, ahead + 1):
                self._post(request)
            yield self._oldest_reply()

    def drop(self, handles: Sequence[int]) -> None:
        self._send([encode(list(handles))] * len(self._children))

    def close(self) -> None:
        # Workers hold nothing that needs saving, and an orderly shutdown of NCCL can hang.
        for child in self._children:
            child.kill()
        for child in self._children:
            child.wait()
        while self._connections:
            self._connections.pop().close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _spawn(self, worker: int, environment: Mapping[str, str]) -> None:
        ours, theirs = socket.socketpair()
        # A worker can stop in the middle of a message.
        seconds, fraction = divmod(max(self._timeout, _EXIT_SECONDS), 1)
        limit = struct.pack("ll", int(seconds), int(fraction * 1e6))
        for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
            ours.setsockopt(socket.SOL_SOCKET, option, limit)
        # A default timeout for the caller's sockets would have made these non-blocking.
        for end in (ours, theirs):
            end.setblocking(True)
        self._connections.append(Connection(ours.detach()))
        with theirs:
            arguments = map(str, (worker, theirs.fileno(), os.getpid(), self._folder))
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", "meshloom.runtime.workers.child", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=environment,
                # Out of the terminal's reach: Ctrl-C is the controller's to handle.
                start_new_session=True,
            )
            self._children.append(child)

    def _post(self, request: Request) -> None:
        """Sends nothing unless all of it can be sent."""
        messages = [encode(request.share(worker)) for worker in self.served]
        with self._all_or_none():
            self._send(messages)
            self._unanswered.append(request)

    def _oldest_reply(self) -> Replies:
        with self._all_or_none():
            request = self._unanswered.pop(0)
            replies = self._receive(request.collective, request.slow)
        if isinstance(replies, Error):
            raise replies
        return replies

    def _send(self, messages: Sequence[memoryview]) -> None:
        with self._all_or_none():
            for worker, message in enumerate(messages):
                with self._watching(worker):
                    self._connections[worker].send_bytes(message)

    def _receive(self, collective: bool, slow: bool) -> Replies | Error:
        """Merges the children's next replies. Gives an error that they can go on from."""
        replies: Replies = {}
        errors: dict[int, Error] = {}
        for worker in self._arrivals(self._timeout + START_SECONDS * slow):
            with self._watching(worker):
                data = self._connections[worker].recv_bytes()
            try:
                reply = decode(data)
            except Error as error:
                reply = error
            if not isinstance(reply, Error):
                replies |= reply
            elif collective:
                time.sleep(_SETTLE_SECONDS)
                raise self._first_death() or reply
            else:
                errors[worker] = reply
        return errors[min(errors)] if errors else replies

    def _arrivals(self, seconds: float) -> Iterator[int]:
        """Each worker, as soon as its reply starts to come."""
        pending = {each.fileno(): worker for worker, each in enumerate(self._connections)}
        poll = select.poll()
        for descriptor in pending:
            poll.register(descriptor, select.POLLIN)
        deadline = time.monotonic() + seconds
        while pending:
            ready = poll.poll(min(seconds, _WATCH_SECONDS) * 1e3)
            for descriptor, _ in ready:
                poll.unregister(descriptor)
                yield pending.pop(descriptor)
            if not ready and (death := self._first_death()):
                raise death
            if not ready and time.monotonic() > deadline:
                raise self._silence(sorted(pending.values()), seconds)

    @contextmanager
    def _all_or_none(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.failure = headline(error)
            self.close()
            raise

    @contextmanager
    def _watching(self, worker: int) -> Iterator[None]:
        """Reads a broken connection as the death of the worker at its other end."""
        try:
            yield
        except BlockingIOError:
            raise self._silence([worker], self._timeout) from None
        except (EOFError, OSError):
            try:
                status = self._children[worker].wait(_EXIT_SECONDS)
            except subprocess.TimeoutExpired:
                raise ExecutionError(f"worker {worker} closed its connection") from None
            raise _death(worker, status) from None

    def _silence(self, workers: Collection[int], seconds: float) -> ExecutionError:
        pids = {worker: self.pids[worker] for worker in workers}
        return self._first_death() or ExecutionError(describe_silence(self._folder, pids, seconds))

    def _first_death(self) -> ExecutionError | None:
        statuses = enumerate(child.poll() for child in self._children)
        return next((_death(w, status) for w, status in statuses if status is not None), None)


def _death(worker: int, status: int) -> ExecutionError:
    if status >= 0:
        return ExecutionError(f"worker {worker} exited with status {status}")
    return ExecutionError(f"worker {worker} died of signal {-status} ({signal.strsignal(-status)})")


def _environment(worker: int, gpus: Mapping[int, int | None], threads: int) -> dict[str, str]:
    loopback = "lo" if sys.platform == "linux" else "lo0"
    environment = {
        # OpenBLAS, MKL and torch all fall back on this one. A user's own setting wins.
        "OMP_NUM_THREADS": str(threads),
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "NCCL_IB_DISABLE": "1",
    }
    if gpus[worker] is not None and len(set(gpus.values())) < len(gpus):
        # NCCL refuses two ranks on one GPU of one host, so each claims to be a host of its own.
        environment |= {"NCCL_HOSTID": f"meshloom-{worker}", "NCCL_NET": "Socket"}
    return environment
