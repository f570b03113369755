"""What an imported graph assumes about its symbols."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from meshloom.core.bounds import Axis, Ranges, is_nonnegative, simplify
from meshloom.core.errors import ModelError
from meshloom.core.sizes import (
    Expr,
    Size,
    evaluate,
    leaves,
    linear_in,
    maximum,
    minimum,
    substitute,
)


class Assumptions:
    """Sizes that must be non-negative in every call. All hold for the `example` values.

    Only the bounds among the initial `facts` are used in proofs, so a size simplifies to the same
    form wherever it stands in the graph.
    """

    def __init__(self, example: Mapping[Expr, int], facts: Iterable[Size]) -> None:
        self._example = example
        self.steps: Ranges = ()
        least, most, others = dict.fromkeys(example, 0), dict[Expr, int](), []
        for fact in facts:
            name = next(iter(leaves(fact)), None)
            if name is not None and isinstance(low := name - fact, int):
                least[name] = max(least[name], low)
            elif name is not None and isinstance(high := name + fact, int):
                most[name] = min(most.get(name, high), high)
            else:
                others.append(fact)
        # The prover knows that a symbol is non-negative, so each is counted from its least value.
        self._shift = {name: name + low for name, low in least.items()}
        self._unshift = {name: name - low for name, low in least.items()}
        self._ranges = tuple(Axis(name, high - least[name] + 1) for name, high in most.items())
        self.requirements: list[Size] = [
            *(name - low for name, low in least.items() if low),
            *(high - name for name, high in most.items()),
        ]
        for fact in others:
            self.require(fact)

    @contextmanager
    def stepping(self, axes: Ranges) -> Iterator[None]:
        """Inside, a size may depend on the steps of a loop. The example is the first step."""
        saved = self.steps, self._ranges
        self.steps += axes
        self._ranges += tuple(Axis(a.var, substitute(a.extent, self._shift)) for a in axes)
        try:
            yield
        finally:
            self.steps, self._ranges = saved

    def example(self, size: Size) -> int:
        return evaluate(substitute(size, {axis.var: 0 for axis in self.steps}), self._example)

    def simplify(self, size: Size) -> Size:
        return substitute(simplify(substitute(size, self._shift), self._ranges), self._unshift)

    def proves(self, size: Size) -> bool:
        """Whether it is non-negative in every call."""
        return is_nonnegative(substitute(size, self._shift), self._ranges)

    def require(self, size: Size) -> None:
        """Makes every call check that `size` is non-negative, unless that can be proved."""
        size = self.simplify(size)
        if self.proves(size):
            return
        for axis in reversed(self.steps):
            size = self.simplify(_in_each_step(size, axis))
        if self.steps and self.proves(size):
            return
        if self.example(size) < 0:
            raise ModelError(f"it needs {size} >= 0, which is false for the example inputs")
        size = _as_bound(size)
        if size not in self.requirements:
            self.requirements.append(size)

    def require_equal(self, left: Size, right: Size) -> None:
        self.require(left - right)
        self.require(right - left)

    def is_negative(self, size: Size) -> bool:
        """Answers for the example, and requires the same answer of every call."""
        negative = self.example(size) < 0
        self.require(-1 - size if negative else size)
        return negative


def _in_each_step(size: Size, axis: Axis) -> Size:
    """A size that is non-negative if this one is in each step, of which there may be none."""
    parts = linear_in(size, axis.var)
    if parts is None or axis.var in leaves(*parts):
        raise ModelError(f"it needs {size} >= 0 in each step, which cannot be checked")
    least = minimum(parts[1], substitute(size, {axis.var: axis.extent - 1}))
    return maximum(least, -axis.extent)


def _as_bound(size: Size) -> Size:
    """`n - 1` for a size that is non-negative exactly when `n` is not 0: it reads better."""
    name, *others = leaves(size)
    if others or evaluate(size, {name: 0}) >= 0:
        return size
    return name - 1 if is_nonnegative(substitute(size, {name: name + 1})) else size
