"""The calls that one step of a loop makes, kept out of the trace and replayed into a graph."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import EllipsisType, MethodWrapperType, NoneType
from typing import Any, NamedTuple

import torch
from torch import SymInt, Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_aggregate
from torch.utils import _pytree as pytree

from meshloom.core.errors import ModelError
from meshloom.frontends.pytorch.symbols import expression

_DETACHING = Tensor.detach, torch.detach
_PLAIN = (
    *(NoneType, EllipsisType, bool, int, float, str),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)


@dataclass(frozen=True)
class _Slot:
    """A tensor or a dynamic size, by its place on the tape."""

    number: int


class _Call(NamedTuple):
    function: Callable[..., Any]
    arguments: Any
    results: tuple[int, ...]


def tensors_in(value: object) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor)]


def _by_dimension(x: Tensor, index: tuple[Any, ...]) -> Iterator[tuple[int, Any]]:
    """The entries that change something, each with its dimension after those before it."""
    dim, skipped = 0, x.ndim - sum(entry is not None and entry is not ... for entry in index)
    for entry in index:
        is_whole = isinstance(entry, slice) and entry.start is entry.stop is entry.step is None
        if entry is not ... and not is_whole:
            yield dim, entry
        dim += skipped if entry is ... else entry is None or isinstance(entry, slice)


def _part(x: Tensor, dim: int, entry: Any) -> Any:
    if isinstance(entry, slice):
        return torch.ops.aten.slice(x, dim, entry.start, entry.stop, entry.step or 1)
    return x.unsqueeze(dim) if entry is None else x.select(dim, entry)


def _viewed(x: Tensor, index: tuple[Any, ...]) -> Tensor:
    """`x[index]`, which PyTorch itself cannot do for a symbolic step."""
    for dim, entry in list(_by_dimension(x, index)):
        x = _part(x, dim, entry)
    return x


def _replaced(x: Tensor, entries: Sequence[tuple[int, Any]], value: Any) -> Tensor:
    if not entries:
        if not isinstance(value, Tensor):
            return torch.full_like(x, value)
        return value.reshape(value.shape[max(value.ndim - x.ndim, 0) :]).to(x.dtype).expand_as(x)
    dim, entry = entries[0]
    new = _replaced(_part(x, dim, entry), entries[1:], value)
    if isinstance(entry, slice):
        return x.slice_scatter(new, dim, entry.start, entry.stop, entry.step or 1)
    return new.squeeze(dim) if entry is None else x.select_scatter(new, dim, entry)


def _assigned(x: Tensor, index: tuple[Any, ...], value: Any) -> None:
    """A copy into a view would make PyTorch assume that no dynamic size of it is 1."""
    x.copy_(_replaced(x, list(_by_dimension(x, index)), value))


def _is_basic(entry: object) -> bool:
    parts = (entry.start, entry.stop, entry.step) if isinstance(entry, slice) else (entry,)
    return all(type(part) in (NoneType, EllipsisType, int, SymInt) for part in parts)


def _by_position(entry: Any) -> tuple[Any, ...]:
    """`t : t + 1` as `t, None`, since PyTorch cannot tell that such a slice has one element."""
    if isinstance(entry, slice) and isinstance(entry.start, SymInt) and entry.step is None:
        is_one = entry.stop is not None and expression(entry.stop) - expression(entry.start) == 1
        if is_one and entry.start.node.hint is None and statically_known_true(entry.start >= 0):
            return entry.start, None
    return (entry,)


class Tape:
    """`operands` are the slots of what the calls use and do not make, and `constants` those of
    them that required no gradient then. It `cuts_gradients` if a call passes none on.
    """

    def __init__(self) -> None:
        self.values: list[Any] = []
        self.operands: list[int] = []
        self.constants: set[int] = set()
        self.cuts_gradients = False
        self._calls: list[_Call] = []
        self._slots: dict[object, int] = {}
        self._versions: dict[int, int] = {}

    def slot(self, value: Tensor | SymInt, is_made: bool = False) -> int:
        key = id(value) if isinstance(value, Tensor) else value.node.expr
        if key not in self._slots:
            self._slots[key] = number = len(self.values)
            self.values.append(value)
            if not is_made:
                self.operands.append(number)
                self._versions[number] = getattr(value, "_version", 0)
                self.constants.update([number] * (not getattr(value, "requires_grad", False)))
            if not is_made and isinstance(value, FakeTensor):
                # Python could branch on a known value, which holds for the first step alone.
                value.constant = None
        return self._slots[key]

    @property
    def written(self) -> list[int]:
        """The operands whose memory a call has written to."""
        versions = self._versions.items()
        return [n for n, old in versions if getattr(self.values[n], "_version", 0) != old]

    def record(self, function: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> Any:
        """Makes the call. One that only asks about a tensor, as for its shape, is not kept."""
        if function in (Tensor.__getitem__, Tensor.__setitem__):
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            if all(map(_is_basic, index)):
                index = tuple(part for entry in index for part in _by_position(entry))
                function, args = _assigned if args[2:] else _viewed, (args[0], index, *args[2:])
        others, given = [], tensors_in((args, kwargs))

        def named(value: Any) -> Any:
            if isinstance(value, Tensor | SymInt):
                return _Slot(self.slot(value))
            others.append(value)
            return value

        arguments, versions = (
            map_aggregate((args, dict(kwargs)), named),
            [x._version for x in given],
        )
        made = tensors_in(result := function(*args, **kwargs))
        if made or versions != [x._version for x in given]:
            for value in (each for each in others if not isinstance(each, _PLAIN)):
                raise ModelError(f"a step passes a {type(value).__name__} to PyTorch")
            slots = tuple(self.slot(tensor, is_made=True) for tensor in made)
            self._calls.append(_Call(function, arguments, slots))
            self.cuts_gradients |= function in _DETACHING or not torch.is_grad_enabled()
        return result

    def replay(self, operands: Sequence[Any], results: Sequence[int]) -> list[Tensor]:
        """The values in those slots for other operands. It writes only to copies of them."""
        values = dict(zip(self.operands, operands, strict=True))
        values |= {slot: values[slot].clone() for slot in self._changed}
        for function, arguments, slots in self._calls:
            args, kwargs = map_aggregate(
                arguments, lambda x: values[x.number] if isinstance(x, _Slot) else x
            )
            for slot, tensor in zip(slots, tensors_in(function(*args, **kwargs)), strict=True):
                if tensor.dtype is not self.values[slot].dtype:
                    raise ModelError("a step depends on autocast")
                values[slot] = tensor
        return [values[slot] for slot in results]

    @cached_property
    def _changed(self) -> list[int]:
        return self.written

    def close(self, index: SymInt | None, *details: object) -> str:
        """Ends the recording. Gives a name that is the same for tapes that differ only in the
        symbol for the step's `index`.
        """
        kinds = [(x.shape, x.stride(), x.dtype) if torch.is_tensor(x) else x for x in self.values]
        # The getter of a property is a new object each time.
        calls = [(f.__self__ if type(f) is MethodWrapperType else f, *r) for f, *r in self._calls]
        text = repr((calls, kinds, self.operands, self._changed, details))
        if index is not None:
            text = re.sub(rf"\b{index}\b", "step", text)
        return hashlib.sha256(text.encode()).hexdigest()
