"""For each kind of Python object, how to read what it holds, and how to put that back."""

from __future__ import annotations

import dis
import pickle
import random
import sys
from array import array
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any, TypeAlias
from weakref import ProxyTypes, ReferenceType

import numpy as np
import torch
from torch import nn

Items: TypeAlias = dict[Any, Any]

_OPAQUE = frozenset({"torch", "numpy", "sympy", "meshloom", "_pytest", *sys.stdlib_module_names})
_RECORDS = frozenset(
    {"types", "collections", "argparse", "queue", "_thread", "weakref", "_weakrefset"}
)
"""The standard library's modules whose instances hold the user's data."""

_MEMO = type(cache(int))
_GENERATORS = random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator
_METHODS = MethodType, BuiltinMethodType, MethodWrapperType, staticmethod, classmethod


def is_library(module_name: object) -> bool:
    """Whether its globals and classes hold only what the library needs to run, and no model's."""
    package = str(module_name).partition(".")[0]
    return package in _OPAQUE or package == "transformers"


@dataclass(frozen=True, slots=True)
class Holder:
    """Something that can change. `label` makes an item's name from the holder's and the key."""

    read: Callable[[], Items]
    write: Callable[[Items], object] | None
    label: str
    is_random: bool = False


def holders_of(value: Any) -> Iterator[Holder]:
    kind: Any = type(value)
    if kind in ProxyTypes:
        with suppress(ReferenceError, AttributeError):  # Its object is gone, or is a class.
            yield _fixed({"referent": value.__repr__.__self__})
        return
    if isinstance(value, dict):
        yield _mapping(value, "{path}[{key!r}]")
    elif isinstance(value, list | deque | set | bytearray | tuple | frozenset):
        yield _sequence(value)
    elif isinstance(value, np.ndarray):
        if value.dtype == object:
            yield _objects(value)
        elif value.flags.writeable and not value.dtype.hasobject and kind is not np.memmap:
            yield Holder(lambda: {0: value.tobytes()}, partial(_refill, value), "{path}")
        return
    elif isinstance(value, array):
        yield Holder(lambda: {0: value.tobytes()}, partial(_refill, value), "{path}")
    elif isinstance(value, ReferenceType):
        yield _fixed({"referent": value()})
    elif isinstance(value, ContextVar):
        yield _context_variable(value)
    elif isinstance(value, _GENERATORS) and kind is not random.SystemRandom:
        yield _generator(value)
        return
    elif isinstance(value, FunctionType):
        yield from _of_function(value)
        return
    elif isinstance(value, (*_METHODS, property, partial)):
        parts = "__self__", "__name__", "__func__", "fget", "func", "args", "keywords"
        yield _fixed({name: getattr(value, name, None) for name in parts})
        return
    elif kind is _MEMO:
        misses: Callable[[], Items] = lambda: {0: value.cache_info().misses}  # noqa: E731
        yield Holder(misses, lambda _: value.cache_clear(), "{path}")
        yield _fixed({"function": value.__wrapped__})
        return
    elif isinstance(value, type):
        if not is_library(value.__module__):
            yield _attributes(value, None, f"{value.__name__}.{{key}}")
            yield _fixed(dict(enumerate(value.__bases__)))
        return
    if _has_attributes(value):
        if isinstance(getattr(value, "__dict__", None), dict):
            yield _mapping(vars(value), "{path}.{key}")
        if slots := _slots(kind):
            yield _attributes(value, slots, "{path}.{key}")
        yield _fixed({"class": kind})


def _has_attributes(value: object) -> bool:
    if isinstance(value, ModuleType | torch.Tensor):
        # A tensor that stands in for another during a trace has attributes of PyTorch's own.
        return type(value) is torch.Tensor
    package = str(type(value).__module__).partition(".")[0]
    is_record = package in _RECORDS and type(value) is not OrderedDict
    return isinstance(value, nn.Module) or package not in _OPAQUE or is_record


@cache
def _slots(kind: type) -> list[str]:
    members = (each for base in kind.__mro__[:-1] for each in vars(base).items())
    found = (name for name, member in members if isinstance(member, MemberDescriptorType))
    return [name for name in found if not name.startswith("__")]


def _fixed(items: Items) -> Holder:
    return Holder(lambda: items, None, "{path}.{key}")


def _mapping(value: Items, label: str) -> Holder:
    """A subclass may have its own meaning for any method, so those of its base are used."""
    base: Any = OrderedDict if isinstance(value, OrderedDict) else dict

    def write(items: Items) -> None:
        base.clear(value)
        for key, item in items.items():
            base.__setitem__(value, key, item)

    return Holder(lambda: dict(base.items(value)), write, label)


def _sequence(value: Any) -> Holder:
    def write(items: Items) -> None:
        value.clear()
        (value.update if isinstance(value, set) else value.extend)(items.values())

    is_fixed = isinstance(value, tuple | frozenset)
    return Holder(lambda: dict(enumerate(value)), None if is_fixed else write, "{path}[{key}]")


def _refill(value: Any, items: Items) -> None:
    if isinstance(value, array):
        value[:] = array(value.typecode, items[0])
    else:
        value[...] = np.frombuffer(items[0], value.dtype).reshape(value.shape)


def _objects(value: Any) -> Holder:
    def write(items: Items) -> None:
        for index, item in items.items():
            value[index] = item

    return Holder(lambda: dict(np.ndenumerate(value)), write, "{path}[{key}]")


def _context_variable(variable: ContextVar[Any]) -> Holder:
    def read() -> Items:
        with suppress(LookupError):
            return {0: variable.get()}
        return {}

    return Holder(read, lambda items: items and variable.set(items[0]), "{path}")


def _attributes(owner: Any, names: Collection[str] | None, label: str) -> Holder:
    """Of a class, a module, a cell or an object with slots. Without `names`, all of them."""
    is_namespace = isinstance(owner, type | ModuleType)
    base: Any = type if isinstance(owner, type) else object

    def read() -> Items:
        if names is None:
            return {n: item for n, item in vars(owner).items() if not n.startswith("__ann")}
        if is_namespace:
            return {name: vars(owner)[name] for name in names if name in vars(owner)}
        found = {}
        for name in names:
            with suppress(AttributeError, ValueError):  # The slot or the cell is empty.
                found[name] = object.__getattribute__(owner, name)
        return found

    def write(items: Items) -> None:
        now = read()
        for name in now.keys() - items.keys():
            base.__delattr__(owner, name)
        for name, item in items.items():
            if name not in now or now[name] is not item:
                base.__setattr__(owner, name, item)

    return Holder(read, write, label)


def _generator(value: Any) -> Holder:
    source = getattr(value, "bit_generator", value)

    def write(items: Items) -> None:
        # These bytes were written a moment ago, by `read`.
        source.__setstate__(pickle.loads(items[0]))

    return Holder(lambda: {0: pickle.dumps(source.__getstate__())}, write, "{path}", True)


def _of_function(function: FunctionType) -> Iterator[Holder]:
    """A library's decorator leads through its closure to the user's function."""
    code, space = function.__code__, function.__globals__
    yield _fixed({"__code__": code})
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        yield _attributes(cell, ["cell_contents"], name)
    if is_library(space.get("__name__")):
        return
    positional = code.co_varnames[: code.co_argcount][::-1]

    def read_defaults() -> Items:
        return dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))

    def write_defaults(items: Items) -> None:
        function.__defaults__ = tuple(reversed(items.values()))

    yield Holder(read_defaults, write_defaults, "{key}")
    yield _mapping(function.__kwdefaults__ or {}, "{key}")
    yield _mapping(vars(function), "{path}.{key}")
    names = _names_in(code)

    def write(items: Items) -> None:
        for name in names:
            space.pop(name, None)
        space.update(items)

    yield Holder(lambda: {name: space[name] for name in names if name in space}, write, "{key}")
    imported = {name: sys.modules[name] for name in _imports_in(code) if name in sys.modules}
    yield _fixed(imported)
    modules = [space[name] for name in names if isinstance(space.get(name), ModuleType)]
    modules += imported.values()
    for module in modules:
        if not is_library(module.__name__):
            yield _attributes(module, names, f"{module.__name__}.{{key}}")
            inner = (vars(module).get(name) for name in names)
            modules += [m for m in inner if isinstance(m, ModuleType) and m not in modules]


def _names_in(code: CodeType) -> list[str]:
    """Of the globals and attributes that it mentions."""
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return sorted(set(code.co_names).union(*inner))


@lru_cache(maxsize=1 << 12)
def _imports_in(code: CodeType) -> list[str]:
    if dis.opmap["IMPORT_NAME"] not in code.co_code[::2]:
        own = []
    else:
        own = [each.argval for each in dis.get_instructions(code) if each.opname == "IMPORT_NAME"]
    inner = (_imports_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return sorted(set(own).union(*inner))
