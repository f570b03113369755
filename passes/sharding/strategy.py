"""A sharding strategy: how a kernel is split over the workers along one mesh axis."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from meshloom.core.placement import Entry, Partial, Shard
from meshloom.core.sizes import Expr, Size
from meshloom.dialects.tir.terms import Buffer
from meshloom.passes.sharding.edges import Edge


class Factor(NamedTuple):
    """How the sharded dimension of the operand or result at `position` follows the split axis.

    A `grouped` operand is read at `axis // g` alone, so neighbours may need the same part of it.
    """

    position: int
    edge: Edge
    grouped: bool = False


@dataclass(frozen=True, eq=False)
class Strategy:
    """`operands` and `results` name the sharded dimensions, and leave their cuts open.

    axes: for each block that is sharded, its number and its own axis or a loop's.
    length: that of the work that is split. Each sharded axis and scratch dimension is a multiple of
        it.
    factors: how the cuts of the operands and results must follow the work's.
    scratch: the sharded dimension of each scratch buffer.
    reducing: the blocks that see only part of a reduction.
    exchanges: the buffers that are all-reduced inside the kernel, with their reductions.
    searched: the position of an operand that is sharded though no axis is. A worker reads zero
        for what it does not own, and drops a store to what it does not hold.
    """

    operands: tuple[Entry, ...]
    results: tuple[Entry, ...]
    axes: tuple[tuple[int, Expr], ...] = ()
    length: Size = 1
    factors: tuple[Factor, ...] = ()
    scratch: tuple[tuple[Buffer, int], ...] = ()
    reducing: frozenset[int] = frozenset()
    exchanges: tuple[tuple[Buffer, str], ...] = ()
    searched: int | None = None

    @cached_property
    def entries(self) -> tuple[Entry, ...]:
        return self.operands + self.results

    @cached_property
    def is_partial(self) -> bool:
        return any(isinstance(entry, Partial) for entry in self.results)

    @cached_property
    def passes_partials(self) -> bool:
        return any(isinstance(entry, Partial) for entry in self.operands)

    @property
    def is_pinned(self) -> bool:
        """Whether it divides no work, and needs every worker to hold the part that it reads."""
        return bool(self.factors) and not self.axes

    @property
    def is_free(self) -> bool:
        """Whether it divides the work, and sends nothing while it runs."""
        return bool(self.axes) and not self.exchanges

    def overlaps(self, other: Strategy) -> bool:
        """Whether the two divide the same axis or dimension."""
        pairs = zip(self.entries, other.entries, strict=True)
        return (
            not set(self.axes).isdisjoint(other.axes)
            or not set(self.scratch).isdisjoint(other.scratch)
            or any(isinstance(ours, Shard) and ours == theirs for ours, theirs in pairs)
        )
