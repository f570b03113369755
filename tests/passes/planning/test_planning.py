"""Plans that the compiler chooses are right, and as good as any other."""

import itertools
import os
import random
import re
from dataclasses import replace

import pytest
from graphs import Graph, N, check, kinds
from random_graphs import draw
from transformer_graphs import Outline, Transformer
from xdsl.context import Context

import meshloom as ml
from meshloom.core.bounds import typical
from meshloom.core.dtypes import DType
from meshloom.core.gpus import DEFAULT_GPU
from meshloom.core.placement import R, parse_placement
from meshloom.core.rates import Rates
from meshloom.dialects.dist import AnnotateOp, ReshardOp, Sharding, layout_of
from meshloom.dialects.relax.function import entry_function, parameters
from meshloom.dialects.rewriting import Kernels
from meshloom.driver.building import build_executable
from meshloom.inspection.report import describe
from meshloom.passes.planning.cost_model import CostModel
from meshloom.passes.planning.plan_sharding import PlanSharding
from meshloom.passes.planning.solver import Budget, End, SharedValue, solve
from meshloom.passes.sharding.propagation.graph import without_cut
from meshloom.passes.sharding.propagation.propagate_sharding import PropagateSharding

SEEDS = int(os.environ.get("MESHLOOM_SEEDS", "30"))
TP2, TP4, GRID = ml.Mesh(tp=2), ml.Mesh(tp=4), ml.Mesh(dp=2, tp=2)
LLAMA_70B = Transformer(8192, 28672, 64, 8, 128, layers=80, tokens=1, cache=4096)
LLAMA_8B = Transformer(4096, 14336, 32, 8, 128)
SMOLLM2 = Transformer(576, 1536, 9, 3, 64)
BERT = Transformer(768, 3072, 12, 12, 64, batch=4, tokens=128, classic=True)

pytestmark = pytest.mark.filterwarnings("ignore:nothing is sharded")


def placed(module, arch="sm_90", **options):
    """A copy of the module, planned and propagated."""
    module = ml.trace(module, **options)
    for step in (PlanSharding(arch), PropagateSharding()):
        step.apply(Context(), module)
    return module


def estimate(module, rates=DEFAULT_GPU.rates):
    return CostModel(rates, {}).estimate(entry_function(module), Kernels(module))


def placements(module):
    return {p.name: str(layout_of(p.value)) for p in parameters(entry_function(module))}


def report_of(module, precision=None, **options):
    return describe(build_executable(ml.trace(module, **options), "cpu", precision), (), {})


def total(report):
    parts = report.weight_bytes, report.state_bytes, report.arena_bytes
    return max(map(sum, zip(*parts, strict=True)))


def held(report):
    return max(map(sum, zip(report.weight_bytes, report.state_bytes, strict=True)))


def outline(model):
    result, dims = model.build(g := Outline())
    return g.module(result), {name: f"S[{dim}]" for name, dim in dims.items()}


def mlp(g, rows=8, hidden=16, inner=48):
    up = g.linear(g.input("x", rows, hidden), g.weight("w1", inner, hidden))
    return g.linear(g.relu(g.add(up, g.weight("b1", inner))), g.weight("w2", hidden, inner))


@pytest.mark.parametrize(
    ("model", "workers"),
    [
        (Transformer(), 4),
        (Transformer(classic=True, batch=2), 2),
        (Transformer(heads=8, kv_heads=2), 4),
        (Transformer(heads=9, kv_heads=3), 2),
        (Transformer(heads=9, kv_heads=3, tokens=1, cache=8), 2),
        (Transformer(kv_heads=1, cache=8), 2),
        (Transformer(), 3),
        (Transformer(heads=9, kv_heads=3, fused=True, cache=8), 2),
        (Transformer(heads=8, kv_heads=2, fused=True), 4),
        (Transformer(classic=True, fused=True), 3),
    ],
)
def test_a_tiny_transformer_gets_two_all_reduces_a_layer(model, workers):
    result, dims = model.build(g := Graph())
    report = check(g, result, mesh=ml.Mesh(tp=workers), shard="auto")
    assert kinds(report) == ["all_reduce"] * 2 * model.layers
    for name, dim in dims.items():
        is_one_head = g.weights[name].shape[0] == model.width
        assert is_one_head or report.placements[name].startswith(f"S[{dim}")


@pytest.mark.parametrize(
    ("model", "workers"),
    [
        (replace(LLAMA_8B, tokens=2048), 4),
        (replace(LLAMA_8B, tokens=1, cache=8192, batch=8), 8),
        (replace(SMOLLM2, tokens=1, cache=1024), 2),
        (SMOLLM2, 3),
        (replace(LLAMA_8B, fused=True), 8),
        (BERT, 4),
        (replace(BERT, fused=True), 2),
    ],
)
def test_a_real_transformer_is_planned_as_by_hand(model, workers):
    (module, by_hand), mesh = outline(model), ml.Mesh(tp=workers)
    ours, theirs = (report_of(module, DType.BF16, mesh=mesh, shard=s) for s in ("auto", by_hand))
    assert kinds(ours) == kinds(theirs) == ["all_reduce"] * 2 * model.layers
    assert held(ours) <= held(theirs)


def test_eighty_layers_are_all_planned_as_by_hand():
    (module, by_hand), mesh = outline(LLAMA_70B), ml.Mesh(tp=8)
    planned = placed(module, mesh=mesh, shard="auto")
    assert by_hand.items() <= placements(planned).items()
    assert estimate(planned).collectives == 2 * 80


def test_a_chain_of_equal_layers_alternates_columns_and_rows():
    x = (g := Outline()).input("x", 4, 64)
    for layer in range(40):
        x = g.relu(g.linear(x, g.weight(f"w{layer}", 64, 64)))
    assert estimate(placed(g.module(x), mesh=TP4, shard="auto")).collectives == 20


def test_a_small_adapter_costs_no_collective_of_its_own():
    g = Outline()
    y = mlp(g, 1, 1024, 4096)
    change = g.linear(g.linear(y, g.weight("down", 4, 1024)), g.weight("up", 1024, 4))
    planned = placed(g.module(g.add(y, change)), mesh=TP4, shard="auto")
    assert (estimate(planned).collectives, placements(planned)["w1"]) == (1, "S[0]")


def test_two_branches_with_biases_share_one_all_reduce():
    x = (g := Graph()).input("x", 4, 16)

    def branch(name):
        up = g.relu(g.linear(x, g.weight(f"{name}.up", 32, 16)))
        return g.add(g.linear(up, g.weight(f"{name}.down", 16, 32)), g.weight(f"{name}.bias", 16))

    report = check(g, g.add(g.add(x, branch("a")), branch("b")), mesh=TP2, shard="auto")
    assert [(c.kind, c.bytes) for c in report.collectives] == [("all_reduce", 4 * 16 * 4)]


@pytest.mark.parametrize(("rows", "collectives"), [(1, 1), (4096, 2)])
def test_a_softmax_is_divided_if_its_two_small_exchanges_beat_one_gather(rows, collectives):
    g = Outline()
    scores = g.softmax(g.linear(g.input("x", rows, 16), g.weight("w", 4096, 16)), axis=1)
    shard = {"x": "R", "w": "S[0]", "*": "auto", "output": "S[1]"}
    module = g.module(g.multiply(scores, g.weight("gain", 4096)))
    assert estimate(placed(module, mesh=TP4, shard=shard)).collectives == collectives


def test_top_k_of_divided_logits_sends_only_candidates():
    g = Graph()
    logits = g.linear(g.input("x", 2, 8), g.weight("head", 4096, 8))
    report = check(g, g.topk(logits, shape=(2, 5), axis=1), mesh=TP4, shard="auto")
    assert report.placements["head"] == "S[0]"
    assert sum(c.bytes for c in report.collectives) <= 2 * 5 * 16


@pytest.mark.usefixtures("without_padding")
def test_a_tied_table_is_divided_and_never_gathered():
    g = Graph()
    ids, table = g.input("ids", 3, dtype=DType.I64, values=[5, 0, 39]), g.weight("table", 40, 16)
    report = check(
        g,
        g.linear(g.tanh(g.layer_norm(g.take(table, ids), axis=1, epsilon=0.1)), table),
        mesh=TP2,
        shard="auto",
    )
    assert report.weight_bytes == [40 * 16 * 2] * 2
    assert max(c.bytes for c in report.collectives) < 40 * 16 * 2


@pytest.mark.parametrize(
    ("shard", "expected"),
    [
        ({"x": "S[0]", "*": "auto"}, {"x": "S[0]", "w1": "S[0]", "w2": "S[1]", "output": "R"}),
        ({"*": "auto", "w2": "R"}, {"w2": "R"}),
        ({"*": "auto", "w1": "S[1]", "output": "S[1]"}, {"w1": "S[1]", "output": "S[1]"}),
        ({"*": "auto", "w1": "S[0: 3 x 16]"}, {"w1": "S[0: 3 x 16]", "w2": "S[1: 3 x 16]"}),
        ({"*": "R", "w2": "auto"}, {"w1": "R", "b1": "R", "w2": "S[0]"}),
        ({"w*": "auto", "x": "P(sum)"}, {"x": "P(sum)", "w1": "S[0]"}),
    ],
    ids=str,
)
def test_given_placements_are_kept(shard, expected):
    report = check(g := Graph(), mlp(g), mesh=TP2, shard=shard)
    assert expected.items() <= report.placements.items()


def test_an_argument_that_is_returned_comes_back_whole():
    g = Graph()
    report = check(g, mlp(g), g.arguments["w1"], mesh=TP2, shard="auto")
    assert report.placements["output.1"] == "R"


@pytest.mark.parametrize("mesh", [ml.Mesh(), ml.Mesh(tp=1)], ids=repr)
def test_one_worker_needs_no_plan(mesh):
    report = check(g := Graph(), mlp(g), mesh=mesh, shard="auto")
    assert set(report.placements.values()) == {"R"}


@pytest.mark.parametrize(("rows", "x"), [(2, "R, R"), (1 << 16, "S[0], R")])
def test_the_batch_is_divided_where_that_pays(rows, x):
    g = Outline()
    planned = placed(g.module(mlp(g, rows, 128, 8192)), mesh=GRID, shard={"*": "auto", "output": x})
    assert placements(planned) == {"x": x, "w1": "R, S[0]", "b1": "R, S[0]", "w2": "R, S[1]"}


def test_the_example_inputs_give_the_sizes_to_plan_for():
    def batch(rows):
        g = Graph(n=rows)
        module = g.module(g.sum(mlp(g, N, 512, 512), axes=(1,)))
        return placements(placed(module, inputs=g.inputs["x"], mesh=GRID, shard="auto"))["x"]

    assert batch(2).startswith("R")
    assert batch(4096).startswith("S[0]")


@pytest.mark.parametrize(
    ("mesh", "shard", "workers"),
    [
        (GRID, {}, 2),
        (ml.Mesh(dp=4), {}, 4),
        (ml.Mesh(a=2, b=1, c=2), {}, 4),
        (ml.Mesh(a=2, b=2, c=2), {"x": "S[0], R, R"}, 4),
    ],
    ids=str,
)
@pytest.mark.usefixtures("without_padding")
def test_weights_spread_along_every_axis_that_is_not_for_the_batch(mesh, shard, workers):
    report = check(g := Graph(), mlp(g), mesh=mesh, shard={"*": "auto", **shard})
    assert max(report.weight_bytes) <= 2 * 48 * 16 * 4 // workers + 48 * 4


def test_a_slow_link_changes_the_plan():
    g = Outline()
    module = g.module(mlp(g, 4096, 1024, 1024))
    plans = (placed(module, arch, mesh=TP2, memory_limit="1GB") for arch in ("sm_80", "sm_89"))
    assert [estimate(each).collectives > 0 for each in plans] == [True, False]


def test_the_estimate_of_an_mlp():
    g, rates = Outline(), Rates(1e9, other_flops=1000, memory=1e9, link=100, latency=7)
    cost = estimate(placed(g.module(mlp(g)), mesh=TP4, shard={"w1": "S[0]"}), rates)
    # The bias is an addition, and ReLU a comparison and a select.
    products, pointwise, result_bytes = 2 * (2 * 8 * 16 * 48), 3 * 8 * 48, 8 * 16 * 4
    assert cost.computation == pytest.approx((products + pointwise) / 4 / 1000)
    assert (cost.collectives, cost.communication) == (1, 7 + 2 * result_bytes * 3 / 4 / 100)


def needed(module, given=1, **options):
    with pytest.raises(ml.Error, match="does not fit") as caught:
        report_of(module, memory_limit=given, **options)
    amounts = re.findall(r"([\d,]+) byte", str(caught.value))
    least, excess, limit = (int(amount.replace(",", "")) for amount in amounts)
    assert (excess, limit) == (least - given, given)
    return least


@pytest.mark.parametrize(
    ("options", "least"),
    [
        ({"mesh": TP4}, (2 * 48 * 16 + 48) * 4 // 4),
        ({"mesh": GRID}, (2 * 48 * 16 + 48) * 4 // 4),
        ({"mesh": TP4, "precision": DType.BF16}, (2 * 48 * 16 + 48) * 2 // 4),
        ({"mesh": TP2, "shard": {"w1": "R", "*": "auto"}}, 48 * 16 * 4 + (48 * 16 + 48) * 4 // 2),
        ({"mesh": TP2, "shard": {"w1": "S[0]"}}, (2 * 48 * 16 + 48) * 4 // 2),
        ({}, (2 * 48 * 16 + 48) * 4),
    ],
    ids=str,
)
def test_a_model_that_cannot_fit_says_by_how_much(options, least):
    module = (g := Outline()).module(mlp(g))
    with_arena = needed(module, least, **options)
    assert needed(module, **options) in (least, with_arena)
    report = report_of(module, memory_limit=with_arena, **options)
    assert (held(report), total(report)) == (least, with_arena)


def test_the_arena_counts_and_makes_the_planner_shard_activations():
    module = (g := Outline()).module(mlp(g, rows=512, hidden=4, inner=256))
    whole = report_of(module, mesh=TP4, memory_limit="1GB", shard={"x": "R", "w*": "R"})
    limit = total(whole) // 2
    assert held(whole) < limit // 10
    assert total(report_of(module, mesh=TP4, memory_limit=limit)) <= limit
    with pytest.raises(ml.Error, match=f"{total(whole):,} bytes .* of weights, state and arena"):
        report_of(module, mesh=TP4, memory_limit=limit, shard={"x": "R", "w*": "R"})


def test_the_least_that_is_reported_fits_though_heads_would_cut_unevenly():
    module, _ = outline(Transformer(hidden=2, heads=3, kv_heads=3, inner=8, layers=1, classic=True))
    with pytest.raises(ml.Error, match="does not fit") as caught:
        placed(module, mesh=TP4, memory_limit=1)
    least = caught.value.needed
    assert typical(weight_bytes(placed(module, mesh=TP4, memory_limit=least))) == least


def test_a_weight_named_whole_is_still_narrowed_as_it_loads():
    module = (g := Outline()).module(mlp(g))
    report = report_of(module, DType.BF16, mesh=TP2, shard={"*": "auto", "w1": "R", "w2": "S[1]"})
    assert held(report) == (48 * 16 + (48 + 48 * 16) // 2) * 2


def test_a_piece_of_one_row_is_narrowed_as_it_loads():
    options = {"mesh": TP4, "precision": "bf16", "tolerance": 0.03}
    report = check(g := Graph(), mlp(g, inner=4), shard={"w1": "S[0]", "*": "auto"}, **options)
    assert held(report) == (16 + 1 + 16) * 2


@pytest.mark.usefixtures("without_padding")
def test_a_looser_limit_is_never_slower_and_counts_shared_heads_and_the_cache():
    module, by_hand = outline(Transformer(heads=9, kv_heads=3, layers=1, tokens=1, cache=64))
    usual, whole = total(report_of(module, mesh=TP2, shard=by_hand)), total(report_of(module))
    limits = [usual - 1, usual, whole - 1, whole]
    reports = [report_of(module, mesh=TP2, memory_limit=limit) for limit in limits]
    assert all(total(report) <= limit for report, limit in zip(reports, limits, strict=True))
    tighter, *counts = (len(report.collectives) for report in reports)
    assert (tighter > 2, counts) == (True, [2, 1, 0])


@pytest.mark.usefixtures("without_padding")
def test_in_a_pipeline_the_limit_is_for_the_share_of_a_stage():
    def run(**options):
        g = Graph()
        y = g.linear(g.relu(g.linear(mlp(g), g.weight("w3", 24, 16))), g.weight("w4", 16, 24))
        stages = {"w1": 0, "b1": 0, "w2": 0, "w3": 1, "w4": 1}
        return check(g, y, mesh=ml.Mesh(pp=2, tp=2), stages=stages, **options)

    first, second = (2 * 48 * 16 + 48) * 4, 2 * 24 * 16 * 4
    assert (spread := run(shard="auto")).weight_bytes == [first // 2] * 2 + [second // 2] * 2
    assert run(memory_limit=total(spread)).weight_bytes == [first // 2] * 2 + [second] * 2
    with pytest.raises(ml.Error, match="1 byte over"):
        run(memory_limit=first // 2 - 1)


def test_a_plan_that_divides_nothing_is_not_silent():
    with pytest.warns(UserWarning, match="nothing is sharded"):
        check(g := Graph(), mlp(g), mesh=TP2, memory_limit="1 GiB")


def small_graph(seed):
    """Sizes at which arithmetic, traffic, bytes on the link and latency all matter."""
    choice, g = random.Random(seed).choice, Outline()
    rows, first, second, third = (choice((16, 256, 2048, 16384)) for _ in range(4))
    x = g.linear(g.input("x", rows, first), g.weight("v", second, first))
    middle = g.op(*choice([("relu", x), ("multiply", x, x)]))
    last = g.linear(middle, g.weight("w", third, second))
    return g.module(choice([last, g.sum(last, axes=(0,))]) if seed % 2 else last)


def every_plan(module, mesh):
    """Each placement of the arguments and of the first product, as propagation completes it."""
    entries = ["R", "S[0]", "S[1]"]
    for x, v, w, between in itertools.product(entries, repeat=4):
        copy = ml.trace(module, mesh=mesh, shard={"x": x, "v": v, "w": w})
        block = entry_function(copy).body.block
        product = next(op for op in block.ops if not isinstance(op, AnnotateOp))
        uses, placement = list(product.result.uses), parse_placement(between)
        block.insert_op_after(AnnotateOp(product.result, Sharding(mesh, placement)), product)
        for use in uses:
            use.operation.operands[use.index] = product.next_op.result
        PropagateSharding().apply(Context(), copy)
        yield copy


def weight_bytes(module):
    weights = [p.value for p in parameters(entry_function(module)) if p.role == "weight"]
    return sum(value.type.local.spec.nbytes for value in weights)


def gathers_a_weight(module):
    weights = [p.value for p in parameters(entry_function(module)) if p.role == "weight"]
    divided = (value for value in weights if str(layout_of(value)) != "R")
    return any(isinstance(use.operation, ReshardOp) for value in divided for use in value.uses)


@pytest.mark.parametrize("seed", range(max(SEEDS // 5, 1)))
def test_no_plan_within_the_limit_is_faster(seed):
    module = small_graph(seed)
    others = [each for each in every_plan(module, TP4) if not gathers_a_weight(each)]
    figures = [(weight_bytes(each), estimate(each).seconds) for each in others]
    for limit in {nbytes for nbytes, _ in figures}:
        planned = placed(module, mesh=TP4, memory_limit=limit)
        assert weight_bytes(planned) <= limit
        assert estimate(planned).seconds <= 1.002 * min(s for n, s in figures if n <= limit)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_the_solver_agrees_with_brute_force(seed):
    draw, pairs = random.Random(seed), list(itertools.product("ab", repeat=2))
    prices = [[draw.randrange(20) for _ in range(3)] for _ in range(5)]

    def end():
        return End(draw.randrange(5), draw.choices("ab", k=3))

    def link():
        readers = [
            (end(), set(draw.sample(pairs, draw.choice((3, 4, 4)))))
            for _ in range(draw.randint(1, 3))
        ]
        return SharedValue(end(), readers, {pair: draw.randrange(20) for pair in pairs})

    links = [link() for _ in range(4)]
    budget = Budget({n: draw.choices(range(9), k=3) for n in range(5)}, draw.randint(10, 30))

    def price(picks):
        total = sum(each[pick] for each, pick in zip(prices, picks, strict=True))
        for each in links:
            given = each.source.states[picks[each.source.decision]]
            changes = [((given, e.states[picks[e.decision]]), ok) for e, ok in each.readers]
            if any(change not in allowed for change, allowed in changes):
                return None
            total += sum(each.prices[change] for change in {change for change, _ in changes})
        return (
            total if sum(budget.uses[n][p] for n, p in enumerate(picks)) <= budget.limit else None
        )

    totals = set(map(price, itertools.product(range(3), repeat=5))) - {None}
    picks = solve(prices, links, [budget])
    assert (picks and price(picks)) == min(totals, default=None)


def shuffled(module, seed):
    """A copy with its ops in another order that their operands allow."""
    draw, copy = random.Random(seed), module.clone()
    block = entry_function(copy).body.block
    *waiting, returned = block.ops
    while waiting:
        op = draw.choice([op for op in waiting if not any(v.owner in waiting for v in op.operands)])
        waiting.remove(op)
        op.detach()
        block.insert_op_before(op, returned)
    return copy


@pytest.mark.parametrize("seed", range(SEEDS // 2))
def test_the_order_of_independent_ops_changes_nothing(seed):
    graph, results, sharding = draw(seed)
    module = graph.module(*results)
    first, second = (
        placed(m, mesh=sharding["mesh"], shard="auto") for m in (module, shuffled(module, seed))
    )
    assert placements(first) == placements(second)
    assert estimate(first).seconds == pytest.approx(estimate(second).seconds, rel=1e-9)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_graphs(seed):
    graph, results, sharding = draw(seed, annotates=seed % 3 == 0)
    given = sharding["shard"] if seed % 2 else {}
    options = {"mesh": sharding["mesh"], "shard": {"*": "auto", **given}}
    report = check(graph, *results, tolerance=2e-4, **options)
    for name in given.keys() & report.placements.keys():
        pairs = zip(*(parse_placement(p[name]) for p in (report.placements, given)), strict=True)
        # A dimension that has only one unit is whole on every worker.
        assert all(ours == R or without_cut(ours) == without_cut(theirs) for ours, theirs in pairs)
