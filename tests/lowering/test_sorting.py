"""Sorting and selection against NumPy's stable sort."""

import numpy as np
import pytest
from graphs import Graph, N, awkward, check, topk
from targets import TRITON, on_every_target

import meshloom as ml
from meshloom.core.bounds import typical
from meshloom.core.dtypes import DType
from meshloom.core.sizes import product
from meshloom.dialects.relax.operator import OPS
from meshloom.dialects.syntax import Spec


@on_every_target
@pytest.mark.parametrize("length", [1, 7, 300])
@pytest.mark.slow_on_mock
def test_ties_keep_their_order_and_nan_is_greatest(target, length):
    g = Graph()
    x = g.input("x", 3, length, values=awkward(3, length))
    count = min(length, 5)
    results = [g.topk(x, shape=(3, count), axis=1, largest=each) for each in (True, False)]
    results += [g.take_along(x, results[0], axis=1), g.argsort(x, axis=0)]
    check(g, *results, g.argsort(x, axis=-1, descending=True), target=target, tolerance=0)


@on_every_target
@pytest.mark.parametrize("dtype", [DType.BOOL, DType.I8, DType.I64, DType.BF16], ids=str)
@pytest.mark.slow_on_mock
def test_other_types(target, dtype):
    g = Graph()
    least, greatest = dtype.limits
    values = np.random.default_rng(0).choice([least] * 200 + [0, 1, greatest], (139, 2))
    x = g.input("x", 139, 2, dtype=dtype, values=values)
    results = (g.topk(x, shape=(6, 2), axis=0, largest=each) for each in (True, False))
    check(g, *results, target=target, tolerance=0)


@pytest.mark.parametrize("largest", [True, False])
def test_a_symbolic_length(largest):
    g = Graph()
    x = g.input("x", 3, N)
    results = (
        g.topk(x, shape=(3, 4), axis=1, largest=largest),
        g.argsort(x, axis=1, descending=largest),
    )
    with ml.compile(g.module(*results), target="cpu") as program:
        for length in (4, 33, 256, 257, 2100):
            x = awkward(3, length).astype(np.float32)
            first, order = program(x)
            np.testing.assert_array_equal(order, topk(x, x.shape, 1, largest))
            np.testing.assert_array_equal(first, order[:, :4])


@pytest.mark.parametrize("dtype", [DType.I64, DType.I8], ids=str)
def test_a_long_row_of_integers_merges_stably(dtype):
    g, (least, greatest) = Graph(), dtype.limits
    values = np.random.default_rng(0).choice([least, -3, 0, 5, greatest], (2, 1301))
    x = g.input("x", 2, 1301, dtype=dtype, values=values)
    check(g, g.argsort(x, axis=1, descending=dtype is DType.I8), target="numpy", tolerance=0)


@pytest.mark.parametrize("target", ["numpy", *TRITON])
def test_comparing_to_a_rank(target):
    g = Graph()
    ranks = g.input("ranks", 3, 1, dtype=DType.I64, values=[[0], [11], [28]])
    x = g.input("x", 3, 29, values=awkward(3, 29))
    check(g, g.compare_to_rank(x, ranks, axis=1), target=target, tolerance=0)


def test_nothing_to_sort():
    g = Graph(n=0)
    x = g.input("x", N, 3)
    check(
        g, g.argsort(x, axis=1), g.topk(x, shape=(N, 0), axis=1), g.argsort(g.input("y", 0), axis=0)
    )


@pytest.mark.parametrize("count", [5, 50])
def test_a_vocabulary(count):
    g = Graph()
    x = g.input("x", 2, 128_256, values=np.random.default_rng(0).normal(size=(2, 128_256)).round(1))
    check(g, g.topk(x, shape=(2, count), axis=1), tolerance=0)
    kernel = OPS["topk"].OPERATOR.kernel([Spec((128_256,), DType.F32)], shape=(count,), axis=0)
    points = sum(typical(product(axis.extent for axis in block.axes)) for block in kernel.blocks)
    assert points < 10 * 128_256
