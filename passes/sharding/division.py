"""Finding the strategy by which a kernel runs on placed operands, and proving that it fits.

Inference only proposes placements. What makes them safe is checked here: each worker holds every
element that its part of the work reads, or is sent it as a halo, and writes exactly the elements
that it holds.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations

from meshloom.core.bounds import is_nonnegative
from meshloom.core.errors import ShardingError
from meshloom.core.layout import Layout
from meshloom.core.placement import Cut, Entry, R, Segment, Shard
from meshloom.core.sizes import Size
from meshloom.dialects.tir.kernel import Kernel
from meshloom.dialects.tir.terms import Buffer
from meshloom.passes.sharding.axis_graph import strategies
from meshloom.passes.sharding.halos import Halo
from meshloom.passes.sharding.propagation.graph import without_cut
from meshloom.passes.sharding.spans import Span, is_same, window
from meshloom.passes.sharding.strategy import Factor, Strategy


class MisfitError(ShardingError):
    """No strategy fits the placements on the mesh axes `axes`."""

    def __init__(self, kernel: Kernel, layouts: Sequence[Layout], axes: tuple[int, ...]) -> None:
        operands, results = (
            "; ".join(map(str, side))
            for side in (layouts[: len(kernel.inputs)], layouts[len(kernel.inputs) :])
        )
        super().__init__(f'operands placed as "{operands}" cannot give "{results}"')
        self.axes = axes


@dataclass(frozen=True, eq=False)
class Division:
    """What some mesh axes, acting as one, do to a kernel.

    `work` cuts the strategy's length. `cuts` has the dimension and cut of each sharded buffer,
    except the operands that are read with a halo: `halos` has how those are held.
    """

    strategy: Strategy
    axes: tuple[int, ...]
    worker: Size
    workers: int
    work: Cut
    cuts: dict[Buffer, tuple[int, Cut]]
    halos: dict[Halo, Segment]

    @property
    def part(self) -> Segment:
        """The cut of work that has halos, which is into consecutive parts."""
        assert self.work.single
        return self.work.single

    @property
    def windows(self) -> list[Halo]:
        """The halos that arrive all at once."""
        return [] if self.strategy.is_ring else list(self.halos)

    def cut_of(self, length: Size) -> Cut:
        """That of a sharded axis or scratch dimension."""
        return self.work.scaled(length // self.strategy.length)


@dataclass
class _Fitting:
    kernel: Kernel
    layouts: Sequence[Layout]
    axes: tuple[int, ...]
    strategy: Strategy

    def __post_init__(self) -> None:
        self.worker, self.workers = self.layouts[0].mesh.joined(self.axes)
        self.cuts: dict[int, Cut] = {}

    def division(self) -> Division | None:
        kernel, strategy = self.kernel, self.strategy
        if not all(map(self._note_cut, range(len(self.layouts)))):
            return None
        if (work := self._work()) is None or not all(
            self._holds(factor, work) for factor in strategy.factors
        ):
            return None
        # A loop that is sharded runs over what the worker holds, and would count some of it twice.
        looped = (
            var not in dict(kernel.blocks[n].axes)
            for n, var in strategy.axes
            if n in strategy.reducing
        )
        if (work.is_shared and any(looped)) or (strategy.searched is not None and not self.cuts):
            return None
        if strategy.is_routed and len(set(self.cuts.values())) > 1:
            return None
        held = {h: self.cuts.pop(h.position) for h in strategy.halos if h.position in self.cuts}
        halos = {halo: cut.single for halo, cut in held.items() if cut.single}
        is_split = work.single is not None and work.single.count != 1
        if strategy.halos and not (is_split and 0 < len(halos) == len(held)):
            return None
        if strategy.is_ring and (
            len(set(halos.values())) > 1 or any(s.shared for s in halos.values())
        ):
            return None
        if strategy.carry and (work.is_shared or not is_split):
            return None
        buffers = kernel.inputs + kernel.outputs
        cuts = {
            buffers[position]: (entry.dim, self.cuts[position])
            for position, entry in enumerate(strategy.entries)
            if isinstance(entry, Shard) and position in self.cuts
        }
        cuts |= {
            b: (dim, work.scaled(b.shape[dim] // strategy.length)) for b, dim in strategy.scratch
        }
        return Division(strategy, self.axes, self.worker, self.workers, work, cuts, halos)

    def _note_cut(self, position: int) -> bool:
        """A whole operand will do wherever a part of it is only read."""
        layout, wanted = self.layouts[position], self.strategy.entries[position]
        held = without_cut(layout.placement[self.axes[0]])
        if not isinstance(wanted, Shard):
            return held == wanted
        if held == R:
            if (self.kernel.inputs + self.kernel.outputs)[position] in self.kernel.outputs:
                self.cuts[position] = Cut.whole(layout.shape[wanted.dim])
            return True
        division = layout.division(wanted.dim)
        if held != wanted or division is None or division.axes != self.axes:
            return False
        self.cuts[position] = division.cut
        return True

    def _work(self) -> Cut | None:
        """Taken from the last result or operand that spans the whole of an axis."""
        if not self.strategy.axes:
            return Cut.whole(1)
        for position, edge, grouped in reversed(self.strategy.factors):
            if position in self.cuts and not grouped and edge.in_axis.outside == 0:
                digit = edge.in_dim.shortened(self.cuts[position], self.workers)
                base = Span(self.strategy.length, edge.in_axis.extent // self.strategy.length)
                return digit and base.shortened(edge.in_axis.lengthened(digit), self.workers)
        return None

    def _holds(self, factor: Factor, work: Cut) -> bool:
        if (cut := self.cuts.get(factor.position)) is None:
            return True
        in_axis, in_dim = factor.edge[:2]
        axis = work.scaled(in_axis.extent // self.strategy.length)
        ours, theirs = in_axis.shortened(axis, self.workers), in_dim.shortened(cut, self.workers)
        if ours and theirs and is_same(ours, theirs, self.workers):
            return True
        return factor.grouped and self._covers(cut.scaled(in_axis.scale), axis)

    def _covers(self, held: Cut, needed: Cut) -> bool:
        start: Size = 0
        runs = 1 if held.repeat == needed.repeat else needed.repeat
        for segment in needed.segments * (runs if isinstance(runs, int) else 0):
            part = window(held, start, segment.length)
            if part is None or part.single is None:
                return False
            first, ours = (s.first(self.worker, self.workers) for s in (segment, part.single))
            length, own = (s.held(self.worker, self.workers) for s in (segment, part.single))
            if not (is_nonnegative(first - ours) and is_nonnegative(ours + own - first - length)):
                return False
            start += segment.length
        return start != 0


@lru_cache(maxsize=1 << 12)
def divide(kernel: Kernel, layouts: tuple[Layout, ...]) -> tuple[Division, ...]:
    """`layouts` are those of the operands, then the results. Raises `MisfitError`.

    If a division has a carry, all are of the carry's kernel.
    """
    alike: dict[tuple[Entry, ...], tuple[int, ...]] = defaultdict(tuple)
    for axis in range(len(layouts[0].mesh.axes) if layouts else 0):
        alike[tuple(without_cut(layout.placement[axis]) for layout in layouts)] += (axis,)
    found = []
    for entries, axes in alike.items():
        if all(entry == R for entry in entries):
            continue
        fits = (
            _Fitting(kernel, layouts, axes, strategy).division() for strategy in strategies(kernel)
        )
        division = next(filter(None, fits), None)
        if division is None or not _updates_keep_placement(kernel, layouts):
            raise MisfitError(kernel, layouts, axes)
        if (carry := division.strategy.carry) and carry.kernel is not kernel:
            return divide(carry.kernel, layouts)
        found.append(division)
    for first, second in combinations(found, 2):
        if first.strategy.overlaps(second.strategy):
            raise MisfitError(kernel, layouts, second.axes)
    return tuple(found)


def _updates_keep_placement(kernel: Kernel, layouts: Sequence[Layout]) -> bool:
    placed = set(zip(kernel.inputs + kernel.outputs, layouts, strict=True))
    return len(placed) == len(kernel.parameters)
