"""A kernel as few nests, each of which becomes one launch."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache

from meshloom.core.bounds import typical, typical_points
from meshloom.core.sizes import product
from meshloom.dialects.tir.kernel import Block, Kernel, buffers_used
from meshloom.dialects.tir.terms import (
    Buffer,
    reductions,
)
from meshloom.passes.analysis.reindex import groupings
from meshloom.passes.analysis.streaming import streamed
from meshloom.passes.analysis.structure import Matmul, matmuls, used_by
from meshloom.passes.fusion.inlining import as_one_term, inline, inline_pointwise


def _is_matmul(block: Block) -> bool:
    return Matmul.match(as_one_term(block).value, block.spatial) is not None


def pays_to_inline(block: Block, readers: list[Block]) -> bool:
    """Whether each reader can compute the reduction where it needs it, with no more work."""
    for reader in readers:
        accesses = [access for access in reader.reads if access.buffer is block.buffer]
        spans = [used_by(access, reader.spatial) for access in accesses]
        work = sum(typical_points(span) for span in spans)
        if work > typical(product(block.buffer.shape)):
            return False
        if any(used_by(access, reader.reduce) for access in accesses):
            return False
        if _is_matmul(block) and (readers[1:] or reader.reduce or set(spans) != {reader.spatial}):
            return False
    return True


def has_one_tiling(nest: Block) -> bool:
    """Whether its reductions agree on which axes to spread over the grid."""
    if found := matmuls(nest):
        return len({(match.rows, match.columns) for match in found}) == 1
    return len({used_by(term, nest.spatial) for term in reductions(nest.value)}) <= 1


@lru_cache(maxsize=1 << 12)
def parts(kernel: Kernel) -> tuple[Kernel, ...]:
    """A flat kernel as runs of blocks that share no scratch."""
    used = [set(buffers_used((block,))).intersection(kernel.scratch) for block in kernel.blocks]
    found: list[Kernel] = []
    start, held = 0, set[Buffer]()
    for end, own in enumerate(used, 1):
        held |= own
        if all(map(held.isdisjoint, used[end:])):
            scratch = tuple(buffer for buffer in kernel.scratch if buffer in held)
            found.append(replace(kernel, body=kernel.body[start:end], scratch=scratch))
            start, held = end, set()
    return tuple(found)


def nests(kernel: Kernel) -> tuple[Block, ...]:
    """A flat kernel as few nests. What they write besides its results is workspace."""
    return tuple(nest for part in parts(kernel) for nest in _nests(part))


@lru_cache(maxsize=1 << 12)
def _nests(kernel: Kernel) -> tuple[Block, ...]:
    kernel = inline_pointwise(kernel)

    def as_nests(inlined: Kernel) -> tuple[Block, ...]:
        return tuple(map(as_one_term, inlined.blocks))

    if any(map(_is_matmul, kernel.blocks)) and (found := streamed(kernel, has_one_tiling)):
        return found
    merged = as_nests(inline(kernel, pays_to_inline))
    return tuple(map(_by_groups, merged if all(map(has_one_tiling, merged)) else as_nests(kernel)))


def _reuse(nest: Block) -> int:
    """The rows times the columns of its matmuls."""
    sides = (axis.extent for match in matmuls(nest)[:1] for axis in match.rows + match.columns)
    return typical(product(sides))


def _by_groups(nest: Block) -> Block:
    """Gives an axis of its own to what shares an operand: the filters of one group of a
    convolution, or the positions of a transposed one that take the same taps.
    """
    sums = [term for term in reductions(nest.value) if term.combiner == "sum"]
    for split in groupings(nest, sums[-1]) if sums else ():
        if matmuls(split) and has_one_tiling(split) and _reuse(split) >= 2 * _reuse(nest):
            return _by_groups(split)
    return nest
