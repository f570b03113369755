"""Sorting, selection and searching. Their kernels have no loops, so every step runs in parallel.

Elements are ordered by key, with NaN the greatest, and then by position. No two are equal in that
order, so an element's place is the number of those that come before it. Keys are compared as
*ordinals*: integers that rise in the wanted order.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeAlias

from meshloom.core.bounds import is_nonnegative, upper_bound
from meshloom.core.dtypes import DType
from meshloom.core.sizes import Shape, Size, ceildiv, format_shape, maximum, minimum, power_of_two
from meshloom.dialects.relax.operator import FOLLOW, NEVER, expect, operator
from meshloom.dialects.relax.rules import common_dtype, dimension, reindexed, resized
from meshloom.dialects.tir.builder import KernelBuilder
from meshloom.dialects.tir.terms import (
    Buffer,
    Subscript,
    Term,
    apply,
    bitcast,
    cast,
    const,
    identity,
    index_value,
    is_less,
    select,
    widen,
)

_FIRST_RUN = 256
"""Up to here, comparing every pair takes no longer than merging."""

_FAN_IN, _MERGED_BLOCK = 4, 32
_LARGEST_GROUP = 32
_LONGEST_RUN = 1 << 20
"""The kernel is unrolled for runs and groups up to this length. Its last step takes all of them."""

_MOST_SEARCHED_BITS = 32
"""A search is unrolled for rows of up to 2^32 elements."""


class Entries(NamedTuple):
    """Keys, and the distinct positions that break their ties. By default those are their slots."""

    keys: Buffer
    positions: Buffer | None = None


class Sorted(NamedTuple):
    keys: Buffer
    positions: Buffer


def _is_at_most(length: Size, limit: int) -> bool:
    return (bound := upper_bound(length)) is not None and bound <= limit


def ordinal(key: Term, descending: bool = False) -> Term:
    """An i32 that is never the greatest, or else an i64. Both zeros have one, as all NaNs do."""
    if not key.dtype.is_float:
        wide = cast(key, DType.I32 if key.dtype.itemsize < 4 else DType.I64)
        return apply("xor", wide, -1) if descending else wide
    value = widen(key) + 0.0
    bits = bitcast(value, DType.I64 if value.dtype is DType.F64 else DType.I32)
    greatest = int(bits.dtype.limits[1])
    magnitude = apply("and", bits, greatest)
    number = select(apply("lt", bits, 0), -magnitude, magnitude)
    rising = select(apply("eq", value, value), number, const(greatest - 1, bits.dtype))
    return -rising if descending else rising


def _precedes(other: Term, own: Term, wins_tie: Term) -> Term:
    if own.dtype is DType.I32:
        return apply("lt", other, own + cast(wins_tie, own.dtype))
    return apply("or", apply("lt", other, own), apply("and", apply("eq", other, own), wins_tie))


def _last_ordinal(dtype: DType) -> Term:
    return const(int(dtype.limits[1]) - (dtype is DType.I32), dtype)


def _bisected(start: Term, end: Term, bits: int, is_ahead: Callable[[Term], Term]) -> Term:
    """The first slot from `start` that is not ahead, or else `end`, which is under `2^bits` on."""
    found = start
    for bit in reversed(range(bits)):
        probe = found + ((1 << bit) - 1)
        found = select(apply("and", apply("lt", probe, end), is_ahead(probe)), probe + 1, found)
    return found


_Row: TypeAlias = Callable[[Shape, Size | Term], Term]
"""The element in a slot of the row through an index."""


def _own_slot(i: Shape, slot: Size | Term) -> Term:
    return slot if isinstance(slot, Term) else index_value(slot)


@dataclass(frozen=True)
class Sorter:
    """Writes the blocks that order each row along `axis`. Runs past `longest` merge all at once,
    and shorter ones `fan_in` at a time.
    """

    k: KernelBuilder
    axis: int
    descending: bool
    longest: int = _LONGEST_RUN
    fan_in: int = _FAN_IN

    def comparable(self, x: Buffer) -> Buffer:
        """The same values, in a type that has comparisons."""
        dtype = DType.I8 if x.dtype is DType.BOOL else x.dtype.wide
        return (
            self.k.compute(x.shape, lambda i: cast(x[i], dtype), "key") if dtype != x.dtype else x
        )

    def last_key(self, dtype: DType) -> Term:
        """The key that comes before no other."""
        if self.descending:
            return identity("max", dtype)
        return const(math.nan, dtype) if dtype.is_float else identity("min", dtype)

    def sort(self, entries: Entries, count: Size) -> Sorted:
        """The first `count` in order."""
        keys, positions = entries
        if positions:
            by_position = self._order(positions.shape, self._row(positions), keys.shape[self.axis])
            keys, positions = (self._taken(each, by_position) for each in (keys, positions))
        slots = self._order(keys.shape, self._ordinals(keys), count)
        return Sorted(
            self._taken(keys, slots), self._taken(positions, slots) if positions else slots
        )

    def first(self, keys: Buffer, count: Size) -> Sorted:
        """The first `count` in order, with work in proportion to the row's length."""
        slots = self._select(keys.shape, self._ordinals(keys), count, _LONGEST_RUN)
        return Sorted(self._taken(keys, slots), slots)

    def at_rank(self, x: Buffer, ranks: Buffer) -> Buffer:
        """Each element's sign against the one that would stand at its row's rank. The ordinal of
        that one is found a bit at a time, by counting those below a trial.
        """
        keys = self._stored(x.shape, lambda i: self._ordinals(x)(i, i[self.axis]), "ordinals")
        bits, least = 8 * keys.dtype.itemsize, int(keys.dtype.limits[0])
        counter = DType.I32 if _is_at_most(x.shape[self.axis], (1 << 31) - 1) else DType.I64
        found = self.k.compute(ranks.shape, lambda _: const(least, keys.dtype), "found")

        def refined(known: Buffer, bit: int) -> Buffer:
            def trial(i: Shape) -> Term:
                return apply("xor", known[i], least if bit == bits - 1 else 1 << bit)

            def is_below(i: Shape, r: Shape) -> Term:
                return cast(apply("lt", self._row(keys)(i, r[0]), trial(i)), counter)

            def kept(i: Shape) -> Term:
                return select(
                    apply("le", cast(below[i], ranks.dtype), ranks[i]), trial(i), known[i]
                )

            below = self.k.reduce("sum", ranks.shape, (x.shape[self.axis],), is_below, "below")
            return self._stored(ranks.shape, kept, "found")

        for bit in reversed(range(bits)):
            found = refined(found, bit)

        def sign(i: Shape) -> Term:
            own, other = keys[i], self._row(found)(i, 0)
            return cast(apply("lt", other, own), DType.I32) - cast(
                apply("lt", own, other), DType.I32
            )

        return self.k.compute(x.shape, sign)

    def _row(self, buffer: Buffer) -> _Row:
        return lambda i, slot: buffer[reindexed(i, self.axis, (slot,))]

    def _ordinals(self, keys: Buffer) -> _Row:
        return lambda i, slot: ordinal(self._row(keys)(i, slot), self.descending)

    def _taken(self, source: Buffer, slots: Buffer) -> Buffer:
        return self.k.compute(slots.shape, lambda i: self._row(source)(i, slots[i]), "taken")

    def _stored(self, shape: Shape, element: Callable[[Shape], Term], name: str) -> Buffer:
        """As a scatter it is written once. It would otherwise be inlined into each comparison."""

        def place(i: Shape) -> Subscript:
            return reindexed(i, self.axis, (index_value(i[self.axis]),))

        return self.k.scatter(shape, shape, place, element, name)

    def _moved(self, shape: Shape, row: _Row, places: Buffer, count: Size, name: str) -> Buffer:
        return self.k.scatter(
            resized(shape, self.axis, count),
            shape,
            lambda i: reindexed(i, self.axis, (places[i],)),
            lambda i: row(i, i[self.axis]),
            name,
        )

    def _order(self, shape: Shape, row: _Row, count: Size, merges: bool = True) -> Buffer:
        """The slots of the `count` least ordinals: a stable merge sort, of `n log^2 n` steps."""
        length, run = shape[self.axis], _FIRST_RUN
        hold = self._stored if merges and not _is_at_most(length, run) else self.k.compute
        keys = hold(shape, lambda i: row(i, i[self.axis]), "ordinals")
        bound = upper_bound(length)
        if bound is not None and _FAN_IN * run < bound < 1 << 31:
            return self._order_by_merge_path(keys, bound, count)
        places = self._places_in_runs(keys, run if merges else None)
        slots: _Row = _own_slot
        while merges and run <= self.longest and not _is_at_most(length, run):
            keys = self._moved(shape, self._row(keys), places, length, "ordinals")
            slots = self._row(self._moved(shape, slots, places, length, "slots"))
            places = self._places_in_merged_runs(keys, run)
            run *= self.fan_in
        return self._moved(shape, slots, places, count, "slots")

    def _order_by_merge_path(self, keys: Buffer, bound: int, count: Size) -> Buffer:
        """In `n log n` steps, for a length that is known. A key of 32 bits and its slot are one
        i64. The slot of a longer key moves beside it.
        """
        axis, given, run = self.axis, keys.shape[self.axis], _FIRST_RUN
        places, is_joined = self._places_in_runs(keys, run), keys.dtype is DType.I32

        def entry(i: Shape, slot: Size | Term) -> Term:
            wide = cast(keys[i], DType.I64)
            return apply("shl", wide, 32) + index_value(i[axis]) if is_joined else wide

        def padded(i: Shape) -> Term:
            last = index_value(i[axis]) + (((1 << 31) - 1) << 32)
            last = last if is_joined else _last_ordinal(keys.dtype)
            return select(is_less(i[axis], given), ordered[i], last)

        entries = ordered = self._moved(keys.shape, entry, places, given, "entries")
        slots = self._moved(keys.shape, _own_slot, places, given, "slots")
        # Whole blocks need no masks.
        if (length := ceildiv(given, _MERGED_BLOCK) * _MERGED_BLOCK) != given:
            entries = self.k.compute(resized(keys.shape, axis, length), padded, "entries")
        while run < bound:
            shape, source = entries.shape, self._blocks_of_merged_runs(entries, run)
            members = self._stored(shape, partial(self._from, entries, source), "members")
            places = self._places_in_runs(members, _MERGED_BLOCK, are_distinct=is_joined)
            entries = self._moved(shape, self._row(members), places, length, "entries")
            slots = self._moved(shape, partial(self._from, slots, source), places, length, "slots")
            run *= 2

        def slot(i: Shape) -> Term:
            return apply("and", entries[i], (1 << 32) - 1) if is_joined else slots[i]

        return self.k.compute(resized(keys.shape, axis, count), slot, "slots")

    def _from(self, x: Buffer, source: Callable[[Shape], Term], i: Shape, *_: object) -> Term:
        return self._row(x)(i, source(i))

    def _blocks_of_merged_runs(self, entries: Buffer, run: int) -> Callable[[Shape], Term]:
        """Where each block of the merge of two runs finds its entries, the first run's first.

        One binary search for each block finds how many of the first run come before it.
        """
        axis, at, size = self.axis, self._row(entries), _MERGED_BLOCK
        length = entries.shape[axis]

        def from_first_run(i: Shape) -> Term:
            pair, done = i[axis] * size // (2 * run) * (2 * run), i[axis] * size % (2 * run)
            start = index_value(maximum(done - maximum(minimum(run, length - pair - run), 0), 0))

            def is_ahead(n: Term) -> Term:
                other = index_value(pair + run + done - 1) - n
                return apply("le", at(i, n + index_value(pair)), at(i, other))

            return _bisected(start, index_value(minimum(done, run)), run.bit_length(), is_ahead)

        blocks = ceildiv(length, size)
        splits = self.k.compute(resized(entries.shape, axis, blocks), from_first_run, "splits")

        def source(i: Shape) -> Term:
            block, place = i[axis] // size, index_value(i[axis] % size)
            pair, done = block * size // (2 * run) * (2 * run), block * size % (2 * run)
            before, after = (self._row(splits)(i, index_value(block + n)) for n in (0, 1))
            goes_on = apply("and", is_less(done + size, 2 * run), is_less(block + 1, blocks))
            after = select(goes_on, after, index_value(minimum(run, length - pair)))
            in_first = before + place + index_value(pair)
            in_second = index_value(pair + run + done) + place - after
            return select(apply("lt", before + place, after), in_first, in_second)

        return source

    def _places_in_runs(self, keys: Buffer, run: int | None, are_distinct: bool = False) -> Buffer:
        """Where each entry goes, for every `run` of them, or else the whole row, to be in order."""
        shape, axis, at = keys.shape, self.axis, self._row(keys)
        length = shape[axis]
        if run is None or _is_at_most(length, run):

            def precedes(i: Shape, r: Shape) -> Term:
                return cast(_precedes(at(i, r[0]), keys[i], is_less(r[0], i[axis])), DType.I32)

            return self.k.reduce("sum", shape, (length,), precedes, "places")

        def precedes_in_run(i: Shape, r: Shape) -> Term:
            start, row = i[axis] * run, (*i[:axis], *i[axis + 1 :])
            other, own = (at(row, start + slot) for slot in (r[0], i[axis + 1]))
            wins_tie = is_less(r[0], i[axis + 1])
            ahead = apply("lt", other, own) if are_distinct else _precedes(other, own, wins_tie)
            inside = is_less(start + r[0], length)
            return cast(ahead if length % run == 0 else apply("and", ahead, inside), DType.I32)

        width = minimum(length, run)
        in_runs = (*shape[:axis], ceildiv(length, run), width, *shape[axis + 1 :])
        ahead = self.k.reduce("sum", in_runs, (width,), precedes_in_run, "ahead")

        def place(i: Shape) -> Term:
            slot = i[axis] // run, i[axis] % run
            return cast(ahead[reindexed(i, axis, slot)], DType.I64) + index_value(slot[0] * run)

        return self.k.compute(shape, place, "places")

    def _places_in_merged_runs(self, keys: Buffer, run: int) -> Buffer:
        """Each entry counts what precedes it in the runs that join its own, by binary search."""
        shape, axis = keys.shape, self.axis
        length, is_last = shape[axis], run * self.fan_in > self.longest
        runs = ceildiv(length, run) if is_last else minimum(ceildiv(length, run), self.fan_in)

        def origin(i: Shape) -> Size:
            return 0 if is_last else i[axis] // (run * self.fan_in) * (run * self.fan_in)

        def count_ahead(i: Shape, r: Shape) -> Term:
            first = origin(i) + r[0] * run
            is_earlier = is_less(first + run, i[axis] + 1)
            start = select(is_earlier, index_value(first), index_value(first + run))
            end = apply("min", start + run, index_value(length))

            def is_ahead(probe: Term) -> Term:
                return _precedes(self._row(keys)(i, probe), keys[i], is_earlier)

            return _bisected(start, end, run.bit_length(), is_ahead) - start

        ahead = self.k.reduce("sum", shape, (maximum(runs - 1, 0),), count_ahead, "ahead")
        return self.k.compute(
            shape, lambda i: ahead[i] + index_value(origin(i) + i[axis] % run), "places"
        )

    def _select(self, shape: Shape, row: _Row, count: Size, reach: int) -> Buffer:
        """The least `count` lie in the `count` groups of neighbours whose own least are the least.
        Those groups are found in the same way, and only their members are sorted.
        """
        axis, length = self.axis, shape[self.axis]
        bound, most = upper_bound(length), upper_bound(count)
        if not most or _is_at_most(length, max(_FIRST_RUN // 2, 16 * most)):
            return self._order(shape, row, count)
        if bound is None and reach == 1:
            return self._order(shape, row, count, merges=False)
        size = _LARGEST_GROUP
        size = size if bound is None else min(size, power_of_two(math.isqrt(bound // most)))

        def padded(i: Shape, slot: Size | Term, inside: Term) -> Term:
            key = row(i, slot)
            return key if length % size == 0 else select(inside, key, _last_ordinal(key.dtype))

        def member(i: Shape, r: Shape) -> Term:
            return padded(i, slot := i[axis] * size + r[0], is_less(slot, length))

        of_groups = resized(shape, axis, ceildiv(length, size))
        leaders = self.k.reduce("min", of_groups, (size,), member, "leaders")
        taken = minimum(count, of_groups[axis])
        best = self._select(of_groups, self._row(leaders), taken, reach // size)
        # In the order of the row, so that a tie among their members goes to the earlier.
        groups = self._row(self._taken(best, self._order(best.shape, self._row(best), taken)))

        def chosen(i: Shape, n: Size | Term) -> Term:
            assert not isinstance(n, Term)
            slot = groups(i, n // size) * size + index_value(n % size)
            return padded(i, slot, apply("lt", slot, index_value(length)))

        members = resized(shape, axis, taken * size)
        if bound is None:
            order = self._order(members, chosen, count)
        else:
            keys = self.k.compute(members, lambda i: chosen(i, i[axis]), "members")
            order = self._select(members, self._row(keys), count, reach)

        def slot_in_row(i: Shape) -> Term:
            group = groups(i, apply("shr", order[i], size.bit_length() - 1))
            return group * size + apply("and", order[i], size - 1)

        return self.k.compute(order.shape, slot_in_row, "slots")


@operator(FOLLOW)
def topk(k: KernelBuilder, x: Buffer, *, shape: Shape, axis: int, largest: bool = True) -> Buffer:
    """The positions of the largest or smallest along `axis`, as many as the result type says."""
    axis = dimension(x, axis)
    same = len(shape) == len(x.shape) and resized(x.shape, axis, shape[axis]) == shape
    expect(same, f"{format_shape(shape)} may differ from {format_shape(x.shape)} only on the axis")
    length, count = x.shape[axis], shape[axis]
    expect(not is_nonnegative(count - length - 1), f"it cannot take {count} of {length} elements")
    return Sorter(k, axis, largest).first(x, count).positions


@operator(FOLLOW)
def argsort(k: KernelBuilder, x: Buffer, *, axis: int, descending: bool = False) -> Buffer:
    """The `i64` positions along `axis` that put it in order. Equal elements keep their order, and
    NaN is the greatest.
    """
    return topk(k, x, shape=x.shape, axis=axis, largest=descending)


@operator(FOLLOW)
def compare_to_rank(k: KernelBuilder, x: Buffer, ranks: Buffer, *, axis: int) -> Buffer:
    """-1, 0 or 1 as `i32`, for an element that is less than, equal to or greater than the one at
    its row's rank, were the rows along `axis` sorted. NaN is the greatest. The work is linear.
    """
    axis = dimension(x, axis)
    shape = resized(x.shape, axis, 1)
    expect(ranks.spec == (shape, DType.I64), f"the ranks must be {format_shape(shape)} of i64")
    return Sorter(k, axis, descending=False).at_rank(x, ranks)


@operator(NEVER)
def searchsorted(
    k: KernelBuilder, rows: Buffer, values: Buffer, *, after_equals: bool = False
) -> Buffer:
    """The `i64` position at which each value would go into its sorted row, or into the only row.
    NaN is the greatest.
    """
    common_dtype(rows, values)
    rank = len(rows.shape)
    fits = rank == 1 or (rank == len(values.shape) > 0 and rows.shape[:-1] == values.shape[:-1])
    expect(fits, "the rows have rank 1, or differ from the values only in their last dimension")
    length = rows.shape[-1]
    bits = _MOST_SEARCHED_BITS if (bound := upper_bound(length)) is None else bound.bit_length()

    def position(i: Shape) -> Term:
        def is_ahead(probe: Term) -> Term:
            entry = ordinal(rows[(*i[: rank - 1], probe)])
            return apply("le" if after_equals else "lt", entry, ordinal(values[i]))

        return _bisected(index_value(0), index_value(length), bits, is_ahead)

    return k.compute(values.shape, position)
