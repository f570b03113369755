"""Each schedule is chosen by structure, and computes what NumPy does."""

import numpy as np
import pytest
from graphs import Graph, N, check
from targets import HOST, on_every_target, on_triton

import meshloom as ml
from meshloom.core.dtypes import DType
from meshloom.dialects.text.module import parse

FLOATS = {DType.F32: 2e-5, DType.F16: 4e-3, DType.BF16: 3e-2}


def uses_dot(report):
    return any("dot" in kernel.source.rpartition("def ")[2] for kernel in report.kernels)


@on_every_target
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("rows", [1, 2, 64, 65, 1030])
def test_product_with_prologue_and_epilogue_in_every_bucket(target, dtype, rows):
    g = Graph(n=rows)
    x = g.rms_norm(g.input("x", N, 150, dtype=dtype), axis=-1, epsilon=1e-5)
    gate, up = (g.linear(x, g.weight(name, 30, 150, dtype=dtype)) for name in ("gate", "up"))
    report = check(g, g.multiply(g.silu(gate), up), target=target, tolerance=FLOATS[dtype])
    assert report.launches == {"numpy": 1, "cpu": 2}.get(target, 1 if rows == 1 else 2)


@on_triton
@pytest.mark.parametrize(("rows", "dot"), [(1, False), (4, False), (5, True)])
def test_few_rows_stream_the_weights(target, rows, dot):
    g = Graph()
    y = g.linear(g.tanh(g.input("x", rows, 2500)), g.weight("w", 6, 2500))
    report = check(g, g.relu(y), target=target)
    assert (report.launches, uses_dot(report)) == (1, dot)


@on_every_target
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((3, 1, 9, 20), (2, 20, 5)),
        ((1, 300), (300, 40)),
        ((40, 300), (300, 1)),
        ((20, 3), (3, 20)),
        ((20, 1), (1, 20)),
        ((2, N, 17), (17, N)),
        ((6, N), (N, 7)),
    ],
    ids=str,
)
def test_matmul_shapes(target, left, right):
    g = Graph()
    check(g, g.matmul(g.input("a", *left), g.input("b", *right)), target=target)


@on_every_target
def test_a_prologue_adds_nothing_past_the_end_of_the_inner_dimension(target):
    g = Graph()
    a, b = (g.rsqrt(g.abs(g.input(name, 20, 20))) for name in "ab")
    check(g, g.matmul(a, b), target=target)


@on_every_target
@pytest.mark.parametrize("dtype", [DType.I32, DType.F64], ids=str)
def test_products_that_tensor_cores_do_not_take(target, dtype):
    g = Graph()
    a, b = (
        g.input(n, 70, 70, dtype=dtype, values=g.random.integers(-9, 9, (70, 70))) for n in "ab"
    )
    check(g, g.matmul(a, b), target=target, tolerance=0)


def attention_inputs(g, keys, dtype=DType.F32, width=16):
    query = g.input("q", 6, N, width, dtype=dtype)
    return query, *(g.input(name, 2, keys, width, dtype=dtype) for name in "kv")


@on_every_target
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("queries", "past"), [(1, 0), (1, 150), (3, 70), (140, 5)])
def test_attention_reads_only_the_keys_that_are_there(target, dtype, queries, past):
    g = Graph(n=queries)
    q, k, v = attention_inputs(g, 256, dtype)
    positions = g.input(
        "positions", N, 1, dtype=DType.I64, values=past + np.arange(queries)[:, None]
    )
    mask = g.less_equal(g.arange(shape=(256,), dtype=DType.I64), positions)
    result = g.attention(q, k, v, mask, scale=0.25)
    g.inputs["v"][:, past + queries :] = np.nan
    report = check(g, result, target=target, tolerance=FLOATS[dtype])
    assert report.launches == (2 if queries == 1 and target not in HOST else 1)


@on_triton
def test_decode_attention_over_more_tiles_than_splits(target):
    g = Graph()
    q, k, v = g.input("q", 1, 1, 8), g.input("k", 1, 2300, 8), g.input("v", 1, 2300, 8)
    check(g, g.attention(q, k, v, scale=1.0), target=target)


@on_every_target
@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("kind", ["none", "causal", "boolean", "additive"])
def test_attention_masks(target, queries, kind):
    g = Graph(n=queries)
    q, k, v = attention_inputs(g, 70, width=24)
    hidden = g.random.random((queries, 70)) < 0.5
    hidden[-1] = True
    masks = {
        "boolean": lambda: [g.input("m", N, 70, dtype=DType.BOOL, values=~hidden)],
        "additive": lambda: [g.input("m", N, 70, values=np.where(hidden, -np.inf, 0.5))],
    }
    mask = masks.get(kind, list)()
    check(g, g.attention(q, k, v, *mask, scale=0.2, causal=kind == "causal"), target=target)


@on_every_target
def test_attention_spelled_in_small_ops_is_one_online_kernel(target):
    g = Graph()
    q, k, v = (g.input(name, 2, 100, 16) for name in "qkv")
    scores = g.matmul(q, g.transpose(k, order=(0, 2, 1)))
    scaled = g.multiply(scores, g.constant(shape=(), dtype=DType.F32, values=(0.25,)))
    report = check(g, g.matmul(g.softmax(scaled, axis=-1), v), target=target)
    assert (report.launches, report.arena_bytes) == (1, [0])


@on_every_target
def test_heads_too_wide_for_one_tile_take_the_general_schedule(target):
    g = Graph()
    check(g, g.attention(*attention_inputs(g, 6, width=300), scale=0.1), target=target)


def test_numpy_takes_heads_that_share_a_key_in_one_tile():
    g = Graph()
    (kernel,) = check(g, g.attention(*attention_inputs(g, 6), scale=0.1), target="numpy").kernels
    assert kernel.source.rpartition("def ")[2].count(" in range(") == 1


@pytest.mark.parametrize(("target", "most"), [("numpy", 5000), ("cpu", 25_000)])
def test_fusion_stops_before_indices_explode(target, most):
    g = Graph()
    x = g.input("x", 60)
    for shape in [(6, 10), (4, 15)] * 12:
        x = g.tanh(g.transpose(g.reshape(x, shape=shape), order=(1, 0)))
    assert max(len(kernel.source) for kernel in check(g, x, target=target).kernels) < most


@on_every_target
def test_reductions_over_different_axes_are_not_repeated(target):
    g = Graph()
    x = g.input("x", 40, 50)
    rows, columns = (g.mean(x, axes=(axis,), keepdims=True) for axis in (1, 0))
    assert check(g, g.subtract(g.subtract(x, rows), columns), target=target).launches == 2


LOOKUP = """
!x = !relax.tensor<[m, 64], f32>
!table = !relax.tensor<[n], f32>
!w = !relax.tensor<[n * n * n, 64], f32>
!y = !relax.tensor<[m, n * n * n], f32>
!rows = !tir.buffer<[m, 64], f32>
tir.func @look_up(%x: !rows, %table: !tir.buffer<[n], f32>, %w: !tir.buffer<[n * n * n, 64], f32>)
    -> (%y: !tir.buffer<[m, n * n * n], f32>, %h: !rows) {
  tir.block spatial(i: m, k: 64) {
    %v = tir.load %x[i, k]
    %twice = arith.addf %v, %v : f32
    tir.store %twice, %h[i, k]
  }
  tir.block spatial(i: m, j: n * n * n) reduce(k: 64) {
    %v = tir.load %h[i, k]
    %root = math.sqrt %v : f32
    %id = arith.fptosi %root : f32 to i64
    %a = tir.load %table[%id]
    %b = tir.load %w[j, k]
    %product = arith.mulf %a, %b : f32
    tir.store sum %product, %y[i, j]
  }
}
func.func @main(%x: !x, %table: !table, %w: !w) -> (!y, !x) {
  %y, %h = relax.call_tir @look_up(%x, %table, %w) : !y, !x
  func.return %y, %h : !y, !x
}
"""


def test_a_staged_lookup_does_not_read_what_its_own_launch_writes():
    """So many columns make it pay to stage the rows, beside the extra output that they need."""
    random = np.random.default_rng(0)
    x, table, w = (
        random.integers(0, 4, shape).astype(np.float32) for shape in ((70, 64), (3,), (27, 64))
    )
    with ml.compile(parse(LOOKUP), target="interpret") as program:
        y, h = program(x, table, w)
        assert any("operand_ptr" in kernel.source for kernel in program.report.kernels)
    assert np.array_equal(h, 2 * x)
    assert np.array_equal(y, table[np.sqrt(h).astype(int)] @ w.T)
