"""Fusion inside a kernel's own loop, such as the step of a recurrence."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from meshloom.core.bounds import Axis, typical_points
from meshloom.dialects.tir.axes import batched
from meshloom.dialects.tir.kernel import (
    Block,
    Kernel,
    Loop,
    Statement,
    blocks,
    buffers_used,
    map_blocks,
)
from meshloom.dialects.tir.terms import Buffer, Load, Term
from meshloom.passes.analysis.structure import used_by
from meshloom.passes.fusion.inlining import has_arithmetic, inline

Body = tuple[Statement, ...]

_DEEP = 16
"""From this depth on, a matmul with weights is faster for all steps at once."""


def _copied(statement: Statement) -> Buffer | None:
    """The buffer of which it makes a whole copy."""
    if not (isinstance(statement, Block) and statement.defines_buffer and not statement.reduce):
        return None
    source, target = statement.value, statement.target
    is_copy = isinstance(source, Load) and source.index == target.index
    return source.buffer if is_copy and source.buffer.spec == target.buffer.spec else None  # type: ignore[attr-defined]


def _renamed(body: Body, old: Buffer, new: Buffer) -> Body:
    """Without the copies of a buffer into itself that this leaves."""

    def access(term: Term) -> Term:
        return new[term.index] if isinstance(term, Load) and term.buffer is old else term

    body = map_blocks(body, lambda block: block.map_terms(access))
    return tuple(s for s in body if not (_copied(s) is new and blocks((s,))[0].buffer is new))


def _updating_in_place(loop: Loop, only_copies: bool) -> Loop:
    """A new state that is then copied over the old one is computed in the old one's place, if
    nothing needs that any more.
    """
    for end, copy in enumerate(loop.body):
        if (new := _copied(copy)) is None or new not in loop.scratch:
            continue
        state = blocks((copy,))[0].buffer
        start = next(n for n, s in enumerate(loop.body) if new in buffers_used((s,)))
        first, later = loop.body[start], loop.body[end + 1 :]
        if not (isinstance(first, Block) and first.buffer is new and first.defines_buffer):
            continue
        own = state[first.target.index]
        is_aligned = all(r is own and not first.reduce for r in first.reads if r.buffer is state)
        is_free = state not in buffers_used(loop.body[start + 1 : end])
        is_free &= all(block.buffer not in (state, new) for block in blocks(later))
        is_wanted = state not in loop.scratch and (_copied(first) is state or not only_copies)
        if is_aligned and is_free and is_wanted:
            scratch = tuple(buffer for buffer in loop.scratch if buffer is not new)
            loop = replace(loop, body=_renamed(loop.body, new, state), scratch=scratch)
            return _updating_in_place(loop, only_copies)
    return loop


def _repeats_nothing(block: Block, readers: list[Block]) -> bool:
    uses = (
        typical_points(r.axes) for r in readers for each in r.reads if each.buffer is block.buffer
    )
    return not block.reduce and (
        not has_arithmetic(block.value) or sum(uses) <= typical_points(block.axes)
    )


def _inlined(loop: Loop) -> Loop:
    """Within each run of blocks that overwrite nothing that the loop reads."""
    read = {access.buffer for block in blocks(loop.body) for access in block.reads}
    body, start = list[Statement](), 0
    for end, statement in enumerate((*loop.body, None)):
        if isinstance(statement, Block) and statement.buffer not in read.difference(loop.scratch):
            continue
        outside = buffers_used(loop.body[:start] + loop.body[end:])
        own = tuple(buffer for buffer in loop.scratch if buffer not in outside)
        body += inline(Kernel((), (), loop.body[start:end], own), _repeats_nothing).body
        body, start = body + list(loop.body[end : end + 1]), end + 1
    used = buffers_used(tuple(body))
    return replace(loop, body=tuple(body), scratch=tuple(b for b in loop.scratch if b in used))


def multiplies_weights(block: Block, step: Axis, written: set[Buffer]) -> bool:
    """Whether it is a deep matmul with an operand that is the same in every step."""
    fixed = [r for r in block.reads if r.buffer not in written and step.var not in r.leaves]
    moving = [read for read in block.reads if read not in fixed and used_by(read, block.reduce)]
    columns = {a for r in fixed if used_by(r, block.reduce) for a in used_by(r, block.spatial)}
    is_shared = any(all(a.var not in read.leaves for read in moving) for a in columns)
    return bool(moving) and is_shared and typical_points(block.reduce) >= _DEEP


def _movable(steps: Sequence[Block], loop: Loop) -> tuple[list[Block], list[Block]]:
    """The matmuls with weights that need no state, with what they need; and those that no state
    needs, with what needs them.
    """
    written, read = {b.buffer for b in steps}, {r.buffer for b in steps for r in b.reads}
    state = (written & read).difference(loop.scratch)
    earlier: dict[Block, set[Block]] = {}
    for block in steps:
        sources = [b for b in earlier if any(r.buffer is b.buffer for r in block.reads)]
        earlier[block] = {block}.union(*(earlier[source] for source in sources))

    def is_free(block: Block) -> bool:
        is_once = block.defines_buffer or block.buffer not in loop.scratch
        is_once &= sum(other.buffer is block.buffer for other in steps) == 1
        is_own = block.buffer in loop.scratch or loop.axes[0].var in block.target.index
        return is_once and is_own and state.isdisjoint(buffers_used((block,)))

    before, after = set[Block](), set[Block]()
    for matmul in (b for b in steps if multiplies_weights(b, loop.axes[0], written)):
        later = {block for block in steps if matmul in earlier[block]}
        if all(map(is_free, earlier[matmul])):
            before |= earlier[matmul]
        elif all(map(is_free, later)):
            after |= later
    return [b for b in steps if b in before], [b for b in steps if b in after]


def _split(loop: Loop) -> tuple[Body, tuple[Buffer, ...]]:
    """Loop fission: projections of all steps are one matmul, before or after the loop. Gives the
    statements, and the scratch that passes between them.
    """
    steps = blocks(loop.body)
    if tuple(steps) != loop.body or len(loop.axes) != 1:
        return (loop,), ()
    before, after = _movable(steps, loop)
    touched = buffers_used((*before, *after))
    crossing = [buffer for buffer in loop.scratch if buffer in touched]
    others = tuple(buffer for buffer in buffers_used(loop.body) if buffer not in crossing)
    lifted = batched(Kernel(others, (), loop.body, tuple(crossing)), loop.axes[0], crossing)
    new = dict(zip(steps, lifted.blocks, strict=True))
    staying = (replace(new[b], spatial=b.spatial) for b in steps if b not in (*before, *after))
    rest = Loop(loop.axes, tuple(staying), tuple(b for b in loop.scratch if b not in crossing))
    moved = ([new[block] for block in side] for side in (before, after))
    return (*next(moved), *[rest] * bool(rest.body), *next(moved)), lifted.scratch


def _filling_results(kernel: Kernel) -> Kernel:
    """Scratch that steps write a part at a time, and that is then copied out, is the result."""
    for position, copy in enumerate(kernel.body):
        if (held := _copied(copy)) is None or held not in kernel.scratch:
            continue
        result, others = (
            blocks((copy,))[0].buffer,
            kernel.body[:position] + kernel.body[position:][1:],
        )
        is_filled = any(b.buffer is held and not b.defines_buffer for b in kernel.blocks)
        is_last = held not in buffers_used(kernel.body[position + 1 :])
        if is_filled and is_last and result not in (*kernel.inputs, *buffers_used(others)):
            scratch = tuple(buffer for buffer in kernel.scratch if buffer is not held)
            body = _renamed(kernel.body, held, result)
            return _filling_results(replace(kernel, body=body, scratch=scratch))
    return kernel


def _without_first_values(kernel: Kernel) -> Kernel:
    """Nothing needs those of a buffer that a loop then fills, and does not read."""
    for position, first in enumerate(kernel.body):
        if not isinstance(first, Block):
            continue
        users = (s for s in kernel.body[position + 1 :] if first.buffer in buffers_used((s,)))
        if not isinstance(loop := next(users, None), Loop):
            continue
        if not (touching := [b for b in blocks((loop,)) if first.buffer in buffers_used((b,))]):
            continue
        store, *others = touching
        fills = replace(store, spatial=loop.axes + store.spatial).defines_buffer
        is_unread = all(read.buffer is not first.buffer for read in store.reads)
        if fills and is_unread and store in loop.body and not others:
            body = kernel.body[:position] + kernel.body[position + 1 :]
            return _without_first_values(replace(kernel, body=body))
    return kernel


@lru_cache(maxsize=1 << 12)
def with_fused_steps(kernel: Kernel) -> Kernel:
    """Only a loop with scratch of its own has anything to fuse."""
    body, scratch = list[Statement](), kernel.scratch
    for statement in kernel.body:
        if isinstance(statement, Loop) and statement.scratch and not statement.grid:
            parts, crossing = _split(_inlined(_updating_in_place(statement, only_copies=True)))
            body += (_updating_in_place(s, False) if isinstance(s, Loop) else s for s in parts)
            scratch += crossing
        else:
            body.append(statement)
    if tuple(body) == kernel.body:
        return kernel
    return _without_first_values(
        _filling_results(replace(kernel, body=tuple(body), scratch=scratch))
    )
