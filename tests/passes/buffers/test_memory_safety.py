"""Random programs give the same bits with and without the passes that save memory."""

import os
import random

import numpy as np
import pytest
from graphs import Graph, check
from random_graphs import draw

import meshloom as ml
from meshloom.passes.buffers.alias_views import AliasViews
from meshloom.passes.buffers.compact_buffers import CompactBuffers
from meshloom.passes.buffers.plan_memory import PlanMemory
from meshloom.passes.fusion.fuse_kernels import FuseKernels

SEEDS = int(os.environ.get("MESHLOOM_SEEDS", "36"))

pytestmark = pytest.mark.filterwarnings("ignore:nothing is sharded", "ignore:.*workers share")


def leave_out(monkeypatch, *passes):
    for each in passes:
        monkeypatch.setattr(each, "apply", lambda *_: None)


def run(seed, target, placed):
    """Two calls, of which the second finds the first's leavings in every buffer."""
    graph, results, options = draw(seed, annotates=placed == "sharded")
    if placed != "sharded":
        options = {"mesh": ml.Mesh(pp=2)} if placed == "staged" else {}
    inputs = tuple(graph.inputs.values())
    module = graph.module(*results)
    with ml.compile(module, inputs, weights=graph.weights, target=target, **options) as program:
        outputs = program(*inputs)
        program.session.reset()
        np.testing.assert_equal(program(*inputs), outputs)
    for result, output in zip(results, outputs, strict=True):
        scale = np.abs(result.array).max(initial=1)
        np.testing.assert_allclose(output, result.array, rtol=0, atol=1e-4 * scale)
    return outputs


def compare(monkeypatch, seed, target, placed, *saving):
    # Fusion leaves few intermediates, so half of the programs go without it.
    leave_out(monkeypatch, *[FuseKernels] * (seed % 2))
    monkeypatch.setenv("MESHLOOM_CHECK_MEMORY", "1")
    planned = run(seed, target, placed)
    leave_out(monkeypatch, AliasViews, PlanMemory, *saving)
    monkeypatch.delenv("MESHLOOM_CHECK_MEMORY")
    np.testing.assert_equal(planned, run(seed, target, placed))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_programs_on_numpy(monkeypatch, seed):
    compare(monkeypatch, seed, "cpu", ("sharded", "sharded", "staged")[seed % 3], CompactBuffers)


@pytest.mark.parametrize("target", ["interpret", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("seed", range(SEEDS // 6))
@pytest.mark.slow_on_mock
def test_random_programs_on_triton(monkeypatch, seed, target):
    """Triton has no scratch but what compaction has made a tile, so that pass stays."""
    compare(monkeypatch, seed, target, ("alone", "alone", "sharded")[seed % 3])


def square_chain(seed, side):
    """Tensors of one shape and many tiles, so that each could take the place of any other."""
    choose, g = random.Random(seed).choice, Graph(seed)
    values = [g.input("x", side, side)]
    steps = (
        lambda x: g.tanh(x),
        lambda x: g.add(x, choose(values)),
        lambda x: g.transpose(x, order=(1, 0)),
        lambda x: g.slice(x, shape=x.shape, axis=0, start=side - 1, step=-1),
        lambda x: g.softmax(x, axis=0),
        lambda x: g.subtract(x, g.linear(choose(values), g.weight(f"w{len(values)}", side, side))),
    )
    for _ in range(8):
        values.append(choose(steps)(values[-1]))
    return g, values[-1]


@pytest.mark.parametrize(
    ("target", "side", "seed"),
    [*(("cpu", 640, n) for n in range(8)), *(("interpret", 48, n) for n in range(3))],
)
def test_overwriting_across_tiles(monkeypatch, target, side, seed):
    leave_out(monkeypatch, *[FuseKernels] * (seed % 2))
    monkeypatch.setenv("MESHLOOM_CHECK_MEMORY", "1")
    check(*square_chain(seed, side), target=target, tolerance=1e-4)
