"""What stands in for a variable whose value a single traced step cannot give."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from meshloom.core.errors import ModelError
from meshloom.frontends.pytorch.loops.frames import is_models_question

_JOINS = torch.stack, torch.cat, torch.concat, torch.concatenate


class Lost:
    """The last value of a variable, which the loop does not keep. Any use of it raises."""

    def __bool__(self, *_: object) -> NoReturn:
        raise ModelError("it uses a variable of the last step after the loop")

    __eq__ = __ne__ = __index__ = __str__ = __bool__
    __hash__ = None  # type: ignore[assignment]

    def __getattribute__(self, name: str) -> Any:
        if name == "__class__" and is_models_question():
            bool(self)
        return object.__getattribute__(self, name)


@dataclass(frozen=True, eq=False)
class Run:
    """A tensor for each step, `stacked` along dimension 0. That of the last step is `last`."""

    stacked: Tensor
    last: Tensor | None
    is_reversed: bool = False

    @property
    def items(self) -> Tensor:
        return self.stacked.flip(0) if self.is_reversed else self.stacked


class Collected:
    """A list of tensors to which a loop appends one in each step. It can be stacked, concatenated
    and reversed, and has its last item. Whatever needs its length raises.
    """

    __iter__ = None

    def __init__(self, parts: list[Tensor | Run]) -> None:
        self.parts = parts

    def __getattribute__(self, name: str) -> Any:
        is_asked = name == "__class__" and is_models_question()
        return list if is_asked else object.__getattribute__(self, name)

    def append(self, item: Tensor) -> None:
        self.parts.append(item)

    def reverse(self) -> None:
        self.parts = [
            replace(part, is_reversed=not part.is_reversed) if isinstance(part, Run) else part
            for part in self.parts[::-1]
        ]

    def __getitem__(self, index: object) -> Any:
        if index == slice(None, None, -1):
            (copy := Collected(self.parts)).reverse()
            return copy
        if isinstance(index, slice) and index.step is None:
            # Only single tensors can be counted off its ends.
            start, stop = index.start or 0, index.stop or len(self.parts)
            dropped = self.parts[:start] + self.parts[stop:]
            is_inward = start >= 0 and (index.stop is None or index.stop < 0)
            kept = self.parts[start:stop]
            if is_inward and any(map(_is_run, kept)) and not any(map(_is_run, dropped)):
                return Collected(kept)
        elif index in (0, -1) and self.parts:
            part = self.parts[-1 if index else 0]
            if not isinstance(part, Run):
                return part
            if part.last is not None and part.is_reversed != bool(index):
                return part.last
        return self.__len__()

    def __len__(self, *_: object) -> NoReturn:
        raise ModelError("it uses the list of the steps' results other than to stack it")

    __eq__ = __len__
    __hash__ = None  # type: ignore[assignment]

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Tensor:
        return _joined(function, *args, **(kwargs or {}))


def _is_run(part: Tensor | Run) -> bool:
    return isinstance(part, Run)


def _joined(function: object, tensors: Collected, dim: int = 0, *, axis: int = 0) -> Tensor:
    if function not in _JOINS:
        len(tensors)
    dim, pieces = dim or axis, []
    for part in tensors.parts:
        stacked = part.items if isinstance(part, Run) else part.unsqueeze(0)
        # Export does not keep the grad mode, and nothing else sees these tensors.
        if stacked.requires_grad and not torch.is_grad_enabled():
            stacked = stacked.detach()
        if function is torch.stack:
            pieces.append(stacked.movedim(0, dim))
        else:
            at = dim % (stacked.ndim - 1)
            pieces.append(stacked.movedim(0, at).flatten(at, at + 1))
    return torch.cat(pieces, dim).contiguous()
