"""Finding the accesses that TMA can copy: those that are one box, or tile, of a matrix."""

import math
from typing import NamedTuple

from meshloom.core.bounds import Axis, Ranges, is_within, simplify
from meshloom.core.sizes import (
    FUNCTIONS,
    Atom,
    Call,
    Expr,
    Size,
    from_terms,
    leaves,
    map_atoms,
    minimum,
    of,
    product,
    terms,
)
from meshloom.dialects.relax.structural import flat_index
from meshloom.dialects.tile import fits_box
from meshloom.dialects.tir.terms import Load, sizes_in


class Box(NamedTuple):
    """The matrix is the buffer's last dimension by all the others. Outside it are zeros.

    `axes` run down and across it from `start`. Lanes past an axis's extent reach other elements,
    unless the axis is `exact`.
    """

    axes: tuple[Expr, Expr]
    start: tuple[Size, Size]
    exact: frozenset[Expr]


def _untangled(size: Size, ranges: Ranges) -> Size:
    """Takes a tile's lanes out of a division: `(64 * t + i) // 128` is `t // 2` if `i < 64`."""

    def replace(atom: Atom) -> Size:
        match atom:
            case Call("floordiv" | "mod" as function, left, int(divisor)) if divisor > 0:
                for step in sorted({math.gcd(c, divisor) for _, c in terms(left)} - {1}):
                    lanes = from_terms(term for term in terms(left) if term[1] % step)
                    if is_within(lanes, step, ranges):
                        tiles = FUNCTIONS[function]((left - lanes) // step, divisor // step)
                        return step * tiles + lanes if function == "mod" else tiles
        return of(atom)

    return map_atoms(simplify(size, ranges), replace)


def find_box(access: Load, widths: dict[Expr, int], ranges: Ranges) -> Box | None:
    """`widths` are those of the block's tile, whose axes come last in `ranges`."""
    shape, index = access.buffer.shape, tuple(sizes_in(access.index))
    lanes = {name for name, width in widths.items() if name in access.leaves}
    if access.operands or len(shape) < 2 or len(lanes) != 2:
        return None
    if not all(
        is_within(entry, length, ranges) for entry, length in zip(index, shape, strict=True)
    ):
        return None
    row, column = (_untangled(s, ranges) for s in (flat_index(shape[:-1], index[:-1]), index[-1]))
    if len(across := lanes & leaves(column)) != 1:
        return None
    axes = *(lanes - across), *across
    start = row - axes[0], column - axes[1]
    if lanes & leaves(*start) or (start[1] * access.dtype.itemsize) % 16 != 0:
        return None
    if not fits_box(access.buffer.spec, (widths[axes[0]], widths[axes[1]])):
        return None
    exact = (
        name
        for name, first, end in zip(axes, start, (product(shape[:-1]), shape[-1]), strict=True)
        if {Axis(name, widths[name]), Axis(name, minimum(widths[name], end - first))} & set(ranges)
    )
    return Box((axes[0], axes[1]), start, frozenset(exact))
