"""What a session does with values that stay on its workers.

Arguments are checked here, before any worker hears of them, so a refusal leaves all as it was.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from meshloom.core.dtypes import DType
from meshloom.core.errors import ExecutionError
from meshloom.runtime.arrays import Array, dtype_of, to_numpy
from meshloom.runtime.collectives.backend import groups_along
from meshloom.runtime.collectives.transfers import check_coordinate, plan_transfer
from meshloom.runtime.session import values
from meshloom.runtime.session.controller import Controller
from meshloom.runtime.session.functions import FUNCTIONS
from meshloom.runtime.session.options import is_count
from meshloom.runtime.session.references import Handle, Reference
from meshloom.runtime.session.requests import ByWorker, Request
from meshloom.runtime.session.values import Form, Held


class Operations:
    """Collectives run in each group of workers that differ only along `axis`, or without one among
    all workers. They give a new reference, and cut and join along the first dimension. A `root`,
    `sender` or `receiver` is a position in the group.
    """

    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._defined: dict[str, tuple[Callable[..., Any], Handle]] = {}
        self._sent: dict[tuple[str | None, int, int], deque[Reference]] = defaultdict(deque)

    def empty(self, shape: Sequence[int] | int, dtype: Any = "f32") -> Reference:
        """A tensor on each worker. It starts as zeros."""
        form = Form(_shape(shape), _dtype(dtype))
        return self._make(values.empty, form, forms=[form] * self._controller.mesh.size)

    def send_to_workers(self, tensors: Sequence[Any]) -> Reference:
        """Gives each worker its own tensor. Their shapes may differ."""
        count = self._controller.mesh.size
        if not isinstance(tensors, list | tuple) or len(tensors) != count:
            found = len(tensors) if isinstance(tensors, list | tuple) else type(tensors).__name__
            raise ExecutionError(
                f"send_to_workers: `tensors` must be a list of {count}, one for each worker, not "
                f"{found}; `scatter` cuts one tensor among the workers"
            )
        return self._place(dict(enumerate(map(_array, tensors))))

    def copy_to_worker(self, target: Reference, worker: int, tensor: Any) -> None:
        """Overwrites one worker's tensor with another of the same shape and type."""
        handle, array = self._number("copy_to_worker", target), _array(tensor)
        check_coordinate("copy_to_worker", "worker", worker, len(target.forms))
        if (form := _form(array)) != (held := target.forms[worker]):
            raise ExecutionError(
                f"copy_to_worker: `tensor` is {form}, but worker {worker} holds {held or 'none'}"
            )
        self._controller.ask(Request(values.write, (handle, ByWorker({int(worker): array}))))

    def copy_from_worker(self, source: Reference, worker: int) -> Any:
        """A copy of one worker's value. A tensor comes as a NumPy array."""
        handle = self._number("copy_from_worker", source)
        check_coordinate("copy_from_worker", "worker", worker, len(source.forms))
        arguments = handle, int(worker), source.forms[worker] is not None
        return self._controller.ask(Request(values.read, arguments))[worker]

    def call_function(self, name: str, /, *args: Any, **kwargs: Any) -> Reference:
        """Calls a registered function on every worker, and leaves the results there.

        For a reference it gets the worker's own value, and for any other argument a copy.
        """
        function, controller = FUNCTIONS[name], self._controller

        def sent(argument: Any) -> Any:
            return Held(self._number(name, argument)) if type(argument) is Reference else argument

        arguments = [*map(sent, args)], {key: sent(each) for key, each in kwargs.items()}
        with controller.turn():
            if name not in self._defined or self._defined[name][0] is not function:
                handle = Handle(controller)
                controller.ask(Request(values.define, (handle.number, function), slow=True))
                self._defined[name] = function, handle
            return self._make(values.call, name, self._defined[name][1].number, *arguments)

    def all_reduce(
        self, source: Reference, reduction: str = "sum", *, axis: str | None = None
    ) -> Reference:
        """`reduction` is "sum", "prod", "min", "max" or "mean"."""
        return self._exchange("all_reduce", source, axis, reduction)

    def all_gather(self, source: Reference, *, axis: str | None = None) -> Reference:
        return self._exchange("all_gather", source, axis)

    def reduce_scatter(
        self, source: Reference, reduction: str = "sum", *, axis: str | None = None
    ) -> Reference:
        return self._exchange("reduce_scatter", source, axis, reduction)

    def all_to_all(self, source: Reference, *, axis: str | None = None) -> Reference:
        """Each cuts its tensor, and sends part `j` to worker `j` of its group."""
        return self._exchange("all_to_all", source, axis)

    def broadcast(self, source: Any, root: int = 0, *, axis: str | None = None) -> Reference:
        """Copies the root's tensor, or one of the caller's, to each worker."""
        source = self._on_roots("broadcast", source, axis, root)
        return self._exchange("broadcast", source, axis, root=root)

    def scatter(self, source: Any, root: int = 0, *, axis: str | None = None) -> Reference:
        """Cuts the root's tensor, or one of the caller's, into an equal part for each worker."""
        source = self._on_roots("scatter", source, axis, root)
        return self._exchange("scatter", source, axis, root=root)

    def gather(self, source: Reference, root: int = 0, *, axis: str | None = None) -> Reference:
        """Joins the tensors on the root. The others hold None."""
        return self._exchange("gather", source, axis, root=root)

    def send(
        self, source: Reference, sender: int, receiver: int, *, axis: str | None = None
    ) -> None:
        """Copies the sender's tensor, as it is now, to the receiver, where it awaits `receive`."""
        with self._controller.turn():
            arrived = self._exchange("send", source, axis, root=sender, receiver=receiver)
            self._sent[axis, sender, receiver].append(arrived)

    def receive(self, sender: int, receiver: int, *, axis: str | None = None) -> Reference:
        """The oldest tensor that was sent this way. Workers other than the receiver hold None."""
        with self._controller.turn():
            if not (waiting := self._sent.get((axis, sender, receiver))):
                along = f" along {axis}" * (axis is not None)
                raise ExecutionError(
                    f"receive: nothing was sent from {sender} to {receiver}{along}; "
                    "call `send` first"
                )
            return waiting.popleft()

    def _on_roots(self, kind: str, source: Any, axis: str | None, root: int) -> Reference:
        if isinstance(source, Reference):
            return source
        array, mesh = _array(source), self._controller.mesh
        plan_transfer(mesh, kind, [_form(array)] * mesh.size, axis, "sum", root, 0)
        return self._place({group[root]: array for group in groups_along(mesh, axis)})

    def _place(self, arrays: dict[int, Array]) -> Reference:
        workers = range(self._controller.mesh.size)
        forms = [_form(arrays[w]) if w in arrays else None for w in workers]
        return self._make(values.place, ByWorker(arrays), forms=forms)

    def _exchange(
        self,
        kind: str,
        source: Reference,
        axis: str | None,
        reduction: str = "sum",
        root: int = 0,
        receiver: int = 0,
    ) -> Reference:
        handle, mesh = self._number(kind, source), self._controller.mesh
        transfer = plan_transfer(mesh, kind, source.forms, axis, reduction, root, receiver)
        self._controller.require([kind])
        kept = {w: Form(shape, transfer.forms[w][1].dtype) for w, shape in transfer.shapes.items()}
        forms = [kept.get(worker) for worker in range(mesh.size)]
        return self._make(values.exchange, handle, transfer, forms=forms, collective=True)

    def _make(
        self,
        method: Callable[..., Any],
        *arguments: Any,
        forms: Sequence[Form | None] | None = None,
        collective: bool = False,
    ) -> Reference:
        """Has the workers keep a new value. Without `forms`, they reply with them."""
        with self._controller.turn():
            handle = Handle(self._controller)
            request = Request(method, (handle.number, *arguments), collective=collective)
            replies = self._controller.ask(request)
        return Reference(handle, forms or [replies[worker] for worker in sorted(replies)])

    def _number(self, operation: str, reference: object) -> int:
        if not isinstance(reference, Reference):
            raise ExecutionError(
                f"{operation}: expected a reference, not {type(reference).__name__}; "
                "`send_to_workers`, `scatter` and `broadcast` put tensors on the workers"
            )
        if reference.handle.controller is not self._controller:
            raise ExecutionError(f"{operation}: the reference belongs to another session")
        return reference.handle.number


def _array(tensor: Any) -> Array:
    try:
        return to_numpy(tensor)
    except ValueError as error:
        raise ExecutionError(f"expected a tensor: {error}") from None


def _form(array: Array) -> Form:
    return Form(array.shape, dtype_of(array.dtype))


def _shape(shape: Any) -> tuple[int, ...]:
    sizes = shape if isinstance(shape, list | tuple) else [shape]
    if not all(map(is_count, sizes)):
        raise ExecutionError(f"empty: `shape` must be integers of 0 or more, not {shape!r}")
    return tuple(map(int, sizes))


def _dtype(dtype: Any) -> DType:
    name = np.dtype(dtype).name if isinstance(dtype, type) else str(dtype)
    if (found := DType.named(name)) is None:
        known = ", ".join(each.library_name for each in DType)
        raise ExecutionError(f"empty: `dtype` must be one of {known}, not {dtype!r}")
    return found
