"""Pipelines give the one-device answer, hold each weight where it is used, and send little."""

import os
import random

import numpy as np
import pytest
from graphs import Graph, N, check, kinds
from random_graphs import Drawer

import meshloom as ml
from meshloom.core.dtypes import DType
from meshloom.core.errors import ShardingError
from meshloom.core.executable import Collective
from meshloom.dialects.text.module import parse

PP = ml.Mesh(pp=2)
SEEDS = int(os.environ.get("MESHLOOM_SEEDS", "40"))

pytestmark = pytest.mark.filterwarnings("ignore:nothing is sharded")


def layer(g, x, name, width=16):
    return g.tanh(g.linear(x, g.weight(f"{name}.weight", width, x.shape[-1])))


def chain(g, x, count):
    for n in range(count):
        x = layer(g, x, f"l{n}")
    return x


def sent(report):
    return [each.bytes for each in report.collectives if each.kind == "send"]


@pytest.mark.parametrize("count", [1, 2, 3, 6])
def test_layers_without_paths_are_split_evenly(count):
    g = Graph()
    report = check(g, chain(g, g.input("x", 4, 16), 6), mesh=ml.Mesh(pp=count))
    assert report.weight_bytes == [6 // count * 1024] * count
    assert sent(report) == [256] * (count - 1)


def test_the_split_is_by_weight_and_not_by_count():
    g = Graph()
    x = layer(g, layer(g, g.input("x", 4, 64), "big", 64), "first")
    report = check(g, chain(g, x, 8), mesh=PP)
    assert report.weight_bytes == [16384, 4096 + 8 * 1024]


def test_a_bias_stays_with_its_product_even_if_a_stage_idles():
    g = Graph()
    y = g.add(g.linear(g.input("x", 4, 2), g.weight("w", 16, 2)), g.weight("b", 16))
    report = check(g, y, mesh=PP)
    assert sorted(report.weight_bytes) == [0, 192] and not report.collectives
    assert report.notes == [f"stage {report.weight_bytes.index(0)} has nothing to compute"]


def test_a_model_without_weights_is_split_by_its_ops():
    g = Graph()
    report = check(g, g.sin(g.tanh(g.relu(g.negative(g.input("x", 8))))), mesh=PP)
    assert sent(report) == [32]


def test_a_skip_connection_goes_straight_to_each_stage_once():
    g = Graph()
    a = layer(g, g.input("x", 4, 16), "a")
    b = layer(g, g.add(a, g.sin(a)), "b", 8)
    c = g.add(g.multiply(layer(g, b, "c"), a), a)
    report = check(g, c, mesh=ml.Mesh(pp=3), stages={"a": 0, "b": 1, "c": 2})
    assert sorted(sent(report)) == [128, 256, 256]


def test_results_come_from_the_stages_that_make_them():
    g = Graph()
    x = g.input("x", 4, 16)
    a = layer(g, x, "a", 4)
    b = layer(g, a, "b", 64)
    report = check(g, b, g.exp(a), x, g.arange(shape=(3,), dtype=DType.I64), mesh=PP)
    assert [report.stages[f"output.{n}"] for n in range(3)] == [[1], [0], [0]]
    assert sent(report) == [64]


def test_inputs_constants_and_masks_are_not_sent():
    g = Graph()
    x, ids = g.input("x", 4, 16), g.input("ids", 4, 1, dtype=DType.I64, values=[[3], [9], [0], [5]])
    ramp = g.arange(shape=(16,), dtype=DType.I64)
    mask, wave = g.less(ramp, g.take(ramp, ids)), g.sin(g.cast(ramp, dtype=DType.F32))
    a = layer(g, g.where(mask, x, wave), "a")
    report = check(g, g.add(g.where(mask, layer(g, a, "b"), wave), x), mesh=PP)
    assert sent(report) == [256]
    assert report.stages["x"] == report.stages["ids"] == [0, 1]


@pytest.mark.parametrize(("precision", "itemsize"), [(None, 4), ("bf16", 2)])
def test_a_tied_weight_is_held_by_the_stages_that_use_it(precision, itemsize):
    g = Graph()
    table = g.weight("table", 16, 16)
    x = g.take(table, g.input("ids", 4, dtype=DType.I64, values=[1, 5, 7, 2]))
    y = g.linear(layer(g, layer(g, layer(g, x, "a"), "b"), "c"), table)
    options = {"stages": {"a": 0, "b": 1, "c": 2}, "precision": precision}
    report = check(g, y, mesh=ml.Mesh(pp=3), tolerance=3e-2 if precision else 2e-5, **options)
    assert report.weight_bytes == [512 * itemsize, 256 * itemsize, 512 * itemsize]
    assert report.stages["table"] == [0, 2]


def test_layers_are_spread_even_if_a_tied_weight_outweighs_them():
    g = Graph()
    table = g.weight("table", 512, 16)
    x = g.take(table, g.input("ids", 4, dtype=DType.I64, values=[1, 5, 7, 2]))
    report = check(g, g.linear(chain(g, x, 4), table), mesh=PP)
    assert report.weight_bytes == [(512 + 2 * 16) * 64] * 2


def test_branches_may_be_named_in_any_order_and_products_merge_only_within_a_stage():
    g = Graph()
    x = g.input("x", 4, 16)
    late, early = (layer(g, g.relu(x), name) for name in ("late", "early"))
    report = check(g, g.add(late, early), mesh=PP, stages={"late": 1, "early": 0})
    assert (report.stages["late.weight"], report.stages["early.weight"]) == ([1], [0])
    assert report.weight_bytes == [1024, 1024]


@pytest.mark.parametrize(
    ("mesh", "held"),
    [(ml.Mesh(pp=2, tp=2), [320, 256, 160, 128]), (ml.Mesh(tp=2, pp=2), [320, 160, 256, 128])],
    ids=str,
)
def test_an_uneven_piece_crosses_without_being_gathered(mesh, held):
    g = Graph()
    y = g.linear(layer(g, g.input("x", 4, 16), "a", 9), g.weight("b.weight", 8, 9))
    report = check(g, y, mesh=mesh, shard={"a.weight": "S[0]"}, stages={"a": 0, "b": 1})
    assert [(c.kind, c.axis, c.bytes) for c in report.collectives] == [
        ("send", "pp", 80),
        ("all_reduce", "tp", 128),
    ]
    assert (report.weight_bytes, report.placements["b.weight"]) == (held, "S[1]")


def test_a_placement_with_an_entry_for_pp_keeps_it_an_ordinary_axis():
    g = Graph()
    y = chain(g, g.input("x", 4, 16), 2)
    report = check(g, y, mesh=ml.Mesh(pp=2, tp=2), shard={"l0.weight": "S[0], R"})
    assert report.weight_bytes == [1024] * 4 and not report.stages
    assert [(each.kind, each.axis) for each in report.collectives] == [("all_reduce", "pp")]


@pytest.mark.parametrize(
    ("stages", "first"),
    [
        ({"*": 1, "l0": 0}, 1),
        ({"l*": 0, "l[23]": 1}, 2),
        ({"l2": 0}, 3),
        ({"l1.weight": 1}, 1),
        ({"*": 0}, 4),
    ],
    ids=str,
)
def test_the_narrower_key_wins_and_the_rest_is_balanced(stages, first):
    g = Graph()
    report = check(g, chain(g, g.input("x", 4, 16), 4), mesh=PP, stages=stages)
    assert report.weight_bytes == [first * 1024, (4 - first) * 1024]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stages": {"l11": 0}}, '"l11" matches no module or weight\n  did you mean "l1"'),
        ({"stages": {"l0": 2}}, '"l0" cannot be in stage 2: .* has stages 0 to 1'),
        ({"stages": {"l0": -1}}, "cannot be in stage -1"),
        ({"stages": {"l0": "1"}}, "cannot be in stage '1'"),
        ({"stages": ["l0"]}, "expected paths and stages"),
        ({"stages": {"l0": 1, "l2": 0}}, '"l2.weight" is in stage 0, but needs .* "l0.weight"'),
        ({"stages": {"l[01]": 0, "l[12]": 1}}, 'give "l1" different stages'),
        ({"stages": {"l0": 0}, "mesh": ml.Mesh(tp=2)}, "has no axis pp"),
        ({"stages": {"l0": 0}, "shard": {"x": "S[0]"}}, "has an entry for pp"),
        ({"microbatches": 2, "mesh": None}, "has no axis pp"),
        ({"microbatches": 0}, "expected 1 to 64, not 0"),
        ({"microbatches": 2.0}, "expected 1 to 64, not 2.0"),
    ],
    ids=str,
)
def test_refusals(options, message):
    g = Graph()
    with pytest.raises(ShardingError, match=message):
        check(g, chain(g, g.input("x", 4, 16), 3), **{"mesh": PP, **options})


@pytest.mark.parametrize(
    ("rows", "count", "parts"),
    [(8, 4, [2] * 4), (7, 3, [3, 2, 2]), (3, 8, [1] * 3), (1, 2, [1]), (64, 64, [1] * 64)],
)
def test_microbatches_divide_the_rows(rows, count, parts):
    g = Graph()
    report = check(g, chain(g, g.input("x", rows, 16), 2), mesh=PP, microbatches=count)
    assert sent(report) == [64 * part for part in parts]
    assert report.weight_bytes == [1024, 1024]


@pytest.mark.parametrize("session", ["thread", "process"])
def test_one_compilation_divides_every_batch(session):
    g = Graph(n=17)
    x = g.input("x", N, 3, 16)
    a = layer(g, g.reshape(x, shape=(3 * N, 16)), "a")
    y = g.add(g.reshape(g.add(layer(g, layer(g, a, "b"), "c"), a), shape=(N, 3, 16)), x)
    options = {"mesh": ml.Mesh(pp=3), "microbatches": 4, "session": session, "target": "cpu"}
    with ml.compile(g.module(y), weights=g.weights, **options) as program:
        for rows in (17, 0, 1, 3, 4):
            np.testing.assert_allclose(program(g.inputs["x"][:rows]), y.array[:rows], atol=1e-5)


def test_each_stage_sends_a_microbatch_before_it_begins_the_next():
    g = Graph()
    module = g.module(chain(g, g.input("x", 6, 16), 3))
    with ml.compile(module, weights=g.weights, mesh=ml.Mesh(pp=3), microbatches=3) as program:
        executable = program.session.executable

    def work(worker):
        for step in executable.steps:
            if not isinstance(step, Collective):
                yield "c" * executable.holds(worker, *step.tensors)
            else:
                yield "s" * (step.root == worker) + "r" * (step.receiver == worker)

    assert ["".join(work(w)) for w in range(3)] == ["cscscs", "rcsrcsrcs", "rcrcrcc"]


def test_microbatches_keep_global_indices_and_whole_means():
    g = Graph()
    x, ramp = g.input("x", 7, 16), g.reshape(g.arange(shape=(7,), dtype=DType.F32), shape=(7, 1))
    centred = g.subtract(x, g.mean(x, axes=(0,), keepdims=True))
    y = g.add(chain(g, g.add(centred, g.sin(ramp)), 2), ramp)
    report = check(g, y, g.mean(y, axes=(0, 1)), g.softmax(y, axis=0), mesh=PP, microbatches=2)
    assert sent(report) == [256, 192]


def test_the_batch_may_be_another_input_or_dimension():
    g = Graph()
    matrix, x = g.input("matrix", 16, 16), g.input("x", 16, 6, 16)
    mixed = g.softmax(layer(g, g.linear(x, g.relu(matrix)), "a"), axis=0)
    options = {"stages": {"b": 0, "c": 1}, "microbatches": 3}
    report = check(g, layer(g, layer(g, mixed, "b"), "c"), mesh=PP, **options)
    assert sent(report) == [16 * 2 * 64] * 3


def test_microbatches_with_data_and_tensor_parallelism():
    g = Graph()
    y = chain(g, g.input("x", 11, 16), 4)
    shard = {"x": "S[0], R", "l[02].weight": "R, S[0]"}
    report = check(g, y, mesh=ml.Mesh(dp=2, pp=2, tp=2), shard=shard, microbatches=2)
    assert sent(report) == [192, 192] and kinds(report).count("all_reduce") == 4


def test_microbatches_pass_through_norms_over_a_sharded_axis():
    g = Graph()
    x = g.input("x", 4, 16)
    left, right = (g.linear(x, g.weight(name, 8, 16)) for name in ("left", "right"))
    normed = g.multiply(g.softmax(left, axis=1), g.layer_norm(right, axis=1, epsilon=0.1))
    options = {"shard": {"left": "S[0]", "right": "S[0]"}, "stages": {"left": 0, "last": 1}}
    y = layer(g, layer(g, normed, "next", 4), "last")
    report = check(g, y, mesh=ml.Mesh(pp=2, tp=2), microbatches=2, **options)
    assert sent(report) == [32, 32] and kinds(report).count("all_reduce") >= 4


@pytest.mark.parametrize(
    "mix",
    [
        lambda g, x: g.softmax(x, axis=0),
        lambda g, x: g.cumsum(x, axis=0),
        lambda g, x: g.slice(x, shape=(4, 4), axis=0, start=3, step=-1),
        lambda g, x: g.add(x, g.transpose(x, order=(1, 0))),
        lambda g, x: g.matmul(x, x),
    ],
    ids=["softmax", "cumsum", "flip", "symmetric", "square"],
)
def test_microbatches_are_refused_where_a_stage_mixes_rows(mix):
    g = Graph()
    y = layer(g, layer(g, mix(g, layer(g, g.input("x", 4, 4), "a", 4)), "b"), "c")
    with pytest.raises(ShardingError, match=r'of "x" as the batch, stage 0 could send nothing'):
        check(g, y, mesh=PP, stages={"b": 0, "c": 1}, microbatches=2)


CACHED = """
!x = !relax.tensor<[4, 4], f32>
!column = !relax.tensor<[4, 1, 4], f32>
!cache = !relax.tensor<[4, 4, 4], f32>
func.func @main(%x: !x, %at: !relax.tensor<[1], i64>, %cache: !cache {relax.state = "cache"},
                %a: !x {relax.weight = "a"}, %b: !x {relax.weight = "b"}) -> !x {
  %old = relax.sum %cache {axes = [OLD]} : !x loc("read")
  %h = relax.linear %x, %a : !x
  %mixed = relax.add %h, %old : !x
  %column = relax.reshape %mixed : !column
  %new = relax.update %cache, %at, %column {axis = 1} : !cache loc("write")
  %seen = relax.max %new {axes = [NEW]} : !x loc("attend")
  %y = relax.linear %seen, %b : !x
  func.return %y : !x
}
"""


def run_cached(old, new, **options):
    """Holds three calls against NumPy, and gives the report."""
    draw, cache = np.random.default_rng(0), np.zeros((4, 4, 4), np.float32)
    a, b, *inputs = draw.standard_normal((5, 4, 4), np.float32)
    module = parse(CACHED.replace("OLD", str(old)).replace("NEW", str(new)))
    with ml.compile(module, weights={"a": a, "b": b}, mesh=PP, **options) as program:
        for at, x in zip((2, 0, 2), inputs, strict=True):
            cache[:, at] = x @ a.T + cache.sum(old)
            np.testing.assert_allclose(program(x, np.array([at])), cache.max(new) @ b.T, atol=1e-4)
    return program.report


@pytest.mark.parametrize("stage", [0, 1])
@pytest.mark.parametrize("old", [0, 1])
def test_state_stays_in_one_stage_and_microbatches_update_their_rows(stage, old):
    stages = dict.fromkeys(("read", "write", "attend"), stage)
    report = run_cached(old, 1, stages=stages, microbatches=2)
    assert report.state_bytes == [256 * (stage == 0), 256 * (stage == 1)]
    assert sent(report) == [32, 32]


def test_a_read_across_rows_waits_for_every_update():
    stages = {"read": 1, "write": 1, "attend": 1}
    assert sent(run_cached(1, 0, stages=stages, microbatches=4)) == [16] * 4
    with pytest.raises(ShardingError, match='max in "attend" had all rows'):
        run_cached(1, 0, stages=dict.fromkeys(stages, 0), microbatches=4)


def test_a_later_stage_may_read_only_the_last_value_of_a_state():
    assert sent(run_cached(1, 1, stages={"write": 0, "attend": 1})) == [256]
    with pytest.raises(ShardingError, match='"write" is in stage 1, but its state is in stage 0'):
        run_cached(1, 1, stages={"read": 0, "write": 1})


LOCAL_CALL = """
tir.func @row_sums(%a: !tir.buffer<[m, k], f32>) -> (%b: !tir.buffer<[m], f32>) {
  tir.block spatial(i: m) reduce(r: k) {
    %v = tir.load %a[i, r]
    tir.store sum %v, %b[i]
  }
}
!pieces = !dist.tensor<[4, 9], f32, mesh<tp=2>, "S[1]">
func.func @main(%x: !relax.tensor<[4, 9], f32>) -> !relax.tensor<[4], f32> {
  %own = relax.call_tir_local_view @row_sums(%x as !pieces)
    : !dist.tensor<[4], f32, mesh<tp=2>, "P(sum)"> loc("own")
  %sum = ccl.all_reduce sum %own along "tp" : !dist.tensor<[4], f32, mesh<tp=2>, "R"> loc("sum")
  %y = relax.square %sum : !relax.tensor<[4], f32>
  func.return %y : !relax.tensor<[4], f32>
}
"""


def test_a_workers_own_kernel_and_its_collective_may_be_in_two_stages():
    x, options = np.arange(36, dtype=np.float32).reshape(4, 9), {"stages": {"own": 0, "sum": 1}}
    with ml.compile(parse(LOCAL_CALL), mesh=ml.Mesh(pp=2, tp=2), microbatches=2, **options) as p:
        np.testing.assert_equal(p(x), x.sum(1) ** 2)
    assert kinds(p.report) == ["send", "all_reduce"] * 2
    with pytest.raises(
        ShardingError, match=r"written for Mesh\(tp=2\), .* such as Mesh\(pp=2, tp=2"
    ):
        ml.compile(parse(LOCAL_CALL), mesh=PP)


def draw_pipeline(seed):
    """A random graph and sharding, with `pp` at any place in the mesh and some weights named."""
    draw = random.Random(f"pipeline {seed}")
    drawer = Drawer(seed, annotates=(is_sharded := draw.random() < 0.6))
    results = drawer.results()
    if drawer.values[-1].shape:
        results[0] = drawer.step_linear(drawer.values[-1])
    options = drawer.sharding(results) if is_sharded else {"mesh": ml.Mesh()}
    axes, count = (
        list(zip(options["mesh"].axes, options["mesh"].shape, strict=True)),
        draw.randint(2, 4),
    )
    axes.insert(draw.randint(0, len(axes)), ("pp", count))
    names = list(drawer.graph.weights)
    stages = zip(names, sorted(draw.randrange(count) for _ in names), strict=True)
    named = {name: stage for name, stage in stages if draw.random() < 0.5}
    return drawer.graph, results, options | {"mesh": ml.Mesh(**dict(axes)), "stages": named}


def check_pipeline(seed, **options):
    """Gives whether the microbatches were accepted."""
    graph, results, drawn = draw_pipeline(seed)
    try:
        report = check(graph, *results, tolerance=2e-4, **drawn, **options)
    except ShardingError as error:
        assert options.get("microbatches") and str(error).startswith("microbatches: ")
        return False
    assert all(stage in report.stages[name] for name, stage in drawn["stages"].items())
    return bool(sent(report))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_graphs_on_pipelines(seed):
    check_pipeline(seed)


def test_random_graphs_in_microbatches_are_right_or_refused():
    accepted = [check_pipeline(seed, microbatches=2 + seed % 3) for seed in range(SEEDS)]
    assert sum(accepted) >= SEEDS / 5


def test_random_graphs_on_the_interpreter():
    assert sum(check_pipeline(seed, microbatches=2, target="interpret") for seed in range(4)) > 0
