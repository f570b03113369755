"""The processor of this machine."""

import os
import platform
from functools import cache
from typing import NamedTuple

from meshloom.core.cpus import CPUS, Cpu
from meshloom.core.errors import CompileError

VARIABLE = "MESHLOOM_CPU"
ARM_MACHINES = ("arm64", "aarch64")


class Processor(NamedTuple):
    """What machine code is generated for, in LLVM's spelling."""

    name: str
    features: str = ""


@cache
def host_processor() -> Processor:
    import llvmlite.binding as llvm

    return Processor(llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())


def host_cpu() -> Cpu:
    """The instruction set to tile for. Code that is tiled for another also runs here."""
    if name := os.environ.get(VARIABLE, "").strip().lower():
        if name not in CPUS:
            raise CompileError(f'{VARIABLE} must be one of {", ".join(CPUS)}, not "{name}"')
        return CPUS[name]
    if platform.machine().lower() in ARM_MACHINES:
        return CPUS["neon"]
    return CPUS["avx512" if "+avx512bw" in host_processor().features.split(",") else "avx2"]
