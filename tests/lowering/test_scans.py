"""Scans, sorts, searches and combining stores, at lengths where their kernels divide the work."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from targets import TRITON

import meshloom as ml
from meshloom.core.sizes import evaluate
from meshloom.core.targets import Target
from meshloom.dialects.text.module import parse
from meshloom.driver.building import build_executable

on_all = pytest.mark.parametrize("target", ["cpu", "numpy", *TRITON])


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, y=None):
        return self.function(x) if y is None else self.function(x, y)


def run(function, *inputs, **options):
    with ml.compile(Function(function).eval(), inputs, **options) as program:
        return program(*inputs)


@pytest.mark.parametrize("target", ["cpu", "numpy"])
@pytest.mark.parametrize("dynamic", [None, {"x": {0: "n"}}], ids=["static", "dynamic"])
def test_a_long_running_sum_keeps_its_digits(target, dynamic):
    x = torch.full((200_000,), 0.1)
    found = run(lambda x: x.cumsum(0), x, target=target, dynamic=dynamic)
    torch.testing.assert_close(found, x.double().cumsum(0).float(), rtol=2e-7, atol=0)
    assert found[-1] == 20_000


@pytest.mark.parametrize("target", ["cpu", "numpy"])
@pytest.mark.parametrize("length", [512, 513, 1100])
def test_each_scan_across_chunks(target, length):
    def scans(x):
        counts = (x > 0).long()
        return x.cumsum(1), x.T.cumsum(0), (1 + x / 50).cumprod(1), x.cummax(1)[0], counts.cumsum(1)

    x = torch.randn(3, length, generator=torch.Generator().manual_seed(0)) - 0.1
    torch.testing.assert_close(run(scans, x, target=target), scans(x))


@pytest.mark.parametrize("target", TRITON)
def test_a_scan_across_chunks_on_triton(target):
    x = torch.randn(2, 520)
    torch.testing.assert_close(run(lambda x: x.cumsum(1), x, target=target), x.cumsum(1))


def extreme_factors():
    """Rows in which a chunk's own product leaves the range of f64, and the running one does not."""
    x = torch.ones(5, 1100, dtype=torch.float64)
    x[0, 3], x[1, :2], x[2, :2], x[3, 7], x[4, 9] = 0, 1e-150, -1e150, 5e-324, torch.nan
    x[:2, 600:604], x[2, 600:604], x[3, 600:602] = 1e140, 1e-140, -1e300
    return x


@on_all
def test_running_products_and_log_sum_exps_across_chunks(target):
    def scans(x, y):
        return x.cumprod(1), y.logcumsumexp(1)

    x, y = extreme_factors(), 50 * torch.randn(3, 1100, generator=torch.Generator().manual_seed(0))
    y[0, :700], y[1, 520] = -torch.inf, torch.inf
    found = run(scans, x, y, target=target)
    torch.testing.assert_close(found[0], x.cumprod(1), atol=0, rtol=1e-13, equal_nan=True)
    torch.testing.assert_close(found[1], y.logcumsumexp(1))


def test_the_carries_of_a_very_long_scan_are_chunked_too():
    x = torch.randint(9, (300_000,))
    assert run(lambda x: x.cumsum(0), x, target="numpy").equal(x.cumsum(0))


def test_a_scan_fills_a_gpu():
    module = ml.trace(Function(lambda x: x.cumsum(1)).eval(), (torch.empty(4096, 4096),))
    *_, last = build_executable(module, Target.named("cuda")).steps
    assert evaluate(last.kernel.programs, {}) >= 2 * Target.named("cuda").gpu.processors


@on_all
@pytest.mark.parametrize("right", [False, True])
def test_searchsorted_with_ties_and_infinities(target, right):
    rows = torch.tensor([[-torch.inf, -1, -0.0, 0, 2, 2, 2, 5, torch.inf]]).repeat(2, 1)
    values = torch.tensor([[2, 0.0, -0.0, 9], [torch.inf, -torch.inf, 1, -7]])

    def search(rows, values):
        return torch.searchsorted(rows, values, right=right)

    assert run(search, rows, values, target=target).equal(search(rows, values))


@pytest.mark.parametrize(("target", "length"), [("cpu", 1025), ("cpu", 5000), ("numpy", 1312)])
def test_a_long_sort_is_stable(target, length):
    def order(x):
        return x.argsort(stable=True, descending=length % 2 == 1)

    x = torch.randn(2, length, generator=torch.Generator().manual_seed(0)).round(decimals=1)
    x[0, 5::300], x[1, -3:] = torch.nan, -torch.inf
    assert run(order, x, target=target).equal(order(x))


def test_the_median_of_a_long_row_has_pytorchs_position_among_ties():
    x = torch.randn(300, 3, generator=torch.Generator().manual_seed(0)).round(decimals=1)
    x[[7, 90], 1] = torch.nan
    found = run(lambda x: tuple(x.median(0)), x, target="cpu")
    torch.testing.assert_close(found, tuple(x.median(0)), atol=0, rtol=0, equal_nan=True)


def test_rows_and_columns_that_are_looked_up_apart_are_both_checked():
    def looked_up(x, at):
        return x[at[:4, None], at[4:]], x.gather(1, at[None, 4:].abs().expand(3, -1))

    x, at = torch.randn(3, 5), torch.tensor([2, -1, 0, 0, 4, -2])
    with ml.compile(Function(looked_up).eval(), (x, at), target="cpu") as program:
        torch.testing.assert_close(program(x, at), looked_up(x, at), atol=0, rtol=0)
        for place, index in (1, 3), (4, -6), (5, -5):
            with pytest.raises(ml.Error, match="holds the index"):
                program(x, at.index_fill(0, torch.tensor(place), index))


def test_searchsorted_holds_no_table_of_comparisons():
    rows, values = torch.randn(60_000).sort().values, torch.randn(60_000)
    with ml.compile(Function(torch.searchsorted).eval(), (rows, values), target="cpu") as program:
        assert program(rows, values).equal(torch.searchsorted(rows, values))
        assert program.report.arena_bytes == [0]


@pytest.mark.parametrize("target", ["cpu", "numpy"])
def test_an_infinity_spreads_only_to_its_own_taps_in_a_transposed_convolution(target):
    def spread(x, w):
        return F.conv_transpose1d(x, w, stride=2)

    x, w = torch.ones(1, 2, 9), torch.ones(2, 20, 3)
    x[0, 0, 4] = torch.inf
    assert run(spread, x, w, target=target).equal(spread(x, w))


def test_one_thread_makes_all_the_stores_that_may_collide():
    def scattered(x, places):
        return torch.zeros(4, 8).scatter(1, places, x)

    x, places = torch.randn(4, 100_000), torch.randint(8, (4, 100_000))
    module = ml.trace(Function(scattered).eval(), (x, places))
    *_, stores = (s.kernel for s in build_executable(module, Target.named("cpu")).steps)
    assert stores.programs == 4
    alone = run(scattered, x, places, target="cpu", threads=1)
    assert run(scattered, x, places, target="cpu", threads=2).equal(alone)


SEGMENT_SUMS = """
tir.func @segments(%x: !tir.buffer<[n, 20], f32>, %to: !tir.buffer<[n], i64>)
    -> (%y: !tir.buffer<[4, 20], f32>) {
  %zero = arith.constant 0.0 : f32
  tir.block spatial(s: 4, j: 20) { tir.store %zero, %y[s, j] }
  tir.block spatial(i: n, j: 20) {
    %v = tir.load %x[i, j]
    %s = tir.load %to[i]
    tir.store sum %v, %y[%s, j] accumulate
  }
}
!sums = !relax.tensor<[4, 20], f32>
func.func @main(%x: !relax.tensor<[n, 20], f32>, %to: !relax.tensor<[n], i64>) -> !sums {
  %y = relax.call_tir @segments(%x, %to) : !sums
  func.return %y : !sums
}
"""


@on_all
@pytest.mark.parametrize("placement", ["S[0]", "S[1]"])
def test_a_combining_store_adds_in_order(target, placement):
    random = np.random.default_rng(0)
    x, to = random.standard_normal((23, 20), np.float32), random.integers(0, 4, 23)
    np.add.at(wanted := np.zeros((4, 20), np.float32), to, x)
    options = {"mesh": ml.Mesh(tp=2), "shard": {"x": placement}}
    with ml.compile(parse(SEGMENT_SUMS), target=target, **options) as program:
        np.testing.assert_array_equal(program(x, to), wanted)
