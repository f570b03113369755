"""The server's socket and its life: starting, draining on a signal, and ending with its engine."""

import asyncio
import json
import math
import socket
from collections.abc import Callable
from types import FrameType
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from meshloom.llm.server.access import Access
from meshloom.llm.server.app import Endpoints
from meshloom.llm.server.dispatcher import Dispatcher
from meshloom.llm.server.errors import ApiError
from meshloom.llm.server.limits import Limits
from meshloom.llm.server.served_model import ServedModel

# Longer than clients keep theirs, so that none sends on a connection that is just being closed.
_KEEP_ALIVE_SECONDS = 75
_SEND_BUFFER_BYTES = 64 << 10
_LAST_SECONDS = 1


class Server(uvicorn.Server):
    """`on_ready` gets the base URL."""

    def __init__(
        self, model: ServedModel, access: Access, limits: Limits, on_ready: Callable[[str], object]
    ) -> None:
        self._dispatcher, self._on_ready = Dispatcher(model.engine, limits.queue), on_ready

        class Connection(_Connection):
            patience = limits.stall_seconds
            most = model.engine.slots + limits.queue + limits.spare_connections

        config = uvicorn.Config(
            Endpoints(model, self._dispatcher, access, limits).application(),
            loop="asyncio",
            http=Connection,
            ws="none",
            lifespan="off",
            # A request's line may have a key or a prompt in it.
            access_log=False,
            log_config=None,
            log_level="error",
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        """Until a signal, or until `should_exit` is set. Raises what the engine has died of."""
        self._loop = asyncio.get_running_loop()
        with self._dispatcher.stepping(on_failure=lambda: setattr(self, "should_exit", True)):
            await super().serve(sockets)
        if self._dispatcher.failure is not None:
            raise self._dispatcher.failure

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            host, port, *_ = listener.getsockname()
            self._on_ready(f"http://{f'[{host}]' if ':' in host else host}:{port}/v1")

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The first signal lets the open requests finish, and a second fails them."""
        if self.should_exit:
            self._loop.call_soon_threadsafe(self._give_up)
        self.should_exit = True

    def _give_up(self) -> None:
        self._dispatcher.refuse_all("the server was stopped", 503)
        for connection in self.server_state.connections:
            self._loop.call_later(_LAST_SECONDS, connection.transport.abort)


def _too_many_connections() -> bytes:
    message = "the server has too many open connections; try again later"
    body = json.dumps(ApiError(message, code="too_many_connections", status=503).body())
    return (
        "HTTP/1.1 503 Service Unavailable\r\nContent-Type: application/json\r\nRetry-After: 1\r\n"
        f"Connection: close\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    ).encode()


class _Connection(H11Protocol):
    """Drops a client that has taken nothing of a waiting answer for `patience` seconds, or needs
    longer than that for the head of a request. Uvicorn only times the silence after an answer.

    Beyond the `most` connections, a new one is refused at once. Uvicorn's own limit would keep it
    open until it has sent a request.
    """

    patience: float
    most: int
    _watch: asyncio.TimerHandle | None = None
    _closing: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        if len(self.connections) > self.most:
            self.connections.discard(self)
            transport.write(_too_many_connections())
            transport.close()
            return
        # The kernel would take megabytes for a client that has long stopped reading.
        own = transport.get_extra_info("socket")
        own.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        # Writing pauses as soon as the kernel takes no more, so no bytes wait unwatched.
        transport.set_write_buffer_limits(0)
        self._expect_request(True)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._expect_request(self.cycle is None or self.cycle.response_complete)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_watching()
        self._expect_request(False)
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._check(math.inf)

    def resume_writing(self) -> None:
        self._stop_watching()
        super().resume_writing()

    def _expect_request(self, is_expected: bool) -> None:
        if is_expected:
            self._closing = self._closing or self.loop.call_later(
                self.patience, self.transport.close
            )
        elif self._closing is not None:
            self._closing.cancel()
            self._closing = None

    def _check(self, waiting_before: float) -> None:
        if (waiting := self.transport.get_write_buffer_size()) < waiting_before:
            self._watch = self.loop.call_later(self.patience, self._check, waiting)
        else:
            self.transport.abort()

    def _stop_watching(self) -> None:
        if self._watch is not None:
            self._watch.cancel()
