"""Compiling to a report, without weights or devices."""

import json
from pathlib import Path

import pytest
import tiny_llama
import torch
import transformers
from torch import nn

import meshloom as ml
from meshloom.runtime.targets import devices
from meshloom.tools.meshloom import main

MLP = Path(__file__).parents[2] / "examples" / "mlp.mlir"
X = torch.ones(4, 8)


def mlp(width, device):
    with torch.device(device):
        return nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Linear(width, 8)).eval()


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(devices, "gpu_count", lambda: 0)


def test_the_report_is_that_of_the_model_with_weights():
    options = {"mesh": ml.Mesh(pp=2, tp=3), "shard": {"0.weight": "S[0]"}, "target": "cpu"}
    with ml.compile(mlp(16, "cpu"), (X,), **options) as real:
        assert ml.compile(mlp(16, "meta"), (X.to("meta"),), **options).report == real.report


def test_a_model_far_beyond_this_machine_compiles_for_gpus_that_are_not_there(no_gpu, tmp_path):
    options = {"mesh": ml.Mesh(pp=2, tp=1024), "shard": {"0.weight": "S[0]"}, "target": "cuda"}
    with ml.compile(mlp(1 << 34, "meta"), (X,), **options) as program:
        assert program.report.weight_bytes[::1024] == [9 << 26, (8 << 26) + 32]
        assert all("triton" in kernel.source for kernel in program.report.kernels)
        for use in (program, program.profile, lambda _: program.save(tmp_path)):
            with pytest.raises(
                ml.Error, match=r'no weights, .* "0.weight" and 3 more .*`weights=`'
            ):
                use(X)


def test_what_has_to_run_is_still_refused_without_a_gpu_or_values(no_gpu):
    weights = mlp(16, "cpu").state_dict()
    with pytest.raises(ml.Error, match="needs a GPU"):
        ml.compile(mlp(16, "meta"), (X,), target="cuda", weights=weights)
    with pytest.raises(ml.Error, match=r'"2.bias" is missing'):
        ml.compile(mlp(16, "meta"), (X,), weights=dict(list(weights.items())[:3]))
    with pytest.raises(ml.Error, match="tune: the search runs the program"):
        ml.compile(mlp(16, "meta"), (X,), tune=True)


@pytest.fixture
def config(tmp_path):
    sizes = {"num_attention_heads": 16, "num_key_value_heads": 8, "vocab_size": 256}
    options = tiny_llama.CONFIG | sizes | {"hidden_size": 64, "tie_word_embeddings": False}
    transformers.LlamaConfig(**options, dtype="bfloat16").to_json_file(tmp_path / "config.json")
    return tmp_path


def test_a_language_model_is_explained_from_its_config(config, no_gpu, capsys):
    flags = "--mesh", "pp=2,tp=8", "--target", "cuda", "--tokens", "3", "--json"
    assert main(["explain", str(config), *flags]) == 0
    report = json.loads(capsys.readouterr().out)
    matrices = 2 * 64 * (256 + (16 + 8 + 8 + 16) * 16 + 3 * 80) // 8
    assert all(0 < held - matrices < 1024 for held in report["weight_bytes"])
    assert report["state_bytes"] == [2 * 128 * 16 * 2] * 16
    kinds = [each["kind"] for each in report["collectives"]]
    assert kinds == ["all_reduce"] * 3 + ["send"] + ["all_reduce"] * 2 + ["all_gather"]
    assert report["collectives"][3]["bytes"] == 3 * 64 * 2
    assert (report["mesh"], report["stages"]["lm_head.weight"]) == ({"pp": 2, "tp": 8}, [1])


def test_the_text_folds_layers(config, capsys):
    assert main(["explain", str(config / "config.json"), "--mesh", "tp=2", "--target", "cpu"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    wanted = "2 model.layers.*.mlp.down_proj.weight S[1] the default plan weight bf16[64, 80]"
    assert [*wanted.split(), "5.0", "KiB", "0-1"] in lines


def test_a_file_is_explained_without_its_weights(capsys):
    assert main(["explain", str(MLP)]) == 0
    assert "all_reduce  tp" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--microbatches", "2"], "only for an .onnx, .mlir or .pt2 file"),
        (["--context", "129"], "exceeds the model's 128 tokens"),
        (["--stages", "lm_head=0", "--stages", "lm_head=1"], 'names "lm_head" twice'),
        (["--mesh", "pp=2,dp=2"], "write pp=2,tp=2"),
    ],
    ids=str,
)
def test_refusals(config, capsys, flags, message):
    assert main(["explain", str(config), *flags]) == 1
    assert message in capsys.readouterr().err
