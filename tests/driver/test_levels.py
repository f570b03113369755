"""A program is right at every level, and without any optional pass."""

import os
import random

import numpy as np
import pytest
from graphs import Graph, check
from random_graphs import draw
from targets import on_triton
from transformer_graphs import Transformer

import meshloom as ml
from meshloom.core.dtypes import DType
from meshloom.driver.pass_manager.levels import LEVELS

SEEDS = int(os.environ.get("MESHLOOM_SEEDS", 150)) // 5
CONTEXTS = {
    **{f"level {level}": {"opt_level": level} for level in range(3)},
    **{f"no {name}": {"disabled": [name]} for name in LEVELS},
    **{f"only {name}": {"opt_level": 0, "required": [name]} for name in ("fuse-kernels", "dce")},
}
in_every_context = pytest.mark.parametrize("context", CONTEXTS.values(), ids=CONTEXTS)
pytestmark = pytest.mark.filterwarnings("ignore:nothing is sharded")


def check_transformer(model, mesh, tolerance=2e-4, **options):
    result, by_hand = model.build(g := Graph())
    shard = {name: f"S[{dim}]" for name, dim in by_hand.items()}
    return check(g, result, mesh=mesh, shard=shard, tolerance=tolerance, **options)


@in_every_context
def test_uneven_heads_with_a_cache(context):
    model = Transformer(heads=9, kv_heads=3, width=2, layers=1, fused=True, cache=8)
    with ml.PassContext(**context):
        check_transformer(model, ml.Mesh(tp=2))


@in_every_context
def test_quantised_stages_with_microbatches(context):
    g = Graph()
    x = g.input("x", 4, 16)
    for name in "ab":
        hidden = g.relu(g.linear(x, g.weight(f"{name}.up", 32, 16)))
        x = g.linear(hidden, g.transpose(g.weight(f"{name}.down", 32, 16), order=(1, 0)))
    precision = ml.Precision("bf16", weights="int8")
    options = {"mesh": ml.Mesh(pp=2, tp=2), "shard": {"*.up": "S[0]"}, "microbatches": 2}
    with ml.PassContext(**context):
        check(g, x, precision=precision, tolerance=5e-2, **options)


@on_triton
@pytest.mark.parametrize("level", range(3))
@pytest.mark.slow_on_mock
def test_triton(target, level):
    model = Transformer(hidden=8, inner=8, heads=2, kv_heads=1, width=4, layers=1, cache=8)
    with ml.PassContext(level):
        check_transformer(model, ml.Mesh(tp=2), target=target)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_graphs_with_random_passes(seed):
    graph, results, sharding = draw(seed, annotates=True)
    disabled = random.Random(seed).sample(sorted(LEVELS), len(LEVELS) // 2)
    with ml.PassContext(disabled=disabled):
        check(graph, *results, tolerance=2e-4, **sharding)


def test_higher_levels_launch_less():
    launches = []
    for level in range(3):
        with ml.PassContext(level):
            launches.append(check_transformer(Transformer(layers=1), ml.Mesh(tp=2)).launches)
    assert launches[0] > launches[1] > launches[2]


def test_indices_are_checked_at_level_0():
    g = Graph()
    rows = g.take(g.weight("table", 4, 2), g.input("i", 1, dtype=DType.I64, values=[3]), axis=0)
    with ml.PassContext(0):
        program = ml.compile(g.module(rows), weights=g.weights, target="cpu")
    with program, pytest.raises(ml.Error, match="4"):
        program(np.array([4]))
