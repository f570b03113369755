"""What crosses the links: reductions in stages, partial sums, and the collectives of reshards."""

import os
import random
from graphlib import TopologicalSorter

import numpy as np
import pytest
from graphs import Graph, N, check, kinds
from random_graphs import MESHES, draw, placement
from targets import on_every_target
from xdsl.context import Context

import meshloom as ml
from meshloom.core.dtypes import DType
from meshloom.dialects.relax.function import entry_function
from meshloom.dialects.text.module import parse
from meshloom.passes.sharding.propagation.propagate_sharding import PropagateSharding

TP2, TP4 = ml.Mesh(tp=2), ml.Mesh(tp=4)
SEEDS = int(os.environ.get("MESHLOOM_SEEDS", "150"))


@on_every_target
@pytest.mark.parametrize("cut", ["S[1]", "S[1: 2 x 9]", "S[1: 2 times ~2 x 2 | 5]"])
@pytest.mark.parametrize(
    ("name", "options", "count"),
    [
        ("softmax", {"axis": 1}, 2),
        ("log_softmax", {"axis": 1}, 2),
        ("rms_norm", {"axis": 1, "epsilon": 0.1}, 1),
        ("layer_norm", {"axis": 1, "epsilon": 0.1}, 2),
    ],
)
def test_a_row_op_sends_one_number_a_row_for_each_reduction(target, cut, name, options, count):
    result = (g := Graph()).op(name, g.input("x", 3, 18), **options)
    report = check(g, result, target=target, mesh=TP4, shard={"x": cut, "output": cut})
    assert [(c.kind, c.bytes, c.cause) for c in report.collectives] == [
        ("all_reduce", 12, name)
    ] * count


@on_every_target
@pytest.mark.parametrize("cut", ["S[1]", "S[1: 2 times 3]", "S[1: ~3 x 2]"])
def test_argmax_gives_the_first_position_across_workers(target, cut):
    g, nan = Graph(), np.nan
    rows = [[0, 0, 5, 5, 0, 5], [1] * 6, [0, 9, 0, nan, nan, 0], [-np.inf] * 6, [0, 1, 2, 3, 4, 5]]
    result = g.argmax(g.input("x", 5, 6, values=rows), axes=(1,))
    assert kinds(check(g, result, target=target, mesh=TP4, shard={"x": cut})) == ["all_reduce"] * 2


@pytest.mark.parametrize("session", ["thread", "process"])
def test_any_and_all_reduce_across_workers(session):
    g = Graph()
    x = g.input("x", 3, 3, dtype=DType.BOOL, values=[[0, 0, 0], [0, 0, 1], [1, 1, 1]])
    results = g.max(x, axes=(1,)), g.min(x, axes=(1,))
    report = check(g, *results, mesh=TP2, shard={"x": "S[1]"}, session=session)
    assert kinds(report) == ["all_reduce"] * 2


def test_attention_over_divided_keys_sends_no_keys():
    g = Graph()
    q, k, v = g.input("q", 2, 1, 4), g.input("k", 2, 50, 4), g.input("v", 2, 50, 4)
    report = check(g, g.attention(q, k, v, scale=0.5), mesh=TP4, shard={"k": "S[1]"})
    assert (report.placements["v"], set(kinds(report))) == ("S[1]", {"all_reduce"})
    assert sum(c.bytes for c in report.collectives) == 2 * (1 + 1 + 4) * 4


SQUARED_SUM = """
tir.func @squared_sum(%a: !tir.buffer<[n], f16>) -> (%b: !tir.buffer<[], f16>) {
  %total = tir.alloc : !tir.buffer<[], f16>
  tir.block reduce(k: n) {
    %v = tir.load %a[k]
    tir.store sum %v, %total[]
  }
  tir.block {
    %v = tir.load %total[]
    %square = arith.mulf %v, %v : f16
    tir.store %square, %b[]
  }
}
func.func @main(%x: !relax.tensor<[4], f16>) -> !relax.tensor<[], f16> {
  %y = relax.call_tir @squared_sum(%x) : !relax.tensor<[], f16>
  func.return %y : !relax.tensor<[], f16>
}
"""


def test_a_sum_inside_a_written_kernel_crosses_in_f32():
    with ml.compile(parse(SQUARED_SUM), mesh=TP2, shard={"x": "S[0]"}) as program:
        assert program(np.array([60000, 60000, -60000, -59968], np.float16)) == 32 * 32
    assert [(c.kind, c.bytes) for c in program.report.collectives] == [("all_reduce", 4)]


def row_parallel(g, name):
    return g.linear(g.input(f"x{name}", 8, 16), g.weight(f"w{name}", 8, 16))


def test_biased_products_are_added_before_they_are_reduced():
    g = Graph()
    a, b = (g.add(row_parallel(g, name), g.weight(f"b{name}", 8)) for name in "ab")
    report = check(g, g.add(g.add(g.input("skip", 8, 8), a), b), mesh=TP4, shard={"w*": "S[1]"})
    assert [(c.kind, c.bytes) for c in report.collectives] == [("all_reduce", 256)]


def test_a_partial_that_readers_want_in_different_ways_is_reduced_once():
    g = Graph()
    y = row_parallel(g, "a")
    shard = {"wa": "S[1]", "output.0": "S[0]", "output.1": "S[1]"}
    assert kinds(check(g, g.relu(y), g.tanh(y), mesh=TP4, shard=shard)) == ["all_reduce"]


def test_a_partial_is_scattered_if_only_its_slices_are_read():
    g = Graph()
    result = g.linear(g.relu(row_parallel(g, "a")), g.weight("next", 4, 8))
    report = check(g, result, mesh=TP4, shard={"wa": "S[1]", "next": "S[1]"})
    assert kinds(report) == ["reduce_scatter", "all_reduce"]


@pytest.mark.parametrize("named", [{"up*": "S[0]"}, {"up*": "S[0]", "down*": "S[1]"}], ids=str)
def test_a_sharded_residual_stream_gives_sequence_parallelism(named):
    g = Graph()
    x = g.input("x", 10, 16)
    for layer in "ab":
        up = g.linear(g.rms_norm(x, axis=1, epsilon=0.1), g.weight(f"up{layer}", 64, 16))
        x = g.add(x, g.linear(g.relu(up), g.weight(f"down{layer}", 16, 64)))
    shard = {"x": "S[0]", "output": "S[0]", **named}
    assert kinds(check(g, x, mesh=TP4, shard=shard)) == ["all_gather", "reduce_scatter"] * 2


def test_an_op_that_needs_whole_columns_is_divided_along_the_rows():
    g = Graph()
    order = g.argsort(g.input("x", 8, 8), axis=0)
    report = check(g, order, mesh=TP4, shard={"x": "S[0]", "output": "S[1]"})
    assert kinds(report) == ["all_to_all"]


def test_an_annotated_range_is_made_again_rather_than_sent():
    g = Graph()
    ramp = g.annotate(g.arange(shape=(10,), dtype=DType.F32), TP4, "S[0]")
    result = g.argsort(g.add(g.sin(ramp), g.sin(ramp)), axis=0)
    report = check(g, result, g.add(ramp, g.input("x", 10)), mesh=TP4, shard={"output.1": "S[0]"})
    assert kinds(report) == []


@on_every_target
@pytest.mark.parametrize(
    ("source", "wanted", "expected"),
    [
        ("S[0], S[0]", "S[0], R", [("all_gather", "tp")]),
        ("S[0], R", "S[0], S[0]", []),
        ("S[0], S[0]", "S[0], S[1]", [("all_to_all", "tp")]),
        ("S[0], S[0]", "R, S[0]", [("all_gather", "tp"), ("all_gather", "dp")]),
        ("S[0: ~n], S[0: ~n]", "S[0: ~n], R", [("all_gather", "tp")]),
        ("S[0], S[1]", "S[1], S[0]", [("all_gather", "dp"), ("all_to_all", "tp")]),
        ("P(sum), P(sum)", "S[0], S[0]", [("reduce_scatter", "dp"), ("reduce_scatter", "tp")]),
        ("P(sum), P(prod)", "R, R", [("all_reduce", "tp"), ("all_reduce", "dp")]),
        ("P(sum), S[1: 2 times 3]", "S[0], S[1: 2 times 3]", [("reduce_scatter", "dp")]),
    ],
)
def test_each_reshard_on_two_mesh_axes(target, source, wanted, expected):
    g, shard = Graph(n=7), {"x": source, "output": wanted}
    mesh = ml.Mesh(dp=3, tp=2)
    report = check(g, g.input("x", N, 6), target=target, mesh=mesh, shard=shard, tolerance=0)
    assert ([(c.kind, c.axis) for c in report.collectives], report.placements) == (expected, shard)


@pytest.mark.filterwarnings("ignore:nothing is sharded")
@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_reshards_keep_every_bit_with_a_collective_an_axis(seed):
    choose = random.Random(seed)
    g, mesh = Graph(seed, n=choose.randint(0, 9)), ml.Mesh(**choose.choice(MESHES))
    x = g.input("x", *choose.sample((N, 1, 5, 12, 18), choose.randint(1, 3)))
    shard = {name: placement(choose, mesh, x.shape, True) for name in ("x", "output")}
    axes = [c.axis for c in check(g, x, mesh=mesh, shard=shard, tolerance=0).collectives]
    assert len(set(axes)) == len(axes)


def shuffled(module, seed):
    """The module with its ops in another order that respects their operands."""
    block, choose = entry_function(module).body.block, random.Random(seed)
    *ops, returned = block.ops
    order = TopologicalSorter({op: [v.owner for v in op.operands if v.owner in ops] for op in ops})
    order.prepare()
    ready = []
    while ready := [*ready, *order.get_ready()]:
        op = ready.pop(choose.randrange(len(ready)))
        op.detach()
        block.insert_op_before(op, returned)
        order.done(op)
    return module


@pytest.mark.parametrize("seed", range(SEEDS // 2))
def test_the_order_of_independent_ops_changes_no_placement(seed):
    graph, results, sharding = draw(seed, annotates=True)
    module, plans = ml.trace(graph.module(*results), **sharding), []
    for number, op in enumerate(entry_function(module).body.block.ops):
        for result in op.results:
            result.name_hint = f"op{number}x"
    for order in range(3):
        PropagateSharding().apply(Context(), placed := shuffled(module.clone(), order))
        block = entry_function(placed).body.block
        values = (*block.args, *(result for op in block.ops for result in op.results))
        plans.append(sorted((value.name_hint or "", str(value.type)) for value in values))
    assert plans[0] == plans[1] == plans[2]
