"""A result's bits do not depend on the threads, on the other rows, or on a prompt's chunks."""

import numpy as np
import pytest
import tiny_llama
from cpu_graphs import GRAPHS
from graphs import Graph, N

import meshloom as ml

PRECISIONS = {
    "f32": "f32",
    "bf16": "bf16",
    "int8": ml.Precision("f32", weights="int8"),
    "int4": ml.Precision("f32", weights="int4"),
}


def assert_same_bits(found, expected):
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(found.view(np.int32), expected.view(np.int32))


def long_sums(g):
    x = g.input("x", 3, 200_001)
    return [g.sum(x, axes=(0, 1)), g.softmax(x, axis=1)]


@pytest.mark.parametrize(
    "build", [long_sums, *map(GRAPHS.get, ["gated mlp", "causal attention", "scatters"])]
)
def test_any_number_of_threads(build):
    found = []
    for threads in (1, 2, 5):
        results = build(g := Graph())
        with ml.compile(g.module(*results), weights=g.weights, target="cpu", threads=threads) as f:
            outputs = f(*g.inputs.values())
        found.append(np.concatenate([each.ravel() for each in outputs]))
    for other in found[1:]:
        assert_same_bits(other, found[0])


def test_a_row_alone_and_in_any_batch():
    x = (g := Graph(n=61)).input("x", N, 5, 300)
    normed = g.layer_norm(x, axis=-1, epsilon=1e-5)
    hidden = g.gelu(g.linear(normed, g.weight("w", 45, 300)))
    results = g.softmax(hidden, axis=-1), g.sum(x, axes=(1,)), g.mean(x, axes=(1, 2))
    with ml.compile(g.module(*results), weights=g.weights, target="cpu") as program:
        whole = program(g.inputs["x"])
        for rows in (slice(60, 61), slice(3, 5), slice(9, 13), slice(30, 59)):
            for part, expected in zip(program(g.inputs["x"][rows]), whole, strict=True):
                assert_same_bits(part, expected[rows])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"hidden_size": 96, "intermediate_size": 288, "max_position_embeddings": 256}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return tiny_llama.save(tmp_path_factory.mktemp("llama"), **sizes, **heads)


@pytest.mark.xdist_group("same bits")
@pytest.mark.parametrize("precision", PRECISIONS)
def test_logits_whatever_the_chunks_and_the_other_slots(folder, precision):
    prompt = np.random.default_rng(0).integers(0, 256, 150).tolist()
    options = {"precision": PRECISIONS[precision], "slots": 3, "sampling": False, "threads": 2}
    with ml.compile_generator(folder, target="cpu", **options) as model:
        whole = model.prefill(0, prompt)
        for cuts in ([149], [1, 3, 27, 64, 65, 130], [100, 125], range(60, 150)):
            model.reset(1)
            *_, last = (model.prefill(1, chunk) for chunk in np.split(prompt, cuts))
            assert_same_bits(last, whole)
        model.prefill(2, prompt[:70])
        (alone,) = model.decode({0: 7})
        assert_same_bits(model.decode({2: 9, 0: 8, 1: 7})[2], alone)
