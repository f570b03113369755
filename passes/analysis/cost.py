"""The cost model of kernels: the work in a nest, and the seconds that a target takes over it.

Fusion, the schedules and the planner all decide by it, and the profiler shows its counts.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from meshloom.core.bounds import Axis, Ranges, point_count, typical
from meshloom.core.dtypes import DType
from meshloom.core.rates import Rates
from meshloom.core.sizes import Size, evaluate, has_variables, leaves, minimum, product, total
from meshloom.dialects.tir.kernel import Block, Statement, statements
from meshloom.dialects.tir.terms import (
    Apply,
    Buffer,
    Load,
    Reduce,
    Term,
    loads,
    reductions,
    substitute_term,
    transform,
    walk,
)
from meshloom.passes.analysis.attention import Attention
from meshloom.passes.analysis.structure import Matmul, is_16_bit_matmul, matmuls, used_by
from meshloom.passes.fusion.inlining import has_arithmetic

_COSTLY = frozenset({"exp", "log", "tanh", "erf", "sin", "cos", "pow", "fmod"})
_COSTLY_WEIGHT = 16

_TILE = 128
"""A term that ignores an axis is computed again for about every so many of its values."""

_LARGE, _KEPT_ROW = 1 << 20, 1 << 14

_RESTAGING = 16
"""A computed key passes through registers, where a stored one is copied straight to its tile."""


@dataclass(frozen=True)
class Work:
    """FLOPs in 16-bit matmuls and in all other arithmetic, bytes to and from memory, launches."""

    tensor_core_flops: float = 0
    other_flops: float = 0
    bytes: float = 0
    launches: int = 0

    def seconds(self, rates: Rates, overlap: bool = True) -> float:
        """A roofline: where arithmetic and memory access `overlap`, the slower one counts."""
        arithmetic = (
            self.tensor_core_flops / rates.tensor_core_flops + self.other_flops / rates.other_flops
        )
        both = arithmetic, self.bytes / rates.memory
        return self.launches * rates.launch + (max(both) if overlap else sum(both))


def _weight(term: Apply) -> int:
    return _COSTLY_WEIGHT if term.op in _COSTLY else 1


def arithmetic(*roots: Term) -> int:
    """About how many instructions the terms take."""
    return sum(_weight(term) for term in walk(*roots) if isinstance(term, Apply))


def is_costly(term: Term) -> bool:
    return arithmetic(term) >= _COSTLY_WEIGHT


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


def operations(
    axes: Ranges, value: Term, count: Callable[[Size], int] = typical, outer: Ranges = ()
) -> Work:
    """The arithmetic of a term over the axes. `count` gives a size its usual value. A tile has one
    value of each `outer` axis, so it shares nothing along those.
    """
    narrow = other = 0
    for term, around, match in _scoped(axes, value):
        # A mask from indices alone is a predicate of the instructions that it guards.
        if not isinstance(term, Apply | Reduce) or (term.dtype is DType.BOOL and not loads(term)):
            continue
        points = math.prod(count(a.extent) for a in term.axes) if isinstance(term, Reduce) else 1
        for axis in around:
            length = max(count(axis.extent), 0)
            if axis.var in term.leaves:
                points *= length
            elif isinstance(term, Apply):
                points *= length if axis in outer else -(length // -_TILE)
        if match and is_16_bit_matmul(match):
            narrow += 2 * points
        else:
            other += points * (_weight(term) if isinstance(term, Apply) else 2 if match else 1)
    return Work(narrow, other)


@lru_cache(maxsize=1 << 12)
def _large(size: Size) -> int:
    """What fusion repeats grows with the sizes, and the launch that it saves does not."""
    values = {name: 0 if name.leaf.kind == "rank" else _LARGE for name in leaves(size)}
    return max(evaluate(size, values), 0)


def multiplications(match: Attention, once: bool = False) -> int:
    """Those of its matmuls. A pass computes each for every score, even one that ignores some of
    their axes. With `once`, they count as if each were stored.
    """
    axes = (*match.scored, match.keys)
    spans = [(used_by(m.term, axes) if once else axes) + m.term.axes for m in match.matmuls]
    spans += [axes + match.widths for each in match.sums if each.value]
    return sum(_large(_points(span)) for span in spans)


def _in_one_pass(match: Attention) -> Work:
    """Its reductions share the scores. Each tile of queries computes the keys and values again."""
    axes, values = (*match.scored, match.keys), [each.value for each in match.sums if each.value]
    queries = _large(_points(match.queries))

    def points(term: Term, among: Ranges) -> int:
        return _large(_points(used_by(term, among)))

    operands = [(each.right, axes + each.term.axes) for each in match.matmuls]
    operands += [(value, axes + match.widths) for value in values]
    products = multiplications(match)
    narrow = 2 * products * is_16_bit_matmul(match.scores)
    scoring = (term for term in walk(match.score) if isinstance(term, Apply))
    other = sum(_weight(term) * points(term, axes) for term in scoring)
    for term, among in operands:
        if has_arithmetic(term):
            other += (arithmetic(term) + _RESTAGING) * points(term, among) * -(queries // -_TILE)
    return Work(narrow, other + 2 * products - narrow)


def _with_kept_rows(nest: Block) -> Term:
    """Its value, in which passes over one short row name their axis alike. So what they have in
    common is one term, as it is computed once and stays in the registers or the cache.
    """
    found = reductions(nest.value)
    names = {a.extent: a.var for a in nest.spatial if not any(a.var in t.leaves for t in found)}

    def renamed(term: Term) -> Term:
        if not isinstance(term, Reduce) or term.axes[1:] or typical(_points(term.axes)) > _KEPT_ROW:
            return term
        ((old, extent),) = term.axes
        if (new := names.setdefault(extent, old)) in term.leaves:
            return term
        body = substitute_term(term.body, {old: new})
        return replace(term, axes=(Axis(new, extent),), body=body)

    return transform(nest.value, renamed) if found else nest.value


def _outside_tiles(nest: Block) -> Ranges:
    """Without a matmul, a tile is neighbours in the result."""
    axes = nest.in_memory_order
    return tuple(a for n, a in enumerate(axes) if _large(_points(axes[n + 1 :])) >= _TILE)


@lru_cache(maxsize=1 << 12)
def work_of(nest: Block) -> Work:
    """As one launch, with a large value for each symbol."""
    if match := Attention.match(nest):
        counted = _in_one_pass(match)
    elif matmuls(nest):
        counted = operations(nest.spatial, _with_kept_rows(nest), _large)
    else:
        counted = operations(nest.spatial, _with_kept_rows(nest), _large, _outside_tiles(nest))
        # Any instruction takes as long as the two FLOPs of a fused multiply-add.
        counted = Work(0, 2 * counted.other_flops)
    moved = _large(bytes_moved(nest.spatial, nest.target, nest.value))
    return replace(counted, bytes=moved, launches=1)


def is_slower(first: Sequence[Work], second: Sequence[Work], rates: Rates) -> bool:
    """Whether it is so both if arithmetic overlaps with memory access and if it does not. So work
    may be repeated where memory hides it, or where it saves as much time in traffic.
    """

    def seconds(works: Sequence[Work], overlap: bool) -> float:
        return sum(work.seconds(rates, overlap) for work in works)

    return all(seconds(first, overlap) > seconds(second, overlap) for overlap in (True, False))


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
