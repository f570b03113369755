"""The disk cache: compiled programs, as saved programs without the model's weights."""

import hashlib
import os
import re
import shutil
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from glob import glob
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import TypeVar

from meshloom.driver.pass_manager.context import PassContext
from meshloom.runtime.cache_folder import cache_folder, warn_unusable
from meshloom.runtime.saved.folder import Chunks, Part, read_folder, write_folder

T = TypeVar("T")

MAX_BYTES = 1 << 30

_PACKAGES = (
    "",
    ".core",
    ".dialects",
    ".driver",
    ".frontends",
    ".llm",
    ".lowering",
    ".passes",
    ".runtime",
)
_LIBRARIES = ("xdsl", "numpy", "ml_dtypes", "triton", "torch", "transformers", "tokenizers")


def cached(
    subject: tuple[object, ...],
    make: Callable[[], T],
    write: Callable[[T], Mapping[Part, Chunks]],
    read: Callable[[Mapping[str, Path]], T],
) -> T:
    """What `make` gives, which depends only on the `repr` of `subject`, on the pass context, and
    on `_circumstances`.
    """
    if (steering := PassContext.current().key) is None:
        return make()
    if (entries := cache_folder("programs")) is None:
        return make()
    circumstances = _circumstances()
    entry = entries / key_of((subject, steering))
    # Whatever is wrong with an entry, making it again mends it.
    with suppress(Exception):
        found = read(read_folder(entry))
        with suppress(OSError):
            os.utime(entry)
        return found
    made = make()
    # Source that was edited since its import is not the source that has run.
    if _source() == _SOURCE and circumstances == _circumstances():
        try:
            write_folder(entry, write(made))
        except OSError as error:
            warn_unusable(entries, error.strerror)
        _evict(entries)
    return made


def key_of(subject: tuple[object, ...]) -> str:
    return hashlib.sha256(ascii((subject, _circumstances())).encode()).hexdigest()


def _circumstances() -> dict[str, object]:
    """All that can change a compilation besides its arguments."""
    return {
        "source": _SOURCE,
        "python": sys.version,
        "libraries": {name: _version(name) for name in _LIBRARIES},
    }


def _source() -> str:
    digest = hashlib.sha256()
    for package in _PACKAGES:
        spec = find_spec(f"meshloom{package}")
        assert spec is not None and spec.origin is not None
        # With pathlib this takes twice as long, and a compilation does it for each entry.
        folder, files = os.path.dirname(spec.origin), "**/*.py" if package else "*.py"
        for name in sorted(glob(files, root_dir=folder, recursive=True)):
            with suppress(OSError), open(os.path.join(folder, name), "rb") as file:
                text = file.read()
                digest.update(ascii((package, name, len(text))).encode() + text)
    return digest.hexdigest()


_SOURCE = _source()


def _version(library: str) -> str | None:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return None


def _evict(entries: Path) -> None:
    """Keeps the entries that were used last, as far as they fit."""
    found = []
    for entry in entries.glob("*"):
        with suppress(OSError):
            if re.fullmatch("[0-9a-f]{64}", entry.name):
                size = sum(file.stat().st_size for file in entry.iterdir())
                found.append((entry.stat().st_mtime_ns, size, entry))
    total = 0
    for _, size, entry in sorted(found, reverse=True):
        if (total := total + size) > MAX_BYTES:
            shutil.rmtree(entry, ignore_errors=True)
