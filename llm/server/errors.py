"""Failures as a client sees them, and as the log does."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from meshloom.core.errors import Error

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class ApiError(Error):
    """`param` is the field of the request that is at fault."""

    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(f"{param}: {message}" if param else message)
        self.param, self.code, self.status = param, code, status
        self.headers = _HEADERS.get(status, {})

    def body(self) -> dict[str, Any]:
        usual = "invalid_request_error" if self.status < 500 else "server_error"
        kind = _TYPES.get(self.status, usual)
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }


def for_client(error: Exception) -> ApiError:
    """Logs a fault of the server's own, without its message, which may quote a prompt."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, Error):
        return ApiError(str(error))
    frames, kind = "".join(traceback.format_tb(error.__traceback__)), type(error).__name__
    logging.getLogger("meshloom.server").error("a request failed with %s at\n%s", kind, frames)
    return ApiError(f"the server failed with {kind}; its log says where", status=500)


@contextmanager
def in_field(param: str) -> Iterator[None]:
    """Blames a field of the request for a refusal by the rest of Meshloom."""
    try:
        yield
    except ApiError:
        raise
    except Error as error:
        raise ApiError(str(error), param) from None
