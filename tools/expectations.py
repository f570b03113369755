"""Checking an error against the `// expected-error {{text}}` comments in IR text."""

import re
from typing import NamedTuple

from meshloom.core.errors import CompileError, Error

_COMMENT = re.compile(r"//\s*(?:.*\}\}\s*)?expected-(?:error|warning|note|remark)")
_DIRECTIVE = re.compile(
    r"expected-error(?P<pattern>-re)?\s*(?:@(?P<where>[+-][0-9]{1,9}|above|below))?\s*"
    r"\{\{(?P<text>.*?\}*)\}\}\s*(?=$|expected-)"
)


class _Expected(NamedTuple):
    """A comment on the line `written`, about the line `line`."""

    written: int
    line: int
    text: str
    pattern: re.Pattern[str]


def is_for_filecheck(text: str) -> bool:
    """Whether the file expects nothing itself, and has `CHECK` lines to judge what is printed."""
    return not _COMMENT.search(text) and bool(re.search(r"//\s*CHECK[\w-]*:", text))


def check_errors(text: str, name: str, first_line: int, error: Error | None) -> list[str]:
    """The mismatches. An error that has no line in this file meets an expectation on any line."""
    expected, found = _expectations(text, name, first_line), []
    if error is not None:
        position = error.position
        line = position.line if position and position.file == name else None
        for each in expected:
            if line in (None, each.line) and each.pattern.search(error.reason):
                expected.remove(each)
                break
        else:
            found.append(f"{error}\n  no expected-error comment for that line has this text")
    return found + [
        f'{name}:{each.written}: the expected error "{each.text}" did not occur on line {each.line}'
        for each in expected
    ]


def _expectations(text: str, name: str, first_line: int) -> list[_Expected]:
    lines, found = dict(enumerate(text.split("\n"), first_line)), []
    code = [n for n, line in lines.items() if line.strip() and not line.lstrip().startswith("//")]
    for number, line in lines.items():
        if not (comment := _COMMENT.search(line)):
            continue
        start = line.index("expected-", comment.start())
        while start < len(line):
            if not (match := _DIRECTIVE.match(line, start)):
                raise CompileError(
                    f"{name}:{number}: cannot read this expectation; write "
                    "expected-error {{text}}, perhaps with @+1, @-1, @above or @below before {{"
                )
            if match["where"] == "below":
                about = next((n for n in code if n > number), number)
            elif match["where"] == "above":
                about = next((n for n in reversed(code) if n < number), number)
            else:
                about = number + int(match["where"] or 0)
            try:
                pattern = _pattern(match["text"], bool(match["pattern"]))
            except re.error as error:
                raise CompileError(f"{name}:{number}: bad regular expression: {error}") from None
            found.append(_Expected(number, about, match["text"], pattern))
            start = match.end()
    return found


def _pattern(text: str, has_patterns: bool) -> re.Pattern[str]:
    """In `expected-error-re`, what stands in further double braces is a regular expression."""
    parts = re.split(r"\{\{(.*?\}*)\}\}", text.strip()) if has_patterns else [text.strip()]
    return re.compile("".join(f"(?:{p})" if n % 2 else re.escape(p) for n, p in enumerate(parts)))
