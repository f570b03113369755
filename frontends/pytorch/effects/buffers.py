"""Buffers to which a call assigns new tensors, where a program can only write into the old ones."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import permutations
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _global_buffer_registration_hooks
from torch.utils import _pytree as pytree

from meshloom.core.errors import ModelError


class Buffer(NamedTuple):
    path: str
    table: dict[str, Tensor | None]
    name: str
    tensor: Tensor
    version: int

    @property
    def current(self) -> Tensor | None:
        return self.table.get(self.name)

    @property
    def is_written(self) -> bool:
        return self.tensor._version != self.version


def buffers_of(model: nn.Module) -> list[Buffer]:
    return [
        Buffer(f"{path}.{name}".lstrip("."), module._buffers, name, tensor, tensor._version)
        for path, module in model.named_modules()
        for name, tensor in module._buffers.items()
        if tensor is not None
    ]


@contextmanager
def own_assignments() -> Iterator[None]:
    """Export follows assignments by a hook, which knows a buffer by the last part of its name."""
    hooks = _global_buffer_registration_hooks
    kept = {key: hook for key, hook in hooks.items() if not hook.__module__.startswith("torch.")}
    with patch.dict(hooks, kept, clear=True):
        yield


def write_back(buffers: list[Buffer], results: Any) -> Any:
    """Turns each assignment that keeps a buffer's type and shape into a write. Gives the call's
    results, which keep their values.
    """
    assigned = [
        (each, new)
        for each in buffers
        if (new := each.current) is not None and new is not each.tensor and _fits(new, each.tensor)
    ]
    if not assigned:
        return results
    _refuse_sharing(buffers, {each.path for each, _ in assigned})
    results = pytree.tree_map_only(Tensor, torch.clone, results)
    for each, new in [(each, new.clone()) for each, new in assigned]:
        each.table[each.name] = each.tensor
        each.tensor.copy_(new)
    return results


def _fits(new: Tensor, old: Tensor) -> bool:
    is_static = all(isinstance(size, int) for size in new.shape)
    return is_static and (new.dtype, new.shape) == (old.dtype, old.shape)


def _refuse_sharing(buffers: list[Buffer], assigned: set[str]) -> None:
    """Each buffer has memory of its own, and two names for one buffer stay so."""
    for first, second in permutations(buffers, 2):
        if first.path not in assigned or first.current is None or second.current is None:
            continue
        if first.tensor is second.tensor:
            is_wrong = first.current is not second.current
        else:
            is_shared = first.current.untyped_storage() is second.current.untyped_storage()
            is_wrong = is_shared and (first.is_written or second.is_written)
        if is_wrong:
            raise ModelError(
                f'assigning to the buffer "{first.path}" changes whether it shares memory with '
                f'"{second.path}"; assign a clone, or write into it with copy_()'
            )
