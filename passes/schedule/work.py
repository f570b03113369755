"""The bytes and FLOPs that a launch needs at least, for the profiler's roofline."""

from collections import defaultdict

from meshloom.core.bounds import Ranges, point_count
from meshloom.core.sizes import Size, has_variables, minimum, product, total
from meshloom.dialects.tir.kernel import Block, Statement, statements
from meshloom.dialects.tir.terms import Buffer, Load, Reduce, Term
from meshloom.passes.analysis.attention import Attention
from meshloom.passes.analysis.structure import matmuls, used_by


def _points(axes: Ranges) -> Size:
    return product(point_count(axis.extent) for axis in axes)


def bytes_moved(axes: Ranges, *terms: Term) -> Size:
    """The bytes that the terms touch over the axes, with no element of a buffer counted twice."""
    counts: dict[Buffer, list[Size]] = defaultdict(list)
    seen: set[Term] = set()
    stack = [(term, axes) for term in terms]
    while stack:
        term, around = stack.pop()
        if term in seen:
            continue
        seen.add(term)
        if isinstance(term, Load):
            counts[term.buffer].append(_points(used_by(term, around)))
        inner = around + term.axes if isinstance(term, Reduce) else around
        stack += [(operand, inner) for operand in term.operands]
    return total(
        buffer.dtype.itemsize * minimum(total(each), product(buffer.shape))
        for buffer, each in counts.items()
    )


def flops(nest: Block) -> Size:
    """The multiplications and additions of its matmuls."""
    return total(2 * _points(used_by(m.term, nest.spatial) + m.term.axes) for m in matmuls(nest))


def launch_cost(body: tuple[Statement, ...]) -> tuple[Size, Size]:
    """The bytes and the FLOPs of loops. What they both write and read stays in the cache."""
    found = [(s, around) for s, around in statements(body) if isinstance(s, Block)]
    written = {block.buffer for block, _ in found}
    local = written & {read.buffer for block, _ in found for read in block.reads}
    scopes = ((block, around + block.axes) for block, around in found)
    fixed = [(b, axes) for b, axes in scopes if not any(has_variables(a.extent) for a in axes)]
    moved = (
        bytes_moved(axes, *(a for a in (block.target, *block.reads) if a.buffer not in local))
        for block, axes in fixed
    )
    return total(moved), total(2 * _points(axes) for block, axes in fixed if block.reduce)


def attention_costs(match: Attention, *targets: Load) -> tuple[Size, Size]:
    """The bytes and the FLOPs, as if no key were hidden."""
    values = [each.value for each in match.sums if each.value]
    scored = (*match.scored, match.keys)
    widths = _points(match.scores.term.axes) + len(values) * _points(match.widths)
    axes = scored + match.widths
    return bytes_moved(axes, match.score, *values, *targets), 2 * _points(scored) * widths
