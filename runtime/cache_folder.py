"""The folder in which Meshloom keeps what it can make again."""

import os
import warnings
from pathlib import Path

VARIABLE = "MESHLOOM_CACHE_DIR"


def cache_root() -> Path | None:
    """The folder, made private to the user if it is new, or nothing if there is none to use."""
    given = os.environ.get(VARIABLE, "")
    if given.strip().lower() == "off":
        return None
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return _private(Path(os.path.expanduser(given or f"{home}/meshloom")))


def cache_folder(name: str) -> Path | None:
    """The same for the folder of one kind of entry."""
    root = cache_root()
    return root and _private(root / name)


def warn_unusable(folder: Path, reason: str | None) -> None:
    message = f"cannot use the cache in {folder}: {reason}; set {VARIABLE} to a folder, or to off"
    warnings.warn(message, stacklevel=2)


def _private(folder: Path) -> Path | None:
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError as error:
        warn_unusable(folder, error.strerror)
        return None
    # The cache holds code, which another user must not be able to put there.
    if os.name == "posix" and (status.st_uid not in (os.getuid(), 0) or status.st_mode & 0o002):
        warn_unusable(folder, "other users can write to it")
        return None
    return folder
