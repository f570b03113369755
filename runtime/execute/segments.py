"""Grouping a plan's tasks into segments, each of which a device can repeat as a whole."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from time import perf_counter
from typing import Any

from meshloom.runtime.execute.tasks import Task
from meshloom.runtime.faults import fault
from meshloom.runtime.targets.device import Action
from meshloom.runtime.targets.native.commands import Recording


def segments_of(tasks: Sequence[Task]) -> list[Action]:
    """Each is the longest run of tasks on one device: a CUDA graph, or a table of native code."""
    return [_segment(group) for group in _groups(tasks)]


def timed_segments(tasks: Sequence[Task]) -> Iterator[list[float]]:
    """Runs the tasks for each item, which is the seconds of each. Their device must be the host."""
    groups = [
        each
        for group in _groups(tasks)
        for each in ([group] if _is_recorded(group[0]) else [[task] for task in group])
    ]
    segments: list[Any] = list(map(_segment, groups))
    while True:
        seconds = []
        for group, segment in zip(groups, segments, strict=True):
            if _is_recorded(group[0]):
                seconds += segment.timed()
            else:
                start = perf_counter()
                segment()
                seconds.append(perf_counter() - start)
        yield seconds


def _is_recorded(task: Task) -> bool:
    return isinstance(task.action, Recording)


def _groups(tasks: Sequence[Task]) -> list[list[Task]]:
    return [list(group) for _, group in groupby(tasks, lambda t: (t.device, _is_recorded(t)))]


def _segment(tasks: list[Task]) -> Action:
    device = tasks[0].device
    if device is None:
        return partial(_run, tasks)
    if recordings := [task.action for task in tasks if isinstance(task.action, Recording)]:
        return device.replay(recordings)
    return device.schedule(partial(_run, tasks))


def _run(tasks: Sequence[Task]) -> None:
    for task in tasks:
        assert callable(task.action)
        try:
            task.action()
        except Exception as error:
            raise fault(task.worker, f"in {task.name}", error) from None
