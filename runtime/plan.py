"""Resolving an executable's steps, for one binding, into calls that have nothing left to decide.

One thread drives all the workers of a process: each runs up to the next collective, then the
collective runs. Nothing waits on another thread, so nothing can deadlock.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from meshloom.core.executable import Collective, Executable, Launch
from meshloom.runtime.collectives.backend import Backend, Exchange
from meshloom.runtime.faults import blame, fault
from meshloom.runtime.targets.device import Action, Device
from meshloom.runtime.worker import Frame


class _Task(NamedTuple):
    """`device` is None if the action spans several."""

    action: Action
    device: Device[Any] | None
    worker: int
    name: str


def plan_stages(
    executable: Executable, frames: Mapping[int, Frame], backend: Backend
) -> list[Action]:
    """The call as a list of stages, each the longest run of work on one device.

    A stage is what a GPU captures as a graph. Where all workers share a device there is only one.
    """
    stages = []
    for device, tasks in groupby(_tasks(executable, frames, backend), lambda task: task.device):
        work = partial(_run, list(tasks))
        stages.append(work if device is None else device.schedule(work))
    return stages


def _run(tasks: Sequence[_Task]) -> None:
    for action, _, worker, name in tasks:
        try:
            action()
        except Exception as error:
            raise fault(worker, f"in {name}", error) from None


def _tasks(
    executable: Executable, frames: Mapping[int, Frame], backend: Backend
) -> Iterator[_Task]:
    launches: list[Launch] = []
    for step in executable.steps:
        if isinstance(step, Launch):
            launches.append(step)
            continue
        yield from _launch_tasks(launches, frames)
        launches = []
        for group in executable.mesh.groups(step.axis):
            members = {worker: frames[worker] for worker in group if worker in frames}
            yield from _collective_tasks(step, members, backend)
    yield from _launch_tasks(launches, frames)


def _launch_tasks(launches: Sequence[Launch], frames: Mapping[int, Frame]) -> list[_Task]:
    tasks = []
    for worker, frame in frames.items():
        with blame(worker, "to define a kernel"):
            for launch in launches:
                if action := frame.bind(launch):
                    tasks.append(_Task(action, frame.device, worker, launch.kernel.name))
    return tasks


def _collective_tasks(
    step: Collective, members: Mapping[int, Frame], backend: Backend
) -> list[_Task]:
    sources = [frame.buffers[step.source] for frame in members.values()]
    targets = [frame.buffers[step.target] for frame in members.values()]
    # Shapes agree within a group, so all of its workers skip an empty exchange together.
    if not members or sources[0].nbytes == 0:
        return []
    device, *others = dict.fromkeys(frame.device for frame in members.values())
    exchange = Exchange(step.axis, step.reduction or "sum", device, sources, targets)
    action = partial(getattr(backend, step.kind), exchange)
    return [_Task(action, None if others else device, min(members), step.kind)]
