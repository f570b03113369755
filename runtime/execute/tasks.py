"""An executable's steps as calls with their arguments, in the order that one thread makes them.

One thread drives all the workers of a process: each runs up to the next collective, then the
collective runs. Nothing waits on another thread, so nothing can deadlock. Nor can processes:
each takes its own steps, sends among them, in the one order that the executable gives to all.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from meshloom.core.executable import Collective, Executable, Launch
from meshloom.core.mesh import STAGE_AXIS
from meshloom.runtime.collectives.backend import Backend, Exchange
from meshloom.runtime.execute.checking import Checker
from meshloom.runtime.execute.frame import Frame
from meshloom.runtime.execute.loop import Feeds
from meshloom.runtime.faults import blame, fault
from meshloom.runtime.targets.device import Action, Device


class Task(NamedTuple):
    """`device` is None if the action spans several. `step` is its position in the executable."""

    action: Action
    device: Device[Any] | None
    worker: int
    name: str
    step: int


def checked(
    tasks: Sequence[Task], executable: Executable, frames: Mapping[int, Frame]
) -> list[Task]:
    """The tasks in the order of the steps, with memory poisoned as soon as it is dead."""
    checkers = {worker: Checker(executable, worker, frame) for worker, frame in frames.items()}
    name, last = "the memory check", len(executable.steps)
    found = [Task(checker.begin, None, w, name, -1) for w, checker in checkers.items()]
    found += [task for task in tasks if task.step < last]
    found += [
        Task(action, frames[worker].device, worker, name, step)
        for worker, checker in checkers.items()
        for step in range(last)
        for action in checker.after(step)
    ]
    found += [Task(checker.end, None, w, name, last) for w, checker in checkers.items()]
    found += [task for task in tasks if task.step == last]
    return sorted(found, key=lambda task: task.step)


def stretches_of(tasks: Sequence[Task]) -> list[Action]:
    stretches = []
    for device, group in groupby(tasks, lambda task: task.device):
        work = partial(_run, list(group))
        stretches.append(work if device is None else device.schedule(work))
    return stretches


def _run(tasks: Sequence[Task]) -> None:
    for task in tasks:
        try:
            task.action()
        except Exception as error:
            raise fault(task.worker, f"in {task.name}", error) from None


def step_tasks(
    executable: Executable, frames: Mapping[int, Frame], backend: Backend
) -> Iterator[Task]:
    launches: dict[int, Launch] = {}
    for position, step in enumerate(executable.steps):
        if isinstance(step, Launch):
            launches[position] = step
            continue
        yield from _launch_tasks(executable, launches, frames)
        launches = {}
        yield from _collective_tasks(executable, step, position, frames, backend)
        yield from _zeroing_tasks(executable, step, position, frames)
    yield from _launch_tasks(executable, launches, frames)


def _launch_tasks(
    executable: Executable, launches: Mapping[int, Launch], frames: Mapping[int, Frame]
) -> list[Task]:
    tasks = []
    for worker, frame in frames.items():
        with blame(worker, "to define a kernel"):
            for position, launch in launches.items():
                if executable.holds(worker, *launch.tensors) and (action := frame.bind(launch)):
                    tasks.append(Task(action, frame.device, worker, launch.kernel.name, position))
    return tasks


def _collective_tasks(
    executable: Executable,
    step: Collective,
    position: int,
    frames: Mapping[int, Frame],
    backend: Backend,
) -> Iterator[Task]:
    for group in executable.mesh.groups(step.axis):
        ends = ([group[step.root]], [group[step.receiver]]) if step.kind == "send" else (group,) * 2
        sources, targets = (
            {w: frames[w] for w in end if w in frames and executable.holds(w, tensor)}
            for end, tensor in zip(ends, (step.source, step.target), strict=True)
        )
        members = sources | targets
        # Shapes agree within a group, so all of its workers skip an empty exchange together.
        if not any(frame.nbytes(step.target) for frame in members.values()):
            continue
        device, *others = dict.fromkeys(frame.device for frame in members.values())
        action = _exchange(backend, step, [*sources.values()], [*targets.values()])
        yield Task(action, None if others else device, min(members), step.kind, position)


def _exchange(
    backend: Backend, step: Collective, sources: Sequence[Frame], targets: Sequence[Frame]
) -> Action:
    def bound() -> Action:
        given = [frame.buffers[step.source] for frame in sources]
        taken = [frame.buffers[step.target] for frame in targets]
        device, peers = (*sources, *targets)[0].device, (step.root, step.receiver)
        exchange = Exchange(step.axis, step.reduction or "sum", device, given, taken, *peers)
        return partial(getattr(backend, step.kind), exchange)

    moves = any(frame.moves(step.source, step.target) for frame in (*sources, *targets))
    return (lambda: bound()()) if moves else bound()


def _zeroing_tasks(
    executable: Executable, step: Collective, position: int, frames: Mapping[int, Frame]
) -> Iterator[Task]:
    """A gather or a send gives zeros to the workers that it does not write to."""
    if step.kind not in ("gather", "send"):
        return
    axis = executable.mesh.axes.index(step.axis)
    written = step.root if step.kind == "gather" else step.receiver
    for worker, frame in frames.items():
        is_left_out = executable.mesh.coordinates(worker)[axis] != written
        if is_left_out and executable.holds(worker, step.target) and frame.nbytes(step.target):
            yield Task(
                partial(_zero, frame, step.target), frame.device, worker, step.kind, position
            )


def _zero(frame: Frame, tensor: int) -> None:
    frame.device.fill(frame.buffers[tensor], 0)


def _copy(frame: Frame, target: int, source: int) -> None:
    frame.device.copy(frame.buffers[target], frame.buffers[source])


def feed_tasks(
    executable: Executable, frames: Mapping[int, Frame], backend: Backend, feeds: Feeds
) -> Iterator[Task]:
    """In a pipeline, a result goes back to each other stage that takes it as an input."""
    last = len(executable.steps)
    for port, source in ((executable.inputs[i], executable.outputs[o].tensor) for i, o in feeds):
        for worker, frame in frames.items():
            if executable.holds(worker, port.tensor, source):
                copy = partial(_copy, frame, port.tensor, source)
                yield Task(copy, frame.device, worker, f"feeding {port.name}", last)
        givers, takers = (executable.tensors[tensor].stages for tensor in (source, port.tensor))
        for taker in sorted({*takers} - {*givers}):
            send = Collective(
                "send", STAGE_AXIS, source, port.tensor, root=givers[0], receiver=taker
            )
            yield from _collective_tasks(executable, send, last, frames, backend)
