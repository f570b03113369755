"""Hand-written kernels for one worker, among ops that are left to propagation."""

import numpy as np
import pytest
from graphs import kinds
from targets import on_every_target

import meshloom as ml
from meshloom.dialects.text.module import parse

PRODUCT = """
tir.func @product(%x: !tir.buffer<[m, k], f32>, %w: !tir.buffer<[3, k], f32>)
    -> (%y: !tir.buffer<[m, 3], f32>) {
  tir.block spatial(i: m, j: 3) reduce(r: k) {
    %a = tir.load %x[i, r]
    %b = tir.load %w[j, r]
    %c = arith.mulf %a, %b : f32
    tir.store sum %c, %y[i, j]
  }
}
!x = !relax.tensor<[n, 4], f32>
!h = !relax.tensor<[n, 7], f32>
!y = !relax.tensor<[n, 3], f32>
!columns = !dist.tensor<[n, 7], f32, mesh<tp=3>, "S[1]">
!down = !dist.tensor<[3, 7], f32, mesh<tp=3>, "S[1]">
!partial = !dist.tensor<[n, 3], f32, mesh<tp=3>, "P(sum)">
!whole = !dist.tensor<[n, 3], f32, mesh<tp=3>, "R">
func.func @main(%x: !x, %up: !relax.tensor<[7, 4], f32> {relax.weight = "up"},
                %down: !relax.tensor<[3, 7], f32> {relax.weight = "down"}) -> !y {
  %wide = relax.linear %x, %up : !h
  %h = relax.relu %wide : !h
  %partial = relax.call_tir_local_view @product(%h as !columns, %down as !down) : !partial
  REDUCE
  func.return %y : !y
}
"""

REDUCTIONS = {
    "left to propagation": "%y = relax.tanh %partial : !y",
    "reshard": "%sum = dist.reshard %partial : !whole  %y = relax.tanh %sum : !y",
    "annotation": '%sum = dist.annotate %partial mesh<tp=3>, "R"  %y = relax.tanh %sum : !y',
    "collective": '%s = ccl.all_reduce sum %partial along "tp" : !whole  %y = relax.tanh %s : !y',
}


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def run_product(reduction="collective", tolerance=1e-5, **options):
    module = parse(PRODUCT.replace("REDUCE", REDUCTIONS[reduction]))
    up, down = normal(7, 4), normal(3, 7)
    with ml.compile(module, weights={"up": up, "down": down}, **options) as program:
        for x in (normal(5, 4), normal(1, 4)):
            wanted = np.tanh(np.maximum(x @ up.T, 0) @ down.T)
            np.testing.assert_allclose(program(x), wanted, atol=tolerance)
    return program.report


@on_every_target
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_stated_placements_spread_to_the_ops_around(reduction, target):
    report = run_product(reduction, target=target)
    assert kinds(report) == ["all_reduce"]
    assert (report.placements["up"], report.placements["down"]) == ("S[0]", "S[1]")


def test_operands_are_resharded_to_what_is_stated():
    report = run_product(shard={"x": "S[0]", "up": "R", "down": "S[0]"})
    assert kinds(report) == ["all_to_all", "all_reduce"]
    assert [report.placements[name] for name in ("x", "up", "down")] == ["S[0]", "R", "S[0]"]


def test_with_lower_precision():
    assert kinds(run_product(precision="bf16", tolerance=0.1)) == ["all_reduce"]


def test_with_the_rest_left_to_the_planner():
    report = run_product(shard="auto")
    assert (kinds(report), report.placements["down"]) == (["all_reduce"], "S[1]")


RUNNING_SUM = """
tir.func @total(%x: !tir.buffer<[k], f32>) -> (%total: !tir.buffer<[1], f32>) {
  tir.block reduce(r: k) {
    %v = tir.load %x[r]
    tir.store sum %v, %total[0]
  }
}
tir.func @scan(%x: !tir.buffer<[k], f32>, %totals: !tir.buffer<[4, 1], f32>)
    -> (%y: !tir.buffer<[k], f32>) {
  %before = tir.alloc : !tir.buffer<[], f32>
  tir.block reduce(w: rank(tp, 4)) {
    %v = tir.load %totals[w, 0]
    tir.store sum %v, %before[]
  }
  tir.block spatial(i: k) reduce(r: k) {
    %v = tir.load %x[i - r]
    tir.store sum %v, %y[i]
  }
  tir.block spatial(i: k) {
    %v = tir.load %before[]
    tir.store sum %v, %y[i] accumulate
  }
}
!pieces = !dist.tensor<[n], f32, mesh<tp=4>, "S[0]">
func.func @main(%x: !pieces) -> !pieces {
  %own = relax.call_tir_local_view @total(%x) : !dist.tensor<[4], f32, mesh<tp=4>, "S[0]">
  %all = ccl.all_gather %own along "tp" : !dist.tensor<[4, 1], f32, mesh<tp=4>, "R">
  %y = relax.call_tir_local_view @scan(%x, %all) : !pieces
  func.return %y : !pieces
}
"""


@on_every_target
def test_a_running_sum_that_sends_one_number(target):
    with ml.compile(parse(RUNNING_SUM), target=target) as program:
        for x in map(normal, (1, 3, 4, 17)):
            np.testing.assert_allclose(program(x), x.cumsum(), atol=1e-5)
    (gather,) = program.report.collectives
    assert (gather.kind, gather.bytes, gather.cause) == ("all_gather", 4, "ccl.all_gather")
    assert program.report.placements["output"] == "S[0]"


def test_a_result_can_be_placed_by_name():
    with ml.compile(parse(RUNNING_SUM), shard={"output": "R"}) as program:
        np.testing.assert_allclose(program(normal(9)), normal(9).cumsum(), atol=1e-5)
    assert program.report.placements["output"] == "R"


ACCUMULATOR = """
tir.func @add(%state: !tir.buffer<[k], f32>, %x: !tir.buffer<[k], f32>) -> (%state) {
  tir.block spatial(i: k) {
    %v = tir.load %x[i]
    tir.store sum %v, %state[i] accumulate
  }
}
!t = !relax.tensor<[5], f32>
!pieces = !dist.tensor<[5], f32, mesh<tp=2>, "S[0]">
func.func @main(%state: !t {relax.state = "state"}, %x: !t) -> !t {
  %new = relax.call_tir_local_view @add(%state as !pieces, %x as !pieces) in_place [0] : !pieces
  %y = relax.negative %new : !t
  func.return %y : !t
}
"""


def test_state_is_updated_in_place():
    with ml.compile(parse(ACCUMULATOR)) as program:
        for calls in (1, 2, 3):
            np.testing.assert_allclose(program(normal(5)), -calls * normal(5), atol=1e-6)
    assert program.report.state_bytes == [12, 8]


def test_state_that_is_placed_otherwise_is_refused():
    with pytest.raises(ml.Error, match="state cannot be updated in place"):
        ml.compile(parse(ACCUMULATOR), shard={"state": "R"})
