"""One worker's memory: weights, states, the arena, and room for inputs and results."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np

from meshloom.core.executable import Executable, Weight
from meshloom.core.sizes import Expr, evaluate, evaluate_shape
from meshloom.runtime.arrays import Array, numpy_dtype
from meshloom.runtime.execute.bindings import Binding
from meshloom.runtime.targets.device import Device
from meshloom.runtime.weights.loader import Parcel, follow


class _Spares:
    """Memory for each input and result, which all of a worker's bindings share. It only grows."""

    def __init__(self, device: Device[Any]) -> None:
        self._device = device
        self._memory: dict[int, Any] = {}

    def take(self, tensor: int, nbytes: int) -> Any:
        if tensor not in self._memory or self._memory[tensor].nbytes < nbytes:
            self._memory.pop(tensor, None)
            self._memory[tensor] = self._device.allocate(nbytes)
        return self._memory[tensor]


class Worker:
    def __init__(self, executable: Executable, number: int, device: Device[Any]) -> None:
        self.number = number
        self.device = device
        self._executable = executable
        self._ranks = executable.mesh.rank_values(number)
        self._arena = device.allocate(0)
        self._spares = _Spares(device)
        self._states = [p.tensor for p in executable.states if executable.holds(number, p.tensor)]
        self._resident = {tensor: self._keep(tensor) for tensor in self._states}

    def load(self, weight: Weight, parcel: Parcel) -> int:
        """Returns the bytes that the weight occupies."""
        # Plans keep the address of a weight that is loaded again.
        is_new = weight.tensor not in self._resident
        buffer = self._keep(weight.tensor) if is_new else self._resident[weight.tensor]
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
        for tensor in self._states:
            dtype = numpy_dtype(self._executable.tensors[tensor].dtype)
            self.device.write(self._resident[tensor], np.zeros((), dtype))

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
        self._arena = self.device.allocate(nbytes)

    def binding(self, symbols: Mapping[Expr, int]) -> Binding:
        # Evaluation is slow, and a model has few distinct sizes and arena slots.
        value = cache(partial(evaluate, values={**symbols, **self._ranks}))
        binding = Binding(self._executable, self.device, value, self._spares.take)
        binding.lay_out(self.number, self._arena, self._resident)
        return binding

    def _keep(self, position: int) -> Any:
        tensor = self._executable.tensors[position]
        return self.device.zeros(evaluate_shape(tensor.shape, self._ranks), tensor.dtype)
