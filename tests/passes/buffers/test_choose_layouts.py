"""Channels-last tensors between convolutions change no result."""

import pytest
from graphs import Graph, N, check

import meshloom as ml


def bottleneck(g):
    """`wide` is read by a convolution, and again by the epilogue of a later one."""
    x = g.input("x", N, 3, 7, 5)
    wide = g.relu(g.convolution(x, g.weight("a", 24, 3, 1, 1), shape=(N, 24, 7, 5)))
    slim = g.relu(g.convolution(wide, g.weight("b", 17, 24, 1, 1), shape=(N, 17, 7, 5)))
    back = g.convolution(slim, g.weight("c", 24, 17, 3, 3), shape=(N, 24, 7, 5), padding=(1, 1))
    options = {"shape": (N, 8, 4, 3), "strides": (2, 2)}
    return g.convolution(g.add(back, wide), g.weight("d", 8, 24, 1, 1), **options), slim


@pytest.mark.parametrize("keeps", [1, 2], ids=["one result", "a result that is read too"])
def test_a_residual_block_needs_fewer_copies(keeps):
    launches = check(g := Graph(n=2), *bottleneck(g)[:keeps]).launches
    with ml.PassContext(disabled=["choose-layouts"]):
        plain = check(g := Graph(n=2), *bottleneck(g)[:keeps]).launches
    assert launches < plain
