"""The `for` statements of a running function, from its bytecode, and its local variables."""

import ctypes
import dis
import inspect
import operator
import sys
from abc import ABCMeta
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise, takewhile
from types import CodeType, FrameType
from typing import NamedTuple

import torch

_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_ENDS_A_HEADER = "STORE", "POP", "RETURN", "YIELD"
_PASSING = "torch.", "meshloom.frontends.pytorch."
_INSPECTORS = id, type, operator.is_, operator.is_not
_ATTRIBUTES = "LOAD_ATTR", "LOAD_METHOD"
_LIBRARIES = sys.stdlib_module_names | {"meshloom", "sympy", "torch"}


class Question(NamedTuple):
    """A line may pass `variables` to whatever is named `callee`. Without one, it inspects them."""

    callee: str | None
    variables: frozenset[str]


class For(NamedTuple):
    """A `for` statement. Its `header` computes what it iterates over, and ends by starting on it.

    The body assigns the variables `stored`, of which it cannot see the old values of those that
    are `fresh`. It calls `append` on those that are `appended`.
    """

    header: range
    body: range
    stored: frozenset[str]
    fresh: frozenset[str]
    appended: frozenset[str]
    questions: frozenset[Question]
    escapes: bool
    """Whether the body assigns a global, or hands control to the caller."""


def _variables(instruction: dis.Instruction) -> list[tuple[str, bool]]:
    """The local variables that it uses, each with whether it assigns it."""
    if instruction.opcode not in (*dis.haslocal, *dis.hasfree):
        return []
    names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
    verbs = [word for word in instruction.opname.split("_") if word in ("LOAD", "STORE", "DELETE")]
    return [(name, verb == "STORE") for name, verb in zip(names, verbs, strict=False)]


def _is_straight(instruction: dis.Instruction) -> bool:
    return instruction.opcode not in _JUMPS


def _loaded(line: Sequence[dis.Instruction]) -> frozenset[str]:
    """The variables that are read, other than for an attribute."""
    whole = (each for each, following in pairwise(line) if following.opname not in _ATTRIBUTES)
    return frozenset(name for each in whole for name, is_store in _variables(each) if not is_store)


def _questions(body: Sequence[dis.Instruction]) -> Iterator[Question]:
    lines = defaultdict[object, list[dis.Instruction]](list)
    for each in body:
        lines[each.positions and each.positions.lineno].append(each)
    for line in lines.values():
        for at, each in enumerate(line):
            if each.opname == "IS_OP" and line[at - 1].opname != "LOAD_CONST":
                yield Question(None, _loaded(line[: at + 1]))
            elif each.opname in _ATTRIBUTES and each.argval in ("is_", "is_not"):
                yield Question(None, _loaded(line[at:]))
            elif each.opname == "LOAD_GLOBAL":
                yield Question(each.argval, _loaded(line[at:]))
            else:
                yield from (Question(name, _loaded(line[at:])) for name, _ in _variables(each))


@lru_cache(maxsize=1 << 10)
def questions_in(code: CodeType) -> frozenset[Question]:
    listed = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    return frozenset(_questions(listed))


def inspected(frame: FrameType, questions: Iterable[Question]) -> Iterator[str]:
    """The variables whose type or identity it may ask for: by `id`, `type` or `operator.is_`
    under any name, or by an `is` whose other operand is no literal.
    """
    scope = frame.f_builtins | frame.f_globals | dict(frame.f_locals)
    for callee, variables in questions:
        if callee is None or any(scope.get(callee) is each for each in _INSPECTORS):
            yield from variables


@lru_cache(maxsize=1 << 10)
def for_statements(code: CodeType) -> tuple[For, ...]:
    if not code.co_flags & inspect.CO_OPTIMIZED:
        return ()
    listed = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    found = []
    for at, (opening, advance) in enumerate(pairwise(listed)):
        if (opening.opname, advance.opname) != ("GET_ITER", "FOR_ITER"):
            continue
        before = takewhile(lambda each: not each.opname.startswith(_ENDS_A_HEADER), listed[at::-1])
        body = [each for each in listed[at + 2 :] if each.offset < advance.argval]
        uses = [use for each in body for use in _variables(each)]
        first = [use for each in takewhile(_is_straight, body) for use in _variables(each)]
        appends = (a for a, b in pairwise(body) if b.argval == "append" and _variables(a))
        found.append(
            For(
                range([*before][-1].offset, opening.offset + 1),
                range(advance.offset, advance.argval),
                frozenset(name for name, is_store in uses if is_store),
                frozenset(name for name, is_store in dict(first[::-1]).items() if is_store),
                frozenset(_variables(each)[-1][0] for each in appends),
                frozenset(_questions(body)),
                any(each.opname.startswith(("STORE_GLOBAL", "YIELD")) for each in body),
            )
        )
    return tuple(found)


def starting(frame: FrameType) -> For | None:
    """The statement whose header the frame is running."""
    return next((s for s in for_statements(frame.f_code) if frame.f_lasti in s.header), None)


def is_looping(frame: FrameType) -> bool:
    return any(frame.f_lasti in statement.body for statement in for_statements(frame.f_code))


def is_passing(frame: FrameType) -> bool:
    """Whether it only passes on a call of the model's."""
    return str(frame.f_globals.get("__name__")).startswith(_PASSING)


def models_frame() -> FrameType:
    frame = sys._getframe()
    while frame.f_back and is_passing(frame):
        frame = frame.f_back
    return frame


def is_models_question() -> bool:
    """In a special method, whether the model's own code asks, as by `isinstance` or `str`."""
    frame, relays = sys._getframe(2), (ABCMeta.__instancecheck__, torch.is_tensor)
    while frame.f_back and any(frame.f_code is each.__code__ for each in relays):
        frame = frame.f_back
    return is_models(frame)


def is_models(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES


def is_sole_reference(frame: FrameType, name: str) -> bool:
    """Whether only this variable refers to its object. Before Python 3.13, `f_locals` is a copy."""
    variables = frame.f_locals
    return sys.getrefcount(variables[name]) <= 2 + isinstance(variables, dict)


def assign(frame: FrameType, values: Mapping[str, object]) -> None:
    variables = frame.f_locals
    variables.update(values)
    if isinstance(variables, dict):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
