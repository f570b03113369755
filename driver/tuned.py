"""The tilings that searches have picked, kept in the cache's folder for later compilations."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from meshloom.core.targets import Target
from meshloom.driver.cache import key_of
from meshloom.runtime.atomic import write_file
from meshloom.runtime.cache_folder import cache_root, warn_unusable

Picks: TypeAlias = tuple[tuple[str, int], ...]
"""For each choice of a schedule, by its name, the position of a tiling in its list."""


def _file(target: Target) -> Path | None:
    """A position means nothing to another version of the compiler, and the interpreter's times
    mean nothing to the GPU that it stands in for, so each has its own file.
    """
    root = cache_root()
    return root and root / f"tuned-{key_of(('tuned', target))[:32]}.json"


def recall(target: Target) -> Picks:
    """Every tiling is right, so a file that cannot be read costs only speed."""
    with suppress(OSError, ValueError, OverflowError, TypeError, AttributeError):
        if file := _file(target):
            found = json.loads(file.read_bytes())
            return tuple(sorted((name, abs(int(pick))) for name, pick in found.items()))
    return ()


def remember(target: Target, picks: Mapping[str, int]) -> None:
    if file := _file(target):
        try:
            write_file(file, json.dumps({**dict(recall(target)), **picks}, indent=0).encode())
        except OSError as error:
            warn_unusable(file.parent, error.strerror)
