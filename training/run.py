"""A training run as plain data: what was asked for, and how far it has come."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace

from meshloom.core.dtypes import DType
from meshloom.training.optimizers import Group, Kind

FIRST_SCALE = 2.0**16
GROWTH_INTERVAL = 2000
"""The loss scale starts, halves and doubles as that of `torch.amp.GradScaler` does."""

_SCALES = 2.0**-24, 2.0**64
"""It stays where f32 holds it, and where doubling can bring it back."""


@dataclass(frozen=True)
class Entry:
    """A tensor of the model's `state_dict`: its name in the IR, and the model's type for it."""

    name: str
    dtype: DType


@dataclass(frozen=True)
class Setup:
    """All that the step is made from besides the forward function, on any mesh.

    `tensors` are the function's weights, and `written` those whose new values it gives.
    """

    kind: Kind
    groups: tuple[Group, ...]
    tensors: tuple[str, ...]
    written: tuple[str, ...]
    entries: Mapping[str, Entry]
    max_grad_norm: float | None = None
    scales_loss: bool = False
    microbatches: int = 1


@dataclass(frozen=True)
class Position:
    """`batches` counts the calls of `step`, and `skipped` those that changed nothing. `steps` has
    each group's updates. `calm` counts those since the loss scale last changed.
    """

    seed: int
    steps: tuple[int, ...]
    batches: int = 0
    skipped: int = 0
    loss_scale: float = 1.0
    calm: int = 0

    @property
    def key(self) -> int:
        """For the next batch's random ops, each of which adds its own number to it."""
        digest = hashlib.sha256(f"{self.seed} {self.batches}".encode()).digest()
        return int.from_bytes(digest[:8], "little") >> 2

    def after(self, is_applied: bool, scales_loss: bool) -> Position:
        new = replace(
            self,
            steps=tuple(count + is_applied for count in self.steps),
            batches=self.batches + 1,
            skipped=self.skipped + (not is_applied),
        )
        if not scales_loss:
            return new
        if is_applied and self.calm + 1 < GROWTH_INTERVAL:
            return replace(new, calm=self.calm + 1)
        scale = self.loss_scale * (2.0 if is_applied else 0.5)
        return replace(new, loss_scale=min(max(scale, _SCALES[0]), _SCALES[1]), calm=0)
