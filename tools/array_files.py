"""A program's inputs from .npy files, and its outputs as an .npz file.

Those formats have no bf16, so f32 stands for it.
"""

import io
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import Any
from zipfile import BadZipFile

import numpy as np
from numpy.lib.npyio import NpzFile

from meshloom.core.convention import ByInput
from meshloom.core.dtypes import DType
from meshloom.core.errors import ExecutionError, suggestion
from meshloom.core.executable import Executable
from meshloom.runtime.arrays import Array, numpy_dtype
from meshloom.runtime.atomic import write_file
from meshloom.runtime.session.signature import bind_inputs, check_types
from meshloom.runtime.weights.steps import convert


def read_inputs(
    executable: Executable, files: Mapping[str, str], others: Sequence[Array] = ()
) -> list[Array]:
    """Refuses inputs that do not fit, before any time goes into loading the weights.

    `others` has a value for every input, for those that have no file.
    """
    names = [port.name for port in executable.inputs]
    for name in sorted(files.keys() - names):
        near = suggestion(name, names)
        raise ExecutionError(f'there is no input "{name}"; it takes ({", ".join(names)}){near}')
    if missing := [f"--input {name}=FILE" for name in names if name not in files and not others]:
        raise ExecutionError(f"the program needs {' '.join(missing)}")
    arrays = [
        _read(Path(files[port.name]).expanduser(), executable.tensors[port.tensor].dtype)
        if port.name in files
        else others[position]
        for position, port in enumerate(executable.inputs)
    ]
    check_types(executable, arrays)
    bind_inputs(executable, [array.shape for array in arrays])
    return arrays


def read_examples(files: Mapping[str, str]) -> dict[str, Array]:
    return {name: _read(Path(file).expanduser(), None) for name, file in files.items()}


def read_call(file: str) -> ByInput:
    """From what `numpy.savez` wrote, with each input under its name."""
    path = Path(file).expanduser()
    try:
        with path.open("rb") as stream, NpzFile(stream) as arrays:
            return ByInput({name: np.asarray(arrays[name]) for name in arrays})
    except OSError as error:
        raise ExecutionError(f"cannot read {path}: {error.strerror or error}") from None
    except (BadZipFile, ValueError, TokenError, EOFError, zlib.error) as error:
        raise ExecutionError(f"{path} is not what numpy.savez writes: {error}") from None


def _read(path: Path, wanted: DType | None) -> Array:
    try:
        with path.open("rb") as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
        array = array.astype(array.dtype.newbyteorder("="), copy=False)
        is_stand_in = wanted is DType.BF16 and array.dtype == np.float32
        return convert(array, DType.BF16) if is_stand_in else array
    except OSError as error:
        raise ExecutionError(f"cannot read {path}: {error.strerror or error}") from None
    except OverflowError as error:
        raise ExecutionError(f"{path} {error}") from None
    except (ValueError, TokenError, MemoryError) as error:
        raise ExecutionError(f"{path} is not an array that numpy.save wrote: {error}") from None


def write_outputs(path: str, outputs: Sequence[Array]) -> None:
    names = ["output"] if len(outputs) == 1 else [f"output.{n}" for n in range(len(outputs))]
    arrays: dict[str, Any] = {
        name: array.astype(np.float32) if array.dtype == numpy_dtype(DType.BF16) else array
        for name, array in zip(names, outputs, strict=True)
    }
    np.savez(buffer := io.BytesIO(), **arrays)
    target = Path(path)
    try:
        # Replacing a device or a pipe, such as /dev/null, would destroy it.
        if target.exists() and not target.is_file():
            target.write_bytes(buffer.getvalue())
        else:
            write_file(target.resolve(), buffer.getvalue())
    except OSError as error:
        raise ExecutionError(f"cannot write {path}: {error.strerror}") from None
