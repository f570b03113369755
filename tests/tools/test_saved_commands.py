"""`meshloom compile` and `run`, and `generate` from a saved or cached model."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny_llama
import torch
from safetensors.numpy import load_file, save_file
from torch import nn

import meshloom as ml
from meshloom.core.gpus import GPUS
from meshloom.driver.options import CompileOptions
from meshloom.llm.language_model import LanguageModel
from meshloom.llm.step_options import StepOptions
from meshloom.runtime.saved.compiled import read_program
from meshloom.tools.meshloom import main

MLP = Path(__file__).parents[2] / "examples" / "mlp.mlir"
SHAPES = {"fc1.weight": (32, 16), "fc1.bias": (32,), "fc2.weight": (8, 32), "fc2.bias": (8,)}
RANDOM = np.random.default_rng(0)
WEIGHTS = {name: RANDOM.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}
X = RANDOM.standard_normal((4, 16), np.float32)
COMPILE_MLP = "compile", MLP, "--weights", "w.safetensors"


def meshloom(*arguments):
    return main(list(map(str, arguments)))


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_file(WEIGHTS, "w.safetensors")
    np.save("x.npy", X)


@pytest.fixture
def mlp():
    assert meshloom(*COMPILE_MLP, "-o", "mlp", "--target", "cpu") == 0


@pytest.mark.parametrize("order", ["C", "F", ">"])
def test_compile_and_run(mlp, order):
    np.save("x.npy", X.astype(">f4") if order == ">" else X.copy(order))
    assert meshloom("run", "mlp", "--input", "x=x.npy", "-o", "out.npz") == 0
    w1, b1, w2, b2 = WEIGHTS.values()
    with np.load("out.npz") as results:
        assert list(results) == ["output"]
        expected = np.maximum(X @ w1.T + b1, 0) @ w2.T + b2
        np.testing.assert_allclose(results["output"], expected, atol=1e-4)


def test_the_compiler_places_what_the_file_leaves_open():
    flags = "--shard", "auto", "--shard", "fc2.bias=S[0]", "--target", "cpu"
    assert meshloom(*COMPILE_MLP, "-o", "saved", *flags) == 0
    with ml.load("saved") as program:
        placements = program.report.placements
    assert (placements["fc2.weight"], placements["fc2.bias"]) == ("S[1]", "S[0]")


def test_an_exported_program_in_bf16_with_nested_inputs():
    class Model(nn.Linear):
        def forward(self, batch):
            return super().forward(batch["x"]), batch["x"] + 1

    model, batch = Model(16, 4).bfloat16(), {"x": torch.from_numpy(X).bfloat16()}
    torch.export.save(torch.export.export(model, (batch,)), "model.pt2")
    flags = "--mesh", "tp=2", "--shard", "weight=S[0]", "--target", "cpu"
    assert meshloom("compile", "model.pt2", "-o", "saved", *flags) == 0
    assert meshloom("run", "saved", "--input", "batch.x=x.npy", "-o", "out.npz") == 0
    with np.load("out.npz") as results:
        found = [torch.from_numpy(results[f"output.{n}"]) for n in range(2)]
    torch.testing.assert_close(found, [y.float() for y in model(batch)], atol=0.02, rtol=0)


@pytest.mark.parametrize("arch", ["sm_80", "gfx942"])
def test_compiling_for_a_gpu_needs_none(arch):
    assert meshloom(*COMPILE_MLP, "-o", "saved", "--arch", arch, "--precision", "bf16") == 0
    compiled, weights = read_program(Path("saved"))
    executable = compiled.description.executable
    assert (executable.target, executable.gpu) == ("cuda", GPUS[arch])
    assert "@triton.jit" in next(Path("saved").glob("*.py")).read_text()
    assert weights["fc1.weight"].dtype.text == "bf16"


RUN = "run", "mlp", "-o", "out.npz"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (RUN, "needs --input x=FILE"),
        ((*RUN, "--input", "y=x.npy"), 'no input "y"; it takes (x)'),
        ((*RUN, "--input", "x=x.npy", "--input", "x=x.npy"), 'names "x" twice'),
        ((*RUN, "--input", "x=absent.npy"), "cannot read absent.npy"),
        ((*RUN, "--input", "x=w.safetensors"), "not an array that numpy.save wrote"),
        ((*RUN, "--input", "x=pickled.npy"), "not an array that numpy.save wrote"),
        ((*RUN, "--input", "x=wide.npy"), '"x" must be float32, not float64'),
        ((*RUN, "--input", "x=x.npy", "-o", "absent/out.npz"), "cannot write absent/out.npz"),
        (("run", ".", "-o", "out.npz"), "is not a saved program"),
        (("generate", "mlp", "--prompt", "a"), "is no language model"),
        (("compile", "mlp", "-o", "new"), "a saved program already"),
        (("compile", MLP, "-o", "new"), '"fc1.weight" is missing'),
        (("compile", "absent.pt2", "-o", "new"), "cannot read absent.pt2"),
        (
            ("compile", "name", "-o", "new", "--weights", "w"),
            "--weights is only for an .onnx, .mlir",
        ),
        ((*COMPILE_MLP, "-o", "."), "left as it is"),
        ((*COMPILE_MLP, "-o", "new", "--context", "8"), "--context is only for a language model"),
        ((*COMPILE_MLP, "-o", "new", "--arch", "sm80"), 'did you mean "sm_80"'),
        ((*COMPILE_MLP, "-o", "new", "--arch", "sm_80", "--target", "numpy"), "no architecture"),
        ((*COMPILE_MLP, "-o", "new", "--arch", "sm_80", "--target", "cpu"), "no CPU architecture"),
    ],
)
def test_misuse_names_its_cause(mlp, capsys, arguments, message):
    np.save("pickled.npy", np.array([{}]))
    np.save("wide.npy", X.astype(np.float64))
    assert meshloom(*arguments) == 1
    assert message in capsys.readouterr().err
    assert not Path("out.npz").exists() and not Path("new").exists()


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_llama.save(tmp_path_factory.mktemp("llama"), num_hidden_layers=1)


def generated_alone(model, *flags):
    """The tokens, from a process that must not import the compiler or PyTorch."""
    command = [sys.executable, "-X", "importtime", "-m", "meshloom.tools.meshloom", "generate"]
    command += [model, "--prompt", "Hello", "--chat", "--max-new-tokens", "6", "--json", *flags]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "numpy" in imported and not imported & {"xdsl", "torch"}
    return json.loads(result.stdout)["tokens"]


def test_a_language_model_is_saved_and_cached(llama, tmp_path, monkeypatch, capsys):
    def expected():
        prompt = tiny_llama.tokenizer().encode("[user]Hello[assistant]")
        return tiny_llama.reference(folder, prompt, 6)[0]

    monkeypatch.setenv("MESHLOOM_CACHE_DIR", str(tmp_path / "cache"))
    folder = shutil.copytree(llama, tmp_path / "model")
    flags = "--mesh", "tp=2", "--context", "32", "--target", "cpu"
    assert meshloom("compile", folder, "-o", "saved", *flags) == 0
    first = expected()
    weights = load_file(file := folder / "model.safetensors")
    save_file(weights | {"model.norm.weight": -weights["model.norm.weight"]}, file)
    assert generated_alone(folder, *flags) == expected() != first
    shutil.rmtree(folder)
    assert generated_alone("saved") == first
    for flag, value, message in [
        ("--mesh", "tp=3", "compiled with --mesh tp=2, not tp=3"),
        ("--context", "64", "compiled with --context 32"),
        ("--precision", "bf16", "compiled with --precision f32"),
        ("--temperature", "1", "again with --sampling"),
    ]:
        assert meshloom("generate", "saved", "--prompt", "Hello", flag, value) == 1
        assert message in capsys.readouterr().err


def test_a_language_models_key(llama, tmp_path, monkeypatch):
    class Exported(Exception):
        pass

    def stop(stage, *_):
        if stage == "importing":
            raise Exported

    def is_cached(context=16, sampling=False, **options):
        try:
            LanguageModel(str(folder), stop).compile(
                StepOptions(context, sampling=sampling), CompileOptions(target="cpu", **options)
            ).step.close()
        except Exported:
            return False
        return True

    monkeypatch.setenv("MESHLOOM_CACHE_DIR", str(tmp_path / "cache"))
    folder = shutil.copytree(llama, tmp_path / "model")
    LanguageModel(str(folder)).compile(StepOptions(16), CompileOptions(target="cpu")).step.close()
    assert is_cached() and is_cached(precision="f32")
    assert not any([is_cached(17), is_cached(precision="f16"), is_cached(sampling=True)])
    config = (folder / "config.json").read_text()
    (folder / "config.json").write_text(json.dumps(json.loads(config) | {"rms_norm_eps": 0.5}))
    assert not is_cached()
    (folder / "config.json").write_text(config)
    (folder / "chat_template.jinja").write_text("{{ eos_token }}")
    assert LanguageModel(str(folder)).tokenizer.encode("a", chat=True) == [tiny_llama.END_ID]
    assert LanguageModel(str(folder)).tokenizer.encode("a", chat=True) == [tiny_llama.END_ID]
    weights = load_file(file := folder / "model.safetensors")
    weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")
    save_file(weights, file)
    assert not is_cached()


def test_a_language_model_with_quantised_weights(llama, capsys):
    def generated(model, *flags):
        arguments = "--prompt", "Hello", "--max-new-tokens", "4", "--json"
        assert meshloom("generate", model, *arguments, *flags) == 0
        return json.loads(capsys.readouterr().out)

    flags = "--weights-dtype", "int8", "--context", "32", "--target", "cpu"
    assert meshloom("compile", llama, "-o", "saved", "--mesh", "tp=2", *flags) == 0
    alone = generated(llama, *flags)
    assert generated("saved", *flags)["tokens"] == alone["tokens"]
    assert alone["weight_bytes"][0] < 0.35 * (llama / "model.safetensors").stat().st_size
    assert meshloom("generate", "saved", "--prompt", "a", "--weights-dtype", "fp8") != 0
    assert "compiled with --weights-dtype int8, not fp8" in capsys.readouterr().err


def test_overrides_reach_a_language_model_that_is_cached(llama, monkeypatch, tmp_path):
    def weight_bytes(**overrides):
        precision = ml.Precision("bf16", overrides=overrides)
        with LanguageModel(str(llama)).compile(
            StepOptions(32), CompileOptions(precision=precision, target="cpu")
        ) as generator:
            return generator.program.report.weight_bytes[0]

    monkeypatch.setenv("MESHLOOM_CACHE_DIR", str(tmp_path / "cache"))
    table = load_file(llama / "model.safetensors")["model.embed_tokens.weight"]
    padded_rows = len(table) + -len(table) % 16
    assert weight_bytes() + 2 * padded_rows * table.shape[1] == weight_bytes(lm_head="never")
