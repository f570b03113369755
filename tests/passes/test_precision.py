"""Mixed precision halves the weights, and keeps wide what would break."""

import numpy as np
import pytest
from graphs import Graph, check
from targets import on_every_target
from xdsl.context import Context

from meshloom.core.dtypes import DType
from meshloom.passes.precision.to_mixed_precision import ToMixedPrecision

narrow = pytest.mark.parametrize("precision", ["f16", "bf16"])


def scalar(g, value):
    return g.constant(shape=(), dtype=DType.F32, values=(value,))


def block(g):
    ids, table = g.input("ids", 3, dtype=DType.I64, values=[1, 9, 4]), g.weight("table", 12, 16)
    x = g.take(table, ids)
    normed = g.rms_norm(x, axis=-1, epsilon=1e-5)
    hidden = g.silu(g.linear(normed, g.weight("up", 32, 16)))
    return g.linear(g.add(x, g.linear(hidden, g.weight("down", 16, 32))), table)


@on_every_target
@narrow
def test_weights_take_half_the_bytes_and_a_tied_one_is_held_once(target, precision):
    tolerance = {"f16": 2e-3, "bf16": 2e-2}[precision]
    report = check(g := Graph(), block(g), target=target, precision=precision, tolerance=tolerance)
    assert report.weight_bytes == [2 * (12 * 16 + 2 * 32 * 16)]


@narrow
def test_casts_add_no_launch(precision):
    wide = check(g := Graph(), block(g))
    mixed = check(g := Graph(), block(g), precision=precision, tolerance=2e-2)
    assert mixed.launches == wide.launches


@narrow
def test_a_second_run_changes_nothing(precision):
    module = (g := Graph()).module(block(g))
    before = str(module)
    ToMixedPrecision(precision).apply(Context(), module)
    once = str(module)
    ToMixedPrecision(precision).apply(Context(), module)
    assert before != once == str(module)


def test_the_exponential_of_a_product_may_exceed_f16():
    g = Graph()
    x, w = g.input("x", 1, 2, values=[[4, 4]]), g.weight("w", 1, 2, values=[[2, 3]])
    check(g, g.exp(g.linear(x, w)), precision="f16")


@narrow
def test_constants_that_do_not_fit_stay_wide(precision):
    g = Graph()
    y = g.linear(g.input("x", 1, 2, values=[[1, 2]]), g.weight("w", 1, 2, values=[[3, 4]]))
    check(g, g.multiply(g.multiply(y, scalar(g, 1e9)), scalar(g, 1e-9)), precision=precision)


@narrow
def test_a_mask_of_the_least_f32_gives_no_nan(precision):
    g = Graph()
    q, k, v = (g.input(name, 1, 4, 8) for name in "qkv")
    mask = g.input("mask", 4, 4, values=np.triu(np.full((4, 4), np.finfo(np.float32).min)))
    check(g, g.attention(q, k, v, mask, scale=0.3), precision=precision, tolerance=2e-2)


@narrow
def test_positions_stay_wide_on_their_way_to_a_cosine(precision):
    g = Graph()
    positions = g.input("positions", 3, 1, dtype=DType.I64, values=[[1001], [2049], [4099]])
    angles = g.matmul(
        g.cast(positions, dtype=DType.F32), g.weight("rates", 1, 2, values=[[1, 0.5]])
    )
    check(g, g.cos(g.concat(angles, angles, axis=1)), precision=precision)


def test_f32_widens_a_narrow_model():
    g = Graph()
    x, w = g.input("x", 4, 64, dtype=DType.BF16), g.weight("w", 64, 64, dtype=DType.BF16)
    result = g.cast(g.tanh(g.linear(x, w)), dtype=DType.F32)
    assert check(g, result, precision="f32").weight_bytes == [4 * 64 * 64]
