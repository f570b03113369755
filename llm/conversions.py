"""Weights that a checkpoint holds in another form than the model, such as an expert at a time."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from meshloom.core.errors import ModelError
from meshloom.runtime.arrays import Array
from meshloom.runtime.weights import steps
from meshloom.runtime.weights.checkpoint import Table, Weights, combine
from meshloom.runtime.weights.stored import Stored


def converted(checkpoint: Weights, conversions: Mapping[str, Any]) -> Weights:
    """The checkpoint with these weights added. A worker still reads only its own shards."""

    def follow(conversion: Any) -> Stored:
        if isinstance(conversion, str):
            if conversion not in checkpoint.names:
                raise ModelError(f'"{conversion}" is missing')
            return checkpoint[conversion]
        step, inputs, options = conversion
        if step not in _STEPS:
            raise ModelError(f"transformers' conversion {step} is not supported")
        return _STEPS[step]([follow(each) for each in inputs], **options)

    made: dict[str, Stored | str] = {}
    for name, conversion in conversions.items():
        try:
            made[name] = follow(conversion)
        except ModelError as error:
            made[name] = f"cannot be made of the checkpoint's tensors: {error}"
    return combine(Table(made), checkpoint)


def _split(tensors: Sequence[Stored], sizes: list[int], part: int, axis: int) -> Stored:
    whole = steps.concatenate(tensors, axis)
    if whole.shape[axis] != sum(sizes):
        raise ModelError(f"{steps.describe(whole)} does not have parts of {sizes}")
    return steps.slice_([whole], sum(sizes[:part]), sum(sizes[: part + 1]), axis)


def _swap(tensors: Sequence[Stored], axes: list[int], unless: list[int] | None) -> Stored:
    shape = list(tensors[0].shape)
    swapped = dict(zip(axes, axes[::-1], strict=True))
    order = [swapped.get(axis, axis) for axis in range(len(shape))]
    return tensors[0] if shape == unless else steps.transpose(tensors, order)


def _deinterleave(tensors: Sequence[Stored], axis: int) -> Stored:
    """The even indices, and then the odd ones."""
    source = steps.concatenate(tensors, axis)

    def make() -> Array:
        indices = np.arange(source.shape[axis])
        return source.read().take(np.concatenate([indices[::2], indices[1::2]]), axis)

    return steps.Computed(make, source.shape, source.dtype)


_STEPS: dict[str, Callable[..., Stored]] = {
    "stack": steps.stack,
    "concatenate": steps.concatenate,
    "first": lambda tensors, count: steps.slice_(tensors, 0, count, 0),
    "split": _split,
    "swap": _swap,
    "deinterleave": _deinterleave,
}
