"""Choosing the session in which a compiled program starts."""

from collections.abc import Sequence

from meshloom.core.errors import ExecutionError
from meshloom.runtime.session.options import SessionChoice, SessionOptions
from meshloom.runtime.session.session import Session


def choose_session(
    session: SessionChoice | Session, devices: Sequence[int] | None, timeout: float | None
) -> SessionOptions | Session:
    if not isinstance(session, Session):
        return SessionOptions.of(session, devices, timeout)
    if devices is not None or timeout is not None:
        raise ExecutionError("`devices` and `timeout` cannot change a session that is open")
    return session


def options_of(session: SessionChoice | Session) -> SessionOptions:
    return session.options if isinstance(session, Session) else SessionOptions.of(session)
