"""Compiling Triton kernels for a GPU that is not there."""

import re

import triton
from ptx import read_cubin
from triton._utils import canonicalize_dtype
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from meshloom.core.executable import Launch
from meshloom.core.sizes import evaluate, leaves
from meshloom.runtime.targets.launching import launch_options
from meshloom.runtime.targets.source import define
from meshloom.runtime.targets.spills import register_limit, spilled_bytes

SM90_SHARED_MEMORY = 232_448


def target_of(gpu):
    if gpu.capability:
        return GPUTarget("cuda", gpu.capability, 32)
    return GPUTarget("hip", gpu.arch, 64)


def compile_launch(executable, launch, worker=0):
    """With the alignment that a real launch would report, and the registers that it would get."""
    kernel = launch.kernel
    function = define(kernel.name, kernel.source)
    dtypes = [executable.tensors[tensor].dtype for tensor in launch.tensors]
    elements = [canonicalize_dtype(dtype.library_name) for dtype in dtypes]
    types = [f"*{element}" for element in elements]
    types += [f"tensordesc<{elements[d.position]}{list(d.box)}>" for d in kernel.descriptors]
    ranks, constants = executable.mesh.rank_values(worker), {}
    for name, size in zip(function.arg_names[len(types) :], kernel.sizes, strict=True):
        if leaves(size) and leaves(size) <= ranks.keys():
            constants[name] = evaluate(size, ranks)
        types.append("constexpr" if name in constants else "i32")
    aligned = {(position,): [["tt.divisibility", 16]] for position in range(len(dtypes))}
    source = ASTSource(
        function, dict(zip(function.arg_names, types, strict=True)), constants, aligned
    )
    target, options = target_of(executable.gpu), launch_options(kernel)
    while "cubin" in (compiled := triton.compile(source, target, options)).asm:
        limit = register_limit(*resources(compiled), kernel.warps)
        if (limit or 0) <= options.get("maxnreg", 0):
            break
        options["maxnreg"] = limit
    return compiled


def resources(compiled):
    """The registers of a thread, and the bytes of them that it spills."""
    if "cubin" in compiled.asm:
        cubin = read_cubin(lambda start, size: compiled.asm["cubin"][start : start + size])
        return cubin.registers, spilled_bytes(cubin.local_bytes, cubin.ptx)
    registers, spilled = (
        int(re.search(rf"\.{name}:\s+(\d+)", compiled.asm["amdgcn"])[1])
        for name in ("vgpr_count", "private_segment_fixed_size")
    )
    return registers, spilled


def compile_all(executable, worker=0):
    """Each distinct kernel's name, with what Triton made of it."""
    launches = {s.kernel.name: s for s in executable.steps if isinstance(s, Launch)}
    return {name: compile_launch(executable, s, worker) for name, s in launches.items()}
