"""The buffer-axis graph: a kernel's sharding strategies, read from its indices alone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, reduce
from typing import NamedTuple

from meshloom.core.bounds import Axis, Ranges, is_within, typical
from meshloom.core.placement import Entry, Partial, R, Shard
from meshloom.core.sizes import Expr, Size, common_factor, has_variables, leaves, product
from meshloom.dialects.tir.kernel import Block, Kernel, Loop, blocks, buffers_used, statements
from meshloom.dialects.tir.terms import Buffer, Load, Term, sizes_in
from meshloom.passes.analysis.decoding import block_parameters
from meshloom.passes.analysis.routing import routing_of
from meshloom.passes.buffers.regions import private_region
from meshloom.passes.sharding.bands import band_of
from meshloom.passes.sharding.carries import carry_of, with_carries
from meshloom.passes.sharding.edges import Edge, edge
from meshloom.passes.sharding.halos import Halo, Interval, Reach, Window
from meshloom.passes.sharding.partials import as_accumulation, find_partials
from meshloom.passes.sharding.spans import Span
from meshloom.passes.sharding.strategy import Factor, Strategy
from meshloom.passes.sharding.union_find import UnionFind


class _Use(NamedTuple):
    """An axis as one block sees it. All the blocks in a loop see the loop's."""

    block: int
    axis: Axis
    loop: tuple[Loop, Ranges] | None


class _Follower(NamedTuple):
    """A buffer whose every access follows the sharded axis along `dim`."""

    dim: int
    edges: list[Edge]
    grouped: bool


class _Graph:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.written = {block.buffer for block in kernel.blocks}
        self.ranges: list[Ranges] = []
        self.uses: dict[_Use, Hashable] = {}
        self.accesses: dict[Buffer, list[tuple[int, Load]]] = defaultdict(list)
        loops: dict[Expr, tuple[int, tuple[Loop, Ranges]]] = {}
        for statement, around in statements(kernel.body):
            number = len(self.ranges)
            if isinstance(statement, Loop) and statement.grid is None:
                scope = statement, around + statement.axes
                loops |= {axis.var: (number, scope) for axis in statement.axes}
            elif isinstance(statement, Block):
                self.ranges.append(around + statement.axes)
                self.uses |= {_Use(number, axis, None): (number, axis) for axis in statement.axes}
                for axis in (axis for axis in around if axis.var in loops):
                    first, scope = loops[axis.var]
                    if axis in scope[0].axes:
                        self.uses[_Use(number, axis, scope)] = first, axis
                for access in (*statement.reads, statement.target):
                    self.accesses[access.buffer].append((number, access))

    def _edge(self, use: _Use | None, access: Load, dim: int) -> Edge | None:
        entry = access.index[dim]
        if use is None or isinstance(entry, Term):
            return None
        found = edge(entry, access.buffer.shape[dim], use.axis, self.ranges[use.block])
        return (
            found
            if found and (found.is_proportional or access.buffer not in self.written)
            else None
        )

    def classes(self, through_inputs: bool) -> list[tuple[_Use, ...]]:
        """The axes that meet in a dimension of a buffer that is written, or of any buffer."""
        joined: UnionFind[Hashable] = UnionFind()
        for use, name in self.uses.items():
            block = self.kernel.blocks[use.block]
            for access in (*block.reads, block.target):
                for dim in range(len(access.index)):
                    found = self._edge(use, access, dim)
                    if found and (
                        access.buffer in self.written or (through_inputs and found.is_plain)
                    ):
                        joined.union(name, (access.buffer, dim))
                        break
        classes: dict[Hashable, list[_Use]] = defaultdict(list)
        for use, name in self.uses.items():
            classes[joined.find(name)].append(use)
        return list(map(tuple, classes.values()))

    def _followers(self, buffer: Buffer, uses: Mapping[int, _Use]) -> Iterator[_Follower]:
        accesses = self.accesses[buffer]
        for dim in range(len(buffer.shape) if accesses else 0):
            edges = [e for n, access in accesses if (e := self._edge(uses.get(n), access, dim))]
            if len(edges) < len(accesses):
                continue
            # A reshape uses the remainder too, and so needs whole groups. So do quantised weights.
            grouped = all(found.can_group for found in edges) and not any(
                uses[n].axis.var in leaves(*sizes_in(access.index[:dim] + access.index[dim + 1 :]))
                for n, access in accesses
            )
            yield _Follower(dim, edges, grouped and buffer not in block_parameters(self.kernel))

    def divisions(self, members: tuple[_Use, ...]) -> Iterator[Strategy]:
        """One for each digit of the axis by which an operand can follow it, outermost first."""
        uses = {use.block: use for use in members}
        if len(uses) < len(members) or any(has_variables(use.axis.extent) for use in members):
            return
        options = {b: found for b in self.kernel.buffers if (found := [*self._followers(b, uses)])}
        digits = {f.edges[0].in_axis.repeat for found in options.values() for f in found} or {1}
        seen = []
        for digit in sorted(digits, key=lambda repeat: (typical(repeat), str(repeat))):
            followers = {
                buffer: next((f for f in found if f.edges[0].in_axis.repeat == digit), found[0])
                for buffer, found in options.items()
            }
            if followers not in seen and (strategy := self._divide(uses, followers)):
                seen.append(followers)
                yield strategy

    def _is_private(self, buffer: Buffer, use: _Use) -> bool:
        """Whether it carries nothing from one iteration of the sharded loop to another."""
        if use.loop is None or buffer in self.kernel.parameters:
            return False
        loop, ranges = use.loop
        if any(buffer in s.scratch for s, _ in statements((loop,)) if isinstance(s, Loop)):
            return True
        inside, anywhere = (
            sum(
                buffer in buffers_used((s,)) for s, _ in statements(body) if not isinstance(s, Loop)
            )
            for body in (loop.body, self.kernel.body)
        )
        return inside == anywhere and private_region(buffer, loop.body, ranges) is not None

    @staticmethod
    def _is_carried(block: Block, loop: Loop) -> bool:
        """Whether a step reads what earlier ones stored. Otherwise they may only accumulate."""
        return any(a.buffer is block.buffer for each in blocks(loop.body) for a in each.reads)

    def _divide(
        self, uses: Mapping[int, _Use], followers: Mapping[Buffer, _Follower]
    ) -> Strategy | None:
        kernel, reducing, carried = self.kernel, set(), dict[Buffer, Loop]()
        for number, use in uses.items():
            block = kernel.blocks[number]
            if block.buffer in followers or self._is_private(block.buffer, use):
                continue
            if use.loop and self._is_carried(block, use.loop[0]):
                carried[block.buffer] = use.loop[0]
            elif block.accumulate if use.loop else use.axis in block.reduce:
                reducing.add(number)
            else:
                return None
        written = [follower for buffer, follower in followers.items() if buffer in self.written]
        carry = None
        if carried:
            loop, *others = dict.fromkeys(carried.values())
            if (
                reducing
                or others
                or not written
                or not (carry := carry_of(kernel, loop, [*carried]))
            ):
                return None
        factors = tuple(
            dict.fromkeys(
                Factor(position, found._replace(outer=0, inner=0), followers[buffer].grouped)
                for position, buffer in enumerate(kernel.inputs + kernel.outputs)
                if buffer in followers
                for found in followers[buffer].edges
            )
        )
        if any(follower.grouped for follower in written) or all(
            factor.grouped for factor in factors
        ):
            return None
        partials = find_partials(kernel, uses.keys(), reducing, set())
        if partials is None or not partials.buffers.isdisjoint(followers):
            return None
        if partials.exchanges and followers.keys().isdisjoint(kernel.inputs):
            return None
        lengths: list[Size] = [use.axis.extent for use in uses.values()]
        lengths += [found.in_dim.length for follower in written for found in follower.edges]
        entries = {buffer: Shard(follower.dim) for buffer, follower in followers.items()}
        return Strategy(
            *_entries(kernel, {**entries, **partials.entries}),
            axes=tuple((number, use.axis.var) for number, use in uses.items()),
            length=reduce(common_factor, lengths),
            factors=factors,
            scratch=tuple((b, f.dim) for b, f in followers.items() if b not in kernel.parameters),
            reducing=frozenset(reducing),
            exchanges=partials.exchanges,
            carry=carry,
        )

    def _halo(self, position: int, strategy: Strategy) -> Halo | None:
        """If the sharded axis moves each read of the operand along one and the same dimension."""
        buffer, axes = self.kernel.inputs[position], dict(strategy.axes)
        dims, reaches = set[int](), list[Reach]()
        for number, access in self.accesses[buffer]:
            moved = [
                (dim, entry)
                for dim, entry in enumerate(access.index)
                if axes.get(number) in (entry.leaves if isinstance(entry, Term) else leaves(entry))
            ]
            if len(moved) != 1 or isinstance(entry := moved[0][1], Term):
                return None
            dims.add(moved[0][0])
            axis = next(axis for axis in self.ranges[number] if axis.var == axes[number])
            reaches.append(Reach(Interval(entry, entry + 1), axis, self.ranges[number]))
        window = Window.of(reaches, strategy.length) if len(dims) == 1 else None
        return window and _halo(self.kernel, position, dims.pop(), window)

    def halo_strategies(self, strategy: Strategy, others: Sequence[Strategy]) -> Iterator[Strategy]:
        """It again, with halos for the operands that it takes whole, or needs boundaries in."""
        kernel = self.kernel
        following = {
            position
            for position, found, _ in strategy.factors
            if found.in_axis.outside == found.in_dim.outside == 0
        }
        free = [n for n, b in enumerate(kernel.inputs) if not (n in following or b in self.written)]
        if halos := [halo for position in free if (halo := self._halo(position, strategy))]:
            yield from _with_halos(strategy, halos)
        for keys in () if strategy.reducing else others:
            if band := band_of(kernel, strategy, keys):
                read = [
                    _halo(kernel, position, entry.dim, band.window)
                    for position, entry in enumerate(keys.operands)
                    if isinstance(entry, Shard) and strategy.operands[position] == R
                ]
                yield from _with_halos(replace(strategy, band=band), read)

    def linear_strategies(self) -> Iterator[Strategy]:
        """Partial sums pass through what is linear in them."""
        kernel = self.kernel
        floats = [b for b in kernel.inputs if b.dtype.is_float and b not in self.written]
        for sums in [{buffer} for buffer in floats] + [set(floats)] * (len(floats) > 1):
            partials = find_partials(kernel, set(), set(), sums)
            if (
                partials
                and not partials.exchanges
                and not partials.buffers.isdisjoint(kernel.outputs)
            ):
                yield Strategy(*_entries(kernel, dict.fromkeys(sums, Partial()) | partials.entries))

    def routed_strategies(self) -> Iterator[Strategy]:
        """Each worker holds some of the experts, and computes the rows that chose one of those."""
        kernel, routing = self.kernel, routing_of(self.kernel)
        if routing is None or not kernel.outputs[0].dtype.is_float:
            return
        table, dim = next(iter(routing.tables.items()))
        entries: dict[Buffer, Entry] = {b: Shard(dim) for b, dim in routing.tables.items()}
        if table.shape[dim] not in (0, 1):
            found = _entries(kernel, entries | {kernel.outputs[0]: Partial()})
            yield Strategy(*found, searched=kernel.inputs.index(table), is_routed=True)

    def operand_strategies(self, position: int, dim: int) -> Iterator[Strategy]:
        """The strategies that shard an operand's dimension, and no axis."""
        kernel, buffer = self.kernel, self.kernel.inputs[position]
        entries = [access.index[dim] for _, access in self.accesses[buffer]]
        sizes, length = sizes_in(tuple(entries)), buffer.shape[dim]
        if not entries or length in (0, 1):
            return
        divided: dict[Buffer, Entry] = {buffer: Shard(dim)}
        if buffer in self.written:
            if not any(
                access.buffer is buffer for block in kernel.blocks for access in block.reads
            ):
                yield from [Strategy(*_entries(kernel, divided), searched=position)] * (not sizes)
            return
        if sizes == entries and all(
            not has_variables(s) and is_within(s, length, ()) for s in sizes
        ):
            spans = dict.fromkeys(Span(1, offset=size, outside=length - 1) for size in sizes)
            factors = tuple(Factor(position, Edge(Span(1), span)) for span in spans)
            yield Strategy(*_entries(kernel, divided), factors=factors)
        # At computed indices, it pays only for a copy of a small part.
        taken = sum(typical(output.spec.nbytes) for output in kernel.outputs)
        is_copy = all(isinstance(block.value, Load) and not block.reduce for block in kernel.blocks)
        small = is_copy and 2 * taken < typical(buffer.spec.nbytes)
        partials = find_partials(kernel, set(), set(), {buffer}) if small or not sizes else None
        if partials and partials.buffers:
            found = _entries(kernel, divided | partials.entries)
            yield Strategy(*found, exchanges=partials.exchanges, searched=position)


def _halo(kernel: Kernel, position: int, dim: int, window: Window) -> Halo:
    shape, dtype = kernel.inputs[position].spec
    slice_bytes = product(shape[:dim] + shape[dim + 1 :]) * dtype.itemsize
    return Halo(position, dim, window, shape[dim], slice_bytes)


def _with_halos(strategy: Strategy, halos: Sequence[Halo]) -> Iterator[Strategy]:
    """Unless nothing else is left for the work's cut to follow."""
    kept = tuple(halo for halo in halos if halo.length not in (0, 1))
    entries = {halo.position: Shard(halo.dim) if halo in kept else R for halo in halos}
    factors = tuple(factor for factor in strategy.factors if factor.position not in entries)
    if kept and not all(factor.grouped for factor in factors):
        operands = tuple(entries.get(n, entry) for n, entry in enumerate(strategy.operands))
        yield replace(strategy, operands=operands, factors=factors, halos=kept)


def _entries(
    kernel: Kernel, entries: Mapping[Buffer, Entry]
) -> tuple[tuple[Entry, ...], tuple[Entry, ...]]:
    return (
        tuple(entries.get(buffer, R) for buffer in kernel.inputs),
        tuple(entries.get(buffer, R) for buffer in kernel.outputs),
    )


@lru_cache(maxsize=1 << 12)
def strategies(kernel: Kernel) -> tuple[Strategy, ...]:
    """Every strategy for the kernel. In the first, each worker computes all of it."""
    graph = _Graph(as_accumulation(kernel))
    classes = dict.fromkeys(
        graph.classes(through_inputs=False) + graph.classes(through_inputs=True)
    )
    divided = [
        strategy
        for members in classes
        for strategy in graph.divisions(members)
        if strategy.length != 1
    ]
    found = [
        *sorted(divided, key=lambda strategy: len(strategy.exchanges) + bool(strategy.carry)),
        *graph.linear_strategies(),
        *graph.routed_strategies(),
    ]
    for position, buffer in enumerate(kernel.inputs):
        for dim in range(len(buffer.shape)):
            found += graph.operand_strategies(position, dim)
    for strategy in divided:
        found += graph.halo_strategies(strategy, divided)
    if (carrying := with_carries(kernel)) is not kernel:
        found += (strategy for strategy in strategies(carrying) if strategy.carry)
    return (Strategy(*_entries(kernel, {})), *found)
