"""Attention whose keys are sharded by position never gathers them."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from graphs import Graph, N, check, kinds
from targets import on_every_target
from transformer_graphs import Outline

import meshloom as ml
from meshloom.core.dtypes import DType
from meshloom.core.targets import Target
from meshloom.driver.building import build_executable
from meshloom.inspection.report import describe

TP4 = ml.Mesh(tp=4)
KEYS = {"[kv]": "S[1]"}
EVERYTHING = {"[qkv]": "S[1]", "output": "S[1]"}


def operands(g, queries, keys, dtype=DType.F32):
    """Four query heads on two KV heads, of width 8."""
    shapes = {"q": (4, queries, 8), "k": (2, keys, 8), "v": (2, keys, 8)}
    return [g.input(name, *shape, dtype=dtype) for name, shape in shapes.items()]


@on_every_target
@pytest.mark.slow_on_mock
def test_workers_combine_their_accumulators(target):
    """The causal mask hides the last shards from the first queries."""
    result = (g := Graph()).attention(*operands(g, 10, 10), scale=0.5, causal=True)
    report = check(g, result, target=target, mesh=TP4, shard=KEYS)
    assert set(kinds(report)) == {"all_reduce"}
    assert sum(each.bytes for each in report.collectives) == 4 * 10 * (1 + 1 + 8) * 4


@pytest.mark.parametrize(("n", "dtype"), [(3, DType.F32), (37, DType.F32), (37, DType.BF16)])
def test_sinks_with_hidden_rows_and_hidden_or_empty_shards(n, dtype):
    g, visible = Graph(n=n), np.array([[0], [1], [n // 2], [n]]) > np.arange(n)
    mask, sinks = g.input("mask", 4, N, dtype=DType.BOOL, values=visible), g.weight("sinks", 4)
    result = g.attention(*operands(g, 4, N, dtype), mask, sinks, scale=0.5)
    report = check(g, result, mesh=TP4, shard=KEYS, tolerance=2e-2 if dtype.is_narrow else 2e-5)
    assert set(kinds(report)) == {"all_reduce"}


def test_scores_that_differ_widely_between_shards():
    g = Graph()
    q, k = g.input("q", 1, 1, 1, values=[[[1]]]), np.linspace(-300, 300, 8).reshape(1, 8, 1)
    result = g.attention(q, g.input("k", 1, 8, 1, values=k), g.input("v", 1, 8, 3), scale=1.0)
    check(g, result, mesh=TP4, shard=KEYS)


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_no_worker_holds_its_scores(target):
    result = (g := Outline()).attention(*operands(g, 8192, 8192), scale=0.5)
    module = ml.trace(g.module(result), mesh=TP4, shard=KEYS)
    report = describe(build_executable(module, Target.named(target)), (), {})
    assert max(report.arena_bytes) < 4 * 8192 * 2048 * 4 // 20


@on_every_target
@pytest.mark.slow_on_mock
def test_sharded_queries_meet_the_keys_around_a_ring(target):
    result = (g := Graph()).attention(*operands(g, 7, 7), scale=0.5, causal=True)
    report = check(g, result, target=target, mesh=ml.Mesh(tp=2), shard=EVERYTHING)
    assert kinds(report) == ["halo_exchange"] * 2


@pytest.mark.parametrize("n", [2, 19])
def test_a_ring_with_a_given_mask_and_sinks(n):
    g = Graph()
    mask = g.input("mask", n, n, dtype=DType.BOOL, values=g.random.random((n, n)) < 0.4)
    result = g.attention(*operands(g, n, n), mask, g.weight("sinks", 4), scale=0.5)
    assert kinds(check(g, result, mesh=ml.Mesh(tp=3), shard=EVERYTHING)) == ["halo_exchange"] * 4


@pytest.mark.parametrize("shard", [KEYS, EVERYTHING], ids=["combined", "ring"])
def test_a_soft_cap(shard):
    g, (q, k, v) = Outline(), torch.randn(3, 2, 9, 8)
    result = g.attention(*(g.input(name, 2, 9, 8) for name in "qkv"), scale=0.5, softcap=2.0)
    with ml.compile(g.module(result), mesh=ml.Mesh(tp=2), shard=shard, target="numpy") as program:
        torch.testing.assert_close(program(q, k, v), (2 * (q @ k.mT / 4).tanh()).softmax(-1) @ v)
    assert "all_gather" not in kinds(program.report)


def test_the_arena_of_a_ring_shrinks_with_the_mesh():
    def arena(workers):
        g = Outline()
        result = g.attention(*(g.input(name, 1, 8192, 8) for name in "qkv"), scale=0.5, causal=True)
        module = ml.trace(g.module(result), mesh=ml.Mesh(tp=workers), shard=EVERYTHING)
        return max(describe(build_executable(module, "cpu"), (), {}).arena_bytes)

    assert arena(4) < 0.7 * arena(2)


class Windowed(torch.nn.Module):
    def __init__(self, allowed):
        super().__init__()
        self.allowed = allowed

    def forward(self, q, k, v):
        at = torch.arange(q.shape[-2])
        mask = self.allowed(at[:, None], at[None, :])
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


def sliding(i, j):
    return (j <= i) & (i - j < 4)


def additive(i, j):
    return torch.zeros(i.shape[0], j.shape[1]).masked_fill((j > i + 1) | (j < i - 2), -torch.inf)


def windowed(allowed, lengths, target="cpu", **options):
    """The positions in each halo. A position of the keys or values is 64 bytes."""
    model, inputs = Windowed(allowed), [torch.randn(n, lengths[0], 8) for n in (4, 2, 2)]
    with ml.compile(
        model, tuple(inputs), mesh=TP4, shard=EVERYTHING, target=target, **options
    ) as p:
        for length in lengths:
            given = [each[:, :length] for each in inputs]
            torch.testing.assert_close(p(*given), model(*given))
    assert set(kinds(p.report)) == {"halo_exchange"}
    return sorted(each.bytes // 64 for each in p.report.collectives)


@on_every_target
@pytest.mark.slow_on_mock
def test_a_sliding_window_sends_only_the_keys_that_it_reaches(target):
    assert windowed(sliding, [41], target) == [3, 3]


@pytest.mark.parametrize(
    ("allowed", "halos"),
    [
        (lambda i, j: (i - j).abs() <= 2, [2] * 4),
        (additive, [1, 1, 2, 2]),
        (lambda i, j: (i // 4 == j // 4) & (j <= i), [2, 2]),
    ],
    ids=["both ways", "additive", "chunked"],
)
def test_other_bands(allowed, halos):
    assert windowed(allowed, [40]) == halos


def test_a_window_that_is_wider_than_a_shard_of_a_dynamic_length():
    assert windowed(sliding, [40, 2, 5, 11], dynamic={name: {1: "n"} for name in "qkv"}) == [3, 3]


class WrittenOut(torch.nn.Module):
    def __init__(self, weigh):
        super().__init__()
        self.weigh = weigh

    def forward(self, q, k, v):
        gap = torch.arange(q.shape[-2])[:, None] - torch.arange(k.shape[-2])
        return self.weigh(q @ k.mT / 4, gap, v)


SPELLINGS = {
    "causal": lambda s, gap, v: s.tanh().masked_fill(gap < 0, -torch.inf).softmax(-1) @ v,
    "sink": lambda s, gap, v: F.pad(s, (0, 1)).softmax(-1)[..., :-1] @ v,
    "log-sum-exp": lambda s, gap, v: torch.cat([s.softmax(-1) @ v, s.logsumexp(-1, True)], -1),
    "divided last": lambda s, gap, v: (w := (s - s.amax(-1, True)).exp()) @ v / w.sum(-1, True),
}


def written_out(weigh, shard, inputs=None):
    model, inputs = WrittenOut(weigh).eval(), inputs or tuple(torch.randn(3, 1, 41, 8))
    with ml.compile(model, inputs, mesh=ml.Mesh(tp=3), shard=shard, target="cpu") as program:
        torch.testing.assert_close(program(*inputs), model(*inputs), equal_nan=True)
    return program.report


@pytest.mark.parametrize("name", SPELLINGS)
def test_attention_that_is_written_out_takes_the_ring(name):
    assert set(kinds(written_out(SPELLINGS[name], EVERYTHING))) == {"halo_exchange"}


def test_a_written_out_window_sends_only_the_keys_that_it_reaches():
    def weigh(s, gap, v):
        return s.masked_fill((gap < 0) | (gap > 3), -torch.inf).softmax(-1) @ v

    assert [each.bytes // 32 for each in written_out(weigh, EVERYTHING).collectives] == [3, 3]


def test_an_infinite_score_gives_an_infinite_log_sum_exp():
    q, k, v = torch.rand(3, 1, 9, 8)
    q[0, 2, 0], q[0, 4, 0] = torch.inf, -torch.inf
    report = written_out(SPELLINGS["log-sum-exp"], EVERYTHING, (q, k, v))
    assert set(kinds(report)) == {"halo_exchange"}


def test_no_worker_holds_its_written_out_scores():
    inputs = tuple(torch.empty(3, 1, 8192, 8))
    module = ml.trace(WrittenOut(SPELLINGS["causal"]).eval(), inputs, mesh=TP4, shard=KEYS)
    assert max(describe(build_executable(module, "cpu"), (), {}).arena_bytes) < 8192 * 2048 // 4
