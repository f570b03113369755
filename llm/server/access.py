"""Who may call the server: its address, its key, and nothing from a web page."""

import hashlib
import hmac
import ipaddress
import re
import socket
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from meshloom.core.errors import ExecutionError
from meshloom.llm.server.errors import ApiError

KEY_VARIABLE = "MESHLOOM_API_KEY"
_HOST_HEADER = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+?)\.?)(?::[0-9]{1,5})?")


@dataclass(frozen=True)
class Address:
    """A name is resolved once, so the address that is judged is the one that is bound."""

    host: str
    family: socket.AddressFamily
    resolved: tuple[Any, ...]

    @staticmethod
    def of(host: str, port: int) -> "Address":
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise ExecutionError(f'--host: cannot resolve "{host}": {error}') from None
        # Of a name's addresses, IPv4 is the one that every client tries.
        family, *_, resolved = min(found, key=lambda each: each[0] != socket.AF_INET)
        return Address(host, family, resolved)

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.resolved[0]).is_loopback

    @contextmanager
    def bind(self) -> Iterator[socket.socket]:
        """The socket does not listen yet, so clients are refused until the server is ready."""
        with socket.socket(self.family, socket.SOCK_STREAM, socket.IPPROTO_TCP) as listener:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
            try:
                listener.bind(self.resolved)
            except OSError as error:
                place = f"{self.host} port {self.resolved[1]}"
                raise ExecutionError(f"cannot listen on {place}: {error.strerror}") from None
            yield listener


class Access:
    """`hosts` are further names by which clients reach the server."""

    def __init__(
        self,
        address: Address,
        key: str | None = None,
        hosts: Collection[str] = (),
        needs_no_key: bool = False,
    ) -> None:
        if key is not None and not re.fullmatch(r"[!-~]+", key):
            raise ExecutionError(
                "the API key must be printable ASCII without spaces, and not empty"
            )
        if key is not None and needs_no_key:
            raise ExecutionError(f"--no-api-key contradicts the key in --api-key or {KEY_VARIABLE}")
        if key is None and not (address.is_loopback or needs_no_key):
            raise ExecutionError(
                f"other machines can reach --host {address.host}, so give a key in {KEY_VARIABLE} "
                "or --api-key; to let anyone in, pass --no-api-key"
            )
        for name in (name for name in hosts if _host_in(name) is None):
            raise ExecutionError(f'--allow-host takes a name such as llm.example.com, not "{name}"')
        self._digest = None if key is None else _digest(key)
        self._is_loopback = address.is_loopback
        self._hosts = {_host_in(name) for name in ("localhost", address.host, *hosts)} - {None}

    def check_caller(self, headers: Mapping[str, str]) -> None:
        """A browser says so when a page makes a request. If the page has pointed its own name at
        this address, which is DNS rebinding, that name is in the Host header.
        """
        if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
            raise ApiError(
                "web pages may not call this server", code="forbidden_origin", status=403
            )
        if not self._is_own(_host_in(headers.get("host", ""))):
            message = "the Host header does not name this server; --allow-host adds a name"
            raise ApiError(message, code="forbidden_host", status=403)

    def check_key(self, headers: Mapping[str, str]) -> None:
        if self._digest is None:
            return
        scheme, _, given = headers.get("authorization", "").partition(" ")
        # Digests are equally long, so the time does not tell the key's length either.
        if (
            not hmac.compare_digest(_digest(given.strip()), self._digest)
            or scheme.lower() != "bearer"
        ):
            message = 'the API key is missing or wrong; send it as "Authorization: Bearer KEY"'
            raise ApiError(message, code="invalid_api_key", status=401)

    def _is_own(self, host: str | None) -> bool:
        if host in self._hosts:
            return True
        # No page can have an address as its name, unless it came from that address.
        with suppress(ValueError):
            return ipaddress.ip_address(host or "").is_loopback or not self._is_loopback
        return False


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def _host_in(header: str) -> str | None:
    """Without its port."""
    found = _HOST_HEADER.fullmatch(header.lower())
    return (found[1] or found[2]) if found else None
