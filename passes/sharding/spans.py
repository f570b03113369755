"""How a short dimension lies in a long one, and how a cut carries over between them."""

from dataclasses import replace
from typing import NamedTuple

from meshloom.core.bounds import is_nonnegative
from meshloom.core.placement import MAX_SEGMENTS, Cut, Segment
from meshloom.core.sizes import Size


class Span(NamedTuple):
    """From `offset` on, the long dimension has `repeat` runs of the `length` short elements, with
    `scale` elements for each. It has `outside` elements besides.

    A slice or a concatenation gives an offset. A reshape gives a scale and a repeat.
    """

    length: Size
    scale: Size = 1
    repeat: Size = 1
    offset: Size = 0
    outside: Size = 0

    @property
    def run(self) -> Size:
        return self.length * self.scale

    @property
    def extent(self) -> Size:
        """The long dimension's length."""
        return self.run * self.repeat + self.outside

    @property
    def is_proportional(self) -> bool:
        return self.repeat == 1 and self.outside == 0

    @property
    def is_plain(self) -> bool:
        return self.is_proportional and self.scale == 1

    def lengthened(self, short: Cut) -> Cut:
        """The cut of the part of the long dimension that it covers."""
        return Cut(short.scaled(self.scale).segments, short.repeat * self.repeat)

    def shortened(self, long: Cut, workers: int) -> Cut | None:
        """The cut of the short dimension by which each worker holds the same, if there is one."""
        covered = window(long, self.offset, self.run * self.repeat)
        if (run := covered and window(covered, 0, self.run)) is None:
            return None
        segments = []
        for segment in run.segments:
            if segment.unit % self.scale == 0:
                segments.append(replace(segment, unit=segment.unit // self.scale))
            elif segment.length % self.scale == 0:
                segments.append(Segment(segment.length // self.scale))
            else:
                return None
        short = Cut(tuple(segments), run.repeat)
        return short if covered and is_same(self.lengthened(short), covered, workers) else None


def _unrolled(cut: Cut) -> Cut:
    if isinstance(cut.repeat, int) and cut.repeat * len(cut.segments) <= MAX_SEGMENTS:
        return Cut(cut.segments * cut.repeat)
    return cut


def is_same(first: Cut, second: Cut, workers: int) -> bool:
    """Whether each worker provably holds the same elements under both."""
    return _unrolled(first).canonical(workers) == _unrolled(second).canonical(workers)


def window(cut: Cut, start: Size, length: Size) -> Cut | None:
    """The cut of some of the elements, unless they begin or end inside a sharded segment."""
    if all(segment.count == 1 for segment in cut.segments):
        return Cut.whole(length)
    if start % cut.period == 0 and length % cut.period == 0:
        return Cut(cut.segments, length // cut.period)
    kept: list[Segment] = []
    low: Size = -(start % cut.period if cut.repeat != 1 else start)
    for segment in cut.segments * (MAX_SEGMENTS + 1 if cut.repeat != 1 else 1):
        low, high = low, low + segment.length
        if is_nonnegative(low - length):
            break
        if not is_nonnegative(-high):
            first, last = _greater(low, 0), _greater(-high, -length)
            if first is None or last is None:
                return None
            if (first, -last) == (low, high):
                kept.append(segment)
            elif segment.count == 1:
                kept.append(Segment(1, -last - first, shared=True))
            else:
                return None
        low = high
    found = Cut(tuple(kept))
    return found if found.length == length else None


def _greater(first: Size, second: Size) -> Size | None:
    if is_nonnegative(first - second):
        return first
    return second if is_nonnegative(second - first) else None
