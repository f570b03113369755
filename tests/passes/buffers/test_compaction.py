"""Compaction, rolling buffers and strips change what a kernel holds, and never what it gives."""

import os
import random
import re
import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from random_kernels import SweepDrawer
from targets import on_every_target, on_triton
from xdsl.context import Context

import meshloom as ml
from meshloom.core.bounds import Axis
from meshloom.core.sizes import evaluate, maximum, minimum, symbol, var
from meshloom.dialects.text.module import parse
from meshloom.dialects.tir.ops import FuncOp
from meshloom.dialects.tir.reader import read_kernel
from meshloom.lowering.numpy.printer import numpy_library, print_numpy
from meshloom.passes.buffers.compact_buffers import CompactBuffers
from meshloom.passes.buffers.regions import highest, lowest
from meshloom.passes.schedule import choices, strips
from meshloom.passes.schedule.cpu import chains

SEEDS = int(os.environ.get("MESHLOOM_SEEDS", "150"))
MIB = 1 << 20


class Formula(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_bounds_hold_at_every_point(seed):
    draw, (i, j), n = random.Random(seed), map(var, "ij"), symbol("n")

    def size(depth):
        if depth == 0:
            return draw.choice((i, j, n, 1)) * draw.choice((-2, -1, 1, 1, 3))
        a, b, divisor = size(depth - 1), size(depth - 1), draw.randint(2, 4)
        return draw.choice((a + b, a * b, minimum(a, b), maximum(a, b), b - a // divisor, a % 3))

    entry, over = size(draw.randint(1, 3)), (Axis(i, n), Axis(j, draw.choice((3, i + 1, n - i))))
    low, high = lowest(entry, over), highest(entry, over)
    for count, first, second in np.ndindex(6, 6, 6):
        at = {n: count, i: first, j: second}
        if all(at[name] < evaluate(extent, at) for name, extent in over):
            assert low is None or evaluate(low, {n: count}) <= evaluate(entry, at)
            assert high is None or evaluate(high, {n: count}) >= evaluate(entry, at)


def only_kernel(module):
    (kernel,) = (read_kernel(op) for op in module.ops if isinstance(op, FuncOp))
    return kernel


def compacted(drawn):
    module = parse(drawn.text())
    CompactBuffers().apply(Context(), module)
    return module


def drawn_inputs(drawn, seed):
    values = np.random.default_rng(seed)
    return [values.uniform(-1, 1, drawn.shape(name)).astype("f") for name in drawn.inputs]


def assert_defined_parts_match(outputs, wanted):
    for output, reference in zip(outputs, wanted, strict=True):
        defined = ~np.isnan(reference)
        np.testing.assert_allclose(output[defined], reference[defined], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_loops_with_and_without_compaction(seed):
    drawn = SweepDrawer(seed)
    inputs = drawn_inputs(drawn, seed)
    wanted = drawn.reference(inputs)
    for module in (parse(drawn.text()), compacted(drawn)):
        printed, names = print_numpy(only_kernel(module), "run", "drawn"), {}
        exec(numpy_library().module([printed.source]), names)
        outputs = [np.full(each.shape, np.nan, "f") for each in wanted]
        with np.errstate(all="ignore"):
            names["run"](*inputs, *outputs, *[drawn.count] * (drawn.extent == "n"))
        assert_defined_parts_match(outputs, wanted)


@on_every_target
@pytest.mark.parametrize("seed", range(SEEDS // 15))
def test_random_loops_through_the_whole_pipeline(target, seed):
    drawn = SweepDrawer(seed)
    inputs = drawn_inputs(drawn, seed)
    with ml.compile(parse(drawn.text()), target=target) as program:
        assert_defined_parts_match(program(*inputs), drawn.reference(inputs))


def test_random_loops_meet_every_rule():
    drawers = list(map(SweepDrawer, range(60)))
    texts = [str(compacted(drawn)) for drawn in drawers]
    rolling = [text for text in texts if re.search(r"store .*%t\d\[mod\((?!r, 5)", text)]
    inside = [text for text in texts if re.search(r"tir.for .*\n *%t\d = tir.alloc", text)]
    results = [drawn.reference(drawn_inputs(drawn, 0))[0] for drawn in drawers]
    assert len(rolling) > 20
    assert len(inside) > 2
    assert np.mean([np.isfinite(each).mean() for each in results]) > 0.3


@pytest.fixture
def short_strips(monkeypatch):
    """So that small tensors are many strips."""
    monkeypatch.setattr(strips, "_STRIP_ELEMENTS", 128)
    monkeypatch.setattr(chains, "_TILE", 64)
    monkeypatch.setattr(chains, "_WIDEST", 8)
    choices._scheduled.cache_clear()
    yield
    choices._scheduled.cache_clear()


def random_chain(draw):
    def stage():
        taps, stride, gap = draw.choice((2, 3, 3)), draw.choice((1, 1, 2)), draw.choice((1, 1, 2))
        pad, ceil = draw.randint(0, taps // 2), draw.random() < 0.3
        return draw.choice(
            [
                lambda x, w: F.max_pool2d(x, taps, stride, pad, gap, ceil),
                lambda x, w: F.avg_pool2d(x, taps, stride, pad, ceil, count_include_pad=gap == 1),
                lambda x, w: F.conv2d(x, w[:, :, :taps, :taps], None, stride, pad, gap).relu(),
                lambda x, w: F.conv2d(x.tanh(), w[:, :1], padding=pad, groups=2),
                lambda x, w: x[:, :, 2:] * x[:, :, 1:-1] - x[:, :, :-2].sin(),
            ]
        )

    stages = [stage() for _ in range(draw.randint(2, 3))]

    def formula(x, w):
        for each in stages:
            x = each(x, w)
        return x

    return formula


def check_chain(seed, target, height):
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    formula, shape = random_chain(draw), (draw.choice((1, 3)), 2, height, draw.choice((29, 32)))
    x, w = (torch.randn(each, generator=generator) / 2 for each in (shape, (2, 2, 3, 3)))
    with ml.compile(Formula(formula), (x, w), target=target) as program:
        torch.testing.assert_close(program(x, w), formula(x, w), rtol=1e-4, atol=1e-4)


@pytest.mark.usefixtures("short_strips")
@pytest.mark.parametrize("seed", range(SEEDS // 6))
def test_random_chains_in_strips(seed):
    check_chain(seed, "cpu", 53)


@on_triton
@pytest.mark.parametrize("seed", range(SEEDS // 30))
def test_random_chains_on_triton(target, seed):
    check_chain(seed, target, 29)


def two_pools(x):
    return F.avg_pool2d(F.max_pool2d(x, 3, 1, 1), 3, 1, 1)


@on_every_target
@pytest.mark.usefixtures("short_strips")
def test_a_chain_of_dynamic_sizes(target):
    dynamic = {"tensors.0": {0: "batch", 2: "height"}}
    example = (torch.randn(2, 1, 9, 12),)
    with ml.compile(Formula(two_pools), example, dynamic=dynamic, target=target) as program:
        for x in (torch.randn(shape) for shape in ((1, 1, 2, 12), (3, 1, 8, 12), (2, 1, 43, 12))):
            torch.testing.assert_close(program(x), two_pools(x))


@pytest.mark.usefixtures("short_strips")
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_a_sharded_chain(dim):
    x, shard = torch.randn(3, 5, 21, 12), {"tensors.0": f"S[{dim}]"}
    with ml.compile(Formula(two_pools), (x,), mesh=ml.Mesh(dp=2), shard=shard) as program:
        torch.testing.assert_close(program(x), two_pools(x))


LARGE = {
    "attention": (F.scaled_dot_product_attention, [(1, 2, 8192, 16)] * 3),
    "attention, spelled out": (lambda q, k, v: (q @ k.mT).softmax(-1) @ v, [(1, 2, 8192, 16)] * 3),
    "row sum": (lambda x: ((x * 2 + 1).tanh() * x).sum(1), [(4096, 4096)]),
    "pools": (two_pools, [(1, 1, 4096, 4096)]),
}


@pytest.mark.parametrize("case", LARGE)
def test_large_kernels_hold_only_tiles(case):
    """A quarter of the input, and for attention a 32nd of its scores."""
    formula, shapes = LARGE[case]
    inputs = tuple(map(torch.randn, shapes))
    with ml.compile(Formula(formula), inputs, target="cpu") as program:
        tracemalloc.start()
        try:
            result = program(*inputs)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak - result.nbytes < 16 * MIB
    with ml.compile(Formula(formula), inputs, target="interpret") as program:
        assert list(program.report.arena_bytes) == [0]
