"""Compiling Triton kernels for a GPU that is not there."""

import linecache
import re
import subprocess
import tempfile

import triton
from triton._utils import canonicalize_dtype
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from meshloom.core.executable import Launch
from meshloom.core.sizes import evaluate, leaves
from meshloom.runtime.targets.launching import launch_options

SM90_SHARED_MEMORY = 232_448


def target_of(gpu):
    if gpu.capability:
        return GPUTarget("cuda", gpu.capability, 32)
    return GPUTarget("hip", gpu.arch, 64)


def compile_launch(executable, launch, worker=0, ones=False):
    """With the alignment that a real launch would report. Triton folds sizes that are `ones`."""
    kernel = launch.kernel
    filename = f"<offline {kernel.name} {hash(kernel.source)}>"
    linecache.cache[filename] = (len(kernel.source), None, kernel.source.splitlines(True), filename)
    namespace = {"__name__": "offline"}
    exec(compile(kernel.source, filename, "exec"), namespace)
    function = namespace[kernel.name]
    dtypes = [executable.tensors[tensor].dtype for tensor in launch.tensors]
    elements = [canonicalize_dtype(dtype.library_name) for dtype in dtypes]
    types = [f"*{element}" for element in elements]
    types += [f"tensordesc<{elements[d.position]}{list(d.box)}>" for d in kernel.descriptors]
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
    return triton.compile(source, target_of(executable.gpu), launch_options(kernel))


def resources(compiled):
    """The registers of a thread, and the bytes that it spills to its stack."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return tuple(int(re.search(rf"\b{name}:(\d+)", usage)[1]) for name in ("REG", "STACK"))


def compile_all(executable, worker=0, ones=False):
    """Each distinct kernel's name, with what Triton made of it."""
    launches = {s.kernel.name: s for s in executable.steps if isinstance(s, Launch)}
    return {name: compile_launch(executable, s, worker, ones) for name, s in launches.items()}
