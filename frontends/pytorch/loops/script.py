"""Checking that a model whose loops were rolled does what its own Python code would do.

A rolled step sees stand-ins: a symbol for its number, new names for its state, and no real list.
Code can tell those from the real things in more ways than can be listed. So the trace writes down
each call of PyTorch, and the model then runs again, with real loops, and must make the same calls
on the same tensors. Each call gets its recorded result, so that second run computes nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from types import EllipsisType, NoneType
from typing import Any, NamedTuple

import torch
from torch import SymInt, Tensor
from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager
from torch.utils import _pytree as pytree

from meshloom.frontends.pytorch.loops.collected import Collected, Run
from meshloom.frontends.pytorch.loops.frames import models_frame
from meshloom.frontends.pytorch.loops.steps import Site
from meshloom.frontends.pytorch.loops.tape import tensors_in
from meshloom.frontends.pytorch.symbols import expression

CHECKED_STEPS = 32

_SYMBOLIC = SymInt, torch.SymFloat, torch.SymBool
_PLAIN = NoneType, EllipsisType, str, torch.dtype, torch.device, torch.memory_format


class Departure(BaseException):
    """The model has left its script, at that place. No model catches it."""


class _Call(NamedTuple):
    function: object
    arguments: list[Any]
    result: Any


@dataclass(eq=False)
class Rolled:
    """A loop, whose step is the calls from `start` to `end`.

    Each of `entering` is the step's name for a tensor, with that tensor, and each of `following`
    such a name with what takes its place. `results` has the loop's results by their kind, each
    with the tensor of the step that it comes from.
    """

    site: Site
    index: SymInt
    start: int
    end: int = 0
    entering: Sequence[tuple[Tensor, Tensor]] = ()
    following: Sequence[tuple[Tensor, Tensor]] = ()
    results: Mapping[str, Sequence[tuple[Tensor, Tensor]]] = field(default_factory=dict)


def _flat(value: Any) -> list[Any]:
    """Its leaves. A list of a loop's results gives its parts, as a real list gives its items."""
    kind = type(value)
    if kind is Collected:
        return [list, *value.parts]
    if kind is slice:
        return [slice, *_flat((value.start, value.stop, value.step))]
    if issubclass(kind, dict):
        return _flat([*value.items()])
    if issubclass(kind, tuple | list):
        return [list, *(leaf for item in value for leaf in _flat(item))]
    return [value]


def _made(function: Callable[[], Any], given: Sequence[Any]) -> tuple[Any, bool]:
    """Its result, and whether it makes or writes a tensor. Other calls only ask questions."""

    def versions() -> list[int]:
        with torch._C.DisableTorchFunction():
            return [x._version for x in given if type(x) is FakeTensor]

    before, result = versions(), function()
    return result, bool(tensors_in(result)) or before != versions()


@dataclass
class Script:
    calls: list[_Call] = field(default_factory=list)
    loops: list[Rolled] = field(default_factory=list)
    _is_paused: bool = False

    def call(self, function: object, arguments: Any, make: Callable[[], Any]) -> Any:
        if self._is_paused:
            return make()
        with self.paused():
            result, is_op = _made(make, given := _flat(arguments))
        if is_op:
            # The model may change a list that it is given.
            self.calls.append(_Call(function, given, pytree.tree_map(lambda x: x, result)))
        return result

    def end(self, results: Any) -> None:
        self.calls.append(_Call(None, _flat(results), None))

    @contextmanager
    def paused(self) -> Iterator[None]:
        saved, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = saved


def _another(x: Tensor) -> Tensor:
    """A new object for the same fake tensor, made without an op unless autograd follows it."""
    if not isinstance(x, FakeTensor):
        return x
    with torch._C.DisableTorchFunction(), torch.enable_grad():
        if x.requires_grad:
            return x.view_as(x)
    with torch._C.DisableTorchFunction(), in_kernel_invocation_manager(x.fake_mode):
        return FakeTensor(x.fake_mode, x, x.fake_device)


class Playback:
    """One run of the model along a script. With `most`, a dynamic loop has only so many steps.

    `sites` has those of the loops so far.
    """

    def __init__(self, script: Script, most: int | None) -> None:
        self.sites, self._script, self._most = list[Site](), script, most
        self._at, self._loops, self._step = 0, iter(script.loops), dict[Any, Any]()
        self.is_stepping = False
        self._standing: dict[int, Tensor] = {}
        self._items: dict[int, list[Tensor]] = {}
        made = (x for call in script.calls for x in tensors_in(call.result))
        self._known = {id(x): x for x in made}
        pairs = (p for loop in script.loops for p in chain(loop.entering, *loop.results.values()))
        self._known |= {id(x): x for x, _ in pairs}

    def call(self, function: object, arguments: Any, make: Callable[[], Any]) -> Any:
        expected, given = self._script.calls[self._at], _flat(arguments)
        if function == expected.function and self._matches(expected.arguments, given):
            self._at += 1
            return pytree.tree_map_only(Tensor, lambda x: self._given(x, expected), expected.result)
        # Export's own modes would put a call such as `set_grad_enabled` into the graph.
        with torch._C.DisableTorchFunction():
            result, is_op = _made(make, given)
        self._expect(not is_op)
        return result

    def end(self, results: Any) -> None:
        function, expected, _ = self._script.calls[self._at]
        self._expect(function is None and self._matches(expected, _flat(results)))

    def steps(self, site: Site, length: int | SymInt, is_reversed: bool) -> Iterator[int]:
        """The positions of a loop's steps: the first few and the last.

        A short example of a dynamic loop repeats its last, until each state has reached all others.
        """
        loop = next(self._loops, None)
        self._expect(loop and (loop.site, loop.start) == (site, self._at))
        assert loop
        count, enough = self.value(length), len(loop.following) + 2
        number, last = min(count, max(CHECKED_STEPS, enough)), max(count - 1, 0)
        if not expression(length).is_number:
            number = max(number, enough) if self._most is None else max(self._most, site.least)
        self.sites.append(site)
        self._stand(loop.entering)
        self._items |= {id(stack): [] for stack, _ in loop.results["stacked"]}
        for n in range(number):
            position = last if n == number - 1 else min(n, last)
            position = last - position if is_reversed else position
            self._at, self._step = loop.start, {expression(loop.index): expression(position)}
            self.is_stepping = True
            yield position
            self._expect(self._at == loop.end)
            for stack, x in loop.results["stacked"]:
                self._items[id(stack)].append(self._actual(x))
            self._stand([*loop.following, *loop.results["last"]])
        self._at, self.is_stepping = loop.end, False
        self._stand(loop.results["carried"])

    def value(self, number: Any) -> Any:
        """In the example, and in this step."""
        if type(number) not in _SYMBOLIC:
            return number
        node = number.node
        if node.hint is not None:
            return node.hint
        found = node.expr.xreplace(self._step).xreplace(node.shape_env.backed_var_to_val)
        return found if getattr(found, "free_symbols", None) else node.pytype(found)

    def _expect(self, condition: object) -> None:
        if not condition:
            frame = models_frame()
            raise Departure(f"{frame.f_code.co_filename}:{frame.f_lineno}")

    def _actual(self, x: Tensor) -> Tensor:
        return self._standing.get(id(x), x)

    def _stand(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        self._standing |= {id(name): self._actual(x) for name, x in pairs}

    def _given(self, x: Tensor, call: _Call) -> Tensor:
        """Each step gets tensors of its own, unless the op gives back an operand."""
        if self.is_stepping and not any(x is operand for operand in call.arguments):
            self._standing[id(x)] = new = _another(x)
            self._known[id(new)] = new
        return self._actual(x)

    def _matches(self, expected: Sequence[Any], given: Sequence[Any]) -> bool:
        wanted: list[Any] = []
        for each in expected:
            if type(each) is Run:
                wanted += self._items.get(id(each.stacked), [])[:: -1 if each.is_reversed else 1]
            else:
                wanted.append(self._actual(each) if issubclass(type(each), Tensor) else each)
        return len(wanted) == len(given) and all(map(self._is_same, wanted, given))

    def _is_same(self, wanted: Any, given: Any) -> bool:
        if wanted is given:
            return True
        if issubclass(type(wanted), Tensor) and issubclass(type(given), Tensor):
            return self._adopts(wanted, given)
        wanted, given = self.value(wanted), self.value(given)
        if isinstance(wanted, (int, float, *_PLAIN)):
            return repr(wanted) == repr(given)
        return type(wanted) is type(given)

    def _adopts(self, wanted: Tensor, given: Tensor) -> bool:
        """A tensor that no call has made, such as one from NumPy, is made again in this run."""
        if id(wanted) in self._known or id(given) in self._known:
            return False
        self._standing[id(wanted)] = self._known[id(given)] = given
        return True
