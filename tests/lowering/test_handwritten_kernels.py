"""Kernels written in tir get the same sharding, fusion and code as the operators' own."""

import numpy as np
import pytest
from graphs import kinds, softmax
from targets import on_every_target

import meshloom as ml
from meshloom.dialects.text.module import parse

X = np.random.default_rng(0).standard_normal((7, 20)).astype(np.float32)
IN = "%x: !tir.buffer<[m, n], f32>"

KERNELS = {
    "cumsum": (
        "[m, n]",
        "[7, 20]",
        """
        tir.for (t: n) {
          tir.block spatial(i: m) {
            %before = tir.load %y[i, t - 1]
            %here = tir.load %x[i, t]
            %sum = arith.addf %before, %here : f32
            tir.store %sum, %y[i, t]
          }
        }""",
        X.cumsum(1),
    ),
    "triangular_sum": (
        "[m, n]",
        "[7, 20]",
        """
        tir.for (t: n) {
          tir.block spatial(i: m) reduce(k: t + 1) {
            %here = tir.load %x[i, k]
            tir.store sum %here, %y[i, t]
          }
        }""",
        X.cumsum(1),
    ),
    "padded_stencil_of_scratch": (
        "[m, n]",
        "[7, 20]",
        """
        %e = tir.alloc : !tir.buffer<[m, n], f32>
        tir.block spatial(i: m, j: n) {
          %v = tir.load %x[i, j]
          %exp = math.exp %v : f32
          tir.store %exp, %e[i, j]
        }
        tir.block spatial(i: m, j: n) reduce(k: 3) {
          %near = tir.load %e[i, j + k - 1]
          tir.store sum %near, %y[i, j]
        }""",
        sum(np.pad(np.exp(X), ((0, 0), (1, 1)))[:, k : k + 20] for k in range(3)),
    ),
    "interleaved_stores": (
        "[m, 2 * n]",
        "[7, 40]",
        """
        tir.block spatial(i: m, j: n) {
          %v = tir.load %x[i, j]
          tir.store %v, %y[i, 2 * j]
        }
        tir.block spatial(i: m, j: n) {
          %row = tir.index i + m
          %number = arith.sitofp %row : i64 to f32
          tir.store %number, %y[i, 2 * j + 1]
        }""",
        np.stack([X, np.broadcast_to(np.arange(7)[:, None] + 7, X.shape)], -1).reshape(7, 40),
    ),
    "gram_of_one_buffer": (
        "[m, m]",
        "[7, 7]",
        """
        tir.block spatial(i: m, j: m) reduce(k: n) {
          %a = tir.load %x[i, k]
          %b = tir.load %x[j, k]
          %p = arith.mulf %a, %b : f32
          tir.store sum %p, %y[i, j]
        }""",
        X @ X.T,
    ),
    "accumulated_in_two_steps": (
        "[m]",
        "[7]",
        """
        tir.block spatial(i: m) {
          %one = arith.constant 1.0 : f32
          tir.store %one, %y[i]
        }
        tir.block spatial(i: m) reduce(k: n) {
          %v = tir.load %x[i, k]
          tir.store sum %v, %y[i] accumulate
        }""",
        X.sum(1) + 1,
    ),
    "an_axis_with_no_points": (
        "[m]",
        "[7]",
        """
        tir.block spatial(i: m) reduce(k: n - 22) {
          %v = tir.load %x[i, k]
          tir.store sum %v, %y[i]
        }""",
        np.zeros(7),
    ),
    "work_after_a_reduction": (
        "[m, n]",
        "[7, 20]",
        """
        %total = tir.alloc : !tir.buffer<[m], f32>
        tir.block spatial(i: m) reduce(k: n) {
          %v = tir.load %x[i, k]
          %e = math.exp %v : f32
          tir.store sum %e, %total[i]
        }
        tir.block spatial(i: m, j: n) {
          %v = tir.load %x[i, j]
          %e = math.exp %v : f32
          %t = tir.load %total[i]
          %q = arith.divf %e, %t : f32
          tir.store %q, %y[i, j]
        }""",
        softmax(X, 1),
    ),
}


def run(name, **options):
    declared, actual, body, expected = KERNELS[name]
    result = f"!relax.tensor<{actual}, f32>"
    module = parse(f"""
        tir.func @kernel({IN}) -> (%y: !tir.buffer<{declared}, f32>) {{ {body} }}
        func.func @main(%x: !relax.tensor<[7, 20], f32>) -> {result} {{
          %y = relax.call_tir @kernel(%x) : {result}
          func.return %y : {result}
        }}""")
    with ml.compile(module, **options) as program:
        np.testing.assert_allclose(program(X), expected, rtol=1e-5, atol=1e-5)
    return program.report


@on_every_target
@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("placement", ["S[0]", "S[1]"])
def test_right_under_either_placement(target, name, placement):
    run(name, target=target, mesh=ml.Mesh(tp=3), shard={"x": placement})


@pytest.mark.parametrize("name", [n for n in KERNELS if "gram" not in n])
def test_rows_shard_without_communication(name):
    assert (
        kinds(run(name, target="cpu", mesh=ml.Mesh(tp=3), shard={"x": "S[0]", "output": "S[0]"}))
        == []
    )


def test_a_contraction_over_the_sharded_axis_is_reduced_once():
    report = run("gram_of_one_buffer", target="cpu", mesh=ml.Mesh(tp=3), shard={"x": "S[1]"})
    assert kinds(report) == ["all_reduce"]


NEGATED_RANK = """
!piece = !relax.tensor<[2], i64>
builtin.module attributes {dist.mesh = #dist.mesh<tp=4>, dist.local_view} {
  tir.func @divided() -> (%y: !tir.buffer<[2], i64>) {
    tir.block {
      %quotient = tir.index floordiv(-rank(tp, 4), 3)
      tir.store %quotient, %y[0]
    }
    tir.block {
      %remainder = tir.index mod(-rank(tp, 4), 3)
      tir.store %remainder, %y[1]
    }
  }
  func.func @main() -> (!piece {dist.global = !dist.tensor<[8], i64, mesh<tp=4>, "S[0]">}) {
    %y = relax.call_tir @divided() : !piece
    func.return %y : !piece
  }
}
"""


@on_every_target
def test_a_negative_size_that_is_constant_on_each_worker_rounds_down(target):
    with ml.compile(parse(NEGATED_RANK), target=target) as program:
        assert program().tolist() == [n for rank in range(4) for n in divmod(-rank, 3)]


SHORTENED = """
!x = !relax.tensor<[m, n], f32>
!counts = !relax.tensor<[m], f32>
tir.func @shortened(%x: !tir.buffer<[m, n], f32>)
    -> (%y: !tir.buffer<[m, n], f32>, %counts: !tir.buffer<[m], f32>) {
  tir.block spatial(i: m, j: n) reduce(k: n - 2) {
    %a = tir.load %x[i, k]
    %size = math.absf %a : f32
    %b = tir.load %x[0, j + k]
    %p = arith.mulf %size, %b : f32
    tir.store sum %p, %y[i, j]
  }
  tir.block spatial(i: m) reduce(k: m - 2, l: n - 3) {
    %one = arith.constant 1.0 : f32
    tir.store sum %one, %counts[i]
  }
}
func.func @main(%x: !x) -> (!x, !counts) {
  %y, %counts = relax.call_tir @shortened(%x) : !x, !counts
  func.return %y, %counts : !x, !counts
}
"""


@on_every_target
def test_an_axis_with_a_negative_extent_has_no_points(target):
    with ml.compile(parse(SHORTENED), target=target) as program:
        assert not any(each.any() for each in program(np.ones((1, 1), "f")))
        sums, counts = program(np.ones((4, 5), "f"))
    np.testing.assert_array_equal(sums, [[3, 3, 3, 2, 1]] * 4)
    np.testing.assert_array_equal(counts, [4] * 4)
