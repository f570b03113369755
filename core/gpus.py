"""What the compiler needs to know about a GPU."""

from dataclasses import dataclass

from meshloom.core.errors import CompileError, suggestion
from meshloom.core.rates import Rates

_RATES = {
    "sm_80": Rates(310e12, 20e12, 2.0e12, 300e9, 10e-6),
    "sm_86": Rates(70e12, 36e12, 0.9e12, 30e9, 20e-6),
    "sm_89": Rates(165e12, 83e12, 1.0e12, 30e9, 20e-6),
    "sm_90": Rates(990e12, 67e12, 3.3e12, 450e9, 10e-6),
    "sm_100": Rates(2250e12, 75e12, 8.0e12, 900e9, 10e-6),
    "sm_120": Rates(210e12, 105e12, 1.8e12, 60e9, 20e-6),
    "gfx942": Rates(1300e12, 160e12, 5.3e12, 450e9, 10e-6),
}


@dataclass(frozen=True)
class Gpu:
    """`shared_memory` is the most bytes that one program may stage. `processors` counts the SMs."""

    arch: str
    shared_memory: int
    processors: int

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability, such as 90, or 0 for another maker's GPU."""
        return int(self.arch[3:]) if self.arch.startswith("sm_") else 0

    @property
    def has_dependent_launch(self) -> bool:
        return self.capability >= 90

    @property
    def has_descriptors(self) -> bool:
        return self.capability >= 90

    @property
    def rates(self) -> Rates:
        """A GPU that is not listed gets those of the listed one that is nearest in capability."""
        nearest = min(GPUS.values(), key=lambda each: abs(each.capability - self.capability))
        return _RATES.get(self.arch, _RATES[nearest.arch])

    @staticmethod
    def named(arch: str) -> "Gpu":
        """The usual GPU of an architecture."""
        if (gpu := GPUS.get(arch.strip().lower())) is None:
            known = ", ".join(GPUS)
            raise CompileError(
                f'there is no architecture "{arch}"; there are {known}{suggestion(arch, GPUS)}'
            )
        return gpu


GPUS = {
    gpu.arch: gpu
    for gpu in (
        Gpu("sm_80", 163 * 1024, 108),
        Gpu("sm_86", 99 * 1024, 82),
        Gpu("sm_89", 99 * 1024, 128),
        Gpu("sm_90", 227 * 1024, 132),
        Gpu("sm_100", 227 * 1024, 148),
        Gpu("sm_120", 99 * 1024, 170),
        Gpu("gfx942", 64 * 1024, 304),
    )
}

DEFAULT_GPU = GPUS["sm_90"]
"""What kernels are made for where there is no GPU to ask."""
