"""Top-k along a divided axis gives the unsharded answer, and gathers only candidates."""

import numpy as np
import pytest
from graphs import Graph, N, awkward, check, kinds, topk
from offline import compile_all
from targets import on_every_target
from xdsl.context import Context

import meshloom as ml
from meshloom.core.dtypes import DType
from meshloom.driver.building import build_executable
from meshloom.lowering.legalize_ops import LegalizeOps

TP4 = ml.Mesh(tp=4)


def best(g, x, count, axis=1, largest=True):
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    positions = g.topk(x, shape=shape, axis=axis, largest=largest)
    return g.take_along(x, positions, axis=axis), positions


def traffic(report):
    return [(each.kind, each.axis, each.bytes) for each in report.collectives]


@on_every_target
@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize(
    "cut",
    [
        "S[1]",
        "S[1: 3 x 30]",
        "S[1: ~3 x 30]",
        "S[1: 3 times 30]",
        "S[1: 3 | ~2 x 42 | 1 x 3]",
        "S[1: 2 times 5 x 3 | ~3 x 10]",
    ],
)
@pytest.mark.slow_on_mock
def test_ties_and_nan_under_every_cut(cut, largest, target):
    g = Graph()
    results = best(g, g.input("x", 3, 90, values=awkward(3, 90)), 5, largest=largest)
    report = check(g, *results, mesh=TP4, shard={"x": cut}, target=target, tolerance=0)
    assert traffic(report) == [("all_gather", "tp", 3 * 5 * 2 * 4)]


@pytest.mark.parametrize(
    ("dtype", "carried"),
    [
        (DType.BF16, 4),
        (DType.F64, 8),
        (DType.I8, 4),
        (DType.I32, 4),
        (DType.I64, 8),
        (DType.BOOL, 4),
    ],
    ids=str,
)
def test_keys_travel_exactly(dtype, carried):
    g, (least, greatest) = Graph(), dtype.limits
    values = np.array([least] * 200 + [0, 1, greatest, greatest - 1], dtype.library_name)
    x = g.input("x", 801, 2, dtype=dtype, values=g.random.choice(values, (801, 2)))
    results = best(g, x, 9, axis=0)
    with ml.compile(g.module(*results), mesh=TP4, shard={"x": "S[0]"}) as program:
        np.testing.assert_equal(program(g.inputs["x"]), [each.array for each in results])
    assert traffic(program.report) == [("all_gather", "tp", 2 * 9 * 2 * carried)]


def test_a_position_that_f32_cannot_hold():
    g, length = Graph(), (1 << 24) + 2
    x = g.input("x", length, dtype=DType.F16, values=np.arange(length) == length - 1)
    check(g, g.topk(x, shape=(1,), axis=0), mesh=TP4, shard={"x": "S[0]"}, tolerance=0)


@on_every_target
@pytest.mark.slow_on_mock
def test_a_symbolic_length_with_pieces_shorter_than_k(target):
    g = Graph()
    module = g.module(*best(g, g.input("x", 3, N), 3))
    with ml.compile(module, mesh=TP4, shard={"x": "S[1]"}, target=target) as program:
        for length in (3, 4, 17, *[1100] * (target != "interpret")):
            x = awkward(3, length).astype(np.float32)
            wanted = topk(x, (3, 3), 1)
            np.testing.assert_equal(program(x), (np.take_along_axis(x, wanted, 1), wanted))
    assert traffic(program.report) == [("all_gather", "tp", 3 * 3 * 2 * 8)]


@pytest.mark.parametrize(
    ("placement", "output", "expected"),
    [
        ("S[0], S[1]", "S[0], R", [("all_gather", "tp", 2 * 32)]),
        ("S[1], R", "R", [("all_gather", "dp", 3 * 32)]),
        ("S[1], S[1]", "R", [("all_gather", "tp", 3 * 32), ("all_gather", "dp", 3 * 3 * 32)]),
        ("P(sum), S[1]", "R", [("all_reduce", "dp", 3 * 34 * 4), ("all_gather", "tp", 3 * 32)]),
    ],
)
def test_two_mesh_axes(placement, output, expected):
    g, shard = Graph(), {"x": placement, "output": output}
    results = best(g, g.input("x", 3, 101, values=awkward(3, 101)), 4)
    report = check(g, *results, mesh=ml.Mesh(dp=2, tp=3), shard=shard, tolerance=0)
    assert traffic(report) == expected


def test_results_are_replicated_unless_they_are_named():
    g = Graph()
    results = best(g, g.input("x", 4, 100), 2)
    report = check(g, *results, mesh=ml.Mesh(dp=2, tp=2), shard={"x": "S[0], S[1]"})
    assert report.placements["output.0"] == report.placements["output.1"] == "R, R"


def test_rows_that_are_no_larger_than_the_candidates_are_gathered():
    g = Graph()
    report = check(g, *best(g, g.input("x", 2, 12), 5), mesh=TP4, shard={"x": "S[1]"})
    assert traffic(report) == [("all_gather", "tp", 2 * 3 * 4)]


def test_after_legalization():
    g = Graph()
    results = best(g, g.input("x", 2, 100), 5)
    LegalizeOps().apply(Context(), module := g.module(*results))
    with ml.compile(module, mesh=TP4, shard={"x": "S[1]"}) as program:
        np.testing.assert_equal(program(g.inputs["x"]), [each.array for each in results])
    assert traffic(program.report) == [("all_gather", "tp", 2 * 5 * 2 * 4)]


@pytest.mark.parametrize("precision", ["bf16", "f16"])
def test_logits_of_lower_precision(precision):
    g = Graph()
    table = g.weight("w", 100, 1, values=g.random.permutation(100)[:, None])
    results = best(g, g.linear(g.input("x", 2, 1, values=[[1], [-2]]), table), 5)
    report = check(g, *results, mesh=TP4, shard={"w": "S[0]"}, precision=precision, tolerance=0)
    assert kinds(report) == ["all_gather"]


def test_a_vocabulary_compiles_for_a_card():
    g = Graph()
    module = g.module(*best(g, g.input("x", 1, 50_257, dtype=DType.BF16), 5))
    placed = ml.trace(module, mesh=TP4, shard={"x": "S[1]"})
    assert compile_all(build_executable(placed, "cuda"), worker=3)
