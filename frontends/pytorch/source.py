"""Where in the user's model a node came from."""

import re
import sysconfig
import traceback
from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path

import torch
from torch.fx import Node
from xdsl.dialects.builtin import FileLineColLoc, IntAttr, NameLoc, NoneAttr, StringAttr

_FRAME = re.compile(r'File "(.+)", line (\d+), in .*(?:\n +(?!File ")(.*))?')
_FRONTEND = Path(__file__).parent


@cache
def is_users(filename: str) -> bool:
    """Whether a file is no part of PyTorch, of this frontend or of Python itself."""
    path = Path(filename)
    packages = Path(torch.__file__).parent, _FRONTEND
    is_standard = path.parent == Path(sysconfig.get_path("stdlib"))
    return not (is_standard or any(map(path.is_relative_to, packages)))


def frames_in(trace: str) -> list[tuple[str, str, str]]:
    """The file, line number and text of each frame of a printed traceback."""
    return _FRAME.findall(trace)


def frame_of(node: Node) -> tuple[str, str, str] | None:
    """The user's innermost frame, or else the innermost."""
    return _innermost(node.stack_trace or "")


@lru_cache(maxsize=1 << 12)
def _innermost(trace: str) -> tuple[str, str, str] | None:
    frames = [frame for frame in frames_in(trace) if not Path(frame[0]).is_relative_to(_FRONTEND)]
    return max(reversed(frames), key=lambda frame: is_users(frame[0]), default=None)


def _module_path(node: Node) -> str:
    stack = list(node.meta.get("nn_module_stack", {}).values())
    return str(stack[-1][0]) if stack else ""


def location(node: Node, rename: Callable[[str], str]) -> NameLoc:
    frame = frame_of(node)
    line = frame and FileLineColLoc(StringAttr(frame[0]), IntAttr(int(frame[1])), IntAttr(0))
    return NameLoc(StringAttr(rename(_module_path(node))), line or NoneAttr())


def place(node: Node) -> str:
    """A phrase to follow the name of the node's op in a message."""
    frame, path = frame_of(node), _module_path(node)
    return f' in "{path}"' * bool(path) + (" at {}:{}: {}".format(*frame) if frame else "")


def place_here() -> str:
    """A line for a message, with the user's innermost frame of the running call."""
    frames = [each for each in traceback.extract_stack() if is_users(each.filename)]
    return "".join(f"\n  at {each.filename}:{each.lineno}: {each.line}" for each in frames[-1:])
