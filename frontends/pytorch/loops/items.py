"""What `range`, `zip`, `enumerate` and `unbind` give in a function that has a loop over time."""

from __future__ import annotations

import builtins
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import Tensor

from meshloom.frontends.pytorch.loops.frames import For, starting


@dataclass(frozen=True)
class Items:
    """A sequence of `length` items, which may be negative for none. `plain` gives the real one.

    With `is_reversed`, the items come from the last to the first.
    """

    iterate: Callable[[Items, FrameType, For], Iterator[Any]]
    length: Any
    item: Callable[[Any], Any]
    plain: Callable[[], Iterable[Any]]
    is_reversed: bool = False

    def __iter__(self) -> Iterator[Any]:
        """Only a `for` statement that takes the items itself gets a symbolic one."""
        frame = sys._getframe(1)
        if frame.f_code is Tensor.__iter__.__code__ and frame.f_back:
            frame = frame.f_back
        if (statement := starting(frame)) and frame.f_lasti == statement.header[-1]:
            return self.iterate(self, frame, statement)
        return iter(self.plain())

    def __reversed__(self) -> Items:
        def plain() -> Iterable[Any]:
            return list(self.plain())[::-1]

        return Items(self.iterate, self.length, self.item, plain, not self.is_reversed)

    def __len__(self) -> int:
        return len(list(self.plain()))

    def __getitem__(self, index: Any) -> Any:
        return reversed(self) if index == slice(None, None, -1) else list(self.plain())[index]

    def at(self, position: Any, is_reversed: bool) -> Any:
        """The item beside the one at that position of a sequence in that direction."""
        return self.item(
            position if is_reversed == self.is_reversed else self.length - 1 - position
        )


class Builtin:
    """Calls `function`, and is the built-in type of that name to `isinstance`."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._type, self._function = getattr(builtins, name), function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, self._type)
