"""Pipelines as users meet them: PyTorch models, saved programs, generation and profiles."""

import json

import numpy as np
import pytest
import tiny_llama
import torch
from safetensors import safe_open
from torch import nn

import meshloom as ml
from meshloom.dialects.text.module import parse
from meshloom.driver.options import CompileOptions
from meshloom.llm.language_model import LanguageModel
from meshloom.llm.step_options import StepOptions
from meshloom.tools.meshloom import main

X = torch.randn(6, 8, generator=torch.Generator().manual_seed(0))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 32), nn.Linear(32, 8)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


class Net(nn.Module):
    def __init__(self, layers=4):
        super().__init__()
        self.embed, self.head = nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False)
        self.layers, self.drop = nn.Sequential(*(Block() for _ in range(layers))), nn.Dropout()
        self.head.weight = self.embed.weight

    def forward(self, x):
        first = self.embed(x)
        return {"y": self.head(self.drop(self.layers(first))), "norm": first.square().sum(1)}


BLOCK_BYTES = sum(parameter.nbytes for parameter in Block().parameters())


def checked(model, **options):
    program = ml.compile(model.eval(), (X,), **{"mesh": ml.Mesh(pp=2), "target": "cpu", **options})
    torch.testing.assert_close(program(X), model(X))
    return program


@pytest.mark.parametrize(
    ("layers", "stages", "first"),
    [
        (4, None, 2),
        (4, {"layers.[012]": 0, "layers.3": 1, "drop": 1}, 3),
        (4, {"*": 1, "embed": 0, "layers.0": 0}, 1),
        (2, {"head": 1}, 1),
    ],
    ids=str,
)
def test_whole_layers_go_to_each_stage(layers, stages, first, without_padding):
    with checked(Net(layers), stages=stages) as program:
        report = program.report
    assert report.weight_bytes == [256 + n * BLOCK_BYTES for n in (first, layers - first)]
    assert [(each.kind, each.axis, each.bytes) for each in report.collectives] == [
        ("send", "pp", X.nbytes)
    ]
    assert report.stages["head.weight"] == report.stages["embed.weight"] == [0, 1]


def test_a_short_path_is_answered_with_the_full_one():
    with pytest.raises(ml.Error, match=r'did you mean "layers.0.down"'):
        checked(Net(1), stages={"down": 1})


def test_a_traced_module_keeps_its_pipeline():
    model, options = Net(2).eval(), {"stages": {"layers.1": 0}, "microbatches": 3}
    module = ml.trace(
        model, (X,), mesh=ml.Mesh(tp=2, pp=2), shard={"*.up.weight": "S[0]"}, **options
    )
    with ml.compile(module, weights=model.state_dict(), target="cpu") as program:
        torch.testing.assert_close(program(X)[0], model(X)["y"])
        assert [each.kind for each in program.report.collectives].count("send") == 3
        assert program.report.weight_bytes[1::2] == [256, 256]
    with pytest.raises(ml.Error, match=r"written for Mesh\(tp=2, pp=2\), not Mesh\(tp=2\)"):
        ml.compile(module, mesh=ml.Mesh(tp=2))


def test_the_cache_tells_stages_and_microbatches_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("MESHLOOM_CACHE_DIR", str(tmp_path))
    model, seen = Net(2), []
    for options in ({}, {"stages": {"layers": 0}}, {"microbatches": 2}, {}):
        with checked(model, **options) as program:
            seen.append((program.report.weight_bytes[0], len(program.report.collectives)))
    assert len(set(seen)) == len(list((tmp_path / "programs").iterdir())) == 3


def test_a_saved_pipeline_holds_a_tied_weight_once_and_loads_in_processes(tmp_path):
    model, mesh = Net(2), ml.Mesh(tp=2, pp=2)
    with checked(model, mesh=mesh, shard={"*.up.weight": "S[0]"}, microbatches=2) as program:
        program.save(tmp_path / "first")
    with safe_open(next((tmp_path / "first").glob("weights*")), "np") as file:
        assert len(file.keys()) == len(list(model.parameters()))
    with ml.load(tmp_path / "first", session="process") as loaded:
        torch.testing.assert_close(loaded(X), model(X))
        assert loaded.report == program.report
        assert loaded.session.weight_bytes == loaded.report.weight_bytes
        steps = loaded.profile(X).steps
        loaded.save(tmp_path / "second")
    assert len(steps) == len(loaded.session.executable.steps)
    assert [step.name for step in steps].count("send over pp") == 2
    with ml.load(tmp_path / "second") as again:
        torch.testing.assert_close(again(X), model(X))


def test_tensors_go_straight_to_the_stages_that_take_them(tmp_path, monkeypatch):
    monkeypatch.setenv("MESHLOOM_CACHE_DIR", str(tmp_path))
    checked(Net(0), target="interpret", stages={"embed": 0, "head": 1}, tune=True).close()


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*workers share")
@pytest.mark.parametrize("session", ["thread", "process"])
@pytest.mark.slow_on_mock
def test_a_pipeline_is_captured_and_replayed_on_a_gpu(session):
    model = Net()
    with checked(model, target="cuda", session=session, microbatches=3) as program:
        for x in (X + 1, X * 2):
            torch.testing.assert_close(program(x), model(x))


BY_HAND = """
!piece = !relax.tensor<[1, 2], f32>
!whole = !dist.tensor<[3, 2], f32, mesh<pp=3>, "S[0]">
builtin.module attributes {dist.mesh = #dist.mesh<pp=3>, dist.local_view} {
  func.func @main(%x: !piece {dist.global = !whole})
      -> (!piece {dist.global = !whole}, !piece {dist.global = !whole}) {
    %twice = relax.add %x, %x : !piece
    ccl.send %twice along "pp" to 2 : !piece
    %all = ccl.gather %x along "pp" root 1 : !relax.tensor<[3, 1, 2], f32>
    %negated = relax.negative %all : !relax.tensor<[3, 1, 2], f32>
    %own = ccl.scatter %negated along "pp" root 1 : !piece
    %got = ccl.recv along "pp" from 0 : !piece
    %sum = relax.add %own, %got : !piece
    %last = ccl.broadcast %sum along "pp" root 2 : !piece
    func.return %sum, %last : !piece, !piece
  }
}
"""


def test_collectives_that_are_written_by_hand_run():
    with ml.compile(parse(BY_HAND), target="cpu") as program:
        for x in np.arange(12, dtype=np.float32).reshape(2, 3, 2):
            wanted = -x + np.array([[0], [0], [2]]) * x[0]
            np.testing.assert_equal(program(x), (wanted, wanted[[2, 2, 2]]))
        kinds = [each.kind for each in program.report.collectives]
    assert kinds == ["send", "gather", "scatter", "broadcast"]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_llama.save(tmp_path_factory.mktemp("llama"))


def generated(capsys, model, *flags):
    assert (
        main(
            ["generate", str(model), "--prompt", "Hello", "--max-new-tokens", "6", "--json", *flags]
        )
        == 0
    )
    return json.loads(capsys.readouterr().out)


def wanted_tokens(folder):
    return tiny_llama.reference(folder, tiny_llama.tokenizer().encode("Hello"), 6)[0]


def test_generate_in_processes(llama, capsys):
    result = generated(
        capsys, llama, "--mesh", "pp=2,tp=2", "--target", "cpu", "--session", "process"
    )
    assert result["tokens"] == wanted_tokens(llama)
    assert len(result["weight_bytes"]) == 4


def test_each_stage_of_a_language_model_has_its_layers_cache_and_positions(llama):
    model, prompt = LanguageModel(str(llama)), tiny_llama.tokenizer().encode("Hello")
    with model.compile(
        StepOptions(16), CompileOptions(mesh=ml.Mesh(tp=2, pp=2), target="cpu")
    ) as generator:
        report = generator.step.report
        for _ in range(2):
            assert list(generator.generate(prompt, 6)) == wanted_tokens(llama)
    assert [each.bytes for each in report.collectives if each.kind == "send"] == [72 * 4]
    assert [report.stages[f"cache.{layer}.keys"] for layer in (0, 1)] == [[0], [1]]
    assert (report.stages["tokens"], report.stages["positions"]) == ([0], [0, 1])


def test_a_language_model_is_saved_with_the_stages_that_were_named(llama, tmp_path, capsys):
    flags = "--mesh", "pp=2", "--stages", "model.layers.*=0,lm_head=1", "--target", "cpu"
    assert main(["compile", str(llama), "-o", str(tmp_path), *flags]) == 0
    result = generated(capsys, tmp_path, "--mesh", "pp=2,tp=1")
    assert result["tokens"] == wanted_tokens(llama)
    # The head's 257 rows fill 17 panels.
    assert result["weight_bytes"][1] <= (17 * 16 + 1) * 72 * 4
    for flag, value, message in [
        ("--mesh", "tp=2", "compiled with --mesh pp=2, not tp=2"),
        ("--stages", "lm_head=0", "has its stages already"),
    ]:
        assert main(["generate", str(tmp_path), "--prompt", "Hello", flag, value]) == 1
        assert message in capsys.readouterr().err
