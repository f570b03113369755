"""A load generator: clients that stream completions from a server on loopback, and time them.

It shares the cores with the server, so while tokens arrive it only notes their bytes and times.
"""

import asyncio
import json
import re
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

Json = dict[str, Any]

_EVENT = re.compile(rb"^data: (\{.*\})\n", re.MULTILINE)


@dataclass(frozen=True)
class Answer:
    """`times` are those of the chunks with a choice, in seconds since the request was sent."""

    choices: list[Json]
    times: list[float]
    usage: Json

    @property
    def text(self) -> str:
        return "".join(choice["text"] for choice in self.choices)


class _Recording(asyncio.Protocol):
    def __init__(self) -> None:
        self.start, self.parts = time.perf_counter(), list[tuple[float, bytes]]()
        self.has_ended = asyncio.Event()

    def data_received(self, data: bytes) -> None:
        self.parts.append((time.perf_counter() - self.start, data))

    def connection_lost(self, exc: Exception | None) -> None:
        self.has_ended.set()

    def answer(self) -> Answer:
        """The server ends a chunk of HTTP only after an event, so each event is a whole line."""
        whole = b"".join(data for _, data in self.parts)
        if b"data: [DONE]" not in whole:
            raise RuntimeError(f"a request failed: {whole[-400:].decode(errors='replace')}")
        ends = np.cumsum([len(data) for _, data in self.parts])
        *events, last = _EVENT.finditer(whole)
        times = [self.parts[np.searchsorted(ends, event.end())][0] for event in events]
        choices = [json.loads(event[1])["choices"][0] for event in events]
        return Answer(choices, times, json.loads(last[1])["usage"])


def run_clients(port: int, bodies: Sequence[Json], clients: int) -> tuple[float, list[Answer]]:
    """Each client sends the next body once its last is answered. Gives the seconds for them all."""
    waiting, recordings = iter(bodies), list[_Recording]()
    streaming = {"stream": True, "stream_options": {"include_usage": True}}

    async def client() -> None:
        for body in waiting:
            data = json.dumps(body | streaming)
            head = "Host: localhost\r\nConnection: close\r\nContent-Type: application/json"
            recordings.append(recording := _Recording())
            loop = asyncio.get_running_loop()
            transport, _ = await loop.create_connection(lambda: recording, "127.0.0.1", port)
            request = f"POST /v1/completions HTTP/1.1\r\n{head}\r\nContent-Length: {len(data)}"
            transport.write(f"{request}\r\n\r\n{data}".encode())
            await recording.has_ended.wait()

    async def all_clients() -> float:
        start = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(clients)))
        return time.perf_counter() - start

    return asyncio.run(all_clients()), [recording.answer() for recording in recordings]


def latencies(answers: Sequence[Answer]) -> str:
    def spread(seconds: Iterable[float]) -> str:
        median, worst = np.percentile(list(seconds), [50, 99]) * 1e3
        return f"{median:.1f} / {worst:.1f} ms"

    first = spread(answer.times[0] for answer in answers)
    gaps = spread(gap for answer in answers for gap in np.diff(answer.times))
    return f"p50 / p99: first token {first}, between tokens {gaps}"
