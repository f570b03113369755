"""A mixture of experts whose experts or tokens are sharded."""

import pytest
import torch
from graphs import Graph, N, check, kinds
from targets import on_every_target

import meshloom as ml
from meshloom.core.dtypes import DType

TP2, TP4 = ml.Mesh(tp=2), ml.Mesh(tp=4)
EXPERTS, WIDTH = 6, 16
BY_EXPERT = {"up": "S[0]", "down": "S[0]"}
BY_TOKEN = dict.fromkeys(("x", "chosen", "shares", "output"), "S[0]")


def routed(g, tokens, name="chosen", inner=24):
    """Each token's two rows, before they are mixed."""
    count = g.sizes.get(tokens, tokens)
    values = g.random.integers(EXPERTS, size=(count, 2))
    chosen = g.input(name, tokens, 2, dtype=DType.I64, values=values)
    if "x" not in g.arguments:
        g.input("x", tokens, 1, WIDTH)
        g.weight("up", EXPERTS, WIDTH, inner), g.weight("down", EXPERTS, inner, WIDTH)
    x, up, down = (g.arguments[each] for each in ("x", "up", "down"))
    return g.routed_matmul(g.sigmoid(g.routed_matmul(x, up, chosen)), down, chosen)


def mixture(g, tokens, **sizes):
    rows = routed(g, tokens, **sizes)
    return g.sum(g.multiply(rows, g.input("shares", tokens, 2, 1)), axes=(1,))


def sent(report):
    return [(each.kind, each.bytes) for each in report.collectives]


@on_every_target
@pytest.mark.slow_on_mock
def test_sharded_experts_cost_one_all_reduce_of_the_tokens(target):
    report = check(g := Graph(), mixture(g, 20), target=target, mesh=TP2, shard=BY_EXPERT)
    assert sent(report) == [("all_reduce", 20 * WIDTH * 4)]


@pytest.mark.parametrize("n", [1, 150])
@pytest.mark.parametrize(("shard", "expected"), [(BY_TOKEN, []), (BY_EXPERT, ["all_reduce"])])
def test_any_number_of_tokens(shard, expected, n):
    result = mixture(g := Graph(n=n), N)
    assert kinds(check(g, result, mesh=TP4, shard=shard)) == expected


def test_tokens_along_one_mesh_axis_and_experts_along_another():
    shard = dict.fromkeys(BY_TOKEN, "S[0], R") | dict.fromkeys(BY_EXPERT, "R, S[0]")
    report = check(g := Graph(), mixture(g, 21), mesh=ml.Mesh(dp=2, ep=2), shard=shard)
    assert [(c.kind, c.axis, c.bytes) for c in report.collectives] == [
        ("all_reduce", "ep", 11 * WIDTH * 4)
    ]


def test_tokens_and_experts_along_one_axis_send_no_weights():
    report = check(g := Graph(), mixture(g, 8, inner=2048), mesh=TP2, shard=BY_TOKEN | BY_EXPERT)
    assert kinds(report) == ["all_gather", "all_gather", "reduce_scatter"]
    assert max(each.bytes for each in report.collectives) == 8 * 2 * WIDTH * 4


def test_rows_that_are_needed_elsewhere_or_meet_another_routing_are_reduced():
    g = Graph()
    first, second = (g.tanh(routed(g, 5, name)) for name in "ab")
    check(g, g.sum(g.multiply(first, second), axes=(1,)), mesh=TP2, shard=BY_EXPERT)
    g = Graph()
    rows = g.exp(routed(g, 5))
    check(g, g.sum(rows, axes=(1,)), g.max(rows, axes=(1,)), mesh=TP2, shard=BY_EXPERT)


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_quantised_experts_are_sharded_with_their_scales(weights):
    outputs = []
    for options in ({}, {"mesh": TP2, "shard": BY_EXPERT}):
        module, precision = (
            (g := Graph()).module(mixture(g, 20)),
            ml.Precision("f32", weights=weights),
        )
        with ml.compile(
            module, weights=g.weights, precision=precision, target="numpy", **options
        ) as p:
            outputs.append(p(*g.inputs.values()))
    assert (kinds(p.report), p.report.placements["up.scales"]) == (["all_reduce"], "S[0]")
    torch.testing.assert_close(*outputs)
