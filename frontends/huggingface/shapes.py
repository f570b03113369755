"""Running a model on the meta device without working out the same shapes in every layer."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_NAMES = "add", "sub", "mul", "div", "neg", "pow", "rsqrt", "mean", "matmul"
_REMEMBERED = {
    *(getattr(owner, name) for owner in (torch, Tensor) for name in _NAMES),
    *(torch.cat, functional.linear, functional.silu, functional.gelu, functional.layer_norm),
}
"""They make a new tensor, whose shape, strides and type follow from those of their operands, and
PyTorch finds those in Python.
"""


class Shapes:
    def __init__(self) -> None:
        self._results: dict[Hashable, Tensor] = {}

    def call(self, function: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> Any:
        is_new = function in _REMEMBERED and not kwargs.get("inplace") and "out" not in kwargs
        if not is_new or (operands := _described((args, *kwargs.items()))) is None:
            return function(*args, **kwargs)
        if (known := self._results.get((function, operands))) is None:
            known = function(*args, **kwargs)
            # It may be a number, or `NotImplemented`.
            if not (isinstance(known, Tensor) and known.is_meta):
                return known
            self._results[function, operands] = known
        return torch.empty_strided(known.shape, known.stride(), dtype=known.dtype, device="meta")


def _described(given: object) -> Hashable:
    """Nothing if it holds anything but plain values and tensors on the meta device."""
    if isinstance(given, tuple | list):
        items = tuple(map(_described, given))
        return None if None in items else items
    if isinstance(given, Tensor):
        return (given.shape, given.stride(), given.dtype) if given.is_meta else None
    return repr(given) if isinstance(given, int | float | str | None) else None
