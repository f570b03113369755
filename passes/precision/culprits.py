"""Finding few ops to keep in f32, from the errors of programs with only some ops converted."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

Measure: TypeAlias = Callable[[frozenset[int]], float]
"""The program's error when only these candidates may be converted."""

_JOINT = 4
"""Errors that merely add up leave one half of a group at least half of its error."""


class _Group(NamedTuple):
    """Groups sort worst first. The `context` is converted too, where the error needs both."""

    minus_error: float
    size: int
    members: tuple[int, ...]
    context: frozenset[int]


def _worst_first(candidates: Sequence[int], measure: Measure) -> Iterator[int]:
    """Halves the worst group until it is a single op, so harmless groups are never looked into."""

    def group(members: tuple[int, ...], context: frozenset[int]) -> _Group:
        return _Group(-measure(context.union(members)), len(members), members, context)

    groups = [group(tuple(candidates), frozenset())]
    while groups:
        minus_error, size, members, context = heapq.heappop(groups)
        if size <= 1:
            yield from members
            continue
        first, second = group(members[: size // 2], context), group(members[size // 2 :], context)
        if -min(first, second).minus_error < -minus_error / _JOINT:
            second = group(second.members, context.union(first.members))
        heapq.heappush(groups, first)
        heapq.heappush(groups, second)


def fewest_wide(
    candidates: Sequence[int], measure: Measure, tolerance: float
) -> dict[int, float] | None:
    """Each op to keep, with the error that narrowing it alone would give, which is too much.

    Gives None if no choice that was tried meets the tolerance. Keeping `k` of `n` ops takes about
    `2 k log(n / k)` measurements, of which `measure` should remember the repeated ones.
    """
    narrow, kept = frozenset(candidates), list[int]()
    if measure(narrow) > tolerance and measure(frozenset()) > tolerance:
        return None
    culprits = _worst_first(candidates, measure)
    while measure(narrow) > tolerance:
        kept.append(next(culprits))
        narrow -= {kept[-1]}
    # Errors can cancel, so narrowing one op may free another that was needed before.
    count = None
    while count != len(kept):
        count = len(kept)
        for op in kept[::-1]:
            if measure(narrow | {op}) <= tolerance:
                narrow |= {op}
                kept.remove(op)
    return {op: measure(narrow | {op}) for op in sorted(kept)}
