"""Any kernel that verifies gives the same answer under any placement."""

import os

import numpy as np
import pytest
from random_graphs import MESHES, placement
from random_kernels import KernelDrawer, SweepDrawer
from targets import on_triton

import meshloom as ml
from meshloom.dialects.text.module import parse

SEEDS = int(os.environ.get("MESHLOOM_SEEDS", "150"))

pytestmark = pytest.mark.filterwarnings("ignore:nothing is sharded")


def check_kernel(seed, target):
    kernel, random = KernelDrawer(seed), np.random.default_rng(seed)
    draw, inputs = kernel.draw, [random.uniform(-1, 1, kernel.shapes[x]).astype("f") for x in "ab"]
    mesh = ml.Mesh(**draw.choice(MESHES))
    names = {"a": "a", "b": "b"} | {f"output.{n}": x for n, x in enumerate(kernel.outputs)}
    shard = {
        name: placement(draw, mesh, kernel.shapes[names[name]], True)
        for name in draw.sample(sorted(names), draw.randint(1, 3))
    }
    with ml.compile(parse(kernel.text()), mesh=mesh, shard=shard, target=target) as program:
        outputs = program(*inputs)
    wanted = kernel.reference(inputs)
    for output, reference in zip(outputs if wanted[1:] else [outputs], wanted, strict=True):
        np.testing.assert_allclose(output, reference, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_kernels(seed):
    check_kernel(seed, "cpu")


@pytest.mark.parametrize("seed", range(SEEDS // 10))
def test_random_loops_that_are_sharded_along_their_steps(seed):
    kernel, random = SweepDrawer(seed), np.random.default_rng(seed)
    inputs = [random.uniform(-1, 1, kernel.shape(name)).astype("f") for name in "ab"]
    options = {
        "mesh": ml.Mesh(tp=2 + seed % 3),
        "shard": dict.fromkeys(("[ab]", "output.0"), "S[0]"),
    }
    with ml.compile(parse(kernel.text()), target="numpy", **options) as program:
        outputs = program(*inputs)
    for output, wanted in zip(outputs, kernel.reference(inputs), strict=True):
        is_defined = ~np.isnan(wanted)
        np.testing.assert_allclose(output[is_defined], wanted[is_defined], rtol=1e-4, atol=1e-4)


@on_triton
@pytest.mark.parametrize("seed", range(SEEDS // 6))
@pytest.mark.slow_on_mock
def test_random_kernels_on_triton(target, seed):
    check_kernel(seed, target)


@on_triton
@pytest.mark.parametrize("seed", range(SEEDS // 20))
@pytest.mark.slow_on_mock
def test_random_kernels_with_wide_indices(target, seed):
    with ml.PassContext(config={"convert-tir-to-tile.wide-indices": True}):
        check_kernel(seed, target)
