"""Where the exact value of each tensor of a run is: on the workers, or else in a copy here."""

from collections.abc import Collection, Iterator

import numpy as np

from meshloom.core.dtypes import DType
from meshloom.core.executable import Executable, Read, Recipe, reads
from meshloom.core.sizes import evaluate_shape
from meshloom.runtime.arrays import Array, dtype_of
from meshloom.runtime.saved.weights import Resident, held_wholes
from meshloom.runtime.weights.checkpoint import Weights


def _is_exact(recipe: Recipe, values: Weights) -> bool:
    """Whether loading only rearranges the tensors."""
    if isinstance(recipe, Read):
        return recipe.name in values.names and values[recipe.name].dtype is recipe.dtype
    return recipe.step != "cast" and all(_is_exact(each, values) for each in recipe.inputs)


class RunTensors:
    """The model's weights and the moments. A frozen weight that the workers have rounded, or do
    not need, is copied from `values`, whose memory and files are the user's to change.
    """

    def __init__(self, executable: Executable, names: Collection[str], values: Weights) -> None:
        self._executable, self._homes = executable, dict[str, int]()
        self.specs: dict[str, tuple[tuple[int, ...], DType]] = {}
        for position, resident in enumerate(executable.residents):
            if position >= len(executable.weights) or _is_exact(resident.recipe, values):
                for read in reads(resident.recipe):
                    self._homes.setdefault(read.name, position)
                    self.specs[read.name] = evaluate_shape(read.layout.shape, {}), read.dtype
        self._copies = {n: np.array(values[n].read()) for n in names if n not in self._homes}
        self.specs |= {name: (x.shape, dtype_of(x.dtype)) for name, x in self._copies.items()}

    def read(self, resident: Resident, names: Collection[str]) -> Iterator[tuple[str, Array]]:
        """Those with these names, whole and one at a time, in the order of `specs`."""
        for position in dict.fromkeys(at for name, at in self._homes.items() if name in names):
            for read, whole in held_wholes(self._executable, resident, position):
                if read.name in names and self._homes[read.name] == position:
                    yield read.name, whole
        yield from ((name, x.copy()) for name, x in self._copies.items() if name in names)
