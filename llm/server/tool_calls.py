"""How a model writes calls of tools, and reading them out of its answer as it streams."""

from __future__ import annotations

import json
import re
import secrets
import string
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

SPACE = " \t\r\n"
_TAG = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")
# Mistral's templates take only ids of nine letters and digits.
_ID_LETTERS, _ID_LENGTH = string.ascii_letters + string.digits, 9


@dataclass(frozen=True)
class CallFormat:
    """Calls are `opening NAME middle ARGUMENTS (between NAME middle ARGUMENTS)* closing`, with the
    arguments in JSON. Without `between`, a message has only one.
    """

    opening: str
    middle: str
    between: str | None
    closing: str

    @property
    def tag(self) -> str | None:
        """What announces a call after other text. Without one, a call is the whole message."""
        found = _TAG.match(self.opening)
        return found[0] if found else None

    @property
    def is_repeated(self) -> bool:
        """Whether each call has an opening and a closing of its own, with only space between."""
        if self.between is None or not self.between.startswith(self.closing):
            return False
        return self.between.removeprefix(self.closing).lstrip(SPACE) == self.opening

    def write(self, calls: Iterable[tuple[str, Any]]) -> str:
        each = (name + self.middle + json.dumps(given, ensure_ascii=False) for name, given in calls)
        return self.opening + (self.between or "").join(each) + self.closing


HERMES = CallFormat(
    '<tool_call>\n{"name": "',
    '", "arguments": ',
    '}\n</tool_call>\n<tool_call>\n{"name": "',
    "}\n</tool_call>",
)
"""The format that most models have seen, and so the one for a template that has none."""


@dataclass
class CallPart:
    """More of the arguments of an answer's call number `index`. The first part names the tool."""

    index: int
    arguments: str
    name: str | None = None
    id: str | None = None


class CallReader:
    """Parts an answer into content and calls. A grammar has made sure that it fits the format.

    With `after_text`, the format's tag starts the calls anywhere. Otherwise they are all or none of
    the answer, and with `is_required` all of it, however early it is cut off.
    """

    def __init__(self, format: CallFormat, after_text: bool, is_required: bool = False) -> None:
        self._format, self._tag = format, format.tag if after_text else None
        self._unread, self.is_calling, self._is_content = "", is_required, False
        self._calls, self._arguments = 0, _JsonObject()

    @property
    def has_whole_calls(self) -> bool:
        return self._calls > 0 and not self._arguments.is_open

    @property
    def is_over(self) -> bool:
        """Whether other text follows a call. A message has no place for it, so it ends there."""
        format = self._format
        if not (format.is_repeated and self.has_whole_calls):
            return False
        after = self._unread[len(format.closing) :].lstrip(SPACE)
        return not format.opening.startswith(after[: len(format.opening)])

    def add(self, text: str, is_last: bool) -> tuple[str, list[CallPart]]:
        self._unread += text
        content = "" if self.is_calling else self._content(is_last)
        parts = []
        while self.is_calling and (part := self._next_part()):
            parts.append(part)
        return content, parts

    def _content(self, is_last: bool) -> str:
        """Holds back what may turn out to start a call, and the white space before that."""
        text = self._unread
        if self._tag is None:
            opening = self._format.opening
            self.is_calling = not self._is_content and text.startswith(opening)
            if self.is_calling or (not (self._is_content or is_last) and opening.startswith(text)):
                return ""
            self._is_content, end = True, len(text)
        elif (at := text.find(self._tag)) >= 0:
            self.is_calling, self._unread = True, text[at:]
            return text[:at].rstrip()
        elif is_last:
            end = len(text)
        else:
            starts = range(max(len(text) - len(self._tag), 0), len(text) + 1)
            end = len(text[: next(n for n in starts if self._tag.startswith(text[n:]))].rstrip())
        self._unread = text[end:]
        return text[:end]

    def _next_part(self) -> CallPart | None:
        if self._arguments.is_open:
            return CallPart(self._calls - 1, self._read_arguments()) if self._unread else None
        format = self._format
        lead = re.escape(format.opening)
        if self._calls and format.is_repeated:
            lead = f"{re.escape(format.closing)}[{SPACE}]*{lead}"
        elif self._calls and format.between is not None:
            lead = re.escape(format.between)
        head = rf"{lead}([\w.-]+?){re.escape(format.middle)}(?=\{{)"
        if not (found := re.match(head, self._unread)):
            return None
        self._calls, self._unread = self._calls + 1, self._unread[found.end() :]
        id = "".join(secrets.choice(_ID_LETTERS) for _ in range(_ID_LENGTH))
        return CallPart(self._calls - 1, self._read_arguments(), found[1], id)

    def _read_arguments(self) -> str:
        end = self._arguments.take(self._unread)
        text, self._unread = self._unread[:end], self._unread[end:]
        return text


class _JsonObject:
    """Finds the end of an object that is known to be valid."""

    def __init__(self) -> None:
        self._depth, self._in_string, self._is_escaped = 0, False, False

    @property
    def is_open(self) -> bool:
        return self._depth > 0

    def take(self, text: str) -> int:
        """How many of these next characters belong to it."""
        for count, letter in enumerate(text, 1):
            if self._is_escaped:
                self._is_escaped = False
            elif self._in_string:
                self._in_string, self._is_escaped = letter != '"', letter == "\\"
            else:
                self._in_string = letter == '"'
                self._depth += (letter == "{") - (letter == "}")
                if not self._depth:
                    return count
        return len(text)
