"""A softmax over a part of the keys in one pass, whose accumulators are combined with the others'.

As written, a kernel holds its scores until the greatest of all is known. Instead each part sums
relative to its own greatest score, and its sums are rescaled afterwards.
"""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from meshloom.core.naming import Namer
from meshloom.core.sizes import Shape, Size
from meshloom.dialects.tir.builder import axes_over
from meshloom.dialects.tir.kernel import Block, Kernel
from meshloom.dialects.tir.terms import (
    Apply,
    Buffer,
    Load,
    Term,
    apply,
    is_less,
    loads,
    replace_terms,
    select,
    substitute_term,
)


class _Sum(NamedTuple):
    """A block that sums multiples of `weight`, which is `exp(score - shift)`."""

    block: Block
    weight: Term
    score: Term
    shift: Term


def _finite(top: Term) -> Term:
    """Where a mask hides all of a part's keys, its greatest score is minus infinity."""
    return apply("max", top, top.dtype.limits[0])


def _factors(term: Term) -> list[Term]:
    if isinstance(term, Apply) and term.op in ("mul", "cast") and term.args[0].dtype.is_float:
        return [factor for operand in term.args for factor in _factors(operand)]
    return [term]


def _as_sum(block: Block, top: Block, later: Set[Buffer]) -> _Sum | None:
    """It has the rows of `top`, and at most one more dimension."""
    rank, shape = len(top.buffer.shape), block.buffer.shape
    fits = shape[:rank] == top.buffer.shape and len(shape) <= rank + 1
    if not (fits and block.combiner == "sum" and block.defines_buffer):
        return None
    if block.buffer.dtype is not top.buffer.dtype or len(block.reduce) != len(top.reduce):
        return None
    row = block.target.index[:rank]
    keys = {theirs.var: ours.var for theirs, ours in zip(top.reduce, block.reduce, strict=True)}
    score = substitute_term(top.value, top.position(row) | keys)
    waiting = [f for f in _factors(block.value) if any(a.buffer in later for a in loads(f))]
    for shift in (top.buffer[row], _finite(top.buffer[row])):
        if waiting == [weight := apply("exp", score - shift)]:
            return _Sum(block, weight, score, shift)
    return None


@dataclass(frozen=True)
class Accumulators:
    """`top`, the block at `start`, finds the greatest score. The `sums` are relative to that."""

    kernel: Kernel
    start: int
    top: Block
    sums: tuple[_Sum, ...]

    @staticmethod
    def of(kernel: Kernel, reducing: Set[int]) -> Accumulators | None:
        """The blocks numbered in `reducing` are those that reduce over the keys."""
        if not kernel.is_flat or kernel.is_in_place or len(reducing) < 2:
            return None
        start, (top, *others) = min(reducing), (kernel.blocks[n] for n in sorted(reducing))
        if not (top.combiner == "max" and top.defines_buffer and top.buffer.dtype.is_float):
            return None
        written = [block.buffer for block in kernel.blocks]
        sums = tuple(filter(None, (_as_sum(block, top, {*written[start:]}) for block in others)))
        is_complete = len(sums) == len(others) and len(set(written)) == len(written)
        return Accumulators(kernel, start, top, sums) if is_complete else None

    @cached_property
    def _own(self) -> dict[Buffer, Buffer]:
        """The part's own accumulators, the widest first and the greatest score last."""
        name = Namer(buffer.name for buffer in self.kernel.buffers)
        sums = sorted((each.block.buffer for each in self.sums), key=lambda b: -len(b.shape))
        return {b: replace(b, name=name(f"own_{b.name}")) for b in (*sums, self.top.buffer)}

    @cached_property
    def _ends(self) -> list[Size]:
        return list(accumulate((*b.shape, 1)[len(self.top.buffer.shape)] for b in self._own))

    @cached_property
    def packed(self) -> Buffer:
        """All of them side by side. One result makes one nest, which computes each score once."""
        name = Namer(buffer.name for buffer in self.kernel.buffers)("accumulators")
        return Buffer(name, (*self.top.buffer.shape, self._ends[-1]), self.top.buffer.dtype)

    def in_one_pass(self) -> Kernel:
        """The same kernel, whose accumulators follow from `packed`."""
        own, top, rank = self._own, self.top, len(self.top.buffer.shape)
        starts = dict(zip(own, [0, *self._ends], strict=False))

        def locally(block: Block, value: Term) -> Block:
            return replace(block, target=own[block.buffer][block.target.index], value=value)

        def pack(i: Shape) -> Term:
            *found, last = (own[b][(*i[:-1], i[-1] - starts[b])[: len(b.shape)]] for b in own)
            value: Term = last
            for part, end in reversed(list(zip(found, self._ends, strict=False))):
                value = select(is_less(i[-1], end), part, value)
            return value

        def unpacked(target: Load) -> Term:
            column = (*target.index, 0)[rank]
            assert not isinstance(column, Term)
            return self.packed[(*target.index[:rank], starts[target.buffer] + column)]

        first = [locally(top, top.value)]
        replaced = {top: Block(top.spatial, top.target, unpacked(top.target))}
        for block, weight, score, shift in self.sums:
            row = block.target.index[:rank]
            relative = apply("exp", score - _finite(own[top.buffer][row]))
            first.append(locally(block, replace_terms(block.value, {weight: relative})))
            fade = apply("exp", _finite(unpacked(top.buffer[row])) - shift)
            replaced[block] = Block(block.spatial, block.target, unpacked(block.target) * fade)
        axes, index = axes_over(self.packed.shape)
        first.append(Block(axes, self.packed[index], pack(index)))
        rest = (replaced.get(block, block) for block in self.kernel.blocks[self.start :])
        body = (*self.kernel.body[: self.start], *first, *rest)
        scratch = (*self.kernel.scratch, *own.values(), self.packed)
        return replace(self.kernel, body=body, scratch=scratch)


def combined(parts: tuple[Buffer, Buffer], i: Shape) -> Term:
    """An element of the packed accumulators of two parts of the keys together."""
    last = parts[0].shape[-1] - 1
    tops = [part[(*i[:-1], last)] for part in parts]
    top = apply("max", *tops)
    first, second = (
        part[i] * apply("exp", _finite(own) - _finite(top))
        for part, own in zip(parts, tops, strict=True)
    )
    return select(is_less(i[-1], last), first + second, top)
