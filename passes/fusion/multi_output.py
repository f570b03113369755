"""Multi-output fusion: kernels whose last part reads the earlier parts' extra outputs.

In order, the parts need a launch each. But if the last one computes those values again where it
needs them, no part depends on another, and all can share a launch.
"""

from dataclasses import dataclass, replace
from functools import lru_cache, partial, reduce

from meshloom.core.bounds import Axis, Ranges, upper_bound
from meshloom.core.dtypes import DType
from meshloom.core.naming import Namer
from meshloom.core.sizes import product, var
from meshloom.dialects.tir.kernel import Block, Kernel, Statement
from meshloom.dialects.tir.terms import (
    Buffer,
    Term,
    apply,
    cast,
    index_value,
    loads,
    select,
    substitute_term,
)
from meshloom.passes.analysis.attention import Attention
from meshloom.passes.analysis.nests import nests, parts
from meshloom.passes.analysis.structure import matmuls
from meshloom.passes.fusion.inlining import inline


@dataclass(frozen=True)
class MultiOutput:
    """`main` reads what `sides` write. `alone` gives the same result, and needs nothing of them.

    Where a side updates state, `alone` is right only while the update has one row. It still reads
    the state, but never uses an element that the update writes.
    """

    sides: tuple[Block, ...]
    main: Block
    alone: Block


def updated_rows(block: Block) -> Ranges | None:
    """If it overwrites whole slices of its buffer at indices that are data, the axes of those."""
    if not (places := block.target.operands) or block.reduce or block.accumulate:
        return None
    rows = tuple(
        axis
        for axis in block.spatial
        if any(axis.var in place.leaves for place in places)
        or (axis.extent == 1 and axis.var not in block.target.leaves)
    )
    return rows if _as_written(block, rows).defines_buffer else None


def _as_written(update: Block, rows: Ranges) -> Block:
    """The whole buffer as it is after the update's first row."""

    def first(term: Term) -> Term:
        return substitute_term(term, {axis.var: 0 for axis in rows})

    axes = [axis for axis in update.spatial if axis not in rows]
    index, matches = list(update.target.index), []
    for dim, place in enumerate(update.target.index):
        if isinstance(place, Term):
            axes.append(slot := Axis(var(f"slot.{dim}"), update.buffer.shape[dim]))
            matches.append(apply("eq", index_value(slot.var), cast(first(place), DType.I64)))
            index[dim] = slot.var
    element, written = update.buffer[tuple(index)], reduce(partial(apply, "and"), matches)
    return Block(tuple(axes), element, select(written, first(update.value), element))


def _without_reading(main: Kernel, sides: list[Kernel]) -> Kernel | None:
    """The main part, after the blocks of the sides with scratch in place of their results."""
    name = Namer(buffer.name for part in (main, *sides) for buffer in part.buffers)
    body: list[Statement] = []
    copies: dict[Buffer, Buffer] = {}
    for side in sides:
        *steps, last = side.blocks
        if (rows := updated_rows(last)) is not None:
            last = _as_written(last, rows)
        if not last.defines_buffer:
            return None
        copy = copies[last.buffer] = replace(last.buffer, name=name(last.buffer.name))
        body += [*steps, replace(last, target=copy[last.target.index])]
    scratch = (*(b for part in (*sides, main) for b in part.scratch), *copies.values())
    whole = replace(main, body=(*body, *main.with_buffers(copies).body), scratch=scratch)
    # A paged cache is read at the indices in its page table.
    paged = {r.buffer for b in whole.blocks for r in b.reads if r.operands} & {*copies.values()}
    return inline(whole, lambda block, _: block.buffer in paged, through_data=True)


def _has_a_row_for_each_token(update: Block, attention: Attention) -> bool:
    """Whether it writes one row where attention has one query for each head: a row in all, or for
    each query, or for each query of each sequence in a batch of any size.
    """
    if (rows := updated_rows(update)) is None:
        return False
    free = (axis.extent for axis in attention.scored if upper_bound(axis.extent) is None)
    tokens = (1, product(free), *(axis.extent for axis in attention.queries))
    return product(axis.extent for axis in rows) in tokens


def _gains(found: MultiOutput) -> bool:
    """Whether the recomputation leaves the main nest its structure, and so its speed."""
    if attention := Attention.match(found.main):
        return Attention.match(found.alone) is not None and all(
            _has_a_row_for_each_token(side, attention) for side in found.sides
        )
    before, after = matmuls(found.main), matmuls(found.alone)
    results = {side.buffer for side in found.sides}
    as_rows = set(loads(*(match.left for match in before)))
    return (
        all(side.defines_buffer and not matmuls(side) for side in found.sides)
        and all(read in as_rows for read in found.main.reads if read.buffer in results)
        and 0 < len(before) == len(after)
        and {(m.rows, m.columns) for m in before} == {(m.rows, m.columns) for m in after}
    )


@lru_cache(maxsize=1 << 12)
def multi_output(kernel: Kernel) -> MultiOutput | None:
    """Finds attention after updates of its cache, or a matmul after the producer of its rows or
    after work that it does not need.
    """
    *sides, main = parts(kernel)
    if not sides or any(len(nests(part)) != 1 for part in (*sides, main)):
        return None
    *earlier, last = nests(kernel)
    results = [nest.buffer for nest in (*earlier, last)]
    sources = {read.buffer for nest in earlier for read in nest.reads}
    if len(set(results)) < len(results) or not sources.isdisjoint(results):
        return None
    if (alone := _without_reading(main, sides)) is None or len(nests(alone)) != 1:
        return None
    found = MultiOutput(tuple(earlier), last, nests(alone)[0])
    return found if _gains(found) else None
