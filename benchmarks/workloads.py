"""The calls that are timed: a model with random weights, its inputs, and the work that it needs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from models import Decoder, Encoder, Shape
from settings import DEVICE, Settings

CONTEXT = 1024
Model = TypeVar("Model", bound=nn.Module)


@dataclass(frozen=True)
class Workload:
    """`history` are the tokens in the cache before the call.

    `elements` and `operations` are the least that a call must read and compute.
    """

    construct: Callable[[], Decoder | Encoder]
    inputs: tuple[Tensor, ...]
    elements: int
    operations: int
    history: Tensor | None = None

    @property
    def is_decode(self) -> bool:
        return self.inputs[0].shape[1] == 1


@torch.no_grad()
def randomized(construct: Callable[[], Model], dtype: torch.dtype) -> Model:
    """The same weights each time, scaled so that an error in any layer shows in the result."""
    with DEVICE:
        model = construct().eval().requires_grad_(False)
    generator = torch.Generator(DEVICE).manual_seed(0)
    for name, weight in model.named_parameters():
        weight.normal_(generator=generator)
        if weight.ndim == 1:
            weight.div_(10).add_(name.endswith("weight"))
        elif "embed" not in name:
            # Attention that is spread evenly would hide which keys it reads.
            weight.mul_((1.5 if "qkv" in name else 1) / weight.shape[1] ** 0.5)
    return model.to(dtype)


def random_tokens(shape: Shape, batch: int, length: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(shape.vocabulary, (batch, length), generator=generator).to(DEVICE)


def _layer_weights(shape: Shape, mlp_matmuls: int) -> int:
    attention = 2 * (shape.heads + shape.kv_heads) * shape.head_width
    return shape.layers * shape.hidden * (attention + mlp_matmuls * shape.inner)


def _attention_operations(shape: Shape, pairs: int) -> int:
    """For so many pairs of a query and a key that it sees."""
    return 4 * shape.layers * shape.hidden * pairs


def decode(name: str, batch: int, settings: Settings) -> Workload:
    shape, batch, context = settings.shape(name), settings.count(batch), settings.count(CONTEXT)
    tokens = random_tokens(shape, batch, context)
    weights = _layer_weights(shape, 3) + shape.vocabulary * shape.hidden
    cache = 2 * shape.layers * batch * context * shape.kv_heads * shape.head_width
    return Workload(
        partial(Decoder, shape, batch, context),
        (tokens[:, -1:].clone(), torch.tensor([context - 1], device=DEVICE)),
        weights + cache,
        2 * batch * weights + _attention_operations(shape, batch * context),
        tokens[:, :-1],
    )


def prefill(name: str, length: int, settings: Settings) -> Workload:
    shape, length = settings.shape(name), settings.count(length)
    layers, head = _layer_weights(shape, 3), shape.vocabulary * shape.hidden
    return Workload(
        partial(Decoder, shape, 1, length),
        (random_tokens(shape, 1, length), torch.arange(length, device=DEVICE)),
        layers + head,
        2 * (length * layers + head) + _attention_operations(shape, length * (length + 1) // 2),
    )


def encode(name: str, batch: int, length: int, settings: Settings) -> Workload:
    shape, batch, length = settings.shape(name), settings.count(batch), settings.count(length)
    weights = _layer_weights(shape, 2)
    return Workload(
        partial(Encoder, shape, length),
        (random_tokens(shape, batch, length),),
        weights,
        2 * batch * length * weights + _attention_operations(shape, batch * length**2),
    )
