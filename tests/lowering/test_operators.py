"""Each operator's generated code against NumPy, on every target."""

from dataclasses import replace

import numpy as np
import pytest
from graphs import REFERENCE, Graph, N, check
from targets import HOST, on_every_target

from meshloom.core.dtypes import DType
from meshloom.dialects.relax.operator import OPS

TOLERANCES = {DType.F64: 1e-12, DType.F32: 2e-6, DType.F16: 1e-3, DType.BF16: 8e-3}
in_every_float = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)

UNARY = ["exp", "sin", "cos", "atan", "tanh", "erf", "floor", "ceil", "abs", "negative", "relu"]
UNARY += ["sigmoid", "silu", "gelu", "gelu_tanh", "square"]
BINARY = ["add", "subtract", "multiply", "maximum", "minimum"]
COMPARISONS = ["equal", "not_equal", "less", "less_equal"]


def test_every_operator_has_a_reference():
    assert OPS.keys() <= REFERENCE.keys()


@on_every_target
def test_attention_with_dropout(target):
    g = Graph()
    operands = g.input("q", 2, 4, 5, 8), g.input("k", 2, 2, 7, 8), g.input("v", 2, 2, 7, 6)
    seed = g.input("seed", dtype=DType.I64, values=2**40 + 5)
    mixed = g.op("dropout_attention", *operands, seed, scale=0.3, dropout=0.25, causal=True)
    check(g, mixed, target=target)


@on_every_target
def test_pools(target):
    g = Graph()
    x, windows = g.input("x", 2, 5, 7), {"window": (2, 3), "strides": (2, 2), "padding": (0, 1)}
    results = [
        g.op("max_pool", x, shape=(2, 3, 4), **windows),
        g.op("max_pool", x, shape=(2, 5, 3), window=(3,), dilation=(2,), positions=True),
        g.op("avg_pool", x, shape=(2, 3, 4), **windows),
        g.op("avg_pool", x, shape=(2, 3, 4), count_padding=False, **windows),
        g.op("adaptive_max_pool", x, shape=(2, 2, 4), dimensions=2),
        g.op("adaptive_avg_pool", x, shape=(1, 3, 9), dimensions=3),
    ]
    check(g, *results, target=target)


@on_every_target
@in_every_float
def test_pointwise_floats(target, dtype):
    g = Graph()
    x, y = g.input("x", 3, 21, dtype=dtype), g.input("y", 21, dtype=dtype)
    positive = g.input("p", 3, 1, dtype=dtype, values=[[0.3], [1], [7]])
    results = [g.op(name, x) for name in UNARY]
    results += [g.op(name, positive) for name in ("log", "sqrt", "rsqrt")]
    results += [g.op(name, x, y) for name in BINARY + COMPARISONS]
    results += [g.fmod(x, positive), g.fmod(positive, g.input("d", dtype=dtype, values=-1e-3))]
    results += [g.divide(x, positive), g.power(positive, x), g.where(g.less(x, y), x, y)]
    check(g, *results, target=target, tolerance=TOLERANCES[dtype])


@on_every_target
@pytest.mark.parametrize("dtype", [DType.I8, DType.U8, DType.I32, DType.I64], ids=str)
def test_pointwise_integers(target, dtype):
    g = Graph()
    x = g.input("x", 6, dtype=dtype, values=[-7, -6, 0, 1, 7, 9])
    y = g.input("y", 4, 1, dtype=dtype, values=[[-3], [-1], [2], [7]])
    results = [g.op(name, x) for name in ("abs", "negative", "relu", "square", "not")]
    results += [g.op(name, x, y) for name in (*BINARY, *COMPARISONS, "floor_divide")]
    results += [g.op(name, x, y) for name in ("and", "or", "xor")]
    check(g, *results, target=target, tolerance=0)


@on_every_target
def test_integer_sums_wrap(target):
    g = Graph()
    total = g.sum(g.input("x", 3, dtype=DType.I8, values=[100, 100, 100]), axes=(0,))
    check(g, replace(total, array=np.array(300 - 256)), target=target, tolerance=0)


@on_every_target
def test_booleans(target):
    g = Graph()
    a = g.input("a", 2, 1, dtype=DType.BOOL, values=[[False], [True]])
    b = g.input("b", 2, dtype=DType.BOOL, values=[False, True])
    results = [g.op(name, a, b) for name in ("and", "or", "xor", "equal", "maximum", "multiply")]
    results += [g.op("not", a), *(g.op(name, results[0], axes=(1,)) for name in ("max", "min"))]
    check(g, *results, g.cast(b, dtype=DType.F32), target=target, tolerance=0)


@on_every_target
def test_casts_round_to_nearest_and_truncate_to_integers(target):
    g = Graph()
    x = g.input("x", 7, values=[1.00390625, 1.01171875, 1.0078125, -2.7, 0.0, 100.3, 1e-30])
    narrow = g.cast(x, dtype=DType.BF16)
    results = [g.cast(x, dtype=dtype) for dtype in DType if dtype not in (DType.F32, DType.U8)]
    check(g, *results, g.cast(narrow, dtype=DType.F16), target=target, tolerance=0)


@on_every_target
def test_powers(target):
    g = Graph()
    x = g.input("x", 7, 1, values=[[-2], [0], [-0.0], [1], [-1], [-0.5], [-np.inf]])
    y, two = g.input("y", 7, values=[0, 2, 3, -1, 0.5, np.inf, 15]), g.input("two", values=2)
    check(g, g.power(x, y), g.power(x, two), g.power(two, y), target=target, tolerance=1e-7)


@on_every_target
def test_integers_near_their_limits(target):
    g = Graph(n=50_000)
    x, y = (
        g.input(n, 2, dtype=DType.I8, values=v) for n, v in (("x", [-125, 127]), ("y", [10, -3]))
    )
    g.input("only_for_its_size", N)
    ramp = g.arange(shape=(30,), dtype=DType.I64, step=10**8)
    square = g.arange(shape=(1,), dtype=DType.I64, start=N * N)
    check(g, g.floor_divide(x, y), ramp, square, g.less(ramp, square), target=target, tolerance=0)


@on_every_target
def test_nan_and_infinity_propagate(target):
    g = Graph()
    values = [[1, np.nan, 3, np.nan], [-np.inf, 2, np.inf, 2], [5, 5, -1, -1]]
    x = g.input("x", 3, 4, values=values)
    results = [g.op(name, x, axes=(1,)) for name in ("max", "min", "argmax", "argmin")]
    check(g, *results, g.relu(x), g.tanh(x), g.erf(x), g.minimum(x, g.abs(x)), target=target)


@on_every_target
@in_every_float
def test_reductions_and_norms(target, dtype):
    g = Graph()
    x, gain = g.input("x", N, 3, 20, dtype=dtype), g.input("gain", 20, dtype=dtype)
    results = [g.op(name, x, axes=(0, 2)) for name in ("sum", "mean", "max", "min")]
    results += [g.prod(x, axes=(1,), keepdims=True), g.argmax(x, axes=(2,))]
    results += [g.softmax(x, axis=0), g.log_softmax(x, axis=-1), g.cumsum(x, axis=0)]
    results += [g.rms_norm(x, gain, axis=-1, epsilon=1e-5), g.layer_norm(x, axis=1, epsilon=1e-5)]
    results += [g.layer_norm(x, gain, gain, axis=2, epsilon=1e-5)]
    check(g, *results, target=target, tolerance=TOLERANCES[dtype])


@on_every_target
@pytest.mark.parametrize("dtype", [DType.F16, DType.BF16], ids=str)
def test_narrow_sums_accumulate_wide(target, dtype):
    g = Graph()
    x = g.input("x", 8192, dtype=dtype, values=np.ones(8192))
    check(g, g.sum(x, axes=(0,)), target=target, tolerance=0)


@on_every_target
def test_rows_longer_than_a_tile(target):
    g = Graph()
    x = g.input("x", 2, 70_000 if target in HOST else 5000)
    check(g, g.softmax(x, axis=1), g.argmin(x, axes=(1,)), g.sum(x, axes=(0,)), target=target)


@on_every_target
def test_searches_in_sorted_rows(target):
    g = Graph()
    rows = g.input("rows", 3, 21, values=np.sort(g.random.integers(0, 9, (3, 21))))
    values = g.input("values", 3, 19, values=g.random.integers(-1, 11, (3, 19)))
    results = [g.searchsorted(rows, values, after_equals=after) for after in (False, True)]
    check(g, *results, target=target, tolerance=0)


@on_every_target
def test_rearranging(target):
    g = Graph()
    x, ids = g.input("x", N, 4, 6), g.input("ids", 2, 2, dtype=DType.I32, values=[[3, 0], [1, 1]])
    results = [
        g.reshape(x, shape=(2 * N, 3, 4)),
        g.reshape(x, shape=(24, N)),
        g.transpose(x, order=(2, 0, 1)),
        g.broadcast(g.slice(x, shape=(N, 1, 6), axis=1, start=2), shape=(2, N, 3, 6)),
        g.slice(x, shape=(N, 4, 6), axis=0, start=N - 1, step=-1),
        g.concat(x, g.relu(x), x, axis=0),
        g.repeat(x, axis=2, times=3),
        g.take(x, ids, axis=1),
        g.arange(shape=(N,), dtype=DType.I64, start=N, step=-2),
        g.constant(shape=(2, 2), dtype=DType.F32, values=(1.0, -np.inf, 0.1, 3.0)),
    ]
    check(g, *results, target=target, tolerance=0)


@on_every_target
def test_a_lookup_inside_an_index_leaves_the_other_indices_alone(target):
    g = Graph()
    rows, places, columns = (
        g.input(name, 3, dtype=DType.I64, values=values)
        for name, values in (("rows", [3, 0, 2]), ("places", [1, 2, 0]), ("columns", [4, 1, 0]))
    )
    at = g.reshape(g.take(columns, places), shape=(3, 1))
    updated = g.update(g.state("cache", 4, 5), at, g.input("new", 3, 1), rows, axis=1)
    check(g, g.negative(updated), target=target, tolerance=0)


@on_every_target
def test_empty_tensors(target):
    g = Graph(n=0)
    x = g.input("x", N, 8)
    gram = g.matmul(g.transpose(x, order=(1, 0)), x)
    results = g.relu(x), g.sum(x, axes=(0,)), g.linear(x, g.weight("w", 4, 8)), gram
    check(g, *results, g.reshape(x, shape=(8 * N,)), target=target, tolerance=0)


@on_every_target
def test_bytes_are_unsigned(target):
    g = Graph()
    x = g.input("x", 2, 3, dtype=DType.U8, values=[[0, 200, 255], [128, 127, 1]])
    results = [g.cast(x, dtype=dtype) for dtype in DType if dtype is not DType.U8]
    results += [g.op(name, x, axes=(1,)) for name in ("max", "min", "argmax")]
    results += [g.argsort(x, axis=1), g.cummax(x, axis=0)]
    results += [g.cast(g.input("y", 3, values=[0.5, 129.9, 255]), dtype=DType.U8)]
    check(g, *results, target=target, tolerance=0)


@on_every_target
@pytest.mark.parametrize("dtype", [DType.F32, DType.BF16], ids=str)
def test_scans_and_scatters(target, dtype):
    g = Graph()
    x, values = g.input("x", N, 3, dtype=dtype), g.input("values", 4, 3, dtype=dtype)
    each = g.input("each", 4, 3, dtype=DType.I64, values=np.arange(12).reshape(4, 3) % 5)
    rows = g.input("rows", 4, 1, dtype=DType.I32, values=[[4], [0], [4], [4]])
    results = [g.op(name, x, axis=0) for name in ("cumprod", "cummin", "cummax", "logcumsumexp")]
    results += [g.scatter(x, each, values, axis=0), g.scatter_sum(x, each, values, axis=0)]
    for combiner in ("sum", "prod", "min", "max"):
        results.append(g.op(f"scatter_{combiner}", x, rows, values, axis=0))
    check(g, *results, target=target, tolerance=TOLERANCES[dtype])
