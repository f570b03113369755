"""How an index changes across the lanes of a vector. The vectoriser and the printer both ask."""

import math
from collections.abc import Mapping
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from meshloom.core.bounds import Ranges, simplify
from meshloom.core.sizes import (
    Atom,
    Call,
    Expr,
    Size,
    leaves,
    linear_in,
    map_atoms,
    of,
    product,
    substitute,
    terms,
    total,
    var,
)
from meshloom.dialects.tir.terms import Load, Term, sizes_in

LANE = var("lane.number")

MOST_SHUFFLED_STRIDE = 4
"""Up to here, a strided load reads whole vectors and shuffles them. Past it, it gathers."""


class Strided(NamedTuple):
    """Lane `n` has the value `start + n * stride`."""

    start: Size
    stride: Size


def known_factor(size: Size) -> int:
    """A number that divides the size, whatever its variables are. For zero, that is zero."""

    def of_atom(atom: Atom) -> int:
        if isinstance(atom, Call) and atom.function != "floordiv":
            return math.gcd(known_factor(atom.left), known_factor(atom.right))
        return 1

    return math.gcd(*(c * math.prod(map(of_atom, monomial)) for monomial, c in terms(size)))


@lru_cache(maxsize=1 << 16)
def strided(size: Size, lanes: int) -> Strided | None:
    """The size as a function of `LANE`, if it is linear in that many lanes."""

    def replace(atom: Atom) -> Size:
        if not isinstance(atom, Call) or LANE not in of(atom).leaves:
            return of(atom)
        inner, divisor = strided(atom.left, lanes), atom.right
        if atom.function in ("min", "max") or not inner or not isinstance(divisor, int):
            return of(atom)
        offset = dict(terms(inner.start)).get((), 0)
        period = math.gcd(divisor, known_factor(inner.start - offset))
        # All lanes have one quotient if no multiple of the divisor lies among them.
        if (
            isinstance(inner.stride, int)
            and 0 <= (offset % period + inner.stride * (lanes - 1)) < period
        ):
            is_quotient = atom.function == "floordiv"
            start = inner.start // divisor if is_quotient else inner.start % divisor
            return start if is_quotient else start + inner.stride * LANE
        return of(atom)

    parts = linear_in(map_atoms(size, replace), LANE) if LANE in leaves(size) else (0, size)
    return None if parts is None or LANE in leaves(*parts) else Strided(parts[1], parts[0])


@lru_cache(maxsize=1 << 14)
def lane_steps(size: Size, lanes: int) -> tuple[Size, tuple[int, ...]] | None:
    """The first lane's value and each lane's distance from it, if those are constants."""
    if (found := strided(size, lanes)) is not None:
        start, each = found.start, [found.stride * lane for lane in range(lanes)]
    else:
        start = substitute(size, {LANE: 0})
        each = [substitute(size, {LANE: lane}) - start for lane in range(lanes)]
    steps = tuple(step for step in each if isinstance(step, int))
    return (start, steps) if len(steps) == lanes else None


def repeats(access: Load, at: Mapping[Expr, Size], lanes: int) -> tuple[int, ...] | None:
    """Which of a few neighbours each lane reads, if lanes share them as those of `x[i // 2]` do."""
    *outer, last = [substitute(entry, at) for entry in sizes_in(access.index)] or [0]
    if access.operands or LANE in leaves(*outer) or not (found := lane_steps(last, lanes)):
        return None
    return found[1] if {high - low for low, high in pairwise(found[1])} == {0, 1} else None


@lru_cache(maxsize=1 << 14)
def flat_offset(access: Load, ranges: Ranges = ()) -> Size:
    """Its position in the buffer, in elements, as far as the entries that are no data give it."""
    shape = access.buffer.shape
    entries = ((d, entry) for d, entry in enumerate(access.index) if not isinstance(entry, Term))
    return simplify(total(entry * product(shape[d + 1 :]) for d, entry in entries), ranges)


def stride_along(access: Load, axis: Expr, lanes: int, ranges: Ranges = ()) -> Size | None:
    """The distance between the elements of a vector along an axis, or None if it is a gather."""
    if axis not in access.leaves:
        return 0
    if not all(is_uniform(entry, axis, lanes) for entry in access.operands):
        return None
    found = strided(substitute(flat_offset(access, ranges), {axis: lanes * axis + LANE}), lanes)
    return found and found.stride


def is_uniform(term: Term, axis: Expr, lanes: int) -> bool:
    """Whether the lanes of a vector along the axis all have one value, as a page's number does."""
    if isinstance(term, Load):
        return stride_along(term, axis, lanes) == 0
    return axis not in term.leaves


def is_transposed(access: Load, along: Expr, across: Expr, lanes: int, ranges: Ranges) -> bool:
    """Whether a vector `along` one axis would gather, where one `across` it is contiguous."""
    stride = stride_along(access, along, lanes, ranges)
    is_near = isinstance(stride, int) and abs(stride) <= 1
    if is_near or (stride is None and access.operands):
        return False
    is_fixed = all(across not in entry.leaves for entry in access.operands)
    return is_fixed and stride_along(access, across, lanes, ranges) == 1
