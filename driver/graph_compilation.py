"""Compiling a model that is one graph: a PyTorch module, an ONNX model, or relax IR."""

from functools import cached_property
from typing import Any

from meshloom.core.errors import ModelError
from meshloom.core.mesh import Mesh
from meshloom.dialects.dist import mesh_of
from meshloom.dialects.relax.function import entry_function, parameters
from meshloom.driver.compilation import Compilation
from meshloom.driver.importing import Dynamic, distribute, import_model
from meshloom.driver.options import CompileOptions, Progress
from meshloom.driver.weights import find_weights, meta_weights
from meshloom.frontends.imported import Imported
from meshloom.runtime.arrays import Array, to_numpy
from meshloom.runtime.weights.checkpoint import Weights


class GraphCompilation(Compilation):
    """`model`, `inputs`, `dynamic` and `weights` are as in `meshloom.compile`."""

    def __init__(
        self,
        model: Any,
        options: CompileOptions,
        progress: Progress | None = None,
        *,
        inputs: Any = None,
        dynamic: Dynamic | None = None,
        weights: Any = None,
    ) -> None:
        super().__init__(options, progress)
        self._model, self.given_weights = (model, inputs, dynamic), weights
        if options.tune and (missing := self.missing_weights()):
            raise ModelError(f'tune: the search runs the program, but "{missing[0]}" has no values')

    def import_with(self, options: CompileOptions) -> Imported:
        return distribute(import_model(*self._model), options)

    def find_weights(self) -> Weights:
        return find_weights(self.imported, self.given_weights)

    def missing_weights(self) -> list[str]:
        return self._without_values

    @cached_property
    def _without_values(self) -> list[str]:
        """Read once, since lowering changes the module's parameters."""
        return meta_weights(self.imported) if self.given_weights is None else []

    def trial_calls(self) -> list[list[Array]]:
        roles = (parameter.role for parameter in parameters(entry_function(self.imported.module)))
        if "input" in roles and not self.imported.examples:
            raise ModelError("tune: the search runs the program, so it needs example inputs")
        return [list(map(to_numpy, self.imported.examples))]

    def mesh(self) -> Mesh:
        return self.options.mesh or mesh_of(self.imported.module)
