"""Carries: what a sequential loop hands from one step to the next, and so from shard to shard."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from meshloom.core.naming import Namer
from meshloom.dialects.tir.builder import axes_over
from meshloom.dialects.tir.kernel import Bind, Block, Kernel, Loop, blocks, buffers_used, map_blocks
from meshloom.dialects.tir.terms import Buffer, Load, Term, const
from meshloom.passes.analysis.running import running_totals
from meshloom.passes.sharding.strategy import Carry


def carry_of(kernel: Kernel, loop: Loop, buffers: Sequence[Buffer]) -> Carry | None:
    """If the loop's steps can be split between workers that hand on these buffers."""
    if loop not in kernel.body or loop.axes[1:] or kernel.is_in_place:
        return None
    position = kernel.body.index(loop)
    started = {
        s.buffer for s in kernel.body[:position] if isinstance(s, Block) and s.defines_buffer
    }
    rest = kernel.body[position + 1 :]
    needed = {*kernel.outputs, *buffers_used(rest)}
    kept = tuple(buffer for buffer in buffers if buffer in needed)
    # The kernel is split after the loop, if the workers have to agree on what it leaves.
    touched = set(buffers_used(kernel.body[: position + 1]))
    if kept and not touched.isdisjoint(block.buffer for block in blocks(rest)):
        return None
    if not started.issuperset(buffers) or any(isinstance(s, Bind) for s in kernel.body):
        return None
    totals = running_totals(loop)
    is_associative = all(buffer in totals and totals[buffer].is_plain for buffer in buffers)
    return Carry(kernel, position, tuple(buffers), kept, is_associative)


def _previous_dimension(kernel: Kernel, position: int, buffer: Buffer) -> int | None:
    """If the loop writes the slice of each step, and reads that of the step before."""
    loop = kernel.body[position]
    assert isinstance(loop, Loop)
    (step,), inside = loop.axes, blocks(loop.body)
    stores = [block.target for block in inside if block.buffer is buffer]
    reads = [access for block in inside for access in block.reads if access.buffer is buffer]
    for dim, length in enumerate(buffer.shape):
        offsets = {access.index[dim] for access in reads} - {step.var}
        is_written = length == step.extent and {store.index[dim] for store in stores} == {step.var}
        if is_written and offsets == {step.var - 1}:
            return dim
    return None


def _with_carry(kernel: Kernel, position: int, buffer: Buffer, dim: int) -> Kernel:
    """What stands before the loop gains one block."""
    loop = kernel.body[position]
    assert isinstance(loop, Loop)
    name, step = Namer(each.name for each in kernel.buffers)("carry"), loop.axes[0].var
    carry = Buffer(name, buffer.shape[:dim] + buffer.shape[dim + 1 :], buffer.dtype)

    def carried(term: Term) -> Term:
        if isinstance(term, Load) and term.buffer is buffer and term.index[dim] == step - 1:
            return carry[term.index[:dim] + term.index[dim + 1 :]]
        return term

    axes, i = axes_over(carry.shape, f"{name}.")
    body = map_blocks(loop.body, lambda block: block.map_terms(carried))
    body += (Block(axes, carry[i], buffer[(*i[:dim], step, *i[dim:])]),)
    # Before the first step, the load was outside its buffer.
    new = Block(axes, carry[i], const(0, carry.dtype)), replace(loop, body=body)
    statements = (*kernel.body[:position], *new, *kernel.body[position + 1 :])
    return replace(kernel, body=statements, scratch=(*kernel.scratch, carry))


def _running_first(kernel: Kernel, position: int) -> Kernel:
    """`y[t] = carry + x[t]; carry = y[t]` as `carry = carry + x[t]; y[t] = carry`."""
    loop = kernel.body[position]
    assert isinstance(loop, Loop)
    match loop.body:
        case Block() as store, Block(value=Load() as copied) as copy if not store.accumulate:
            if copied.buffer is not store.buffer or store.reduce:
                return kernel
            dim = copied.index.index(loop.axes[0].var)
            own = copy.buffer[store.target.index[:dim] + store.target.index[dim + 1 :]]
            steps = replace(store, target=own), replace(store, value=own)
            if own.buffer in running_totals(swapped := replace(loop, body=steps)):
                body = (*kernel.body[:position], swapped, *kernel.body[position + 1 :])
                return replace(kernel, body=body)
    return kernel


@lru_cache(maxsize=1 << 12)
def with_carries(kernel: Kernel) -> Kernel:
    """The same kernel, in which a loop reads its previous step from a buffer of its own."""
    for position, loop in enumerate(kernel.body):
        if isinstance(loop, Loop) and len(loop.axes) == 1 and not loop.grid:
            for buffer in dict.fromkeys(block.buffer for block in blocks(loop.body)):
                dim = _previous_dimension(kernel, position, buffer)
                if dim is not None and buffer not in (*loop.scratch, *kernel.inputs):
                    carrying = _with_carry(kernel, position, buffer, dim)
                    return with_carries(_running_first(carrying, position + 1))
    return kernel
