"""The Python objects that a model can reach: seeing what a call changes, and undoing it."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from functools import partial
from io import IOBase
from operator import is_
from types import BuiltinMethodType, MethodWrapperType, NoneType
from typing import Any, NoReturn, TypeAlias
from weakref import ProxyTypes, ReferenceType

import torch

from meshloom.core.errors import ModelError
from meshloom.frontends.pytorch.effects.holders import Holder, Items, holders_of

_ATOMS = frozenset({NoneType, bool, int, float, complex, str, bytes})
_TABLES = ("_modules", "_parameters", "_buffers")
_ABSENT = "<absent>"

Settings: TypeAlias = dict[tuple[str, int], Items]


class Reachable:
    """Attributes, containers, arrays, closures, default arguments, and the class attributes and
    globals of the model's own code. A tensor's values are left to the trace, which sees them.
    """

    def __init__(self, roots: Mapping[str, object]) -> None:
        self._roots = roots
        self._held: dict[tuple[str, int], tuple[Holder, Items]] = {}
        self._seen: dict[int, tuple[str, object]] = {}
        self._iterators: list[tuple[Holder, Any, object]] = []
        queue = deque(roots.items())
        while queue:
            path, value = queue.popleft()
            if id(value) in self._seen:
                continue
            self._seen[id(value)] = path, value
            for position, holder in enumerate(holders_of(value)):
                self._held[path, position] = holder, (items := holder.read())
                for key, item in items.items():
                    if type(item) in _ATOMS:
                        continue
                    queue.append((name := _name(path, holder, key), item))
                    if holder.write and (stand_in := _withheld(item, name)) is not item:
                        self._iterators.append((holder, key, stand_in))

    def name_of(self, value: object) -> str | None:
        for (path, _), (holder, items) in self._held.items():
            for key in (key for key, item in items.items() if item is value):
                return _name(path, holder, key)
        return next((name for name, root in self._roots.items() if root is value), None)

    def includes(self, value: object) -> bool:
        return id(value) in self._seen

    def refuse_iterators(self) -> None:
        """An iterator cannot be turned back, so it is out of reach until `restore`."""
        for holder, key, stand_in in self._iterators:
            assert holder.write
            holder.write(holder.read() | {key: stand_in})

    def drawn_from(self) -> list[str]:
        """The generators of random numbers that have moved on."""
        return [path for (path, _), holder, _ in self._moved() if holder.is_random]

    def changes(self) -> dict[str, object]:
        """The new values, by name. Tensors and symbolic numbers are themselves; any other value
        is a description that can be compared.
        """
        if not any(self._moved()):
            return {}
        found, now = {}, Reachable(self._roots)
        for place, (holder, items) in now._held.items():
            old = self._held[place][1] if place in self._held else {}
            for key in items | old:
                if items.get(key, _ABSENT) is old.get(key, _ABSENT):
                    continue
                before, after = self._described(old, key), now._described(items, key)
                if not (is_same(before, after) or isinstance(items.get(key), _Withheld)):
                    found[_name(place[0], holder, key)] = after
        return found

    def settings(self) -> Settings:
        """The numbers, strings and the like that have been assigned."""
        found: Settings = {}
        for place, holder, old in self._moved():
            atoms = ((key, new) for key, new in holder.read().items() if type(new) in _ATOMS)
            found[place] = {key: new for key, new in atoms if new is not old.get(key, _ABSENT)}
        return found

    def assign(self, settings: Settings) -> None:
        """Those that another gave, as far as this one reaches the same places."""
        for place in settings.keys() & self._held.keys():
            if (holder := self._held[place][0]).write and settings[place]:
                holder.write(holder.read() | settings[place])

    def restore(self) -> None:
        for _, holder, items in self._moved():
            if holder.write:
                holder.write(items)

    def _moved(self) -> Iterator[tuple[tuple[str, int], Holder, Items]]:
        for place, (holder, items) in self._held.items():
            now = holder.read()
            if list(now) != list(items) or not all(map(_is_kept, now.values(), items.values())):
                yield place, holder, items

    def _described(self, items: Items, key: object) -> object:
        if key not in items:
            return _ABSENT
        if isinstance(item := items[key], torch.Tensor | torch.SymInt | torch.SymFloat | bytes):
            return item
        if type(item) in _ATOMS or not any(holders_of(item)):
            return repr(item)
        # What an object holds is compared under the first name that leads to it.
        return type(item), self._seen[id(item)][0]


def is_same(first: object, second: object) -> bool:
    """For two of the values that `changes` gives."""
    if isinstance(first, torch.Tensor) or type(first) is not type(second):
        return first is second
    return first == second if isinstance(first, bytes | tuple) else str(first) == str(second)


def _is_kept(first: object, second: object) -> bool:
    return first is second or (type(first) is type(second) in (bytes, int) and first == second)


def _name(path: str, holder: Holder, key: object) -> str:
    owner, _, last = path.rpartition(".")
    if last in _TABLES:
        return f"{owner}.{key}".lstrip(".")
    # The key of a hook is new each time that it is registered.
    if last.endswith("_hooks") and type(key) is int and key in (hooks := holder.read()):
        key = list(hooks).index(key)
    if type(key) is ReferenceType:
        key = id(key())
    return holder.label.format(path=path, key=key).lstrip(".")


def _is_iterator(value: object) -> bool:
    """One that is written in Python keeps its place in attributes, like any other object."""
    if type(value) in ProxyTypes:
        return False
    if isinstance(value, BuiltinMethodType | MethodWrapperType):
        value = value.__self__
    return isinstance(value, Iterator) and not (
        isinstance(value, IOBase) or hasattr(value, "__dict__")
    )


def _withheld(value: Any, name: str) -> Any:
    """The value itself, or a copy without its iterators if they cannot be replaced inside it."""
    if type(value) is partial:
        parts = value.func, value.args
        function, args = held = _withheld(parts, name)
        return value if held is parts else partial(function, *args, **value.keywords)
    if type(value) not in ProxyTypes and isinstance(value, tuple | frozenset):
        items = [_withheld(item, f"{name}[{n}]") for n, item in enumerate(value)]
        base: Any = tuple if isinstance(value, tuple) else frozenset
        return value if all(map(is_, items, value)) else base.__new__(type(value), items)
    return _Withheld(name) if _is_iterator(value) else value


class _Withheld:
    __slots__ = ("_name",)

    def __init__(self, name: str) -> None:
        self._name = name

    def __iter__(self) -> NoReturn:
        raise ModelError(
            f'the model advances the iterator "{self._name}", which a program cannot do; '
            "pass each item in as a tensor"
        )

    __next__ = __call__ = __iter__

    def send(self, value: object) -> NoReturn:
        self.__iter__()
