"""A long scan as chunks that run side by side, each from the total of those before it."""

from dataclasses import replace
from functools import partial
from typing import TypeVar

from meshloom.core.bounds import Axis, is_nonnegative, upper_bound
from meshloom.core.dtypes import DType
from meshloom.core.naming import Namer
from meshloom.core.sizes import ceildiv, minimum, product, var
from meshloom.dialects.tir.kernel import Bind, Block, Kernel, Loop, Statement, buffers_used
from meshloom.dialects.tir.lanes import known_factor
from meshloom.dialects.tir.terms import Buffer, Load, Term, substitute_term
from meshloom.passes.analysis.running import RunningTotal, running_totals

T = TypeVar("T")

_CHUNK = 512

_MANY_ROWS = 32
"""On a CPU, chunks more than double the work, which so many rows leave too few threads to repay."""


def _step_dimension(block: Block, step: Axis) -> int | None:
    """Where its buffer has one slice for each step, so that a store past the last is dropped."""
    pairs = list(zip(block.target.index, block.buffer.shape, strict=True))
    return pairs.index(step) if step in pairs else None


def _is_exact(total: RunningTotal) -> bool:
    """Whether regrouping changes nothing that a result in f32 could show."""
    return total.combiner in ("min", "max") or total.block.buffer.dtype is not DType.F32


def _has_many_rows(block: Block) -> bool:
    return known_factor(product(axis.extent for axis in block.spatial)) >= _MANY_ROWS


def _chunked(kernel: Kernel, position: int, name: Namer, is_native: bool) -> Kernel | None:
    loop = kernel.body[position]
    if not isinstance(loop, Loop) or loop.scratch or loop.grid:
        return None
    totals, steps = running_totals(loop), [s for s in loop.body if isinstance(s, Block)]
    if not totals or len(steps) < len(loop.body) or not all(map(_is_exact, totals.values())):
        return None
    # On a CPU, splitting the exponents off costs about as much as a few threads would save.
    if is_native and any(each.is_scaled for each in totals.values()):
        return None
    if is_native and all(_has_many_rows(each.block) for each in totals.values()):
        return None
    (step,), results = loop.axes, [block for block in steps if block.buffer not in totals]
    dims = [_step_dimension(block, step) for block in results]
    read = {access.buffer for block in steps for access in block.reads}
    later = {*kernel.parameters, *buffers_used(kernel.body[position + 1 :])}
    if not dims or None in dims or is_nonnegative(_CHUNK - step.extent):
        return None
    if not (read.isdisjoint(block.buffer for block in results) and later.isdisjoint(totals)):
        return None
    chunk = Axis(var(f"{step.var.leaf.name}.chunk"), ceildiv(step.extent, _CHUNK))
    dim, moved = dims[0] or 0, {step.var: chunk.var * _CHUNK + step.var}
    scratch, sums, passing, starts = list[Buffer](), list[Block](), list[Block](), list[Block]()
    states = dict[Buffer, Buffer]()

    def with_chunk(others: tuple[T, ...], own: T) -> tuple[T, ...]:
        return (*others[:dim], own, *others[dim:])

    def for_chunks(like: Load, label: str, dtype: DType) -> Load:
        scratch.append(Buffer(name(label), with_chunk(like.buffer.shape, chunk.extent), dtype))
        return scratch[-1][with_chunk(like.index, chunk.var)]

    def over_steps(block: Block, combiner: str, term: Term) -> Term:
        own, within = for_chunks(block.target, "totals", term.dtype), (Axis(step.var, _CHUNK),)
        value = substitute_term(term, moved)
        sums.append(Block(with_chunk(block.spatial, chunk), own, value, within, combiner))
        return own

    for buffer, total in totals.items():
        spatial, own = total.block.spatial, total.block.target
        carry, state = (for_chunks(own, label, own.dtype) for label in ("carries", "state"))
        after = total.after(partial(over_steps, total.block))
        passing += Block(spatial, carry, own), Block(spatial, own, after)
        starts.append(Block(with_chunk(spatial, chunk), state, carry))
        states[buffer] = state.buffer

    def with_states(term: Term) -> Term:
        if isinstance(term, Load) and term.buffer in states:
            return states[term.buffer][with_chunk(term.index, chunk.var)]
        return term

    def in_chunk(block: Block) -> Block:
        target, value = (substitute_term(term, moved) for term in (block.target, block.value))
        assert isinstance(target, Load)
        axes = with_chunk(block.spatial, chunk)
        return replace(block, spatial=axes, target=target, value=value).map_terms(with_states)

    within = Loop((Axis(step.var, minimum(_CHUNK, step.extent)),), tuple(map(in_chunk, steps)))
    body: tuple[Statement, ...] = (*sums, Loop((chunk,), tuple(passing)), *starts, within)
    kernel = replace(
        kernel,
        body=(*kernel.body[:position], *body, *kernel.body[position + 1 :]),
        scratch=(*kernel.scratch, *scratch),
    )
    # The carries are a scan too.
    is_known = upper_bound(chunk.extent) is not None
    return (is_known and _chunked(kernel, position + len(sums), name, is_native)) or kernel


def in_chunks(kernel: Kernel, is_native: bool) -> Kernel:
    """Rewrites each loop that only keeps running totals, and stores what follows from them."""
    if any(isinstance(statement, Bind) for statement in kernel.body):
        return kernel
    name = Namer(buffer.name for buffer in kernel.buffers)
    for position in reversed(range(len(kernel.body))):
        kernel = _chunked(kernel, position, name, is_native) or kernel
    return kernel
