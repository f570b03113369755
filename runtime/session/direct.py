"""Calls with torch tensors that go straight to the workers' memory, and not through the host."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from meshloom.core.executable import Executable
from meshloom.runtime.arrays import to_numpy
from meshloom.runtime.execute.loaded_executable import LoadedExecutable
from meshloom.runtime.execute.plan import Plan
from meshloom.runtime.faults import fault
from meshloom.runtime.session.signature import Signature
from meshloom.runtime.targets.tensors import TensorDevice, reduce_tensors

_WHOLE_INDICES = 1 << 14
"""Up to this many, indices reach the host sooner than their extremes, which take two launches."""


class DirectCalls:
    """For workers in this process that hold torch tensors. A GPU is waited for only to check
    indices, and then for as little as is sound.
    """

    def __init__(
        self,
        executable: Executable,
        loaded: Callable[[], LoadedExecutable],
        signature: Callable[[tuple[tuple[int, ...], ...]], Signature],
    ) -> None:
        self._executable, self._loaded, self._signature = executable, loaded, signature
        self._device: TensorDevice = loaded().device
        dtypes = (executable.tensors[port.tensor].dtype for port in executable.inputs)
        self._dtypes = [getattr(torch, dtype.library_name) for dtype in dtypes]
        self._ranks = list(map(executable.rank_in_stage, range(executable.mesh.size)))
        self._on_gpu = self._device.place.type == "cuda"

    def _shapes(self, inputs: Sequence[Any]) -> tuple[tuple[int, ...], ...] | None:
        """None for the calls that go through the host, which also words their refusals."""
        if len(inputs) != len(self._dtypes):
            return None
        shapes, is_near = [], False
        for position, each in enumerate(inputs):
            is_dense = isinstance(each, torch.Tensor) and each.layout is torch.strided
            if not is_dense or each.dtype is not self._dtypes[position]:
                return None
            if each.is_cuda if self._on_gpu else each.is_cpu:
                is_near = True
            elif not each.is_cpu:
                return None
            shapes.append(tuple(each.shape))
        return tuple(shapes) if is_near else None

    def run(self, inputs: Sequence[Any]) -> list[torch.Tensor] | None:
        """The outputs, on the first input's device. It does nothing with inputs elsewhere."""
        if (shapes := self._shapes(inputs)) is None:
            return None
        executable, signature = self._executable, self._signature(shapes)
        plan = self._loaded().plan(signature.symbols)
        inputs = [each.detach() if each.requires_grad else each for each in inputs]
        try:
            self._write(plan, signature, inputs)
            # Kernels survive any index. Without state to spoil, the GPU need not idle for a check.
            later = self._check(signature, inputs, at_once=bool(executable.states))
            arrived = self._device.fetch(list(later.values())) if later else list
            plan.start()
            first = len(executable.outputs)
            checks = range(first, first + len(executable.checks))
            computed = plan.fetch(checks) if checks else None
            outputs = [self._output(plan, signature, i, inputs[0].device) for i in range(first)]
            for position, indices in zip(later, arrived(), strict=True):
                signature.check_input(position, indices)
        except Exception as error:
            raise fault(0, "in a call", error) from None
        if computed:
            signature.assemble(computed())
        return outputs

    def _check(
        self, signature: Signature, inputs: Sequence[torch.Tensor], at_once: bool
    ) -> dict[int, torch.Tensor]:
        """Checks indices against their bounds, or gives by position those that are still to be."""
        later = {}
        for position in signature.bounded:
            indices = inputs[position]
            count = indices.numel()
            if count > _WHOLE_INDICES:
                indices = torch.stack(indices.aminmax())
            if not at_once and indices.device == self._device.place:
                later[position] = indices
            elif count == 1:
                signature.check_input(position, np.array(indices.item()))
            else:
                signature.check_input(position, to_numpy(indices))
        return later

    def _write(self, plan: Plan, signature: Signature, inputs: Sequence[torch.Tensor]) -> None:
        for worker, binding in plan.bindings.items():
            rank = self._ranks[worker]
            for position, tensor in plan.inputs[worker].items():
                shard = signature.inputs[position].cut(inputs[position], rank)
                if isinstance(shard, torch.Tensor):
                    binding.buffers[tensor].copy_(shard)
                else:
                    binding.device.write(binding.buffers[tensor], shard)

    def _output(
        self, plan: Plan, signature: Signature, position: int, place: torch.device
    ) -> torch.Tensor:
        shards: dict[int, torch.Tensor] = {
            self._ranks[worker]: plan.bindings[worker].buffers[held[position]]
            for worker, held in plan.results.items()
            if position in held
        }
        if len(shards) == 1:
            return shards[0].clone() if shards[0].device == place else shards[0].to(place)
        shards = {rank: shard.to(place) for rank, shard in shards.items()}
        return signature.results[position].assemble(shards, torch.Tensor.new_empty, reduce_tensors)
