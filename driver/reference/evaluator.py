"""Running a relax graph one op at a time on whole tensors, with no pass in between.

It shares only the operators' definitions and the NumPy printer with a compiled program, so that a
fault in any pass shows against it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from meshloom.core.binding import bind_symbols
from meshloom.core.errors import CompileError
from meshloom.core.executable import Read, Recipe, reads
from meshloom.core.layout import place
from meshloom.core.mesh import Mesh
from meshloom.core.sizes import Expr, Size, evaluate, evaluate_shape, substitute
from meshloom.dialects import ccl
from meshloom.dialects.dist import AnnotateOp, DistTensorType, ReshardOp
from meshloom.dialects.local_call import LocalCallOp, stated_types
from meshloom.dialects.recipes import recipe_of
from meshloom.dialects.relax.function import Parameter, entry_function, parameters, return_op
from meshloom.dialects.relax.operator import TensorOp
from meshloom.dialects.relax.ops import KernelCallOp, bind_call
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.rewriting import Kernels
from meshloom.dialects.syntax import Spec
from meshloom.dialects.tir.kernel import Kernel
from meshloom.dialects.tir.reader import read_kernel
from meshloom.lowering.numpy.printer import numpy_library, print_numpy
from meshloom.runtime.arrays import Array, dtype_of, numpy_dtype
from meshloom.runtime.reductions import reduce_arrays
from meshloom.runtime.shard_map import ShardMap, is_replica
from meshloom.runtime.weights.checkpoint import Weights
from meshloom.runtime.weights.loader import check_reads, follow, pack

Symbols = Mapping[Expr, int]


@lru_cache(maxsize=1 << 12)
def _function(kernel: Kernel) -> tuple[Callable[..., None], Sequence[Size]]:
    printed, namespace = print_numpy(kernel, "run", "run"), dict[str, Any]()
    exec(numpy_library().module([printed.source]), namespace)
    return namespace["run"], printed.sizes


def run_kernel(kernel: Kernel, operands: Sequence[Array], symbols: Symbols) -> list[Array]:
    """Operands are converted to the kernel's types. One that it updates is updated in place."""
    function, sizes = _function(kernel)
    given = dict(zip(kernel.inputs, operands, strict=True))
    with np.errstate(all="ignore"):
        arrays = {b: np.asarray(a, numpy_dtype(b.dtype), order="C") for b, a in given.items()}
        for buffer in kernel.parameters[len(operands) :]:
            shape = evaluate_shape(buffer.shape, symbols)
            arrays[buffer] = np.zeros(shape, numpy_dtype(buffer.dtype))
        function(*arrays.values(), *(evaluate(size, symbols) for size in sizes))
    for buffer in given.keys() & kernel.outputs:
        given[buffer][...] = arrays[buffer]
    return [given.get(buffer, arrays[buffer]) for buffer in kernel.outputs]


def _widened(op: TensorOp) -> Kernel:
    operands = [Spec(shape, dtype.wide) for shape, dtype in map(spec_of, op.inputs)]
    options = op.options
    if "dtype" in options:
        options["dtype"] = options["dtype"].wide
    return op.OPERATOR.kernel(operands, **options)


def unsharded_kernel(op: LocalCallOp) -> Kernel | None:
    """One worker's kernel on whole tensors, if its sizes allow that and it asks for no rank."""
    kernel, wholes = read_kernel(op.lookup()), [kind.spec for kind in op.stated]
    declared = [buffer.spec for buffer in kernel.inputs + kernel.outputs]
    values = bind_call(declared, wholes)
    shapes = [tuple(substitute(size, values) for size in spec.shape) for spec in declared]
    if shapes != [spec.shape for spec in wholes]:
        return None
    return None if any(n.leaf.kind == "rank" for n in kernel.leaves) else kernel.substituted(values)


def _exchanged(op: ccl.CollectiveOp, group: Sequence[Array], rank_in_stage: int) -> Array:
    """What the worker at this position in the group gets."""
    if not (op.REDUCES or op.GIVES_STACK):
        group = [group[0 if op.root is None else op.root.data]]
    parts = [np.asarray(each[rank_in_stage] if op.TAKES_STACK else each) for each in group]
    if op.combiner is not None:
        reduce_arrays(op.combiner, parts, total := np.empty_like(parts[0]))
        return total
    return np.stack(parts) if op.GIVES_STACK else parts[0]


def _whole(weight: Parameter) -> Recipe:
    recipe = recipe_of(weight, Mesh())
    if isinstance(recipe, Read):
        return replace(recipe, layout=place(recipe.layout.shape, Mesh()))
    return recipe


class Evaluator:
    """A flat module with its state. With `wide`, every 16-bit float is f32 instead, except inside
    hand-written kernels. A weight is read for its first use, and any value dropped after its last.
    """

    def __init__(self, module: ModuleOp, weights: Weights, wide: bool) -> None:
        function = entry_function(module)
        self._weights, self._wide, self._kernels = weights, wide, Kernels(module)
        self._ops, self._returned = list(function.body.block.ops)[:-1], return_op(function)
        self._parameters: dict[SSAValue, Parameter] = {p.value: p for p in parameters(function)}
        self._recipes = {v: _whole(p) for v, p in self._parameters.items() if p.role == "weight"}
        check_reads((read for recipe in self._recipes.values() for read in reads(recipe)), weights)
        self._last_use = {v: op for op in function.body.block.ops for v in op.operands}
        self._states: dict[SSAValue, Array] = {
            p.value: self._held(np.zeros(evaluate_shape(shape, {}), numpy_dtype(dtype)))
            for p in self._parameters.values()
            if p.role == "state"
            for shape, dtype in [spec_of(p.value)]
        }

    def call(
        self, inputs: Sequence[Array], watch: Callable[[SSAValue, Array], None] | None = None
    ) -> list[Array]:
        """`watch` sees each op's results. The inputs must fit."""
        ports = [p.value for p in self._parameters.values() if p.role == "input"]
        given = list(zip(ports, inputs, strict=True))
        solved = bind_symbols(
            pair for v, array in given for pair in zip(spec_of(v).shape, array.shape, strict=True)
        )
        symbols = {name: n for name, n in solved.items() if isinstance(n, int)}
        live = self._states | {value: self._held(array) for value, array in given}
        for op in self._ops:
            results = self._run(op, list(self._read(op, live)), symbols)
            for value, array in zip(op.results, results, strict=True):
                live[value] = self._held(array)
                if watch:
                    watch(value, live[value])
            for value in (*op.operands, *op.results):
                if self._last_use.get(value, op) is op:
                    live.pop(value, None)
        return [array.copy() for array in self._read(self._returned, live)]

    def _held(self, array: Array) -> Array:
        return np.asarray(array, numpy_dtype(dtype_of(array.dtype).wide) if self._wide else None)

    def _read(self, op: Operation, live: dict[SSAValue, Array]) -> Iterator[Array]:
        for value in op.operands:
            if value not in live:
                recipe = self._recipes[value]
                live[value] = self._held(follow(recipe, pack(recipe, self._weights, 0)))
            yield live[value]

    def _run(self, op: Operation, operands: list[Array], symbols: Symbols) -> list[Array]:
        if isinstance(op, TensorOp):
            return run_kernel(_widened(op) if self._wide else op.kernel, operands, symbols)
        if isinstance(op, AnnotateOp | ReshardOp):
            return operands
        if isinstance(op, LocalCallOp) and (kernel := unsharded_kernel(op)):
            return run_kernel(kernel, operands, symbols)
        if types := stated_types(op):
            return self._run_on_shards(op, types, operands, symbols)
        if isinstance(op, KernelCallOp):
            return run_kernel(self._kernels.of(op), operands, symbols)
        raise CompileError(f"{op.name} has no meaning on one worker")

    def _run_on_shards(
        self, op: Operation, types: list[DistTensorType], operands: list[Array], symbols: Symbols
    ) -> list[Array]:
        """For what is written for the mesh itself, and so can only be taken at its word."""
        mesh, count = types[0].layout.mesh, len(operands)
        shards = [ShardMap(kind.layout, kind.spec.dtype, symbols) for kind in types]
        sizes = [{**symbols, **mesh.rank_values(worker)} for worker in range(mesh.size)]

        def shard(position: int, worker: int) -> Array:
            shape = evaluate_shape(types[position].layout.local_shape, sizes[worker])
            return np.broadcast_to(shards[position].cut(operands[position], worker), shape).copy()

        def results_of(worker: int) -> list[Array]:
            if isinstance(op, ccl.CollectiveOp):
                group = next(each for each in mesh.groups(op.axis.data) if worker in each)
                return [_exchanged(op, [shard(0, peer) for peer in group], group.index(worker))]
            assert isinstance(op, LocalCallOp)
            taken = [shard(position, worker) for position in range(count)]
            return run_kernel(self._kernels.of(op), taken, sizes[worker])

        given = [results_of(worker) for worker in range(mesh.size)]
        wholes = [
            shards[count + n].assemble(
                {w: each[n] for w, each in enumerate(given) if not is_replica(kind.layout, w)}
            )
            for n, kind in enumerate(types[count:])
        ]
        for n, position in enumerate(op.lookup().positions if isinstance(op, LocalCallOp) else ()):
            if position < count:
                operands[position][...] = wholes[n]
                wholes[n] = operands[position]
        return wholes
