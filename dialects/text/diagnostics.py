"""Saying where an error is: a line of textual IR with a caret, or a model's module and line."""

import linecache
import os
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate

from xdsl.dialects.builtin import (
    ArrayAttr,
    FileLineColLoc,
    FusedLoc,
    IntAttr,
    NameLoc,
    StringAttr,
)
from xdsl.ir import Attribute, Operation

from meshloom.core.errors import Error, InternalError, Position

_SHOWN = 160
"""The most characters of a line that a message quotes."""


class Source(str):
    """A file's name that also holds its text, so that the text lives as long as its ops do."""

    _lines: list[str]
    _starts: list[int]
    _first: int

    @staticmethod
    def of(name: str, text: str, first_line: int = 1) -> "Source":
        # A name that is not UTF-8 could not be printed in a location.
        source = Source(name.encode("utf-8", "replace").decode())
        source._lines, source._first = text.split("\n"), first_line
        source._starts = [0, *accumulate(len(line) + 1 for line in source._lines[:-1])]
        return source

    def location(self, offset: int) -> FileLineColLoc:
        index = bisect_right(self._starts, offset) - 1
        line, column = index + self._first, offset - self._starts[index] + 1
        return FileLineColLoc(StringAttr(self), IntAttr(line), IntAttr(column))

    def line(self, number: int) -> str:
        return self._lines[number - self._first]


@contextmanager
def blaming(op: Operation) -> Iterator[None]:
    """An error that does not yet say where it is comes from this op."""
    location = op.location
    try:
        yield
    except Error as error:
        locate(error, location)
        raise


def at(op: Operation, error: Error) -> Error:
    """The error, which now says that it comes from this op."""
    locate(error, op.location)
    return error


def locate(error: Error, location: Attribute, width: int = 1) -> None:
    """Adds a location to the message, unless it has one. `width` is that of the caret."""
    if error.position or isinstance(error, InternalError):
        return
    module, written = _origin(location)
    if written is None:
        if module:
            error.place(Position("", 0, 0), f'{error}\n  in "{module}"')
        return
    position = Position(str(written.filename.data), written.line.data, written.column.data)
    text = _quoted(written.filename.data, position.line)
    if position.column and not module:
        excerpt = _excerpt(text, position.column, width)
        error.place(position, "\n".join([f"{position}: {error}", *excerpt]))
    else:
        inside, line = f'in "{module}", ' * bool(module), text.strip()[:_SHOWN]
        where = f"{inside}at {position.file}:{position.line}" + f": {line}" * bool(line)
        error.place(position, f"{error}\n  {where}")


def _origin(location: Attribute) -> tuple[str, FileLineColLoc | None]:
    """The innermost name, which is a module's path, and the line. Of fused ops, the first's."""
    name = ""
    while isinstance(location, NameLoc | FusedLoc):
        if isinstance(location, NameLoc):
            name, location = location.desc.data, location.location
        elif isinstance(location.locations, ArrayAttr) and location.locations.data:
            location = location.locations.data[0]
        else:
            break
    return name, location if isinstance(location, FileLineColLoc) else None


def _quoted(file: str, line: int) -> str:
    if isinstance(file, Source):
        return file.line(line)
    # IR can name any path, and only a program's source is worth reading.
    is_source = file.endswith((".py", ".mlir")) and os.path.isfile(file)
    return linecache.getline(file, line) if is_source else ""


def _excerpt(text: str, column: int, width: int) -> list[str]:
    if not text.strip():
        return []
    indent = min(len(text) - len(text.lstrip()), column - 1)
    start = max(indent, min(column - 1 - _SHOWN // 2, len(text) - _SHOWN))
    shown = "".join(c if c.isprintable() else " " for c in text[start : start + _SHOWN]).rstrip()
    offset = min(column - 1 - start, _SHOWN)
    return [f"  {shown}", f"  {' ' * offset}{'^' * max(1, min(width, len(shown) - offset))}"]
