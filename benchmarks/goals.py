"""What the figures should be: the targets for speed, and the bound on Meshloom's error."""

import math
from dataclasses import dataclass

from settings import ON_GPU, Figures, Settings

# Meshloom's error may be this many times its worst peer's.
_TOLERANCE = 2
# In f32 a peer may equal the reference exactly, while another order of summation gives about this.
_ROUNDING = 1e-4


@dataclass(frozen=True)
class Target:
    """It holds for one worker at full size, in bf16 on a GPU or in f32 on a CPU."""

    row: str
    figure: str
    least: float = 0
    most: float = math.inf
    subject: str = "meshloom"
    on_cpu: bool = False

    def verdict(self, value: float, settings: Settings) -> str:
        applies, precision = (True, "bf16") if ON_GPU else (self.on_cpu, "f32")
        if (
            not applies
            or settings.precision != precision
            or settings.tiny
            or settings.mesh.size > 1
        ):
            return "not judged"
        return "met" if self.least <= value <= self.most else "missed"


TARGETS = (
    Target("decode-135m", "over torch.compile", 2.5),
    Target("decode-1b", "over torch.compile", 1.45),
    Target("decode-8b", "over torch.compile", 1.1),
    Target("decode-1b", "share of limit", 0.72),
    Target("decode-8b", "share of limit", 0.9),
    Target("batch-1b", "over torch.compile", 1.1),
    Target("prefill-8b", "over torch.compile", 1),
    Target("encoder", "over torch.compile", 1),
    *(Target(f"start-{name}", "over torch.compile", 2) for name in ("135m", "1b", "8b")),
    Target("start-135m", "warm s", most=5, on_cpu=True),
    Target("start-generate-135m", "warm s", most=5, on_cpu=True),
    *(Target(f"generate-{name}", "share of step", 0.9) for name in ("135m", "1b")),
    Target("layers", "growth", most=12, subject="80 layers", on_cpu=True),
    Target("layers", "s", most=10, subject="80 layers", on_cpu=True),
)


def is_accurate(figures: Figures) -> bool:
    """An error that is not a number fails, whoever makes it."""
    errors = {system: each["error"] for system, each in figures.items() if "error" in each}
    if not all(map(math.isfinite, errors.values())):
        return False
    own = errors.pop("meshloom", 0)
    return own <= _TOLERANCE * max(errors.values(), default=0) + _ROUNDING
