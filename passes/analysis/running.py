"""Running totals: what a loop carries from step to step, where the steps may be regrouped."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import replace
from typing import NamedTuple

from meshloom.core.sizes import has_variables
from meshloom.dialects.tir.kernel import Block, Loop, blocks
from meshloom.dialects.tir.terms import COMBINERS, Buffer, Term, apply, loads, walk


class RunningTotal(NamedTuple):
    """At each step, `block` combines `element` into its buffer."""

    block: Block
    combiner: str
    element: Term

    def combined(self, earlier: Term, later: Term) -> Term:
        return apply(COMBINERS[self.combiner], earlier, later)


def _running_total(block: Block, written: Set[Buffer]) -> RunningTotal | None:
    if block.reduce or any(has_variables(axis.extent) for axis in block.spatial):
        return None
    dtype, candidates = block.buffer.dtype, list[RunningTotal]()
    if block.accumulate and block.combiner:
        candidates.append(RunningTotal(block, block.combiner, block.value))
    for element in () if block.accumulate else (t for t in walk(block.value) if t.dtype is dtype):
        for each in (RunningTotal(block, combiner, element) for combiner in COMBINERS):
            orders = each.combined(block.target, element), each.combined(element, block.target)
            candidates += [each] * (block.value in orders)
    for each in candidates:
        # A part's product may overflow where no running product does, as after a zero.
        may_regroup = not (dtype.is_narrow or (dtype.is_float and each.combiner == "prod"))
        is_apart = written.isdisjoint(access.buffer for access in loads(each.element))
        if may_regroup and is_apart and replace(block, accumulate=False).defines_buffer:
            return each
    return None


def running_totals(loop: Loop) -> dict[Buffer, RunningTotal]:
    """The buffers that the loop changes only by an associative combiner, once a step."""
    written = [block.buffer for block in blocks(loop.body)]
    once = (s for s in loop.body if isinstance(s, Block) and written.count(s.buffer) == 1)
    found = (_running_total(block, set(written)) for block in once) if len(loop.axes) == 1 else ()
    return {each.block.buffer: each for each in found if each}
