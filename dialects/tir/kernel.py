"""A kernel as an immutable value.

Passes read a `tir.func` into this form, transform it with cached pure functions, and write it back.
A model repeats a few dozen kernels, so each is transformed once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

from meshloom.core.bounds import Axis, Ranges, point_count, simplify
from meshloom.core.sizes import Expr, Size, leaves, substitute, var
from meshloom.dialects.tir.terms import (
    Buffer,
    Interned,
    Load,
    Subscript,
    Term,
    loads,
    map_sizes,
    map_subscript,
    transform,
)

Counts: TypeAlias = tuple[tuple[Expr, int], ...]
"""A number for some of a block's axes."""


@dataclass(frozen=True, eq=False)
class Block(metaclass=Interned):
    """At each point of the spatial axes, stores `value` combined over the reduction axes.

    A store outside its buffer is dropped. With `accumulate`, what the buffer held joins in.

    For native code, `vectorize` gives the lanes of at most one axis, and `unroll` says how many
    values or vectors of an axis one iteration takes. The axes are its loops, outermost first.
    """

    spatial: Ranges
    target: Load
    value: Term
    reduce: Ranges = ()
    combiner: str | None = None
    accumulate: bool = False
    vectorize: Counts = ()
    unroll: Counts = ()

    @property
    def axes(self) -> Ranges:
        return self.spatial + self.reduce

    @property
    def buffer(self) -> Buffer:
        return self.target.buffer

    @cached_property
    def reads(self) -> list[Load]:
        return loads(self.value, *self.target.operands)

    @cached_property
    def defines_buffer(self) -> bool:
        """Whether it writes each element of its buffer once, at the index that its axes spell."""
        spelled = [
            (entry, size)
            for entry, size in zip(self.target.index, self.buffer.shape, strict=True)
            if (entry, size) != (0, 1)
        ]
        once = len(spelled) == len(self.spatial) and set(spelled) == set(self.spatial)
        return once and not self.accumulate

    @property
    def in_memory_order(self) -> Ranges:
        """Its spatial axes, with the one that is innermost in its target last."""

        def dimension(axis: Axis) -> int:
            entries = (e.leaves if isinstance(e, Term) else leaves(e) for e in self.target.index)
            return max((d for d, each in enumerate(entries) if axis.var in each), default=-1)

        return tuple(sorted(self.spatial, key=dimension))

    def position(self, index: Subscript) -> dict[Expr, Size]:
        """The values of the spatial axes at which a defining block writes `index`."""
        pairs = zip(self.target.index, index, strict=True)
        return {a: at for a, at in pairs if isinstance(a, Expr) and not isinstance(at, Term)}

    def map_terms(self, rewrite: Callable[[Term], Term]) -> Block:
        """Applies `rewrite` to every term, operands first. The target counts as a load."""
        target = transform(self.target, rewrite)
        assert isinstance(target, Load)
        return replace(self, target=target, value=transform(self.value, rewrite))

    def simplified(self, outer: Ranges = ()) -> Block:
        ranges = outer + self.axes
        return self.map_terms(lambda term: map_sizes(term, lambda size: simplify(size, ranges)))


@dataclass(frozen=True)
class Grid:
    """Marks a top-level loop as one launch, made only if each `low <= high` of `conditions`.

    A `joined` grid is part of the launch before it. The other options never change the result:
    docs/reference/ir.md says what each does.
    """

    conditions: tuple[tuple[Size, Size], ...] = ()
    warps: int = 4
    stages: int = 1
    programs: int = 0
    band: int = 0
    prefetch: int = 0
    early_results: bool = False
    reversed: bool = False
    streaming: bool = False
    load_boxes: bool = False
    store_boxes: bool = False
    joined: bool = False
    cost: tuple[Size, Size] = (0, 0)

    @property
    def launch(self) -> Grid:
        """The options that all the grids of one launch have in common."""
        return Grid(self.conditions, self.warps, self.stages)

    def resized(self, resize: Callable[[Size], Size]) -> Grid:
        cost, *conditions = ((resize(a), resize(b)) for a, b in (self.cost, *self.conditions))
        return replace(self, conditions=tuple(conditions), cost=cost)


@dataclass(frozen=True, eq=False)
class Loop(metaclass=Interned):
    """Runs its body in order, or for a `grid` as independent programs, each with new `scratch`."""

    axes: Ranges
    body: tuple[Statement, ...]
    scratch: tuple[Buffer, ...] = ()
    grid: Grid | None = None


@dataclass(frozen=True)
class Bind:
    """Names the integer in a scalar buffer, clamped to `[0, limit]`, for the extents after it."""

    var: Expr
    limit: Size
    source: Buffer

    @property
    def axis(self) -> Axis:
        return Axis(self.var, point_count(self.limit) + 1)


Statement: TypeAlias = Block | Loop | Bind


def statements(
    body: tuple[Statement, ...], ranges: Ranges = ()
) -> Iterator[tuple[Statement, Ranges]]:
    """Every statement in order of execution, with the variables in scope around it."""
    for statement in body:
        yield statement, ranges
        if isinstance(statement, Loop):
            yield from statements(statement.body, ranges + statement.axes)
        elif isinstance(statement, Bind):
            ranges += (statement.axis,)


def blocks(body: tuple[Statement, ...]) -> list[Block]:
    return [statement for statement, _ in statements(body) if isinstance(statement, Block)]


def buffers_used(body: tuple[Statement, ...]) -> list[Buffer]:
    found: list[Buffer] = []
    for statement, _ in statements(body):
        if isinstance(statement, Block):
            found += [access.buffer for access in (*statement.reads, statement.target)]
        elif isinstance(statement, Bind):
            found.append(statement.source)
    return list(dict.fromkeys(found))


def map_blocks(
    body: tuple[Statement, ...], rewrite: Callable[[Block], Block]
) -> tuple[Statement, ...]:
    return tuple(
        replace(s, body=map_blocks(s.body, rewrite))
        if isinstance(s, Loop)
        else rewrite(s)
        if isinstance(s, Block)
        else s
        for s in body
    )


@dataclass(frozen=True, eq=False)
class Kernel(metaclass=Interned):
    """An output that is also an input is updated in place."""

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    body: tuple[Statement, ...]
    scratch: tuple[Buffer, ...] = ()

    @cached_property
    def parameters(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(self.inputs + self.outputs))

    @cached_property
    def blocks(self) -> list[Block]:
        return blocks(self.body)

    @cached_property
    def buffers(self) -> list[Buffer]:
        loops = (s for s, _ in statements(self.body) if isinstance(s, Loop))
        return [*self.parameters, *self.scratch, *(b for loop in loops for b in loop.scratch)]

    @cached_property
    def is_flat(self) -> bool:
        """Whether it is only a list of blocks."""
        return all(isinstance(statement, Block) for statement in self.body)

    @property
    def is_scheduled(self) -> bool:
        return all(isinstance(s, Loop) and s.grid is not None for s in self.body)

    @cached_property
    def is_in_place(self) -> bool:
        return not set(self.inputs).isdisjoint(self.outputs)

    @cached_property
    def leaves(self) -> frozenset[Expr]:
        """Every variable, symbol and rank that it mentions."""
        found: set[Expr] = set()

        def note(size: Size) -> Size:
            found.update(leaves(size))
            return size

        self.rewritten(note)
        return frozenset(found)

    def substituted(self, values: Mapping[Expr, Size]) -> Kernel:
        return self.rewritten(lambda size: substitute(size, values))

    def with_buffers(self, replacements: Mapping[Buffer, Buffer]) -> Kernel:
        return self.rewritten(lambda size: size, replacements)

    def rewritten(
        self, resize: Callable[[Size], Size], replacements: Mapping[Buffer, Buffer] | None = None
    ) -> Kernel:
        """The kernel with buffers replaced, and `resize` applied to every size and variable."""
        new = {old: (replacements or {}).get(old, old) for old in self.buffers}
        new = {old: Buffer(b.name, tuple(map(resize, b.shape)), b.dtype) for old, b in new.items()}

        def buffers(old: tuple[Buffer, ...]) -> tuple[Buffer, ...]:
            return tuple(new[buffer] for buffer in old)

        def variable(old: Expr) -> Expr:
            renamed = resize(old)
            assert isinstance(renamed, Expr)
            return renamed

        def axes(old: Ranges) -> Ranges:
            return tuple(Axis(variable(axis.var), resize(axis.extent)) for axis in old)

        def counts(old: Counts) -> Counts:
            return tuple((variable(name), count) for name, count in old)

        def term(old: Term) -> Term:
            if isinstance(old, Load):
                return new[old.buffer][map_subscript(old.index, resize)]
            return map_sizes(old, resize)

        def statement(s: Statement) -> Statement:
            if isinstance(s, Block):
                s = replace(s, vectorize=counts(s.vectorize), unroll=counts(s.unroll))
                return replace(s.map_terms(term), spatial=axes(s.spatial), reduce=axes(s.reduce))
            if isinstance(s, Bind):
                return Bind(variable(s.var), resize(s.limit), new[s.source])
            grid = s.grid and s.grid.resized(resize)
            return Loop(axes(s.axes), tuple(map(statement, s.body)), buffers(s.scratch), grid)

        body = tuple(map(statement, self.body))
        return Kernel(buffers(self.inputs), buffers(self.outputs), body, buffers(self.scratch))

    @cached_property
    def anonymous(self) -> Kernel:
        """The one form of all kernels that differ only in their names."""
        bound = [
            axis.var
            for s, _ in statements(self.body)
            for axis in ((s.axis,) if isinstance(s, Bind) else s.axes)
        ]
        values = {old: var(f"v{n}") for n, old in enumerate(dict.fromkeys(bound))}
        names = {buffer: replace(buffer, name=f"b{n}") for n, buffer in enumerate(self.buffers)}
        return self.rewritten(lambda size: substitute(size, values), names)
