"""The `numpy` target in the checking mode. NumPy would clamp a slice, and wrap a negative index."""

from collections.abc import Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from meshloom.core.executable import KernelCode
from meshloom.runtime.arrays import Array
from meshloom.runtime.targets.device import POISON, Action
from meshloom.runtime.targets.numpy_device import CpuDevice
from meshloom.runtime.targets.source import define


def _is_inside(entry: Any, length: int) -> bool:
    if not isinstance(entry, slice):
        index = np.asarray(entry)
        return bool(((index >= 0) & (index < length)).all())
    if (step := entry.step or 1) < 0:
        return True
    wanted = range(entry.start or 0, length if entry.stop is None else entry.stop, step)
    return wanted == range(length)[entry]


def _check(shape: tuple[int, ...], subscript: Any) -> None:
    entries = subscript if isinstance(subscript, tuple) else (subscript,)
    lengths = iter(shape)
    for entry in (each for each in entries if each is not None):
        if entry is ... or getattr(entry, "dtype", None) == np.bool_:
            return
        if not _is_inside(entry, length := next(lengths)):
            raise IndexError(f"memory check: {entry} is outside a dimension of {length}")


class _Guarded(np.ndarray[Any, Any]):
    """An array that checks each subscript. So do its views, and nothing computed from it."""

    def __getitem__(self, subscript: Any) -> Any:
        _check(self.shape, subscript)
        return super().__getitem__(subscript)

    def __setitem__(self, subscript: Any, value: Any) -> None:
        _check(self.shape, subscript)
        super().__setitem__(subscript, value)

    def __array_wrap__(self, array: Any, context: Any = None, scalar: bool = False, /) -> Any:
        plain = np.asarray(array)
        return plain[()] if plain.ndim == 0 else plain


def _poisoned(shape: Any, dtype: Any) -> _Guarded:
    scratch = np.empty(shape, dtype)
    scratch.reshape(-1).view(np.uint8).fill(POISON)
    return scratch.view(_Guarded)


@cache
def _define(name: str, source: str) -> Any:
    function = define(name, source)
    function.__globals__["np"] = SimpleNamespace(**{**vars(np), "empty": _poisoned})
    return function


class CheckedCpuDevice(CpuDevice):
    def bind(
        self, kernel: KernelCode, buffers: Sequence[Array], sizes: Sequence[int], programs: int
    ) -> Action:
        function = _define(kernel.name, kernel.source)
        return lambda: function(*(each.view(_Guarded) for each in buffers), *sizes)
