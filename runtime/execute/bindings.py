"""A worker's tensors under one binding of the symbols."""

import ctypes
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from meshloom.core.executable import ALIGNMENT, Executable, KernelCode, Launch
from meshloom.core.sizes import Size
from meshloom.runtime.arrays import Array, address_of, numpy_dtype
from meshloom.runtime.execute.port_memory import PortMemory
from meshloom.runtime.targets.device import Action, Device
from meshloom.runtime.targets.native.commands import Command, Recording, Span


class Binding:
    """`buffers` has each tensor by position, or None for one that only other stages hold.

    Inputs and results are `loose`: the arena has no place for them. They lie in memory that the
    worker keeps for all its bindings. Where the device computes on the caller's own arrays, they
    move: they get memory anew for each call.
    """

    def __init__(
        self,
        executable: Executable,
        worker: int,
        device: Device[Any],
        value: Callable[[Size], int],
        memory: PortMemory,
    ) -> None:
        self.worker, self.device, self.value = worker, device, value
        self.buffers: list[Any] = [None] * len(executable.tensors)
        self.loose: list[int] = []
        self.arena: Any = None
        self.skipped: dict[str, Action] = {}
        """For a device that `compiles_late`, a launch of each kernel that these sizes leave out."""
        self._executable, self._memory = executable, memory
        self._shape = cache(lambda shape: tuple(map(value, shape)))
        self._views: dict[int, list[int]] = defaultdict(list)
        self._moving: set[int] = set()
        self._forms: dict[int, tuple[tuple[int, ...], np.dtype[Any], int]] = {}
        self._commands: dict[int, Command | None] = {}
        self._spans: dict[int, Span] = {}
        self.addresses = (ctypes.c_int64 * len(executable.tensors))()
        """Where each moving tensor is now. Native code reads it at the start of a call."""

    def lay_out(self, arena: Any, resident: dict[int, Any]) -> None:
        """`resident` has the weights and the states."""
        self.arena, tensors = arena, self._executable.tensors
        held = [n for n in range(len(tensors)) if self._executable.holds(self.worker, n)]
        for position in held:
            if (base := tensors[position].base) is not None:
                self._views[base].append(position)
        view = cache(partial(self.device.view, arena))
        for position in held:
            tensor = tensors[position]
            if tensor.base is not None:
                continue
            if position in resident:
                self._attach(position, resident[position])
            elif 0 in (shape := self._shape(tensor.shape)):
                self._attach(position, view(0, shape, tensor.dtype))
            elif tensor.offset is not None:
                self._attach(position, view(self.value(tensor.offset), shape, tensor.dtype))
            else:
                self.loose.append(position)
                self._forms[position] = shape, numpy_dtype(tensor.dtype), self.nbytes(position)
        if self.device.shares_host_memory:
            self._moving = {n for base in self.loose for n in (base, *self._views.get(base, ()))}
        else:
            for position in self.loose:
                self.keep(position)

    def nbytes(self, tensor: int) -> int:
        return self.value(self._executable.tensors[tensor].nbytes)

    def moves(self, *tensors: int) -> bool:
        """Whether one of them may be somewhere else in each call."""
        return not self._moving.isdisjoint(tensors)

    def keep(self, tensor: int) -> None:
        """Puts a loose tensor in the worker's own memory."""
        shape, _, nbytes = self._forms[tensor]
        memory = self._memory.kept(tensor, nbytes)
        buffer = self.device.view(memory, 0, shape, self._executable.tensors[tensor].dtype)
        if tensor in self._moving:
            self.addresses[tensor] = address_of(buffer)
        self._attach(tensor, buffer)

    def renew(self, tensor: int) -> None:
        """Gives a moving tensor new memory, which the caller can keep after the call."""
        shape, dtype, nbytes = self._forms[tensor]
        memory: Any = self._memory.fresh(tensor, nbytes)
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        self.addresses[tensor] = start + (skipped := -start % ALIGNMENT)
        self._attach(tensor, np.ndarray(shape, dtype, memory, skipped))

    def give(self, tensor: int, array: Array) -> None:
        """Makes the array itself a moving tensor, if it is laid out as one, or else copies it."""
        if tensor in self._moving:
            (shape, dtype, _), flags = self._forms[tensor], array.flags
            if (
                flags.c_contiguous
                and flags.aligned
                and array.shape == shape
                and array.dtype == dtype
            ):
                self.addresses[tensor] = address_of(array)
                self._attach(tensor, array)
                return
            self.keep(tensor)
        self.device.write(self.buffers[tensor], array)

    def release(self) -> None:
        """Lets go of what the caller holds."""
        for tensor in self._moving:
            self.buffers[tensor] = None

    def span(self, position: int) -> Span:
        """Where native code finds a tensor."""
        if position not in self._spans:
            tensor, origin = self._executable.tensors[position], 0
            if position in self._moving:
                origin = ctypes.addressof(self.addresses) + 8 * self._executable.owner(position)
                offset = self._start_of(position)
            else:
                offset = address_of(self.buffers[position])
            self._spans[position] = Span(origin, offset, self._shape(tensor.shape), tensor.dtype)
        return self._spans[position]

    def bind(self, launch: Launch) -> Action | Recording | None:
        """The launch with its arguments, or None if this worker skips it."""
        kernel = launch.kernel
        # Repeated layers share their kernels, which are slow to hash.
        if id(kernel) not in self._commands:
            self._commands[id(kernel)] = self._evaluated(kernel)
        if (command := self._commands[id(kernel)]) is None:
            if self.device.compiles_late and kernel.name not in self.skipped:
                given = [self.buffers[tensor] for tensor in launch.tensors]
                values = list(map(self.value, kernel.sizes))
                self.skipped[kernel.name] = self.device.bind(kernel, given, values, 0)
            return None
        name, source, _, sizes, programs, scratch, work = command
        if kernel.language == "llvm":
            spans = list(map(self.span, launch.tensors))
            command = Command(name, source, spans, sizes, programs, scratch, work)
            return Recording((self.worker,), (command,))

        def bound() -> Action:
            buffers = [self.buffers[tensor] for tensor in launch.tensors]
            return self.device.bind(kernel, buffers, sizes, programs)

        action = bound()
        return (lambda: bound()()) if self.moves(*launch.tensors) else action

    def _evaluated(self, kernel: KernelCode) -> Command | None:
        """Its launch, without tensors."""
        value = self.value
        programs = value(kernel.programs)
        if programs <= 0 or any(value(condition) < 0 for condition in kernel.conditions):
            return None
        sizes, work = list(map(value, kernel.sizes)), value(kernel.bytes) + value(kernel.flops)
        return Command(kernel.name, kernel.source, (), sizes, programs, value(kernel.scratch), work)

    def _start_of(self, position: int) -> int:
        """In bytes, within the tensor that it is a view of."""
        tensor = self._executable.tensors[position]
        is_inside = tensor.base is not None and 0 not in self._shape(tensor.shape)
        return self.value(tensor.offset or 0) if is_inside else 0

    def _attach(self, position: int, buffer: Any) -> None:
        self.buffers[position] = buffer
        for each in self._views.get(position, ()):
            view, memory = self._executable.tensors[each], self.device.bytes_of(buffer)
            shape = self._shape(view.shape)
            self.buffers[each] = self.device.view(memory, self._start_of(each), shape, view.dtype)
