"""`meshloom.random` as a PyTorch op, so that a model that draws runs eagerly and compiles."""

from collections.abc import Sequence

import torch

from meshloom.driver.reference.random_draws import evaluate
from meshloom.frontends.builder.random import RANDOM


@torch.library.custom_op("meshloom::random", mutates_args=())
def draw(key: torch.Tensor, shape: Sequence[int], kind: str, generator: str) -> torch.Tensor:
    drawn = evaluate(key.cpu().numpy(), tuple(shape), kind, generator)
    return torch.from_numpy(drawn).to(key.device)


@draw.register_fake
def _(key: torch.Tensor, shape: Sequence[int], kind: str, generator: str) -> torch.Tensor:
    dtype = torch.float32 if kind in ("uniform", "normal") else torch.int64
    return key.new_empty((*key.shape, *shape), dtype=dtype)


RANDOM.bind(draw)
