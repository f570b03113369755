"""One worker's memory: weights, states, the arena, and room for inputs and results."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from itertools import accumulate
from typing import Any

import numpy as np

from meshloom.core.executable import ALIGNMENT, Executable, Weight
from meshloom.core.sizes import Expr, evaluate, evaluate_shape
from meshloom.runtime.arrays import Array
from meshloom.runtime.execute.bindings import Binding
from meshloom.runtime.execute.port_memory import PortMemory
from meshloom.runtime.targets.device import Action, Device
from meshloom.runtime.weights.loader import Parcel, follow


class Worker:
    def __init__(self, executable: Executable, number: int, device: Device[Any]) -> None:
        self.number = number
        self.device = device
        self._executable = executable
        self._ranks = executable.mesh.rank_values(number)
        self._arena = device.allocate(0)
        self._ports = PortMemory(device)
        self._resident: dict[int, Any] = {}
        self._states: dict[int, Action] = {}
        """What makes each zero."""
        for port in (each for each in executable.states if executable.holds(number, each.tensor)):
            if port.sparse:
                memory, clear = device.allocate_sparse(self._nbytes(port.tensor))
            else:
                memory = self._allocate(self._nbytes(port.tensor))
                clear = partial(device.fill, memory, 0)
            self._resident[port.tensor] = self._view(port.tensor, memory)
            self._states[port.tensor] = clear
        self._rooms: dict[int, Any] = {}

    def load(self, weight: Weight, parcel: Parcel) -> int:
        """Returns the bytes that the weight occupies."""
        # Plans keep the address of a weight that is loaded again.
        is_new = weight.tensor not in self._resident
        buffer = self._room_for(weight.tensor) if is_new else self._resident[weight.tensor]
        declared = tuple(buffer.shape), self._executable.tensors[weight.tensor].dtype
        if (given := (parcel.shape, parcel.dtype)) != declared:
            raise ValueError(f"a recipe gives {given} in place of {declared}")
        # A recipe that fails halfway must not spoil the weight that it was to replace.
        if is_new and isinstance(buffer, np.ndarray):
            follow(weight.recipe, parcel, into=buffer)
        else:
            self.device.write(buffer, follow(weight.recipe, parcel))
        self._resident[weight.tensor] = buffer
        return int(buffer.nbytes)

    def read(self, weight: Weight) -> Array:
        self.device.synchronize()
        return self.device.read(self._resident[weight.tensor])

    def reset(self) -> None:
        for clear in self._states.values():
            clear()

    @contextmanager
    def state_kept(self) -> Iterator[None]:
        """Puts the states back afterwards. They wait on the host, where there is more room."""
        buffers = [self._resident[tensor] for tensor in self._states]
        saved = list(map(self.device.read, buffers))
        try:
            yield
        finally:
            for buffer, array in zip(buffers, saved, strict=True):
                self.device.write(buffer, array)

    def replace_arena(self, nbytes: int) -> None:
        """Earlier bindings must have been dropped."""
        if self._arena is not None and self._arena.nbytes == nbytes:
            return
        # Freed first, so that the old and the new never have to fit together.
        self._arena = None
        self._arena = self._allocate(nbytes)

    def binding(self, symbols: Mapping[Expr, int]) -> Binding:
        # Evaluation is slow, and a model has few distinct sizes and arena slots.
        value = cache(partial(evaluate, values={**symbols, **self._ranks}))
        binding = Binding(self._executable, self.number, self.device, value, self._ports)
        binding.lay_out(self._arena, self._resident)
        return binding

    def _room_for(self, weight: int) -> Any:
        """On the host, all weights lie in one block, which can have huge pages."""
        if not self.device.shares_host_memory:
            return self._view(weight, self._allocate(self._nbytes(weight)))
        if not self._rooms:
            tensors = (each.tensor for each in self._executable.weights)
            held = [n for n in tensors if self._executable.holds(self.number, n)]
            sizes = (-(-self._nbytes(n) // ALIGNMENT) * ALIGNMENT for n in held)
            *starts, end = accumulate(sizes, initial=0)
            self.device.populate(self.number, block := self._allocate(end))
            self._rooms = {n: self._view(n, block, s) for n, s in zip(held, starts, strict=True)}
        return self._rooms[weight]

    def _allocate(self, nbytes: int) -> Any:
        memory = self.device.allocate(nbytes)
        self.device.place_near(self.number, memory)
        return memory

    def _nbytes(self, position: int) -> int:
        return evaluate(self._executable.tensors[position].nbytes, self._ranks)

    def _view(self, position: int, memory: Any, offset: int = 0) -> Any:
        tensor = self._executable.tensors[position]
        return self.device.view(
            memory, offset, evaluate_shape(tensor.shape, self._ranks), tensor.dtype
        )
