"""The errors that a user can cause."""

from collections.abc import Iterable
from difflib import get_close_matches


class Error(Exception):
    """The base of every failure that a user can cause. Its message stands without a traceback."""


class ModelError(Error):
    """The model cannot be found, read or imported."""


class ShardingError(Error):
    """A mesh or a placement is malformed, does not fit, or is not supported."""


class CompileError(Error):
    """The IR or an option is invalid."""


class ExecutionError(Error):
    """A call was refused, or a worker failed."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """A line to append to a message about `name`, or nothing if no known name is near it."""
    near = get_close_matches(name, list(known), n=1)
    return f'\n  did you mean "{near[0]}"?' if near else ""
