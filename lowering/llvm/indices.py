"""Sizes and indices as LLVM values."""

from collections.abc import Sequence
from functools import partial, reduce

from meshloom.core.bounds import is_nonnegative
from meshloom.core.sizes import Atom, Expr, Leaf, Size, of, substitute, terms, var
from meshloom.dialects.tir.lanes import LANE, lane_steps, strided
from meshloom.lowering.llvm.builder import Builder, Value, constant, integers
from meshloom.lowering.llvm.scalars import floor_divide

_FAR = 1 << 20
"""Lanes that are closer together than this are compared in 32 bits."""


class Indices:
    """`names` has the value of each symbol, rank and variable in scope."""

    def __init__(self, builder: Builder, names: dict[Expr, Value]) -> None:
        self.b, self.names = builder, names

    def named(self, value: Value) -> Size:
        """A variable that stands for the value, which must not be negative."""
        if value.number is not None:
            return int(value.number)
        self.names[name := var(value.text)] = value
        return name

    def summands(self, size: Size) -> list[Value]:
        """Those of outer loops come first, so that their sum leaves the inner loops. The constant
        comes last, where it folds into an address.
        """
        found = [self._product(monomial, c) for monomial, c in terms(size)]
        return sorted(found, key=lambda value: (value.number is not None, value.depth))

    def scalar(self, size: Size) -> Value:
        return reduce(partial(self.b.binary, "add"), self.summands(size))

    def _product(self, monomial: Sequence[Atom], coefficient: int) -> Value:
        factors = [constant(coefficient, "i64")] * (coefficient != 1 or not monomial)
        factors += sorted(map(self._atom, monomial), key=lambda value: value.depth)
        return reduce(partial(self.b.binary, "mul"), factors)

    def _atom(self, atom: Atom) -> Value:
        if isinstance(atom, Leaf):
            return self.names[of(atom)]
        b, left, right = self.b, self.scalar(atom.left), self.scalar(atom.right)
        if atom.function in ("min", "max"):
            return b.intrinsic(f"s{atom.function}", left, right)
        is_quotient = atom.function == "floordiv"
        if is_nonnegative(atom.right):
            # So a remainder by zero is zero, as the proofs of bounds take it to be.
            right = right if right.number else b.intrinsic("umax", right, 1)
            if is_nonnegative(atom.left):
                return b.binary("udiv" if is_quotient else "urem", left, right)
        quotient = floor_divide(b, left, right)
        return quotient if is_quotient else b.binary("sub", left, b.binary("mul", quotient, right))

    def vector(self, size: Size, lanes: int) -> Value:
        """Its value in each lane, or a scalar if they all agree."""
        if (found := strided(size, lanes)) is None:
            if pattern := lane_steps(size, lanes):
                return self.b.binary("add", integers(pattern[1], "i64"), self.scalar(pattern[0]))
            each = (substitute(size, {LANE: lane}) for lane in range(lanes))
            return self.b.vector_of(list(map(self.scalar, each)))
        if found.stride == 0:
            return self.scalar(found.start)
        steps = self.b.binary("mul", integers(range(lanes), "i64"), self.scalar(found.stride))
        return self.b.binary("add", steps, self.scalar(found.start))

    def is_below(self, size: Size, limit: Size | Value, lanes: int) -> Value:
        """`size < limit`, in each lane. A limit that is a value is a scalar."""
        if not isinstance(limit, Value):
            size, limit = size - limit, constant(0, "i64")
        b, (start, steps) = self.b, lane_steps(size, lanes) or (0, ())
        if not 0 < max(map(abs, steps), default=0) < _FAR * (lanes - 1):
            return b.compare("slt", self.vector(size, lanes), limit)
        if limit.number != 0:
            limit = self._clamped(limit, 1 << 62)
        # With the constant among the steps, the vectors of a tile share one broadcast.
        near = dict(terms(start)).get((), 0)
        near *= abs(near) < _FAR
        room = b.binary("sub", limit, self.scalar(start - near))
        room = self._clamped(room, _FAR * (lanes + 1))
        places = integers([near + step for step in steps], "i32")
        return b.compare("slt", places, b.convert("trunc", room, "i32"))

    def _clamped(self, value: Value, bound: int) -> Value:
        return self.b.intrinsic("smax", self.b.intrinsic("smin", value, bound), -bound)
