"""Between the event loop, which has the connections, and the one thread that uses the engine."""

import asyncio
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from meshloom.llm.engine.engine import Engine
from meshloom.llm.engine.jobs import Job
from meshloom.llm.engine.requests import Event, Request
from meshloom.llm.server.errors import ApiError
from meshloom.llm.server.limits import MAX_CHOICES

_WATCH_SECONDS = 1.0

Inbox = asyncio.Queue[Event | Exception]
"""The events of one client's requests, or why there will be no more."""


class Dispatcher:
    """The engine never waits for a client: an inbox holds at most the tokens that were asked for.

    The public methods are for the event loop's thread.
    """

    def __init__(self, engine: Engine, most_waiting: int) -> None:
        self._engine, self._places, self._taken = engine, engine.slots + most_waiting, 0
        self._inboxes: dict[Request, Inbox] = {}
        self._orders = queue.SimpleQueue[Callable[[], None] | None]()
        self._refusal: str | None = None
        self.failure: BaseException | None = None
        """What the engine has died of."""

    @contextmanager
    def stepping(self, on_failure: Callable[[], object]) -> Iterator[None]:
        arguments = asyncio.get_running_loop(), on_failure
        thread = threading.Thread(target=self._run, args=arguments, name="engine", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._orders.put(None)
            thread.join()

    @contextmanager
    def places(self, count: int) -> Iterator[None]:
        """Room for so many sequences, from before their prompts are encoded."""
        if count > (most := min(self._places, MAX_CHOICES)):
            raise ApiError(f"the request has {count} choices in all, and the limit is {most}", "n")
        if self._taken + count > self._places:
            raise ApiError("the queue is full; try again later", code="queue_full", status=429)
        self._taken += count
        try:
            yield
        finally:
            self._taken -= count

    @contextmanager
    def running(self, jobs: Sequence[Job]) -> Iterator[Inbox]:
        """However the block ends, none of the jobs stays in the engine."""
        self.check()
        inbox = Inbox()
        for job in jobs:
            self._inboxes[job.request] = inbox
            self._orders.put(partial(self._engine.start, job))
        try:
            yield inbox
        finally:
            for job in jobs:
                self.cancel(job.request)

    def cancel(self, request: Request) -> None:
        if self._inboxes.pop(request, None) is not None:
            self._orders.put(partial(self._engine.cancel, request))

    def check(self) -> None:
        if self._refusal is not None:
            raise ApiError(self._refusal, status=503)

    def refuse_all(self, reason: str, status: int) -> None:
        """Fails the open requests, and all later ones."""
        self._refusal = reason
        for inbox in set(self._inboxes.values()):
            inbox.put_nowait(ApiError(reason, status=status))

    def _run(self, loop: asyncio.AbstractEventLoop, on_failure: Callable[[], object]) -> None:
        try:
            while self._follow_orders():
                if events := self._engine.step():
                    loop.call_soon_threadsafe(self._deliver, events)
        except BaseException as error:
            # Its message is for the operator, and may tell of another client's request.
            self.failure = error
            loop.call_soon_threadsafe(self.refuse_all, "the model's workers have failed", 500)
            loop.call_soon_threadsafe(on_failure)

    def _follow_orders(self) -> bool:
        """Until there is a step to take, or else, giving false, the order to stop."""
        while self._engine.is_idle or not self._orders.empty():
            try:
                order = self._orders.get(timeout=_WATCH_SECONDS)
            except queue.Empty:
                order = self._engine.check_workers
            if order is None:
                return False
            order()
        return True

    def _deliver(self, events: Sequence[Event]) -> None:
        for event in events:
            if (inbox := self._inboxes.get(event.request)) is not None:
                inbox.put_nowait(event)
