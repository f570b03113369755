"""Giving offsets to ranges of memory with known lifetimes, so that few bytes hold them all.

A packing is an order. Each extent rests on the highest earlier one that is live at the same time,
which keeps them apart for any sizes. The order is sought with numbers; the offsets are formulas.
"""

import random
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import accumulate, combinations, islice
from operator import ge
from typing import NamedTuple, TypeAlias

from meshloom.core.bounds import is_nonnegative
from meshloom.core.executable import ALIGNMENT
from meshloom.core.sizes import Call, Expr, Size, atoms, ceildiv, evaluate, maximum, total

_GOOD_ENOUGH = 1.02
"""The search stops at an arena of this many times the live bytes."""

_PLACEMENTS = 40_000
"""The search's budget, in extents placed."""

_MOST_ORDERS = 200
_MOST_STACKS = 8
"""An offset is the maximum of at most this many sums. Beyond that it is a bound on them."""

_MOST_CALLS = 4
"""Each quotient, `min` or `max` multiplies the cases of a proof. Two stacks that differ by more
than these are compared a size at a time.
"""

_Stack: TypeAlias = Counter[Size]
"""Sizes that lie one on another."""

_Values: TypeAlias = Sequence[Mapping[Size, int]]
"""Each size in each sample."""


class Extent(NamedTuple):
    """Bytes that are needed from one step to another, both included."""

    first: int
    last: int
    nbytes: Size


def aligned(nbytes: Size) -> Size:
    return ceildiv(nbytes, ALIGNMENT) * ALIGNMENT


def live_peak(extents: Sequence[Extent], sizes: Sequence[int]) -> int:
    """The most bytes that are needed at one step, which no packing can beat."""
    changes = Counter[int]()
    for extent, size in zip(extents, sizes, strict=True):
        changes[extent.first] += size
        changes[extent.last + 1] -= size
    return max(accumulate((changes[step] for step in sorted(changes)), initial=0))


def _neighbours(extents: Sequence[Extent]) -> list[list[int]]:
    """For each extent, those that are live at the same time."""
    found: list[list[int]] = [[] for _ in extents]
    live: list[int] = []
    for new in sorted(range(len(extents)), key=lambda n: extents[n].first):
        live = [old for old in live if extents[old].last >= extents[new].first]
        for old in live:
            found[old].append(new)
            found[new].append(old)
        live.append(new)
    return found


class _Search:
    """`samples` has the size of each extent under each of several values of the symbols."""

    def __init__(self, extents: Sequence[Extent], samples: Sequence[Sequence[int]]) -> None:
        self.extents, self.samples = extents, samples
        self.neighbours = _neighbours(extents)
        self.peaks = [max(live_peak(extents, sizes), 1) for sizes in samples]

    def best(self) -> list[int]:
        tries = max(_PLACEMENTS // (len(self.extents) * len(self.samples)), 8)
        best, least = list[int](), [float("inf")]
        for order in islice(self._orders(), min(tries, _MOST_ORDERS)):
            pairs = zip(self.samples, self.peaks, strict=True)
            ratios = [max(self._ends(order, sizes)) / peak for sizes, peak in pairs]
            if (waste := [max(ratios) + ratios[0], sum(ratios)]) < least:
                best, least = order, waste
            if max(ratios) <= _GOOD_ENOUGH:
                return order
        return best

    def _orders(self) -> Iterator[list[int]]:
        """The largest first, the longest-lived first, and then by weights drawn for each kind of
        extent. Repeated layers have the same kinds, and so are packed alike.
        """
        draw = random.Random(0)
        kinds = [(extent.nbytes, extent.last - extent.first) for extent in self.extents]
        for sizes in self.samples:
            yield self._fitted([(-size, 0) for size in sizes], sizes)
            spans = (-span for _, span in kinds)
            yield self._fitted(list(zip(spans, (-size for size in sizes), strict=True)), sizes)
        while True:
            sizes = draw.choice(self.samples)
            weights = {kind: draw.random() for kind in dict.fromkeys(kinds)}
            yield self._fitted([(weights[kind], 0) for kind in kinds], sizes)

    def _fitted(self, ranks: Sequence[tuple[float, int]], sizes: Sequence[int]) -> list[int]:
        """Puts each extent in turn in the lowest gap that takes it. Gives them from the bottom."""
        spans: dict[int, tuple[int, int]] = {}
        for new in sorted(range(len(sizes)), key=ranks.__getitem__):
            # One that is empty here needs a place for other values of the symbols.
            start, size = 0, max(sizes[new], 1)
            for low, high in sorted(spans[old] for old in self.neighbours[new] if old in spans):
                if start + size <= low:
                    break
                start = max(start, high)
            spans[new] = start, start + size
        return sorted(spans, key=spans.__getitem__)

    def _ends(self, order: Sequence[int], sizes: Sequence[int]) -> list[int]:
        ends = [0] * len(sizes)
        for new in order:
            ends[new] = max(map(ends.__getitem__, self.neighbours[new]), default=0) + sizes[new]
        return ends


def _height(stack: _Stack) -> Size:
    return total(size * count for size, count in stack.items())


def _heights(stack: _Stack, values: _Values) -> list[int]:
    return [sum(each[size] * count for size, count in stack.items()) for each in values]


def _reaches(high: _Stack, low: _Stack, values: _Values) -> bool:
    """Whether one stack is provably as high as the other."""
    spare, wanted = high - low, low - high
    # Most pairs cross, which a sample shows far sooner than a proof can fail.
    if not all(map(ge, _heights(spare, values), _heights(wanted, values))):
        return False
    gap = _height(spare) - _height(wanted)
    if not wanted or sum(isinstance(atom, Call) for atom in atoms(gap)) <= _MOST_CALLS:
        return not wanted or is_nonnegative(gap)
    left = sorted(spare.elements(), key=values[0].__getitem__)
    for size in wanted.elements():
        likely = (other for other in left if all(each[other] >= each[size] for each in values))
        if (cover := next((x for x in likely if is_nonnegative(x - size)), None)) is None:
            return False
        left.remove(cover)
    return True


def _highest(stacks: Iterable[_Stack], values: _Values) -> list[_Stack]:
    """Without those that another provably reaches."""
    kept: list[_Stack] = []
    for stack in {_height(stack): stack for stack in stacks}.values():
        if not any(_reaches(old, stack, values) for old in kept):
            kept = [*(old for old in kept if not _reaches(stack, old, values)), stack]
    return kept or [Counter()]


def _bounded(stacks: list[_Stack], values: _Values) -> list[_Stack]:
    """Few stacks that reach all of these. Those are joined whose union stands out least."""

    def excess(stack: _Stack) -> float:
        pairs = zip(_heights(stack, values), tops, strict=True)
        return max(height / max(top, 1) for height, top in pairs)

    tops = list(map(max, zip(*(_heights(stack, values) for stack in stacks), strict=True)))
    while len(stacks) > _MOST_STACKS:
        a, b = min(combinations(stacks, 2), key=lambda pair: excess(pair[0] | pair[1]))
        stacks = [a | b, *(each for each in stacks if each is not a and each is not b)]
    return stacks


def _formula(stacks: Sequence[_Stack]) -> Size:
    return reduce(maximum, map(_height, stacks))


def pack(extents: Sequence[Extent], samples: Sequence[Mapping[Expr, int]]) -> list[Size]:
    """Each extent's offset, and then the bytes that hold them all.

    The offsets are right for any values of the symbols, and tight for the `samples`, of which the
    first counts most.
    """
    if not extents:
        return [0]
    sizes = [aligned(extent.nbytes) for extent in extents]
    values = [{size: max(evaluate(size, sample), 0) for size in {*sizes}} for sample in samples]
    search = _Search(extents, list(dict.fromkeys(tuple(map(v.__getitem__, sizes)) for v in values)))
    starts: list[Size] = [0] * len(extents)
    ends: dict[int, list[_Stack]] = {}
    for new in search.best():
        under = (stack for old in search.neighbours[new] for stack in ends.get(old, ()))
        below = _bounded(_highest(under, values), values)
        starts[new] = _formula(below)
        ends[new] = [stack + Counter([sizes[new]]) for stack in below]
    top = _highest((stack for each in ends.values() for stack in each), values)
    return [*starts, _formula(_bounded(top, values))]
