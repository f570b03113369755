"""Sharded programs give the unsharded answer, with the communication that they should."""

import os

import numpy as np
import pytest
from graphs import Graph, N, check, kinds
from random_graphs import draw, draw_windows
from targets import on_every_target, on_triton

import meshloom as ml
from meshloom.core.dtypes import DType
from meshloom.core.layout import place
from meshloom.core.placement import parse_placement
from meshloom.dialects.relax.types import spec_of
from meshloom.passes.sharding.propagation.graph import without_cut

TP4 = ml.Mesh(tp=4)
SEEDS = int(os.environ.get("MESHLOOM_SEEDS", "150"))


def mlp(g, hidden=48):
    x = g.input("x", 8, 16)
    up = g.add(g.linear(x, g.weight("w1", hidden, 16)), g.weight("b1", hidden))
    return g.add(g.linear(g.relu(up), g.weight("w2", 16, hidden)), g.weight("b2", 16))


@pytest.mark.parametrize("hidden", [48, 10, 3])
@pytest.mark.parametrize("named", [{"w1": "S[0]"}, {"w2": "S[1]"}, {"b1": "S[0]"}], ids=str)
def test_one_name_shards_an_mlp_and_the_second_bias_is_added_once(hidden, named):
    report = check(g := Graph(), mlp(g, hidden), mesh=TP4, shard=named)
    assert [(c.kind, c.axis, c.bytes) for c in report.collectives] == [("all_reduce", "tp", 512)]
    placed = [report.placements[name] for name in ("w1", "b1", "w2", "b2", "x", "output")]
    assert placed == ["S[0]", "S[0]", "S[1]", "R", "R", "R"]
    assert bool(report.notes) == (hidden < 4)


def test_data_and_tensor_parallel():
    shard = {"x": "S[0], R", "output": "S[0], R", "w1": "R, S[0]"}
    report = check(g := Graph(), mlp(g), mesh=ml.Mesh(dp=2, tp=2), shard=shard)
    assert [(c.kind, c.axis) for c in report.collectives] == [("all_reduce", "tp")]


def attention_layer(g, heads, groups, width=4):
    x = g.input("x", N, 12)

    def project(name, count):
        flat = g.linear(x, g.weight(name, count * width, 12))
        return g.transpose(g.reshape(flat, shape=(N, count, width)), order=(1, 0, 2))

    def repeated(cached):
        inserted = g.reshape(cached, shape=(groups, 1, N, width))
        copies = g.broadcast(inserted, shape=(groups, heads // groups, N, width))
        return g.reshape(copies, shape=(heads, N, width))

    q, k, v = project("q", heads), repeated(project("k", groups)), repeated(project("v", groups))
    mixed = g.transpose(g.attention(q, k, v, scale=0.5, causal=True), order=(1, 0, 2))
    return g.linear(g.reshape(mixed, shape=(N, heads * width)), g.weight("o", 12, heads * width))


@on_every_target
@pytest.mark.parametrize(
    ("heads", "groups", "workers", "queries", "keys"),
    [
        (9, 3, 2, "S[0: 9 x 4]", "S[0: ~3 x 4]"),
        (9, 3, 3, "S[0]", "S[0]"),
        (9, 3, 4, "S[0: 9 x 4]", "S[0: ~3 x 4]"),
        (8, 2, 4, "S[0]", "S[0: ~2 x 4]"),
        (4, 4, 3, "S[0: 4 x 4]", "S[0: 4 x 4]"),
        (4, 2, 5, "S[0: 4 x 4]", "S[0: ~2 x 4]"),
    ],
)
@pytest.mark.slow_on_mock
def test_attention_is_cut_at_whole_heads(target, heads, groups, workers, queries, keys):
    g, shard = Graph(), dict.fromkeys("qkv", "S[0]")
    result = attention_layer(g, heads, groups)
    report = check(g, result, target=target, mesh=ml.Mesh(tp=workers), shard=shard)
    assert kinds(report) == ["all_reduce"]
    assert (report.placements["q"], report.placements["k"]) == (queries, keys)


def test_nine_and_three_heads_on_two_workers_hold_the_middle_key_head_twice(without_padding):
    # Native code would pad these few columns to whole panels.
    options = {"mesh": ml.Mesh(tp=2), "shard": {"q": "S[0]"}, "target": "numpy"}
    report = check(g := Graph(), attention_layer(g, 9, 3), **options)
    head = 4 * 12 * 4
    assert report.weight_bytes == [(5 + 2 + 2 + 5) * head, (4 + 2 + 2 + 4) * head]


def test_the_sum_of_two_partials_is_reduced_once():
    g = Graph()
    a, b = (g.linear(g.input(x, 8, 16), g.weight(w, 8, 16)) for x, w in ("xv", "yw"))
    report = check(g, g.add(a, b), mesh=TP4, shard={"v": "S[1]", "w": "S[1]"})
    assert [(c.kind, c.bytes) for c in report.collectives] == [("all_reduce", 256)]


@pytest.mark.parametrize("name", ["sum", "prod", "max", "min", "mean"])
@pytest.mark.parametrize("n", [1, 3, 4, 17])
def test_reductions_over_a_sharded_axis_of_any_length(name, n):
    g = Graph(n=n)
    result = g.op(name, g.input("x", N, 3), axes=(0,))
    assert kinds(check(g, result, mesh=TP4, shard={"x": "S[0]"})) == ["all_reduce"]


@on_every_target
def test_lookup_in_a_sharded_vocabulary(target):
    g = Graph()
    ids = g.input("ids", 5, dtype=DType.I64, values=[0, 9, 3, 2, 7])
    result = g.take(g.weight("table", 10, 6), ids)
    report = check(g, result, target=target, mesh=TP4, shard={"table": "S[0]"})
    assert kinds(report) == ["all_reduce"]


def test_indices_used_as_values_are_global():
    g = Graph()
    result = g.add(g.input("x", 10), g.arange(shape=(10,), dtype=DType.F32))
    assert kinds(check(g, result, mesh=TP4, shard={"x": "S[0]", "output": "S[0]"})) == []


@on_every_target
@pytest.mark.parametrize(
    ("source", "wanted", "expected"),
    [
        ("S[0]", "R", ["all_gather"]),
        ("S[0]", "S[1]", ["all_to_all"]),
        ("R", "S[1]", []),
        ("P(sum)", "R", ["all_reduce"]),
        ("P(max)", "S[0]", ["reduce_scatter"]),
        ("S[1: ~3 x 2]", "R", ["all_gather"]),
        ("S[1: ~3 x 2]", "S[0]", ["all_to_all"]),
        ("P(sum)", "S[1: ~3 x 2]", ["all_reduce"]),
        ("S[1: 2 x 3]", "S[1: 3 x 2]", ["all_gather"]),
    ],
)
def test_each_reshard_of_uneven_pieces(target, source, wanted, expected):
    g, shard = Graph(), {"x": source, "output": wanted}
    report = check(g, g.input("x", N, 6), target=target, mesh=TP4, shard=shard, tolerance=0)
    assert (kinds(report), report.placements) == (expected, shard)


def test_a_weight_named_replicated_stays_so():
    report = check(g := Graph(), mlp(g), mesh=TP4, shard={"w1": "S[0]", "w2": "R"})
    assert report.placements["w2"] == "R"


def test_an_op_without_a_cut_is_named_in_the_report():
    g = Graph()
    result = g.argsort(g.input("x", 4, 8), axis=1)
    (gather,) = check(g, result, mesh=TP4, shard={"x": "S[1]"}).collectives
    assert (gather.kind, gather.cause) == ("all_gather", "argsort")


def test_reshapes_that_share_no_unit_run_unsharded():
    g = Graph()
    result = g.relu(g.reshape(g.tanh(g.reshape(g.input("x", 3, 4), shape=(12,))), shape=(4, 3)))
    report = check(g, result, mesh=ml.Mesh(tp=2), shard={"x": "S[0]"})
    assert (report.placements["x"], kinds(report)) == ("S[0]", ["all_gather"])


def test_a_fused_gate_and_up_weight_is_cut_in_both_halves():
    g = Graph()
    both = g.linear(g.input("x", 4, 8), g.weight("w", 24, 8))
    gate, up = (g.slice(both, shape=(4, 12), axis=1, start=start) for start in (0, 12))
    result = g.linear(g.multiply(g.silu(gate), up), g.weight("down", 8, 12))
    report = check(g, result, mesh=TP4, shard={"w": "S[0]"})
    assert (report.placements["w"], kinds(report)) == ("S[0: 2 times 12]", ["all_reduce"])


def test_partial_sums_of_f16_products_cross_in_f32():
    g = Graph()
    x, w = g.input("x", 1, 2, values=[[1000, 1000]]), g.weight("w", 1, 2, values=[[100, -99]])
    check(g, g.linear(x, w), mesh=ml.Mesh(tp=2), shard={"w": "S[1]"}, precision="f16", tolerance=0)


def test_an_f16_models_partial_sums_do_not_overflow():
    g = Graph()
    x = g.input("x", 1, 4, dtype=DType.F16, values=[[60000, 60000, -60000, -59008]])
    results = (
        g.linear(x, g.weight("w", 1, 4, dtype=DType.F16, values=[[2] * 4])),
        g.sum(x, axes=(1,)),
    )
    check(g, *results, mesh=ml.Mesh(tp=2), shard={"x": "S[1]"}, tolerance=0)


def test_partial_sums_are_reduced_before_they_are_rounded():
    g = Graph()
    total = g.sum(g.input("x", 2, values=[100001, -100000]), axes=(0,))
    check(g, g.cast(total, dtype=DType.BF16), mesh=ml.Mesh(tp=2), shard={"x": "S[0]"}, tolerance=0)


def has_lone_head(graph):
    keys = (op.inputs[1] for op in graph.block.ops if op.name == "relax.attention")
    return any(spec_of(key).shape[0] == 1 for key in keys)


@pytest.mark.filterwarnings("ignore:nothing is sharded")
@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_graphs(seed):
    graph, results, sharding = draw(seed, annotates=True)
    report = check(graph, *results, tolerance=2e-4, **sharding)
    for name, value in graph.arguments.items():
        if name in sharding["shard"] and not has_lone_head(graph):
            named = place(value.shape, sharding["mesh"], parse_placement(sharding["shard"][name]))
            found = parse_placement(report.placements[name])
            assert list(map(without_cut, found)) == list(map(without_cut, named.placement))


@pytest.mark.filterwarnings("ignore:nothing is sharded")
@on_triton
@pytest.mark.parametrize("seed", range(SEEDS // 6))
@pytest.mark.slow_on_mock
def test_random_graphs_on_triton(target, seed):
    graph, results, sharding = draw(seed, annotates=True)
    check(graph, *results, target=target, tolerance=2e-4, **sharding)


def test_the_reference_notices_a_wrong_answer():
    g = Graph()
    result = g.relu(g.input("x", 4, values=np.arange(4)))
    result.array[2] += 0.01
    with pytest.raises(AssertionError):
        check(g, result)


@pytest.mark.filterwarnings("ignore:nothing is sharded")
@pytest.mark.parametrize("seed", range(SEEDS // 6))
def test_random_graphs_that_read_along_the_sharded_axis(seed):
    graph, results, sharding = draw_windows(seed)
    check(graph, *results, tolerance=2e-4, target=("cpu", "numpy")[seed % 2], **sharding)
