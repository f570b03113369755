"""Conversions between element types, NumPy arrays and torch tensors."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import numpy.typing as npt

from meshloom.core.dtypes import DType
from meshloom.core.errors import ExecutionError
from meshloom.core.executable import ALIGNMENT

if TYPE_CHECKING:
    import torch

Array: TypeAlias = npt.NDArray[Any]

_TORCH_DTYPES = {f"torch.{dtype.library_name}": dtype for dtype in DType}


@cache
def numpy_dtype(dtype: DType) -> np.dtype[Any]:
    if dtype is not DType.BF16:
        return np.dtype(dtype.library_name)
    # Its import takes several times as long as all else that a worker needs to start.
    import ml_dtypes

    narrow: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return narrow


@cache
def dtype_of(dtype: np.dtype[Any]) -> DType:
    found = DType.named(dtype.name)
    if found is None or numpy_dtype(found) != dtype:
        raise _unsupported(dtype)
    return found


def address_of(array: Array) -> int:
    return array.ctypes.data


def aligned(nbytes: int, make: Callable[..., Array] = np.zeros) -> Array:
    """Bytes that start at a multiple of `ALIGNMENT`. From 4 MiB, NumPy asks for huge pages."""
    memory = make(nbytes + ALIGNMENT, np.uint8)
    start = -address_of(memory) % ALIGNMENT
    return memory[start : start + nbytes]


def to_numpy(value: torch.Tensor | npt.ArrayLike) -> Array:
    """The value as an array, which shares its memory where it can."""
    # Looking for a method rather than the class spares NumPy's users the import of torch.
    if not hasattr(value, "detach"):
        return np.asarray(value)
    import torch

    tensor = torch.as_tensor(value)
    dtype = _TORCH_DTYPES.get(str(tensor.dtype))
    if dtype is None:
        raise _unsupported(tensor.dtype)
    if tensor.is_meta:
        raise ExecutionError("a tensor on the meta device has no values")
    if tensor.layout is not torch.strided:
        raise ExecutionError(f"a tensor must be dense, not {tensor.layout}")
    # Unlike `Tensor.numpy`, DLPack leaves the caller's tensor resizable. NumPy has no bf16 for it.
    tensor = tensor.detach().cpu().resolve_neg()
    if dtype is DType.BF16:
        return np.from_dlpack(tensor.view(torch.int16)).view(numpy_dtype(dtype))
    return np.from_dlpack(tensor)


def to_torch(array: Array) -> torch.Tensor:
    """The array as a tensor, which shares its memory where it can."""
    import torch

    dtype = dtype_of(array.dtype)
    # torch has no read-only tensors, and counts strides in whole elements, forwards.
    strides = array.itemsize, *array.strides
    if not array.flags.writeable or min(strides) < 0 or math.gcd(*strides) != array.itemsize:
        array = np.array(array, order="C")
    if dtype is DType.BF16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _unsupported(dtype: object) -> ExecutionError:
    known = ", ".join(each.library_name for each in DType)
    return ExecutionError(f"the element type {dtype} is not supported; use one of {known}")
