"""Naming the places where a schedule has several tilings, so that a search can pick among them."""

import hashlib
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from meshloom.core.targets import Target
from meshloom.dialects.tir.kernel import Kernel
from meshloom.dialects.tir.writer import write_kernel
from meshloom.passes.schedule.launches import Conditions
from meshloom.passes.schedule.scheduler import schedule


class Choice(NamedTuple):
    """One of that many `tilings`, for the launches that are made under `conditions`."""

    conditions: Conditions
    tilings: int


class Scheduled(NamedTuple):
    kernel: Kernel
    choices: tuple[Choice, ...]


@lru_cache(maxsize=1 << 12)
def _digest(kernel: Kernel, target: Target) -> str:
    text = f"{target.hardware}\n{write_kernel('kernel', kernel.anonymous)}"
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def choice_name(kernel: Kernel, target: Target, position: int) -> str:
    """The same in every process, and for every kernel that differs only in its names."""
    return f"{_digest(kernel, target)}.{position}"


@lru_cache(maxsize=1 << 12)
def _scheduled(kernel: Kernel, target: Target, picks: tuple[int, ...]) -> Scheduled:
    choices: list[Choice] = []

    def choose(conditions: Conditions, count: int) -> int:
        choices.append(Choice(conditions, count))
        pick = picks[len(choices) - 1] if picks else 0
        return pick if 0 <= pick < count else 0

    return Scheduled(schedule(kernel, target, choose), tuple(choices))


def scheduled(kernel: Kernel, target: Target, tuned: Mapping[str, int]) -> Scheduled:
    """`tuned` picks a tiling for some choices, by name. The others take their default."""
    default = _scheduled(kernel, target, ())
    positions = range(len(default.choices)) if tuned else ()
    picks = tuple(tuned.get(choice_name(kernel, target, position), 0) for position in positions)
    return _scheduled(kernel, target, picks) if any(picks) else default
