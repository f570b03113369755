"""A sharding strategy: how a kernel is split over the workers along one mesh axis."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from meshloom.core.placement import Entry, Partial, Shard
from meshloom.core.sizes import Expr, Size
from meshloom.dialects.tir.kernel import Kernel
from meshloom.dialects.tir.terms import Buffer
from meshloom.passes.sharding.edges import Edge
from meshloom.passes.sharding.halos import Halo, Window


class Factor(NamedTuple):
    """How the sharded dimension of the operand or result at `position` follows the split axis.

    A `grouped` operand is read at `axis // g` alone, so neighbours may need the same part of it.
    """

    position: int
    edge: Edge
    grouped: bool = False


class Band(NamedTuple):
    """A worker needs only a `window` of a second axis, of `length`, since a mask hides the rest.

    `axes`, `scratch` and `reducing` are as in a strategy that would split that axis. In a ring, the
    window may be all of it, and so arrives one shard at a time.
    """

    window: Window
    length: Size
    axes: tuple[tuple[int, Expr], ...]
    scratch: tuple[tuple[Buffer, int], ...]
    reducing: frozenset[int]
    is_ring: bool = False


class Carry(NamedTuple):
    """The split axis is that of the loop at `position` in `kernel`, whose steps hand on `buffers`.

    The kernel is the op's own, or one that does the same with such buffers. `kept` are those that
    are needed after the loop. If all are running totals, the workers need not wait for each other.
    """

    kernel: Kernel
    position: int
    buffers: tuple[Buffer, ...]
    kept: tuple[Buffer, ...]
    is_associative: bool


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
    is_routed: whether all sharded operands are searched with one index for each element of the
        result, which only the worker that owns that index computes.
    halos: the operands of which a worker reads a window. Each may be cut anywhere into consecutive
        shards, and the worker is sent what it lacks.
    band: where those windows come from, if it is a mask.
    carry: what each worker's part of a sequential loop needs from the part before it.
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
    is_routed: bool = False
    halos: tuple[Halo, ...] = ()
    band: Band | None = None
    carry: Carry | None = None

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
        return bool(self.axes) and not self.sends

    @property
    def is_plain(self) -> bool:
        """Whether each worker simply computes its own part of the results."""
        return not (self.sends or self.is_partial)

    @property
    def sends(self) -> bool:
        """Whether there are collectives inside the kernel."""
        return bool(self.exchanges or self.halos or self.carry)

    @property
    def is_ring(self) -> bool:
        return self.band is not None and self.band.is_ring

    def has_halo(self, position: int) -> bool:
        return any(halo.position == position for halo in self.halos)

    @cached_property
    def _divided(self) -> set[object]:
        band = (*self.band.axes, *self.band.scratch) if self.band else ()
        return {*self.axes, *self.scratch, *band}

    def overlaps(self, other: Strategy) -> bool:
        """Whether the two divide the same axis or dimension, or both rearrange the kernel."""
        for one, another in ((self, other), (other, self)):
            if (one.carry and (another.carry or another.reducing)) or (
                one.is_ring and not another.is_plain
            ):
                return True
        pairs = zip(self.entries, other.entries, strict=True)
        return not self._divided.isdisjoint(other._divided) or any(
            isinstance(ours, Shard) and ours == theirs for ours, theirs in pairs
        )
