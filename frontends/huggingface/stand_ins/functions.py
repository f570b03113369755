"""Stand-ins for the functions of PyTorch whose traces a step cannot use as they are."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true
from transformers import masking_utils


@contextmanager
def substituted(model: nn.Module) -> Iterator[None]:
    functions = patch.multiple(
        torch,
        tensor=partial(_tensor, torch.tensor),
        rms_norm=partial(_rms_norm, torch.rms_norm),
        polar=lambda length, angle: _Complex(length * angle.cos(), length * angle.sin()),
        view_as_complex=lambda pairs: _Complex(pairs[..., 0], pairs[..., 1]),
        view_as_real=lambda z: torch.stack([z.real, z.imag], -1),
    )
    own_max = patch.object(inspect.getmodule(type(model)), "max", _max, create=True)
    with functions, own_max, _without_empty_blocks():
        yield


@contextmanager
def _without_empty_blocks() -> Iterator[None]:
    """A multimodal model lets the tokens of an image see each other, as a block. For text it fills
    the numbers of the blocks with -1, and its mask is then the causal one.
    """
    full, empty = torch.full, list[Tensor]()

    def noted(size: Any, fill_value: Any, **options: Any) -> Tensor:
        made = full(size, fill_value, **options)
        empty.extend([made] * (type(fill_value) is int and fill_value == -1))
        return made

    def masking(make: Any, *args: Any, block_sequence_ids: Any = None, **options: Any) -> Any:
        blocks = block_sequence_ids
        if blocks is None or any(blocks is each and not each._version for each in empty):
            return make(*args, **options)
        return make(*args, block_sequence_ids=blocks, **options)

    makers = masking_utils.LAYER_PATTERN_TO_MASK_FUNCTION_MAPPING
    own = {kind: partial(masking, make) for kind, make in makers.items() if callable(make)}
    with patch.object(torch, "full", noted), patch.dict(makers, own):
        yield


def _tensor(make: Any, data: Any, *, device: Any = None, **options: Any) -> Tensor:
    """A constant that the model makes beside its weights, on the meta device, has no value."""
    made: Tensor = make(data, **options)
    return made if device is None else made.to(device)


def _rms_norm(norm: Any, x: Tensor, *args: Any, **options: Any) -> Tensor:
    """At a rank of 4, PyTorch looks for the channels-last layout, and so asks if there are several
    tokens. The step would then refuse one.
    """
    normed: Tensor = norm(x[None, None] if x.dim() == 4 else x, *args, **options)
    return normed[0, 0] if x.dim() == 4 else normed


def _max(*given: Any, **options: Any) -> Any:
    """PyTorch keeps a maximum that is always the same side, and then cannot broadcast by it."""
    match given:
        # It allows for a step of no tokens. The comparison rules that out, as a guard.
        case (int(least), torch.SymInt() as size) if statically_known_true(least + 1 >= size):
            return least if least >= size else size
    return max(*given, **options)


@dataclass(frozen=True, eq=False)
class _Complex:
    """A complex tensor as two real ones, with what rotary embeddings do to it."""

    real: Tensor
    imag: Tensor

    @property
    def device(self) -> torch.device:
        return self.real.device

    def to(self, device: torch.device) -> _Complex:
        return _Complex(self.real.to(device=device), self.imag.to(device=device))

    def unsqueeze(self, dim: int) -> _Complex:
        return _Complex(self.real.unsqueeze(dim), self.imag.unsqueeze(dim))

    def __getitem__(self, index: Any) -> _Complex:
        return _Complex(self.real[index], self.imag[index])

    def __mul__(self, other: _Complex | Tensor | float) -> _Complex:
        if not isinstance(other, _Complex):
            return _Complex(self.real * other, self.imag * other)
        real = self.real * other.real - self.imag * other.imag
        return _Complex(real, self.real * other.imag + self.imag * other.real)
