"""Resolving an executable's steps, for one binding, into calls that have nothing left to decide."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple, TypeAlias

from meshloom.core.executable import Executable
from meshloom.runtime.arrays import Array
from meshloom.runtime.collectives.backend import Backend
from meshloom.runtime.execute.bindings import Binding
from meshloom.runtime.execute.loop import Feeds
from meshloom.runtime.execute.segments import segments_of
from meshloom.runtime.execute.tasks import checked, feed_tasks, poisoning_tasks, step_tasks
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
        self._ports = {worker: self._ports_of(worker) for worker in bindings}
        self._devices = list(dict.fromkeys(binding.device for binding in bindings.values()))
        for each in self._devices:
            with blame(min(bindings), "to compile its kernels"):
                skipped = (b.skipped.values() for b in bindings.values() if b.device is each)
                actions = (task.action for task in self.tasks if task.device is each)
                each.prepare([*actions, *chain(*skipped)])
        tasks = [*poisoning_tasks(executable, bindings), *self.tasks]
        self._segments = segments_of(checked(tasks, executable, bindings) if checking else tasks)

    def resume(self) -> None:
        """Must come first, each time that the caller hands over control."""
        for device in self._devices:
            device.resume()

    def write(self, inputs: Mapping[int, list[Array]]) -> None:
        """Copies the inputs, for calls whose results stay on the workers until they are fetched."""
        for worker, binding in self.bindings.items():
            with blame(worker, "to take its inputs"):
                for tensor in filter(binding.moves, binding.loose):
                    binding.keep(tensor)
                for tensor, shard in zip(self._ports[worker].given, inputs[worker], strict=True):
                    binding.device.write(binding.buffers[tensor], shard)

    def run(self, inputs: Mapping[int, list[Array]]) -> Results:
        """One call. Where it can, it reads the inputs where they are, and writes each result where
        the caller will keep it.
        """
        results, activity = {}, "to take its inputs"
        try:
            for worker, ports in self._ports.items():
                ports.take(inputs[worker])
            self.start()
            activity = "in a call"
            for worker, ports in self._ports.items():
                results[worker] = ports.read()
        except Exception as error:
            raise fault(worker, activity, error) from None
        finally:
            for binding in self.bindings.values():
                binding.release()
        return results

    def run_at(self, addresses: Sequence[int]) -> dict[int, Array]:
        """The same for a single worker whose inputs lie there, and only native code reads."""
        (ports,) = self._ports.values()
        try:
            ports.point_at(addresses)
            self.start()
            return ports.read()
        except Exception as error:
            raise fault(ports.binding.worker, "in a call", error) from None
        finally:
            ports.binding.release()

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
        try:
            for worker, held in self.results.items():
                if wanted := list(filter(held.__contains__, positions)):
                    binding = self.bindings[worker]
                    wait = binding.device.fetch([binding.buffers[held[i]] for i in wanted])
                    pending.append((worker, wanted, wait))
        except Exception as error:
            raise fault(worker, "in a call", error) from None

        def collect() -> Results:
            results: Results = {}
            try:
                for worker, wanted, wait in pending:
                    results[worker] = dict(zip(wanted, wait(), strict=True))
            except Exception as error:
                raise fault(worker, "in a call", error) from None
            return results

        return collect

    def _ports_of(self, worker: int) -> "_Ports":
        binding, given = self.bindings[worker], list(self.inputs[worker].values())
        owners = {i: self._executable.owner(tensor) for i, tensor in self.results[worker].items()}
        # By the tensor that owns its memory, each result that is whole and made in the call.
        handed = {
            owner: i
            for i, owner in owners.items()
            if binding.moves(owner) and owner not in given and i not in self._divided
        }
        kept = [n for n in binding.loose if binding.moves(n) and n not in (*handed, *given)]
        # Assembly copies the shards of a divided result.
        uncopied = {*handed.values(), *self._divided} if binding.device.shares_host_memory else ()
        reported = [(i, tensor, i not in uncopied) for i, tensor in self.results[worker].items()]
        return _Ports(binding, given, list(handed), kept, reported)


class _Ports(NamedTuple):
    """How one worker's inputs and results cross in a call, with all that can be decided before it.

    The caller keeps the memory of the `handed` tensors, and the worker that of the `kept` ones.
    `reported` has each result's position, its tensor, and whether it must be copied.
    """

    binding: Binding
    given: list[int]
    handed: list[int]
    kept: list[int]
    reported: list[tuple[int, int, bool]]

    def take(self, shards: Sequence[Array]) -> None:
        self._make_room()
        for position, tensor in enumerate(self.given):
            self.binding.give(tensor, shards[position])

    def point_at(self, addresses: Sequence[int]) -> None:
        self._make_room()
        for position, tensor in enumerate(self.given):
            self.binding.addresses[tensor] = addresses[position]

    def read(self) -> dict[int, Array]:
        device, buffers, results = self.binding.device, self.binding.buffers, {}
        # A GPU reports a kernel's fault only when it is waited for.
        device.synchronize()
        for position, tensor, is_copied in self.reported:
            results[position] = device.read(buffers[tensor]) if is_copied else buffers[tensor]
        return results

    def _make_room(self) -> None:
        for tensor in self.handed:
            self.binding.renew(tensor)
        for tensor in self.kept:
            self.binding.keep(tensor)
