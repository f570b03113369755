"""What the compiler needs to know about a CPU."""

from dataclasses import dataclass

from meshloom.core.errors import CompileError, suggestion
from meshloom.core.rates import Rates

_COLLECTIVE_SECONDS = 2e-6
"""Nominal: a few cache lines pass between cores."""

_LAUNCH_SECONDS, _STEP_SECONDS = 5e-7, 2e-9

_LINE = 16
"""The f32 values in a cache line."""


@dataclass(frozen=True)
class Cpu:
    """A vector instruction set, with that many `registers` of `lanes` f32 values each.

    Code that is tiled for one runs on any other, and gives the same bits, but is slower there.
    `copy_rate` and `multiply_rate` are one core's bytes and FLOPs in a second, to plan with.
    """

    arch: str
    lanes: int
    registers: int
    copy_rate: int = 2**34
    multiply_rate: int = 2**36

    @property
    def rates(self) -> Rates:
        """Over shared memory, a collective moves up to four bytes for each that a ring sends."""
        flops, copy = self.multiply_rate, self.copy_rate
        return Rates(
            flops, flops, copy, copy / 4, _COLLECTIVE_SECONDS, _LAUNCH_SECONDS, _STEP_SECONDS
        )

    @property
    def rows(self) -> int:
        """The rows of a matmul's register tile, whose sums take three quarters of the registers."""
        return 3 * self.registers // 8

    @property
    def panel(self) -> int:
        """The columns of a packed weight that lie side by side in memory: two vectors."""
        return 2 * self.lanes

    @property
    def columns(self) -> int:
        """Those of a GEMM's register tile, if they divide its result. Two panels by half the rows
        need fewer loads, which counts where each load takes a whole cache line.
        """
        return self.panel * (2 if self.lanes >= _LINE else 1)

    @property
    def depth(self) -> int:
        """The steps of a matmul's sum between stores. One panel of this depth stays in the first
        cache while all the rows pass it. Two come from the second in any case, so they go deeper.
        """
        return 256 * self.columns // self.panel

    @staticmethod
    def named(arch: str) -> "Cpu":
        if (cpu := CPUS.get(arch.strip().lower())) is None:
            known = ", ".join(CPUS)
            raise CompileError(
                f'there is no CPU architecture "{arch}"; there are {known}{suggestion(arch, CPUS)}'
            )
        return cpu


CPUS = {cpu.arch: cpu for cpu in (Cpu("avx2", 8, 16), Cpu("avx512", 16, 32), Cpu("neon", 4, 32))}

DEFAULT_CPU = CPUS["avx2"]
"""What kernels are tiled for where no machine is asked."""
