"""Compiling a training step, through the one driver."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from meshloom.core.binding import bind_symbols
from meshloom.core.errors import ModelError
from meshloom.core.memory import parse_limit
from meshloom.core.mesh import Mesh
from meshloom.core.precision import OWN
from meshloom.core.sizes import evaluate_shape
from meshloom.dialects.dist import set_usual_sizes
from meshloom.dialects.relax.function import entry_function, parameters
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.text.module import print_module
from meshloom.driver.compilation import Compilation
from meshloom.driver.options import CompileOptions, Progress
from meshloom.frontends.imported import Imported
from meshloom.inspection.program import start, without_weights
from meshloom.runtime.arrays import Array, numpy_dtype, to_numpy
from meshloom.runtime.weights.checkpoint import Weights
from meshloom.training.checkpoint import Run, Source
from meshloom.training.optimizers import moment_name
from meshloom.training.placements import refuse_stages
from meshloom.training.run import Position, Setup
from meshloom.training.step import build_step
from meshloom.training.trainer import Trainer, flat_inputs


class TrainingCompilation(Compilation):
    """`forward` is as `import_forward` leaves it, so its precision is settled."""

    def __init__(
        self,
        forward: Imported,
        setup: Setup,
        values: Weights | None,
        options: CompileOptions,
        progress: Progress | None = None,
    ) -> None:
        refuse_stages(options)
        super().__init__(options, progress)
        self.code = replace(self.code, precision=OWN)
        self._forward, self._setup, self._values = forward, setup, values

    def import_with(self, options: CompileOptions) -> Imported:
        module, examples = self._forward.module.clone(), list(self._forward.examples)
        inputs = [spec_of(p.value) for p in parameters(entry_function(module)) if p.role == "input"]
        shapes = zip((shape for shape, _ in inputs), map(np.shape, examples), strict=False)
        sizes = bind_symbols(pair for ends in shapes for pair in zip(*ends, strict=True))
        set_usual_sizes(module, {name: n for name, n in sizes.items() if isinstance(n, int)})
        build_step(module, self._setup, options, self._forward.aliases)
        self._check_moments({p.name for p in parameters(entry_function(module))})
        inputs = [spec_of(p.value) for p in parameters(entry_function(module)) if p.role == "input"]
        for shape, dtype in inputs[len(examples) :]:
            examples.append(np.ones(evaluate_shape(shape, {}), numpy_dtype(dtype)))
        return replace(self._forward, module=module, examples=examples)

    def _check_moments(self, arguments: Collection[str]) -> None:
        """A group has one count of steps, so none of its parameters can be new to training."""
        held = () if self._values is None else self._values.names
        for number, group in enumerate(self._setup.groups):
            for moment in group.method.moments[:1]:
                names = {moment_name(name, moment): name for name in group.parameters}
                new = [names[each] for each in names if each in arguments and each not in held]
                if new and any(each in held for each in names):
                    raise ModelError(
                        f'optimizer: group {number} has taken steps without "{new[0]}"; '
                        "put the parameters that have taken none in a group of their own"
                    )

    def find_weights(self) -> Weights:
        assert self._values is not None
        return self._values

    def missing_weights(self) -> list[str]:
        if self._values is not None:
            return []
        return [name for name in self._setup.tensors if name not in self._forward.weights]

    def trial_calls(self) -> list[list[Array]]:
        return [list(map(to_numpy, self.imported.examples))]

    def mesh(self) -> Mesh:
        return self.options.mesh or Mesh()

    def start(
        self,
        position: Position,
        rates: Sequence[Mapping[str, Any]],
        optimizer: Any,
        model: Any = None,
    ) -> Trainer:
        """Compiles the step, and loads it on the workers."""
        options, compiled = self.options, self.compile()
        limit = None if options.memory_limit is None else parse_limit(options.memory_limit)
        shard = dict(options.shard) if isinstance(options.shard, Mapping) else options.shard
        source = Source(print_module(self._forward.module), self._setup, shard, limit)
        if self._values is None:
            program = without_weights(compiled, self.missing_weights())
        else:
            where = options.session, self.progress
            program = start(compiled, self._values, *where, flat_inputs, list, self.recompile)
        run = Run(compiled, source, position, rates)
        return Trainer(program, run, self._values, optimizer, self._forward.flatten, model)
