"""Weights as one file for each worker, which holds its shards as they lie in its memory."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from meshloom.core.errors import ModelError
from meshloom.core.executable import Executable, reads
from meshloom.core.sizes import evaluate_shape
from meshloom.runtime.saved.folder import MANIFEST, verified, worker_of
from meshloom.runtime.saved.weights import Resident
from meshloom.runtime.weights.checkpoint import Checkpoint, Table
from meshloom.runtime.weights.loader import Presharded, faults
from meshloom.runtime.weights.safetensors_file import METADATA, file_chunks
from meshloom.runtime.weights.stored import Stored


def _names(executable: Executable) -> list[str]:
    """A distinct name for each weight, from those of the tensors that it is made of."""
    taken = {METADATA: None}
    for weight in executable.weights:
        name = "+".join(read.name for read in reads(weight.recipe))
        while name in taken:
            name += "'"
        taken[name] = None
    return list(taken)[1:]


def _shapes(executable: Executable, worker: int) -> dict[int, tuple[int, ...]]:
    """Of the shards that it holds, by the weight's position."""
    ranks = executable.mesh.rank_values(worker)
    return {
        position: evaluate_shape(executable.tensors[weight.tensor].shape, ranks)
        for position, weight in enumerate(executable.weights)
        if worker in executable.holders(weight.tensor)
    }


def shard_chunks(
    executable: Executable, resident: Resident, worker: int
) -> Iterator[bytes | memoryview]:
    names, shapes = _names(executable), _shapes(executable, worker)
    tensors = {
        names[n]: (shape, executable.tensors[executable.weights[n].tensor].dtype)
        for n, shape in shapes.items()
    }
    yield from file_chunks(tensors, (resident(n, [worker])[worker] for n in shapes))


class Shards(Presharded):
    """A file is verified only when its worker is loaded, so a host needs only its own."""

    def __init__(self, executable: Executable, folder: Path, checksums: Mapping[str, str]) -> None:
        super().__init__({})
        self._executable, self._folder, self.checksums = executable, folder, checksums
        self._names, self._files = _names(executable), {worker_of(n): n for n in checksums}
        self._opened: dict[int, Table] = {}
        if self._files.keys() != set(range(executable.mesh.size)):
            raise ModelError(f"{folder / MANIFEST} is damaged: it must list a file for each worker")

    def check(self, workers: Sequence[int]) -> None:
        files = {worker: self._files[worker] for worker in workers if worker not in self._opened}
        verified(self._folder, {name: self.checksums[name] for name in files.values()})
        for worker, name in files.items():
            held, shapes = Checkpoint(self._folder / name), _shapes(self._executable, worker)
            if found := faults({self._names[n]: shape for n, shape in shapes.items()}, held):
                raise ModelError("\n  ".join([f"{self._folder / name} is damaged:", *found]))
            self._opened[worker] = held

    def held(self, position: int, worker: int) -> Stored:
        self.check([worker])
        return self._opened[worker][self._names[position]]
