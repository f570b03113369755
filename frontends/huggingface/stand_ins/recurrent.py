"""Recurrent layers for any number of tokens a step.

Transformers' models share a few functions for convolutions and scans, at which it lets libraries
of kernels take over. Their PyTorch versions loop over the tokens, and some start from zeros.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.functional import silu, softplus
from transformers.activations import ACT2FN

_UNIT_EPSILON = 1e-6


class OwnRecurrence(Exception):
    """The model does more with a state than pass it to one of those functions."""


@contextmanager
def scanning(model: nn.Module, cache: Any) -> Iterator[None]:
    """For one call of the model with this cache."""
    scans = _Scans(cache)
    functions = {
        "causal_conv1d_forward": scans.convolve,
        "mamba_selective_scan": scans.selective,
        "mamba2_chunk_scan": scans.by_heads,
        "torch_chunk_gated_delta_rule": scans.delta_rule,
        "chunk_kimi_delta_attention": scans.delta_rule,
    }
    with ExitStack() as undo:
        for file in {sys.modules[type(each).__module__] for each in model.modules()}:
            for name in functions.keys() & vars(file).keys():
                undo.enter_context(patch.object(file, name, functions[name]))
        undo.enter_context(patch.object(cache, "get_recurrent_state", scans.withhold))
        undo.enter_context(patch.object(cache, "update_recurrent_state", scans.keep))
        for name in ("get_conv_state", "update_conv_state", "get_compression_tail"):
            undo.enter_context(patch.object(cache, name, _refuse))
        yield
    if scans.withheld:
        _refuse()


def _refuse(*_: object, **__: object) -> NoReturn:
    raise OwnRecurrence


class _Scans:
    """The functions, with the arguments of transformers' own."""

    def __init__(self, cache: Any) -> None:
        self._extend, self._recall = cache.update_conv_state, cache.get_recurrent_state
        self._update = cache.update_recurrent_state
        self.withheld: list[Tensor | None] = []
        self._finals: list[Tensor] = []

    def withhold(self, layer_idx: int, state_idx: int = 0) -> None:
        """Given a state, a model asks if there is one token, and the step would serve only one
        answer. So it gets none, and the scan that it then calls starts from the state itself.
        """
        self.withheld.append(self._recall(layer_idx, state_idx))

    def keep(self, recurrent_states: Tensor, *args: Any, **options: Any) -> Any:
        """A layer that scans each of its heads by itself has their states along dimension 1."""
        finals, state = self._finals, recurrent_states
        if len(finals) > 1 and (state := torch.stack(finals, 1)).shape != recurrent_states.shape:
            _refuse()
        if finals:
            self.withheld, self._finals = [], []
        return self._update(state, *args, **options)

    def convolve(
        self,
        conv1d: nn.Conv1d,
        hidden_states: Tensor,
        cache: object,
        layer_idx: int,
        activation: str | None = None,
        state_idx: int = 0,
        dilation: int = 1,
        **_: object,
    ) -> Tensor:
        (taps,), count = conv1d.kernel_size, hidden_states.shape[-1]
        if dilation != 1:
            _refuse()
        whole = self._extend(hidden_states, layer_idx, state_idx, taps)
        terms = [whole.narrow(2, 1 + n, count) * conv1d.weight[..., n] for n in range(taps)]
        mixed = _plus(sum(terms[1:], terms[0]), conv1d.bias, axis=-2)
        return mixed if activation is None else ACT2FN[activation](mixed)

    def selective(
        self,
        hidden_states: Tensor,
        dt: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        D: Tensor | None = None,
        z: Tensor | None = None,
        delta_bias: Tensor | None = None,
        delta_softplus: bool = False,
        **_: object,
    ) -> tuple[Tensor, Tensor]:
        """Mamba's, on `[rows, channels, tokens]`."""
        x, dt = hidden_states.transpose(1, 2), _plus(dt.transpose(1, 2), delta_bias)
        dt = softplus(dt) if delta_softplus else dt
        query, key = (each.transpose(1, 2)[:, :, None] for each in (C, B))
        state = self._start(x, A.shape)
        y, state = self._ended(*_linear_scan(state, (dt[..., None] * A).exp(), query, key, x * dt))
        y = (y if D is None else y + x * D).transpose(1, 2)
        return y if z is None else y * silu(z), state

    def by_heads(
        self,
        hidden_states: Tensor,
        dt: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        D: Tensor | None = None,
        z: Tensor | None = None,
        dt_bias: Tensor | None = None,
        dt_softplus: bool = False,
        dt_limit: tuple[float, float] = (0, torch.inf),
        **_: object,
    ) -> tuple[Tensor, Tensor]:
        """Mamba-2's, on `[rows, tokens, heads, width]`."""
        if z is not None:
            _refuse()
        x, dt = hidden_states, _plus(dt, dt_bias)
        dt = (softplus(dt) if dt_softplus else dt).clamp(*dt_limit)[..., None]
        query, key = (_for_each_head(each, x)[:, :, :, None] for each in (C, B))
        state, decay = self._start(x, (*x.shape[2:], B.shape[-1])), (dt * A[:, None]).exp()
        y, state = self._ended(*_linear_scan(state, decay[..., None], query, key, x * dt))
        return y if D is None else y + x * D[:, None], state

    def delta_rule(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        use_qk_l2norm_in_kernel: bool = False,
        **_: object,
    ) -> tuple[Tensor, Tensor]:
        """The gated one. `g` is the logarithm of each head's decay, or of each of its keys'."""
        if use_qk_l2norm_in_kernel:
            query, key = _unit(query), _unit(key)
        query, key = (
            _for_each_head(query * key.shape[-1] ** -0.5, value),
            _for_each_head(key, value),
        )
        decay = (g if g.dim() == key.dim() else g[..., None]).exp()
        state = self._start(value, (*key.shape[2:], value.shape[-1]))
        decay, query, key = (each[..., None] for each in (decay, query, key))
        return self._ended(*_delta_scan(state, decay, query, key, value, beta))

    def _start(self, rows: Tensor, shape: Sequence[int]) -> Tensor:
        """The survey's cache has no state yet."""
        if len(self.withheld) != 1:
            _refuse()
        if (state := self.withheld[0]) is None:
            return rows.new_zeros(rows.shape[0], *shape)
        return state[:, len(self._finals)] if state.dim() > 1 + len(shape) else state

    def _ended(self, outputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        self._finals.append(state)
        return outputs, state


def _linear_scan(
    state: Tensor, decay: Tensor, query: Tensor, key: Tensor, value: Tensor
) -> tuple[Tensor, Tensor]:
    """Each token's output, and the last state, whose last dimension is that of the keys."""
    outputs = []
    for t in range(value.shape[1]):
        state = state * decay[:, t] + value[:, t, ..., None] * key[:, t]
        outputs.append((state * query[:, t]).sum(-1))
    return torch.stack(outputs, 1), state


def _delta_scan(
    state: Tensor, decay: Tensor, query: Tensor, key: Tensor, value: Tensor, rate: Tensor
) -> tuple[Tensor, Tensor]:
    """A token adds only what the state, `[rows, heads, keys, values]`, fails to recall of it."""
    outputs = []
    for t in range(value.shape[1]):
        state = state * decay[:, t]
        missed = (value[:, t] - (state * key[:, t]).sum(2)) * rate[:, t, :, None]
        state = state + key[:, t] * missed[:, :, None]
        outputs.append((state * query[:, t]).sum(2))
    return torch.stack(outputs, 1), state


def _plus(x: Tensor, bias: Tensor | None, axis: int = -1) -> Tensor:
    return x if bias is None else x + bias.reshape(-1, *[1] * (-1 - axis))


def _unit(x: Tensor) -> Tensor:
    return x * ((x * x).sum(-1, keepdim=True) + _UNIT_EPSILON).rsqrt()


def _for_each_head(shared: Tensor, value: Tensor) -> Tensor:
    """A run of heads shares one query and one key."""
    times = value.shape[2] // shared.shape[2]
    return shared if times == 1 else shared.repeat_interleave(times, 2)
