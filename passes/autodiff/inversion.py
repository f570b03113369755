"""Inverting an index map: which points of a block read a given element of a buffer."""

from typing import NamedTuple

from meshloom.core.bounds import Axis, Ranges, is_nonnegative, is_within, simplify, typical
from meshloom.core.dtypes import DType
from meshloom.core.sizes import (
    Call,
    Expr,
    Shape,
    Size,
    atoms,
    ceildiv,
    has_variables,
    leaves,
    linear_in,
    substitute,
    total,
    var,
)
from meshloom.dialects.tir.builder import axes_over
from meshloom.dialects.tir.kernel import Block
from meshloom.dialects.tir.terms import (
    Const,
    Load,
    Term,
    apply,
    cast,
    const,
    index_value,
    is_less,
    substitute_term,
)


class Readers(NamedTuple):
    """The points that read the element at `element`, whose entries are variables or zero.

    `point` gives the block's axes in terms of those variables and of the `free` axes. The points
    are those that meet the `conditions`, and lie inside the block's spatial axes.
    """

    element: Shape
    free: Ranges
    point: dict[Expr, Size]
    conditions: tuple[Term, ...]


class _Solver:
    """Each equation either fixes one of the free axes, or is left as a condition."""

    def __init__(self, block: Block, known: Ranges) -> None:
        self.known, self.free = known, dict(block.axes)
        self.values: dict[Expr, Size] = {name: name for name in self.free}
        self.bounded = list(block.reduce)
        self.zeros: list[Size] = []

    @property
    def ranges(self) -> Ranges:
        return (*self.known, *map(Axis._make, self.free.items()))

    def current(self, size: Size) -> Size:
        return simplify(substitute(size, self.values), self.ranges)

    def _fix(self, name: Expr, value: Size) -> None:
        del self.free[name]
        self.values = {old: substitute(size, {name: value}) for old, size in self.values.items()}

    def _split(self, name: Expr, run: Size, offset: Size = 0) -> None:
        """`name + offset` becomes a quotient and a remainder."""
        high, low = (var(f"{name.leaf.name}.{part}") for part in ("high", "low"))
        self.free |= {high: ceildiv(self.free[name] + offset, run), low: run}
        self.values |= {high: high, low: low}
        self.bounded.append(Axis(low, run))
        self._fix(name, high * run + low - offset)

    def _split_a_division(self, entry: Size) -> bool:
        for atom in atoms(entry):
            if not isinstance(atom, Call) or atom.function not in ("floordiv", "mod"):
                continue
            for name in self.free:
                offset = atom.left - name
                is_fixed = not (has_variables(offset) or has_variables(atom.right))
                if is_fixed and is_nonnegative(offset) and is_nonnegative(atom.right):
                    self._split(name, atom.right, offset)
                    return True
        return False

    def _scales(self, entry: Size) -> dict[Expr, Size]:
        """Of the free axes in which the entry is linear."""
        parts = {name: linear_in(entry, name) for name in self.free if name in leaves(entry)}
        return {
            name: found[0]
            for name, found in parts.items()
            if found and not has_variables(found[0]) and name not in leaves(found[1])
        }

    def solve(self, entry: Size, wanted: Size) -> None:
        entry = self.current(entry)
        while self._split_a_division(entry):
            entry = self.current(entry)
        if not (scales := self._scales(entry)):
            self.zeros.append(entry - wanted)
            return
        if self._solve_as_digits(entry, wanted, scales):
            return
        name = max(scales, key=lambda each: typical(self.free[each]))
        scale, others = scales[name], [each for each in scales if each != name]
        if not (is_nonnegative(scale - 1) or is_nonnegative(-scale - 1)):
            self.zeros.append(entry - wanted)
            return
        if is_nonnegative(scale - 2) and [scales[each] for each in others] == [1]:
            # In a strided window, only every `scale`-th tap reaches an element.
            self._split(others[0], scale)
            entry = self.current(entry)
            if self._solve_as_digits(entry, wanted, self._scales(entry)):
                return
        sign = 1 if is_nonnegative(scale) else -1
        multiple = sign * (wanted - entry + scale * name)
        self.zeros.append(multiple % (sign * scale))
        self._fix(name, multiple // (sign * scale))

    def _solve_as_digits(self, entry: Size, wanted: Size, scales: dict[Expr, Size]) -> bool:
        """`run * high + low`, with `low` under `run`, is one equation for each of the two."""
        run = max(scales.values(), key=typical)
        if run in (1, 0) or not is_nonnegative(run):
            return False
        high = total(scale // run * name for name, scale in scales.items() if scale % run == 0)
        low = total(scale * name for name, scale in scales.items() if scale % run != 0)
        rest = entry - high * run - low
        if not (is_within(low, run, self.ranges) and leaves(rest).isdisjoint(self.free)):
            return False
        self.solve(high, (wanted - rest) // run)
        self.solve(low, (wanted - rest) % run)
        return True

    def conditions(self) -> list[Term]:
        found: list[Term] = []
        for name, extent in self.bounded:
            value = self.current(name)
            found += [is_less(-1, value, self.ranges), is_less(value, extent, self.ranges)]
        for size in map(self.current, self.zeros):
            is_known = isinstance(size, int)
            found += [
                const(size == 0, DType.BOOL) if is_known else apply("eq", index_value(size), 0)
            ]
        return found


def readers(block: Block, read: Load) -> Readers:
    """An entry that is data, or that no axis can be solved from, leaves its axes free."""
    known, element = axes_over(read.buffer.shape, "element.")
    solver, pairs = _Solver(block, known), list(zip(read.index, element, strict=True))
    for entry, wanted in pairs:
        if not isinstance(entry, Term):
            solver.solve(entry, wanted)
    point = {axis.var: solver.current(axis.var) for axis in block.axes}
    conditions = solver.conditions() + [
        apply("eq", cast(substitute_term(entry, point), DType.I64), index_value(wanted))
        for entry, wanted in pairs
        if isinstance(entry, Term)
    ]
    open_ = (each for each in conditions if not (isinstance(each, Const) and each.value))
    return Readers(element, solver.ranges[len(known) :], point, tuple(dict.fromkeys(open_)))
