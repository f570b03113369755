"""Shrinking scratch buffers to the region that is live."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import (
    PatternRewriter,
    PatternRewriteWalker,
    RewritePattern,
    op_type_rewrite_pattern,
)

from meshloom.core.bounds import Axis, Ranges, is_nonnegative, point_count, typical, upper_bound
from meshloom.core.sizes import Size, has_variables, leaves, substitute
from meshloom.dialects.tir.kernel import Bind, Block, Kernel, Loop, Statement, blocks, buffers_used
from meshloom.dialects.tir.ops import FuncOp
from meshloom.dialects.tir.reader import read_kernel
from meshloom.dialects.tir.terms import (
    Buffer,
    Load,
    Term,
    const,
    is_less,
    select,
    sizes_in,
    transform,
)
from meshloom.dialects.tir.writer import write_kernel
from meshloom.passes.buffers.regions import Interval, most, private_region, touched_region

Body = tuple[Statement, ...]


class _Fold(NamedTuple):
    """A dimension keeps `length` elements: those from `start`, or without one, a rolling window."""

    length: Size
    start: Size | None

    def entry(self, old: Size) -> Size:
        return old % self.length if self.start is None else old - self.start


_Folds = dict[int, _Fold]


def _folded(
    buffer: Buffer, folds: _Folds, body: Body, ranges: Ranges, may_stray: bool = True
) -> tuple[Buffer, Body]:
    """The smaller buffer, and the body that uses it.

    An index that strays outside the old buffer gets a place in the new one too. So a store there
    harms nothing, but a load has to be made zero.
    """
    if not folds:
        return buffer, body
    shape = (folds[dim].length if dim in folds else n for dim, n in enumerate(buffer.shape))
    small = replace(buffer, shape=tuple(shape))

    def moved(access: Load) -> Load:
        entries = enumerate(sizes_in(access.index))
        return small[tuple(folds[dim].entry(e) if dim in folds else e for dim, e in entries)]

    def block(old: Block, around: Ranges) -> Block:
        def read(term: Term) -> Term:
            if not isinstance(term, Load) or term.buffer is not buffer:
                return term
            value: Term = moved(term)
            zero, index = const(0, term.dtype), sizes_in(term.index)
            for dim in folds if may_stray else ():
                value = select(is_less(index[dim], buffer.shape[dim], around), value, zero)
                value = select(is_less(index[dim], 0, around), zero, value)
            return value

        if old.buffer is not buffer:
            return old.map_terms(read)
        return replace(old, target=moved(old.target), value=transform(old.value, read))

    def rewritten(old: Body, around: Ranges) -> Body:
        new = list(old)
        for n, s in enumerate(old):
            if isinstance(s, Bind):
                around += (s.axis,)
            elif isinstance(s, Loop):
                new[n] = replace(s, body=rewritten(s.body, around + s.axes))
            else:
                new[n] = block(s, around + s.axes)
        return tuple(new)

    return small, rewritten(body, ranges)


def _is_shorter(length: Size, before: Size) -> bool:
    if (limit := upper_bound(before)) is not None:
        return isinstance(length, int) and length < limit
    return isinstance(length, int) or typical(length) < typical(before)


def _to_box(buffer: Buffer, box: list[Interval]) -> _Folds:
    def length(span: Interval, before: Size) -> Size:
        """Enough for every iteration. A buffer's shape cannot depend on a loop."""
        if (bound := upper_bound(span.length)) is not None:
            return max(bound, 0)
        return before if has_variables(span.length) else span.length

    return {dim: _Fold(length(s, buffer.shape[dim]), s.start) for dim, s in enumerate(box)}


def _to_region(buffer: Buffer, region: list[Interval | None]) -> _Folds:
    return {
        dim: _Fold(point_count(span.length), span.start)
        for dim, span in enumerate(region)
        if span and _is_shorter(span.length, buffer.shape[dim])
    }


def _users(buffer: Buffer, body: Body) -> list[int]:
    return [n for n, statement in enumerate(body) if buffer in buffers_used((statement,))]


def _in_scope(body: Body, at: int, ranges: Ranges) -> Ranges:
    return ranges + tuple(s.axis for s in body[:at] if isinstance(s, Bind))


def _within(loop: Loop, count: int) -> Body:
    """What runs for each point of the loop's first `count` axes."""
    return (replace(loop, axes=loop.axes[count:]),) if loop.axes[count:] else loop.body


def _step(span: Interval, axis: Axis) -> Size:
    return substitute(span.start, {axis.var: axis.var + 1}) - span.start


def _into_filling_loop(buffer: Buffer, loop: Loop, ranges: Ranges) -> Loop | None:
    """Moves the buffer into the innermost loop whose iterations fill what they read of it."""
    ranges += loop.axes
    at, *more = _users(buffer, loop.body)
    inner, around = loop.body[at], _in_scope(loop.body, at, ranges)
    if not more and isinstance(inner, Loop) and (sunk := _into_filling_loop(buffer, inner, around)):
        return replace(loop, body=(*loop.body[:at], sunk, *loop.body[at + 1 :]))
    if (box := private_region(buffer, loop.body, ranges)) is None:
        return None
    small, body = _folded(buffer, _to_box(buffer, box), loop.body, ranges, may_stray=False)
    return replace(loop, body=body, scratch=(*loop.scratch, small))


def _into_dividing_loop(buffer: Buffer, loop: Loop, ranges: Ranges) -> Loop | None:
    """Moves the buffer inside those first axes of a loop whose iterations share no element."""
    count = 0
    for axis in loop.axes:
        around = ranges + loop.axes[: count + 1]
        spans = filter(None, touched_region(buffer, _within(loop, count + 1), around))
        gaps = (sign * _step(span, axis) - span.length for span in spans for sign in (1, -1))
        if axis.extent != 1 and not any(is_nonnegative(gap, around) for gap in gaps):
            break
        count += 1
    if count < len(loop.axes):
        if count == 0 or loop.grid:
            return None
        loop = Loop(loop.axes[:count], _within(loop, count))
    return replace(loop, scratch=(*loop.scratch, buffer))


def _windows(buffer: Buffer, body: Body, at: int, ranges: Ranges) -> _Folds:
    """The dimensions along which the region of the loop `body[at]` moves one way.

    When an element enters such a window, the one a window's length away has left it for good.
    The window is widened to hold what comes before the loop at its first position, and what comes
    after the loop at its last.
    """
    loop, outer = body[at], _in_scope(body, at, ranges)
    if not isinstance(loop, Loop) or loop.grid or not loop.axes:
        return {}
    axis, folds = loop.axes[0], _Folds()
    ends = [
        (touched_region(buffer, part, around), {axis.var: when})
        for part, around, when in ((body[:at], ranges, 0), (body[at + 1 :], outer, axis.extent - 1))
        if _users(buffer, part)
    ]
    for dim, span in enumerate(touched_region(buffer, _within(loop, 1), (*outer, axis))):
        if span is None or axis.var not in leaves(span.start):
            continue
        offsets = [
            Interval(end.start - substitute(span.start, when), end.length)
            for region, when in ends
            if (end := region[dim])
        ]
        is_steady = any(is_nonnegative(s * _step(span, axis), (*outer, axis)) for s in (1, -1))
        covered = [Interval(0, span.length), *offsets]
        length = most((a.start + a.length - b.start, outer) for a in covered for b in covered)
        is_bounded = len(offsets) == len(ends)
        if is_steady and is_bounded and length and _is_shorter(length, buffer.shape[dim]):
            folds[dim] = _Fold(point_count(length), None)
    return folds


def _stores_use_their_axes(body: Body) -> bool:
    """A remainder can cancel an axis of one point, which the IR does not allow a store."""
    return all(axis.var in b.target.leaves for b in blocks(body) for axis in b.spatial)


def _settled(buffer: Buffer, body: Body, ranges: Ranges) -> tuple[Buffer | None, Body]:
    """What is left of a buffer that is declared for this body, and the body that uses it."""
    if not (users := _users(buffer, body)):
        return None, body
    at, *others = users
    if not others and isinstance(loop := body[at], Loop):
        for move in (_into_filling_loop, _into_dividing_loop):
            if moved := move(buffer, loop, _in_scope(body, at, ranges)):
                return None, (*body[:at], moved, *body[at + 1 :])
    for at in users:
        if folds := _windows(buffer, body, at, ranges):
            small, rolled = _folded(buffer, folds, body, ranges)
            if _stores_use_their_axes(rolled):
                buffer, body = small, rolled
                break
    if (box := private_region(buffer, body, ranges)) is not None:
        return _folded(buffer, _to_box(buffer, box), body, ranges, may_stray=False)
    return _folded(buffer, _to_region(buffer, touched_region(buffer, body, ranges)), body, ranges)


def _compacted(
    scratch: tuple[Buffer, ...], body: Body, ranges: Ranges
) -> tuple[tuple[Buffer, ...], Body]:
    kept = []
    for buffer in scratch:
        left, body = _settled(buffer, body, ranges)
        kept += [left] if left else []
    done = list(body)
    for at, loop in enumerate(body):
        if isinstance(loop, Loop):
            around = _in_scope(body, at, ranges) + loop.axes
            own, inner = _compacted(loop.scratch, loop.body, around)
            done[at] = replace(loop, body=inner, scratch=own)
    return tuple(kept), tuple(done)


@lru_cache(maxsize=1 << 12)
def compact(kernel: Kernel) -> Kernel:
    scratch, body = _compacted(kernel.scratch, kernel.body, ())
    return replace(kernel, body=body, scratch=scratch)


class CompactKernel(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: FuncOp, rewriter: PatternRewriter) -> None:
        kernel = read_kernel(op)
        if (compacted := compact(kernel)) is not kernel:
            rewriter.replace(op, write_kernel(op.sym_name.data, compacted))


@dataclass(frozen=True)
class CompactBuffers(ModulePass):
    """Moves each scratch buffer into the innermost loop whose iterations pass nothing to each other
    through it, and shrinks it to what one iteration touches.

    Where iterations overlap, it keeps a rolling window, which is indexed modulo its length. An
    index that is data leaves the buffer whole.
    """

    name = "compact-buffers"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        PatternRewriteWalker(CompactKernel(), apply_recursively=False).rewrite_module(op)
