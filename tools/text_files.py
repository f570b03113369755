"""Reading a user's text or conversation, from a file or from standard input."""

import codecs
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from meshloom.core.errors import ExecutionError

_VISIBLE = re.compile(r"\S")


def read_text(name: str) -> str:
    """UTF-8, or UTF-16 with its mark, and with any system's line ends. "-" is standard input."""
    try:
        data = sys.stdin.buffer.read() if name == "-" else Path(name).expanduser().read_bytes()
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return re.sub(r"\r\n?", "\n", data.decode("utf-16" if is_wide else "utf-8-sig"))
    except OSError as error:
        raise ExecutionError(f"cannot read {_called(name)}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ExecutionError(f"{_called(name)} is not UTF-8, at byte {error.start}") from None


def read_messages(name: str) -> list[dict[str, Any]]:
    """A JSON list of messages, an object with them as "messages", or a message on each line."""
    try:
        values = list(_json_values(read_text(name)))
    except (ValueError, RecursionError) as error:
        raise ExecutionError(f"{_called(name)} is not JSON: {error}") from None
    found = values[0] if len(values) == 1 else values
    if isinstance(found, dict):
        for key in (key for key in ("system", "tools") if found.get(key)):
            raise ExecutionError(
                f'{_called(name)} has "{key}", but only its "messages" can be used'
            )
        found = found.get("messages", [found])
    if not (isinstance(found, list) and found and all(isinstance(each, dict) for each in found)):
        raise ExecutionError(f'{_called(name)} is no list of {{"role": ..., "content": ...}}')
    return found


def _json_values(text: str) -> Iterator[Any]:
    """One after another, so that an error has its place in the whole text."""
    end = 0
    while start := _VISIBLE.search(text, end):
        value, end = json.JSONDecoder().raw_decode(text, start.start())
        yield value


def _called(name: str) -> str:
    return "standard input" if name == "-" else name
