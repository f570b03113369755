"""Finding the tensors in a safetensors file, and writing one a tensor at a time.

The format is an 8-byte length, a JSON header of that length, and the tensors' bytes. Reading it
here lets a worker take ranges with gaps, in any element type, without importing torch.
"""

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from meshloom.core.dtypes import DType
from meshloom.core.errors import ModelError
from meshloom.runtime.arrays import Array, dtype_of, numpy_dtype
from meshloom.runtime.weights.file_tensor import Contents, File, FileTensor
from meshloom.runtime.weights.stored import Stored

METADATA = "__metadata__"
"""The one name that no tensor can have."""

_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000
_SMALL_FLOATS = {"F8_E4M3": DType.I8, "F8_E8M0": DType.U8}


class SmallFloats(str):
    """The fault of a tensor of 8-bit floats, which mean nothing without their scales. What knows
    the checkpoint's scheme finds their bytes here.
    """

    code: str
    raw: Stored

    @staticmethod
    def of(fault: str, code: str, raw: Stored) -> "SmallFloats":
        made = SmallFloats(fault)
        made.code, made.raw = code, raw
        return made


def read_header(path: Path) -> Contents:
    try:
        with path.open("rb") as stream:
            file = File.of(path, os.fstat(stream.fileno()))
            length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
            start = _LENGTH_BYTES + length
            if length > _MAX_HEADER_BYTES:
                raise ValueError("the header's length is absurd")
            if start > file.size:
                raise ModelError(f"{path.name} is truncated: it ends within its header")
            header = json.loads(stream.read(length))
        header.pop(METADATA, None)
        return {name: _parse(file, start, entry) for name, entry in header.items()}
    except FileNotFoundError:
        raise ModelError(f"{path.name} is missing") from None
    except OSError as error:
        raise ModelError(f"{path.name} cannot be read: {error.strerror}") from None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise ModelError(f"{path.name} is damaged: it has no valid safetensors header") from None


def file_chunks(
    tensors: Mapping[str, tuple[tuple[int, ...], DType]], arrays: Iterable[Array]
) -> Iterator[bytes | memoryview]:
    """A file's bytes, from each tensor's shape and type, and their values in the same order."""
    entries, end = {}, 0
    for name, (shape, dtype) in tensors.items():
        start, end = end, end + math.prod(shape) * dtype.itemsize
        entries[name] = {"dtype": dtype.name, "shape": shape, "data_offsets": (start, end)}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % _LENGTH_BYTES)
    yield len(header).to_bytes(_LENGTH_BYTES, "little") + header
    remaining = iter(arrays)
    for shape, dtype in tensors.values():
        array = next(remaining)
        assert (array.shape, array.dtype) == (shape, numpy_dtype(dtype))
        yield array.ravel().view(np.uint8).data
        del array  # Before the next is made.


def array_chunks(arrays: Mapping[str, Array]) -> Iterator[bytes | memoryview]:
    """The file that `read_arrays` reads, for tensors that are small enough to hold at once."""
    tensors = {name: (array.shape, dtype_of(array.dtype)) for name, array in arrays.items()}
    return file_chunks(tensors, arrays.values())


def read_arrays(path: Path) -> dict[str, Array]:
    arrays = {}
    for name, found in read_header(path).items():
        if isinstance(found, str):
            raise ModelError(f'"{name}" {found}')
        arrays[name] = found.read()
    return arrays


def _parse(file: File, start: int, entry: dict[str, Any]) -> Stored | str:
    first, last = entry["data_offsets"]
    shape, code = tuple(entry["shape"]), entry["dtype"]
    if not all(type(number) is int and 0 <= number < 1 << 63 for number in (first, last, *shape)):
        raise ValueError("a size is not a count")
    if start + last > file.size:
        return f"is truncated: {file.path.name} ends {start + last - file.size:,} bytes short of it"
    dtype = _SMALL_FLOATS.get(code) or DType.__members__.get(code)
    unsupported = f"has the element type {code}, which is not supported"
    if dtype is None:
        return unsupported
    if last - first != math.prod(shape) * dtype.itemsize:
        return f"is damaged: its bytes in {file.path.name} do not match its shape"
    tensor = FileTensor.dense(file, start + first, shape, dtype)
    return SmallFloats.of(unsupported, code, tensor) if code in _SMALL_FLOATS else tensor
