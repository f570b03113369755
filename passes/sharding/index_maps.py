"""Local index maps: where the elements of a cut dimension lie in one worker's shard."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate

from meshloom.core.bounds import is_nonnegative
from meshloom.core.placement import Cut
from meshloom.core.sizes import Size, ceildiv, maximum, minimum, total


def at_least_one(divisor: Size) -> Size:
    """An empty shard has no element to index, but its sizes are still sharded by."""
    return divisor if is_nonnegative(divisor - 1) else maximum(divisor, 1)


@dataclass(frozen=True)
class IndexMap:
    """Of each segment of a cut, `lengths` elements from `firsts` on, laid end to end."""

    firsts: tuple[Size, ...]
    lengths: tuple[Size, ...]
    repeat: Size

    @staticmethod
    def of(cut: Cut, worker: Size = 0, workers: int = 1) -> IndexMap:
        """What a worker holds. By default it is the only one, and local indices are global."""
        firsts = tuple(segment.first(worker, workers) for segment in cut.segments)
        return IndexMap(firsts, tuple(s.held(worker, workers) for s in cut.segments), cut.repeat)

    @staticmethod
    def padded(cut: Cut, worker: Size, workers: int) -> IndexMap:
        """What a worker holds, with as much room for each segment as any worker needs."""
        units = (ceildiv(s.count, workers) + (s.shared and s.count != 1) for s in cut.segments)
        lengths = tuple(n * segment.unit for n, segment in zip(units, cut.segments, strict=True))
        return IndexMap(IndexMap.of(cut, worker, workers).firsts, lengths, cut.repeat)

    @property
    def period(self) -> Size:
        return total(self.lengths)

    @property
    def size(self) -> Size:
        return self.repeat * self.period

    @property
    def starts(self) -> list[Size]:
        """Where each segment starts in one period."""
        return [0, *accumulate(self.lengths[:-1])]

    def split(self, index: Size) -> tuple[Size, Size]:
        """Which period an index is in, and where."""
        period = at_least_one(self.period)
        return (0, index) if self.repeat == 1 else (index // period, index % period)

    def into(self, other: IndexMap, index: Size) -> Size:
        """The index in another map of the same cut, for an element that both have."""
        if self == other:
            return index
        run, at = self.split(index)
        shifts = [
            there + ours - theirs - here
            for here, there, ours, theirs in zip(
                self.starts, other.starts, self.firsts, other.firsts, strict=True
            )
        ]
        steps = (
            (shift - before) * minimum(maximum(at - start + 1, 0), 1)
            for before, shift, start in zip(shifts, shifts[1:], self.starts[1:], strict=False)
        )
        return run * other.period + at + shifts[0] + total(steps)
