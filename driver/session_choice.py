"""Choosing the session in which a compiled program starts."""

from collections.abc import Sequence

from meshloom.core.errors import ExecutionError
from meshloom.runtime.session.options import SessionChoice, SessionOptions
from meshloom.runtime.session.session import Session


def choose_session(
    session: SessionChoice | Session,
    devices: Sequence[int] | None,
    timeout: float | None,
    threads: int | None,
) -> SessionOptions | Session:
    if not isinstance(session, Session):
        return SessionOptions.of(session, devices, timeout, threads=threads)
    if any(each is not None for each in (devices, timeout, threads)):
        raise ExecutionError("`devices`, `timeout` and `threads` cannot change an open session")
    return session


def options_of(session: SessionChoice | Session) -> SessionOptions:
    return session.options if isinstance(session, Session) else SessionOptions.of(session)
