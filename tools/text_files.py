"""Reading a user's text or conversation, from a file or from standard input."""

import codecs
import json
import sys
from pathlib import Path
from typing import Any

from meshloom.core.errors import ExecutionError


def read_text(name: str) -> str:
    """UTF-8, or UTF-16 with its mark, and with any system's line ends. "-" is standard input."""
    try:
        data = sys.stdin.buffer.read() if name == "-" else Path(name).expanduser().read_bytes()
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return data.decode("utf-16" if is_wide else "utf-8-sig").replace("\r\n", "\n")
    except OSError as error:
        raise ExecutionError(f"cannot read {_called(name)}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ExecutionError(f"{_called(name)} is not UTF-8, at byte {error.start}") from None


def read_messages(name: str) -> list[dict[str, Any]]:
    """A JSON list of messages, an object with them as "messages", or a message on each line."""
    text = read_text(name)
    try:
        try:
            found = json.loads(text)
        except json.JSONDecodeError as error:
            if error.msg != "Extra data":
                raise
            found = [json.loads(line) for line in text.split("\n") if line.strip()]
    except (ValueError, RecursionError) as error:
        raise ExecutionError(f"{_called(name)} is not JSON: {error}") from None
    if isinstance(found, dict):
        found = found.get("messages", [found])
    if not (isinstance(found, list) and found and all(isinstance(each, dict) for each in found)):
        raise ExecutionError(f'{_called(name)} is no list of {{"role": ..., "content": ...}}')
    return found


def _called(name: str) -> str:
    return "standard input" if name == "-" else name
