"""Timing each step inside a whole call. Alone, a kernel would find its weights in the caches."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby, islice
from statistics import median
from typing import TypeAlias

from meshloom.core.executable import Executable, Launch
from meshloom.runtime.execute.plan import Plan
from meshloom.runtime.execute.segments import segments_of, timed_segments
from meshloom.runtime.execute.tasks import Task
from meshloom.runtime.targets.device import Activity

Times: TypeAlias = list[float | None]
"""The seconds of each of an executable's steps, or None for one that is skipped."""

_WARM_RUNS = 2
"""A GPU runs a plan eagerly at first, and captures it the second time."""


def time_by_marks(executable: Executable, plan: Plan, worker: int, runs: int) -> Times:
    """The worker's median seconds for each step, by reading a clock between tasks.

    Native code reads it itself, inside the call.
    """
    device, clock = plan.bindings[worker].device, plan.bindings[worker].device.clock()
    if device.is_native:
        laps = islice(timed_segments(plan.tasks), _WARM_RUNS, _WARM_RUNS + runs)
        return _medians(executable, worker, plan.tasks, list(laps))
    marks = [
        Task(partial(clock.mark, n), device, worker, "reading the clock", -1)
        for n in range(len(plan.tasks) + 1)
    ]
    pairs = zip(plan.tasks, marks[1:], strict=True)
    segments, found = segments_of([marks[0], *(task for pair in pairs for task in pair)]), []
    for _ in range(_WARM_RUNS + runs):
        for segment in segments:
            segment()
        device.synchronize()
        found.append([clock.between(n, n + 1) for n in range(len(plan.tasks))])
    return _medians(executable, worker, plan.tasks, found[_WARM_RUNS:])


def time_by_trace(executable: Executable, plan: Plan, worker: int, runs: int) -> Times | None:
    """The same from a GPU's own record, or None if that is incomplete.

    A mark in a graph takes about as long as a small kernel, and keeps the next from starting early.
    """
    device = plan.bindings[worker].device

    def repeat(count: int) -> None:
        for _ in range(count):
            plan.start()
        device.synchronize()

    repeat(_WARM_RUNS)
    # A trace may miss its first kernels, so one more run goes before those that count.
    activities = device.trace(partial(repeat, 1 + runs))
    tasks = [task for task in plan.tasks if task.device in (device, None)]
    names = [t.name if isinstance(executable.steps[t.step], Launch) else None for t in tasks]
    found = attribute(names, activities, runs)
    return None if found is None else _medians(executable, worker, tasks, found)


def attribute(
    names: Sequence[str | None], activities: Sequence[Activity], runs: int
) -> list[list[float]] | None:
    """The seconds of each task in the last `runs` runs. A kernel has a name, a collective none.

    A task lasts from the end of the one before it, so gaps count, and overlaps count once.
    Collectives in a row share equally what happens between the kernels around them.
    """
    remaining, backwards = sorted(activities, key=lambda each: each.start), [*names][::-1] * runs
    kernels, spans = set(names), list[tuple[float, float]]()
    for name, group in groupby(backwards):
        if name is None:
            spans += _shares(_take_until(remaining, kernels), len(list(group)))
            continue
        for _ in group:
            _take_until(remaining, kernels)
            if not remaining or remaining[-1].name != name:
                return None
            spans.append(remaining.pop()[1:])
    if len(spans) < len(backwards) or (names and not any(names)):
        return None
    spans.reverse()
    return [_laps(spans[run * len(names) : (run + 1) * len(names)]) for run in range(runs)]


def _take_until(activities: list[Activity], names: set[str | None]) -> list[Activity]:
    """Removes what follows the last activity with one of these names."""
    taken = []
    while activities and activities[-1].name not in names:
        taken.append(activities.pop())
    return taken


def _shares(activities: Sequence[Activity], count: int) -> list[tuple[float, float]]:
    """Equal parts of the time that they span, the last first."""
    if not activities:
        return []
    start, end = min(each.start for each in activities), max(each.end for each in activities)
    part = (end - start) / count
    return [(end - (n + 1) * part, end - n * part) for n in range(count)]


def _laps(spans: Sequence[tuple[float, float]]) -> list[float]:
    laps, clock = [], spans[0][0] if spans else 0.0
    for _, end in spans:
        laps.append(max(0.0, end - clock))
        clock = max(clock, end)
    return laps


def _medians(
    executable: Executable, worker: int, tasks: Sequence[Task], runs: Sequence[Sequence[float]]
) -> Times:
    seconds: Times = [None] * len(executable.steps)
    for position, task in enumerate(tasks):
        if task.worker == worker:
            earlier = seconds[task.step] or 0.0
            seconds[task.step] = earlier + median(run[position] for run in runs)
    return seconds
