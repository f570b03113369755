"""Inference, second step: where the segments of each sharded dimension begin."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cmp_to_key, reduce

from meshloom.core.bounds import is_nonnegative
from meshloom.core.placement import MAX_SEGMENTS, Cut
from meshloom.core.sizes import Size, common_factor
from meshloom.passes.sharding.index_maps import IndexMap
from meshloom.passes.sharding.propagation.graph import Node
from meshloom.passes.sharding.spans import Span, window
from meshloom.passes.sharding.strategy import Strategy


class NoCutError(Exception):
    """The boundaries are too many, cannot be ordered, or fall inside an inner factor."""


def _compare(first: Size, second: Size) -> int:
    if is_nonnegative(first - second):
        return int(first != second)
    if is_nonnegative(second - first):
        return -1
    raise NoCutError


def _common_multiple(first: Size, second: Size) -> Size:
    return first * (second // common_factor(first, second))


@dataclass(frozen=True)
class Boundaries:
    """Segments begin at the `offsets`, of which the first is 0, in each `period` of a dimension."""

    period: Size
    offsets: tuple[Size, ...] = (0,)

    @staticmethod
    def of(period: Size, offsets: Iterable[Size]) -> Boundaries:
        ordered = sorted(sorted({0, period, *offsets}, key=str), key=cmp_to_key(_compare))
        if len(ordered) > MAX_SEGMENTS + 1 or (ordered[0], ordered[-1]) != (0, period):
            raise NoCutError
        return Boundaries(period, tuple(ordered[:-1]))

    @staticmethod
    def of_cut(cut: Cut) -> Boundaries:
        return Boundaries(cut.period, tuple(IndexMap.of(cut).starts))

    @property
    def lengths(self) -> list[Size]:
        ends = (*self.offsets[1:], self.period)
        return [end - start for start, end in zip(self.offsets, ends, strict=True)]

    def within(self, length: Size) -> list[Size]:
        """Every boundary in some whole periods."""
        count = length // self.period
        if not isinstance(count, int) or count > MAX_SEGMENTS:
            raise NoCutError
        return [run * self.period + offset for run in range(count) for offset in self.offsets]

    def segment_at(self, offset: Size) -> int | None:
        folded = offset if offset in self.offsets else offset % self.period
        return self.offsets.index(folded) if folded in self.offsets else None

    def includes(self, other: Boundaries) -> bool:
        with suppress(NoCutError):
            found = other.within(_common_multiple(self.period, other.period))
            return None not in map(self.segment_at, found)
        return False

    def __or__(self, other: Boundaries) -> Boundaries:
        """It differs from `self` only if it has more boundaries."""
        if self.includes(other) or other.includes(self):
            return self if self.includes(other) else other
        period = _common_multiple(self.period, other.period)
        return Boundaries.of(period, self.within(period) + other.within(period))

    def scaled(self, factor: Size) -> Boundaries:
        return Boundaries(self.period * factor, tuple(each * factor for each in self.offsets))


@dataclass(frozen=True, eq=False)
class Link:
    """Because of an op's strategy, one class of dimensions lies in another."""

    short: Hashable
    long: Hashable
    span: Span
    grouped: bool
    node: Node
    strategy: Strategy

    def lengthened(self, short: Boundaries) -> Boundaries:
        span, scaled = self.span, short.scaled(self.span.scale)
        if span.outside == 0:
            return scaled
        inside = (span.offset + each for each in (*scaled.within(span.run), span.run))
        return Boundaries.of(span.extent, inside)

    def shortened(self, long: Boundaries) -> Boundaries:
        span = self.span
        if span.run % long.period != 0 or span.offset % long.period != 0:
            if span.outside == 0:
                found = long.within(_common_multiple(long.period, span.run))
                inside = [each if span.repeat == 1 else each % span.run for each in found]
            else:
                found = [each - span.offset for each in long.within(span.extent)]
                inside = [n for n in found if _compare(n, 0) > 0 and _compare(span.run, n) > 0]
            long = Boundaries.of(span.run, inside)
        if any(each % span.scale != 0 for each in (long.period, *long.offsets)):
            raise NoCutError
        return Boundaries(long.period // span.scale, tuple(n // span.scale for n in long.offsets))

    def pairs(self, short: Boundaries, long: Boundaries) -> Iterator[tuple[int, int]]:
        """The numbers of the segments that correspond, in the short class and in the long."""
        span, scaled = self.span, short.scaled(self.span.scale)
        reach = _common_multiple(scaled.period, long.period) if span.outside == 0 else span.run
        for number, offset in enumerate(scaled.within(reach)):
            if (other := long.segment_at(span.offset + offset)) is None:
                raise NoCutError
            yield number % len(short.offsets), other


def _allows(cut: Cut, boundaries: Boundaries) -> bool:
    """Whether a cut that is given has each boundary, or shares the elements around it."""
    if Boundaries.of_cut(cut).includes(boundaries):
        return True
    return all(window(cut, 0, offset) is not None for offset in boundaries.within(cut.length))


def spread_boundaries(
    found: dict[Hashable, Boundaries], links: Sequence[Link], given: Mapping[Hashable, Cut]
) -> set[Link]:
    """Grows the boundaries of each class in rounds, and gives the links for which no cut exists.

    A round sees only the one before it, so the order of the links does not matter.
    """
    touching: dict[Hashable, list[Link]] = defaultdict(list)
    for link in links:
        touching[link.short].append(link)
        touching[link.long].append(link)
    faults: set[Link] = set()
    waiting = set(links)
    while waiting:
        offers: dict[Hashable, dict[Link, Boundaries]] = defaultdict(dict)
        for link in waiting:
            try:
                ends = link.shortened(found[link.long]), link.lengthened(found[link.short])
                for member, offer in zip((link.short, link.long), ends, strict=True):
                    if member in given and not _allows(given[member], offer):
                        raise NoCutError
                    if (grown := found[member] | offer) != found[member]:
                        offers[member][link] = grown | offers[member].get(link, grown)
            except NoCutError:
                faults.add(link)
        waiting, clashes = set(), set[Link]()
        for member, offered in offers.items():
            kept = sorted({offered[link] for link in offered.keys() - faults}, key=repr)
            try:
                found[member] = reduce(Boundaries.__or__, kept, found[member])
                waiting.update(touching[member] if kept else ())
            except NoCutError:
                clashes.update(offered)
        faults |= clashes
        waiting -= faults
    return faults
