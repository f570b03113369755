"""Giving offsets to ranges of memory with known lifetimes, so that few bytes hold them all.

A packing is an order. Each extent rests on the highest earlier one that is live at the same time,
which keeps them apart for any sizes. The order is sought with numbers; the offsets are formulas.
"""

import math
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial, reduce
from itertools import accumulate, combinations, islice
from operator import ge
from typing import NamedTuple, TypeAlias

from meshloom.core.bounds import is_nonnegative
from meshloom.core.executable import ALIGNMENT
from meshloom.core.sizes import Call, Expr, Size, atoms, ceildiv, evaluate, maximum, terms, total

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

_MOST_PROVED = 32
"""With more extents live at once, as before a backward pass, proofs would take too long."""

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


def _as_multiple(size: Size) -> _Stack:
    """Sizes that differ by a factor then compare without a proof."""
    factor = math.gcd(*(coefficient for _, coefficient in terms(size)))
    return Counter({size // factor: factor} if factor else {})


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


def _highest(stacks: Iterable[_Stack], values: _Values, proves: bool) -> list[_Stack]:
    """Without those that another provably reaches."""
    reaches = partial(_reaches, values=values) if proves else ge
    kept: list[_Stack] = []
    for stack in {frozenset(stack.items()): stack for stack in stacks}.values():
        if not any(reaches(old, stack) for old in kept):
            kept = [*(old for old in kept if not reaches(stack, old)), stack]
    return kept or [Counter()]


def _bounded(stacks: list[_Stack], values: _Values, most: int) -> list[_Stack]:
    """Few stacks that reach all of these. Those are joined whose union stands out least."""

    def excess(stack: _Stack) -> list[float]:
        ratios = [h / max(top, 1) for h, top in zip(_heights(stack, values), tops, strict=True)]
        return [max(ratios), sum(ratios)]

    tops = list(map(max, zip(*(_heights(stack, values) for stack in stacks), strict=True)))
    kept: list[_Stack] = []
    for stack in stacks:
        kept.append(stack)
        if len(kept) > most:
            a, b = min(combinations(kept, 2), key=lambda pair: excess(pair[0] | pair[1]))
            kept = [a | b, *(each for each in kept if each is not a and each is not b)]
    return kept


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
    proves = live_peak(extents, [1] * len(extents)) <= _MOST_PROVED
    own = {size: Counter([size]) if proves else _as_multiple(size) for size in sizes}
    known = {*own, *(size for stack in own.values() for size in stack)}
    values = [{size: max(evaluate(size, sample), 0) for size in known} for sample in samples]
    search = _Search(extents, list(dict.fromkeys(tuple(map(v.__getitem__, sizes)) for v in values)))
    most = _MOST_STACKS if proves else _MOST_STACKS // 2
    order = search.best()
    place = {extent: position for position, extent in enumerate(order)}
    ends: list[list[_Stack]] = []
    buried: list[int] = []

    def resting_on(positions: Iterable[int]) -> list[_Stack]:
        """`buried` gets a bit for each extent below. Only the uppermost of them can decide."""
        below, uppermost = 0, []
        for position in sorted(positions, reverse=True):
            if not below >> position & 1:
                below |= buried[position] | 1 << position
                uppermost.append(position)
        buried.append(below)
        stacks = (stack for position in reversed(uppermost) for stack in ends[position])
        return _bounded(_highest(stacks, values, proves), values, most)

    starts: list[Size] = [0] * len(extents)
    for position, new in enumerate(order):
        under = resting_on(at for old in search.neighbours[new] if (at := place[old]) < position)
        starts[new] = _formula(under)
        ends.append([stack + own[sizes[new]] for stack in under])
    return [*starts, _formula(resting_on(range(len(order))))]
