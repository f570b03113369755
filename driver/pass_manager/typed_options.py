"""A pass's options, which are its dataclass fields, read by their declared types."""

import csv
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, replace
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from xdsl.utils.arg_spec import ArgSpec, ArgSpecConvertible

from meshloom.core.dtypes import DType
from meshloom.core.errors import CompileError, suggestion

T = TypeVar("T", bound=ArgSpecConvertible)

_TRUTHS = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def option_types(kind: type[ArgSpecConvertible]) -> dict[str, Any]:
    hints = get_type_hints(kind)
    return {f.name: hints[f.name] for f in fields(kind) if f.init and f.name != "name"}


def typed_options(kind: type[ArgSpecConvertible], given: Mapping[str, object]) -> dict[str, object]:
    """Each value is of its option's type already, or is text that is read as that type."""
    types, typed = option_types(kind), {}
    for key, value in given.items():
        if (option := key.replace("-", "_")) not in types:
            listed = f"; it has {', '.join(types)}" if types else "; it has none"
            raise CompileError(f'{kind.name} has no option "{key}"{listed}{suggestion(key, types)}')
        try:
            typed[option] = _read(value, types[option])
        except ValueError:
            shown = f'"{value}"' if isinstance(value, str) else repr(value)
            expected = _describe(types[option])
            raise CompileError(f"{kind.name}.{option}: expected {expected}, not {shown}") from None
    return typed


def with_options(step: T | type[T], options: Mapping[str, Any]) -> T:
    """A pass with these typed options, and otherwise with its own or its class's defaults."""
    if isinstance(step, type):
        for option in sorted(step.required_fields() - options.keys()):
            raise CompileError(f"{step.name} needs a value for {step.name}.{option}")
    try:
        return step(**options) if isinstance(step, type) else replace(step, **options)
    except (TypeError, ValueError) as error:
        raise CompileError(f"{step.name}: {error}") from error


def from_spec(kind: type[T], spec: ArgSpec, config: Mapping[str, object]) -> T:
    """`name{option=value}`, in which xDSL has guessed each value's type from its looks."""

    def value(items: tuple[object, ...]) -> object:
        texts = tuple(str(item).lower() if isinstance(item, bool) else str(item) for item in items)
        return _Item(texts[0]) if len(texts) == 1 else tuple(map(_Item, texts)) or None

    given = {option: value(items) for option, items in spec.parameters.items()}
    return with_options(kind, {**typed_options(kind, given), **config})


class _Item(str):
    """Text that is one value as it stands, whatever commas and quotes it holds."""


def _read(value: object, hint: Any) -> object:
    """Raises `ValueError` if the value is not of this type."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        if NoneType in arguments and str(value).strip().lower() == "none":
            return None
        for choice in arguments:
            with suppress(ValueError):
                return _read(value, choice)
    elif origin is tuple:
        return tuple(_read(item, arguments[0]) for item in _items(value))
    elif origin is Literal:
        for choice in arguments:
            if _spelled(choice) == _spelled(value):
                return choice
    elif isinstance(value, str):
        return _parse(value, hint)
    elif type(value) is hint:
        return value
    elif type(value) is int and hint is float:
        return float(value)
    raise ValueError


def _items(value: object) -> list[object]:
    if isinstance(value, _Item):
        return [value]
    if isinstance(value, str):
        rows = csv.reader(value.splitlines(), skipinitialspace=True)
        return [_Item(item.strip()) for row in rows for item in row]
    if value is None or isinstance(value, list | tuple):
        return list(value or ())
    raise ValueError


def _unquoted(text: str) -> str:
    is_quoted = len(text) > 1 and text[0] == text[-1] == '"' and not isinstance(text, _Item)
    return text[1:-1] if is_quoted else str(text)


def _spelled(value: object) -> object:
    text = _unquoted(str(value).strip()).lower()
    return DType.spelled(text) or text


def _parse(text: str, hint: Any) -> object:
    if hint is str and text:
        return _unquoted(text)
    if hint is bool and (word := text.strip().lower()) in _TRUTHS:
        return _TRUTHS[word]
    if hint in (int, float):
        return hint(text)
    raise ValueError


def _describe(hint: Any) -> str:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return " or ".join(map(_describe, arguments))
    if origin is tuple:
        return f"a list between commas, each {_describe(arguments[0])}"
    if origin is Literal:
        return f"one of {', '.join(map(str, arguments))}"
    return "none" if hint is NoneType else _KINDS.get(hint, str(hint))
