"""How a model is called, as plain data: between nested arguments and results, and flat tensors."""

from __future__ import annotations

import ast
import inspect
import keyword
import math
from collections import namedtuple
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cache, cached_property
from types import MappingProxyType
from typing import Any, Literal, TypeAlias

from meshloom.core.errors import ExecutionError

Parts: TypeAlias = Callable[[Any], Iterable[tuple[Any, Any]] | None]
"""Gives the keys and items of a container, and nothing for any other value."""


@dataclass(frozen=True)
class Constant:
    """A value that is no tensor, by its `repr`, in which 1 differs from 1.0 and from True."""

    text: str

    def __repr__(self) -> str:
        return self.text

    @cached_property
    def value(self) -> Any:
        special = self.text in ("inf", "-inf", "nan")
        return float(self.text) if special else ast.literal_eval(self.text)


@dataclass(frozen=True)
class Parameter:
    """`kind` is as `inspect` names it. `default` has the leaves of the default value, if any."""

    name: str
    kind: Literal[
        "positional_only", "positional_or_keyword", "var_positional", "keyword_only", "var_keyword"
    ] = "positional_or_keyword"
    default: Mapping[str, Constant] | None = None


@dataclass(frozen=True)
class Container:
    """Each item is a container, a constant, or the position of one of the program's outputs.

    A `record` stands for an instance of the class `name`, which a loaded program never imports.
    """

    kind: Literal["tuple", "list", "dict", "namedtuple", "record"]
    items: tuple[Tree, ...]
    keys: tuple[Constant, ...] = ()
    name: str = ""


Tree: TypeAlias = Container | Constant | int


class Record(dict[Any, Any]):
    """Gives each item by its key, as an attribute, and by its position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the result has no {name}; it has {', '.join(map(str, self))}")
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if not isinstance(key, int):
            raise KeyError(key)
        return list(self.values())[key]


class ByInput(dict[str, Any]):
    """A call that names a program's flat inputs, as a file does, and not the model's arguments."""


def is_tensor(value: object) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def order_in_memory(tensor: Any, preferred: tuple[int, ...]) -> tuple[int, ...] | None:
    """Its dimensions from the outermost, unless it has gaps or overlaps. A dimension of size 1 can
    stand anywhere, so several orders may be right.
    """
    is_torch = hasattr(tensor, "stride")
    strides = tensor.stride() if is_torch else [n // tensor.itemsize for n in tensor.strides]
    for order in preferred, tuple(sorted(range(len(strides)), key=lambda dim: -strides[dim])):
        sizes = [tensor.shape[dim] for dim in order]
        dense = (math.prod(sizes[n + 1 :]) for n in range(len(sizes)))
        fits = (n == 1 or strides[d] == s for d, n, s in zip(order, sizes, dense, strict=True))
        if 0 in sizes or all(fits):
            return order
    return None


def listed_calls(calls: object, argument: str) -> tuple[Any, ...]:
    """The inputs of several calls. A bare tensor would be taken apart by rows, so it is refused."""
    if is_tensor(calls) or isinstance(calls, str | Mapping) or not isinstance(calls, Iterable):
        raise ExecutionError(
            f"{argument}: expected a list with the inputs of each call, such as [(x1,), (x2,)], "
            f"not a {type(calls).__name__}"
        )
    if not (listed := tuple(calls)):
        raise ExecutionError(f"{argument}: the list is empty; give the inputs of at least one call")
    return listed


def plain_parts(value: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, tuple | list):
        return zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    if is_dataclass(value):
        return ((each.name, getattr(value, each.name)) for each in fields(value))
    return None


def _positions(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """IR has only tuples, whose items have no names."""
    return enumerate(value) if isinstance(value, tuple | list) else None


@dataclass(frozen=True)
class Convention:
    """The leaves of the arguments have names such as `x`, `pair.0` and `batch.mask`.

    `inputs` are those that the program takes, in its order. `fixed` are the others, whose values
    were compiled in. `results` is nothing if plain data cannot describe them.

    A model may depend on how an input lies in memory. `orders` then has its dimensions, from the
    outermost, and it is `anchored` if it must also start where its storage does.
    """

    parameters: tuple[Parameter, ...]
    inputs: tuple[str, ...]
    results: Tree | None
    fixed: Mapping[str, Constant] = field(default_factory=dict)
    from_torch: bool = False
    orders: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    anchored: tuple[str, ...] = ()

    def flatten(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        parts: Parts = plain_parts,
        defaults: Mapping[str, Any] = MappingProxyType({}),
    ) -> list[Any]:
        """The program's inputs in a call. Refuses a call that is not shaped like the example.

        `defaults` are the leaves of the parameters' defaults themselves, where they are at hand.
        """
        if not kwargs and len(args) == self._plain_count and all(map(is_tensor, args)):
            return list(args)
        takes = f"the model takes ({', '.join(self.inputs)})"
        try:
            pairs = list(self._bind(args, kwargs, parts if self.from_torch else _positions))
        except TypeError as error:
            raise ExecutionError(f"{takes}: {error}") from None
        leaves = dict(pairs)
        if leaves.keys() != {*self.inputs, *self.fixed} or len(leaves) < len(pairs):
            names = ", ".join(name for name, _ in pairs if name not in self.fixed)
            raise ExecutionError(f"{takes}, but the call has ({names})")
        for name, constant in self.fixed.items():
            is_default = name in defaults and leaves[name] is defaults[name]
            given: Any = self._default_texts[name] if is_default else leaves[name]
            # An ONNX model takes its shapes and axes as tensors.
            given = given.tolist() if is_tensor(given) and not self.from_torch else given
            found = "a tensor" if _is_array(given) else repr(given)
            if found != constant.text:
                raise ExecutionError(
                    f'the argument "{name}" was compiled in as {constant}, so it cannot be '
                    f"{found}; compile again with the new value"
                )
        for name in self.inputs:
            if isinstance(leaves[name], Constant):
                if not is_tensor(defaults.get(name)):
                    raise ExecutionError(f'{takes}, so "{name}" must be given as a tensor')
                leaves[name] = defaults[name]
            if self.from_torch and not is_tensor(leaves[name]):
                found = type(leaves[name]).__name__
                raise ExecutionError(f'the input "{name}" must be a tensor, not {found}')
        for name, order in self.orders.items():
            self._check_layout(name, leaves[name], order)
        return [leaves[name] for name in self.inputs]

    def _check_layout(self, name: str, tensor: Any, order: tuple[int, ...]) -> None:
        is_shifted = name in self.anchored and getattr(tensor, "storage_offset", int)()
        if len(tensor.shape) == len(order) and (
            is_shifted or order_in_memory(tensor, order) != order
        ):
            is_plain = list(order) == sorted(order)
            copy = "a contiguous copy" if is_plain else "a copy with the example's strides"
            raise ExecutionError(
                f'the model depends on how the input "{name}" lies in memory; pass {copy}'
            )

    def unflatten(self, outputs: Sequence[Any]) -> Any:
        assert self.results is not None
        return _build(self.results, outputs)

    def _bind(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], parts: Parts
    ) -> Iterator[tuple[str, Any]]:
        known = {*self.inputs, *self.fixed}

        def leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
            found = None if name in known else parts(value)
            if found is None:
                yield name, value
            for key, item in found or ():
                # Export may leave out the fields of a dataclass that are None.
                if not (item is None and is_dataclass(value)) or f"{name}.{key}" in known:
                    yield from leaves(f"{name}.{key}", item)

        keywords = {self._identifiers.get(name, name): value for name, value in kwargs.items()}
        given = self._signature.bind(*args, **keywords).arguments
        for parameter in self.parameters:
            if (identifier := self._identifiers[parameter.name]) in given:
                yield from leaves(parameter.name, given[identifier])
            else:
                yield from (parameter.default or {}).items()

    @cached_property
    def _identifiers(self) -> dict[str, str]:
        """An input in IR may have a name that Python's parameters may not."""
        names = [p.name for p in self.parameters]
        unused = "_" * max(map(len, names), default=0) + "_"
        return {
            name: name if name.isidentifier() and not keyword.iskeyword(name) else f"{unused}{n}"
            for n, name in enumerate(names)
        }

    @cached_property
    def _default_texts(self) -> dict[str, Constant]:
        return {name: text for p in self.parameters for name, text in (p.default or {}).items()}

    @cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.Signature(
            [
                inspect.Parameter(
                    self._identifiers[p.name],
                    getattr(inspect.Parameter, p.kind.upper()),
                    default=inspect.Parameter.empty if p.default is None else None,
                )
                for p in self.parameters
            ]
        )

    @cached_property
    def _plain_count(self) -> int | None:
        """How many positional tensors make a call that needs no further check, if any do."""
        if self.orders:
            return None
        marks = [_Mark() for _ in self.inputs]
        try:
            leaves = dict(self._bind(marks, {}, plain_parts))
        except TypeError:
            return None
        expected = {**self.fixed, **dict(zip(self.inputs, marks, strict=True))}
        return len(marks) if leaves == expected else None


class _Mark:
    """Stands for a tensor, and equals only itself."""


def _is_array(value: object) -> bool:
    """A tensor, but not one of NumPy's scalars, which has no length."""
    return is_tensor(value) and hasattr(value, "__len__")


@cache
def _named_tuple(name: str, keys: tuple[str, ...]) -> Any:
    return namedtuple(name, keys, rename=True)


def _build(tree: Tree, outputs: Sequence[Any]) -> Any:
    if isinstance(tree, int):
        return outputs[tree]
    if isinstance(tree, Constant):
        return tree.value
    items, keys = [_build(item, outputs) for item in tree.items], [key.value for key in tree.keys]
    if tree.kind in ("tuple", "list"):
        return tuple(items) if tree.kind == "tuple" else items
    if tree.kind == "namedtuple":
        return _named_tuple(tree.name, tuple(keys))(*items)
    return (dict if tree.kind == "dict" else Record)(zip(keys, items, strict=True))
