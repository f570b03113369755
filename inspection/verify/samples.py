"""Seeded inputs and weights, for a model that comes without its own, and calls of other sizes."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from zlib import crc32

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from meshloom.core.dtypes import DType
from meshloom.core.errors import CompileError, Error, suggestion
from meshloom.core.executable import Executable
from meshloom.core.sizes import evaluate, evaluate_shape, in_order
from meshloom.dialects.relax.function import entry_function, parameters
from meshloom.dialects.relax.types import spec_of
from meshloom.inspection.intermediate_ir import DEFAULT_SIZE
from meshloom.runtime.arrays import Array, numpy_dtype
from meshloom.runtime.session.signature import Signature, bind_inputs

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


def resized_calls(executable: Executable, inputs: Sequence[Array]) -> list[list[Array]]:
    """For each symbol, the same values cut down to a smaller size and to 1, and repeated to a
    larger one, as far as the program accepts those. A repeated index could name one row of state
    twice, so a program with state gets no larger call.
    """
    given, calls = bind_inputs(executable, [x.shape for x in inputs]), []
    for symbol in in_order(executable.symbols):
        size = given[symbol]
        larger = [] if executable.states else [size + max(min(size, 32), 2) | 1]
        for other in {n: None for n in (size - 1, 1, *larger) if n > 0 and n != size}:
            values = given | {symbol: other}
            shapes = [evaluate_shape(port.layout.shape, values) for port in executable.inputs]
            with suppress(Error, IndexError, ValueError):
                call = list(map(_resized, inputs, shapes))
                Signature(executable, tuple(shapes)).cut(call)
                calls.append(call)
    return calls


def _resized(array: Array, shape: Sequence[int]) -> Array:
    for axis, size in enumerate(shape):
        array = array if size == array.shape[axis] else array.take(range(size), axis, mode="wrap")
    return array
