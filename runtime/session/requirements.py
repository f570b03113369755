"""Saying what a program requires of a size, as a bound and not as a formula."""

from bisect import bisect_left
from collections.abc import Mapping

from meshloom.core.sizes import Expr, Size, evaluate, leaves

_NEAR, _FAR = 256, 1 << 40


def in_words(size: Size, values: Mapping[Expr, int]) -> str:
    """`size` must not be negative, and is at these values. A bound is found by bisection, and is
    stated if it also holds for the sizes around it and for those of every magnitude.
    """
    if len(names := list(leaves(size))) == 1:
        name, given = names[0], values[names[0]]

        def holds(n: int) -> bool:
            return evaluate(size, {name: n}) >= 0

        most = bisect_left(range(given), True, key=lambda n: n > 0 and not holds(n)) - 1
        least = bisect_left(range(_FAR), True, given, key=holds)
        near = (n for edge in (most, least, given) for n in range(edge - _NEAR, edge + _NEAR))
        tried = [n for n in (*near, *(3**power for power in range(25))) if n > 0]
        if most >= 0 and holds(most) and all(holds(n) == (n <= most) for n in tried):
            return f"{name} to be at most {most}"
        if all(holds(n) == (n >= least) for n in (0, *tried)):
            return f"{name} to be at least {least}"
        if all(holds(n) == (n != given) for n in tried):
            return f"{name} to be other than {given}"
    return f"{size} >= 0"
