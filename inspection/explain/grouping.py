"""Showing once what each layer repeats."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields, is_dataclass, replace
from itertools import groupby
from typing import Any, Generic, NamedTuple, TypeVar

from meshloom.core.layout import Layout
from meshloom.inspection.explain.facts import Name

T = TypeVar("T")

_NUMBER = re.compile(r'(?<![^."])[0-9]{1,18}(?![^."])')


class Fold(NamedTuple, Generic[T]):
    """`item` has a `*` for each number that differs among the `count` that it stands for.

    `layers` lists the values of the first such number, as in `0-6, 8`.
    """

    item: T
    count: int  # type: ignore[assignment]
    layers: str


def _renumbered(value: Any, number: Callable[[str], str]) -> Any:
    """With another text for each number in each of its names."""
    if isinstance(value, Name):
        return Name(_NUMBER.sub(lambda match: number(match[0]), value))
    if isinstance(value, tuple):
        return tuple(_renumbered(item, number) for item in value)
    if is_dataclass(value) and not isinstance(value, type | Layout):
        parts = {each.name: getattr(value, each.name) for each in fields(value)}
        return replace(value, **{name: _renumbered(part, number) for name, part in parts.items()})
    return value


def _runs(numbers: Iterable[int]) -> Iterator[str]:
    for _, run in groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in run)
        yield f"{first}-{rest[-1]}" if rest else str(first)


def _fold(first: T, rows: list[list[str]]) -> Fold[T]:
    columns = list(zip(*rows, strict=True))
    texts = iter(column[0] if len(set(column)) == 1 else "*" for column in columns)
    layers = next((column for column in columns if len(set(column)) > 1), ())
    item = _renumbered(first, lambda _: next(texts))
    return Fold(item, len(rows), ", ".join(_runs(map(int, layers))))


def folded(items: Iterable[T]) -> list[Fold[T]]:
    """Joins the items that differ only in the numbers in their names. A layer that differs in
    anything else keeps a row, and its number.
    """
    groups: dict[T, tuple[T, list[list[str]]]] = {}
    for item in items:
        numbers: list[str] = []

        def noted(number: str, numbers: list[str] = numbers) -> str:
            numbers.append(number)
            return "\0"

        groups.setdefault(_renumbered(item, noted), (item, []))[1].append(numbers)
    return [_fold(*group) for group in groups.values()]
