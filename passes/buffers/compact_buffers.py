"""Shrinking scratch buffers to the region that is live."""

from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import (
    PatternRewriter,
    PatternRewriteWalker,
    RewritePattern,
    op_type_rewrite_pattern,
)

from meshloom.core.bounds import Ranges, upper_bound
from meshloom.core.sizes import Size, has_variables
from meshloom.dialects.tir.kernel import Bind, Kernel, Loop, Statement, buffers_used, map_blocks
from meshloom.dialects.tir.ops import FuncOp
from meshloom.dialects.tir.reader import read_kernel
from meshloom.dialects.tir.terms import Buffer, Load, Term, sizes_in
from meshloom.dialects.tir.writer import write_kernel
from meshloom.passes.buffers.regions import Span, private_region


def _length(span: Span, before: Size) -> Size:
    """Enough for every iteration. A buffer's shape cannot depend on a loop."""
    if (bound := upper_bound(span.length)) is not None:
        return bound
    return before if has_variables(span.length) else span.length


def _shrink(loop: Loop, buffer: Buffer, box: list[Span]) -> Loop:
    small = replace(buffer, shape=tuple(map(_length, box, buffer.shape)))

    def move(term: Term) -> Term:
        if isinstance(term, Load) and term.buffer is buffer:
            return small[tuple(e - s.start for e, s in zip(sizes_in(term.index), box, strict=True))]
        return term

    body = map_blocks(loop.body, lambda block: block.map_terms(move))
    return replace(loop, body=body, scratch=(*loop.scratch, small))


def _sink(
    buffer: Buffer, body: tuple[Statement, ...], ranges: Ranges
) -> tuple[Statement, ...] | None:
    """The body with the buffer inside the innermost loop that it can be private to, if any."""
    users = [n for n, statement in enumerate(body) if buffer in buffers_used((statement,))]
    if len(users) != 1 or not isinstance(loop := body[users[0]], Loop):
        return None
    before, after = body[: users[0]], body[users[0] + 1 :]
    ranges += (*(s.axis for s in before if isinstance(s, Bind)), *loop.axes)
    if (inner := _sink(buffer, loop.body, ranges)) is not None:
        return (*before, replace(loop, body=inner), *after)
    box = private_region(buffer, loop.body, ranges)
    return None if box is None else (*before, _shrink(loop, buffer, box), *after)


def _hoisted(body: tuple[Statement, ...]) -> tuple[Statement, ...]:
    return tuple(
        replace(s, body=_hoisted(s.body), scratch=()) if isinstance(s, Loop) else s for s in body
    )


def compact(kernel: Kernel) -> Kernel:
    body, kept = _hoisted(kernel.body), []
    for buffer in kernel.buffers[len(kernel.parameters) :]:
        if (sunk := _sink(buffer, body, ())) is not None:
            body = sunk
        elif buffer in buffers_used(body):
            kept.append(buffer)
    return replace(kernel, body=body, scratch=tuple(kept))


class CompactKernel(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: FuncOp, rewriter: PatternRewriter) -> None:
        kernel = read_kernel(op)
        if (compacted := compact(kernel)) is not kernel:
            rewriter.replace(op, write_kernel(op.sym_name.data, compacted))


@dataclass(frozen=True)
class CompactBuffers(ModulePass):
    """Moves each scratch buffer into the innermost loop whose iterations fill it before they read
    it, and shrinks it to what one iteration touches. Any other buffer stays whole.
    """

    name = "compact-buffers"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        PatternRewriteWalker(CompactKernel(), apply_recursively=False).rewrite_module(op)
