"""Files that are often taken for a model's weights or config."""

from contextlib import suppress
from pathlib import Path

GGUF = "is a GGUF file, which Meshloom does not read; use the model's safetensors checkpoint"

_STARTS = {
    b"GGUF": GGUF,
    b"version https://git-lfs": "is a Git LFS pointer, not the file itself; run `git lfs pull`",
}

VOCABULARIES = ("tokenizer.json", "vocab.*", "*.model", "*.tiktoken")
"""Globs of the files that hold a tokenizer's words."""


def mistaken_for(file: Path) -> str | None:
    """A phrase to follow the file's name, if it is one of these."""
    with suppress(OSError), file.open("rb") as stream:
        first = stream.read(max(map(len, _STARTS)))
        return next((kind for start, kind in _STARTS.items() if first.startswith(start)), None)
    return None
