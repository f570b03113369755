"""The limits of textual IR, which are checked before the work that they would make endless."""

import re
from collections.abc import Iterator
from typing import TypeAlias

from xdsl.utils.exceptions import ParseError
from xdsl.utils.lexer import Input, Span

from meshloom.core.errors import CompileError

MAX_BYTES = 64 << 20
MAX_NESTING = 64
MAX_ALIAS_LENGTH = 1 << 20
MAX_OPS = 1_000_000

Aliases: TypeAlias = dict[str, tuple[int, int]]
"""The length and the nesting of each alias, were the aliases in it written out."""

_BRACKET = re.compile(r'"(?:\\.|[^"\\\n])*"?|//.*|->|<=|([(\[{<])|([)\]}>])')
_STRING = re.compile(r'//.*|"(?:[^"\\\n\v\f]|\\["nt\\]|\\[0-9A-Fa-f]{2})*+(?P<end>.?)')


def too_large(name: str) -> CompileError:
    return CompileError(f"{name} is larger than {MAX_BYTES >> 20} MiB, the limit for textual IR")


def _depths(text: str) -> Iterator[tuple[int, int]]:
    """The position of each opening bracket, and how many are open there."""
    depth = 0
    for match in _BRACKET.finditer(text):
        if match[1]:
            yield match.start(), (depth := depth + 1)
        elif match[2]:
            depth -= 1


def check_text(text: str, name: str) -> None:
    if len(text) > MAX_BYTES:
        raise too_large(name)
    # On a string that does not end, xDSL's lexer takes time exponential in the length of the line.
    for match in _STRING.finditer(text):
        if match["end"] not in (None, '"'):
            is_escape = match["end"] == "\\"
            start = match.end() - 1 if is_escape else match.start()
            why = "write a backslash as \\\\" if is_escape else "this string has no closing quote"
            raise ParseError(Span(start, start + 1, Input(text, name)), why)
    for position, depth in _depths(text):
        if depth > MAX_NESTING:
            raise _too_deep(Span(position, position + 1, Input(text, name)))


def check_alias(name: str, definition: Span, known: Aliases) -> None:
    """Sixty lines, each of which uses the one before twice, would stand for exabytes."""
    words = re.findall(r"//.*|[!#][\w$.-]+", definition.text)
    used = [known[word] for word in words if word in known]
    length = definition.len + sum(length for length, _ in used)
    own = max((depth for _, depth in _depths(definition.text)), default=0)
    known[name] = length, own + max((depth for _, depth in used), default=0)
    if known[name][1] > MAX_NESTING:
        raise _too_deep(definition)
    if used and length > MAX_ALIAS_LENGTH:
        raise ParseError(definition, f"{name} stands for more than {MAX_ALIAS_LENGTH} characters")


def _too_deep(span: Span) -> ParseError:
    return ParseError(span, f"the input is nested too deeply; the limit is {MAX_NESTING} levels")
