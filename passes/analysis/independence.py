"""Whether the iterations of a kernel's own loop can run at the same time."""

from collections.abc import Collection
from dataclasses import replace

from meshloom.core.bounds import is_nonnegative
from meshloom.core.sizes import substitute
from meshloom.dialects.tir.kernel import Loop, blocks, statements
from meshloom.dialects.tir.terms import Buffer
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
