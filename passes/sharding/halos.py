"""Halos: what a worker reads beyond its shard of an operand, found from a kernel's indices.

Interval arithmetic on an index gives the *window* that a part of an axis reads. The window may
hold elements that are never read, but lacks none.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from typing import NamedTuple

from meshloom.core.bounds import Axis, Ranges, is_nonnegative, point_count, simplify
from meshloom.core.placement import Segment
from meshloom.core.sizes import (
    FUNCTIONS,
    Atom,
    Expr,
    Leaf,
    Size,
    has_variables,
    maximum,
    minimum,
    of,
    product,
    substitute,
    terms,
    var,
)

_FIRST, _END = var("work.first"), var("work.end")
"""A worker's part of a strategy's work."""


class Interval(NamedTuple):
    """The positions from `start` up to `stop`. There are none if `stop` is the less."""

    start: Size
    stop: Size

    @staticmethod
    def held(segment: Segment, worker: Size, workers: int) -> Interval:
        return Interval(segment.first(worker, workers), segment.owned.first(worker + 1, workers))

    @property
    def length(self) -> Size:
        return point_count(self.stop - self.start)

    @property
    def is_empty(self) -> bool:
        """Whether it provably is, on every worker."""
        return is_nonnegative(self.start - self.stop)

    def __and__(self, other: Interval) -> Interval:
        ends = maximum(self.start, other.start), minimum(self.stop, other.stop)
        return Interval(*(simplify(end, ()) for end in ends))


class _Extremes(NamedTuple):
    """Of an index. `signs` has 1 if a part of it rises with the sharded axis, -1 if one falls."""

    least: Size
    greatest: Size
    signs: frozenset[int] = frozenset()


def _extremes(size: Size, spans: Mapping[Expr, _Extremes]) -> _Extremes | None:
    found = _Extremes(0, 0)
    for monomial, count in terms(size):
        moving = [atom for atom in monomial if has_variables(of(atom))]
        scale = count * product(of(atom) for atom in monomial if atom not in moving)
        part = _atom_extremes(moving[0], spans) if moving else _Extremes(1, 1)
        if part is None or moving[1:]:
            return None
        if moving and not is_nonnegative(scale):
            if not is_nonnegative(-scale):
                return None
            part = _Extremes(part.greatest, part.least, frozenset(-sign for sign in part.signs))
        found = _Extremes(
            found.least + scale * part.least,
            found.greatest + scale * part.greatest,
            found.signs | part.signs,
        )
    return found


def _atom_extremes(atom: Atom, spans: Mapping[Expr, _Extremes]) -> _Extremes | None:
    if isinstance(atom, Leaf):
        return spans.get(of(atom))
    is_division = atom.function in ("floordiv", "mod")
    if is_division and (has_variables(atom.right) or not is_nonnegative(atom.right)):
        return None
    if atom.function == "mod":
        return _Extremes(0, maximum(atom.right - 1, 0))
    left, right = _extremes(atom.left, spans), _extremes(atom.right, spans)
    if left is None or right is None:
        return None
    function = FUNCTIONS[atom.function]
    ends = function(left.least, right.least), function(left.greatest, right.greatest)
    return _Extremes(*ends, left.signs | right.signs)


class Reach(NamedTuple):
    """At each point of `ranges`, which hold the sharded `axis`, these positions are read."""

    positions: Interval
    axis: Axis
    ranges: Ranges


class Window(NamedTuple):
    """The positions that a part of the work reads. A larger part reads no less."""

    positions: Interval

    @staticmethod
    def of(reaches: Iterable[Reach], length: Size) -> Window | None:
        """For work of this length. None unless both ends of every reach move, all the same way."""
        starts, stops, signs = [], [], set[frozenset[int]]()
        for positions, axis, ranges in reaches:
            unit, spans = axis.extent // length, dict[Expr, _Extremes]()
            for name, extent in ranges:
                if name == axis.var:
                    spans[name] = _Extremes(_FIRST * unit, _END * unit - 1, frozenset({1}))
                elif (count := _extremes(extent, spans)) and not count.signs:
                    spans[name] = _Extremes(0, count.greatest - 1)
            start, stop = (_extremes(end, spans) for end in positions)
            if start is None or stop is None:
                return None
            starts.append(start.least)
            stops.append(stop.greatest)
            signs |= {start.signs, stop.signs}
        if signs not in ({frozenset({1})}, {frozenset({-1})}):
            return None
        return Window(Interval(reduce(minimum, starts), reduce(maximum, stops)))

    def read_by(self, work: Segment, workers: int, first: Size, last: Size) -> Interval:
        """What the workers from `first` to `last` read between them."""
        part = {_FIRST: work.first(first, workers), _END: work.owned.first(last + 1, workers)}
        return Interval(*(substitute(end, part) for end in self.positions))


class Side(NamedTuple):
    """What a worker sends towards one end of the mesh axis, and what it gets from the other."""

    given: Interval
    taken: Interval


class Halo(NamedTuple):
    """The operand at `position` is read along `dim` through a window.

    The dimension has `length` slices of `slice_bytes` each.
    """

    position: int
    dim: int
    window: Window
    length: Size
    slice_bytes: Size

    def read(self, work: Segment, worker: Size, workers: int) -> Interval:
        return self.window.read_by(work, workers, worker, worker) & Interval(0, self.length)

    def sides(self, work: Segment, held: Segment, worker: Size, workers: int) -> tuple[Side, Side]:
        """What lies before a worker's shard, and after it. Only a unit's owner sends it."""
        read, own = self.read(work, worker, workers), Interval.held(held, worker, workers)
        owned = Interval.held(held.owned, worker, workers)
        later = self.window.read_by(work, workers, worker + 1, workers - 1)
        earlier = self.window.read_by(work, workers, 0, worker - 1)
        return (
            Side(later & owned, read & Interval(0, own.start)),
            Side(earlier & owned, read & Interval(own.stop, self.length)),
        )

    def received_bytes(self, work: Size, workers: int, value: Callable[[Size], int]) -> list[int]:
        """For each side that is not empty, the most that a worker gets if all is cut evenly.

        `work` is the strategy's length, and `value` gives a size's usual value.
        """
        length, most = value(self.length), [0, 0]
        for worker in {0, 1, workers // 2, workers - 2, workers - 1}:
            start, stop = map(value, self.window.read_by(Segment(work), workers, worker, worker))
            first, end = map(value, Interval.held(Segment(length), worker, workers))
            counts = min(stop, first) - max(start, 0), min(stop, length) - max(start, end)
            most = list(map(max, most, counts))
        return [count * value(self.slice_bytes) for count in most if count]
