"""Which parts of a kernel's own loops can run at the same time."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from meshloom.core.bounds import Axis, Ranges, is_nonnegative, is_within
from meshloom.core.sizes import Size, has_variables, linear_in, substitute
from meshloom.dialects.tir.kernel import Bind, Block, Loop, blocks, statements
from meshloom.dialects.tir.terms import Buffer, Term
from meshloom.passes.analysis.structure import in_memory_order
from meshloom.passes.buffers.regions import touched_region


def _written(loop: Loop) -> set[Buffer]:
    return {block.buffer for block in blocks(loop.body)}


def has_independent_iterations(loop: Loop, shared: Collection[Buffer]) -> bool:
    """Whether the values of its first axis touch disjoint parts of each buffer that it writes.
    Each has its own copy of the loop's scratch, unless that is `shared`.
    """
    if not loop.axes:
        return False
    axis, inner = loop.axes[0], (replace(loop, axes=loop.axes[1:]),)
    own = {b for s, _ in statements(inner) if isinstance(s, Loop) for b in s.scratch}

    def is_divided(buffer: Buffer) -> bool:
        spans = filter(None, touched_region(buffer, inner, (axis,)))
        steps = ((substitute(s.start, {axis.var: axis.var + 1}) - s.start, s.length) for s in spans)
        return any(is_nonnegative(step - length, (axis,)) for step, length in steps)

    return all(map(is_divided, _written(loop) - own.difference(shared)))


def independent_axes(loop: Loop) -> Ranges:
    """Those that every block has, and along which no point reads or writes another's elements."""
    found, written = blocks(loop.body), _written(loop)
    if not found or any(isinstance(s, Bind) for s, _ in statements(loop.body)):
        return ()
    accesses = [a for block in found for a in (block.target, *block.reads) if a.buffer in written]

    def is_independent(axis: Axis, buffer: Buffer) -> bool:
        subscripts = (access.index for access in accesses if access.buffer is buffer)
        return any(_divides(axis, entries, loop.axes) for entries in zip(*subscripts, strict=True))

    def is_shared(axis: Axis, block: Block) -> bool:
        return axis in block.spatial and not has_variables(axis.extent)

    return tuple(
        axis
        for axis in in_memory_order(found[-1])
        if all(is_shared(axis, block) for block in found)
        and all(is_independent(axis, buffer) for buffer in written)
    )


def _divides(axis: Axis, entries: Sequence[Size | Term], steps: Ranges) -> bool:
    """Whether each value of the axis has a run of the dimension, inside which the entries stay."""
    parts = [None if isinstance(entry, Term) else linear_in(entry, axis.var) for entry in entries]
    known = [part for part in parts if part and isinstance(part[0], int)]
    is_alike = len(known) == len(parts) and len({scale for scale, _ in known}) == 1
    return is_alike and all(is_within(rest, scale, steps) for scale, rest in known)
