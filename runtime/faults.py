"""Reporting a worker's exception to the caller."""

import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from meshloom.core.errors import Error, ExecutionError


class StoppedError(ExecutionError):
    """Native code was cut short, so what it was writing is incomplete."""


def fault(worker: int, activity: str, error: Exception) -> Error:
    """The error to raise for `error`. One that a user caused keeps its short message."""
    if isinstance(error, Error):
        return error
    trace = "".join(traceback.format_exception(error)).rstrip()
    return ExecutionError(f"worker {worker} failed {activity}:\n{trace}")


@contextmanager
def blame(worker: int, activity: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise fault(worker, activity, error) from None


def listed(numbers: Sequence[int], noun: str = "worker") -> str:
    return f"{noun}{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"


def headline(error: BaseException) -> str:
    """What later calls say of the failure that stopped the workers."""
    is_ours = isinstance(error, Error)
    return str(error).partition("\n")[0].rstrip(":") if is_ours else "a call was interrupted"
