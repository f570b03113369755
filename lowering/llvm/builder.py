"""Writing LLVM functions as text, in SSA form.

No optimisation pass runs on the result, so the builder does the two that matter. It writes each
pure instruction once, and in the outermost loop that holds its operands.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from meshloom.core.naming import Namer

_FLOAT_SUFFIXES = {"half": "f16", "float": "f32", "double": "f64"}


@dataclass(frozen=True)
class Value:
    """A scalar of the LLVM type `element`, or a vector of that many `lanes`.

    `depth` counts the loops around its definition. `number` is what each lane of a constant holds.
    """

    text: str
    element: str
    lanes: int = 1
    depth: int = 0
    number: float | None = None

    @property
    def type(self) -> str:
        return type_text(self.element, self.lanes)

    @property
    def is_float(self) -> bool:
        return self.element in _FLOAT_SUFFIXES

    @property
    def suffix(self) -> str:
        """How its type is spelled in the name of an intrinsic."""
        element = _FLOAT_SUFFIXES.get(self.element, self.element)
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


Operand: TypeAlias = Value | float
"""A Python number takes the type of the value beside it, and a scalar fills a vector's lanes."""

LoopBody: TypeAlias = Callable[[Value, list[Value]], Sequence[Value]]
"""From the counter and the carried values to their next values."""


def type_text(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def constant(number: float, element: str, lanes: int = 1) -> Value:
    if element in _FLOAT_SUFFIXES:
        rounded = float(np.float32(number)) if element == "float" else float(number)
        text = f"0x{struct.pack('>d', rounded).hex().upper()}"
    elif element == "i1":
        text = "true" if number else "false"
    else:
        half = 1 << int(element[1:]) - 1
        text = str(number := (int(number) + half) % (2 * half) - half)
    return Value(text if lanes == 1 else f"splat ({element} {text})", element, lanes, 0, number)


def integers(numbers: Sequence[int], element: str) -> Value:
    """A constant vector."""
    return Value(f"<{', '.join(f'{element} {n}' for n in numbers)}>", element, len(numbers))


@dataclass
class _Scope:
    """The body of the function or of a loop. `label` names the basic block that is being filled."""

    label: str
    lines: list[str] = field(default_factory=list)
    known: dict[str, Value] = field(default_factory=dict)


class Builder:
    """The body of one function. `globals` has the module's declarations and helpers, by name."""

    def __init__(self, globals: dict[str, str]) -> None:
        self.globals = globals
        self._scopes = [_Scope("entry")]
        self._name = Namer(["entry"])
        self._count = 0

    @property
    def depth(self) -> int:
        return len(self._scopes) - 1

    def argument(self, name: str, element: str, lanes: int = 1) -> Value:
        return Value(f"%{self._name(name)}", element, lanes)

    def define(self, head: str, result: Value | None = None) -> str:
        """The function's text. `head` is all that stands between `define` and the body."""
        lines = ["entry:", *self._scopes[0].lines, f"  ret {result or 'void'}"]
        return "\n".join([f"define {head} {{", *lines, "}"])

    def emit(self, text: str, element: str, lanes: int, depth: int, name: str = "") -> Value:
        """The result of an instruction that can run at this depth, whenever control is there."""
        scope = self._scopes[depth]
        if text not in scope.known:
            scope.known[text] = value = self._new(element, lanes, depth, name)
            scope.lines.append(f"  {value.text} = {text}")
        return scope.known[text]

    def pure(self, text: str, element: str, lanes: int, *operands: Value, name: str = "") -> Value:
        return self.emit(text, element, lanes, max((v.depth for v in operands), default=0), name)

    def effect(self, text: str) -> None:
        """A line that stays where it is written."""
        self._scopes[-1].lines.append(f"  {text}")

    def forget_loads(self) -> None:
        """Later loads read memory again, since it may have been written."""
        for scope in self._scopes:
            scope.known = {text: v for text, v in scope.known.items() if "load" not in text}

    def _new(self, element: str, lanes: int, depth: int, name: str = "") -> Value:
        self._count += 1
        return Value(f"%{self._name(name)}" if name else f"%t.{self._count}", element, lanes, depth)

    def splat(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        if value.number is not None:
            return constant(value.number, value.element, lanes)
        return self.shuffle(self.insert(None, value, 0, lanes), None, [0] * lanes)

    def alike(self, *operands: Operand) -> list[Value]:
        """The operands in one type."""
        values = [each for each in operands if isinstance(each, Value)]
        element, lanes = values[0].element, max(value.lanes for value in values)
        typed = (v if isinstance(v, Value) else constant(v, element) for v in operands)
        return [self.splat(value, lanes) for value in typed]

    def binary(self, op: str, left: Operand, right: Operand) -> Value:
        """`op` is an instruction, such as `fmul` or `ashr`."""
        a, b = self.alike(left, right)
        return self.pure(f"{op} {a}, {b.text}", a.element, a.lanes, a, b)

    def compare(self, predicate: str, left: Operand, right: Operand) -> Value:
        a, b = self.alike(left, right)
        op = "fcmp" if a.is_float else "icmp"
        return self.pure(f"{op} {predicate} {a}, {b.text}", "i1", a.lanes, a, b)

    def select(self, condition: Value, then: Operand, otherwise: Operand) -> Value:
        a, b = self.alike(then, otherwise)
        a, b = (self.splat(value, max(a.lanes, condition.lanes)) for value in (a, b))
        # Otherwise LLVM makes branches of the selects in a search, and half of those mispredict.
        text = f"select {condition}, {a}, {b}" + ", !unpredictable !{}" * (condition.lanes == 1)
        return self.pure(text, a.element, a.lanes, condition, a, b)

    def convert(self, op: str, value: Value, element: str) -> Value:
        """`op` is a conversion of each lane, such as `sitofp` or `bitcast`."""
        if op == "trunc" and value.number is not None and element != "i1":
            return constant(value.number, element, value.lanes)
        text = f"{op} {value} to {type_text(element, value.lanes)}"
        return self.pure(text, element, value.lanes, value)

    def negate(self, value: Value) -> Value:
        return self.pure(f"fneg {value}", value.element, value.lanes, value)

    def shuffle(self, first: Value, second: Value | None, picks: Sequence[int]) -> Value:
        other = second or Value("poison", first.element, first.lanes)
        text = f"shufflevector {first}, {other}, {integers(picks, 'i32')}"
        return self.pure(text, first.element, len(picks), first, other)

    def extract(self, vector: Value, lane: int) -> Value:
        """A scalar stands for a vector that it fills."""
        if vector.lanes == 1:
            return vector
        return self.pure(f"extractelement {vector}, i32 {lane}", vector.element, 1, vector)

    def insert(self, vector: Value | None, value: Value, lane: int, lanes: int) -> Value:
        into = vector or Value("poison", value.element, lanes)
        text = f"insertelement {into}, {value}, i32 {lane}"
        return self.pure(text, value.element, lanes, into, value)

    def vector_of(self, values: Sequence[Value]) -> Value:
        vector = None
        for lane, value in enumerate(values if values[1:] else ()):
            vector = self.insert(vector, value, lane, len(values))
        return vector or values[0]

    def any_lane(self, mask: Value) -> Value:
        if mask.lanes == 1:
            return mask
        bits = self.pure(f"bitcast {mask} to i{mask.lanes}", f"i{mask.lanes}", 1, mask)
        return self.compare("ne", bits, 0)

    def call_text(self, name: str, result: str, arguments: Sequence[Value]) -> str:
        """Declares the function, unless the module defines it."""
        types = ", ".join(value.type for value in arguments)
        self.globals.setdefault(name, f"declare {result} @{name}({types})")
        return f"call {result} @{name}({', '.join(map(str, arguments))})"

    def call(self, name: str, element: str, lanes: int, *arguments: Value) -> Value:
        """A call of a function that has no effects and reads no memory."""
        text = self.call_text(name, type_text(element, lanes), arguments)
        return self.pure(text, element, lanes, *arguments)

    def intrinsic(self, name: str, *operands: Operand) -> Value:
        """One such as `fma` or `smin`, whose operands and result have one type."""
        first, *others = self.alike(*operands)
        return self.call(f"llvm.{name}.{first.suffix}", first.element, first.lanes, first, *others)

    def each_lane(self, name: str, *operands: Operand) -> Value:
        """A function of the C library, called for one lane at a time."""
        values = self.alike(*operands)
        lanes = ([self.extract(v, lane) for v in values] for lane in range(values[0].lanes))
        return self.vector_of([self.call(name, values[0].element, 1, *each) for each in lanes])

    def helper(self, name: str, like: Sequence[Value], body: Callable[..., Value | None]) -> None:
        """Defines a function once for the module, with arguments of these types. `body` takes its
        builder and its arguments.
        """
        if name not in self.globals:
            inner = Builder(self.globals)
            arguments = [inner.argument("x", value.element, value.lanes) for value in like]
            result = body(inner, *arguments)
            returns = result.type if result else "void"
            head = f"internal {returns} @{name}({', '.join(map(str, arguments))}) nounwind"
            self.globals[name] = inner.define(head, result)

    def loop(
        self,
        name: str,
        start: Value,
        end: Value,
        step: int,
        body: LoopBody,
        carried: Sequence[Value] = (),
        stop: Value | None = None,
    ) -> list[Value]:
        """Runs `body` for `start`, `start + step` and so on below `end`, and gives the carried
        values. It ends early once another thread has set the i32 at `stop`.
        """
        trips = None
        if start.number is not None and end.number is not None:
            trips = len(range(int(start.number), int(end.number), step))
        if trips is not None and trips < 2:
            return list(body(start, list(carried)) if trips else carried)
        outer, head = self._scopes[-1], self._name(f"{name}.loop")
        self._scopes.append(inner := _Scope(head))
        counter = self._new("i64", 1, self.depth, name)
        current = [counter, *(self._new(v.element, v.lanes, self.depth) for v in carried)]
        results = list(body(counter, current[1:]))
        following = self.binary("add nsw", counter, step)
        more = self.compare("slt", following, end)
        if stop:
            flag = self.emit(f"load atomic i32, {stop} monotonic, align 4", "i32", 1, self.depth)
            more = self.binary("and", more, self.compare("eq", flag, 0))
        self._scopes.pop()
        done = f"{head}.end"
        enters = constant(1, "i1") if trips else self.compare("slt", start, end)

        def phi(target: Value, before: Value, after: Value) -> str:
            sources = f"[{before.text}, %{outer.label}], [{after.text}, %{inner.label}]"
            return f"  {target.text} = phi {target.type} {sources}"

        final = [self._new(v.element, v.lanes, self.depth) for v in carried]
        outer.lines += [f"  br {enters}, label %{head}, label %{done}", f"{head}:"]
        outer.lines += map(phi, current, (start, *carried), (following, *results))
        outer.lines += [*inner.lines, f"  br {more}, label %{head}, label %{done}", f"{done}:"]
        outer.lines += map(phi, final, carried, results)
        outer.label = done
        return final

    def when(self, condition: Value, then: Callable[[], Value], otherwise: Value) -> Value:
        """A branch. Pure instructions move out of it, so `then` should read its operands through
        `pinned`.
        """
        trips = self.convert("zext", condition, "i64")
        zero = constant(0, "i64")
        return self.loop("rare", zero, trips, 1, lambda *_: [then()], [otherwise])[0]

    def pinned(self, value: Value) -> Value:
        """The same value, whose uses stay inside the current loop or branch."""
        return Value(value.text, value.element, value.lanes, self.depth)
