"""Writing a file so that a reader finds the old contents or the new, never a part."""

import os
import re
import secrets
from collections.abc import Callable, Iterable
from pathlib import Path

DRAFT = re.compile(r"\.meshloom-[0-9a-f]{16}\.partial")
"""The name of a file that is being written, or whose writer was killed."""


def write_chunks(
    folder: Path,
    chunks: Iterable[bytes | memoryview],
    name: Callable[[], str],
    durable: bool = True,
) -> None:
    """`name` is asked once all chunks are written. Raises `OSError`.

    Unless it is `durable`, a power cut may leave the file damaged.
    """
    draft = folder / f".meshloom-{secrets.token_hex(8)}.partial"
    try:
        with draft.open("xb") as file:
            file.writelines(chunks)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(folder / name())
    finally:
        draft.unlink(missing_ok=True)


def write_file(path: Path, data: bytes, durable: bool = True) -> None:
    write_chunks(path.parent, [data], lambda: path.name, durable)
