"""What every row of a run shares: the device, the element type, the mesh and the peers."""

import gc
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias
from unittest.mock import patch

import torch

import meshloom as ml
from models import SHAPES, Shape

Figures: TypeAlias = dict[str, dict[str, float]]
"""A row's results: for each thing that it measures, its figures by name."""


@dataclass(frozen=True)
class Settings:
    """`tiny` shrinks every workload, to try the benchmark itself."""

    precision: str
    mesh: ml.Mesh
    peers: tuple[str, ...]
    runs: int
    tiny: bool
    tune: bool

    @property
    def dtype(self) -> torch.dtype:
        return {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}[self.precision]

    def shape(self, name: str) -> Shape:
        return SHAPES["tiny" if self.tiny else name]

    def count(self, full: int) -> int:
        """A number of rows, tokens or layers."""
        return max(full // 64, min(full, 2)) if self.tiny else full


ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")


def synchronize() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


@contextmanager
def empty_caches(*variables: str) -> Iterator[None]:
    """Points each of these environment variables at a new folder."""
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.dict(os.environ, {name: os.path.join(folder, name) for name in variables}),
    ):
        yield


def release_memory() -> None:
    """The largest model fits a GPU only if the one before it has left."""
    gc.collect()
    torch.cuda.empty_cache()
