"""A row's results: checking Meshloom's answer, judging its time, and printing both."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from torch import Tensor

from cpu.options import Options

MESHLOOM = "meshloom"
LINE = "{:<30} {:>12}  {:<14} {:>12} {:>7} {:>8}  {:<10} {:>7}  {}"
HEADING = LINE.format("row", MESHLOOM, "peer", "", "ratio", "target", "verdict", "error", "")


class WrongAnswer(Exception):
    """A wrong answer is not timed."""


def checked_error(actual: Tensor, expected: Tensor, tolerance: float) -> float:
    """The distance from eager PyTorch's answer, over that answer's norm."""
    if actual.shape != expected.shape:
        raise WrongAnswer(f"the shape is {list(actual.shape)}, not {list(expected.shape)}")
    error = float((actual.double() - expected).norm() / expected.double().norm())
    if not error <= (tolerance if expected.is_floating_point() else 0):
        raise WrongAnswer(f"the relative error against eager PyTorch is {error:.2g}")
    return error


@dataclass(frozen=True)
class Target:
    """A `speedup` over the fastest of `peers`, or else a time of at most `seconds`."""

    speedup: float = 0
    peers: tuple[str, ...] = ()
    seconds: float = 0


@dataclass(frozen=True)
class Result:
    """`seconds` has each system's time. With `tokens`, that many took it, and a rate is shown.

    `part` tells apart the results of one row. If they `are_bytes`, less is better likewise.
    """

    seconds: Mapping[str, float]
    target: Target
    error: float
    part: str = ""
    tokens: int = 0
    note: str = ""
    are_bytes: bool = False

    def line(self, row: str, judged: bool) -> str:
        own, target = self.seconds[MESHLOOM], self.target
        others = sorted(self.seconds.keys() - {MESHLOOM}, key=self.seconds.__getitem__)
        peer = next((each for each in others if each in target.peers), next(iter(others), ""))
        absent = [each for each in target.peers if each not in others]
        if target.seconds:
            missed = own > target.seconds
        else:
            missed = peer in target.peers and self.seconds[peer] / own < target.speedup
        # A peer that is absent could still turn a win into a miss.
        verdict = "MISSED" if missed else "not judged" if absent else "met"
        notes = [f"{each} {self._figure(self.seconds[each])}" for each in others if each != peer]
        notes += [f"without {', '.join(absent)}"] * bool(absent)
        return LINE.format(
            f"{row} {self.part}",
            self._figure(own),
            peer,
            self._figure(self.seconds[peer]) if peer else "",
            f"{self.seconds[peer] / own:.2f}x" if peer else "",
            self._figure(target.seconds) if target.seconds else f"{target.speedup:.2f}x",
            verdict if judged else "not judged",
            f"{self.error:.1e}",
            "; ".join(filter(None, [self.note, *notes])),
        ).rstrip()

    def _figure(self, seconds: float) -> str:
        if self.are_bytes:
            return f"{seconds / 1e6:.2f} MB"
        if self.tokens:
            return f"{self.tokens / seconds:.1f} tok/s"
        scale, unit = (1e6, "us") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
        return f"{seconds * scale:.4g} {unit}"


Row: TypeAlias = Callable[[Options], Iterator[Result]]
