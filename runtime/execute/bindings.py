"""A worker's tensors under one binding of the symbols."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from meshloom.core.executable import Executable, Launch
from meshloom.core.sizes import Size
from meshloom.runtime.arrays import Array, numpy_dtype
from meshloom.runtime.targets.device import Action, Device


class Binding:
    """`buffers` has each tensor by position, or None for one that only other stages hold.

    Inputs and results are `loose`: the arena has no place for them. They lie in memory that the
    worker keeps for all its bindings, which `spare` gives for a tensor and a number of bytes. Where
    the device computes on the caller's own arrays, they get memory anew for each call.
    """

    def __init__(
        self,
        executable: Executable,
        device: Device[Any],
        value: Callable[[Size], int],
        spare: Callable[[int, int], Any],
    ) -> None:
        self.device, self.value = device, value
        self.buffers: list[Any] = [None] * len(executable.tensors)
        self.loose: list[int] = []
        self._executable, self._spare = executable, spare
        self._shape = cache(lambda shape: tuple(map(value, shape)))
        self._views: dict[int, list[int]] = defaultdict(list)
        self._moving: set[int] = set()

    def lay_out(self, worker: int, arena: Any, resident: dict[int, Any]) -> None:
        """`resident` has the weights and the states."""
        held = [n for n in range(len(self.buffers)) if self._executable.holds(worker, n)]
        for position in held:
            if (base := self._executable.tensors[position].base) is not None:
                self._views[base].append(position)
        view = cache(partial(self.device.view, arena))
        for position in held:
            tensor = self._executable.tensors[position]
            shape = self._shape(tensor.shape)
            if tensor.base is not None:
                continue
            if position in resident:
                self._attach(position, resident[position])
            elif 0 in shape:
                self._attach(position, view(0, shape, tensor.dtype))
            elif tensor.offset is not None:
                self._attach(position, view(self.value(tensor.offset), shape, tensor.dtype))
            else:
                self.loose.append(position)
        if self.device.shares_host_memory:
            self._moving = {n for base in self.loose for n in (base, *self._views[base])}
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
        self._place(tensor, self._spare(tensor, self.nbytes(tensor)))

    def renew(self, tensor: int) -> None:
        """Gives a moving tensor new memory, which the caller can keep after the call."""
        self._place(tensor, self.device.allocate(self.nbytes(tensor)))

    def borrow(self, tensor: int, array: Array) -> bool:
        """Makes the array itself a moving tensor, if it is laid out as one."""
        declared = self._executable.tensors[tensor]
        form = self._shape(declared.shape), numpy_dtype(declared.dtype)
        is_dense = array.flags.c_contiguous and array.flags.aligned
        if fits := self.moves(tensor) and is_dense and (array.shape, array.dtype) == form:
            self._attach(tensor, np.asarray(array))
        return fits

    def release(self) -> None:
        """Lets go of what the caller holds."""
        for tensor in self._moving:
            self.buffers[tensor] = None

    def bind(self, launch: Launch) -> Action | None:
        """The launch with its arguments, or None if this worker skips it."""
        kernel = launch.kernel
        programs = self.value(kernel.programs)
        if programs <= 0 or any(self.value(condition) < 0 for condition in kernel.conditions):
            return None
        sizes = list(map(self.value, kernel.sizes))

        def bound() -> Action:
            buffers = [self.buffers[tensor] for tensor in launch.tensors]
            if kernel.language == "llvm":
                native: Any = self.device
                scratch = self.value(kernel.scratch)
                return native.bind_native(kernel, buffers, sizes, programs, scratch)
            return self.device.bind(kernel, buffers, sizes, programs)

        action = bound()
        return (lambda: bound()()) if self.moves(*launch.tensors) else action

    def _place(self, position: int, memory: Any) -> None:
        tensor = self._executable.tensors[position]
        self._attach(position, self.device.view(memory, 0, self._shape(tensor.shape), tensor.dtype))

    def _attach(self, position: int, buffer: Any) -> None:
        self.buffers[position] = buffer
        for each in self._views.get(position, ()):
            view, memory = self._executable.tensors[each], self.device.bytes_of(buffer)
            shape = self._shape(view.shape)
            start = 0 if 0 in shape else self.value(view.offset or 0)
            self.buffers[each] = self.device.view(memory, start, shape, view.dtype)
