"""Drawing random numbers outside a compiled program."""

from meshloom.core.errors import CompileError
from meshloom.core.sizes import Shape
from meshloom.dialects.syntax import Spec
from meshloom.driver.reference.evaluator import run_kernel
from meshloom.frontends.builder.random import RANDOM
from meshloom.runtime.arrays import Array, dtype_of


def evaluate(keys: Array, shape: Shape, kind: str, generator: str) -> Array:
    """Runs the kernel that a compiled program would."""
    if not all(isinstance(size, int) for size in shape):
        raise CompileError("a size can be symbolic only in a graph")
    options = {"shape": shape, "kind": kind, "generator": generator}
    kernel = RANDOM.definition.kernel([Spec(keys.shape, dtype_of(keys.dtype))], options)
    return run_kernel(kernel, [keys], {})[0]
