"""Machine code on disk: a file for each module, which holds a checksum and then the object code."""

import hashlib
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from meshloom.runtime.atomic import write_file
from meshloom.runtime.cache_folder import cache_folder, warn_unusable

MAX_BYTES = 1 << 28

_CHECKSUM_BYTES = 32


class CodeCache:
    """`compiler` names all that decides the code besides its source."""

    def __init__(self, compiler: object) -> None:
        self._folder = cache_folder("code")
        self._compiler = ascii(compiler)

    def read(self, source: str) -> bytes | None:
        """Nothing if the entry is missing or damaged."""
        if self._folder is None:
            return None
        file = self._folder / self._name(source)
        try:
            data = file.read_bytes()
        except OSError:
            return None
        with suppress(OSError):
            os.utime(file)
        checksum, code = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
        return code if checksum == _checksum(file.name, code) else None

    def write(self, codes: Mapping[str, bytes]) -> None:
        """`codes` is by source."""
        if self._folder is None or not codes:
            return
        try:
            for source, code in codes.items():
                name = self._name(source)
                write_file(self._folder / name, _checksum(name, code) + code, durable=False)
        except OSError as error:
            warn_unusable(self._folder, error.strerror)
        _evict(self._folder)

    def _name(self, source: str) -> str:
        return hashlib.sha256(f"{self._compiler}\n{source}".encode()).hexdigest()


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


_SWEPT: set[Path] = set()


def _evict(folder: Path) -> None:
    """Keeps the entries that were used last, as far as they fit. A process looks only once."""
    if folder in _SWEPT:
        return
    _SWEPT.add(folder)
    found, total = [], 0
    for file in folder.glob("*"):
        with suppress(OSError):
            if re.fullmatch("[0-9a-f]{64}", file.name):
                status = file.stat()
                found.append((status.st_mtime_ns, status.st_size, file))
    for _, size, file in sorted(found, reverse=True):
        if (total := total + size) > MAX_BYTES:
            with suppress(OSError):
                file.unlink()
