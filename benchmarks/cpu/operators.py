"""Rows of one operator, or of a few that should fuse."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cpu.forward import Forward, measure_forward
from cpu.options import Options
from cpu.results import Result, Row, Target

Shape: TypeAlias = tuple[int, ...]


class Indices(NamedTuple):
    below: int
    shape: Shape


Case: TypeAlias = tuple[Callable[..., Tensor], *tuple[Shape | Indices, ...]]
"""A function and its inputs. A bare shape stands for normally distributed floats."""

_N = 2048
_SQUARE, _ROW, _IMAGES, _LOGITS = (_N, _N), (_N,), (8, 64, 56, 56), (16, 49152)
_attention = F.scaled_dot_product_attention


def _rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


_FUSED: dict[str, Case] = {
    "softmax": (lambda x: x.softmax(-1), _SQUARE),
    "softmax-columns": (lambda x: x.softmax(0), _SQUARE),
    "log-softmax": (lambda x: x.log_softmax(-1), _LOGITS),
    "layer-norm-gelu": (
        lambda x, w, b: F.gelu(F.layer_norm(x, w.shape, w, b)),
        _SQUARE,
        _ROW,
        _ROW,
    ),
    "rms-norm": (lambda x, y, w: F.rms_norm(x + y, w.shape, w), _SQUARE, _SQUARE, _ROW),
    "group-norm": (lambda x: F.silu(F.group_norm(x, 32)), _IMAGES),
    "swiglu": (lambda x, y: F.silu(x) * y, _SQUARE, _SQUARE),
    "pointwise": (lambda x, y: (x * y + 1).tanh() * x.sigmoid() + (x * x + 1).log(), _SQUARE, _ROW),
    "rotary": (_rotary, (32, _N, 64), (_N, 64), (_N, 64)),
    "transpose-add": (lambda x, y: x + y.T, _SQUARE, _SQUARE),
    "sum-rows": (lambda x: x.sum(1), _SQUARE),
    "sum-columns": (lambda x: x.sum(0), _SQUARE),
    "sum-middle": (lambda x: x.sum(1), (64, 512, 128)),
    "sum-all": (lambda x: x.square().sum(), _SQUARE),
    "variance": (lambda x: x.var((0, 2, 3)), _IMAGES),
    "argmax": (lambda x: x.argmax(-1), _LOGITS),
    "attention": (_attention, *[(8, 12, 256, 64)] * 3),
    "attention-causal": (partial(_attention, is_causal=True), *[(1, 8, _N, 64)] * 3),
    "attention-decode": (
        partial(_attention, enable_gqa=True),
        (1, 32, 1, 64),
        (1, 8, 4096, 64),
        (1, 8, 4096, 64),
    ),
}

_INDEXED: dict[str, Case] = {
    "cumsum-rows": (lambda x: x.cumsum(1), _SQUARE),
    "cumsum-columns": (lambda x: x.cumsum(0), _SQUARE),
    "sort": (lambda x: x.sort(1).values, (256, _N)),
    "argsort-long": (lambda x: x.argsort(stable=True), (200_000,)),
    "top-k": (lambda x: x.topk(50).values, _LOGITS),
    "index-add": (
        lambda x, at: torch.zeros_like(x).index_add(0, at, x),
        _SQUARE,
        Indices(_N, _ROW),
    ),
    "scatter-add": (
        lambda x, at: torch.zeros_like(x).scatter_add(1, at, x),
        _SQUARE,
        Indices(_N, _SQUARE),
    ),
    "gather": (lambda x, at: x.gather(1, at), _SQUARE, Indices(_N, _SQUARE)),
    "embedding": (F.embedding, Indices(32000, (8, 512)), (32000, 768)),
}


def _scores(q: Tensor, k: Tensor) -> Tensor:
    return q @ k.mT / 8


def _gap(q: Tensor) -> Tensor:
    return torch.arange(q.shape[-2])[:, None] - torch.arange(q.shape[-2])


def _with_sink(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return torch.cat([_scores(q, k), q[..., :1]], -1).softmax(-1)[..., :-1] @ v


def _with_log_sum_exp(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    scores = _scores(q, k)
    return torch.cat([scores.softmax(-1) @ v, scores.logsumexp(-1, keepdim=True)], -1)


def _selective_scan(x: Tensor, rate: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    state, outputs = torch.zeros_like(a), []
    for t in range(x.shape[0]):
        step = F.softplus(rate[t])[:, None]
        state = (-step * a.abs()).exp() * state + step * x[t, :, None] * b[t]
        outputs.append(state @ c[t])
    return torch.stack(outputs)


def _gated_linear_attention(q: Tensor, k: Tensor, v: Tensor, gate: Tensor) -> Tensor:
    state, out = torch.zeros(*k.shape[1:], v.shape[2]), torch.zeros_like(v)
    for t in range(q.shape[0]):
        state = gate[t, :, :, None].sigmoid() * state + k[t, :, :, None] * v[t, :, None]
        out[t] = torch.einsum("hk,hkv->hv", q[t], state)
    return out


_HEADS = [(1, 4, _N, 64)] * 3

# Near variants of the fast cases, for which no library has a kernel of its own.
_VARIANTS: dict[str, Case] = {
    "window": (lambda q, k, v: _attention(q, k, v, (_gap(q) >= 0) & (_gap(q) < 256)), *_HEADS),
    "soft-cap": (lambda q, k, v: (30 * (_scores(q, k) / 30).tanh()).softmax(-1) @ v, *_HEADS),
    "sink": (_with_sink, *_HEADS),
    "log-sum-exp": (_with_log_sum_exp, *_HEADS),
    "sigmoid": (lambda q, k, v: _scores(q, k).sigmoid() @ v, *_HEADS),
    "wide-heads": (_attention, *[(1, 2, _N, 320)] * 3),
    "selective-scan": (_selective_scan, (512, 1536), (512, 1536), (1536, 16), (512, 16), (512, 16)),
    "gated-linear": (_gated_linear_attention, *[(512, 8, 128)] * 4),
    "cross-entropy": (
        lambda x, w, y: F.cross_entropy(x @ w.T, y),
        (1024, 256),
        (16000, 256),
        Indices(16000, (1024,)),
    ),
}

# Each with the batch and the spatial sizes of its input.
_CONVOLUTIONS: dict[str, tuple[Callable[[], nn.Module], Shape]] = {
    "1d": (partial(nn.Conv1d, 512, 512, 3, stride=2), (1, 3200)),
    "2d": (partial(nn.Conv2d, 128, 128, 3, padding=1), (4, 28, 28)),
    "2d-stem": (partial(nn.Conv2d, 3, 64, 7, stride=2, padding=3), (4, 224, 224)),
    "2d-dilated": (partial(nn.Conv2d, 64, 64, 3, padding=2, dilation=2), (1, 64, 64)),
    "3d": (partial(nn.Conv3d, 32, 64, 3, padding=1), (1, 16, 28, 28)),
    "grouped": (partial(nn.Conv2d, 256, 256, 3, padding=1, groups=32), (4, 28, 28)),
    "depthwise": (partial(nn.Conv2d, 144, 144, 3, padding=1, groups=144), (4, 56, 56)),
    "depthwise-1d": (partial(nn.Conv1d, 512, 512, 31, padding=15, groups=512), (4, 500)),
    "transposed": (partial(nn.ConvTranspose2d, 128, 64, 4, stride=2, padding=1), (4, 32, 32)),
    "transposed-1d": (partial(nn.ConvTranspose1d, 256, 128, 16, stride=8, padding=4), (1, 800)),
}

_PYTORCH = ("eager", "torch.compile")
_AS_FAST, _NEARLY_AS_FAST = Target(1, _PYTORCH), Target(0.7, _PYTORCH)


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)


def _random(kind: Shape | Indices, options: Options) -> Tensor:
    if isinstance(kind, Indices):
        return torch.randint(options.length(kind.below), [*map(options.length, kind.shape)])
    return torch.randn([*map(options.length, kind)])


def _operator(case: Case, target: Target, options: Options) -> Iterator[Result]:
    inputs = tuple(_random(kind, options) for kind in case[1:])
    yield measure_forward(Forward(_Function(case[0]), inputs), target, options)


def _convolution(name: str, options: Options) -> Iterator[Result]:
    construct, (batch, *spatial) = _CONVOLUTIONS[name]
    layer = construct()
    assert isinstance(layer.in_channels, int)
    x = torch.randn(batch, layer.in_channels, *map(options.width, spatial))
    yield measure_forward(Forward(layer, (x,)), _NEARLY_AS_FAST, options)


ROWS: dict[str, Row] = {
    "call": partial(_operator, (lambda x: x + 1, (8,)), Target(seconds=30e-6)),
    **{f"ops/{name}": partial(_operator, case, _AS_FAST) for name, case in _FUSED.items()},
    **{f"ops/{name}": partial(_operator, case, _NEARLY_AS_FAST) for name, case in _INDEXED.items()},
    **{
        f"variants/{name}": partial(_operator, case, Target(1, ("eager",)))
        for name, case in _VARIANTS.items()
    },
    **{f"conv/{name}": partial(_convolution, name) for name in _CONVOLUTIONS},
}
