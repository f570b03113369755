"""The Python objects that a model can reach: seeing what a call changes, and undoing it."""

from __future__ import annotations

import pickle
import random
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from io import IOBase
from types import (
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    NoneType,
)
from typing import Any, NoReturn, TypeAlias
from weakref import ProxyTypes

import numpy as np
import torch
from torch import nn

from meshloom.core.errors import ModelError

_Items: TypeAlias = dict[Any, Any]

_ATOMS = frozenset({NoneType, bool, int, float, complex, str, bytes})
_OPAQUE = frozenset({"torch", "numpy", "sympy", "meshloom", "_pytest", *sys.stdlib_module_names})
_RECORDS = frozenset({"types", "collections", "argparse", "queue", "_thread"})
"""The standard library's modules whose instances hold the user's data."""

_MEMO = type(cache(int))
_TABLES = ("_modules", "_parameters", "_buffers")
_GENERATORS = random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator
_LEAVES: tuple[type, ...] = torch.Tensor, *ProxyTypes
_ABSENT = "<absent>"


def is_library(module_name: object) -> bool:
    """Whether its globals and classes hold only what the library needs to run, and no model's."""
    package = str(module_name).partition(".")[0]
    return package in _OPAQUE or package == "transformers"


@dataclass(frozen=True, slots=True)
class _Holder:
    """Something that can change. `label` makes an item's name from the holder's and the key."""

    read: Callable[[], _Items]
    write: Callable[[_Items], object] | None
    label: str
    is_random: bool = False


class Reachable:
    """Attributes, containers, arrays, closures, default arguments, and the class attributes and
    globals of the model's own code. Tensors are known by identity only: the trace sees into them.
    """

    def __init__(self, roots: Mapping[str, object]) -> None:
        self._roots = roots
        self._held: dict[tuple[str, int], tuple[_Holder, _Items]] = {}
        self._seen: dict[int, object] = {}
        self._iterators: list[tuple[str, _Holder, Any]] = []
        queue = deque(roots.items())
        while queue:
            path, value = queue.popleft()
            if id(value) in self._seen:
                continue
            self._seen[id(value)] = value
            for position, holder in enumerate(_holders(value)):
                self._held[path, position] = holder, (items := holder.read())
                for key, item in items.items():
                    if type(item) in _ATOMS or issubclass(type(item), _LEAVES):
                        continue
                    queue.append((name := _name(path, holder, key), item))
                    if _is_iterator(item) and holder.write:
                        self._iterators.append((name, holder, key))

    def name_of(self, value: object) -> str | None:
        for (path, _), (holder, items) in self._held.items():
            for key in (key for key, item in items.items() if item is value):
                return _name(path, holder, key)
        return next((name for name, root in self._roots.items() if root is value), None)

    def refuse_iterators(self) -> None:
        """An iterator cannot be turned back, so it is out of reach until `restore`."""
        for name, holder, key in self._iterators:
            assert holder.write
            holder.write(holder.read() | {key: _Withheld(name)})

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

    def restore(self) -> None:
        for _, holder, items in self._moved():
            if holder.write:
                holder.write(items)

    def _moved(self) -> Iterator[tuple[tuple[str, int], _Holder, _Items]]:
        for place, (holder, items) in self._held.items():
            now = holder.read()
            if list(now) != list(items) or not all(map(_is_kept, now.values(), items.values())):
                yield place, holder, items

    def _described(self, items: _Items, key: object) -> object:
        if key not in items:
            return _ABSENT
        if isinstance(item := items[key], torch.Tensor | torch.SymInt | torch.SymFloat | bytes):
            return item
        # What an object holds is compared under names of its own.
        return repr(item) if type(item) in _ATOMS or not any(_holders(item)) else type(item)


def is_same(first: object, second: object) -> bool:
    """For two of the values that `changes` gives."""
    if isinstance(first, torch.Tensor) or type(first) is not type(second):
        return first is second
    return first == second if isinstance(first, bytes | type) else str(first) == str(second)


def _is_kept(first: object, second: object) -> bool:
    return first is second or (type(first) is type(second) in (bytes, int) and first == second)


def _name(path: str, holder: _Holder, key: object) -> str:
    owner, _, last = path.rpartition(".")
    if last in _TABLES:
        return f"{owner}.{key}".lstrip(".")
    return holder.label.format(path=path, key=key).lstrip(".")


def _is_iterator(value: object) -> bool:
    """One that is written in Python keeps its place in attributes, like any other object."""
    return isinstance(value, Iterator) and not (
        isinstance(value, IOBase) or hasattr(value, "__dict__")
    )


class _Withheld:
    __slots__ = ("_name",)

    def __init__(self, name: str) -> None:
        self._name = name

    def __iter__(self) -> NoReturn:
        raise ModelError(
            f'the model advances the iterator "{self._name}", which a program cannot do; '
            "pass each item in as a tensor"
        )

    __next__ = __iter__

    def send(self, value: object) -> NoReturn:
        self.__iter__()


def _holders(value: Any) -> Iterator[_Holder]:
    kind: Any = type(value)
    if isinstance(value, dict):
        yield _mapping(value, "{path}[{key!r}]")
    elif isinstance(value, list | deque | set | bytearray | tuple):
        yield _sequence(value)
    elif isinstance(value, np.ndarray):
        if value.flags.writeable and not value.dtype.hasobject and kind is not np.memmap:
            yield _Holder(lambda: {0: value.tobytes()}, partial(_refill, value), "{path}")
        return
    elif isinstance(value, _GENERATORS) and kind is not random.SystemRandom:
        yield _generator(value)
        return
    elif isinstance(value, FunctionType):
        yield from _of_function(value)
        return
    elif isinstance(value, MethodType | staticmethod | classmethod | property | partial):
        parts = "__self__", "__func__", "fget", "func", "args", "keywords"
        yield _fixed({name: getattr(value, name, None) for name in parts})
        return
    elif kind is _MEMO:
        misses: Callable[[], _Items] = lambda: {0: value.cache_info().misses}  # noqa: E731
        yield _Holder(misses, lambda _: value.cache_clear(), "{path}")
        yield _fixed({"function": value.__wrapped__})
        return
    elif isinstance(value, type):
        if not is_library(value.__module__):
            yield _attributes(value, None, f"{value.__name__}.{{key}}")
            yield _fixed(dict(enumerate(value.__bases__)))
        return
    if _has_attributes(value):
        if hasattr(value, "__dict__"):
            yield _mapping(vars(value), "{path}.{key}")
        if slots := _slots(kind):
            yield _attributes(value, slots, "{path}.{key}")
        yield _fixed({"class": kind})


def _has_attributes(value: object) -> bool:
    if isinstance(value, ModuleType | torch.Tensor):
        return False
    package = str(type(value).__module__).partition(".")[0]
    is_record = package in _RECORDS and type(value) is not OrderedDict
    return isinstance(value, nn.Module) or package not in _OPAQUE or is_record


@cache
def _slots(kind: type) -> list[str]:
    members = (each for base in kind.__mro__[:-1] for each in vars(base).items())
    found = (name for name, member in members if isinstance(member, MemberDescriptorType))
    return [name for name in found if not name.startswith("__")]


def _fixed(items: _Items) -> _Holder:
    return _Holder(lambda: items, None, "{path}.{key}")


def _mapping(value: _Items, label: str) -> _Holder:
    """A subclass may have its own meaning for any method, so those of its base are used."""
    base: Any = OrderedDict if isinstance(value, OrderedDict) else dict

    def write(items: _Items) -> None:
        base.clear(value)
        for key, item in items.items():
            base.__setitem__(value, key, item)

    return _Holder(lambda: dict(base.items(value)), write, label)


def _sequence(value: Any) -> _Holder:
    def write(items: _Items) -> None:
        value.clear()
        (value.update if isinstance(value, set) else value.extend)(items.values())

    is_fixed = isinstance(value, tuple)
    return _Holder(lambda: dict(enumerate(value)), None if is_fixed else write, "{path}[{key}]")


def _refill(array: Any, items: _Items) -> None:
    array[...] = np.frombuffer(items[0], array.dtype).reshape(array.shape)


def _attributes(owner: Any, names: Collection[str] | None, label: str) -> _Holder:
    """Of a class, a module, a cell or an object with slots. Without `names`, all of them."""
    is_namespace = isinstance(owner, type | ModuleType)
    base: Any = type if isinstance(owner, type) else object

    def read() -> _Items:
        if names is None:
            return {n: item for n, item in vars(owner).items() if not n.startswith("__ann")}
        if is_namespace:
            return {name: vars(owner)[name] for name in names if name in vars(owner)}
        found = {}
        for name in names:
            with suppress(AttributeError, ValueError):  # The slot or the cell is empty.
                found[name] = object.__getattribute__(owner, name)
        return found

    def write(items: _Items) -> None:
        now = read()
        for name in now.keys() - items.keys():
            base.__delattr__(owner, name)
        for name, item in items.items():
            if name not in now or now[name] is not item:
                base.__setattr__(owner, name, item)

    return _Holder(read, write, label)


def _generator(value: Any) -> _Holder:
    source = getattr(value, "bit_generator", value)

    def write(items: _Items) -> None:
        # These bytes were written a moment ago, by `read`.
        source.__setstate__(pickle.loads(items[0]))

    return _Holder(lambda: {0: pickle.dumps(source.__getstate__())}, write, "{path}", True)


def _of_function(function: FunctionType) -> Iterator[_Holder]:
    """A library's decorator leads through its closure to the user's function."""
    code, space = function.__code__, function.__globals__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        yield _attributes(cell, ["cell_contents"], name)
    if is_library(space.get("__name__")):
        return
    positional = reversed(code.co_varnames[: code.co_argcount])
    defaults = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
    yield _Holder(lambda: defaults | (function.__kwdefaults__ or {}), None, "{key}")
    yield _mapping(vars(function), "{path}.{key}")
    names = _names_in(code)

    def write(items: _Items) -> None:
        for name in names:
            space.pop(name, None)
        space.update(items)

    yield _Holder(lambda: {name: space[name] for name in names if name in space}, write, "{key}")
    modules = [space[name] for name in names if isinstance(space.get(name), ModuleType)]
    for module in modules:
        if not is_library(module.__name__):
            yield _attributes(module, names, f"{module.__name__}.{{key}}")
            inner = (vars(module).get(name) for name in names)
            modules += [m for m in inner if isinstance(m, ModuleType) and m not in modules]


def _names_in(code: CodeType) -> list[str]:
    """Of the globals and attributes that it mentions."""
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return sorted(set(code.co_names).union(*inner))
