"""How a session starts its workers. Checking it imports nothing heavy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, TypeAlias

from meshloom.core.errors import ExecutionError
from meshloom.runtime.cores import MAX_THREADS

KINDS = ("thread", "process", "torchrun")

DEFAULT_TIMEOUT = 600.0

START_SECONDS = 600.0
"""Added to the timeout while workers import libraries, meet each other or read weights."""

# `poll` takes its wait as a 32-bit count of milliseconds.
_MAX_TIMEOUT = 1e6


@dataclass(frozen=True)
class SessionOptions:
    """The arguments of `Session`, apart from the mesh and the target. None is each default."""

    kind: str | None = None
    devices: tuple[int, ...] | None = None
    timeout: float | None = None
    backend: str | None = None
    threads: int | None = None

    @staticmethod
    def of(
        session: "SessionChoice",
        devices: Sequence[int] | None = None,
        timeout: float | None = None,
        backend: str | None = None,
        threads: int | None = None,
    ) -> "SessionOptions":
        """From a user's arguments, which it checks."""
        if not isinstance(session, SessionOptions):
            check_kind(session)
            session = SessionOptions(session)
        return SessionOptions(
            session.kind,
            session.devices if devices is None else _gpus(devices),
            session.timeout if timeout is None else _seconds(timeout),
            session.backend if backend is None else backend,
            session.threads if threads is None else _threads(threads),
        )


SessionChoice: TypeAlias = str | SessionOptions | None
"""A kind of session, perhaps with options."""


def check_kind(kind: object) -> None:
    if not isinstance(kind, SessionOptions) and kind not in (None, *KINDS):
        raise ExecutionError(f'there is no session "{kind}"; there are {", ".join(KINDS)}')


def is_count(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0


def _gpus(devices: object) -> tuple[int, ...]:
    if not (isinstance(devices, list | tuple | range) and devices and all(map(is_count, devices))):
        raise ExecutionError(f"devices: give GPUs by number, such as [2, 3], not {devices!r}")
    return tuple(map(int, devices))


def _threads(threads: Any) -> int:
    if not (is_count(threads) and 0 < threads <= MAX_THREADS):
        raise ExecutionError(f"threads: give a number from 1 to {MAX_THREADS}, not {threads!r}")
    return int(threads)


def _seconds(timeout: object) -> float:
    if not isinstance(timeout, Real) or math.isnan(timeout) or float(timeout) <= 0:
        raise ExecutionError(f"timeout: give a positive number of seconds, not {timeout!r}")
    return min(float(timeout), _MAX_TIMEOUT)
