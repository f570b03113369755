"""The endpoints, as an ASGI application."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import chain

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from meshloom.llm.server.access import Access
from meshloom.llm.server.choices import Delta
from meshloom.llm.server.dispatcher import Dispatcher, Inbox
from meshloom.llm.server.errors import ApiError, for_client
from meshloom.llm.server.limits import Limits
from meshloom.llm.server.metrics import Metrics
from meshloom.llm.server.protocol import Chat, Completion, Generation, Json
from meshloom.llm.server.replies import Reply
from meshloom.llm.server.served_model import ServedModel

_HEALTH = "/health"
_CLIENT_LEFT = 499
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    # Or nginx would collect the events.
    (b"x-accel-buffering", b"no"),
]


class Endpoints:
    def __init__(
        self, model: ServedModel, dispatcher: Dispatcher, access: Access, limits: Limits
    ) -> None:
        self._model, self._dispatcher, self._access = model, dispatcher, access
        self._limits, self._metrics = limits, Metrics(model.engine)
        # Schemas may be slow to compile, and must not take the threads of other requests.
        self._schema_threads = ThreadPoolExecutor(2, "schemas")
        self._description = {
            "id": model.name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "meshloom",
            "max_model_len": model.engine.context,
        }

    def application(self) -> Starlette:
        routes = [
            Route(_HEALTH, self._health),
            Route("/metrics", self._figures),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._one_model),
            Route("/v1/completions", partial(self._post, Completion), methods=["POST"]),
            Route("/v1/chat/completions", partial(self._post, Chat), methods=["POST"]),
        ]
        app = Starlette(
            routes=routes,
            middleware=[Middleware(lambda app: partial(self._guarded, app))],
            exception_handlers={HTTPException: _no_route},
        )
        app.router.redirect_slashes = False
        return app

    async def _guarded(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        """Checks the caller, and tells it of any failure, in a stream as its last event."""
        status, headers = None, Request(scope).headers

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            self._access.check_caller(headers)
            if scope["path"] != _HEALTH:
                self._access.check_key(headers)
            await app(scope, receive, noting)
        except ClientDisconnect:
            status = _CLIENT_LEFT
        except Exception as cause:
            error = for_client(cause)
            if status is None:
                await JSONResponse(error.body(), error.status, error.headers)(scope, receive, send)
            else:
                await send({"type": "http.response.body", "body": _events([error.body()])})
            status = error.status
        route = scope["route"].path if "route" in scope else "other"
        self._metrics.responses.labels(route, status).inc()

    async def _health(self, _: Request) -> Response:
        self._dispatcher.check()
        return JSONResponse({"status": "ok"})

    async def _figures(self, _: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _models(self, _: Request) -> Response:
        return JSONResponse({"object": "list", "data": [self._description]})

    async def _one_model(self, request: Request) -> Response:
        self._model.check_name(request.path_params["name"])
        return JSONResponse(self._description)

    async def _post(self, kind: type[Generation], request: Request) -> ASGIApp:
        arrival = time.perf_counter()
        asked = kind.parse(await self._body(request))
        self._model.check_name(asked.model)
        return partial(self._answer, asked, arrival)

    async def _body(self, request: Request) -> bytes:
        # A page can post a form or plain text without asking first, but not JSON.
        kind = request.headers.get("content-type", "").partition(";")[0]
        if kind.strip().lower() != "application/json":
            raise ApiError('send the header "Content-Type: application/json"', status=415)
        body, most = bytearray(), self._limits.body_bytes
        too_large = ApiError(f"the body has more than {most} bytes", None, "body_too_large", 413)
        if int(request.headers.get("content-length", 0)) > most:
            raise too_large
        try:
            async with asyncio.timeout(self._limits.stall_seconds):
                async for part in request.stream():
                    body += part
                    if len(body) > most:
                        raise too_large
        except TimeoutError:
            raise ApiError("the body took too long to arrive", status=408) from None
        return bytes(body)

    async def _answer(
        self, asked: Generation, arrival: float, scope: Scope, receive: Receive, send: Send
    ) -> None:
        with ExitStack() as stack:
            stack.enter_context(self._dispatcher.places(asked.choices))
            threads = self._schema_threads if asked.has_schemas else None
            loop = asyncio.get_running_loop()
            reply = await loop.run_in_executor(threads, self._model.prepare, asked)
            jobs = [choice.job for choice in reply.choices]
            inbox = stack.enter_context(self._dispatcher.running(jobs))
            stack.callback(asyncio.create_task(_watch(receive, inbox)).cancel)
            batches = self._deltas(reply, inbox, arrival)
            if asked.stream:
                await _stream(reply, batches, send)
                return
            deltas = [delta async for batch in batches for delta in batch]
        await JSONResponse(reply.whole(deltas))(scope, receive, send)

    async def _deltas(self, reply: Reply, inbox: Inbox, start: float) -> AsyncIterator[list[Delta]]:
        """Each time, all that has come, so that a slow client gets fewer and larger writes."""
        running = {choice.request: choice for choice in reply.choices}
        times = [start] * len(running)
        while running:
            events = [await inbox.get(), *(inbox.get_nowait() for _ in range(inbox.qsize()))]
            deltas, now = [], time.perf_counter()
            for event in events:
                if isinstance(event, Exception):
                    raise event
                # The engine runs ahead of a stop text, which is only found here.
                if (choice := running.get(event.request)) is None:
                    continue
                metrics = self._metrics
                seconds = metrics.between_tokens if choice.is_started else metrics.first_token
                seconds.observe(now - times[choice.index])
                times[choice.index] = now
                if delta := choice.advance(event):
                    deltas.append(delta)
                if choice.is_done:
                    self._dispatcher.cancel(running.pop(event.request).request)
            if deltas:
                yield deltas


async def _watch(receive: Receive, inbox: Inbox) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    inbox.put_nowait(ClientDisconnect())


async def _stream(reply: Reply, batches: AsyncIterator[list[Delta]], send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    async for deltas in batches:
        body = _events(chain.from_iterable(map(reply.chunks, deltas)))
        await send({"type": "http.response.body", "body": body, "more_body": True})
    body = _events(reply.last_chunks()) + b"data: [DONE]\n\n"
    await send({"type": "http.response.body", "body": body})


def _events(chunks: Iterable[Json]) -> bytes:
    """In ASCII, since some clients also split lines at Unicode's separators."""
    return "".join(f"data: {_encode(chunk)}\n\n" for chunk in chunks).encode()


_encode = json.JSONEncoder(separators=(",", ":")).encode


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    reason = "there is no such endpoint" if error.status_code == 404 else error.detail.lower()
    refusal = ApiError(
        f"{request.method} {request.url.path:.100}: {reason}", status=error.status_code
    )
    return JSONResponse(refusal.body(), refusal.status, error.headers)
