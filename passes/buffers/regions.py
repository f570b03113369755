"""The region of a buffer that one run of a list of statements touches, with symbolic bounds."""

from collections.abc import Iterable, Iterator
from functools import lru_cache, reduce
from typing import NamedTuple

from meshloom.core.bounds import Ranges, is_nonnegative, is_within, upper_bound
from meshloom.core.sizes import (
    Call,
    Expr,
    Size,
    atoms,
    leaves,
    linear_in,
    maximum,
    minimum,
    of,
    substitute,
)
from meshloom.dialects.tir.kernel import Bind, Block, Loop, Statement, buffers_used, statements
from meshloom.dialects.tir.terms import Buffer, Load, Term, sizes_in

_MOST_CALLS = 8
"""Each `min` or `max` doubles the cases of a bound. With more calls than these, none is sought."""


class Interval(NamedTuple):
    start: Size
    length: Size


@lru_cache(maxsize=1 << 14)
def highest(size: Size, over: Ranges) -> Size | None:
    """A size that `size` never exceeds, and that does not depend on the variables of `over`."""
    moving = [n for n, axis in enumerate(over) if axis.var in leaves(size)]
    if not moving:
        return size
    name, extent = over[moving[-1]]
    calls = [a for a in atoms(size) if isinstance(a, Call) and name in of(a).leaves]
    parts = linear_in(size, of(calls[0]) if calls else name)
    if parts is None or len(calls) > _MOST_CALLS:
        return None
    scale, rest = parts
    rising = is_nonnegative(scale, over)
    if not rising and not is_nonnegative(-scale, over):
        return None
    if not calls:
        return highest(rest + scale * (extent - 1) * rising, over)
    function, left, right = calls[0].function, calls[0].left, calls[0].right
    if function in ("min", "max"):
        cases = [highest(rest + scale * side, over) for side in (left, right)]
        found = [case for case in cases if case is not None]
        if rising == (function == "min"):
            return reduce(minimum, found) if found else None
        return reduce(maximum, found) if len(found) == 2 else None
    if name in leaves(right) or not is_nonnegative(right, over):
        return None
    if function == "mod":
        return highest(rest + scale * (right - 1) * rising, over)
    if isinstance(scale, int) and isinstance(right, int):
        # The rest goes inside the division, where it may cancel against the dividend.
        whole = highest(right * rest + scale * (left if rising else left - right + 1), over)
        if whole is not None and (name in leaves(rest) or scale == 1):
            return whole // right
    end = (highest if rising else lowest)(left, over[moving[-1] :])
    return None if end is None else highest(rest + scale * (end // right), over)


def lowest(size: Size, over: Ranges) -> Size | None:
    return None if (bound := highest(-size, over)) is None else -bound


def most(sizes: Iterable[tuple[Size, Ranges]]) -> Size | None:
    """One bound on sizes over all their variables: a constant, if there is one."""
    bounds = []
    for size, over in sizes:
        if (bound := highest(size, over)) is None:
            return None
        bounds.append(bound if (constant := upper_bound(bound)) is None else constant)
    return reduce(maximum, bounds)


def _accesses(buffer: Buffer, body: tuple[Statement, ...]) -> Iterator[tuple[Load, Ranges]]:
    """Each load and store, with the variables that the body binds around it."""
    for block, around in statements(body):
        if isinstance(block, Block):
            found = (access for access in (*block.reads, block.target) if access.buffer is buffer)
            yield from ((access, around + block.axes) for access in found)


def _span(entries: list[tuple[Size, Ranges]], ranges: Ranges) -> Interval | None:
    def lesser(left: Size, right: Size) -> Size:
        if is_nonnegative(right - left, ranges):
            return left
        return right if is_nonnegative(left - right, ranges) else minimum(left, right)

    starts = [start for entry in entries if (start := lowest(*entry)) is not None]
    if len(starts) < len(entries):
        return None
    start = reduce(lesser, starts)
    length = most((entry - start + 1, ranges + inner) for entry, inner in entries)
    return None if length is None else Interval(start, length)


def touched_region(
    buffer: Buffer, body: tuple[Statement, ...], ranges: Ranges
) -> list[Interval | None]:
    """For each dimension, a span outside which the body touches nothing, if one is found.

    It may reach outside the buffer. Its start may depend on `ranges`, and its length does not.
    An index that is data leaves every dimension without one.
    """
    found = list(_accesses(buffer, body))
    if not found or any(access.operands for access, _ in found):
        return [None] * len(buffer.shape)
    return [
        _span([(sizes_in(access.index)[dim], inner) for access, inner in found], ranges)
        for dim in range(len(buffer.shape))
    ]


def _written_box(block: Block) -> list[Interval] | None:
    """The box that a block fills, if each index is an offset plus at most one axis of its own."""
    extents, box = dict(block.spatial), []
    for entry in block.target.index:
        if isinstance(entry, Term):
            return None
        moving = leaves(entry) & {axis.var for axis in block.spatial}
        start = substitute(entry, dict.fromkeys(moving, 0))
        if moving and entry - start not in extents:
            return None
        box.append(Interval(start, extents.pop(next(iter(moving))) if moving else 1))
    return box


def _swept_box(buffer: Buffer, loop: Loop, ranges: Ranges) -> list[Interval] | None:
    """The box that a loop fills, if its iterations fill boxes that lie edge to edge."""
    box, ranges = private_region(buffer, loop.body, ranges + loop.axes), ranges + loop.axes
    if box is None or loop.grid:
        return None

    def moved_by(name: Expr) -> list[int]:
        return [dim for dim, span in enumerate(box) if name in leaves(*span)]

    if any(isinstance(s, Bind) and moved_by(s.var) for s in loop.body):
        return None
    for name, extent in reversed(loop.axes):
        if len(dims := moved_by(name)) != 1:
            return None
        start, length = box[dims[0]]
        first = start - length * name
        if name in leaves(first, length) or not is_nonnegative(length, ranges):
            return None
        box[dims[0]] = Interval(first, length * extent)
    return box


def private_region(
    buffer: Buffer, body: tuple[Statement, ...], ranges: Ranges
) -> list[Interval] | None:
    """A box that the body fills before anything else, and outside which it touches nothing.

    If there is one, no value passes from one run of the body to the next.
    """
    at = next(n for n, statement in enumerate(body) if buffer in buffers_used((statement,)))
    first, box = body[at], None
    ranges += tuple(statement.axis for statement in body[:at] if isinstance(statement, Bind))
    if isinstance(first, Loop):
        box = _swept_box(buffer, first, ranges)
    elif isinstance(first, Block) and not first.accumulate:
        box = None if any(read.buffer is buffer for read in first.reads) else _written_box(first)
    if box is None:
        return None
    for span, length in zip(box, buffer.shape, strict=True):
        if not all(
            is_nonnegative(s, ranges) for s in (span.start, length - span.start - span.length)
        ):
            return None
    for access, inner in _accesses(buffer, body[at + 1 :]):
        if not all(
            not isinstance(entry, Term)
            and is_within(entry - span.start, span.length, ranges + inner)
            for entry, span in zip(access.index, box, strict=True)
        ):
            return None
    return box
