"""Running a loop's body once, for a symbolic step, and finding the state that it carries.

That one step stands for all if it leaves Python's state as it found it, but for tensors that take
the place of others of their type. By induction, every step then makes the same calls, unless
it tells a stand-in from the real thing, which `script.py` checks.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch
from torch import SymInt, Tensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils import _pytree as pytree

from meshloom.core.errors import ModelError
from meshloom.frontends.pytorch.effects.reachable import Reachable
from meshloom.frontends.pytorch.loops.collected import Collected, Lost, Run
from meshloom.frontends.pytorch.loops.frames import (
    For,
    Question,
    assign,
    inspected,
    is_models,
    is_models_question,
    is_sole_reference,
    questions_in,
)
from meshloom.frontends.pytorch.loops.script import Rolled
from meshloom.frontends.pytorch.loops.steps import Step
from meshloom.frontends.pytorch.loops.tape import Tape
from meshloom.frontends.pytorch.symbols import expression

_ABSENT = object()
_OF_AN_INT = frozenset({"__class__", *(set(dir(int)) - set(dir(SymInt)))})
_NUMBERS = bool, int, float, str, torch.dtype, torch.device


@dataclass(frozen=True)
class _Result:
    """Stands for one of the loop's results, until its op is made."""

    slot: int
    kind: str


def _type_of(x: Tensor) -> object:
    return tuple(map(expression, x.shape)), x.dtype


def _is_same(old: object, new: object) -> bool:
    if isinstance(old, SymInt) and isinstance(new, SymInt):
        return bool(expression(old) == expression(new))
    return old is new or (type(old) is type(new) and isinstance(old, _NUMBERS) and old == new)


def _memory(x: Tensor) -> int:
    return int(x.untyped_storage()._cdata)


class Recording:
    """From the start of the step, until `finish` puts the loop's results in the frame's variables.

    `guarded` are then the results that are views in the model and copies here, with their
    versions. A later write to one of them would differ.
    """

    def __init__(self, frame: FrameType, statement: For, rolled: Rolled, training: bool) -> None:
        self.site, self.tape, self.undo = rolled.site, Tape(), ExitStack()
        self.guarded: list[tuple[Tensor, int]] = []
        self._frame, self._statement, self._index = frame, statement, rolled.index
        self._rolled, self._training = rolled, training
        self._origins: dict[int, Tensor] = {}
        self._following: dict[int, int] = {}
        self._lists: dict[str, tuple[list[Any], Collected]] = {}
        self._entered: dict[str, Any] = {}
        self._has_branched = False
        self._inspection: str | None = None

    def start(self) -> None:
        """Each tensor that may be replaced gets a name of its own on the tape."""
        frame, statement = self._frame, self._statement
        if statement.escapes:
            raise ModelError("it assigns a global, or yields")
        own = {n for n in list(frame.f_locals) if is_sole_reference(frame, n)}
        self.undo.enter_context(disable_proxy_modes_tracing())
        self._watch_index()
        self._before = before = dict(frame.f_locals)
        for name, value in before.items():
            is_list = name in own and type(value) in (list, Collected)
            if isinstance(value, Iterator):
                raise ModelError(f'it could advance the iterator "{name}"')
            if name in statement.fresh:
                continue
            if is_list and name in statement.appended:
                parts = value.parts if isinstance(value, Collected) else value
                last = [self._named(value[-1])] if parts else []
                self._lists[name] = parts, Collected([Run(torch.empty(0), *last or [None])])
            elif type(value) is list if is_list else name in statement.stored:
                leaves, tree = pytree.tree_flatten(value, partial(_is_whole, value, is_list))
                self._entered[name] = [*map(self._named, leaves)], tree
        trees = {n: tree.unflatten(leaves) for n, (leaves, tree) in self._entered.items()}
        renamed = trees | {name: collected for name, (_, collected) in self._lists.items()}
        assign(frame, renamed)
        self._kept = {n: x for n, x in before.items() if n not in (*renamed, *statement.fresh)}
        used = {n: frame.f_globals[n] for n in frame.f_code.co_names if n in frame.f_globals}
        whole = (x for leaves, _ in self._entered.values() for x in leaves)
        self._others = Reachable(used | self._kept | {"": [*whole]})
        self._others.refuse_iterators()
        self.undo.callback(self._others.restore)
        self.undo.callback(sys.settrace, sys.gettrace())
        sys.settrace(self._watch_function)

    def _watch_function(self, frame: FrameType, event: str, argument: object) -> Any:
        """Follows, line by line, each function of the model's that a step calls."""
        if not is_models(frame):
            return None
        self._note_inspection(frame, questions_in(frame.f_code))
        return self._watch_function

    def _note_inspection(self, frame: FrameType, questions: Iterable[Question]) -> None:
        """Of a number that depends on the step's. Code that finds an `int` may go on to branch on
        its value, in any step, and the script is checked for only some.
        """
        for name in inspected(frame, questions):
            for leaf in pytree.tree_leaves(frame.f_locals.get(name)):
                is_symbolic = type(leaf) in (SymInt, torch.SymFloat, torch.SymBool)
                if is_symbolic and leaf.node.expr.has(expression(self._index)):
                    self._inspection = f'a step asks for the type or the identity of "{name}"'

    def _watch_index(self) -> None:
        """It is an `int` to the model, and a branch on it counts even if the error is caught."""
        shapes, index = self._index.node.shape_env, expression(self._index)
        refusal, spell, key = shapes._make_data_dependent_error, SymInt.__repr__, SymInt.__hash__

        def refuse(*args: Any, **kwargs: Any) -> Any:
            self._has_branched = True
            return refusal(*args, **kwargs)

        def as_text(size: SymInt) -> str:
            if is_models_question() and expression(size).has(index):
                self._has_branched = True
                raise ModelError("a step turns its number into text")
            return str(spell(size))  # type: ignore[no-untyped-call]

        def as_key(size: SymInt) -> int:
            self._has_branched |= is_models_question() and expression(size).has(index)
            return key(size)

        def attribute(size: SymInt, name: str) -> Any:
            if name in _OF_AN_INT and is_models_question() and expression(size).has(index):
                if name == "__class__":
                    return int
                self._has_branched = True
            return object.__getattribute__(size, name)

        self.undo.enter_context(patch.object(shapes, "_make_data_dependent_error", refuse))
        self.undo.enter_context(patch.object(SymInt, "__getattribute__", attribute))
        self.undo.enter_context(patch.object(SymInt, "__repr__", as_text))
        self.undo.enter_context(patch.object(SymInt, "__hash__", as_key))

    def _named(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        self._origins[self.tape.slot(alias := torch.ops.aten.alias(value))] = value
        return alias

    def _carried(self, name: str, old: object, new: object) -> object:
        """What a variable holds after the loop, if a step turns `old` into `new`."""
        if not (isinstance(old, Tensor) and isinstance(new, Tensor)):
            if not _is_same(old, new):
                raise ModelError(f'"{name}" changes from step to step, and is not always a tensor')
            return old
        if _type_of(old) != _type_of(new):
            raise ModelError(f'"{name}" changes its shape or its type from step to step')
        if any(not key.startswith("_") for key in vars(new).keys() - vars(old).keys()):
            raise ModelError(f'a step sets an attribute of "{name}"')
        if new is old:
            return self._origins[self.tape.slot(old)]
        self._following[self.tape.slot(old)] = self.tape.slot(new)
        return _Result(self.tape.slot(old), "carried")

    def _last(self, name: str, value: object) -> object:
        """The same for a value that no later step reads."""
        if isinstance(value, Tensor):
            slot = self.tape.slot(value)
            operands = (self.tape.values[each] for each in self.tape.operands)
            is_view = _memory(value) in (_memory(x) for x in operands if isinstance(x, Tensor))
            return Lost() if is_view else _Result(slot, "last")
        if type(value) in (tuple, list):
            return type(value)(self._last(name, each) for each in value)  # type: ignore[attr-defined, call-arg]
        old = self._before.get(name, _ABSENT)
        if value is not None and not _is_same(old, value) and not isinstance(value, bool):
            return Lost()
        return value if old is _ABSENT else self._carried(name, old, value)

    def _outcome(self) -> dict[str, Any]:
        """The variables that the loop changes."""
        after, found = dict(self._frame.f_locals), dict[str, Any]()
        moved = (n for n, x in self._kept.items() if after.get(n, _ABSENT) is not x)
        for name in (*moved, *self._others.changes()):
            raise ModelError(f'a step changes "{name}"; keep what it carries in a local variable')
        for name, (leaves, tree) in self._entered.items():
            news = tree.flatten_up_to(after.get(name))
            found[name] = tree.unflatten(map(partial(self._carried, name), leaves, news))
        for name, (_, collected) in list(self._lists.items()):
            run, *items = collected.parts
            if after[name] is collected and not items:
                del self._lists[name]
                found[name] = self._before[name]
                continue
            if after[name] is not collected or len(items) != 1 or not isinstance(items[0], Tensor):
                raise ModelError(f'a step does not append exactly one tensor to "{name}"')
            assert isinstance(run, Run)
            is_alike = run.last is not None and _type_of(run.last) == _type_of(items[0])
            slot = self.tape.slot(items[0])
            if run.last is not None and not is_alike:
                raise ModelError(f'the items of "{name}" differ in their shape or type')
            last = self._carried(name, run.last, items[0]) if is_alike else _Result(slot, "last")
            found[name] = _Result(slot, "stacked"), last
        new = (n for n in after if n not in found and n not in self._kept)
        return found | {name: self._last(name, after[name]) for name in new}

    def _in_place(self, kept: set[int]) -> list[int]:
        """The operands that a step writes to. Each is carried, so nothing else may share it."""
        values, written = self.tape.values, self.tape.written
        slots = {*self.tape.operands, *kept}
        owners = Counter(_memory(values[n]) for n in slots if isinstance(values[n], Tensor))
        for slot in written:
            if owners[_memory(values[slot])] > 1 or slot in kept or slot in self._following:
                raise ModelError("a step writes in place to memory that has another name")
        return written

    def _expect_same_gradients(self, following: dict[int, int]) -> None:
        """Training detaches only what requires a gradient in the step that it traces."""
        for old, new in following.items():
            if old in self.tape.constants and self.tape.values[new].requires_grad:
                raise ModelError("a step detaches tensors, and its state starts to need a gradient")

    def finish(self, is_reversed: bool, run: Callable[[Step, list[Tensor]], list[Tensor]]) -> None:
        """`run` makes the op for a step, from the tensors that its operands start as."""
        if self._has_branched:
            raise ModelError("a step branches on its number or on a tensor")
        self._note_inspection(self._frame, self._statement.questions)
        if self._inspection:
            raise ModelError(self._inspection)
        found, values = self._outcome(), self.tape.values
        results = [each for each in pytree.tree_leaves(found) if isinstance(each, _Result)]
        last, stacked = (
            list(dict.fromkeys(each.slot for each in results if each.kind == kind))
            for kind in ("last", "stacked")
        )
        kept = [*self._following.values(), *last, *stacked]
        written = self._in_place(set(kept))
        following = self._following | {slot: slot for slot in written}
        if self._training and self.tape.cuts_gradients:
            self._expect_same_gradients(following)
        step = Step(self.site, self.tape, self._index, following, last, stacked, is_reversed)
        tensors = [n for n in self.tape.operands if isinstance(values[n], Tensor)]
        self.undo.close()
        operands = {slot: self._origins.get(slot, values[slot]) for slot in tensors}
        kinds = {"carried": following, "last": last, "stacked": stacked}
        names = (_Result(slot, kind) for kind, slots in kinds.items() for slot in slots)
        made = dict(zip(names, run(step, list(operands.values())), strict=True))
        self._rolled.entering = [(values[slot], x) for slot, x in self._origins.items()]
        self._rolled.following = [(values[old], values[new]) for old, new in following.items()]
        self._rolled.results = {
            kind: [(made[_Result(slot, kind)], values[slot]) for slot in slots]
            for kind, slots in kinds.items()
        }
        for slot in written:
            operands[slot].copy_(made[_Result(slot, "carried")])
        owners = Counter(_memory(values[slot]) for slot in (*kept, *tensors))
        pairs = (*zip(step.results, made.values(), strict=True), *operands.items())
        shared = (x for slot, x in pairs if owners[_memory(values[slot])] > 1)
        self.guarded = [(x, x._version) for x in shared]
        found = pytree.tree_map_only(_Result, made.__getitem__, found)
        for name, (parts, _) in self._lists.items():
            found[name] = Collected([*parts, Run(*found[name])])
        assign(self._frame, found)
        # A later loop counts the references to its lists.
        del self._before, self._kept, self._others, self._lists, self._entered


def _is_whole(value: object, is_own_list: bool, part: object) -> bool:
    """Only tuples, and a list that nothing else refers to, can be rebuilt unnoticed."""
    return not (isinstance(part, tuple) or (is_own_list and part is value))
