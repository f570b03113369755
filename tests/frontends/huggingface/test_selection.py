"""Choosing a token in the graph, and the random bits behind it."""

import tracemalloc

import numpy as np
import pytest
import torch
from graphs import Graph, N, check, philox
from targets import on_every_target, on_host
from transformers import TopKLogitsWarper, TopPLogitsWarper

import meshloom as ml
from meshloom.core.dtypes import DType
from meshloom.frontends.huggingface.selection import add_selection

# Random123's known answers for philox4x32-10: four words of counter, two of key, four of result.
KNOWN = """
00000000 00000000 00000000 00000000 00000000 00000000 6627e8d5 e169c58d bc57ac4c 9b00dbd8
ffffffff ffffffff ffffffff ffffffff ffffffff ffffffff 408f276d 41c83b0e a20bc7c6 6d5451fd
243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 d16cfe09 94fdcceb 5001e420 24126ea1
"""
LOGITS = np.array([[2, 0, 1, -1, 1.5, 0.5, -40]], np.float32)


@on_every_target
def test_philox_gives_the_published_answers(target):
    words = np.array([int(word, 16) for word in KNOWN.split()], "<u4").reshape(3, 10)
    g, halves = Graph(), words[:, :6].copy().view("<i8").T
    operands = [g.input(f"x{n}", 3, dtype=DType.I64, values=x) for n, x in enumerate(halves)]
    results = [g.philox(*operands, word=word) for word in range(4)]
    np.testing.assert_array_equal([result.array for result in results], words[:, 6:].T)
    check(g, *results, target=target, tolerance=0)


def selecting(sampling, **options):
    g = Graph()
    g.input("positions", N, dtype=DType.I64)
    module = g.module(g.negative(g.input("negated", *LOGITS.shape)))
    add_selection(module, sampling)
    return ml.compile(module, **{"target": "cpu"} | options)


@on_every_target
def test_greedy_takes_the_first_greatest_unless_a_logit_is_not_finite(target):
    with selecting(False, target=target) as program:
        for value, wanted in ((2, 0), (3, 4), (np.inf, -1), (-np.inf, -1), (np.nan, -1)):
            logits = LOGITS.copy()
            logits[0, 4] = value
            _, token, position = program(np.array([3, 4, 5]), -logits)
            assert (token.tolist(), position.tolist()) == ([[wanted]], [6])


@on_every_target
@pytest.mark.filterwarnings("ignore:.*workers share")
def test_samples_depend_on_seed_and_position_and_not_on_mesh_or_target(target):
    options = {"target": target, "mesh": ml.Mesh(tp=2), "shard": {"negated": "S[1]"}}
    with selecting(True, **options) as program:
        assert [collective.kind for collective in program.report.collectives] == ["all_gather"]
        for at, seed in ((0, 0), (1, 0), (0, 1), (7, 2**63 - 1)):
            noise = -np.log(-np.log((philox(np.arange(7), at + 1, seed) + 0.5) / 2**32))
            _, token, _ = program(np.array([at]), -LOGITS, np.float64(50), np.int64(seed))
            assert token == (LOGITS + 50 * noise).argmax()


@on_host
def test_noise_is_computed_once_and_in_little_memory(target):
    g, words = Graph(), 1 << 15
    g.input("positions", N, dtype=DType.I64)
    add_selection(module := g.module(g.input("logits", 1, words)), sampling=True)
    inputs = np.array([0]), np.zeros((1, words), np.float32), np.float64(1), np.int64(0)
    with ml.compile(module, target=target) as program:
        if target == "numpy":
            assert sum(kernel.source.count("np.log(") for kernel in program.report.kernels) == 2
        tracemalloc.start()
        try:
            program(*inputs)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    # Its steps are about 150.
    assert peak < 30 * 8 * words


@pytest.mark.parametrize("temperature", [0.7, 2.0])
def test_samples_follow_the_softmax(temperature):
    draws, inputs = 2000, [np.array([0]), -LOGITS, np.float64(temperature), np.int64(11)]
    with selecting(True) as program:
        steps = program.session.repeat(inputs, draws, {"positions": "output.2"}, ["output.1"])
        counts = np.bincount([token.item() for (token,) in steps], minlength=7)
    weights = np.exp(LOGITS[0, :-1] / temperature)
    expected = draws * weights / weights.sum()
    # With five degrees of freedom, chi-squared passes 20.5 once in a thousand.
    assert ((counts[:-1] - expected) ** 2 / expected).sum() < 20.5
    assert counts[-1] == 0


def test_top_k_and_top_p_keep_the_tokens_that_transformers_keeps():
    rows, words, g = 64, 50, Graph()
    g.input("positions", rows, N, dtype=DType.I64)
    add_selection(module := g.module(g.input("logits", rows, words)), True, truncating=True)
    logits = np.random.default_rng(0).normal(0, 3, (rows, words)).astype(np.float32)
    logits[0, 1:], seeds = -3e38, np.arange(rows)[:, None]
    noise = -np.log(-np.log((philox(np.arange(words), 1, seeds) + 0.5) / 2**32))
    with ml.compile(module, target="cpu") as program:
        for top_k, top_p in (([], []), ([3], []), ([], [0.4]), ([9], [0.6]), ([999], [0.99])):
            scores = torch.from_numpy(logits) / 5
            for warper in (*map(TopKLogitsWarper, top_k), *map(TopPLogitsWarper, top_p)):
                scores = warper(None, scores)
            limits = np.array(top_k, np.int64), np.array(top_p, np.float64)
            limits = [np.tile(each[:, None, None], (1, rows, 1)) for each in limits]
            _, tokens, _ = program(
                np.zeros((rows, 1), int), logits, np.full((rows, 1), 5.0), seeds[None], *limits
            )
            np.testing.assert_array_equal(tokens[:, 0], (scores.numpy() + noise).argmax(1))
