"""Resolving an executable's steps, for one binding, into calls that have nothing left to decide."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from meshloom.core.executable import Executable
from meshloom.runtime.arrays import Array
from meshloom.runtime.collectives.backend import Backend
from meshloom.runtime.execute.bindings import Binding
from meshloom.runtime.execute.loop import Feeds
from meshloom.runtime.execute.segments import segments_of
from meshloom.runtime.execute.tasks import checked, feed_tasks, step_tasks
from meshloom.runtime.faults import blame, fault
from meshloom.runtime.shard_map import is_replica

Results: TypeAlias = dict[int, dict[int, Array]]
"""By worker, then by position among the outputs and checks. Replicas are left out."""


class Plan:
    """A call as a list of segments, each the longest run of work on one device.

    A segment is what a GPU captures as a graph. Where all workers share a device there is only one.
    `inputs` and `results` are each worker's tensors for what it takes and reports, by position.
    """

    def __init__(
        self,
        executable: Executable,
        bindings: Mapping[int, Binding],
        backend: Backend,
        feeds: Feeds,
        checking: bool = False,
    ) -> None:
        self.bindings = bindings
        self._executable = executable
        self.tasks = list(step_tasks(executable, bindings, backend))
        self.tasks += feed_tasks(executable, bindings, backend, feeds)
        ports = list(enumerate((*executable.outputs, *executable.checks)))
        self.results = {
            worker: {
                i: port.tensor
                for i, port in ports
                if worker in executable.holders(port.tensor)
                and not is_replica(port.layout, executable.rank_in_stage(worker))
            }
            for worker in bindings
        }
        self.inputs = {
            worker: {
                i: port.tensor
                for i, port in enumerate(executable.inputs)
                if executable.holds(worker, port.tensor)
            }
            for worker in bindings
        }
        self._divided = {
            i
            for i, port in ports
            if not all(is_replica(port.layout, rank) for rank in range(1, port.layout.mesh.size))
        }
        self._handed = {worker: self._to_hand_over(worker) for worker in bindings}
        self._devices = list(dict.fromkeys(binding.device for binding in bindings.values()))
        for each in self._devices:
            with blame(min(bindings), "to compile its kernels"):
                each.prepare([task.action for task in self.tasks if task.device is each])
        self._segments = segments_of(
            checked(self.tasks, executable, bindings) if checking else self.tasks
        )

    def resume(self) -> None:
        """Must come first, each time that the caller hands over control."""
        for device in self._devices:
            device.resume()

    def write(self, inputs: Mapping[int, list[Array]]) -> None:
        """Copies the inputs, for calls whose results stay on the workers until they are fetched."""
        for worker in self.bindings:
            self._take(worker, inputs[worker], borrows=False)

    def run(self, inputs: Mapping[int, list[Array]]) -> Results:
        """One call. Where it can, it reads the inputs where they are, and writes each result where
        the caller will keep it.
        """
        try:
            for worker in self.bindings:
                self._take(worker, inputs[worker], borrows=True)
            self.start()
            return {worker: self._read(worker) for worker in self.bindings}
        finally:
            for binding in self.bindings.values():
                binding.release()

    def start(self) -> None:
        """Starts the call. A GPU is not waited for."""
        try:
            for segment in self._segments:
                segment()
        except Exception as error:
            raise fault(min(self.bindings), "in a call", error) from None

    def fetch(self, positions: Sequence[int]) -> Callable[[], Results]:
        """Starts copying a few small results. What it returns waits for those alone."""
        pending = []
        for worker, held in self.results.items():
            wanted, binding = [i for i in positions if i in held], self.bindings[worker]
            with blame(worker, "in a call"):
                wait = binding.device.fetch([binding.buffers[held[i]] for i in wanted])
            pending.append((worker, wanted, wait))

        def collect() -> Results:
            results: Results = {}
            for worker, wanted, wait in pending:
                with blame(worker, "in a call"):
                    results[worker] = dict(zip(wanted, wait(), strict=True))
            return results

        return collect

    def _to_hand_over(self, worker: int) -> dict[int, int]:
        """By the tensor that owns its memory, each result that is whole and made in the call."""
        taken, binding = self.inputs[worker].values(), self.bindings[worker]
        owners = {i: self._executable.owner(tensor) for i, tensor in self.results[worker].items()}
        return {
            owner: i
            for i, owner in owners.items()
            if binding.moves(owner) and owner not in taken and i not in self._divided
        }

    def _take(self, worker: int, shards: Sequence[Array], *, borrows: bool) -> None:
        binding, given = (
            self.bindings[worker],
            dict(zip(self.inputs[worker].values(), shards, strict=True)),
        )
        with blame(worker, "to take its inputs"):
            for tensor in filter(binding.moves, binding.loose):
                if borrows and tensor in self._handed[worker]:
                    binding.renew(tensor)
                elif borrows and tensor in given and binding.borrow(tensor, given[tensor]):
                    del given[tensor]
                else:
                    binding.keep(tensor)
            for tensor, shard in given.items():
                binding.device.write(binding.buffers[tensor], shard)

    def _read(self, worker: int) -> dict[int, Array]:
        binding = self.bindings[worker]
        # Assembly copies the shards of a divided result.
        uncopied = {*self._handed[worker].values(), *self._divided}
        uncopied = uncopied if binding.device.shares_host_memory else set()
        # A GPU reports a kernel's fault only when it is waited for.
        with blame(worker, "in a call"):
            binding.device.synchronize()
            held = {i: binding.buffers[tensor] for i, tensor in self.results[worker].items()}
            return {i: b if i in uncopied else binding.device.read(b) for i, b in held.items()}
