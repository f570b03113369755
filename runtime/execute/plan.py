"""Resolving an executable's steps, for one binding, into calls that have nothing left to decide."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from meshloom.core.executable import Executable
from meshloom.runtime.arrays import Array
from meshloom.runtime.collectives.backend import Backend
from meshloom.runtime.execute.frame import Frame
from meshloom.runtime.execute.loop import Feeds
from meshloom.runtime.execute.tasks import checked, feed_tasks, step_tasks, stretches_of
from meshloom.runtime.faults import blame, fault
from meshloom.runtime.pieces import is_replica

Results: TypeAlias = dict[int, dict[int, Array]]
"""By worker, then by position among the outputs and checks. Replicas are left out."""


class Plan:
    """A call as a list of stretches, each the longest run of work on one device.

    A stretch is what a GPU captures as a graph. Where all workers share a device there is only one.
    `inputs` and `results` are each worker's tensors for what it takes and reports, by position.
    """

    def __init__(
        self,
        executable: Executable,
        frames: Mapping[int, Frame],
        backend: Backend,
        feeds: Feeds,
        checking: bool = False,
    ) -> None:
        self.frames = frames
        self._executable = executable
        self.tasks = list(step_tasks(executable, frames, backend))
        self.tasks += feed_tasks(executable, frames, backend, feeds)
        ports = list(enumerate((*executable.outputs, *executable.checks)))
        self.results = {
            worker: {
                i: port.tensor
                for i, port in ports
                if worker in executable.holders(port.tensor)
                and not is_replica(port.layout, executable.seat(worker))
            }
            for worker in frames
        }
        self.inputs = {
            worker: {
                i: port.tensor
                for i, port in enumerate(executable.inputs)
                if executable.holds(worker, port.tensor)
            }
            for worker in frames
        }
        self._divided = {
            i
            for i, port in ports
            if not all(is_replica(port.layout, seat) for seat in range(1, port.layout.mesh.size))
        }
        self._handed = {worker: self._to_hand_over(worker) for worker in frames}
        self._devices = list(dict.fromkeys(frame.device for frame in frames.values()))
        for each in self._devices:
            with blame(min(frames), "to compile its kernels"):
                each.prepare([task.action for task in self.tasks if task.device is each])
        self._stretches = stretches_of(
            checked(self.tasks, executable, frames) if checking else self.tasks
        )

    def resume(self) -> None:
        """Must come first, each time that the caller hands over control."""
        for device in self._devices:
            device.resume()

    def write(self, inputs: Mapping[int, list[Array]]) -> None:
        """Copies the inputs, for calls whose results stay on the workers until they are fetched."""
        for worker in self.frames:
            self._take(worker, inputs[worker], borrows=False)

    def run(self, inputs: Mapping[int, list[Array]]) -> Results:
        """One call. Where it can, it reads the inputs where they are, and writes each result where
        the caller will keep it.
        """
        try:
            for worker in self.frames:
                self._take(worker, inputs[worker], borrows=True)
            self.start()
            return {worker: self._read(worker) for worker in self.frames}
        finally:
            for frame in self.frames.values():
                frame.release()

    def start(self) -> None:
        """Starts the call. A GPU is not waited for."""
        try:
            for stretch in self._stretches:
                stretch()
        except Exception as error:
            raise fault(min(self.frames), "in a call", error) from None

    def fetch(self, positions: Sequence[int]) -> Callable[[], Results]:
        """Starts copying a few small results. What it returns waits for those alone."""
        pending = []
        for worker, held in self.results.items():
            wanted, frame = [i for i in positions if i in held], self.frames[worker]
            with blame(worker, "in a call"):
                wait = frame.device.fetch([frame.buffers[held[i]] for i in wanted])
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
        taken, frame = self.inputs[worker].values(), self.frames[worker]
        owners = {i: self._executable.owner(tensor) for i, tensor in self.results[worker].items()}
        return {
            owner: i
            for i, owner in owners.items()
            if frame.moves(owner) and owner not in taken and i not in self._divided
        }

    def _take(self, worker: int, pieces: Sequence[Array], *, borrows: bool) -> None:
        frame, given = (
            self.frames[worker],
            dict(zip(self.inputs[worker].values(), pieces, strict=True)),
        )
        with blame(worker, "to take its inputs"):
            for tensor in filter(frame.moves, frame.loose):
                if borrows and tensor in self._handed[worker]:
                    frame.renew(tensor)
                elif borrows and tensor in given and frame.borrow(tensor, given[tensor]):
                    del given[tensor]
                else:
                    frame.keep(tensor)
            for tensor, piece in given.items():
                frame.device.write(frame.buffers[tensor], piece)

    def _read(self, worker: int) -> dict[int, Array]:
        frame = self.frames[worker]
        # Assembly copies the pieces of a divided result.
        uncopied = {*self._handed[worker].values(), *self._divided}
        uncopied = uncopied if frame.device.shares_host_memory else set()
        # A GPU reports a kernel's fault only when it is waited for.
        with blame(worker, "in a call"):
            frame.device.synchronize()
            held = {i: frame.buffers[tensor] for i, tensor in self.results[worker].items()}
            return {i: b if i in uncopied else frame.device.read(b) for i, b in held.items()}
