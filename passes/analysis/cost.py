"""The cost model of kernels: the work in a nest, and the seconds that a target takes over it.

Fusion, the schedules and the planner all decide by it, and the profiler shows its counts.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache

from meshloom.core.bounds import Ranges, point_count, typical
from meshloom.core.rates import Rates
from meshloom.core.sizes import Size, has_variables, minimum, product, total
from meshloom.dialects.tir.kernel import Block, Statement, statements
from meshloom.dialects.tir.terms import Apply, Buffer, Load, Reduce, Term, walk
from meshloom.passes.analysis.attention import Attention
from meshloom.passes.analysis.structure import Matmul, is_16_bit_matmul, matmuls, used_by

_COSTLY = frozenset({"exp", "log", "tanh", "erf", "sin", "cos", "pow", "fmod"})
_COSTLY_WEIGHT = 16

_TILE = 128
"""A term that ignores an axis is computed again for about every so many of its values."""


@dataclass(frozen=True)
class Work:
    """FLOPs in 16-bit matmuls and in all other arithmetic, bytes to and from memory, launches."""

    tensor_core_flops: float = 0
    other_flops: float = 0
    bytes: float = 0
    launches: int = 0

    def seconds(self, rates: Rates) -> float:
        """A roofline: arithmetic and memory access overlap, so the slower one counts."""
        arithmetic = (
            self.tensor_core_flops / rates.tensor_core_flops + self.other_flops / rates.other_flops
        )
        return self.launches * rates.launch + max(arithmetic, self.bytes / rates.memory)


def _weight(term: Apply) -> int:
    return _COSTLY_WEIGHT if term.op in _COSTLY else 1


def arithmetic(*roots: Term) -> int:
    """About how many instructions the terms take."""
    return sum(_weight(term) for term in walk(*roots) if isinstance(term, Apply))


def is_costly(term: Term) -> bool:
    return any(isinstance(each, Apply) and each.op in _COSTLY for each in walk(term))


def _points(axes: Ranges) -> Size:
    return product(point_count(axis.extent) for axis in axes)


def _scoped(axes: Ranges, *roots: Term) -> Iterator[tuple[Term, Ranges, Matmul | None]]:
    """Each distinct term, with the loops that compute it. A schedule can compute the operands of
    a matmul beforehand, so those lie outside the other operand's loops.
    """
    seen, stack = set[Term](), [(root, axes) for root in roots]
    while stack:
        term, around = stack.pop()
        if term in seen:
            continue
        seen.add(term)
        yield term, around, (match := Matmul.match(term, around))
        inner = used_by(term, around) + term.axes if isinstance(term, Reduce) else around
        if match:
            stack += [(side, used_by(side, inner)) for side in (match.left, match.right)]
        else:
            stack += [(operand, inner) for operand in term.operands]


def bytes_moved(axes: Ranges, *terms: Term) -> Size:
    """The bytes that the terms touch over the axes, with no element of a buffer counted twice."""
    counts: dict[Buffer, list[Size]] = defaultdict(list)
    for term, around, _ in _scoped(axes, *terms):
        if isinstance(term, Load):
            counts[term.buffer].append(_points(used_by(term, around)))
    return total(
        buffer.dtype.itemsize * minimum(total(each), product(buffer.shape))
        for buffer, each in counts.items()
    )


def flops(nest: Block) -> Size:
    """The multiplications and additions of its matmuls."""
    return total(2 * _points(used_by(m.term, nest.spatial) + m.term.axes) for m in matmuls(nest))


def operations(axes: Ranges, value: Term, count: Callable[[Size], int] = typical) -> Work:
    """The arithmetic of a term over the axes. `count` gives a size its usual value."""
    narrow = other = 0
    for term, around, match in _scoped(axes, value):
        if not isinstance(term, Apply | Reduce):
            continue
        points = 1
        for name, extent in around + (term.axes if isinstance(term, Reduce) else ()):
            is_own = name in term.leaves or (name, extent) not in around
            length = max(count(extent), 0)
            points *= length if is_own else -(length // -_TILE) if isinstance(term, Apply) else 1
        if match and is_16_bit_matmul(match):
            narrow += 2 * points
        else:
            other += points * (_weight(term) if isinstance(term, Apply) else 2 if match else 1)
    return Work(narrow, other)


def _in_one_pass(match: Attention) -> Work:
    """Its reductions share the scores."""
    axes = (*match.scored, match.keys)
    scoring, values = operations(axes, match.score), sum(bool(each.value) for each in match.sums)
    mixing = 2 * values * typical(_points(axes + match.widths))
    narrow = mixing * is_16_bit_matmul(match.scores)
    return Work(scoring.tensor_core_flops + narrow, scoring.other_flops + mixing - narrow)


@lru_cache(maxsize=1 << 12)
def work_of(nest: Block) -> Work:
    """As one launch, with a middling value for each symbol."""
    match = Attention.match(nest)
    counted = _in_one_pass(match) if match else operations(nest.spatial, nest.value)
    moved = typical(bytes_moved(nest.spatial, nest.target, nest.value))
    return Work(counted.tensor_core_flops, counted.other_flops, moved, launches=1)


def pays_to_stage(term: Term, axes: Ranges, repeats: int, rates: Rates) -> bool:
    """Whether to compute a term over the axes once, into memory, rather than `repeats` times."""
    once, size = operations(axes, term).other_flops, typical(_points(axes)) * term.dtype.itemsize
    return Work(0, once, 2 * size, 1).seconds(rates) < Work(0, repeats * once).seconds(rates)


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
