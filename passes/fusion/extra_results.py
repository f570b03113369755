"""Several results from one pass over the keys, such as attention's output and its log-sum-exp."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations

from meshloom.dialects.tir.kernel import Block
from meshloom.dialects.tir.terms import (
    Apply,
    also_storing,
    loads,
    replace_terms,
    substitute_term,
    walk,
)
from meshloom.passes.analysis.attention import Attention
from meshloom.passes.fusion.inlining import one_range_each


def _joint(main: Block, extra: Block, is_read: bool) -> Iterator[Block]:
    """The main nest with the extra one's store, for each way to pair off their axes. If it
    `is_read`, the main nest may use the extra result.
    """
    for axes in combinations(main.spatial, len(extra.spatial)):
        if [axis.extent for axis in axes] != [axis.extent for axis in extra.spatial]:
            continue
        names = {old.var: new.var for old, new in zip(extra.spatial, axes, strict=True)}
        target, value = (substitute_term(term, names) for term in (extra.target, extra.value))
        own = replace_terms(main.value, {target: value}) if is_read else main.value
        if {main.buffer, extra.buffer}.isdisjoint(read.buffer for read in loads(own, value)):
            yield replace(main, value=one_range_each(also_storing(own, target, value)))


def _joined(first: Block, second: Block) -> Block | None:
    """One nest for both, if it multiplies no more scores than either, and skips as many keys."""
    pair = Attention.match(first), Attention.match(second)
    if not (pair[0] and pair[1] and first.defines_buffer and second.defines_buffer):
        return None
    if first.buffer is second.buffer:
        return None
    is_later = len(second.spatial) >= len(first.spatial)
    # A third result can only join a nest that stays the main one, and must not need the second.
    stores = [t.args[1] for t in walk(first.value) if isinstance(t, Apply) and t.op == "also"]
    needed = {read.buffer for read in second.reads}
    if stores and (is_later or any(store.buffer in needed for store in loads(*stores))):
        return None
    for nest in _joint(second, first, True) if is_later else _joint(first, second, False):
        if (match := Attention.match(nest)) and len(match.matmuls) == len(pair[0].matmuls):
            is_bounded = pair[0].mask_bound() and pair[1].mask_bound()
            if len(match.matmuls) == len(pair[1].matmuls) and (
                match.mask_bound() or not is_bounded
            ):
                return nest
    return None


def in_one_pass(nests: Sequence[Block]) -> list[Block]:
    """Neighbours that reduce the same scores become one nest, which stores both results."""
    found: list[Block] = []
    for nest in nests:
        joint = _joined(found[-1], nest) if found else None
        found[len(found) - bool(joint) :] = [joint or nest]
    return found
