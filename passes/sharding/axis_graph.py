"""The buffer-axis graph: the ways in which a kernel can be divided, read from its indices alone."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from meshloom.core.bounds import Axis, Ranges, is_within
from meshloom.core.placement import Entry, Partial, R, Shard
from meshloom.core.sizes import Expr, has_variables, leaves, linear_in
from meshloom.dialects.tir.kernel import Block, Kernel, statements
from meshloom.dialects.tir.terms import Buffer, Load, Term, sizes_in
from meshloom.passes.sharding.partials import partial_buffers
from meshloom.passes.sharding.union_find import UnionFind


@dataclass(frozen=True, eq=False)
class Way:
    """One way to run a kernel on the workers along a mesh axis.

    `axes` has, for each block that is divided, its number and the axis. `scratch` has the divided
    dimension of each scratch buffer. `grouped` are the operands that are read at `axis // g`, of
    which neighbours may need the same part. A lookup divides a table, and no axis.
    """

    operands: tuple[Entry, ...]
    results: tuple[Entry, ...]
    axes: tuple[tuple[int, Expr], ...] = ()
    scratch: tuple[tuple[Buffer, int], ...] = ()
    grouped: frozenset[int] = frozenset()

    @property
    def is_partial(self) -> bool:
        return any(isinstance(entry, Partial) for entry in self.results)


class _Edge(NamedTuple):
    """Consecutive values of an axis index consecutive elements of one dimension."""

    dim: int
    grouped: bool


def _edge(access: Load, axis: Axis, ranges: Ranges) -> _Edge | None:
    for dim, (entry, length) in enumerate(zip(access.index, access.buffer.shape, strict=True)):
        if isinstance(entry, Term) or axis.var not in leaves(entry) or length == 0:
            continue
        scale, rest = linear_in(entry, axis.var) or (0, entry)
        outermost = scale * axis.extent == length and axis.var not in leaves(rest)
        if outermost and is_within(rest, scale, ranges):
            return _Edge(dim, False)
        group = axis.extent // length
        if group != 0 and group * length == axis.extent and entry == axis.var // group:
            # A reshape uses the remainder too, and so needs whole groups.
            others = sizes_in((*access.index[:dim], *access.index[dim + 1 :]))
            return _Edge(dim, axis.var not in leaves(*others))
    return None


class _Graph:
    """Joins block axes through the buffers that the kernel writes."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.blocks = [(s, r + s.axes) for s, r in statements(kernel.body) if isinstance(s, Block)]
        self.written = {block.buffer for block in kernel.blocks}

    def accesses(self, buffer: Buffer) -> Iterator[tuple[int, Load]]:
        for number, (block, _) in enumerate(self.blocks):
            yield from ((number, a) for a in (*block.reads, block.target) if a.buffer is buffer)

    def classes(self) -> list[list[tuple[int, Axis]]]:
        joined: UnionFind[object] = UnionFind()
        members = [(n, axis) for n, (block, _) in enumerate(self.blocks) for axis in block.axes]
        for number, axis in members:
            block, ranges = self.blocks[number]
            for access in (*block.reads, block.target):
                if access.buffer in self.written and (edge := _edge(access, axis, ranges)):
                    joined.union((number, axis), (access.buffer, edge.dim))
        found: dict[object, list[tuple[int, Axis]]] = {}
        for member in members:
            found.setdefault(joined.find(member), []).append(member)
        return list(found.values())

    def edges(self, buffer: Buffer, axes: dict[int, Axis]) -> set[_Edge | None]:
        """How each access to the buffer follows the divided axis of its block."""
        return {
            _edge(access, axes[number], self.blocks[number][1]) if number in axes else None
            for number, access in self.accesses(buffer)
        }

    def divide(self, members: list[tuple[int, Axis]]) -> Way | None:
        axes = dict(members)
        if len(axes) < len(members) or any(has_variables(a.extent) for _, a in members):
            return None
        followed: dict[Buffer, _Edge] = {}
        for buffer in self.kernel.buffers:
            edge, *others = self.edges(buffer, axes) or [None]
            if edge and not others and not (edge.grouped and buffer in self.written):
                followed[buffer] = edge
            elif buffer in self.written and (edge or others):
                return None
        reducing = {n for n, axis in members if axis in self.blocks[n][0].reduce}
        if any(self.blocks[n][0].buffer not in followed for n in axes.keys() - reducing):
            return None
        partial = partial_buffers(self.kernel, reducing, set()) if reducing else {}
        if partial is None or all(edge.grouped for edge in followed.values()):
            return None
        entries = {**{buffer: Shard(edge.dim) for buffer, edge in followed.items()}, **partial}
        if not partial.keys().isdisjoint(followed):
            return None
        return Way(
            *_entries(self.kernel, entries),
            tuple((number, axis.var) for number, axis in members),
            tuple((b, edge.dim) for b, edge in followed.items() if b not in self.kernel.parameters),
            frozenset(
                n for n, b in enumerate(self.kernel.inputs) if b in followed and followed[b].grouped
            ),
        )

    def linear_ways(self) -> Iterator[Way]:
        """Partial sums pass through what is linear in them. So does a lookup in a divided table,
        because a worker reads zero for a row that it does not hold.
        """
        kernel = self.kernel
        floats = [buffer for buffer in kernel.inputs if buffer.dtype.is_float]
        choices: list[dict[Buffer, Entry]] = [{buffer: Partial()} for buffer in floats]
        choices += [dict.fromkeys(floats, Partial())] * (len(floats) > 1)
        for table in kernel.inputs:
            reads = [access for _, access in self.accesses(table)]
            for dim in range(len(table.shape)):
                if reads and all(isinstance(access.index[dim], Term) for access in reads):
                    choices.append({table: Shard(dim)})
        for choice in choices:
            if partial := partial_buffers(kernel, set(), set(choice)):
                yield Way(*_entries(kernel, {**choice, **partial}))


def _entries(
    kernel: Kernel, entries: dict[Buffer, Entry]
) -> tuple[tuple[Entry, ...], tuple[Entry, ...]]:
    return (
        tuple(entries.get(buffer, R) for buffer in kernel.inputs),
        tuple(entries.get(buffer, R) for buffer in kernel.outputs),
    )


@lru_cache(maxsize=1 << 12)
def ways(kernel: Kernel) -> tuple[Way, ...]:
    """Every way to run the kernel. In the first, each worker computes all of it."""
    graph = _Graph(kernel)
    divided = filter(None, map(graph.divide, graph.classes()))
    useful = (w for w in (*divided, *graph.linear_ways()) if any(e != R for e in w.results))
    return (Way(*_entries(kernel, {})), *useful)
