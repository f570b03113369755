"""Following partial results through a kernel.

They pass what commutes with their reduction. Before anything else reads one, it is all-reduced,
and the kernel is split there.
"""

from __future__ import annotations

from collections.abc import Mapping, Set
from dataclasses import replace
from typing import NamedTuple

from meshloom.core.bounds import typical
from meshloom.core.dtypes import DType
from meshloom.core.placement import Entry, Partial
from meshloom.dialects.tir.kernel import Bind, Block, Kernel, Loop, blocks, buffers_used, statements
from meshloom.dialects.tir.terms import Apply, Buffer, Const, Load, Term, identity, loads


class Partials(NamedTuple):
    """The written buffers that stay partial, and those that are all-reduced."""

    entries: dict[Buffer, Entry]
    exchanges: tuple[tuple[Buffer, str], ...]

    @property
    def buffers(self) -> set[Buffer]:
        return {*self.entries, *dict(self.exchanges)}


def as_accumulation(kernel: Kernel) -> Kernel:
    """A combining store that adds onto zeros, as the gradient of a lookup does, written with
    `accumulate`. Each worker can add its own points, which leaves a partial sum.
    """
    match kernel.body:
        case (Block(value=Const(_, 0)) as start, Loop(body=(Block() as store,)) as loop, *rest):
            match store.value:
                case Apply(_, "add", (old, added)) if old is store.target and old.operands:
                    if store.buffer is start.buffer and not (store.reduce or store.accumulate):
                        store = replace(store, value=added, combiner="sum", accumulate=True)
                        return replace(kernel, body=(start, replace(loop, body=(store,)), *rest))
    return kernel


def find_partials(
    kernel: Kernel, divided: Set[int], reducing: Set[int], sums: Set[Buffer]
) -> Partials | None:
    """None if some block would compute nonsense.

    The blocks numbered in `divided` see only part of an axis, which for those in `reducing` is
    reduced over. The operands in `sums` are partial sums.
    """
    exchanged: set[Buffer] = set()
    while True:
        kinds, producers, blocked = _spread(kernel, divided, reducing, sums, exchanged)
        if not blocked:
            break
        if not (found := blocked - sums):
            return None
        exchanged.add(min(found, key=lambda buffer: (typical(buffer.spec.nbytes), buffer.name)))
    for number, block in enumerate(kernel.blocks):
        kind = kinds.get(block.buffer)
        is_start = kind and block.value is identity(kind, block.buffer.dtype)
        fits = (is_start or producers.get(number) == kind) and block.combiner in (None, kind)
        if kind and (not fits or block.buffer in kernel.inputs):
            return None
    partials = Partials(
        {b: Partial(kind) for b, kind in kinds.items() if b not in exchanged and b not in sums},
        tuple((buffer, kind) for buffer, kind in kinds.items() if buffer in exchanged),
    )
    return partials if all(_can_split(kernel, b) for b, _ in partials.exchanges) else None


def _spread(
    kernel: Kernel, divided: Set[int], reducing: Set[int], sums: Set[Buffer], whole: Set[Buffer]
) -> tuple[dict[Buffer, str], dict[int, str], set[Buffer]]:
    """The reduction of each partial buffer and of each block that stores to one, and the partial
    buffers that the first block to need them whole reads.
    """
    kinds, producers = dict.fromkeys(sums, "sum"), dict[int, str]()
    # A loop can carry a partial result to an earlier block.
    known = -1
    while known < len(producers):
        known = len(producers)
        for number, block in enumerate(kernel.blocks):
            read = {
                a.buffer: kinds[a.buffer] for a in block.reads if a.buffer in kinds.keys() - whole
            }
            if read and (number in divided or not _passes(block, read)):
                return kinds, producers, set(read)
            if read or number in reducing:
                producers[number] = block.combiner or next(iter(read.values()))
                kinds.setdefault(block.buffer, producers[number])
    bound = {s.source for s, _ in statements(kernel.body) if isinstance(s, Bind)}
    return kinds, producers, bound & (kinds.keys() - whole)


def last_write(kernel: Kernel, buffer: Buffer) -> int:
    """The position in the kernel's body of the last statement that writes the buffer."""
    return max(
        n for n, s in enumerate(kernel.body) if any(b.buffer is buffer for b in blocks((s,)))
    )


def _can_split(kernel: Kernel, buffer: Buffer) -> bool:
    """Whether the buffer is complete before it is read, and nothing is half written by then."""
    end = last_write(kernel, buffer) + 1
    before, after = blocks(kernel.body[:end]), blocks(kernel.body[end:])
    early = {access.buffer for block in before for access in block.reads}
    early |= {s.source for s, _ in statements(kernel.body[:end]) if isinstance(s, Bind)}
    late = {block.buffer for block in after}
    return (
        buffer not in early
        and late.isdisjoint(set(buffers_used(kernel.body[:end])) - set(kernel.inputs))
        and late.isdisjoint(block.buffer for block in before)
        and not any(isinstance(s, Bind) or (isinstance(s, Loop) and s.grid) for s in kernel.body)
    )


def _passes(block: Block, read: Mapping[Buffer, str]) -> bool:
    kind, *others = {*read.values(), *filter(None, [block.combiner])}
    if others or any(access.buffer in read for access in loads(*block.target.operands)):
        return False
    # A last rounding to f16 can be put off. One on the way could overflow.
    value = block.value
    if isinstance(value, Apply) and value.op == "cast" and value.dtype is DType.F16:
        value = value.args[0] if value.args[0].dtype.is_float else value
    return _commutes(value, kind, read.keys())


def _commutes(term: Term, kind: str, partial: Set[Buffer]) -> bool:
    """Whether reducing the workers' values of `term` gives its value on the reduced buffers."""

    def is_whole(operand: Term) -> bool:
        return all(access.buffer not in partial for access in loads(operand))

    def passes(operand: Term) -> bool:
        return _commutes(operand, kind, partial)

    match term:
        case Load(_, buffer, _):
            return buffer in partial and all(map(is_whole, term.operands))
        case Apply(dtype, "cast", (operand,)):
            keeps_range = dtype.is_float and dtype is not DType.F16
            return keeps_range and operand.dtype.is_float and passes(operand)
        case _ if kind != "sum":
            return False
        case Const(_, value):
            return value == 0
        case Apply(_, "neg" | "add" | "sub", args):
            return all(map(passes, args))
        case Apply(_, "mul", (left, right)):
            return (is_whole(right) and passes(left)) or (is_whole(left) and passes(right))
        case Apply(_, "div", (left, right)):
            return is_whole(right) and passes(left)
        case Apply(_, "select", (condition, then, otherwise)):
            return is_whole(condition) and passes(then) and passes(otherwise)
    return False


def part_of(kernel: Kernel, start: int, end: int) -> Kernel:
    """Some of its statements, which take and give the buffers that they share with the others."""
    body = kernel.body[start:end]
    used, written = set(buffers_used(body)), {block.buffer for block in blocks(body)}
    needed = {*kernel.outputs, *buffers_used(kernel.body[end:])}
    given = {*kernel.inputs, *(block.buffer for block in blocks(kernel.body[:start]))}
    named = (*kernel.parameters, *kernel.scratch)
    inputs = tuple(buffer for buffer in named if buffer in used & given)
    outputs = tuple(buffer for buffer in named if buffer in written & needed)
    scratch = tuple(buffer for buffer in named if buffer in used - {*inputs, *outputs})
    return Kernel(inputs, outputs, body, scratch)
