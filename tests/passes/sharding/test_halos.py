"""An op that reads near its own position sends only the edges of its shards."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from graphs import Graph, N, check, kinds
from targets import on_every_target
from torch import nn

import meshloom as ml
from meshloom.dialects.text.module import parse
from meshloom.runtime import Session, register_backend
from meshloom.runtime.collectives import BACKENDS
from meshloom.runtime.collectives.local import LocalBackend

TP2, TP4 = ml.Mesh(tp=2), ml.Mesh(tp=4)
ALONG = {"x": "S[2]", "output": "S[2]"}


def sent(report):
    return [(each.kind, each.bytes) for each in report.collectives]


def convolved(g, length, taps=3, **options):
    """Of 2 x 3 rows, so a position is 24 bytes. The padding keeps the length."""
    x, weight = g.input("x", 2, 3, length), g.weight("w", 4, 3, taps)
    return g.convolution(x, weight, shape=(2, 4, length), padding=(taps // 2,), **options)


@on_every_target
@pytest.mark.slow_on_mock
def test_a_convolution_sends_one_position_each_way(target):
    report = check(g := Graph(), convolved(g, 13), target=target, mesh=TP2, shard=ALONG)
    assert [(c.kind, c.bytes, c.cause) for c in report.collectives] == [
        ("halo_exchange", 24, "convolution")
    ] * 2
    assert (report.placements["x"], report.placements["w"]) == ("S[2]", "R")


def test_one_program_sends_exactly_the_halo_at_every_length(tmp_path, monkeypatch):
    """Down to shards that are narrower than the halo, or empty."""
    sends = []

    class Counting(LocalBackend):
        def send(self, exchange):
            sends.append(exchange.sources[0].nbytes)
            super().send(exchange)

    monkeypatch.setattr(BACKENDS, "_entries", dict(BACKENDS._entries))
    register_backend("counting", Counting)
    g = Graph()
    module = g.module(convolved(g, N, taps=7))
    with ml.compile(module, weights=g.weights, mesh=TP4, shard=ALONG, target="cpu") as program:
        program.save(tmp_path / "saved")
    with Session(TP4, target="cpu", backend="counting") as session:
        program = session.load(tmp_path / "saved")
        for length in (1, 2, 3, 5, 9, 12, 101):
            x = torch.randn(2, 3, length)
            sends.clear()
            wanted = F.conv1d(x, torch.from_numpy(g.weights["w"]), padding=3)
            np.testing.assert_allclose(program(x.numpy()), wanted, atol=1e-5)
            edges = [-(-worker * length // 4) for worker in range(5)]
            halos = [min(first, 3) for first in edges[:-1]] + [
                min(length - e, 3) for e in edges[1:]
            ]
            assert sum(sends) == 24 * sum(halos)


def test_processes_exchange_halos_and_carries():
    g = Graph(n=5)
    result = g.logcumsumexp(g.cumsum(convolved(g, N, taps=7), axis=2), axis=2)
    report = check(g, result, mesh=ml.Mesh(tp=3), shard=ALONG, session="process")
    assert kinds(report) == [*["halo_exchange"] * 2, "all_gather", *["halo_exchange"] * 2]


def test_two_sharded_dimensions_get_their_corners():
    g = Graph()
    x, weight = g.input("x", 1, 2, 8, 9), g.weight("w", 2, 2, 3, 3)
    result = g.convolution(x, weight, shape=(1, 2, 8, 9), padding=(1, 1))
    shard = dict.fromkeys(("x", "output"), "S[2], S[3]")
    report = check(g, result, mesh=ml.Mesh(a=2, b=3), shard=shard)
    assert [(c.axis, c.bytes) for c in report.collectives] == [("a", 24)] * 2 + [("b", 40)] * 2


def test_mesh_axes_that_shard_one_dimension_exchange_as_one():
    shard = dict.fromkeys(("x", "output"), "S[2], S[2]")
    report = check(g := Graph(), convolved(g, 13), mesh=ml.Mesh(dp=2, tp=3), shard=shard)
    assert [(c.axis, c.bytes) for c in report.collectives] == [("dp,tp", 24)] * 2


def test_microbatches_of_a_stage_exchange_their_own_halos():
    g = Graph()
    result = g.convolution(convolved(g, 8), g.weight("v", 4, 4, 2), shape=(2, 4, 8), padding=(1,))
    options = {"stages": {"w": 0, "v": 1}, "microbatches": 2, "shard": ALONG}
    report = check(g, result, mesh=ml.Mesh(pp=2, tp=2), **options)
    assert set(kinds(report)) == {"halo_exchange", "send"}


class Layers(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def chained(x, *layers):
    return nn.Sequential(*layers)(x)


def causal(x, layer):
    return layer(F.pad(x, (3, 0)))


MODELS = {
    "stride and dilation": (chained, nn.Conv1d(3, 3, 3, stride=2, dilation=3, groups=3)),
    "transposed": (chained, nn.ConvTranspose1d(3, 2, 4, stride=2, padding=1)),
    "pools": (chained, nn.MaxPool1d(3, 2, 1), nn.AvgPool1d(2), nn.Conv1d(3, 3, 3, padding=1)),
    "causal": (causal, nn.Conv1d(3, 3, 4)),
    "reflected": (chained, nn.Conv1d(3, 3, 5, padding=2, padding_mode="reflect")),
    "circular": (chained, nn.Conv1d(3, 3, 3, padding=1, padding_mode="circular")),
    "difference": (lambda x: x[..., 1:] - x[..., :-1],),
    "roll": (lambda x: x + x.roll(2, 2),),
    "token shift": (lambda x: x + F.pad(x, (1, -1)),),
}


@pytest.mark.parametrize("name", MODELS)
def test_what_is_sent_does_not_grow_with_the_length(name):
    model, totals = Layers(*MODELS[name]).eval(), []
    for length in (203, 1003):
        x = torch.randn(2, 3, length)
        with ml.compile(model, (x,), mesh=TP4, shard=ALONG, target="numpy") as program:
            torch.testing.assert_close(program(x), model(x))
        assert "halo_exchange" in kinds(program.report)
        totals.append(sum(each.bytes for each in program.report.collectives))
    assert totals[0] == totals[1] <= 16 * 24


@pytest.mark.parametrize("name", ["stride and dilation", "causal", "difference"])
def test_dynamic_lengths(name):
    model, x = Layers(*MODELS[name]).eval(), torch.randn(2, 3, 1000)
    options = {"mesh": ml.Mesh(tp=3), "shard": ALONG, "dynamic": {"x": {2: "n"}}}
    with ml.compile(model, (x,), target="cpu", **options) as program:
        for length in (1000, 9, 10, 23):
            torch.testing.assert_close(program(x[..., :length]), model(x[..., :length]))
    assert set(kinds(program.report)) == {"halo_exchange"}
    assert sum(each.bytes for each in program.report.collectives) <= 24 * 24


STENCIL = """
tir.func @stencil(%a: !tir.buffer<[n], f32>) -> (%b: !tir.buffer<[n], f32>) {
  tir.block spatial(i: n) {
    %behind = tir.load %a[i - 2]
    %ahead = tir.load %a[i + 1]
    %v = arith.subf %ahead, %behind : f32
    tir.store %v, %b[i]
  }
}
func.func @main(%x: !relax.tensor<[n], f32>) -> !relax.tensor<[n], f32> {
  %y = relax.call_tir @stencil(%x) : !relax.tensor<[n], f32>
  func.return %y : !relax.tensor<[n], f32>
}
"""


def test_a_written_kernel_gets_its_halo_and_explain_says_why():
    x, shard = np.arange(40, dtype=np.float32) ** 2, {"x": "S[0]", "output": "S[0]"}
    with ml.compile(parse(STENCIL), (x,), mesh=TP4, shard=shard, target="cpu") as program:
        np.testing.assert_array_equal(program(x), np.pad(x, (0, 1))[1:] - np.pad(x, (2, 0))[:-2])
        assert sent(program.report) == [("halo_exchange", 8), ("halo_exchange", 4)]
        (cause,) = program.explain().as_dict()["collectives"][0]["ops"]
    assert (cause["op"], "halo" in cause["why"]) == ("stencil", True)


def test_a_written_kernel_of_two_stages_gets_a_halo_for_each():
    block = STENCIL[STENCIL.index("  tir.block") : STENCIL.index("}\nfunc")]
    scratch = "%t = tir.alloc : !tir.buffer<[n], f32>\n"
    text = STENCIL.replace(
        block, scratch + block.replace("%b[", "%t[") + block.replace("%a[", "%t[")
    )
    wanted = x = np.arange(40, dtype=np.float32) ** 3
    for _ in range(2):
        wanted = np.pad(wanted, (0, 1))[1:] - np.pad(wanted, (2, 0))[:-2]
    with ml.compile(parse(text), (x,), mesh=TP4, shard={"x": "S[0]", "output": "S[0]"}) as program:
        np.testing.assert_array_equal(program(x), wanted)
    assert sent(program.report) == [("halo_exchange", 8), ("halo_exchange", 4)] * 2


def test_a_row_that_no_worker_gives_is_an_error():
    text = """
    !t = !relax.tensor<[2], f32>
    builtin.module attributes {dist.mesh = #dist.mesh<tp=2>, dist.local_view} {
      func.func @main(%x: !t) -> !t {
        %y = ccl.halo_exchange %x along "tp" gives 2 * rank(tp, 2) takes 3 - 3 * rank(tp, 2) : !t
        func.return %y : !t
      }
    }"""
    refusal = pytest.raises(ml.Error, match="takes the rows from 3 up to 5, and exactly one")
    with refusal, ml.compile(parse(text), target="numpy") as program:
        program(np.zeros(2, np.float32))
