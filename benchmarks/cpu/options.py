"""What every row of a run shares."""

import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

PEERS = {
    "eager": ("torch",),
    "torch.compile": ("torch",),
    "onnxruntime": ("onnxruntime", "onnx"),
    "llama.cpp": ("llama_cpp", "gguf"),
}
"""Each with the modules that it needs."""


@dataclass(frozen=True)
class Options:
    """`peers` are those that were asked for and are installed. `baseline` is another checkout."""

    threads: int
    peers: tuple[str, ...]
    rounds: int
    tiny: bool
    profile: bool
    cache: Path
    baseline: Path | None

    def available(self, peers: Iterable[str]) -> list[str]:
        return [peer for peer in peers if peer in self.peers]

    def length(self, full: int) -> int:
        """The size of an input's axis."""
        return min(full, 64) if self.tiny else full

    def width(self, full: int) -> int:
        """The size of a layer."""
        return full // 16 if self.tiny else full

    def cached(self, name: str, write: Callable[[Path], object]) -> Path:
        """A file or folder that is written once. An interrupted run leaves no part of it."""
        path = self.cache / ("tiny" if self.tiny else "full") / name
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                write(draft := Path(folder, name))
                draft.rename(path)
        return path
