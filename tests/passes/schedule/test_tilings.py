"""Every tiling that a search may pick, on a GPU so small that little tensors fill it."""

import math
import re
from dataclasses import replace
from functools import reduce

import numpy as np
import pytest
from graphs import Graph, N, check
from targets import on_every_target, on_triton

from meshloom.core.dtypes import DType
from meshloom.core.sizes import symbol
from meshloom.driver.building import build_executable
from meshloom.passes.schedule import choices, schedule_kernels
from meshloom.runtime.targets import devices

BF16 = {"dtype": DType.BF16}


@pytest.fixture(autouse=True)
def small_gpu(monkeypatch):
    real = devices.target_here

    def target_here(*arguments):
        target = real(*arguments)
        if target.generator != "triton":
            return target
        return replace(target, hardware=replace(target.gpu, processors=4))

    monkeypatch.setattr(devices, "target_here", target_here)


@pytest.fixture
def pick(request, monkeypatch):
    def scheduled(kernel, target, tuned):
        return choices._scheduled(kernel, target, (request.param,) * 16)

    monkeypatch.setattr(schedule_kernels, "scheduled", scheduled)


def picks(count):
    return pytest.mark.parametrize("pick", range(count), indirect=True)


def launched(report, word):
    return any(word in kernel.source.rpartition("def ")[2] for kernel in report.kernels)


@on_triton
@picks(5)
def test_large_products(target, pick):
    g = Graph()
    x = g.input("x", 3, 350, 136, **BF16)
    hidden = g.add(g.linear(x, g.weight("w", 264, 136, **BF16)), g.weight("b", 264, **BF16))
    y = g.add(g.matmul(hidden, g.weight("v", 264, 136, **BF16)), x)
    report = check(g, y, target=target, tolerance=2e-2)
    if target == "interpret":
        assert all(launched(report, word) for word in ("boxes.load", "boxes.store", "flatten"))


@on_triton
@pytest.mark.parametrize(("depth", "start"), [(36, 0), (40, 4), (40, 8)])
def test_a_box_is_not_taken_where_it_is_unaligned_or_would_read_on(target, depth, start):
    g = Graph()
    whole = g.input("x", 70, depth + start + 8, **BF16)
    x = g.slice(whole, shape=(70, depth), axis=1, start=start)
    y = g.linear(x, g.weight("w", 20, depth, **BF16))
    g.inputs["x"][:, start + depth :] = np.nan
    assert not launched(check(g, y, target=target, tolerance=2e-2), "x_boxes")


@on_triton
@pytest.mark.parametrize(("batch", "tokens"), [(1, 1), (16, 1), (3, 50), (0, 4), (2, 0)])
def test_two_symbols_make_one_axis_of_rows(target, batch, tokens):
    g = Graph(n=tokens)
    g.sizes[symbol("batch")] = batch
    x = g.rms_norm(g.input("x", symbol("batch"), N, 32, **BF16), axis=-1, epsilon=1e-5)
    check(g, g.linear(x, g.weight("w", 24, 32, **BF16)), target=target, tolerance=2e-2)


@on_every_target
@picks(8)
def test_one_row_after_a_shared_sum_and_a_norm(target, pick):
    g = Graph()
    total = g.add(g.input("x", 1, 4500), g.input("r", 1, 4500))
    normed = g.rms_norm(total, g.weight("gain", 4500), axis=-1, epsilon=1e-5)
    report = check(g, g.linear(normed, g.weight("w", 9, 4500)), total, target=target)
    assert report.launches == (3 if target == "cpu" else 1)


@on_every_target
@pytest.mark.parametrize("rows", [1, 3, 70])
@pytest.mark.parametrize("norm", ["layer_norm", "rms_norm", "softmax"])
def test_a_norm_that_is_read_twice(target, rows, norm):
    g = Graph(n=rows)
    options = {} if norm == "softmax" else {"epsilon": 1e-5}
    x = g.op(norm, g.input("x", N, 48), axis=-1, **options)
    hidden = g.linear(g.cast(x, **BF16), g.weight("w", 48, 48, **BF16))
    report = check(g, hidden, x, target=target, tolerance=2e-2)
    assert report.launches == {"numpy": 1, "cpu": 3}.get(target, 1 if rows == 1 else 2)


@on_triton
def test_only_a_norm_is_moved_behind_a_product(target):
    g = Graph()
    x = g.input("x", 1, 40, values=np.full((1, 40), 3e38))
    scaled = g.multiply(x, g.rsqrt(g.max(x, axes=(1,), keepdims=True)))
    check(g, g.linear(scaled, g.weight("w", 5, 40, values=np.ones((5, 40)))), target=target)


@on_triton
@picks(5)
def test_causal_attention(target, pick):
    g = Graph(n=200)
    q, k, v = (
        g.input(name, heads, N, 24, **BF16) for name, heads in zip("qkv", (2, 1, 1), strict=True)
    )
    check(g, g.attention(q, k, v, scale=0.2, causal=True), target=target, tolerance=2e-2)


@on_triton
@pytest.mark.parametrize("limit", [-(2**63), -1, 0, 64, 99, 2**63 - 1])
@pytest.mark.parametrize("comparison", ["less", "less_equal"])
def test_a_mask_may_compare_keys_with_any_integer(target, limit, comparison):
    g = Graph()
    q, k, v = (
        g.input(name, 1, n, 16, **BF16) for name, n in zip("qkv", (20, 100, 100), strict=True)
    )
    limits = g.input("limits", 20, 1, dtype=DType.I64, values=[[limit]] * 19 + [[70]])
    mask = g.op(comparison, g.arange(shape=(100,), dtype=DType.I64), limits)
    check(g, g.attention(q, k, v, mask, scale=0.2), target=target, tolerance=2e-2)


@on_triton
@pytest.mark.parametrize("shape", [(1, 33_000), (1, 190, 190)], ids=str)
def test_a_long_row_is_reduced_in_pieces(target, shape):
    g = Graph()
    x = g.input("x", *shape, values=g.random.integers(-99, 99, shape))
    axes = tuple(range(1, len(shape)))
    flat = g.reshape(x, shape=(1, x.array.size))
    results = g.argmax(flat, axes=(1,)), g.softmax(flat, axis=1), g.sum(x, axes=axes)
    assert check(g, *results, target=target).launches == 3 + 3 + 2


@on_triton
def test_long_rows_of_any_number_share_launches_where_reductions_are_independent(target):
    g = Graph(n=2)
    x = g.input("x", N, 33_000, values=g.random.integers(-99, 99, (2, 33_000)))
    span = g.subtract(g.max(x, axes=(1,)), g.min(x, axes=(1,)))
    assert check(g, span, target=target).launches == 2


@on_triton
def test_a_norm_over_vectors_and_matrices_of_one_length(target):
    """As when gradients are clipped."""
    g, shapes = Graph(), [(192,), (192, 192), (2100,), (192, 8), (130, 300), (300, 192)]
    parts = [g.input(f"x{n}", *shape) for n, shape in enumerate(shapes)]
    total = reduce(g.add, (g.sum(g.square(x), axes=tuple(range(len(x.shape)))) for x in parts))
    report = check(g, total, target=target)
    shapes = re.findall(r"tl.full\(\[([\d, ]+)\]", "".join(k.source for k in report.kernels))
    assert report.launches == 2 and all(math.prod(map(int, s.split(","))) <= 2048 for s in shapes)


@on_triton
def test_a_short_reduction_keeps_no_long_row_in_one_program(target):
    def built():
        g = Graph()
        x = g.input("x", 1, 33_000, values=g.random.integers(-99, 99, (1, 33_000)))
        few = g.input("few", 1, 3)
        shifted = g.subtract(x, g.max(few, axes=(1,), keepdims=True))
        return g, shifted, g.add(g.sum(x, axes=(1,)), g.min(few, axes=(1,)))

    check(*built(), target=target)
    g, *results = built()
    steps = build_executable(g.module(*results), target).steps
    assert [step.kernel.programs > 8 for step in steps] == [True, True, False]
