"""Finding the tensors in a file that `torch.save` wrote.

PyTorch reads the pickle, with `weights_only`. The tensors' bytes are then located in the file, so
that a worker reads its slices as it does from safetensors, and without importing torch.
"""

import pickle
import re
import struct
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from meshloom.core.dtypes import DType
from meshloom.core.errors import ModelError
from meshloom.runtime.arrays import to_numpy
from meshloom.runtime.weights.file_tensor import Contents, File, FileTensor
from meshloom.runtime.weights.stored import InMemory, Stored, everything

_LOCAL_HEADER = struct.Struct("<26xHH")
"""What precedes a record in a zip file. It ends with the lengths of two fields that follow it."""

_MAX_DEPTH = 8


def read_torch_file(path: Path) -> Contents:
    """Nested dicts give names with dots. A file that cannot be mapped is read whole."""
    storages: list[torch.UntypedStorage] = []

    def noted(storage: torch.UntypedStorage, device: str) -> torch.UntypedStorage:
        storages.append(storage)
        return storage

    try:
        file, records = File.of(path, path.stat()), _records(path)
        loaded = torch.load(path, noted, weights_only=True, mmap=bool(records))  # type: ignore[arg-type]
    except FileNotFoundError:
        raise ModelError(f"{path.name} is missing") from None
    except Exception as error:
        raise ModelError(f"{path.name} {_fault(error)}") from None
    if not isinstance(loaded, Mapping):
        raise ModelError(f"{path.name} holds a {type(loaded).__name__}, and no state dict")
    origin = _origin(path, storages, records) if records else None
    return {name: _located(tensor, file, origin) for name, tensor in _tensors(loaded)}


def _fault(error: Exception) -> str:
    if isinstance(error, PermissionError | IsADirectoryError):
        return f"cannot be read: {error.strerror}"
    if isinstance(error, pickle.UnpicklingError) and (
        named := re.search(r"GLOBAL (\S+)", str(error))
    ):
        return (
            f"refers to {named[1]}, and nothing but tensors is unpickled; "
            "save the model's state_dict() alone"
        )
    return "is truncated or damaged, or is not a state dict from torch.save"


def _records(path: Path) -> dict[int, int]:
    """The length of each storage by its offset, if they lie in the file as they would in memory."""
    if not zipfile.is_zipfile(path):
        return {}
    records = {}
    with path.open("rb") as stream, zipfile.ZipFile(stream) as archive:
        for entry in archive.infolist():
            name = entry.filename.partition("/")[2]
            if name == "byteorder" and archive.read(entry) != b"little":
                return {}
            if name.startswith("data/") and entry.file_size:
                if entry.compress_type != zipfile.ZIP_STORED:
                    return {}
                stream.seek(entry.header_offset)
                skipped = sum(_LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size)))
                records[stream.tell() + skipped] = entry.file_size
    return records


def _origin(path: Path, storages: Sequence[torch.UntypedStorage], records: dict[int, int]) -> int:
    """The address at which PyTorch has mapped the file."""
    mapped = {each.data_ptr(): each.nbytes() for each in storages if each.nbytes()}
    origin = min(mapped, default=0) - min(records)
    if {address - origin: length for address, length in mapped.items()} != records:
        raise ModelError(f"{path.name} is damaged: its records are not its tensors' bytes")
    return origin


def _tensors(tree: Mapping[Any, Any], *path: str) -> Iterator[tuple[str, torch.Tensor]]:
    for key, value in tree.items():
        if isinstance(value, torch.Tensor):
            yield ".".join([*path, str(key)]), value
        elif isinstance(value, Mapping) and len(path) < _MAX_DEPTH:
            yield from _tensors(value, *path, str(key))


def _located(tensor: torch.Tensor, file: File, origin: int | None) -> Stored | str:
    if (dtype := DType.named(str(tensor.dtype))) is None:
        return f"has the element type {tensor.dtype}, which is not supported"
    if tensor.is_meta:
        return "was saved from the meta device, without values"
    if tensor.layout is not torch.strided or type(tensor.detach()) is not torch.Tensor:
        return "is not a plain, dense tensor"
    if origin is None or tensor.is_neg():
        return InMemory(to_numpy(tensor))
    strides = [stride * dtype.itemsize for stride in tensor.stride()]
    return FileTensor(file, tensor.data_ptr() - origin, strides, dtype, everything(tensor.shape))
