"""The arena holds what is live, and state is updated in place."""

import tracemalloc

import numpy as np
import pytest
from graphs import Graph, N, check
from targets import on_every_target, on_host

import meshloom as ml
from meshloom.dialects.text.module import parse


def residual_layers(count):
    g = Graph(n=32)
    x = g.input("x", N, 16)
    for layer in range(count):
        hidden = g.tanh(g.linear(x, g.weight(f"up{layer}", 64, 16)))
        x = g.add(x, g.linear(hidden, g.weight(f"down{layer}", 16, 64)))
    return check(g, x)


def test_the_arena_does_not_grow_with_depth():
    hidden, residual = 32 * 64 * 4, 32 * 16 * 4
    assert residual_layers(12).arena_bytes == residual_layers(4).arena_bytes
    assert residual_layers(12).arena_bytes[0] <= hidden + 2 * residual


@on_host
def test_attention_holds_no_matrix_of_scores(target):
    g = Graph(n=2048)
    q, k, v = (g.input(name, 1, N, 8) for name in "qkv")
    mixed = g.attention(q, k, v, scale=0.3, causal=True)
    with ml.compile(g.module(mixed), target=target) as program:
        tracemalloc.start()
        result = program(*g.inputs.values())
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    np.testing.assert_allclose(result, mixed.array, rtol=0, atol=2e-5)
    # Native code has a second kernel, which runs in place of the first for a single query.
    assert len(program.report.kernels) == {"numpy": 1, "cpu": 2}[target]
    assert (program.report.launches, program.report.arena_bytes) == (1, [0])
    assert peak < 2048 * 2048 * 4 / 2


def test_sibling_products_are_one_launch_on_stacked_weights():
    g = Graph()
    x = g.input("x", 3, 16)
    q, k, v = (
        g.linear(x, g.weight(name, rows, 16)) for name, rows in zip("qkv", (8, 4, 4), strict=True)
    )
    report = check(g, g.concat(q, g.multiply(k, g.tanh(v)), axis=1))
    assert (report.launches, report.weight_bytes) == (2, [16 * 16 * 4])


CACHE = """
func.func @main(
  %cache: !relax.tensor<[5, 3], f32> {relax.state = "cache"},
  %at: !relax.tensor<[n], i64>,
  %new: !relax.tensor<[n, 3], f32>
) -> (!relax.tensor<[5, 3], f32>, !relax.tensor<[5, 3], f32>) {
  %old = relax.reshape %cache : !relax.tensor<[5, 3], f32>
  %next = relax.update %cache, %at, %new {axis = 0} : !relax.tensor<[5, 3], f32>
  %change = relax.subtract %next, %old : !relax.tensor<[5, 3], f32>
  func.return %next, %change : !relax.tensor<[5, 3], f32>, !relax.tensor<[5, 3], f32>
}
"""


@on_every_target
@pytest.mark.parametrize("shard", [{"new": "S[1]"}, {"cache": "S[1]"}, {"new": "S[0]"}], ids=str)
def test_state_persists_and_earlier_reads_see_its_old_value(target, shard):
    expected, random = np.zeros((5, 3), np.float32), np.random.default_rng(0)
    with ml.compile(parse(CACHE), mesh=ml.Mesh(tp=2), shard=shard, target=target) as program:
        for positions in ([0, 1, 2], [4], [1], [3]):
            old, new = expected.copy(), random.standard_normal((len(positions), 3), np.float32)
            expected[positions] = new
            cache, change = program(np.array(positions), new)
            np.testing.assert_array_equal(cache, expected)
            np.testing.assert_array_equal(change, expected - old)
        with pytest.raises(ml.Error, match=r'"at" holds the index 5, outside \[0, 5\)'):
            program(np.array([5]), new)
