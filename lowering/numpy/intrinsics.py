"""What generated NumPy code may call. A definition may use only those above it."""

import functools
import math
from typing import Any

import ml_dtypes  # noqa: F401
import numpy as np


def padded(array: Any, dim: int, start: int, count: int, step: int = 1) -> Any:
    """`count` elements from `start` along a dimension, with zeros for those outside."""
    before = (slice(None),) * dim
    if step > 1:
        array, start = array[*before, min(start % step, array.shape[dim]) :: step], start // step
    first, stop = max(start, 0), min(start + count, array.shape[dim])
    if stop - first == count:
        return array[*before, first:stop]
    result = np.zeros((*array.shape[:dim], count, *array.shape[dim + 1 :]), array.dtype)
    if first < stop:
        result[*before, first - start : stop - start] = array[*before, first:stop]
    return result


def clipped(array: Any, dim: int, start: int, count: int) -> Any:
    """A view of those of `count` elements from `start` that lie inside."""
    first, stop = (min(max(end, 0), array.shape[dim]) for end in (start, start + count))
    return array[*(slice(None),) * dim, first:stop]


def all_inside(array: Any, indices: Any) -> bool:
    for index, length in zip(indices, array.shape, strict=False):
        flat = np.asarray(index).ravel()
        # For a few values, Python is quicker than a call of NumPy.
        for value in flat.tolist() if flat.size < 32 else (flat.min(), flat.max()):
            if not 0 <= value < length:
                return False
    return True


def inside(array: Any, indices: Any) -> Any:
    mask = np.True_
    for index, length in zip(indices, array.shape, strict=False):
        mask = mask & (index >= 0) & (index < length)
    return mask


def gather(array: Any, *indices: Any) -> Any:
    """`array[indices]`, with zero where an index is outside."""
    if all_inside(array, indices):
        return array[indices]
    mask = inside(array, indices)
    result = np.zeros(mask.shape + array.shape[len(indices) :], array.dtype)
    result[mask] = array[tuple(np.broadcast_to(index, mask.shape)[mask] for index in indices)]
    return result


def scatter(array: Any, value: Any, *indices: Any) -> None:
    """`array[indices] = value`, dropping what falls outside."""
    if all_inside(array, indices):
        array[indices] = value
        return
    mask = inside(array, indices)
    value = np.broadcast_to(value, mask.shape + array.shape[len(indices) :])
    array[tuple(np.broadcast_to(index, mask.shape)[mask] for index in indices)] = value[mask]


def scatter_into(ufunc: Any, array: Any, value: Any, *indices: Any) -> None:
    """Like `scatter`, but combines each value with what is there."""
    mask = inside(array, indices)
    value = np.broadcast_to(value, mask.shape + array.shape[len(indices) :])
    places = tuple(np.broadcast_to(index, mask.shape)[mask] for index in indices)
    ufunc.at(array, places, value[mask])


def from_bf16(x: Any) -> Any:
    """On large arrays, twice as fast as `astype`."""
    bits = x.view(np.uint16).astype(np.uint32)
    bits <<= 16
    return bits.view(np.float32)


def contract(left: Any, right: Any, batch: int, summed: int) -> Any:
    """`[*batch, *rows, *summed]` by `[*batch, *summed, *columns]`, on BLAS."""
    lead, rows = left.shape[:batch], left.shape[batch : left.ndim - summed]
    depth, columns = math.prod(right.shape[batch : batch + summed]), right.shape[batch + summed :]
    left = left.reshape(*lead, math.prod(rows), depth)
    return (left @ right.reshape(*lead, depth, math.prod(columns))).reshape(lead + rows + columns)


@functools.cache
def erf_tables(dtype: Any) -> Any:
    """The function and its slope."""
    nodes = np.arange(6 * 1024 + 1) / 1024
    return np.array([list(map(math.erf, nodes)), np.exp(-(nodes**2)) * 2 / math.pi**0.5], dtype)


def erf_series(x: Any) -> Any:
    """A Taylor series around the nearest of 1,024 nodes a unit: within 1e-7, or 1e-15 in f64."""
    wide = np.asarray(x, np.float64 if x.dtype == np.float64 else np.float32)
    size = np.minimum(np.abs(wide), 6)
    nearest = np.rint(size * 1024)
    # The index of a NaN is arbitrary, and its distance keeps the result NaN.
    index, at = nearest.astype(np.intp), nearest / 1024
    value, slope = (table.take(index, mode="clip") for table in erf_tables(wide.dtype))
    h = size - at
    series = 1 - h * at
    if wide.dtype == np.float64:
        series += h * h * ((2 * at * at - 1) / 3 + h * at * (3 - 2 * at * at) / 6)
    return np.copysign(value + slope * h * series, wide).astype(x.dtype, copy=False)


def erf(x: Any) -> Any:
    """The series makes a dozen temporaries, which stay in cache for a part at a time."""
    if x.size <= (part := 1 << 14):
        return erf_series(x)
    flat, result = x.reshape(-1), np.empty(x.size, x.dtype)
    for start in range(0, x.size, part):
        span = slice(start, min(start + part, x.size))
        result[span] = erf_series(flat[span])
    return result.reshape(x.shape)
