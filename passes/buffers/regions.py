"""The region of a scratch buffer that one run of a list of statements touches."""

from typing import NamedTuple

from meshloom.core.bounds import Ranges, is_nonnegative, is_within
from meshloom.core.sizes import Size, leaves, substitute
from meshloom.dialects.tir.kernel import Bind, Block, Statement, buffers_used, statements
from meshloom.dialects.tir.terms import Buffer, Term


class Span(NamedTuple):
    start: Size
    length: Size


def _written_box(block: Block) -> list[Span] | None:
    """The box that a block fills, if each index is an offset plus at most one axis of its own."""
    extents, box = dict(block.spatial), []
    for entry in block.target.index:
        if isinstance(entry, Term):
            return None
        moving = leaves(entry) & {axis.var for axis in block.spatial}
        start = substitute(entry, dict.fromkeys(moving, 0))
        if moving and entry - start not in extents:
            return None
        box.append(Span(start, extents.pop(next(iter(moving))) if moving else 1))
    return box


def private_region(
    buffer: Buffer, body: tuple[Statement, ...], ranges: Ranges
) -> list[Span] | None:
    """A box that the body fills before anything else, and outside which it touches nothing.

    If there is one, no value passes from one run of the body to the next.
    """
    found = [
        (statement, around)
        for statement, around in statements(body, ranges)
        if isinstance(statement, Block | Bind) and buffer in buffers_used((statement,))
    ]
    first, around = found[0]
    if not isinstance(first, Block) or first not in body or first.buffer is not buffer:
        return None
    box = _written_box(first)
    if box is None or first.accumulate or any(read.buffer is buffer for read in first.reads):
        return None
    for span, length in zip(box, buffer.shape, strict=True):
        if not all(
            is_nonnegative(s, around) for s in (span.start, length - span.start - span.length)
        ):
            return None
    for statement, around in found[1:]:
        if isinstance(statement, Bind):
            continue
        for access in (*statement.reads, statement.target):
            if access.buffer is buffer and not all(
                not isinstance(entry, Term)
                and is_within(entry - span.start, span.length, around + statement.axes)
                for entry, span in zip(access.index, box, strict=True)
            ):
                return None
    return box
