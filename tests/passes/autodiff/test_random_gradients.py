"""Random kernels and sharded graphs, against differences of their NumPy references."""

import os

import numpy as np
import pytest
from gradients import assert_slope, module_gradients
from random_graphs import MESHES, draw, placement
from random_kernels import KernelDrawer, SweepDrawer

import meshloom as ml
from meshloom.dialects.text.module import parse

SEEDS = int(os.environ.get("MESHLOOM_SEEDS", "150"))

pytestmark = pytest.mark.filterwarnings("ignore:nothing is sharded")


def check_kernel(kernel, shape, seed, **options):
    random = np.random.default_rng(seed)
    values = {name: random.uniform(-1, 1, shape(name)).astype("f") for name in "ab"}

    def reference(given):
        return kernel.reference(list(given.values()))

    results = reference(values)
    if any(np.isnan(each).any() for each in results):
        pytest.skip("the kernel reads what it never wrote")
    cotangents = [random.standard_normal(each.shape).astype("f") for each in results]
    module, inputs = parse(kernel.text()), list(values.values())
    found = module_gradients(module, inputs, cotangents, ["a", "b"], **options)
    assert_slope(found, reference, values, cotangents, seed)


@pytest.mark.parametrize("seed", range(SEEDS // 8))
def test_hand_written_kernels(seed):
    kernel = KernelDrawer(seed)
    mesh = ml.Mesh(**kernel.draw.choice(MESHES))
    shard = {name: placement(kernel.draw, mesh, kernel.shapes[name], False) for name in "ab"}
    check_kernel(kernel, kernel.shapes.__getitem__, seed, mesh=mesh, shard=shard)


@pytest.mark.parametrize("seed", range(SEEDS // 20))
def test_kernels_that_pass_rows_between_iterations(seed):
    kernel = SweepDrawer(seed)
    check_kernel(kernel, kernel.shape, seed)


@pytest.mark.parametrize("seed", range(SEEDS // 6))
def test_sharded_graphs(seed):
    graph, results, sharding = draw(seed, annotates=True, has_state=False)
    values = {name: x.array for name, x in graph.arguments.items() if x.dtype.is_float}
    cotangents = [graph.random.standard_normal(y.array.shape).astype("f") for y in results]
    shard = {k: v for k, v in sharding["shard"].items() if not k.startswith("output")}
    found = module_gradients(
        graph.module(*results),
        list(graph.inputs.values()),
        cotangents,
        list(values),
        graph.weights,
        mesh=sharding["mesh"],
        shard=shard,
    )
    assert_slope(found, lambda moved: graph.replay(moved, *results), values, cotangents, seed)
