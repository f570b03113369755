"""Inference, third step: in what units each segment of a sharded dimension is cut."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from typing import TypeAlias

from xdsl.ir import SSAValue

from meshloom.core.bounds import typical
from meshloom.core.placement import Cut, Entry, Placement, R, Segment, Shard
from meshloom.core.sizes import Size, common_factor
from meshloom.passes.sharding.propagation.boundaries import (
    Boundaries,
    Link,
    NoCutError,
    spread_boundaries,
)
from meshloom.passes.sharding.propagation.choose_strategies import AxisChoice
from meshloom.passes.sharding.propagation.dimensions import Dimensions
from meshloom.passes.sharding.propagation.graph import Node, ShardingGraph
from meshloom.passes.sharding.spans import window
from meshloom.passes.sharding.union_find import UnionFind

_Segment: TypeAlias = tuple[Hashable, int]
"""A class of dimensions, and the number of a segment in its period."""


class Cuts:
    """Segments that correspond are joined, and get as many units as divide all their lengths.

    If there are `faults`, those links must go, and the cuts mean nothing.
    """

    def __init__(self, graph: ShardingGraph, choices: Sequence[AxisChoice]) -> None:
        self._graph, self._choices = graph, choices
        self._dimensions = dimensions = Dimensions(graph, choices)
        self._boundaries = {m: Boundaries(length) for m, length in dimensions.lengths.items()}
        self._joined: UnionFind[_Segment] = UnionFind()
        self._counts: dict[_Segment, Size] = {}
        self._shared: set[_Segment] = set()
        self._mqa: set[_Segment] = set()
        self._cuts: dict[Hashable, Cut] = {}
        given = dict(sorted(dimensions.given, key=lambda pair: str(pair[1])))
        plain = {m: Cut((Segment(dimensions.lengths[m]),)) for m in dimensions.consecutive}
        given = plain | given
        for member, cut in given.items():
            self._boundaries[member] = Boundaries.of_cut(cut)
        self.faults = spread_boundaries(self._boundaries, dimensions.links, given)
        self._pairs: dict[Link, list[tuple[_Segment, _Segment]]] = {}
        self.faults = self.faults or {link for link in dimensions.links if not self._pair(link)}
        if not self.faults:
            self._count_units()
            self.faults = self._indivisible() or self._mostly_whole()

    def _pair(self, link: Link) -> bool:
        with suppress(NoCutError):
            pairs = link.pairs(self._boundaries[link.short], self._boundaries[link.long])
            self._pairs[link] = [
                ((link.short, ours), (link.long, theirs)) for ours, theirs in pairs
            ]
        return link in self._pairs

    def _count_units(self) -> None:
        find, grouped = self._joined.find, []
        for link, pairs in self._pairs.items():
            grouped += pairs * link.grouped
            for short, long in () if link.grouped else pairs:
                self._joined.union(short, long)
        for member, boundaries in self._boundaries.items():
            for number, length in enumerate(boundaries.lengths):
                self._limit((member, number), length)
        for member, cut in self._dimensions.given:
            self._obey(member, cut)
        for link, pairs in self._pairs.items():
            if link.strategy.is_pinned:
                self._shared.update(find(short) for short, _ in pairs)
        for choice in self._choices:
            for value in choice.mqa:
                if isinstance(entry := choice.entries[value], Shard):
                    self._hold_whole(self._dimensions.find((value, entry.dim)))
        while sum(self._follow(find(read), find(reader)) for read, reader in grouped):
            pass

    def _hold_whole(self, member: Hashable) -> None:
        for number in range(len(self._boundaries[member].offsets)):
            self._limit((member, number), 1)
            self._mqa.add(root := self._joined.find((member, number)))
            self._shared.add(root)

    def _limit(self, segment: _Segment, count: Size) -> None:
        root = self._joined.find(segment)
        self._counts[root] = common_factor(self._counts.get(root, count), count)

    def _obey(self, member: Hashable, cut: Cut) -> None:
        boundaries = self._boundaries[member]
        for number, (start, length) in enumerate(
            zip(boundaries.offsets, boundaries.lengths, strict=True)
        ):
            if (part := window(cut, start, length)) and (segment := part.single):
                self._limit((member, number), segment.count)
                if segment.shared:
                    self._shared.add(self._joined.find((member, number)))

    def _follow(self, read: _Segment, reader: _Segment) -> bool:
        """Makes what is read in groups cover its reader's needs. Says whether that changed it."""
        before = self._counts[read], read in self._shared
        self._limit(read, self._counts[reader])
        if self._counts[read] != self._counts[reader] or reader in self._shared:
            self._shared.add(read)
        return before != (self._counts[read], read in self._shared)

    def _cheapest_to_drop(self, links: Iterable[Link]) -> set[Link]:
        """Ops that are sharded only for their consumers' sake give way first."""
        found = set(links)
        return {
            link
            for link in found
            if any(
                link.node in c.optional and c.strategies[link.node] is link.strategy
                for c in self._choices
            )
        } or found

    def _indivisible(self) -> set[Link]:
        """The reshapes that leave a segment one unit: those that alone do so, or else all.

        What is read in groups may have one unit only because its reader has, so it waits.
        """
        causes: dict[_Segment, dict[Link, bool]] = defaultdict(dict)
        for link, pairs in self._pairs.items():
            for (member, number), _ in pairs if link.span.scale != 1 and not link.grouped else ():
                root = self._joined.find((member, number))
                if self._counts[root] == 1 and root not in self._shared:
                    causes[root][link] = self._boundaries[member].lengths[number] == 1
        grouped = (pair for link, pairs in self._pairs.items() if link.grouped for pair in pairs)
        find = self._joined.find
        waiting = {find(read) for read, reader in grouped if find(reader) in causes}
        first = [links for root, links in causes.items() if root not in waiting] or causes.values()
        found = ([link for link in links if links[link]] or links for links in first)
        return set().union(*map(self._cheapest_to_drop, found))

    def _mostly_whole(self) -> set[Link]:
        """The slices that cut half of a dimension into single elements, which all would hold."""
        causes: dict[Hashable, list[Link]] = defaultdict(list)
        for link in (link for link in self._pairs if link.span.outside != 0):
            causes[link.long].append(link)
        found: set[Link] = set()
        for member, links in causes.items():
            boundaries = self._boundaries[member]
            if 2 * boundaries.lengths.count(1) >= typical(boundaries.period):
                found |= self._cheapest_to_drop(links)
        return found

    def _cut(self, member: Hashable) -> Cut:
        if (member := self._dimensions.find(member)) not in self._cuts:
            boundaries, segments = self._boundaries[member], []
            for number, length in enumerate(boundaries.lengths):
                root = self._joined.find((member, number))
                count = self._counts[root]
                segments.append(Segment(count, length // (count or 1), root in self._shared))
            repeat = self._dimensions.lengths[member] // (boundaries.period or 1)
            self._cuts[member] = Cut(tuple(segments), repeat)
        return self._cuts[member]

    def _named(self, member: Hashable, entry: Entry) -> Entry:
        """What is named stays sharded, unless it is MQA's single KV head."""
        if not isinstance(entry, Shard) or entry.cut:
            return entry
        cut, root = self._cut(member), self._dimensions.find(member)
        roots = (self._joined.find((root, number)) for number in range(len(cut.segments)))
        is_whole = all(segment.count == 1 for segment in cut.segments)
        return entry if is_whole and self._mqa.isdisjoint(roots) else Shard(entry.dim, cut)

    def of_argument(self, value: SSAValue) -> Placement:
        if named := self._graph.named.get(value):
            return tuple(self._named((value, _dim(entry)), entry) for entry in named)
        entries = (choice.entries[value] for choice in self._choices)
        return tuple(
            Shard(e.dim, self._cut((value, e.dim))) if isinstance(e, Shard) else e for e in entries
        )

    def of_node(self, node: Node) -> list[Placement]:
        """What it needs of each operand, then what each result is."""
        if node.given is not None:
            return [
                tuple(self._named((node, position, _dim(entry)), entry) for entry in placement)
                for position, placement in enumerate(node.given)
            ]

        def entry(choice: AxisChoice, position: int) -> Entry:
            strategy = choice.strategies[node]
            if not isinstance(found := strategy.entries[position], Shard):
                return found
            if (node, strategy, position) in self._dimensions.whole:
                return R
            return Shard(found.dim, self._cut((node, position, found.dim)))

        return [
            tuple(entry(choice, position) for choice in self._choices)
            for position in range(len(node.values))
        ]


def _dim(entry: Entry) -> int | None:
    return entry.dim if isinstance(entry, Shard) else None
