"""The workers' side of references: values that are made, copied and exchanged on request.

Each function is the method of a `Request`. A value always owns its memory, so that workers which
share a process behave as if they did not.
"""

import copy
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextvars import copy_context
from typing import Any, NamedTuple

import numpy as np

from meshloom.core.dtypes import DType
from meshloom.core.errors import ExecutionError
from meshloom.runtime.arrays import Array, to_numpy
from meshloom.runtime.collectives.backend import Exchange
from meshloom.runtime.execute.host import Host
from meshloom.runtime.faults import blame
from meshloom.runtime.session.functions import CURRENT_WORKER, WorkerInfo
from meshloom.runtime.session.requests import Replies
from meshloom.runtime.targets.device import Device


class Form(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


class Held(NamedTuple):
    """Among a function's arguments, stands for each worker's own value."""

    handle: int


class Transfer(NamedTuple):
    """A collective on values. `forms` has the source's and the target's for each who takes part,
    with the shapes that `Collective` gives. `shapes` has the result's for each who keeps one.
    """

    kind: str
    axis: str | None
    reduction: str
    root: int
    receiver: int
    forms: Mapping[int, tuple[Form, Form]]
    shapes: Mapping[int, tuple[int, ...]]


def form_of(value: object) -> Form | None:
    """None for anything but a dense array or tensor of an element type that devices hold."""
    given: Any = value
    is_tensor = str(getattr(value, "layout", None)) == "torch.strided"
    if not (is_tensor or type(value) is np.ndarray or isinstance(value, np.generic)):
        return None
    dtype = DType.named(str(given.dtype))
    return dtype and Form(tuple(given.shape), dtype)


def _own(device: Device[Any], value: Any) -> Any:
    if (form := form_of(value)) is None:
        return value
    buffer = device.zeros(*form)
    if hasattr(value, "detach") and not device.shares_host_memory:
        device.copy(buffer, value.detach())
    else:
        device.write(buffer, to_numpy(value))
    return buffer


def _each(host: Host, activity: str, make: Callable[[int, Device[Any]], Any]) -> dict[int, Any]:
    made = {}
    for worker, device in host.devices.items():
        with blame(worker, activity):
            device.resume()
            made[worker] = make(worker, device)
    return made


def empty(host: Host, handle: int, form: Form) -> None:
    host.held[handle] = _each(host, "to allocate a tensor", lambda _, device: device.zeros(*form))


def place(host: Host, handle: int, arrays: Mapping[int, Array]) -> None:
    host.held[handle] = _each(
        host, "to take a tensor", lambda worker, device: _own(device, arrays.get(worker))
    )


def write(host: Host, handle: int, arrays: Mapping[int, Array]) -> None:
    for worker, array in arrays.items():
        with blame(worker, "to take a tensor"):
            host.devices[worker].resume()
            host.devices[worker].write(host.held[handle][worker], array)


def read(host: Host, handle: int, worker: int, is_tensor: bool) -> Replies:
    if worker not in host.devices:
        return {}
    device, value = host.devices[worker], host.held[handle][worker]
    with blame(worker, "to copy a value"):
        device.resume()
        return {worker: device.read(value) if is_tensor else copy.deepcopy(value)}


def define(host: Host, handle: int, function: Callable[..., Any]) -> None:
    host.held[handle] = function


def call(
    host: Host,
    handle: int,
    name: str,
    function: int,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Replies:
    """Gives the form of each result."""
    membership = host.membership

    def on(worker: int, device: Device[Any]) -> Any:
        def given(argument: Any) -> Any:
            if not isinstance(argument, Held):
                return copy.deepcopy(argument)
            # A view, so that a function cannot change the shape that the controller knows.
            value = host.held[argument.handle][worker]
            return value[...] if form_of(value) else value

        CURRENT_WORKER.set(WorkerInfo(worker, membership.mesh, membership.gpus[worker]))
        positional, named = [*map(given, args)], {k: given(v) for k, v in kwargs.items()}
        try:
            with device.selected():
                result = host.held[function](*positional, **named)
        except Exception as error:
            trace = "".join(traceback.format_exception(error)).rstrip()
            raise ExecutionError(f'worker {worker} failed in "{name}":\n{trace}') from None
        return _own(device, result)

    results = host.held[handle] = copy_context().run(_each, host, f'in "{name}"', on)
    return {worker: form_of(result) for worker, result in results.items()}


def exchange(host: Host, handle: int, source: int, transfer: Transfer) -> None:
    results: dict[int, Any] = dict.fromkeys(host.devices)
    for group in host.membership.groups(transfer.axis):
        if members := [w for w in group if w in host.devices and w in transfer.forms]:
            with blame(members[0], f"in {transfer.kind}"):
                results |= _in_group(host, host.held[source], transfer, group, members)
    host.held[handle] = results


def _in_group(
    host: Host,
    values: Mapping[int, Any],
    transfer: Transfer,
    group: Sequence[int],
    members: Sequence[int],
) -> dict[int, Any]:
    (given, taken), kind = transfer.forms[members[0]], transfer.kind
    root, receiver = group[transfer.root], group[transfer.receiver]
    # A mean is a sum, which must not overflow a 16-bit type before it is divided.
    is_mean = transfer.reduction == "mean"
    dtype = given.dtype.wide if is_mean else given.dtype
    sources, targets = {}, {}
    for worker in members:
        device = host.devices[worker]
        device.resume()
        if kind in ("broadcast", "scatter") and worker != root:
            sources[worker] = device.zeros(given.shape, dtype)
        elif kind != "send" or worker == root:
            sources[worker] = _converted(device, values[worker].reshape(given.shape), dtype)
        if kind != "send" or worker == receiver:
            targets[worker] = device.zeros(taken.shape, dtype)
    if 0 not in given.shape:
        reduction, device = "sum" if is_mean else transfer.reduction, host.devices[members[0]]
        buffers, peers = (
            ([*sources.values()], [*targets.values()]),
            (transfer.root, transfer.receiver),
        )
        with device.selected():
            getattr(host.backend, kind)(
                Exchange(transfer.axis, reduction, device, *buffers, *peers)
            )
    results = {}
    for worker in targets.keys() & transfer.shapes.keys():
        if is_mean:
            targets[worker] /= len(group)
        result = _converted(host.devices[worker], targets[worker], given.dtype)
        results[worker] = result.reshape(transfer.shapes[worker])
    return results


def _converted(device: Device[Any], buffer: Any, dtype: DType) -> Any:
    if DType.named(str(buffer.dtype)) is dtype:
        return buffer
    converted = device.zeros(tuple(buffer.shape), dtype)
    device.copy(converted, buffer)
    return converted
