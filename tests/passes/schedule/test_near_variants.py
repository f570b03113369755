"""Programs that are nearly what a schedule expects give PyTorch's results, inside their buffers."""

import math
import os
import sys

import pytest
import torch
import torch.nn.functional as F
from near_variants import DRAWERS, Case
from targets import TRITON

import meshloom as ml
from meshloom.core.cpus import CPUS

SEEDS = int(os.environ.get("MESHLOOM_SEEDS", "6"))


@pytest.fixture(autouse=True)
def _checked_and_with_low_thresholds(monkeypatch):
    monkeypatch.setenv("MESHLOOM_CHECK_MEMORY", "1")
    monkeypatch.setattr("meshloom.passes.analysis.streaming._LONG", 32)
    monkeypatch.setattr("meshloom.passes.fusion.streams._LARGE", 1 << 6)
    monkeypatch.setattr("meshloom.passes.schedule.cpu.splitting._LARGE", 1 << 6)


@pytest.mark.parametrize("seed", range(1, SEEDS + 1))
@pytest.mark.parametrize("drawer", DRAWERS)
def test_random_variants(drawer, seed, monkeypatch):
    monkeypatch.setenv("MESHLOOM_CPU", [*CPUS][seed % len(CPUS)])
    Case(drawer, seed).check("cpu")


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(*x)


def check(function, *inputs, dynamic=None, later=None, target="cpu"):
    """An input may be given as its shape. The call takes `later`, if there is that."""
    torch.manual_seed(0)
    inputs, later = (
        [each if torch.is_tensor(each) else torch.randn(each) for each in group]
        for group in (inputs, later or inputs)
    )
    with ml.compile(Function(function), (inputs,), target=target, dynamic=dynamic) as program:
        found, wanted = program(later), function(*later)
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=1e-3, equal_nan=True)


def test_two_matmuls_that_stage_the_same_deep_operand():
    check(lambda a, b, w: (a @ w) - (b @ w), (30, 600), (30, 600), (600, 40))


HEADS = (2, 70, 8)
TWO_LENGTHS = {
    "rows": (lambda x, u, w: x.T[:, :8] @ u + x.T @ w, (20, 50), (8, 40), (20, 40)),
    "queries": (lambda q, k: (q[..., :4] @ q[..., :4].mT + q @ k.mT).softmax(-1) @ k, HEADS, HEADS),
    "kept values": (
        lambda x: x[:, :8].exp().sum(1) + x[:, :8].exp().amax(1) + x.exp().mean(1),
        (5, 20),
    ),
}


@pytest.mark.parametrize("name", TWO_LENGTHS)
def test_reductions_that_read_the_same_term_over_two_lengths(name):
    check(*TWO_LENGTHS[name])


def test_attention_on_a_large_projection():
    check(lambda x, k, w: F.scaled_dot_product_attention(x @ w, k, k), HEADS, HEADS, (8, 8))


def test_log_probabilities_of_a_row_that_a_finite_mask_hides():
    mask = torch.full((70, 70), -1e9).triu()
    check(lambda q, k, mask: (q @ k.mT + mask).log_softmax(-1).exp() @ k, HEADS, HEADS, mask)


@pytest.mark.parametrize("keys", [0, 2])
def test_fewer_keys_than_a_mask_replaces(keys):
    def attend(q, k):
        return (q @ k.mT).masked_fill(torch.arange(k.shape[1]) < 4, 1.0).softmax(-1) @ k

    check(attend, HEADS, HEADS, dynamic={"x.1": {1: "n"}}, later=(HEADS, (2, keys, 8)))


@pytest.mark.parametrize(
    "is_seen",
    [lambda key, at: key + at[0] <= at[1], lambda key, at: key <= sys.maxsize],
    ids=["timestamps", "no limit"],
)
def test_a_mask_on_huge_integers(is_seen):
    def attend(q, k, at):
        return torch.where(is_seen(torch.arange(70), at), q @ k.mT, -math.inf).softmax(-1) @ k

    check(attend, HEADS, HEADS, torch.tensor([2**50, 2**50 + 30]))


def test_unnormalised_weights_of_a_row_that_is_all_hidden():
    def attend(q, k):
        s = (q @ k.mT).masked_fill(torch.arange(70) >= torch.arange(70)[:, None], -math.inf)
        return (s - s.amax(-1, True)).exp() @ k

    check(attend, HEADS, HEADS)


@pytest.mark.parametrize("target", ["numpy", *TRITON])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_weights_that_fit_16_bits_only_with_their_factor(target, dtype):
    def attend(q, k):
        weights = (q @ k.mT).float().square() * 2.0**-20
        return weights.to(dtype) @ k.to(dtype)

    check(attend, *torch.full((2, 1, 70, 4), 16.0).half(), target=target)


@pytest.mark.parametrize("target", ["cpu", "numpy"])
def test_a_running_product_that_a_zero_keeps_finite(target):
    check(lambda x: x.cumprod(0), torch.arange(1100.0), target=target)


def test_flattening_rows_of_no_elements():
    sizes = {"dynamic": {"x.0": {0: "m", 1: "n"}}, "later": ((3, 0), (5,))}
    check(lambda a, b: torch.cat([a.flatten(), b]), (3, 4), (5,), **sizes)
