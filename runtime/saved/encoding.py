"""Between frozen dataclasses and JSON, by their type hints.

A dataclass is an object with its fields' names. Where a field takes one of several dataclasses,
`"is"` says which. Sizes, types, meshes and placements are written as in the IR. A field that is
absent takes its default. One that is unknown is refused, since ignoring it could change results.
"""

import dataclasses
from collections.abc import Callable, Mapping
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, TypeAlias, TypeVar, Union, get_args, get_origin, get_type_hints

from meshloom.core.convention import Constant
from meshloom.core.dtypes import DType
from meshloom.core.mesh import Mesh
from meshloom.core.placement import Placement, parse_placement
from meshloom.core.sizes import Expr, parse_size

T = TypeVar("T")

_ByType: TypeAlias = Mapping[Any, Callable[[Any], Any]]

_TAG = "is"
_PARSERS: _ByType = {
    Expr: parse_size,
    DType: {dtype.text: dtype for dtype in DType}.__getitem__,
    Mesh: lambda text: Mesh.parse(text, keep_case=True) if text else Mesh(),
    Placement: lambda text: parse_placement(text) if text else (),
    Constant: Constant,
}
_PRINTERS: _ByType = {
    **dict.fromkeys(_PARSERS, str),
    Placement: lambda entries: ", ".join(map(str, entries)),
}

_RENAMED = {
    "Executable": {"card": "gpu"},
    "KernelCode": {"traffic": "bytes", "operations": "flops"},
}
"""For each class, the fields that older programs store under another name."""


class UnknownFieldError(ValueError):
    """Its message is the name of a field, or of a kind of object, that this version lacks."""


class Encoding:
    """`special` has the functions that write some types."""

    def __init__(self, special: _ByType) -> None:
        self._special = {**_PRINTERS, **special}

    def fields(self, value: Any) -> dict[str, Any]:
        kind: Any = type(value)
        return {name: self._encode(getattr(value, name), h) for name, h in _hints(kind).items()}

    def _encode(self, value: Any, hint: Any) -> Any:
        if hint in self._special:
            return self._special[hint](value)
        origin, arguments = _split(hint)
        if origin is Union:
            option = type(value) if type(value) in arguments else _only_compound(arguments)
            data = self._encode(value, option)
            is_tagged = isinstance(data, dict) and len(_objects(arguments)) > 1
            return {_TAG: option.__name__.lower(), **data} if is_tagged else data
        if origin is tuple:
            return list(map(self._encode, value, _items(arguments, len(value))))
        if origin is Mapping:
            return {key: self._encode(item, arguments[1]) for key, item in value.items()}
        return self.fields(value) if dataclasses.is_dataclass(hint) else value


class Decoding:
    """`special` has the functions that read some types."""

    def __init__(self, special: _ByType) -> None:
        self._special = {hint: cache(parse) for hint, parse in {**_PARSERS, **special}.items()}

    def build(self, data: Mapping[str, Any], kind: Callable[..., T]) -> T:
        """Raises `ValueError`, `TypeError`, `LookupError` or an `Error` if the data do not fit."""
        hints, renamed = _hints(kind), _RENAMED.get(kind.__name__, {})
        data = {renamed.get(name, name): item for name, item in data.items()}
        for name in data.keys() - hints.keys():
            raise UnknownFieldError(f"{kind.__name__.lower()}.{name}")
        return kind(**{name: self._decode(item, hints[name]) for name, item in data.items()})

    def _decode(self, data: Any, hint: Any) -> Any:
        if hint in self._special:
            return self._special[hint](data)
        origin, arguments = _split(hint)
        if origin is Union:
            return self._decode_one_of(data, arguments)
        if origin is tuple and isinstance(data, list):
            return tuple(map(self._decode, data, _items(arguments, len(data))))
        if origin is Mapping and isinstance(data, dict):
            return {key: self._decode(item, arguments[1]) for key, item in data.items()}
        if isinstance(hint, type) and dataclasses.is_dataclass(hint) and isinstance(data, dict):
            return self.build(data, hint)
        if type(data) is hint or (origin is Literal and data in arguments):
            return data
        raise ValueError(f"{data!r:.40} is no {getattr(hint, '__name__', hint)}")

    def _decode_one_of(self, data: Any, options: tuple[Any, ...]) -> Any:
        if type(data) in options:
            return data
        if len(objects := _objects(options)) < 2 or not isinstance(data, dict):
            fitting = tuple(o for o in options if (o in _PARSERS) == isinstance(data, str))
            return self._decode(data, _only_compound(fitting))
        if data[_TAG] not in objects:
            raise UnknownFieldError(data[_TAG])
        return self.build({n: item for n, item in data.items() if n != _TAG}, objects[data[_TAG]])


@cache
def _split(hint: Any) -> tuple[Any, tuple[Any, ...]]:
    origin = get_origin(hint)
    return Union if origin is UnionType else origin, get_args(hint)


@cache
def _hints(kind: Any) -> dict[str, Any]:
    hints = get_type_hints(kind)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}


@cache
def _objects(options: tuple[Any, ...]) -> dict[str, Any]:
    """The options that are written as objects, by their tags."""
    found: list[Any] = [o for o in options if dataclasses.is_dataclass(o) and o not in _PARSERS]
    return {each.__name__.lower(): each for each in found}


def _only_compound(options: tuple[Any, ...]) -> Any:
    """The one option that is none of JSON's scalars."""
    (option,) = (each for each in options if each not in (NoneType, bool, int, float, str))
    return option


def _items(arguments: tuple[Any, ...], count: int) -> tuple[Any, ...]:
    if arguments[-1] is not ... and len(arguments) != count:
        raise ValueError(f"a list has {count} items in place of {len(arguments)}")
    return arguments[:1] * count if arguments[-1] is ... else arguments
