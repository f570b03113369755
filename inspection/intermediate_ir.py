"""Printing and running IR at any point of the passes, with no more passes than that takes."""

import math
from collections.abc import Mapping
from zlib import crc32

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from meshloom.core.dtypes import DType
from meshloom.core.errors import CompileError, suggestion
from meshloom.core.executable import reads
from meshloom.core.sizes import evaluate_shape
from meshloom.core.targets import CodeGenerator, Target, TargetName
from meshloom.dialects import tile
from meshloom.dialects.dist import LOCAL_VIEW, MESH, has_global_view
from meshloom.dialects.rewriting import rewrite_graphs
from meshloom.dialects.stages import stage_functions
from meshloom.dialects.tir.kernel import Kernel
from meshloom.dialects.tir.ops import FuncOp
from meshloom.dialects.tir.reader import read_kernel
from meshloom.driver.pass_manager.context import PassContext
from meshloom.driver.pass_manager.runner import run_passes
from meshloom.lowering.assemble import assemble
from meshloom.lowering.legalize_ops import LegalizeOps
from meshloom.lowering.llvm.printer import llvm_namer, print_llvm
from meshloom.lowering.numpy.printer import numpy_library, print_numpy
from meshloom.lowering.triton.convert_tir_to_tile import ConvertTIRToTile
from meshloom.lowering.triton.printer import print_triton, triton_library
from meshloom.passes.buffers.compact_buffers import CompactBuffers
from meshloom.passes.schedule.cpu.vectorize import VectorizeBlocks
from meshloom.passes.schedule.schedule_kernels import ScheduleKernels
from meshloom.passes.sharding.local_view.lower_to_local_view import LowerGlobalViewToLocalView
from meshloom.passes.sharding.propagation.propagate_sharding import (
    DropAnnotation,
    PropagateSharding,
)
from meshloom.passes.simplify.flatten import flatten
from meshloom.passes.stages.connect_stages import ConnectStages
from meshloom.runtime.arrays import Array, numpy_dtype
from meshloom.runtime.session.session import open_session
from meshloom.runtime.weights.checkpoint import ArrayWeights

DEFAULT_SIZE = 5
MAX_SEEDED = 1 << 31


def _completed(module: ModuleOp, target: Target) -> ModuleOp:
    """A copy with only calls of kernels that the target can print.

    Annotations that have not been propagated are ignored, so such a module runs on one worker.
    """
    module = module.clone()
    flatten(module)
    passes: list[ModulePass] = [LegalizeOps()]
    if has_global_view(module):
        passes += [PropagateSharding(), LowerGlobalViewToLocalView()]
    elif LOCAL_VIEW not in module.attributes and not stage_functions(module):
        rewrite_graphs(module, DropAnnotation())
        module.attributes.pop(MESH, None)
    passes.append(ConnectStages())
    if target.generator != "numpy":
        passes += [ScheduleKernels.of(target, {}), CompactBuffers()]
    if target.generator == "triton":
        passes.append(ConvertTIRToTile())
    if target.generator == "llvm":
        passes.append(VectorizeBlocks(target.cpu.arch))
    # These are no passes that the user asked for, to steer or to watch.
    with PassContext():
        run_passes(passes, module)
    return module


def _has_tiles(module: ModuleOp) -> bool:
    return any(isinstance(op, tile.KernelOp) for op in module.ops)


def _tir_kernels(module: ModuleOp, target: TargetName) -> dict[str, Kernel]:
    functions = (
        op for op in _completed(module, Target.named(target)).ops if isinstance(op, FuncOp)
    )
    return {op.sym_name.data: read_kernel(op) for op in functions}


def kernel_source(module: ModuleOp, generator: CodeGenerator) -> str:
    """One Python module, or an LLVM module for each launch."""
    if generator == "triton":
        library, name = triton_library(), triton_library().namer()
        ops = _completed(module, Target.named("cuda")).ops
        tiled = (op for op in ops if isinstance(op, tile.KernelOp))
        return library.module(launch.source for op in tiled for launch in print_triton(op, name))
    if _has_tiles(module):
        language = "NumPy" if generator == "numpy" else "LLVM"
        raise CompileError(f"{language} is printed from tir; leave out convert-tir-to-tile")
    if generator == "llvm":
        name, kernels = llvm_namer(), _tir_kernels(module, "cpu").items()
        return "\n".join(each.source for n, k in kernels for each in print_llvm(k, name, n))
    name, kernels = numpy_library().namer(), _tir_kernels(module, "numpy").items()
    return numpy_library().module(print_numpy(k, name(n), n).source for n, k in kernels)


def seeded(name: str, shape: tuple[int, ...], dtype: DType, seed: int) -> Array:
    """Values that depend only on the tensor's name, so that every form of a module gets the same.

    Floats are multiples of 1/64 in [-1, 1], whose short sums are exact in any order. Integers are
    0 to 7, and distinct as far as they can be, so that they can serve as indices.
    """
    if math.prod(max(size, 1) for size in shape) > MAX_SEEDED or len(shape) > 32:
        raise CompileError(f'"{name}" is too large to make up values for: {list(shape)}')
    random = np.random.default_rng([seed, crc32(name.encode())])
    values: Array
    if dtype.is_float:
        values = random.integers(-64, 65, shape) / 64
    else:
        values = np.resize(random.permutation(8), shape) % (2 if dtype is DType.BOOL else 8)
    return np.asarray(values).astype(numpy_dtype(dtype))


def run_module(
    module: ModuleOp,
    on: TargetName = "numpy",
    seed: int = 0,
    sizes: Mapping[str, int] | None = None,
) -> list[Array]:
    """The results on seeded inputs and weights. Tile kernels run under Triton's interpreter."""
    target = Target.named("interpret" if _has_tiles(module) else on)
    executable = assemble(_completed(module, target), target)
    declared = executable.symbols
    names = [symbol.leaf.name for symbol in declared]
    for size in (sizes or {}).keys() - names:
        raise CompileError(f'no input has the size "{size}"{suggestion(size, names)}')
    values = {symbol: (sizes or {}).get(symbol.leaf.name, DEFAULT_SIZE) for symbol in declared}
    weights = {
        name: seeded(name, evaluate_shape(shape, {}), (read.quantized or read).dtype, seed)
        for weight in executable.weights
        for read in reads(weight.recipe)
        for name, shape in [read.source]
    }
    inputs = [
        seeded(
            p.name, evaluate_shape(p.layout.shape, values), executable.tensors[p.tensor].dtype, seed
        )
        for p in executable.inputs
    ]
    session = open_session(executable, ArrayWeights(weights), "thread")
    try:
        return session.call(inputs)
    finally:
        session.close()
