"""Kernels that are tiled for each instruction set give NumPy's values. Any of them runs here."""

import numpy as np
import pytest
from cpu_graphs import GRAPHS, WEIGHTS, linear
from graphs import Graph, check

import meshloom as ml
from meshloom.core.cpus import CPUS


@pytest.fixture(autouse=True, params=CPUS)
def arch(request, monkeypatch):
    monkeypatch.setenv("MESHLOOM_CPU", request.param)


@pytest.mark.parametrize("name", GRAPHS)
def test_values(name):
    check(g := Graph(), *GRAPHS[name](g), target="cpu", threads=2)


@pytest.mark.parametrize("name", WEIGHTS)
def test_a_packed_weight_serves_any_number_of_rows_with_the_same_bits(name):
    dtype, format, levels, tolerance = WEIGHTS[name]
    (y,) = linear(g := Graph(n=301), dtype, levels)
    precision = format and ml.Precision("f32", weights=format, group_size=32)
    with ml.compile(g.module(y), weights=g.weights, precision=precision, target="cpu") as program:
        whole = program(x := g.inputs["x"])
        for rows in (1, 2, 7, 13, 24, 25, 53):
            np.testing.assert_array_equal(program(x[-rows:]), whole[-rows:])
    scale = np.abs(y.array).max()
    np.testing.assert_allclose(whole.astype(float), y.array, rtol=0, atol=tolerance * scale)
