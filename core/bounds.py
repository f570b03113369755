"""What can be proved about sizes, given the ranges of their variables.

Every answer errs on the safe side: "not proved" costs a mask or a copy, never a wrong result.
"""

from functools import lru_cache
from typing import NamedTuple, TypeAlias

from meshloom.core.sizes import (
    FUNCTIONS,
    Atom,
    Call,
    Expr,
    Leaf,
    Size,
    atoms,
    evaluate,
    in_order,
    leaves,
    linear_in,
    map_atoms,
    maximum,
    of,
    product,
    substitute,
    terms,
)

TYPICAL_SIZE = 128

_MOST_EXTREMES = 6
"""Each `min` or `max` doubles the cases of a proof. With more than these, none is tried."""

_SAMPLES = (0, 1, 2, 5, 33, 1000, 1 << 20 | 1)
"""A counterexample among these ends a proof far sooner than its cases would."""

_MOST_RESIDUES = 1024
_MOST_STEPS = 2 * _MOST_RESIDUES
"""Nested calls multiply the cases without end. A proof that takes more steps than these fails."""


class Axis(NamedTuple):
    """A variable that runs from 0 up to `extent`."""

    var: Expr
    extent: Size


Ranges: TypeAlias = tuple[Axis, ...]
"""Outermost first: an extent may use the variables before it."""


def _each_rank(size: Size) -> list[Size] | None:
    """The size on each worker along one mesh axis that it depends on."""
    for name in in_order(leaves(size)):
        if name.leaf.kind == "rank":
            return [substitute(size, {name: worker}) for worker in range(name.leaf.workers)]
    return None


@lru_cache(maxsize=1 << 16)
def is_nonnegative(size: Size, ranges: Ranges = ()) -> bool:
    """Eliminates variables from the innermost outwards, each at its worst end."""
    return _Proof(ranges).holds(size)


class _Proof:
    """The cases of one question. It has its own budget, so no answer depends on earlier ones."""

    def __init__(self, ranges: Ranges) -> None:
        self._ranges = ranges
        self._known: dict[Expr, bool] = {}
        self._steps = 0

    def holds(self, size: Size) -> bool:
        if isinstance(size, int):
            return size >= 0
        if size not in self._known:
            self._known[size] = self._may_go_on() and self._prove(size)
        return self._known[size]

    def _may_go_on(self) -> bool:
        self._steps += 1
        return self._steps <= _MOST_STEPS

    def _prove(self, size: Expr) -> bool:
        calls = [atom for atom in atoms(size) if isinstance(atom, Call)]
        if not calls and all(c >= 0 for _, c in size.terms):
            return True
        if sum(call.function in ("min", "max") for call in calls) > _MOST_EXTREMES:
            return False
        if (axis := self._next_axis(size, calls)) is None:
            if (cases := _each_rank(size)) is not None:
                return all(is_nonnegative(case, self._ranges) for case in cases)
            if not calls or any(
                evaluate(size, dict.fromkeys(size.leaves, n)) < 0 for n in _SAMPLES
            ):
                return False
            # Removing a quotient loses its remainder, where a `min` or a `max` loses nothing.
            extreme = next((call for call in calls if call.function in ("min", "max")), calls[0])
            tries = dict.fromkeys((calls[0], extreme))
            return any(self._without_call(size, call) for call in tries) or self._by_residue(size)
        for call in calls:
            if axis.var in of(call).leaves:
                return self._without_call(size, call)
        if (parts := linear_in(size, axis.var)) is None:
            return False
        scale, rest = parts
        if self.holds(scale):
            return self.holds(rest)
        return self.holds(-scale) and self.holds(rest + scale * (axis.extent - 1))

    def _next_axis(self, size: Expr, calls: list[Call]) -> Axis | None:
        """The innermost. But a quotient's bound is exact only beside constants, so one that is
        outside all quotients goes before it, unless another's extent depends on that one.
        """
        axes = [axis for axis in reversed(self._ranges) if axis.var in size.leaves]
        waiting = leaves(*(of(call) for call in calls if call.function == "floordiv"))
        if not axes or axes[0].var not in waiting:
            return axes[0] if axes else None
        waiting |= leaves(*(axis.extent for axis in axes))
        return next((axis for axis in axes if axis.var not in waiting), axes[0])

    def _by_residue(self, size: Size, cases: int = _MOST_RESIDUES) -> bool:
        """Splits a symbol by its remainder, which makes a division of it exact."""
        if (division := _innermost_division(size)) is None:
            return all(isinstance(atom, Leaf) for atom in atoms(size)) and is_nonnegative(size)
        name, divisor = division
        return divisor <= cases and all(
            self._may_go_on()
            and self._by_residue(substitute(size, {name: divisor * name + rest}), cases // divisor)
            for rest in range(divisor)
        )

    def _without_call(self, size: Size, call: Call) -> bool:
        if (parts := linear_in(size, of(call))) is None:
            return False
        (scale, rest), holds = parts, self.holds
        rising = holds(scale)
        if not rising and not holds(-scale):
            return False
        left, right = call.left, call.right
        if call.function in ("min", "max"):
            combine = all if rising == (call.function == "min") else any
            return combine(holds(rest + scale * side) for side in (left, right))
        if not holds(right):
            return False
        if call.function == "mod":
            return holds(rest if rising else rest + scale * (right - 1))
        # With a constant scale, the bound on the quotient is exactly one on its dividend.
        if isinstance(scale, int) and scale != 0:
            whole = rest // abs(scale)
            exact = left + right * whole if rising else right * (whole + 1) - 1 - left
            if isinstance(rest % abs(scale), int):
                return holds(exact)
            # That has a quotient of its own, so it is tried only where the proof then ends.
            is_plain = all(isinstance(atom, Leaf) for atom in atoms(rest) + atoms(left))
            if is_plain and not rising and leaves(rest).isdisjoint(leaves(left)) and holds(exact):
                return True
        if rising:
            return (holds(left) and holds(rest)) or holds(scale * (left - right + 1) + right * rest)
        return holds(scale * left + right * rest)


def _innermost_division(size: Size) -> tuple[Expr, int] | None:
    for atom in atoms(size):
        match atom:
            case Call("floordiv" | "mod", Expr() as left, int(divisor)) if divisor > 1:
                return _innermost_division(left) or (in_order(left.leaves)[0], divisor)
    return None


def point_count(extent: Size, ranges: Ranges = ()) -> Size:
    """How many values an axis takes: none if its extent is negative."""
    return extent if is_nonnegative(extent, ranges) else maximum(extent, 0)


def is_within(index: Size, extent: Size, ranges: Ranges) -> bool:
    return is_nonnegative(index, ranges) and is_nonnegative(extent - 1 - index, ranges)


@lru_cache(maxsize=1 << 16)
def simplify(size: Size, ranges: Ranges) -> Size:
    """Removes the calls that the ranges decide, and rejoins quotients with their remainders."""

    def replace(atom: Atom) -> Size:
        if isinstance(atom, Leaf):
            return of(atom)
        left, right = simplify(atom.left, ranges), simplify(atom.right, ranges)
        if atom.function in ("floordiv", "mod"):
            if is_within(left, right, ranges):
                return left if atom.function == "mod" else 0
        else:
            for low, high in ((left, right), (right, left)):
                if is_nonnegative(high - low, ranges):
                    return low if atom.function == "min" else high
        return FUNCTIONS[atom.function](left, right)

    size = map_atoms(size, replace)
    for atom in atoms(size):
        if isinstance(atom, Call) and atom.function == "mod" and (p := linear_in(size, of(atom))):
            joined = p[1] + p[0] * (atom.left - atom.left // atom.right * atom.right)
            before, after = set(atoms(size)), set(atoms(joined))
            if len(after) < len(before) or after.isdisjoint(atoms(atom.left // atom.right)):
                size = joined
    return size


@lru_cache(maxsize=1 << 12)
def upper_bound(size: Size) -> int | None:
    """A constant that the size never exceeds, on any worker and in any call."""
    if isinstance(size, int):
        return size
    if (cases := _each_rank(size)) is not None:
        bounds = [bound for bound in map(upper_bound, cases) if bound is not None]
        return max(bounds) if len(bounds) == len(cases) else None
    result = 0
    for monomial, c in terms(size):
        if c < 0 and monomial and all(is_nonnegative(of(atom)) for atom in monomial):
            continue
        if monomial:
            bound = _bound_atom(monomial[0]) if c > 0 and len(monomial) == 1 else None
            if bound is None:
                return None
            c *= bound
        result += c
    return result


def _bound_atom(atom: Atom) -> int | None:
    if isinstance(atom, Leaf):
        return None
    left, right = upper_bound(atom.left), upper_bound(atom.right)
    if atom.function == "min":
        return min((bound for bound in (left, right) if bound is not None), default=None)
    if atom.function == "mod":
        return right
    if left is None or right is None:
        return None
    return max(left, right) if atom.function == "max" else max(left, 0) // _least(atom.right)


def _least(divisor: Size) -> int:
    return divisor if isinstance(divisor, int) else 1


@lru_cache(maxsize=1 << 12)
def typical(size: Size) -> int:
    """The size on the first worker with a middling value for each symbol, to compare costs."""
    return evaluate(size, {n: 0 if n.leaf.kind == "rank" else TYPICAL_SIZE for n in leaves(size)})


def typical_points(axes: Ranges) -> int:
    return typical(product(axis.extent for axis in axes))
