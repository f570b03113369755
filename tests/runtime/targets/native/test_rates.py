"""Measuring the CPU's rates, and planning with them. Clocks are made up."""

import pytest
from graphs import Graph

import meshloom as ml
from meshloom.core.dtypes import DType
from meshloom.driver.options import CompileOptions
from meshloom.runtime.targets.native import rates
from meshloom.runtime.targets.native.table import Table
from meshloom.runtime.targets.peak_rates import Limits, host_limits, measure_limits


@pytest.fixture(autouse=True)
def _unknown(monkeypatch):
    monkeypatch.setattr(rates, "_KNOWN", {})


def test_a_copy_counts_both_ways_and_an_fma_both_operations(monkeypatch):
    monkeypatch.setenv("MESHLOOM_CPU", "avx2")
    monkeypatch.setattr(rates, "_COPY_BYTES", 1 << 18)
    monkeypatch.setattr(rates, "_STEPS", 10)
    monkeypatch.setattr(Table, "end_timing", lambda _: [9.0] * 11 + [4.0] + [1.0] * 4)
    for dtype, lanes in ((DType.BF16, 8), (DType.F64, 4)):
        flops = 2 * lanes * 12 * 10 * 16 * 3
        assert measure_limits("cpu", dtype, threads=3) == Limits(2 * 2**16 / 4, flops / 4)


def test_the_best_rates_stay_on_disk_for_each_thread_count(monkeypatch, tmp_path):
    found = iter([(5.0, 50.0), (9.0, 90.0), (7.0, 40.0), (3.0, 30.0)])
    monkeypatch.setenv("MESHLOOM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(rates, "_measure", lambda *_: next(found))
    assert [host_limits(n) for n in (1, 2, 1)] == [Limits(5, 50), Limits(9, 90), Limits(5, 50)]
    assert measure_limits("cpu", DType.F32, threads=1) == Limits(7, 50)
    rates._KNOWN.clear()
    assert host_limits(1) == Limits(7, 50)
    rates._KNOWN.clear()
    for file in tmp_path.glob("rates-*"):
        file.write_text("[0, NaN]")
    assert host_limits(1) == Limits(3, 30)


@pytest.mark.filterwarnings("ignore:nothing is sharded")
@pytest.mark.parametrize(("rate", "is_sharded"), [(1e6, True), (1e15, False)])
def test_the_planner_shards_where_this_cpu_gains_by_it(monkeypatch, rate, is_sharded):
    monkeypatch.setattr(rates, "_measure", lambda *_: (rate, rate))
    g = Graph()
    hidden = g.tanh(g.linear(g.input("x", 2, 64), g.weight("up", 256, 64)))
    module = g.module(g.linear(hidden, g.weight("down", 64, 256)))
    options = {"mesh": ml.Mesh(tp=2), "memory_limit": "1GiB", "target": "cpu"}
    with ml.compile(module, weights=g.weights, **options) as program:
        assert bool(program.report.collectives) == is_sharded
        assert program.explain().facts.estimate is not None


@pytest.mark.parametrize(
    "options", [{}, {"shard": "auto", "session": "torchrun"}, {"shard": "auto", "arch": "neon"}]
)
def test_nothing_is_measured_where_it_would_not_help(monkeypatch, options):
    monkeypatch.delattr(rates, "_measure")
    cpu = CompileOptions(target="cpu", **options).code().target.cpu
    assert cpu == cpu.named(cpu.arch)
