"""Timing several systems in turns, so that a busy spell of the machine slows them all."""

import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeAlias

Turn: TypeAlias = Callable[[], float]
"""Runs a system for a while, and gives the seconds that one unit of its work took."""

_TURN_SECONDS = 0.08
_ROW_SECONDS = 6
# Thread pools spin for a while after their last job, on the cores that the next system needs.
_PAUSE_SECONDS = 0.03


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _median_call(call: Callable[[], object]) -> float:
    end, times = time.perf_counter() + _TURN_SECONDS, [seconds(call)]
    while time.perf_counter() < end:
        times.append(seconds(call))
    return statistics.median(times)


def repeated(call: Callable[[], object]) -> Turn:
    return partial(_median_call, call)


def best_turns(turns: Mapping[str, Turn], rounds: int) -> dict[str, float]:
    """Each system's best time. Slow work stops after two rounds, and very slow work after one."""
    start, times = time.perf_counter(), {system: list[float]() for system in turns}
    for done in range(1, rounds + 1):
        for system, turn in turns.items():
            time.sleep(_PAUSE_SECONDS)
            times[system].append(turn())
        if time.perf_counter() - start > _ROW_SECONDS * (5 if done == 1 else 1):
            break
    return {system: min(each) for system, each in times.items()}
