"""Keeping libraries quiet, and their failures short."""

import contextlib
import io
import logging
import textwrap
import traceback
import warnings
from collections.abc import Iterator

from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from meshloom.core.errors import Error, ModelError
from meshloom.frontends.pytorch.source import is_users

_MAX_CAUSE = 400


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    previous = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous)


@contextlib.contextmanager
def reported(problem: str) -> Iterator[None]:
    """Runs a library quietly, and turns whatever it raises into a `ModelError`."""
    try:
        with quiet():
            yield
    except Exception as error:
        raise ModelError(f"{problem}: {summary(error)}") from error


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """As `reported`, for tracing the model, whose own line is named."""
    try:
        # A failed export prints its partial graph.
        with quiet(), contextlib.redirect_stderr(io.StringIO()):
            yield
    except Error:
        raise
    except Exception as error:
        raise ModelError(f"cannot export the model: {summary(error)}{_place(error)}") from error


def summary(error: BaseException) -> str:
    if isinstance(error, GuardOnDataDependentSymNode):
        return "its control flow or a shape depends on the values in a tensor"
    paragraph = str(error).strip().partition("\n\n")[0]
    return f"{type(error).__name__}: {textwrap.shorten(paragraph, _MAX_CAUSE)}"


def _place(error: Exception) -> str:
    frames = [f for f in traceback.extract_tb(error.__traceback__) if is_users(f.filename)]
    return "".join(f"\n  at {f.filename}:{f.lineno}: {f.line}" for f in frames[-1:])
