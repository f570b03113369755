"""The mesh: workers arranged along named axes."""

from __future__ import annotations

import keyword
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Never

from meshloom.core.errors import ShardingError
from meshloom.core.sizes import Expr, Size, rank

MAX_WORKERS = 4096
MAX_AXES = 16

STAGE_AXIS = "pp"
"""The axis that holds a pipeline's stages."""


@dataclass(frozen=True, init=False, repr=False)
class Mesh:
    """Named axes of workers, the first outermost: `Mesh(dp=2, tp=4)`. `Mesh()` is one worker."""

    axes: tuple[str, ...]
    shape: tuple[int, ...]

    def __init__(self, /, *unnamed: Never, **axes: int) -> None:
        if unnamed:
            raise ShardingError("mesh: name each axis, as in Mesh(tp=2) or Mesh(dp=2, tp=4)")
        if len(axes) > MAX_AXES:
            raise ShardingError(f"mesh: {len(axes)} axes exceed {MAX_AXES}")
        for name, size in axes.items():
            if not (name.isascii() and name.isidentifier()) or keyword.iskeyword(name):
                raise ShardingError(f'mesh: "{name}" cannot name an axis')
            if type(size) is not int or size < 1:
                raise ShardingError(f"mesh: the size of {name} must be 1 or more, not {size!r}")
        if (count := math.prod(axes.values())) > MAX_WORKERS:
            shown = count if count < 1 << 64 else "so many"
            raise ShardingError(f"mesh: {shown} workers exceed {MAX_WORKERS}")
        object.__setattr__(self, "axes", tuple(axes))
        object.__setattr__(self, "shape", tuple(axes.values()))

    @staticmethod
    def parse(text: str, *, keep_case: bool = False) -> Mesh:
        """Reads `dp=2,tp=4`, and also `DP = 2 TP = 4`."""
        axes: dict[str, int] = {}
        tidy = " ".join(str(text).split()).replace(" =", "=").replace("= ", "=").removesuffix(",")
        for part in re.split(" ?, ?| ", tidy.strip() if keep_case else tidy.strip().lower()):
            match = re.fullmatch(r"(\w+)=(-?\d{1,18})", part)
            if match is None:
                raise ShardingError(f'mesh: cannot read "{text}"; write it as tp=2 or dp=2,tp=4')
            if match[1] in axes:
                raise ShardingError(f'mesh: "{text}" names the axis {match[1]} twice')
            axes[match[1]] = int(match[2])
        return Mesh(**axes)

    def __str__(self) -> str:
        return ", ".join(f"{a}={n}" for a, n in zip(self.axes, self.shape, strict=True))

    def __repr__(self) -> str:
        return f"Mesh({self})"

    @property
    def size(self) -> int:
        """The number of workers."""
        return math.prod(self.shape)

    @property
    def ranks(self) -> tuple[Size, ...]:
        """The coordinates of the worker that runs a program, as sizes."""
        return tuple(map(rank, self.axes, self.shape))

    @property
    def stage_count(self) -> int:
        return self.size // self.of_stage.size

    @property
    def of_stage(self) -> Mesh:
        """The workers of one stage of a pipeline."""
        axes = zip(self.axes, self.shape, strict=True)
        return Mesh(**{axis: size for axis, size in axes if axis != STAGE_AXIS})

    def joined(self, axes: Sequence[int]) -> tuple[Size, int]:
        """The running worker's coordinate on these axes taken as one, and that axis's size."""
        worker: Size = 0
        for axis in axes:
            worker = worker * self.shape[axis] + rank(self.axes[axis], self.shape[axis])
        return worker, math.prod(self.shape[axis] for axis in axes)

    def coordinates(self, worker: int) -> tuple[int, ...]:
        return tuple(worker // math.prod(self.shape[i + 1 :]) % n for i, n in enumerate(self.shape))

    def rank_values(self, worker: int) -> dict[Expr, int]:
        """What `ranks` stand for on one worker."""
        pairs = zip(self.ranks, self.coordinates(worker), strict=True)
        return {name: value for name, value in pairs if isinstance(name, Expr)}

    def groups(self, axis: str) -> list[tuple[int, ...]]:
        """The sets of workers that differ only along `axis`, each in the order of that axis.

        It may be several, as in `"dp,tp"`.
        """
        along, found = set(map(self.axes.index, axis.split(","))), defaultdict(list)
        for worker in range(self.size):
            others = (at for n, at in enumerate(self.coordinates(worker)) if n not in along)
            found[tuple(others)].append(worker)
        return list(map(tuple, found.values()))
