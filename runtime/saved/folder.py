"""A folder of files with checksums, which a manifest makes current all at once.

Each file has the start of its checksum in its name, so a new copy never overwrites a different old
one. Replacing the manifest is the one step that changes what the folder holds.
"""

import hashlib
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, TypeAlias, get_args

from meshloom.core.errors import ModelError
from meshloom.runtime.atomic import DRAFT, write_chunks, write_file

FORMAT = 2
"""Format 2 added kernels in LLVM IR. It reads all of format 1 as that was written."""
MANIFEST = "manifest.json"

Part: TypeAlias = Literal[
    "program.json",
    "module.mlir",
    "kernels.py",
    "kernels.ll",
    "weights.safetensors",
    "defaults.safetensors",
    "tokenizer.json",
    "model.json",
    "training.json",
    "forward.mlir",
]
Chunks: TypeAlias = Iterable[bytes | memoryview]

_FILE = re.compile(r"([a-z]+[0-9]*)-[0-9a-f]{16}(\.[a-z]+)")
_SHARD = re.compile(r"worker([0-9]{1,9})-[0-9a-f]{16}\.safetensors")


def is_saved(folder: Path) -> bool:
    """Whether Meshloom wrote it, in any format, however much of it is damaged."""
    try:
        return any(_part(file.name) for file in folder.iterdir()) or bool(_manifest(folder))
    except (OSError, ModelError):
        return False


def read_folder(folder: Path) -> dict[str, Path]:
    return verified(folder, checksums_in(folder))


def worker_of(name: str) -> int | None:
    """Whose file of weights this is."""
    return int(match[1]) if (match := _SHARD.fullmatch(name)) else None


def verified(folder: Path, checksums: Mapping[str, str]) -> dict[str, Path]:
    """The file of each part. Raises one error that names every file that is not as it was saved."""
    problems = filter(None, (_problem(folder / name, each) for name, each in checksums.items()))
    if found := list(problems):
        raise ModelError("\n  ".join([f"the saved program {folder} is damaged:", *found]))
    return {part: folder / name for name in checksums if (part := _part(name))}


def check_destination(folder: Path) -> None:
    """Raises unless it is new, empty, a saved program, or what an unfinished save left."""
    if folder.exists() and not folder.is_dir():
        raise ModelError(f"cannot save to {folder}: it is a file")
    try:
        if folder.exists() and not all(_is_ours(file.name) for file in folder.iterdir()):
            checksums_in(folder)
    except OSError as error:
        raise ModelError(f"cannot save to {folder}: {error.strerror}") from None
    except ModelError as error:
        raise ModelError(f"{error}\n  it is left as it is; save to another folder") from None


def write_folder(folder: Path, parts: Mapping[Part, Chunks], shards: Sequence[Chunks] = ()) -> None:
    """Replaces the folder's manifest, parts and shards, and no other file. Raises `OSError`."""
    named = [*parts.items(), *((f"worker{n}.safetensors", each) for n, each in enumerate(shards))]
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    with _alone_in(folder):
        try:
            files = dict(_write_part(folder, part, chunks) for part, chunks in named)
            manifest = {"format": FORMAT, "meshloom": version("meshloom"), "files": files}
            _flush(folder)
            write_file(folder / MANIFEST, f"{json.dumps(manifest, indent=2)}\n".encode())
            _flush(folder)
        finally:
            _sweep(folder)
            if is_new:
                with suppress(OSError):  # Unless the save failed, the folder is not empty.
                    folder.rmdir()


def _part(name: str) -> str | None:
    match = _FILE.fullmatch(name)
    return match[1] + match[2] if match and match[1] + match[2] in get_args(Part) else None


def _is_ours(name: str) -> bool:
    return bool(_part(name) or _SHARD.fullmatch(name) or DRAFT.fullmatch(name))


def _manifest(folder: Path) -> dict[str, Any]:
    file = folder / MANIFEST
    try:
        manifest = json.loads(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        reason = f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
        raise ModelError(f"{folder} is not a saved program: {reason}") from None
    except OSError as error:
        raise ModelError(f"cannot read {file}: {error.strerror}") from None
    except (ValueError, RecursionError):
        raise ModelError(f"{file} is damaged: it is not JSON") from None
    if not (isinstance(manifest, dict) and "meshloom" in manifest):
        raise ModelError(f"{folder} is not a saved program: its {MANIFEST} is not Meshloom's")
    return manifest


def checksums_in(folder: Path) -> dict[str, str]:
    manifest = _manifest(folder)
    number, files = manifest.get("format"), manifest.get("files")
    if type(number) is int and number > FORMAT:
        raise ModelError(
            f"{folder} is in format {number}, and this Meshloom reads up to format {FORMAT}; "
            f"it was saved by Meshloom {manifest['meshloom']}, so upgrade to that"
        )
    is_known = number in range(1, FORMAT + 1)
    if not is_known or not isinstance(files, dict) or not all(map(_FILE.fullmatch, files)):
        raise ModelError(f"{folder / MANIFEST} is damaged: it needs a format, and files beside it")
    return files


def _problem(file: Path, checksum: str) -> str | None:
    try:
        with file.open("rb") as stream:
            found = hashlib.file_digest(stream, "sha256").hexdigest()
    except FileNotFoundError:
        return f"{file.name} is missing"
    except OSError as error:
        return f"{file.name} cannot be read: {error.strerror}"
    return None if found == checksum else f"{file.name} does not match its checksum in {MANIFEST}"


def _write_part(folder: Path, part: str, chunks: Chunks) -> tuple[str, str]:
    digest = hashlib.sha256()

    def hashed(chunk: bytes | memoryview) -> bytes | memoryview:
        digest.update(chunk)
        return chunk

    def name() -> str:
        return part.replace(".", f"-{digest.hexdigest()[:16]}.")

    write_chunks(folder, map(hashed, chunks), name)
    return name(), digest.hexdigest()


def _sweep(folder: Path) -> None:
    """Removes the files of earlier copies and of unfinished saves."""
    # If a manifest is there but cannot be read, nothing is known to be spare.
    with suppress(OSError, ModelError):
        current = checksums_in(folder) if (folder / MANIFEST).exists() else {}
        for file in folder.iterdir():
            if _is_ours(file.name) and file.name not in current:
                file.unlink()


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """Waits for other writers, whose new files a sweep would take for spare ones."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # Some network file systems cannot lock a folder.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _flush(folder: Path) -> None:
    """Puts the folder's entries on the disk, where the system can do that."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
