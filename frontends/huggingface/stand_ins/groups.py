"""Experts that take their rows in runs, whose lengths the model reads from a tensor.

`rows.split(counts.tolist())`, a linear layer for each part, and `torch.cat` of the results are one
grouped matmul. So no shape depends on the routing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn import functional

from meshloom.core.errors import ModelError
from meshloom.frontends.huggingface.stand_ins.experts import routed

_DATA_DEPENDENT = "its control flow or a shape depends on the values in a tensor"


class _Counts(Sequence[int]):
    """What `tolist` gives. Any use but to split by it reads the values after all."""

    def __init__(self, tensor: Tensor, read: Callable[[], list[int]]) -> None:
        self.tensor, self._read = tensor, cache(read)

    def __len__(self) -> int:
        return len(self.tensor)

    def __getitem__(self, index: Any) -> Any:
        return self._read()[index]


@dataclass(frozen=True, eq=False)
class _Split:
    rows: Tensor
    counts: Tensor

    @cached_property
    def owners(self) -> Tensor:
        """For each row, the number of its run."""
        places = torch.arange(self.rows.shape[0], device=self.rows.device)
        return (places[:, None] >= self.counts.cumsum(0)).sum(1)


@dataclass(frozen=True)
class _Run:
    """One part of a split, after the linear layer with this `weight` and `bias`, if it has one."""

    split: _Split
    number: int
    weight: Tensor | None = None
    bias: Tensor | None = None

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else ModelError(_DATA_DEPENDENT)

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> NoReturn:
        raise ModelError(_DATA_DEPENDENT)


@contextmanager
def grouping() -> Iterator[None]:
    with ExitStack() as undo:

        @cache
        def start() -> None:
            """Most models never ask for counts, and meet none of the other stand-ins."""
            for owner, name, own in _STAND_INS:
                undo.enter_context(patch.object(owner, name, _before(own, getattr(owner, name))))

        def tolist(plain: Callable[[Tensor], Any], x: Tensor) -> Any:
            is_unknown = getattr(x, "constant", None) is None and (
                x.is_meta or type(x) is FakeTensor
            )
            if not (is_unknown and x.dim() == 1 and x.dtype in (torch.int32, torch.int64)):
                return plain(x)
            start()
            return _Counts(x, partial(plain, x))

        for kind in Tensor, FakeTensor:
            undo.enter_context(patch.object(kind, "tolist", _before(tolist, kind.tolist)))
        yield


def _before(own: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
    """A function, which unlike a `partial` can be a method."""
    return lambda *args, **options: own(plain, *args, **options)


def _split(plain: Callable[..., Any], x: Tensor, *args: Any, **options: Any) -> Any:
    if not (args and isinstance(sizes := args[0], _Counts)):
        return plain(x, *args, **options)
    if x.dim() != 2 or any([*args[1:], *options.values()]):
        return plain(x, list(sizes), *args[1:], **options)
    split = _Split(x, sizes.tensor)
    return tuple(_Run(split, number) for number in range(len(sizes)))


def _linear(plain: Callable[..., Any], input: Any, weight: Tensor, bias: Any = None) -> Any:
    if isinstance(input, _Run) and input.weight is None:
        return replace(input, weight=weight, bias=bias)
    return plain(input, weight, bias)


def _cat(plain: Callable[..., Any], tensors: Any, *args: Any, **options: Any) -> Any:
    runs = tensors if type(tensors) in (list, tuple) else ()
    if not (runs and all(isinstance(each, _Run) and each.weight is not None for each in runs)):
        return plain(tensors, *args, **options)
    split = runs[0].split
    is_whole = [(x.split, x.number) for x in runs] == [(split, n) for n in range(len(split.counts))]
    if not is_whole or any([*args, *options.values()]):
        return plain(tensors, *args, **options)
    weights, biases = [each.weight for each in runs], [each.bias for each in runs]
    product = routed(split.rows[:, None], _stacked(weights).mT, split.owners[:, None])[:, 0]
    if all(each is None for each in biases):
        return product
    return product + functional.embedding(split.owners, _stacked(biases))


def _stacked(parts: Sequence[Tensor]) -> Tensor:
    """The tensor whose slices they are, if there is one."""
    whole = parts[0]._base
    if whole is not None and whole.shape == (len(parts), *parts[0].shape):
        views = [(x._base is whole, x.storage_offset(), x.stride()) for x in parts]
        if views == [(True, n * whole.stride(0), whole.stride()[1:]) for n in range(len(parts))]:
            return whole
    return torch.stack(list(parts))


_STAND_INS: tuple[tuple[Any, str, Callable[..., Any]], ...] = (
    (Tensor, "split", _split),
    (torch, "split", _split),
    (functional, "linear", _linear),
    (torch, "cat", _cat),
)
