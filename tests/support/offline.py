"""Compiling Triton kernels for a card that is not there."""

import linecache
import re

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from meshloom.core.dtypes import DType
from meshloom.core.executable import Launch
from meshloom.core.sizes import evaluate, leaves

SM90 = GPUTarget("cuda", 90, 32)
SM90_SHARED_MEMORY = 232_448


def compile_launch(executable, launch, worker=0, ones=False):
    """With the alignment that a real launch would report. Triton folds sizes that are `ones`."""
    kernel = launch.kernel
    filename = f"<offline {kernel.name} {hash(kernel.source)}>"
    linecache.cache[filename] = (len(kernel.source), None, kernel.source.splitlines(True), filename)
    namespace = {"__name__": "offline"}
    exec(compile(kernel.source, filename, "exec"), namespace)
    function = namespace[kernel.name]
    dtypes = [executable.tensors[tensor].dtype for tensor in launch.tensors]
    types = ["*u1" if d is DType.BOOL else "*" + re.sub("^f", "fp", d.text) for d in dtypes]
    ranks, constants = executable.mesh.rank_values(worker), {}
    for name, size in zip(function.arg_names[len(types) :], kernel.sizes, strict=True):
        if leaves(size) and leaves(size) <= ranks.keys():
            constants[name] = evaluate(size, ranks)
        elif ones:
            constants[name] = 1
        types.append("constexpr" if name in constants else "i32")
    aligned = {(position,): [["tt.divisibility", 16]] for position in range(len(dtypes))}
    source = ASTSource(
        function, dict(zip(function.arg_names, types, strict=True)), constants, aligned
    )
    options = {"num_warps": kernel.warps, "num_stages": kernel.stages, "enable_fp_fusion": False}
    return triton.compile(source, target=SM90, options=options)


def compile_all(executable, worker=0, ones=False):
    """Each distinct kernel's name, with what Triton made of it."""
    launches = {s.kernel.name: s for s in executable.steps if isinstance(s, Launch)}
    return {name: compile_launch(executable, s, worker, ones) for name, s in launches.items()}
