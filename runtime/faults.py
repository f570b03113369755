"""Reporting a worker's exception to the caller."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from meshloom.core.errors import Error, ExecutionError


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
