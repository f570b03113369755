"""The table from ONNX operators to the rules that import them.

A rule takes a `Call`, then the node's inputs by position and its attributes by name. Where an
attribute became an input in a later opset, one parameter takes either. A rule that returns
`NotImplemented` leaves the node to its function body.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, TypeVar

from meshloom.core.errors import ModelError
from meshloom.core.sizes import Expr, Size
from meshloom.frontends.composites import recurrence
from meshloom.frontends.graph import Value
from meshloom.frontends.onnx.draft import Draft, TooLargeError
from meshloom.frontends.onnx.static_values import Folder

Datum: TypeAlias = Value | list[Value] | None
"""A tensor, a sequence, or an optional that is empty."""

Numbers: TypeAlias = Value | Sequence[float] | float
"""An input or an attribute whose values are needed at compile time."""

Function = TypeVar("Function", bound=Callable[..., Any])
Choice = TypeVar("Choice")

MAX_STEPS = recurrence.MOST_UNROLLED


class Body(Protocol):
    """A subgraph, in the scope of its node. Each call imports it once more."""

    @property
    def output_count(self) -> int: ...

    def __call__(self, *inputs: Datum) -> list[Any]: ...


@dataclass(frozen=True)
class Call:
    """One node. `version` is the opset that last changed its operator."""

    graph: Draft
    folder: Folder
    version: int
    name: str
    outputs: Sequence[str]

    def wants(self, output: int) -> bool:
        return output < len(self.outputs) and bool(self.outputs[output])

    def sizes(self, given: Numbers) -> list[Size]:
        return [n if isinstance(n, Expr) else int(n) for n in self._elements(given)]

    def size(self, given: Numbers) -> Size:
        (only,) = self.sizes(given)
        return only

    def ints(self, given: Numbers) -> list[int]:
        return list(map(self.folder.static, self.sizes(given)))

    def integer(self, given: Numbers) -> int:
        return self.folder.static(self.size(given))

    def floats(self, given: Numbers) -> list[float]:
        return [self.folder.static(n) if isinstance(n, Expr) else n for n in self._elements(given)]

    def axes(self, given: Numbers, rank: int) -> list[int]:
        axes = [axis_of(rank, axis) for axis in self.ints(given)]
        expect(len(set(axes)) == len(axes), f"{axes} names an axis twice")
        return axes

    def steps(self, count: Size) -> range:
        """The steps of a loop, which is unrolled."""
        count = self.folder.static(count)
        expect(count <= MAX_STEPS, f"it has {count} steps, and at most {MAX_STEPS} are unrolled")
        return range(count)

    def rolled(
        self, count: Size, initial: Sequence[Any], step: recurrence.Step, is_reversed: bool = False
    ) -> list[Value] | None:
        """The results of a loop as one kernel, unless it must be unrolled, or is faster so."""
        if self.folder.unrolls or not all(isinstance(each, Value) for each in initial):
            return None
        try:
            return recurrence.rolled(self.graph, count, initial, step, is_reversed)
        except TooLargeError:
            raise
        except ModelError:
            return None

    def repeated(
        self,
        count: Size,
        initial: Sequence[Value],
        step: recurrence.Step,
        is_reversed: bool = False,
    ) -> list[Value]:
        """The final state, and then the outputs of all steps along a new first dimension."""
        if found := self.rolled(count, initial, step, is_reversed):
            return found
        expect(steps := self.steps(count), "it has no step, and so its outputs have no shape")
        return recurrence.unrolled(len(steps), initial, step, is_reversed)

    def _elements(self, given: Numbers) -> list[Any]:
        if isinstance(given, Value):
            return [] if 0 in given.shape else list(self.folder.demand(given).flat)
        return list(given) if isinstance(given, Sequence) else [given]


@dataclass(frozen=True)
class Rule:
    """An attribute that is neither among `parameters` nor among `ignores` is refused."""

    function: Callable[..., Any]
    parameters: frozenset[str]
    ignores: frozenset[str]


RULES: dict[str, Rule] = {}


def rule(
    *operators: str, ignores: Iterable[str] = (), passes: Iterable[str] = ()
) -> Callable[[Function], Function]:
    """`ignores` are attributes that cannot change the result. `passes` go to its `**` parameter."""

    def register(function: Function) -> Function:
        parameters = frozenset({*inspect.signature(function).parameters, *passes})
        RULES.update(dict.fromkeys(operators, Rule(function, parameters, frozenset(ignores))))
        return function

    return register


def expect(condition: object, problem: str) -> None:
    if not condition:
        raise ModelError(problem)


def axis_of(rank: int, axis: int) -> int:
    expect(-rank <= axis < rank, f"a tensor of rank {rank} has no axis {axis}")
    return axis % rank


def choose(attribute: str, value: Any, choices: dict[Any, Choice]) -> Choice:
    expect(value in choices, f'{attribute} "{value}" is not supported')
    return choices[value]


def one_of(attribute: str, value: Any, *choices: Any) -> None:
    choose(attribute, value, dict.fromkeys(choices))
