"""What a kernel is made of: products, attention, row reductions, and the nests that hold them.

A nest is a block whose value may contain `Reduce` terms. Each nest becomes one launch.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from meshloom.core.bounds import Axis, Ranges, typical, upper_bound
from meshloom.core.dtypes import DType
from meshloom.core.sizes import Expr, product
from meshloom.dialects.tir.kernel import Block, Kernel, buffers_used
from meshloom.dialects.tir.terms import (
    Apply,
    Buffer,
    Const,
    Index,
    Reduce,
    Term,
    apply,
    const,
    reductions,
    substitute_term,
    unwidened,
)
from meshloom.passes.analysis.reindex import groupings
from meshloom.passes.fusion.inlining import as_one_term, inline, inline_pointwise

MAX_HEAD_WIDTH = 256


def used_by(term: Term, axes: Ranges) -> Ranges:
    return tuple(axis for axis in axes if axis.var in term.leaves)


def most_points(axes: Ranges) -> int | None:
    """How many points the axes have at most, if that is known."""
    bounds = [upper_bound(axis.extent) for axis in axes]
    if None in bounds:
        return upper_bound(product(axis.extent for axis in axes))
    return math.prod(bound or 0 for bound in bounds)


def has_at_most(axes: Ranges, limit: int) -> bool:
    return (points := most_points(axes)) is not None and points <= limit


@dataclass(frozen=True)
class Matmul:
    """A sum of `left * right`. Only `left` varies along `rows`, only `right` along `columns`."""

    term: Reduce
    left: Term
    right: Term
    rows: Ranges
    columns: Ranges

    @staticmethod
    def match(term: Term, axes: Ranges) -> Matmul | None:
        if not (isinstance(term, Reduce) and term.combiner == "sum"):
            return None
        if not (isinstance(term.body, Apply) and term.body.op == "mul"):
            return None
        if not all(used_by(factor, term.axes) for factor in term.body.args):
            return None
        sides = [
            (ours, tuple(axis for axis in used_by(ours, axes) if axis.var not in theirs.leaves))
            for ours, theirs in (term.body.args, term.body.args[::-1])
        ]
        sides.sort(key=lambda side: axes.index(side[1][-1]) if side[1] else -1)
        (left, rows), (right, columns) = sides
        return Matmul(term, left, right, rows, columns) if columns else None


def matmuls(nest: Block) -> list[Matmul]:
    found = (Matmul.match(term, nest.spatial) for term in reductions(nest.value))
    return [match for match in found if match]


@dataclass(frozen=True)
class WeightedSum:
    """A sum over keys of `exp(score - top) * value`, times and over factors that ignore the key."""

    term: Reduce
    value: Term | None
    factors: tuple[tuple[str, Term], ...]


class MaskBound(NamedTuple):
    """Only the first `reach` keys can be seen. For those, `comparison` has the value `outcome`."""

    reach: Term
    comparison: Term
    outcome: Term


@dataclass(frozen=True)
class Attention:
    """A product, a softmax over its `keys`, and sums that the softmax weights.

    `score` is the softmax's operand, `scores` the product in it, and `top` its greatest value.
    Of the nest's axes, the score varies along `scored` and not along `widths`. Along `queries`,
    the keys and values stay the same. `before` are the reductions, such as a query's norm, that
    are the same for every key.
    """

    score: Term
    scores: Matmul
    top: Reduce
    sums: tuple[WeightedSum, ...]
    query: Term
    scored: Ranges
    queries: Ranges
    widths: Ranges
    before: tuple[Reduce, ...]

    @property
    def keys(self) -> Axis:
        return self.top.axes[0]

    @staticmethod
    def match(nest: Block) -> Attention | None:
        found = reductions(nest.value)
        top = next((term for term in reversed(found) if term.combiner == "max"), None)
        if top is None or len(top.axes) != 1 or not top.dtype.is_float or top.dtype.is_narrow:
            return None
        (key,), score = top.axes, top.body
        inner = [term for term in reductions(score) if not _is_closed(term, nest)]
        scores = Matmul.match(inner[0], (*nest.spatial, key)) if len(inner) == 1 else None
        if scores is None or key not in scores.columns or len(scores.term.axes) != 1:
            return None
        before = tuple(term for term in reductions(score) if term not in inner)
        outer = [t for t in found if t is not top and t not in before and _is_closed(t, nest)]
        sums = [_weighted_sum(term, top) for term in outer]
        widths = tuple(axis for axis in nest.spatial if axis.var not in score.leaves)
        bounds = [upper_bound(axis.extent) for axis in (*widths, *scores.term.axes)]
        if not all(sums) or len(widths) != 1 or not all(b and b <= MAX_HEAD_WIDTH for b in bounds):
            return None
        weighted = tuple(filter(None, sums))
        values = [s.value for s in weighted if s.value]
        queries = tuple(a for a in scores.rows if not any(a.var in v.leaves for v in values))
        scored = used_by(score, nest.spatial)
        return Attention(score, scores, top, weighted, scores.left, scored, queries, widths, before)

    def mask_bound(self) -> MaskBound | None:
        """The part of the mask that compares the key's index, if there is one."""
        match self.score:
            case Apply(_, "select", (condition, _, Const(_, value))) if value == -math.inf:
                return self._limit(condition, holds=True)
            case Apply(_, "select", (condition, Const(_, value), _)) if value == -math.inf:
                return self._limit(condition, holds=False)
        return None

    def _limit(self, condition: Term, holds: bool) -> MaskBound | None:
        match condition:
            case Apply(_, "and", (first, second)) if holds:
                return self._limit(first, holds) or self._limit(second, holds)
            case Apply(_, "lt" | "le" as op, args):
                key, limit = args if holds else args[::-1]
                if isinstance(key, Index) and key.size == self.keys.var not in limit.leaves:
                    # The greatest integer would wrap around.
                    past = (limit if isinstance(limit, Index) else apply("min", limit, 1 << 62)) + 1
                    return MaskBound(
                        limit if (op == "lt") == holds else past,
                        condition,
                        const(holds, DType.BOOL),
                    )
        return None


def _is_closed(term: Term, nest: Block) -> bool:
    """Whether it lies outside every other reduction's loop."""
    spatial = {axis.var for axis in nest.spatial}
    return all(name in spatial for name in term.leaves if name.leaf.kind == "var")


def _weighted_sum(term: Reduce, top: Reduce) -> WeightedSum | None:
    (key,) = top.axes
    if term.combiner != "sum" or [axis.extent for axis in term.axes] != [key.extent]:
        return None
    body = substitute_term(term.body, {term.axes[0].var: key.var})
    choices: list[tuple[Term, Term | None]] = [(body, None)]
    if isinstance(body, Apply) and body.op == "mul":
        choices += [(body.args[0], body.args[1]), (body.args[1], body.args[0])]
    for weight, value in choices:
        factors = _factors_of_weight(weight, top, key.var)
        if factors is not None and term.dtype is top.dtype and not (value and reductions(value)):
            return WeightedSum(term, value, factors)
    return None


def _factors_of_weight(weight: Term, top: Reduce, key: Expr) -> tuple[tuple[str, Term], ...] | None:
    floored = Apply(top.dtype, "max", (top, const(top.dtype.limits[0], top.dtype)))
    match weight:
        case Apply(_, "exp", (Apply(_, "sub", (score, shift)),)):
            return () if score is top.body and shift in (top, floored) else None
        case Apply(dtype, "cast", (operand,)) if dtype.is_float and operand.dtype.is_float:
            return _factors_of_weight(operand, top, key)
        case Apply(dtype, "mul" | "div" as op, (operand, factor)) if key not in factor.leaves:
            inner = _factors_of_weight(operand, top, key)
            return None if inner is None or dtype is not top.dtype else (*inner, (op, factor))
    return None


def is_16_bit_matmul(match: Matmul) -> bool:
    """Whether both factors are the same 16-bit type, which tensor cores multiply."""
    left, right = unwidened(match.left).dtype, unwidened(match.right).dtype
    return left is right and left.is_narrow


def _is_matmul(block: Block) -> bool:
    return Matmul.match(as_one_term(block).value, block.spatial) is not None


def pays_to_inline(block: Block, readers: list[Block]) -> bool:
    """Whether each reader can compute the reduction where it needs it, with no more work."""
    for reader in readers:
        accesses = [access for access in reader.reads if access.buffer is block.buffer]
        spans = [used_by(access, reader.spatial) for access in accesses]
        work = sum(typical(product(axis.extent for axis in span)) for span in spans)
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
    """A flat kernel as few nests. Scratch buffers that they still write are its workspace."""
    return tuple(nest for part in parts(kernel) for nest in _nests(part))


@lru_cache(maxsize=1 << 12)
def _nests(kernel: Kernel) -> tuple[Block, ...]:
    kernel = inline_pointwise(kernel)

    def as_nests(inlined: Kernel) -> tuple[Block, ...]:
        return tuple(map(as_one_term, inlined.blocks))

    reducing = [block for block in kernel.blocks if block.reduce]
    if len(reducing) >= 4 and sum(map(_is_matmul, reducing)) == 2:
        whole = as_nests(inline(kernel, lambda *_: True))
        if len(whole) == 1 and Attention.match(whole[0]):
            return whole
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
