"""A torchrun session: each rank is one worker, and also runs the whole of the controller.

So no request travels. Ranks compare a fingerprint of it, answer their own share, and then
exchange their replies.
"""

import atexit
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from meshloom.core.errors import Error, ExecutionError
from meshloom.core.executable import Executable
from meshloom.core.targets import TargetName
from meshloom.runtime.collectives.backend import Membership
from meshloom.runtime.collectives.distributed import all_gather_into, leave
from meshloom.runtime.execute.host import Host
from meshloom.runtime.faults import fault, headline, listed
from meshloom.runtime.session.options import START_SECONDS
from meshloom.runtime.session.requests import Replies, Request, Workers
from meshloom.runtime.weights.checkpoint import Weights
from meshloom.runtime.workers.fingerprints import fingerprint, program_fingerprints
from meshloom.runtime.workers.messages import decode, encode
from meshloom.runtime.workers.stacks import is_in_collective

T = TypeVar("T")

_FRAME_BYTES = 1024
"""Messages up to this size, which a decoding step's are, take a single all-gather."""

_REPORT_SECONDS = 2.0
"""How long, after a failure, the ranks that are alive have to say so."""


class _LostError(Exception):
    """An exchange among the ranks failed."""


class _OwnError(Exception):
    """This rank failed where the others wait for it."""


class Ranks(Workers):
    """Their own messages go over gloo, whichever back end the collectives use."""

    def __init__(self, target: TargetName, membership: Membership) -> None:
        self.served = membership.gpus.keys()
        (self._rank,) = self.served
        self._timeout = membership.timeout
        self._host: Host | None = None
        self._group: dist.ProcessGroup | None = _join(self._timeout + START_SECONDS)
        self._store, self._size = self._group.get_group_store(), self._group.size()
        mesh = membership.mesh
        with self._all_or_none():
            self._agree("were given different programs", {"the mesh": mesh, "the target": target})
            if mesh.size != self._size:
                raise ExecutionError(
                    f"the job has {self._size} rank{'s' * (self._size > 1)}, but the mesh has "
                    f"{mesh.size} worker{'s' * (mesh.size > 1)}; each rank is one worker, so give "
                    f"a mesh such as tp={self._size}"
                )
            if (gpu := membership.gpus[self._rank]) is not None:
                _check_distinct(self._exchange(_identity(gpu), slow=True))
            with self._in_step():
                self._host = Host(target, membership)
            self.pids = self._exchange(os.getpid(), slow=True)

    def ask(self, request: Request) -> Replies:
        assert self._host is not None
        name = request.method.__name__
        arguments = None if request.agreed else fingerprint(request.arguments)
        call = {"the operation": (name, request.program), "its arguments": arguments}
        with self._all_or_none():
            self._agree("made different calls", call, request.slow)
            try:
                with self._in_step(request.collective):
                    reply = encode(self._host.answer(request.share(self._rank)))
            except Error as error:
                reply = encode(error)
            messages = self._exchange_bytes(reply, request.slow)
        replies: Replies = {}
        for each in map(decode, messages):
            if isinstance(each, Error):
                raise each
            replies |= each
        return replies

    def drop(self, handles: Sequence[int]) -> None:
        assert self._host is not None
        self._host.drop(handles)

    def agree_on(self, executable: Executable, weights: Weights) -> None:
        with self._all_or_none():
            with self._in_step():
                parts = program_fingerprints(executable, weights)
            self._agree("were given different programs", parts)

    def from_first(self, value: T) -> T:
        with self._all_or_none():
            self._agree("made different calls", {"the operation": "from_first"})
            first: T = self._exchange(value, slow=False)[0]
        return first

    def close(self) -> None:
        """Closing its connections is also how a rank stops the others from waiting for it."""
        host, self._host = self._host, None
        if host is not None:
            # A GPU that waits for a peer which has stopped could never be waited for.
            if self.failure is not None:
                host.backend.abort()
            host.close()
        if self._group is not None:
            leave(self._group)
            self._group = None

    def _agree(self, mistake: str, parts: dict[str, Any], slow: bool = True) -> None:
        first, *others = self._exchange(parts, slow)
        for rank, other in enumerate(others, 1):
            if names := [name for name in first | other if first.get(name) != other.get(name)]:
                more = f" and {len(names) - 1} more" * (len(names) > 2)
                raise ExecutionError(
                    f"ranks 0 and {rank} {mistake}: they differ in "
                    f"{' and '.join(names[: 1 if more else 2])}{more}\n  every rank must use the "
                    "same model, options and inputs, so seed whatever is random"
                )

    def _exchange(self, value: Any, slow: bool) -> list[Any]:
        return list(map(decode, self._exchange_bytes(encode(value), slow)))

    def _exchange_bytes(self, message: memoryview, slow: bool) -> list[memoryview]:
        """Every rank's message."""
        assert self._group is not None
        self._group.set_timeout(timedelta(seconds=self._timeout + START_SECONDS * slow))
        try:
            return _all_messages(self._group, message)
        except RuntimeError as error:
            # Its traceback holds the group, whose connections must close.
            lost = _LostError(str(error).partition("\n")[0])
        raise lost

    @contextmanager
    def _in_step(self, collective: bool = True) -> Iterator[None]:
        """Around this rank's own work, if the others cannot go on without it."""
        try:
            yield
        except Exception as error:
            if not collective:
                raise
            text = str(fault(self._rank, "to start", error))
        else:
            return
        raise _LostError(text) if is_in_collective(text) else _OwnError(text)

    @contextmanager
    def _all_or_none(self) -> Iterator[None]:
        try:
            yield
        except (_LostError, _OwnError) as error:
            cause = self._find_cause(str(error), isinstance(error, _OwnError))
            self.failure = headline(cause)
            raise cause from None
        except BaseException as error:
            self.failure = headline(error)
            self.close()
            raise

    def _find_cause(self, text: str, is_own: bool) -> ExecutionError:
        """Through the job's store: a rank's own error, or else who has gone silent."""
        store, keys = self._store, [f"alive/{rank}" for rank in range(self._size)]
        with suppress(RuntimeError):
            if is_own:
                store.compare_set("cause", "", text)
            store.set(keys[self._rank], "")
        self.failure = text.partition("\n")[0]
        self.close()
        deadline = time.monotonic() + _REPORT_SECONDS
        with suppress(RuntimeError):
            while not (store.check(["cause"]) or store.check(keys)) and time.monotonic() < deadline:
                time.sleep(_REPORT_SECONDS / 40)
            if store.check(["cause"]):
                return ExecutionError(store.get("cause").decode())
            if silent := [rank for rank, key in enumerate(keys) if not store.check([key])]:
                return ExecutionError(
                    f"{listed(silent)} died, left the session, or did not answer within the "
                    f"timeout of {self._timeout:g} s\n  worker {self._rank} saw: "
                    f"{text.splitlines()[-1]}"
                )
        return ExecutionError(text if is_own else f"worker {self._rank} lost the others: {text}")


def _identity(gpu: int) -> tuple[str, str | None]:
    """What NCCL tells GPUs apart by. Ranks may each see theirs under the same number."""
    return str(torch.cuda.get_device_properties(gpu).uuid), os.environ.get("NCCL_HOSTID")


def _check_distinct(gpus: Sequence[tuple[str, str | None]]) -> None:
    for rank, gpu in enumerate(gpus):
        if (first := gpus.index(gpu)) != rank:
            count = len(set(gpus))
            raise ExecutionError(
                f"the job has {len(gpus)} ranks on {count} GPU{'s' * (count > 1)}, and NCCL does "
                f"not let ranks {first} and {rank} share one\n  start one rank for each GPU, or "
                'use the session "process", whose workers can share'
            )


def _join(seconds: float) -> dist.ProcessGroup:
    """A group of its own, so that nothing mixes with the caller's collectives."""
    timeout = timedelta(seconds=seconds)
    try:
        if not dist.is_initialized():
            dist.init_process_group("gloo", timeout=timeout)
            # It stays for later sessions: a second one would find this one's keys in the store.
            atexit.register(leave, dist.group.WORLD)
        group: dist.ProcessGroup = dist.new_group(backend="gloo", timeout=timeout)
    except (RuntimeError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise ExecutionError(f"cannot join the other ranks: {reason}") from None
    return group


def _all_messages(group: dist.ProcessGroup, message: memoryview) -> list[memoryview]:
    own = np.frombuffer(message, np.uint8)
    frame = np.zeros(8 + _FRAME_BYTES, np.uint8)
    frame[:8].view("<i8")[0] = own.size
    frame[8 : 8 + own.size] = own[:_FRAME_BYTES]
    frames = np.empty((group.size(), frame.size), np.uint8)
    all_gather_into(torch.from_numpy(frames).view(-1), torch.from_numpy(frame), group=group)
    messages = []
    for rank, row in enumerate(frames):
        size = int(row[:8].view("<i8")[0])
        data = row[8 : 8 + size]
        if size > _FRAME_BYTES:
            data = own if rank == group.rank() else np.empty(size, np.uint8)
            dist.broadcast(torch.from_numpy(data), group=group, group_src=rank)
        messages.append(data.data)
    return messages
