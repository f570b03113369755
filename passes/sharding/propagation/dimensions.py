"""The classes of dimensions that must be cut alike, and the links between the classes."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from xdsl.ir import SSAValue

from meshloom.core.placement import Cut, R, Shard
from meshloom.core.sizes import Size
from meshloom.dialects.relax.types import spec_of
from meshloom.passes.sharding.propagation.boundaries import Link
from meshloom.passes.sharding.propagation.choose_strategies import AxisChoice
from meshloom.passes.sharding.propagation.graph import Node, ShardingGraph
from meshloom.passes.sharding.spans import Span
from meshloom.passes.sharding.strategy import Strategy
from meshloom.passes.sharding.union_find import UnionFind


class Dimensions:
    """A member is `(value, dim)`, `(node, position, dim)` for an operand or result as its op needs
    it, or a part of a strategy's work. A cut does not depend on the number of workers, so the
    classes span all mesh axes.

    `given` has the cuts that are written out. An operand in `whole` is read as it is, unsharded.
    The `consecutive` classes can have only one segment, since a halo or a carry depends on them.
    """

    def __init__(self, graph: ShardingGraph, choices: Sequence[AxisChoice]) -> None:
        self._choices = choices
        self._classes: UnionFind[Hashable] = UnionFind()
        self._lengths: dict[Hashable, Size] = {}
        self._links: list[Link] = []
        self._given: list[tuple[Hashable, Cut]] = []
        self._consecutive: list[Hashable] = []
        self.whole: set[tuple[Node, Strategy, int]] = set()
        for value, placement in graph.named.items():
            for entry in (entry for entry in placement if isinstance(entry, Shard)):
                self._note((value, entry.dim), value, entry)
        for node in graph.nodes:
            for strategy in dict.fromkeys(choice.strategies[node] for choice in choices):
                self._add(node, strategy)
            for position, placement in enumerate(node.given or ()):
                for entry in (entry for entry in placement if isinstance(entry, Shard)):
                    member = node, position, entry.dim
                    self._note(member, node.values[position], entry)
                    if entry.cut is None:
                        self._classes.union(member, (node, entry.dim))
        self.find = find = self._classes.find
        self.lengths = {find(member): length for member, length in self._lengths.items()}
        self.links = [replace(k, short=find(k.short), long=find(k.long)) for k in self._links]
        self.given = [(find(member), cut) for member, cut in self._given]
        self.consecutive = self._in_proportion(set(map(find, self._consecutive)))

    def _in_proportion(self, members: set[Hashable]) -> set[Hashable]:
        """With the classes that would pass their boundaries on to these."""
        joined: UnionFind[Hashable] = UnionFind()
        for link in (link for link in self.links if link.span.is_proportional):
            joined.union(link.short, link.long)
        roots = set(map(joined.find, members))
        return {member for member in self.lengths if joined.find(member) in roots}

    def _note(self, member: Hashable, value: SSAValue, entry: Shard) -> None:
        self._lengths[member] = spec_of(value).shape[entry.dim]
        if entry.cut:
            self._given.append((member, entry.cut))

    def _add(self, node: Node, strategy: Strategy) -> None:
        choices = [choice for choice in self._choices if choice.strategies[node] is strategy]
        for position, (value, entry) in enumerate(zip(node.values, strategy.entries, strict=True)):
            if isinstance(entry, Shard):
                self._note((node, position, entry.dim), value, entry)
                if any(choice.entries[value] == entry for choice in choices):
                    self._classes.union((value, entry.dim), (node, position, entry.dim))
            if isinstance(entry, Shard) and strategy.searched is not None:
                self._classes.union((node, strategy), (node, position, entry.dim))
        work = node, strategy
        self._consecutive += [work] if strategy.carry else []
        for halo in strategy.halos:
            if not any(isinstance(c.entries[node.operands[halo.position]], Shard) for c in choices):
                self.whole.add((node, strategy, halo.position))
            else:
                self._consecutive += [work, (node, halo.position, halo.dim)]
        for number, (position, edge, grouped) in enumerate(strategy.factors):
            value, entry = node.values[position], strategy.entries[position]
            assert isinstance(entry, Shard)
            member = node, position, entry.dim
            if edge.is_plain and edge.in_axis.length == strategy.length:
                self._classes.union(work, member)
            elif not edge.is_plain and all(choice.entries[value] == R for choice in choices):
                self.whole.add((node, strategy, position))
            else:
                axis, digit = (work, "axis", number), (work, "digit", number)
                base = Span(strategy.length, edge.in_axis.extent // strategy.length)
                self._link(Link(work, axis, base, False, node, strategy))
                self._link(Link(digit, axis, edge.in_axis, grouped, node, strategy))
                self._link(Link(digit, member, edge.in_dim, False, node, strategy))

    def _link(self, link: Link) -> None:
        self._lengths |= {link.short: link.span.length, link.long: link.span.extent}
        if link.span.is_plain:
            self._classes.union(link.short, link.long)
        else:
            self._links.append(link)
