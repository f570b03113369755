"""A thread session: all workers in the caller's process."""

import os
import sys
import threading
import traceback
from collections.abc import Sequence
from concurrent.futures import Future, wait
from queue import SimpleQueue

from meshloom.core.errors import ExecutionError
from meshloom.core.targets import TargetName
from meshloom.runtime.collectives.backend import Membership
from meshloom.runtime.execute.host import Host
from meshloom.runtime.session.options import START_SECONDS
from meshloom.runtime.session.requests import Replies, Request, Workers


class Inline(Workers):
    """The caller's own thread drives them."""

    def __init__(self, target: TargetName, membership: Membership) -> None:
        self.host = Host(target, membership)
        self.served = membership.gpus.keys()
        self.pids = [os.getpid()] * len(self.served)

    def ask(self, request: Request) -> Replies:
        return self.host.answer(request)

    def drop(self, handles: Sequence[int]) -> None:
        self.host.drop(handles)

    def close(self) -> None:
        self.host.close()


class Watched(Workers):
    """With a timeout, another thread drives them. Outside native code it cannot be stopped."""

    def __init__(self, target: TargetName, membership: Membership) -> None:
        self._inline = Inline(target, membership)
        self.served, self.pids = self._inline.served, self._inline.pids
        self._timeout = membership.timeout
        self._jobs: SimpleQueue[tuple[Request, Future[Replies]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="meshloom-workers", daemon=True)
        self._thread.start()

    def ask(self, request: Request) -> Replies:
        reply: Future[Replies] = Future()
        self._jobs.put((request, reply))
        seconds = self._timeout + START_SECONDS * request.slow
        # An interrupt leaves the thread at work too.
        self.failure = "a call was interrupted"
        try:
            if wait([reply], seconds).done:
                self.failure = None
                return reply.result()
        except BaseException:
            if self.failure is not None:
                self._inline.host.abandon()
            raise
        self.failure = f"the workers did not answer within the timeout of {seconds:g} s"
        self._jobs.put(None)
        frame = sys._current_frames().get(self._thread.ident or 0)
        stack = "".join(traceback.format_stack(frame)).rstrip() if frame else ""
        self._inline.host.abandon()
        raise ExecutionError(f"{self.failure}; their thread is at:\n{stack}")

    def drop(self, handles: Sequence[int]) -> None:
        self._inline.drop(handles)

    def close(self) -> None:
        self._jobs.put(None)
        if self.failure is None and threading.current_thread() is not self._thread:
            self._thread.join()

    def _serve(self) -> None:
        while job := self._jobs.get():
            request, reply = job
            try:
                reply.set_result(self._inline.ask(request))
            except BaseException as error:
                reply.set_exception(error)
            # An idle thread must not keep the caller's tensors.
            del job, request, reply
        self._inline.close()
