"""What an explanation says of placements, collectives, precision, memory and time."""

import inspect
import json
from itertools import combinations
from pathlib import Path

import pytest
import torch
from torch import nn

import meshloom as ml
from meshloom.inspection.explain.facts import Name
from meshloom.inspection.explain.grouping import folded
from meshloom.runtime.targets.peak_rates import Limits
from meshloom.tools.meshloom import main

ROOT = Path(__file__).parents[2]
MLP = ROOT / "examples" / "mlp.mlir"


class Block(nn.Module):
    def __init__(self, scans):
        super().__init__()
        self.up, self.down, self.scans = nn.Linear(8, 32), nn.Linear(32, 8), scans

    def forward(self, x):
        hidden = self.up(x).relu()
        if self.scans:
            hidden = hidden.cumsum(-1)
        return x + self.down(hidden)


def line_with(text):
    lines, first = inspect.getsourcelines(Block)
    return f"{__file__}:{first + next(n for n, line in enumerate(lines) if text in line)}"


@pytest.fixture(scope="module")
def deep():
    """Nine layers, of which the one numbered 7 differs."""
    model = nn.Sequential()
    model.layers = nn.Sequential(*(Block(scans=n == 7) for n in range(9))).eval()
    options = {"mesh": ml.Mesh(tp=2), "shard": {"*.up.weight": "S[0]"}, "precision": "bf16"}
    with ml.compile(model.eval(), (torch.ones(4, 8),), target="cpu", **options) as program:
        yield program, program.explain()


@pytest.fixture
def explained(capsys, tmp_path):
    def run(*flags, model=MLP, text=None):
        if text:
            (model := tmp_path / "model.mlir").write_text(text, encoding="utf-8")
        assert main(["explain", str(model), "--target", "cpu", "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def origins(data):
    return {
        each["name"]: (each["origin"], *(source["tensor"] for source in each["from"]))
        for each in data["tensors"]
    }


def causes(data):
    return [(c["kind"], op["op"], op["why"]) for c in data["collectives"] for op in c["ops"]]


def rows(explanation):
    return [" ".join(line.split()) for line in str(explanation).splitlines()]


def test_each_placement_names_the_one_that_it_follows(deep):
    found = origins(deep[1].as_dict())
    for n in range(9):
        assert found[f"layers.{n}.up.weight"] == ("named",)
        assert found[f"layers.{n}.up.bias"] == ("inferred", f"layers.{n}.up.weight")
        assert found[f"layers.{n}.down.bias"] == ("default",)
    assert found["layers.3.down.weight"] == ("inferred", "layers.3.up.weight")


def test_the_gather_in_layer_7_has_its_op_and_line(deep):
    program, explanation = deep
    collectives = explanation.as_dict()["collectives"]
    assert [c["bytes"] for c in collectives] == [c.bytes for c in program.report.collectives]
    (gather,) = (c for c in collectives if c["kind"] == "all_gather")
    assert gather["ops"] == [
        {
            "op": "cumsum",
            "module": "layers.7",
            "source": line_with("cumsum"),
            "why": "it starts from the totals of the earlier shards",
        }
    ]
    (first,) = collectives[0]["ops"]
    assert (first["op"], first["module"]) == ("linear", "layers.0.down")
    assert first["source"] == line_with("self.down(hidden)")


def test_layers_are_folded_but_the_one_that_differs(deep):
    reduce, gather = (row for row in rows(deep[1]) if " tp " in row)
    assert reduce.startswith("9 all_reduce tp 128 B linear layers.*.down 0-8 test_explain.py:")
    assert gather.startswith("1 all_gather tp 32 B cumsum layers.7 test_explain.py:")
    assert "9 layers.*.up.weight S[0] named weight bf16[32, 8] 256 B 0-8" in rows(deep[1])


def test_only_the_numbers_that_differ_are_folded():
    names = [f"blocks.{n}.experts.{e}.w1" for n in (2, 10) for e in (0, 1)] + ["a.3.b", "a.03.c"]
    assert folded(map(Name, names)) == [
        ("blocks.*.experts.*.w1", 4, "2, 10"),
        ("a.3.b", 1, ""),
        ("a.03.c", 1, ""),
    ]
    assert folded(map(Name, names[:2])) == [("blocks.2.experts.*.w1", 2, "0-1")]


def test_what_stayed_wide_and_why(deep):
    wide = [w for w in deep[1].as_dict()["wide"] if w["module"].startswith("layers.7")]
    assert [(w["op"], w["source"], w["why"]) for w in wide] == [
        ("cumsum", line_with("cumsum"), 'its class is "never"'),
        ("add", line_with("x + "), "it adds two activations, as a residual does"),
    ]


def test_marks_ranges_and_followers_have_their_reasons(explained):
    text = """
    !t = !relax.tensor<[4, 4], f32>
    func.func @main(%x: !t, %w: !t {relax.weight = "w"}) -> (!t, !t, !t) {
      %marked = relax.linear %x, %w attributes {relax.precision = "never"} : !t
      %follower = relax.relu %marked : !t
      %huge = relax.constant {values = [1.0e9]} : !t
      %scaled = relax.multiply %x, %huge : !t
      %narrow = relax.matmul %x, %x : !t
      func.return %follower, %scaled, %narrow : !t, !t, !t
    }"""
    assert {w["op"]: w["why"] for w in explained("--precision", "f16", text=text)["wide"]} == {
        "linear": 'it was given the rule "never"',
        "relu": "it follows a wide operand",
        "multiply": "a constant or a weight takes it out of the range of f16",
    }
    assert explained(text=text)["wide"] == []


def test_no_two_tensors_in_the_arena_overlap(deep):
    program, explanation = deep
    (arena,) = explanation.facts.arenas
    assert arena.steps == program.report.launches + len(program.report.collectives)
    assert arena.bytes == max(program.report.arena_bytes)
    assert 0 <= arena.bytes - max(each.offset + each.bytes for each in arena.lodgers) < 128
    for a, b in combinations(arena.lodgers, 2):
        # The call that overwrites its input may stage an operand in the launch before.
        is_handed_over = a.offset == b.offset and a.last - b.first in (0, 1)
        is_apart = a.offset + a.bytes <= b.offset or b.offset + b.bytes <= a.offset
        assert a.last < b.first or is_apart or is_handed_over


def test_the_estimate_follows_the_cost_model_and_says_what_it_is(explained, deep):
    data = explained("--size", "batch=1000000", "--target", "numpy")
    # On two workers, a ring all-reduce sends the tensor once.
    sent = 1_000_000 * 8 * 4
    assert data["collectives"][0]["bytes"] == sent and data["sizes"] == {"batch": 1_000_000}
    assert data["estimate"]["communication"] == pytest.approx(10e-6 + sent / 450e9)
    # Each product reads its operand and writes its result, and those dwarf the weights.
    products, pointwise = (32 + 24) * 4e6 / 3.3e12, (16 + 2 * 16 + 8) * 1e6 / 67e12
    assert data["estimate"]["computation"] == pytest.approx(products + pointwise, rel=1e-4)
    assert (data["estimate"]["arch"], data["estimate"]["has_measured_rates"]) == ("sm_90", False)
    (line,) = (row for row in rows(deep[1]) if row.startswith("estimated time"))
    assert "not measured" in line and "this CPU's measured rates" in line


def test_the_estimate_for_a_cpu_divides_its_measured_rates_among_the_workers(
    explained, monkeypatch
):
    monkeypatch.setattr(
        "meshloom.inspection.explain.gathering.host_limits", lambda _: Limits(8e9, 1e18)
    )
    estimate = explained("--size", "batch=1000000")["estimate"]
    assert estimate["communication"] == pytest.approx(2e-6 + 1_000_000 * 8 * 4 / 1e9)
    assert estimate["computation"] == pytest.approx((32 + 24) * 4e6 / 4e9, rel=1e-4)


def test_one_worker_has_an_estimate_and_no_placements(tmp_path, capsys):
    text = MLP.read_text().replace('%rows = dist.annotate %w1 mesh<tp=2>, "S[0]"', "")
    (model := tmp_path / "whole.mlir").write_text(text.replace("%rows", "%w1"))
    assert main(["explain", str(model)]) == 0
    printed = capsys.readouterr().out
    assert "estimated time" in printed and "fc1.weight" in printed and "placement" not in printed


PRODUCTS = """
!t = !relax.tensor<[64, 64], f32>
func.func @main(%x: !t, %a: !t {relax.weight = "a"}, %b: !t {relax.weight = "b"}) -> !t {
  %h = relax.linear %x, %a : !t
  %soft = relax.softmax %h {axis = 1} : !t
  %y = relax.linear %soft, %b : !t
  func.return %y : !t
}"""


def test_planned_and_named_are_told_apart(explained):
    data = explained("--mesh", "tp=2", "--shard", "auto", "--shard", "x=R", text=PRODUCTS)
    wanted = {"x": ("named",), "a": ("planned",), "b": ("planned",), "output": ("default",)}
    assert origins(data) == wanted


def test_each_mesh_axis_has_its_own_source(explained):
    shard = "--shard", "output=S[0], R", "--shard", "a=R, S[0]"
    data = explained("--mesh", "dp=2,tp=2", *shard, text=PRODUCTS)
    assert origins(data)["x"] == ("inferred", "output")
    assert origins(data)["b"] == ("inferred", "a")
    assert ("all_reduce", "softmax", "it reduces along a sharded dimension") in causes(data)


def test_an_annotation_inside_the_graph_is_a_source(explained):
    text = PRODUCTS.replace("%soft = relax.softmax %h {axis = 1} : !t", "%soft = ANNOTATE")
    data = explained(text=text.replace("ANNOTATE", 'dist.annotate %h mesh<tp=2>, "S[1]"'))
    assert origins(data)["a"] == origins(data)["b"] == ("inferred", "the annotation of %h")
    assert causes(data) == [("all_reduce", "linear", "a result is R, and comes from it as P(sum)")]


def test_a_merged_collective_has_all_its_causes(explained):
    text = """
    !t = !relax.tensor<[4], f32>
    !order = !relax.tensor<[4], i64>
    func.func @main(%x: !t, %y: !t) -> (!order, !order) {
      %a = relax.argsort %x {axis = 0} : !order
      %b = relax.argsort %y {axis = 0} : !order
      func.return %a, %b : !order, !order
    }"""
    data = explained("--mesh", "tp=2", "--shard", "[xy]=S[0]", "--target", "numpy", text=text)
    (merged,) = data["collectives"]
    assert data["estimate"]["communication"] == pytest.approx(10e-6, rel=1e-3)
    whys = [op["why"] for op in merged["ops"]]
    assert whys == [f"it needs R, and gets S[0] from the input {name}" for name in "xy"]


def test_a_send_names_its_stages(explained):
    data = explained("--mesh", "pp=2", "--stages", "a=0,b=1", text=PRODUCTS)
    assert [(kind, why) for kind, _, why in causes(data)] == [
        ("send", "its result goes from pp=0 to pp=1")
    ]
    assert {each["name"]: each["stages"] for each in data["tensors"]}["b"] == [1]


def test_one_workers_program_has_what_it_wrote(explained):
    text = """
    !t = !relax.tensor<[4], f32>
    builtin.module attributes {dist.mesh = #dist.mesh<tp=2>, dist.local_view} {
      func.func @main(%x: !t {dist.global = !dist.tensor<[8], f32, mesh<tp=2>, "S[0]">}) -> !t {
        %sum = ccl.all_reduce sum %x along "tp" : !t
        func.return %sum : !t
      }
    }"""
    data = explained(text=text)
    assert origins(data)["x"] == ("named",) and data["estimate"] is None
    assert causes(data) == [("all_reduce", "ccl.all_reduce", "it is written in the IR")]


def test_a_saved_program_is_explained_as_it_was_compiled(deep, tmp_path, capsys):
    program, explanation = deep
    program.save(tmp_path / "saved")
    assert main(["explain", str(tmp_path / "saved")]) == 0
    assert capsys.readouterr().out == f"{explanation}\n"


def test_nothing_is_claimed_of_a_program_that_compiles_differently_now(deep, tmp_path):
    program, _ = deep
    other = program.narrowed({}, 0)
    other._compiled = program._compiled.changed(precision={"dtype": "f16"})
    explanation = other.explain()
    data = explanation.as_dict()
    assert {each["origin"] for each in data["tensors"]} == {"unknown"}
    assert data["estimate"] is None and not data["wide"] and "another version" in data["notes"][0]
    assert data["placements"] == program.report.placements
    explanation.save_html(tmp_path / "page.html")
    assert "tir.func" not in (tmp_path / "page.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--size", "bacth=2"], 'did you mean "batch"'),
        (["--tokens", "2"], "only for a language model"),
        (["--html", "nowhere/page.html"], "there is no folder nowhere"),
        (["--html", "."], "it is a folder"),
        (["--html", "model.mlir"], "it is the model"),
    ],
    ids=str,
)
def test_refusals(capsys, monkeypatch, tmp_path, flags, message):
    monkeypatch.chdir(tmp_path)
    Path("model.mlir").write_bytes(MLP.read_bytes())
    assert main(["explain", "model.mlir", *flags]) == 1
    assert message in capsys.readouterr().err
