"""A scan along a sharded axis sends only its carry."""

import numpy as np
import pytest
from graphs import Graph, N, check, kinds
from targets import on_every_target

import meshloom as ml
from meshloom.core.dtypes import DType
from meshloom.dialects.text.module import parse

TP4 = ml.Mesh(tp=4)
ALONG = {"x": "S[1]", "output": "S[1]"}


def sent(report):
    return [(each.kind, each.bytes) for each in report.collectives]


@on_every_target
@pytest.mark.slow_on_mock
def test_a_running_sum_gathers_one_total_for_each_row(target):
    result = (g := Graph()).cumsum(g.input("x", 3, 10), axis=1)
    report = check(g, result, target=target, mesh=TP4, shard=ALONG)
    assert [(c.kind, c.bytes, c.cause) for c in report.collectives] == [
        ("all_gather", 3 * 8, "cumsum")
    ]


@pytest.mark.parametrize("n", [0, 2, 2500])
def test_empty_shards_and_shards_of_several_chunks(n):
    g = Graph(n=n)
    x, counts = g.input("x", 2, N), g.input("y", 2, N, dtype=DType.I64, values=np.ones((2, n)))
    results = g.cumsum(x, axis=1), g.cummax(x, axis=1), g.cumsum(counts, axis=1)
    report = check(g, *results, mesh=TP4, shard={"[xy]": "S[1]", "output.*": "S[1]"})
    assert sorted(sent(report)) == [("all_gather", 8), ("all_gather", 16), ("all_gather", 16)]


def test_a_product_that_would_overflow_within_a_shard_is_handed_on():
    g = Graph()
    x = g.input("x", 1, 48, values=[[0] + [1e38] * 47])
    report = check(g, g.cumprod(x, axis=1), mesh=TP4, shard=ALONG, tolerance=0)
    assert sent(report) == [("halo_exchange", 8)] * 3


@pytest.mark.parametrize("name", ["cumsum", "logcumsumexp"])
@pytest.mark.parametrize("placement", ["S[1], S[1]", "S[0], S[1]"])
def test_on_two_mesh_axes(name, placement):
    result = (g := Graph()).op(name, g.input("x", 4, 31), axis=1)
    report = check(g, result, mesh=ml.Mesh(dp=2, tp=2), shard=dict.fromkeys(ALONG, placement))
    assert max(each.bytes for each in report.collectives) <= 2 * 4 * 8


RECURRENCE = """
!in = !tir.buffer<[n, 3], f32>
tir.func @recur(%a: !in) -> (%b: !in, %h: !tir.buffer<[3], f32>) {
  tir.block spatial(j: 3) {
    %one = arith.constant 1.0 : f32
    tir.store %one, %h[j]
  }
  tir.for (t: n) {
    tir.block spatial(j: 3) {
      %old = tir.load %h[j]
      %v = tir.load %a[t, j]
      %sum = arith.addf %old, %v : f32
      %new = math.tanh %sum : f32
      tir.store %new, %h[j]
    }
    tir.block spatial(j: 3) {
      %v = tir.load %h[j]
      tir.store %v, %b[t, j]
    }
  }
}
!t = !relax.tensor<[n, 3], f32>
func.func @main(%x: !t) -> (!t, !relax.tensor<[3], f32>) {
  %y, %last = relax.call_tir @recur(%x) : !t, !relax.tensor<[3], f32>
  func.return %y, %last : !t, !relax.tensor<[3], f32>
}
"""


def test_a_written_recurrence_hands_on_its_state_and_gives_the_last():
    shard = {"x": "S[0]", "output.0": "S[0]"}
    with ml.compile(parse(RECURRENCE), mesh=TP4, shard=shard, target="cpu") as program:
        for length in (2, 11):
            x, states = np.random.default_rng(0).standard_normal((length, 3), "f"), [np.ones(3)]
            for row in x:
                states.append(np.tanh(states[-1] + row))
            every, last = program(x)
            np.testing.assert_allclose(
                np.vstack([every, last]), [*states[1:], states[-1]], atol=1e-6
            )
    assert sent(program.report) == [*[("halo_exchange", 12)] * 3, ("broadcast", 12)]


PREVIOUS = """
tir.func @running(%a: !tir.buffer<[n], f32>) -> (%b: !tir.buffer<[n], f32>) {
  tir.for (t: n) {
    tir.block {
      %before = tir.load %b[t - 1]
      %v = tir.load %a[t]
      %new = arith.OP %before, %v : f32
      tir.store %new, %b[t]
    }
  }
}
func.func @main(%x: !relax.tensor<[n], f32>) -> !relax.tensor<[n], f32> {
  %y = relax.call_tir @running(%x) : !relax.tensor<[n], f32>
  func.return %y : !relax.tensor<[n], f32>
}
"""


@pytest.mark.parametrize(
    ("op", "sign", "expected"), [("addf", 1, ["all_gather"]), ("subf", -1, ["halo_exchange"] * 3)]
)
def test_a_loop_that_reads_its_previous_result(op, sign, expected):
    x, shard = np.arange(10, dtype=np.float32), {"x": "S[0]", "output": "S[0]"}
    with ml.compile(parse(PREVIOUS.replace("OP", op)), mesh=TP4, shard=shard) as program:
        np.testing.assert_array_equal(program(x), sign * x.cumsum())
    assert kinds(program.report) == expected
