"""Whether a kernel's indices pass 32 bits."""

import math
from collections.abc import Iterator

from meshloom.core.bounds import Ranges
from meshloom.core.executable import MAX_NARROW_INDEX
from meshloom.core.sizes import Atom, Leaf, Size, of, product, terms
from meshloom.dialects.tir.kernel import Block, Kernel, statements
from meshloom.dialects.tir.terms import sizes_in


def needs_wide_indices(kernel: Kernel) -> bool:
    """Symbols count as 1. A call whose sizes make a 32-bit kernel's tensor too large is refused."""
    return any(_Magnitudes(ranges).overflows(size) for size, ranges in _indices(kernel))


def _indices(kernel: Kernel) -> Iterator[tuple[Size, Ranges]]:
    for buffer in kernel.parameters:
        yield product(buffer.shape), ()
    for statement, ranges in statements(kernel.body):
        if isinstance(statement, Block):
            ranges += statement.axes
            yield from ((axis.extent, ranges) for axis in ranges)
            for access in (*statement.reads, statement.target):
                yield from ((size, ranges) for size in sizes_in(access.index))


class _Magnitudes:
    def __init__(self, ranges: Ranges) -> None:
        self._extents = dict(ranges)
        self._peak = 0

    def overflows(self, size: Size) -> bool:
        self._of(size)
        return self._peak > MAX_NARROW_INDEX

    def _of(self, size: Size) -> int:
        """A bound on the size's magnitude, and on that of each partial sum."""
        bound = sum(abs(c) * math.prod(map(self._of_atom, atoms)) for atoms, c in terms(size))
        self._peak = max(self._peak, bound)
        return bound

    def _of_atom(self, atom: Atom) -> int:
        if isinstance(atom, Leaf):
            if atom.kind == "var":
                return max(self._of(self._extents[of(atom)]) - 1, 0)
            return atom.workers - 1 if atom.kind == "rank" else 1
        left, right = self._of(atom.left), self._of(atom.right)
        if atom.function == "floordiv":
            return left // abs(atom.right) if isinstance(atom.right, int) else left
        return {"mod": right, "min": min(left, right), "max": max(left, right)}[atom.function]
