"""Aligned columns of plain text."""

from collections.abc import Iterable, Sequence


def printable(name: str) -> str:
    """A model chooses its modules' names, which must not reach the terminal as control codes."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in name)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    padded = ("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
    return "\n".join(padded) if lines[1:] else ""
