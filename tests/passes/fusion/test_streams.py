"""A large matmul that only reductions read is never held, however the model spells them."""

import math

import pytest
import torch
import torch.nn.functional as F
from targets import on_triton

import meshloom as ml

HEADS, LENGTH = 2, 1050
INF = math.inf


def scores(q, k):
    return q @ k.mT / math.sqrt(q.shape[-1])


def distance(q, k):
    return torch.arange(q.shape[-2])[:, None] - torch.arange(k.shape[-2])


def with_log_sum_exp(q, k, v):
    s = scores(q, k).masked_fill(distance(q, k) < 0, -INF)
    return s.softmax(-1) @ v, s.logsumexp(-1)


def from_log_sum_exp(q, k, v):
    total = (s := scores(q, k)).logsumexp(-1, keepdim=True)
    return (s - total).exp() @ v, total


def spelled_out(q, k, v):
    weights = ((s := scores(q, k)) - s.amax(-1, keepdim=True)).exp()
    return (weights @ v) / weights.sum(-1, keepdim=True)


def sink_last(q, k, v):
    s = torch.cat([scores(q, k), q[..., :1]], -1)
    return (s - s.amax(-1, keepdim=True)).softmax(-1)[..., :-1] @ v


def sink_first(q, k, v):
    return torch.cat([q[..., :2], scores(q, k)], -1).softmax(-1)[..., 2:] @ v


def capped_with_alibi(q, k, v):
    slopes = torch.tensor([0.02, 0.01])[:, None, None]
    return (torch.tanh(scores(q, k) / 3) * 3 - slopes * distance(q, k).abs()).softmax(-1) @ v


def windowed(q, k, v):
    gap = distance(q, k)
    return F.scaled_dot_product_attention(q, k, v, (gap >= 0) & (gap < 100))


def differential(q, k, v):
    (q1, q2), (k1, k2) = q.chunk(2, -1), k.chunk(2, -1)
    return scores(q1, k1).softmax(-1) @ v - 0.3 * (scores(q2, k2).softmax(-1) @ v)


def entropy(q, k, v):
    logs = scores(q, k).log_softmax(-1)
    return -(logs.exp() * logs).sum(-1)


def cross_entropy(q, k, v):
    labels = (v[0, :, 0].abs() * 300).long() % k.shape[-2]
    return F.cross_entropy(q.flatten(0, 1) @ k[0].T, labels.repeat(HEADS))


SPELLINGS = {
    "log-sum-exp too": with_log_sum_exp,
    "from the log-sum-exp": from_log_sum_exp,
    "spelled out": spelled_out,
    "a sink last": sink_last,
    "sinks first": sink_first,
    "soft cap and ALiBi": capped_with_alibi,
    "window": windowed,
    "two softmaxes": differential,
    "sigmoid": lambda q, k, v: scores(q, k).sigmoid() @ v / LENGTH,
    "causal relu": lambda q, k, v: scores(q, k).relu().tril() @ v / LENGTH,
    "nearest key": lambda q, k, v: (scores(q, k).amax(-1), scores(q, v).amin(-1)),
    "cosine": lambda q, k, v: (F.normalize(q, dim=-1) @ F.normalize(k, dim=-1).mT).softmax(-1) @ v,
    "mean of all": lambda q, k, v: F.logsigmoid(scores(q, k)).mean(),
    "entropy": entropy,
    "cross-entropy": cross_entropy,
}


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, q, k, v):
        return self.function(q, k, v)


def check(function, target, width=16, heads=HEADS, length=LENGTH, **options):
    torch.manual_seed(0)
    inputs = tuple(torch.randn(heads, length, width) for _ in range(3))
    with ml.compile(Function(function).eval(), inputs, target=target, **options) as program:
        assert program.report.arena_bytes[0] < heads * length**2 * 4 / 4
        torch.testing.assert_close(program(*inputs), function(*inputs), atol=2e-5, rtol=1e-4)
        if options:
            short = tuple(each[:, :70] for each in inputs)
            torch.testing.assert_close(program(*short), function(*short), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("target", ["cpu", "numpy"])
@pytest.mark.parametrize("name", SPELLINGS)
def test_memory_is_linear_in_the_length(name, target):
    check(SPELLINGS[name], target)


@pytest.mark.parametrize(
    "name",
    [
        *("spelled out", "sinks first", "soft cap and ALiBi", "sigmoid"),
        *("log-sum-exp too", "from the log-sum-exp"),
    ],
)
def test_all_results_take_one_pass_over_the_keys(name):
    inputs = tuple(torch.randn(HEADS, LENGTH, 16) for _ in range(3))
    with ml.compile(Function(SPELLINGS[name]).eval(), inputs, target="cpu") as program:
        assert program.report.launches == 1


@on_triton
@pytest.mark.parametrize(
    "name", ["log-sum-exp too", "a sink last", "window", "causal relu", "cross-entropy"]
)
def test_on_triton(name, target, monkeypatch):
    """The interpreter is too slow for lengths at which streaming pays."""
    monkeypatch.setattr("meshloom.passes.analysis.streaming._LONG", 64)
    monkeypatch.setattr("meshloom.passes.fusion.streams._LARGE", 1 << 12)
    check(SPELLINGS[name], target, length=170)


@on_triton
def test_a_head_wider_than_a_tile_on_triton(target, monkeypatch):
    monkeypatch.setattr("meshloom.passes.analysis.streaming._LONG", 64)
    check(F.scaled_dot_product_attention, target, 320, heads=1, length=70)


@pytest.mark.parametrize("width", [320, 600])
def test_wide_heads(width):
    check(lambda q, k, v: scores(q, k).softmax(-1) @ v, "cpu", width, heads=1)


@pytest.mark.parametrize("name", ["log-sum-exp too", "a sink last", "window"])
def test_a_dynamic_length(name):
    check(SPELLINGS[name], "cpu", dynamic={each: {1: "n"} for each in "qkv"})
