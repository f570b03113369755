"""Seeded inputs and weights, for a model that comes without its own."""

import math
from collections.abc import Mapping
from zlib import crc32

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from meshloom.core.dtypes import DType
from meshloom.core.errors import CompileError, suggestion
from meshloom.core.executable import Executable
from meshloom.core.sizes import evaluate, evaluate_shape
from meshloom.dialects.relax.function import entry_function, parameters
from meshloom.dialects.relax.types import spec_of
from meshloom.inspection.intermediate_ir import DEFAULT_SIZE
from meshloom.runtime.arrays import Array, numpy_dtype

_INTEGERS = 8


def _draw(
    name: str, shape: tuple[int, ...], dtype: DType, seed: int, bound: int | None, scale: float = 1
) -> Array:
    """Integers are distinct as far as they can be, so that they can name the rows of an update."""
    random = np.random.default_rng([seed, crc32(name.encode())])
    if dtype.is_float:
        return np.asarray(random.standard_normal(shape) * scale).astype(numpy_dtype(dtype))
    count = 2 if dtype is DType.BOOL else int(min(bound or _INTEGERS, dtype.limits[1]))
    distinct = random.choice(count, min(count, math.prod(shape)), replace=False)
    return np.resize(distinct, shape).astype(numpy_dtype(dtype))


def seeded_weights(module: ModuleOp, seed: int) -> dict[str, Array]:
    """A matrix is scaled by its last dimension, so that matmuls keep their operands' size."""
    found = {}
    for p in (p for p in parameters(entry_function(module)) if p.role == "weight"):
        shape, dtype = evaluate_shape(spec_of(p.value).shape, {}), spec_of(p.value).dtype
        scale = max(shape[-1], 1) ** -0.5 if shape[1:] else 1
        found[p.name] = _draw(p.name, shape, dtype, seed, None, scale)
    return found


def seeded_inputs(executable: Executable, seed: int, sizes: Mapping[str, int]) -> list[Array]:
    """Floats are standard normal, and indices lie inside their tables."""
    names = [symbol.leaf.name for symbol in executable.symbols]
    for name in sorted(sizes.keys() - names):
        raise CompileError(f'no input has the size "{name}"{suggestion(name, names)}')
    values = {symbol: sizes.get(symbol.leaf.name, DEFAULT_SIZE) for symbol in executable.symbols}
    return [
        _draw(
            port.name,
            evaluate_shape(port.layout.shape, values),
            executable.tensors[port.tensor].dtype,
            seed,
            None if port.bound is None else evaluate(port.bound, values),
        )
        for port in executable.inputs
    ]
