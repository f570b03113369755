"""The axes that run through several blocks: finding those that are parallel, and adding one."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import lru_cache

from meshloom.core.bounds import Axis, Ranges, is_within
from meshloom.core.sizes import Size, has_variables, linear_in
from meshloom.dialects.tir.kernel import Bind, Block, Kernel, Statement, map_blocks, statements
from meshloom.dialects.tir.terms import Buffer, Load, Term


@dataclass(frozen=True, eq=False)
class ParallelAxis:
    """Its values share no element that is written, so separate programs can take them.

    It is one of the spatial `axes` of some blocks. Each program repeats the other blocks.
    """

    extent: Size
    axes: dict[Block, Axis]


def _run_length(access: Load, dim: int, axis: Axis, ranges: Ranges) -> int | None:
    """If each value of the axis has its own run of the dimension, and stays inside it."""
    entry = access.index[dim]
    parts = None if isinstance(entry, Term) else linear_in(entry, axis.var)
    if parts is None or not isinstance(parts[0], int) or parts[0] < 1:
        return None
    return parts[0] if is_within(parts[1], parts[0], ranges) else None


def _followed(seed: Block, axis: Axis, scopes: dict[Block, Ranges]) -> dict[Block, Axis] | None:
    """The axis in each block that it reaches through a buffer that is written."""
    written = {block.buffer for block in scopes}
    axes, runs, pending = {seed: axis}, dict[Buffer, tuple[int, int]](), [seed]

    def accesses(block: Block) -> list[Load]:
        return [access for access in (block.target, *block.reads) if access.buffer in written]

    def follows(block: Block, own: Axis, access: Load) -> bool:
        dim, length = runs[access.buffer]
        return _run_length(access, dim, own, scopes[block]) == length

    while pending:
        own = axes[block := pending.pop()]
        for access in accesses(block):
            if access.buffer in runs or own.var not in access.leaves:
                continue
            dims = range(len(access.index))
            found = ((d, n) for d in dims if (n := _run_length(access, d, own, scopes[block])))
            if (run := next(found, None)) is None:
                return None
            runs[access.buffer] = run
        for other in (each for each in scopes if each not in axes):
            if tied := next((each for each in accesses(other) if each.buffer in runs), None):
                fitting = (a for a in other.spatial if follows(other, a, tied))
                if (match := next(fitting, None)) is None or match.extent != axis.extent:
                    return None
                axes[other] = match
                pending.append(other)
    pairs = ((block, a) for block in axes for a in accesses(block) if a.buffer in runs)
    return axes if all(follows(block, axes[block], access) for block, access in pairs) else None


@lru_cache(maxsize=1 << 12)
def parallel_axes(
    body: tuple[Statement, ...], private: frozenset[Buffer]
) -> tuple[ParallelAxis, ...]:
    """In the order in which the last result lies in memory. Each program has its own copy of the
    `private` buffers.
    """
    found = list(statements(body))
    scopes = {s: around + s.axes for s, around in found if isinstance(s, Block)}
    shared = [block for block in scopes if block.buffer not in private]
    is_ambiguous = any(isinstance(s, Block) and scopes[s] != around + s.axes for s, around in found)
    if not shared or is_ambiguous or any(isinstance(s, Bind) for s, _ in found):
        return ()
    seed = shared[-1]
    candidates = (axis for axis in seed.in_memory_order if not has_variables(axis.extent))
    followed = ((axis, _followed(seed, axis, scopes)) for axis in candidates)
    return tuple(
        ParallelAxis(axis.extent, axes)
        for axis, axes in followed
        if axes and all(block in axes for block in shared)
    )


def batched(kernel: Kernel, axis: Axis, buffers: Collection[Buffer]) -> Kernel:
    """The kernel for each value of one more axis, along which these buffers gain a dimension."""
    wider = {buffer: replace(buffer, shape=(axis.extent, *buffer.shape)) for buffer in buffers}
    gained = set(wider.values())

    def access(term: Term) -> Term:
        is_short = isinstance(term, Load) and term.buffer in gained
        return term.buffer[(axis.var, *term.index)] if isinstance(term, Load) and is_short else term

    def block(old: Block) -> Block:
        return replace(old.map_terms(access), spatial=(axis, *old.spatial))

    kernel = kernel.with_buffers(wider)
    return replace(kernel, body=map_blocks(kernel.body, block))
