"""An executable's steps as calls with their arguments, in the order that one thread makes them.

In that order, each worker of a process runs up to the next collective, then the collective runs.
Native code keeps the order only among the tasks of each worker, and so runs workers side by side.
Nothing can deadlock, nor can processes: each takes its own steps, sends among them, in the one
order that the executable gives to all.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from meshloom.core.executable import Collective, Executable, Launch
from meshloom.core.mesh import STAGE_AXIS
from meshloom.runtime.collectives.backend import Backend, Exchange
from meshloom.runtime.collectives.local import LocalBackend
from meshloom.runtime.execute.bindings import Binding
from meshloom.runtime.execute.checking import Checker
from meshloom.runtime.execute.halos import halo_sends
from meshloom.runtime.execute.loop import Feeds
from meshloom.runtime.faults import blame
from meshloom.runtime.targets.device import POISON, Action, Device
from meshloom.runtime.targets.native.commands import Recording

_Find: TypeAlias = Callable[[Binding, int], Any]


class Task(NamedTuple):
    """`device` is None if the action spans several. `step` is its position in the executable."""

    action: Action | Recording
    device: Device[Any] | None
    worker: int
    name: str
    step: int


def checked(
    tasks: Sequence[Task], executable: Executable, bindings: Mapping[int, Binding]
) -> list[Task]:
    """The tasks in the order of the steps, with memory poisoned as soon as it is dead."""
    checkers = {
        worker: Checker(executable, worker, binding) for worker, binding in bindings.items()
    }
    name, last = "the memory check", len(executable.steps)
    found = [Task(checker.begin, None, w, name, -1) for w, checker in checkers.items()]
    found += [task for task in tasks if task.step < last]
    found += [
        Task(action, bindings[worker].device, worker, name, step)
        for worker, checker in checkers.items()
        for step in range(last)
        for action in checker.after(step)
    ]
    found += [Task(checker.end, None, w, name, last) for w, checker in checkers.items()]
    found += [task for task in tasks if task.step == last]
    return sorted(found, key=lambda task: task.step)


def poisoning_tasks(executable: Executable, bindings: Mapping[int, Binding]) -> Iterator[Task]:
    """A program that reads what another has yet to write then finds no value of an earlier call."""
    given = {port.tensor for port in executable.inputs}
    for worker, binding in bindings.items():
        if (device := binding.device).poisons_scratch:
            results = (binding.buffers[n] for n in binding.loose if n not in given)
            for memory in (binding.arena, *results):
                yield Task(partial(device.fill, memory, POISON), device, worker, "poisoning", -1)


def step_tasks(
    executable: Executable, bindings: Mapping[int, Binding], backend: Backend
) -> Iterator[Task]:
    launches: dict[int, Launch] = {}
    for position, step in enumerate(executable.steps):
        if isinstance(step, Launch):
            launches[position] = step
            continue
        yield from _launch_tasks(executable, launches, bindings)
        launches = {}
        tasks = _halo_tasks if step.kind == "halo_exchange" else _collective_tasks
        yield from tasks(executable, step, position, bindings, backend)
        yield from _zeroing_tasks(executable, step, position, bindings)
    yield from _launch_tasks(executable, launches, bindings)


def _launch_tasks(
    executable: Executable, launches: Mapping[int, Launch], bindings: Mapping[int, Binding]
) -> list[Task]:
    tasks = []
    for worker, binding in bindings.items():
        with blame(worker, "to define a kernel"):
            for position, launch in launches.items():
                if executable.holds(worker, *launch.tensors) and (action := binding.bind(launch)):
                    tasks.append(Task(action, binding.device, worker, launch.kernel.name, position))
    return tasks


def _collective_tasks(
    executable: Executable,
    step: Collective,
    position: int,
    bindings: Mapping[int, Binding],
    backend: Backend,
) -> Iterator[Task]:
    for group in executable.mesh.groups(step.axis):
        ends = ([group[step.root]], [group[step.receiver]]) if step.kind == "send" else (group,) * 2
        sources, targets = (
            {w: bindings[w] for w in end if w in bindings and executable.holds(w, tensor)}
            for end, tensor in zip(ends, (step.source, step.target), strict=True)
        )
        members = sources | targets
        # Shapes agree within a group, so all of its workers skip an empty exchange together.
        if not any(binding.nbytes(step.target) for binding in members.values()):
            continue
        device, *others = dict.fromkeys(binding.device for binding in members.values())
        action = _exchange(backend, step, [*sources.values()], [*targets.values()])
        yield Task(action, None if others else device, min(members), step.kind, position)


def _halo_tasks(
    executable: Executable,
    step: Collective,
    position: int,
    bindings: Mapping[int, Binding],
    backend: Backend,
) -> Iterator[Task]:
    for group in executable.mesh.groups(step.axis):
        here = {w: bindings[w] for w in group if w in bindings and executable.holds(w, step.source)}
        some = next(iter(here.values()), None)
        if some is None or 0 in map(some.value, executable.tensors[step.source].shape[1:]):
            continue
        for sender, receiver, *rows in halo_sends(executable, step, group, some.value):
            sources, targets = ([here[w]] if w in here else [] for w in (sender, receiver))
            if not (members := sources + targets):
                continue
            # A back end has a group for each mesh axis, and one of all workers.
            root, to = (
                (sender, receiver) if "," in step.axis else map(group.index, (sender, receiver))
            )
            send = replace(step, kind="send", root=root, receiver=to)
            device, *others = dict.fromkeys(binding.device for binding in members)
            action = _exchange(backend, send, sources, targets, rows)
            yield Task(action, None if others else device, members[0].worker, step.kind, position)


def _exchange(
    backend: Backend,
    step: Collective,
    sources: Sequence[Binding],
    targets: Sequence[Binding],
    rows: Sequence[slice] = (),
) -> Action | Recording:
    """`rows` are the parts of the source and the target, if not all of them cross."""

    def bound(device: Any, find: _Find) -> Action:
        given = [find(binding, step.source) for binding in sources]
        taken = [find(binding, step.target) for binding in targets]
        if rows:
            given, taken = [each[rows[0]] for each in given], [each[rows[1]] for each in taken]
        axis, peers = None if "," in step.axis else step.axis, (step.root, step.receiver)
        exchange = Exchange(axis, step.reduction or "sum", device, given, taken, *peers)
        return partial(getattr(backend, step.kind), exchange)

    # Any other back end, even a subclass, may do more with the buffers than a recording can hold.
    can_record = type(backend) is LocalBackend
    return _resolved(bound, [*sources, *targets], (step.source, step.target), can_record)


def _resolved(
    bound: Callable[[Any, _Find], Action],
    bindings: Sequence[Binding],
    tensors: Sequence[int],
    can_record: bool = True,
) -> Action | Recording:
    """`bound` gives an action on a device, from the way to find these tensors' buffers on it."""
    device = bindings[0].device
    if device.is_native and can_record:
        workers = sorted({binding.worker for binding in bindings})
        return device.record(workers, lambda recorder: bound(recorder, Binding.span)())
    if any(binding.moves(*tensors) for binding in bindings):
        return lambda: bound(device, _buffer)()
    return bound(device, _buffer)


def _buffer(binding: Binding, tensor: int) -> Any:
    return binding.buffers[tensor]


def _zeroing_tasks(
    executable: Executable, step: Collective, position: int, bindings: Mapping[int, Binding]
) -> Iterator[Task]:
    """A gather or a send gives zeros to the workers that it does not write to."""
    if step.kind not in ("gather", "send"):
        return
    axis = executable.mesh.axes.index(step.axis)
    written = step.root if step.kind == "gather" else step.receiver
    for worker, binding in bindings.items():
        is_left_out = executable.mesh.coordinates(worker)[axis] != written
        if is_left_out and executable.holds(worker, step.target) and binding.nbytes(step.target):
            yield Task(_zero(binding, step.target), binding.device, worker, step.kind, position)


def _zero(binding: Binding, tensor: int) -> Action | Recording:
    def bound(device: Any, find: _Find) -> Action:
        return partial(device.fill, find(binding, tensor), 0)

    return _resolved(bound, [binding], [tensor])


def _copy(binding: Binding, target: int, source: int) -> Action | Recording:
    def bound(device: Any, find: _Find) -> Action:
        return partial(device.copy, find(binding, target), find(binding, source))

    return _resolved(bound, [binding], [target, source])


def feed_tasks(
    executable: Executable, bindings: Mapping[int, Binding], backend: Backend, feeds: Feeds
) -> Iterator[Task]:
    """In a pipeline, a result goes back to each other stage that takes it as an input."""
    last = len(executable.steps)
    for port, source in ((executable.inputs[i], executable.outputs[o].tensor) for i, o in feeds):
        for worker, binding in bindings.items():
            if executable.holds(worker, port.tensor, source):
                copy = _copy(binding, port.tensor, source)
                yield Task(copy, binding.device, worker, f"feeding {port.name}", last)
        givers, takers = (executable.tensors[tensor].stages for tensor in (source, port.tensor))
        for taker in sorted({*takers} - {*givers}):
            send = Collective(
                "send", STAGE_AXIS, source, port.tensor, root=givers[0], receiver=taker
            )
            yield from _collective_tasks(executable, send, last, bindings, backend)
