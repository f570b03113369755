"""What a program is compiled for: a target's name, and the hardware that it is tiled for."""

from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

from meshloom.core.cpus import CPUS, DEFAULT_CPU, Cpu
from meshloom.core.errors import CompileError
from meshloom.core.gpus import DEFAULT_GPU, Gpu
from meshloom.core.rates import Rates

TargetName: TypeAlias = Literal["cpu", "numpy", "cuda", "interpret"]
CodeGenerator: TypeAlias = Literal["llvm", "numpy", "triton"]

TARGET_NAMES: tuple[TargetName, ...] = get_args(TargetName)
TRITON_TARGETS: tuple[TargetName, ...] = ("cuda", "interpret")
"""Their kernels are Triton's, and their buffers are PyTorch tensors. The others need neither."""


@dataclass(frozen=True)
class Target:
    """`hardware` is a `Cpu` for "cpu" and a `Gpu` for the Triton targets. NumPy code has none."""

    name: TargetName
    hardware: Cpu | Gpu | None = None

    @staticmethod
    def named(name: TargetName, arch: str | None = None) -> "Target":
        """With the usual hardware of `arch`, or else a default that no machine is asked for."""
        if name in TRITON_TARGETS:
            return Target(name, DEFAULT_GPU if arch is None else Gpu.named(arch))
        if name == "cpu":
            return Target(name, DEFAULT_CPU if arch is None else Cpu.named(arch))
        if arch is not None:
            raise CompileError(f'the target "{name}" has no architecture, so it cannot be {arch}')
        return Target(name)

    @property
    def generator(self) -> CodeGenerator:
        """What the kernels are printed as, which also decides how they are scheduled."""
        if self.name in TRITON_TARGETS:
            return "triton"
        return "numpy" if self.hardware is None else "llvm"

    @property
    def arch(self) -> str | None:
        return self.hardware.arch if self.hardware else None

    @property
    def gpu(self) -> Gpu:
        """The hardware of a Triton target."""
        assert isinstance(self.hardware, Gpu), self
        return self.hardware

    @property
    def cpu(self) -> Cpu:
        """The hardware of the target "cpu"."""
        assert isinstance(self.hardware, Cpu), self
        return self.hardware

    def __str__(self) -> str:
        return f"{self.name} on {self.arch}" if self.arch else self.name


def nominal_rates(arch: str) -> Rates:
    return (Cpu if target_of_arch(arch) == "cpu" else Gpu).named(arch).rates


def target_of_arch(arch: str) -> TargetName:
    """The target that is meant when only an architecture is given."""
    return "cpu" if arch.strip().lower() in CPUS else "cuda"
