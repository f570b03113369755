"""Which side of a matmul runs along the lanes, and as which axes."""

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from meshloom.core.bounds import Axis, Ranges, is_within, typical, typical_points
from meshloom.core.cpus import Cpu
from meshloom.core.sizes import Call, atoms, has_variables
from meshloom.dialects.tir.kernel import Block
from meshloom.dialects.tir.terms import (
    Apply,
    Buffer,
    Load,
    Reduce,
    Term,
    loads,
    reductions,
    sizes_in,
)
from meshloom.passes.analysis.structure import (
    Matmul,
    has_at_most,
    most_points,
    used_by,
)
from meshloom.passes.schedule.cpu.accesses import (
    is_contiguous,
    is_windowed,
    merge_while,
    strides,
)
from meshloom.passes.schedule.cpu.integer_dots import (
    Rounded,
)

USUAL_ROWS = 264
"""The rows of one program, which share each panel that is staged."""

_SHORT_SIDE = 128
_MOST_TAPS = 256

_COPY, _GATHER, _MASKED_GATHER = 16, 64, 160
"""What staging or transposing one element costs, in multiplications of one lane."""

_NEAR = 32
"""Rows whose elements are at most this far apart are read where they are."""


class Sides(NamedTuple):
    """A nest whose matmuls have their columns along the lanes, and their rows broadcast.

    Of each side's axes, the last one is tiled, and a program takes one value of the others.
    `rounded` has the staged operands that are also held as integers.
    """

    nest: Block
    rows: Ranges
    columns: Ranges
    rounded: Mapping[Buffer, Rounded] = MappingProxyType({})

    def operands(self) -> list[tuple[Reduce, Term, Term]]:
        """Each matmul, with its factor of the rows and its factor of the columns."""
        found = []
        for term in reductions(self.nest.value):
            if Matmul.match(term, self.nest.spatial) and isinstance(term.body, Apply):
                left, right = term.body.args
                is_swapped = bool(used_by(left, self.columns))
                found.append((term, right, left) if is_swapped else (term, left, right))
        return found


def depth_axes(term: Reduce) -> Ranges:
    """The first axis goes innermost, since a convolution has more channels than taps. Its weight's
    gradient sums over images instead, whose long rows stay as they lie.
    """
    is_window = has_at_most(term.axes[1:], _MOST_TAPS)
    return (*term.axes[1:], term.axes[0]) if is_window else term.axes


def merged_sides(nest: Block, rows: Ranges, columns: Ranges, lanes: int) -> Sides:
    """Each side as one long axis, as far as that keeps contiguous what is contiguous."""

    def rights(nest: Block) -> list[Term]:
        return [right for *_, right in Sides(nest, rows, columns).operands()]

    def keeps_columns(merged: Block, axis: Axis) -> bool:
        was = all(is_contiguous(right, columns[-1], lanes) for right in rights(nest))
        return not was or all(is_contiguous(right, axis, lanes) for right in rights(merged))

    def keeps_target(merged: Block, axis: Axis) -> bool:
        was = strides([nest.target], rows[-1], lanes) == {1}
        return not was or strides([merged.target], axis, lanes) == {1}

    def suits_lanes(axis: Axis) -> bool:
        is_long = not has_at_most((axis,), lanes // 2)
        return is_long and all(is_contiguous(right, axis, lanes) for right in rights(nest))

    if not suits_lanes(columns[-1]):
        columns = tuple(sorted(columns, key=suits_lanes))
    nest, columns = merge_while(nest, columns, keeps_columns)
    nest, rows = merge_while(nest, rows, keeps_target)
    (term, *_), *_ = Sides(nest, rows, columns).operands()
    count, deep = (most_points(axes) or 0 for axes in (rows[-1:], term.axes))
    if 0 < count <= _SHORT_SIDE and _GATHER * count <= _COPY * deep:
        # Storing each result by itself costs less than fetching the panels for so few rows.
        nest, rows = merge_while(nest, rows, lambda *_: True)
    return Sides(nest, rows, columns)


def is_read_in_place(left: Term, ranges: Ranges, depth: Axis) -> bool:
    """Whether the rows can be broadcast from where they lie."""
    if not isinstance(left, Load) or left.operands or left.dtype.is_narrow:
        return False
    pairs = zip(left.index, left.buffer.shape, strict=True)
    inside = all(not isinstance(at, Term) and is_within(at, n, ranges) for at, n in pairs)
    return inside and all(isinstance(n, int) and abs(n) <= _NEAR for n in strides([left], depth, 1))


def is_packed(term: Term, cpu: Cpu) -> bool:
    """Whether it reads a weight that `pack-weights` has laid out for the lanes."""
    lanes = (atom for read in loads(term) for at in sizes_in(read.index[-1:]) for atom in atoms(at))
    return any(isinstance(a, Call) and (a.function, a.right) == ("mod", cpu.panel) for a in lanes)


def is_packed_ahead(right: Term, sides: Sides, depth: Ranges, cpu: Cpu) -> bool:
    """Whether many rows share its panels, and those take no more elements than it reads."""
    if is_packed(right, cpu) or is_windowed(right, sides.columns, depth):
        return False
    if is_panel(right, depth[-1], cpu) and is_contiguous(right, sides.columns[-1], cpu.lanes):
        return False
    axes, reads = used_by(right, sides.nest.spatial + depth), loads(right)
    is_whole = any(used_by(read, axes) == axes for read in reads)
    is_regular = not any(has_variables(axis.extent) for axis in axes)
    is_tall = typical_points(sides.rows) > USUAL_ROWS
    return is_tall and is_whole and is_regular and not any(read.operands for read in reads)


def relative_cost(sides: Sides, cpu: Cpu) -> float:
    """The time of one multiplication, where that of a perfect matmul is 1."""
    (term, left, right), *_ = sides.operands()
    column, depth = sides.columns[-1], depth_axes(term)
    rows = max(typical(sides.rows[-1].extent), 1) if sides.rows else 1
    columns, deep = (max(typical_points(x), 1) for x in ((column,), depth))
    cost = -(columns // -cpu.panel) * cpu.panel / columns * max(cpu.rows / rows, 1)
    if not is_read_in_place(left, sides.nest.spatial + depth, depth[-1]):
        cost += _COPY / columns
    sharing = rows if is_packed_ahead(right, sides, depth, cpu) else min(rows, USUAL_ROWS)
    if is_windowed(right, sides.columns, depth):
        cost += _MASKED_GATHER / sharing
    elif not is_contiguous(right, column, cpu.lanes):
        is_transposed = is_contiguous(right, depth[-1], cpu.lanes)
        cost += (_COPY if is_transposed else _GATHER) / sharing
    elif not is_panel(right, depth[-1], cpu):
        cost += _COPY / sharing
    if is_packed(left, cpu) and not is_packed(right, cpu):
        return math.inf
    if strides([sides.nest.target], column, cpu.lanes) != {1}:
        cost += _COPY / deep
    return cost


def is_panel(right: Term, depth: Axis, cpu: Cpu) -> bool:
    """Whether it already lies as a staged panel would."""
    steps = strides(loads(right), depth, 1)
    return isinstance(right, Load) and all(isinstance(n, int) and n <= cpu.panel for n in steps)
