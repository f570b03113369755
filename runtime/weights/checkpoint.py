"""Sources of weights: arrays in memory, checkpoints, and combinations of them."""

import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np

from meshloom.core.errors import Error, ModelError
from meshloom.core.file_kinds import mistaken_for
from meshloom.runtime.arrays import Array
from meshloom.runtime.weights.file_tensor import Contents
from meshloom.runtime.weights.safetensors_file import read_header
from meshloom.runtime.weights.stored import InMemory, Stored

INDEX = ".index.json"
_TORCH_SUFFIXES = ".bin", ".pt", ".pth", ".ckpt"
_SEARCHED = (
    *("model.safetensors", f"*.safetensors{INDEX}", "*.safetensors"),
    *("pytorch_model.bin", f"*.bin{INDEX}", "*.bin"),
)


@runtime_checkable
class Weights(Protocol):
    """Whole tensors by name."""

    @property
    def names(self) -> Collection[str]: ...

    def __getitem__(self, name: str) -> Stored:
        """Raises a `ModelError` that names the tensor, if it is listed but cannot be read."""


class Table:
    """A fault is raised only when its tensor is asked for, so that all can be listed together."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents

    @property
    def names(self) -> Collection[str]:
        return self._contents.keys()

    @property
    def entries(self) -> Contents:
        return self._contents

    def __getitem__(self, name: str) -> Stored:
        if isinstance(found := self._contents[name], str):
            raise ModelError(f'"{name}" {found}')
        return found


class ArrayWeights(Table):
    """Weights in the caller's memory. Workers copy their shards when a session opens."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        contents: dict[str, Stored | str] = {}
        for name, array in arrays.items():
            try:
                contents[name] = InMemory(np.asarray(array))
            except Error as error:
                contents[name] = f"cannot be used: {error}"
        super().__init__(contents)


class Checkpoint(Table):
    """A safetensors or PyTorch file, an index of several, or a folder with one of those.

    Opening it reads no values. `contents` has each tensor's type and shape, or its fault.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        file = _chosen(Path(path).expanduser().absolute())
        try:
            tensors = _read_index(file) if file.name.endswith(INDEX) else _read_file(file)
        except ModelError as error:
            raise ModelError(f"cannot read the checkpoint {path}: {error}") from None
        super().__init__(tensors)
        self.contents = {
            name: each if isinstance(each, str) else (each.dtype.name, each.shape)
            for name, each in sorted(tensors.items())
        }


def in_memory(stored: Stored) -> Array | None:
    """Its values, if having them costs no reading."""
    return stored.read() if isinstance(stored, InMemory) else None


class _Combined:
    def __init__(self, origins: Mapping[str, tuple[Weights, str]]) -> None:
        self._origins = origins

    @property
    def names(self) -> Collection[str]:
        return self._origins.keys()

    def __getitem__(self, name: str) -> Stored:
        source, own = self._origins[name]
        return source[own]


def combine(*sources: Weights, aliases: Mapping[str, str] | None = None) -> Weights:
    """The first source that has a name provides it.

    `aliases` maps a name in the program to the one to look for first in each source.
    """
    origins: dict[str, tuple[Weights, str]] = {}
    for source in reversed(sources):
        own = {name: (source, name) for name in source.names}
        origins |= own
        origins |= {name: own[other] for name, other in (aliases or {}).items() if other in own}
    return _Combined(origins)


def _chosen(path: Path) -> Path:
    if not path.is_dir():
        return path
    for pattern in _SEARCHED:
        # macOS leaves files such as ._model.safetensors on other file systems.
        found = sorted(file for file in path.glob(pattern) if not file.name.startswith("."))
        if len(found) > 1:
            names = ", ".join(file.name for file in found)
            raise ModelError(f"{path} has {names}, and no single index that says which to read")
        if found:
            return found[0]
    raise ModelError(f"{path} has no .safetensors file, and no .bin file")


def _read_file(file: Path) -> Contents:
    if (kind := mistaken_for(file)) is not None:
        raise ModelError(f"{file.name} {kind}")
    if file.suffix.lower() not in _TORCH_SUFFIXES:
        return read_header(file)
    from meshloom.runtime.weights.torch_file import read_torch_file

    return read_torch_file(file)


def _read_index(index: Path) -> Contents:
    """The index decides, where several files hold a name."""
    listed: dict[Path, list[str]] = {}
    try:
        for name, file in json.loads(index.read_bytes())["weight_map"].items():
            listed.setdefault(index.with_name(file), []).append(name)
    except OSError as error:
        raise ModelError(f"{index.name} cannot be read: {error.strerror}") from None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise ModelError(
            f"{index.name} is damaged: it must map tensors to files beside it"
        ) from None
    tensors: dict[str, Stored | str] = {}
    for file, names in listed.items():
        try:
            held, fault = _read_file(file), f"is missing from {file.name}, where the index puts it"
        except ModelError as error:
            held, fault = {}, f"cannot be read: {error}"
        tensors = {**held, **tensors, **{name: held.get(name, fault) for name in names}}
    return tensors
