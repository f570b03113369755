"""Calls with torch tensors that go straight to the workers' memory, and not through the host."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from meshloom.core.executable import Executable
from meshloom.runtime.arrays import Array, to_numpy
from meshloom.runtime.execute.loaded_executable import LoadedExecutable
from meshloom.runtime.execute.plan import Plan
from meshloom.runtime.faults import blame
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

    def _accepts(self, inputs: Sequence[Any]) -> bool:
        """Other calls go through the host, which also words their refusals."""
        kinds = self._device.place.type, "cpu"
        return (
            0 < len(inputs) == len(self._dtypes)
            and all(
                isinstance(each, torch.Tensor)
                and each.dtype is dtype
                and each.layout is torch.strided
                and each.device.type in kinds
                for each, dtype in zip(inputs, self._dtypes, strict=True)
            )
            and any(each.device.type == kinds[0] for each in inputs)
        )

    def run(self, inputs: Sequence[Any]) -> list[torch.Tensor] | None:
        """The outputs, on the first input's device. It does nothing with inputs elsewhere."""
        if not self._accepts(inputs):
            return None
        executable = self._executable
        signature = self._signature(tuple([tuple(each.shape) for each in inputs]))
        plan = self._loaded().plan(signature.symbols)
        inputs = [each.detach() if each.requires_grad else each for each in inputs]
        with blame(0, "in a call"):
            check = self._start_check(signature, inputs)
            self._write(plan, signature, inputs)
            # Kernels survive any index. Without state to spoil, the GPU need not idle for a check.
            if executable.states:
                check()
            plan.start()
            first = len(executable.outputs)
            checks = range(first, first + len(executable.checks))
            computed = plan.fetch(checks) if checks else None
            outputs = [self._output(plan, signature, i, inputs[0].device) for i in range(first)]
            if not executable.states:
                check()
        if computed:
            signature.assemble(computed())
        return outputs

    def _start_check(
        self, signature: Signature, inputs: Sequence[torch.Tensor]
    ) -> Callable[[], None]:
        """What it returns waits for the indices to reach the host, and checks them."""
        indices = {position: _extremes(inputs[position]) for position in signature.bounded}
        near = {i: each for i, each in indices.items() if each.device == self._device.place}
        for position in indices.keys() - near.keys():
            signature.check_input(position, to_numpy(indices[position]))
        wait: Callable[[], list[Array]] = self._device.fetch(list(near.values())) if near else list

        def check() -> None:
            for position, array in zip(near, wait(), strict=True):
                signature.check_input(position, array)

        return check

    def _write(self, plan: Plan, signature: Signature, inputs: Sequence[torch.Tensor]) -> None:
        for worker, binding in plan.bindings.items():
            for position, tensor in plan.inputs[worker].items():
                rank, buffer = self._executable.rank_in_stage(worker), binding.buffers[tensor]
                shard = signature.inputs[position].cut(inputs[position], rank)
                if isinstance(shard, torch.Tensor):
                    binding.device.copy(buffer, shard)
                else:
                    binding.device.write(buffer, shard)

    def _output(
        self, plan: Plan, signature: Signature, position: int, place: torch.device
    ) -> torch.Tensor:
        shards: dict[int, torch.Tensor] = {
            self._executable.rank_in_stage(worker): plan.bindings[worker].buffers[held[position]]
            for worker, held in plan.results.items()
            if position in held
        }
        if len(shards) == 1:
            return shards[0].clone() if shards[0].device == place else shards[0].to(place)
        shards = {rank: shard.to(place) for rank, shard in shards.items()}
        return signature.results[position].assemble(shards, torch.Tensor.new_empty, reduce_tensors)


def _extremes(indices: torch.Tensor) -> torch.Tensor:
    """A tensor with the same least and greatest element."""
    return indices if indices.numel() <= _WHOLE_INDICES else torch.stack(indices.aminmax())
