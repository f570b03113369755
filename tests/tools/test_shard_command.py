"""`meshloom shard`, and the checkpoints and chains that the commands read."""

import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny_llama
import torch
from safetensors.numpy import load_file, save_file
from targets import on_host

import meshloom as ml
from meshloom.runtime.saved.compiled import read_program
from meshloom.runtime.weights.loader import check_weights
from meshloom.tools.meshloom import main

MLP = Path(__file__).parents[2] / "examples" / "mlp.mlir"
SHAPES = {"fc1.weight": (32, 16), "fc1.bias": (32,), "fc2.weight": (8, 32), "fc2.bias": (8,)}
RANDOM = np.random.default_rng(0)
WEIGHTS = {name: RANDOM.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}
X = RANDOM.standard_normal((4, 16), np.float32)
W1, B1, W2, B2 = WEIGHTS.values()
Y = np.maximum(X @ W1.T + B1, 0) @ W2.T + B2
MODEL = MLP, "--weights", "w.safetensors", "--target", "cpu"


def meshloom(*arguments):
    return main(list(map(str, arguments)))


def contents(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


def files_of(folder):
    return sorted(Path(folder).glob("*.safetensors"))


@pytest.fixture(autouse=True)
def shards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_file(WEIGHTS, "w.safetensors")
    assert meshloom("shard", *MODEL, "-o", "shards") == 0


@on_host
def test_each_file_holds_one_workers_pieces(target):
    assert meshloom("shard", *MODEL, "--target", target, "-o", "shards") == 0
    assert [file.name[:8] for file in files_of("shards")] == ["worker0-", "worker1-"]
    for file, half in zip(files_of("shards"), (slice(16), slice(16, 32)), strict=True):
        # For native code, the 16 rows are one panel.
        first = W1[half].T[None] if target == "cpu" else W1[half]
        pieces = first, B1[half], W2[:, half], B2
        np.testing.assert_equal(load_file(file), dict(zip(SHAPES, pieces, strict=True)))
    os.remove("w.safetensors")
    with ml.load(shutil.move("shards", "moved")) as program:
        np.testing.assert_allclose(program(X), Y, atol=1e-4)


def test_every_way_gives_the_same_folder_and_whole_weights_come_back():
    assert meshloom("compile", *MODEL, "-o", "whole") == 0
    with ml.load("shards") as program:
        program.save("whole again")
        program.save("from workers", sharded=True)
    assert contents("whole again") == contents("whole")
    assert meshloom("shard", "whole", "-o", "whole") == 0
    assert contents("whole") == contents("from workers") == contents("shards")


def test_a_host_needs_only_its_own_file_and_damage_is_named():
    first, second = files_of("shards")
    first.unlink()
    compiled, weights = read_program(Path("shards"))
    check_weights(compiled.description.executable, weights, [1])
    second.write_bytes(second.read_bytes()[:-1] + b"?")
    with pytest.raises(ml.Error, match=f"{first.name} is missing\n  {second.name} does not match"):
        ml.load("shards")


def test_a_full_disk_at_the_last_worker_leaves_the_earlier_copy(monkeypatch, capsys):
    def replace(draft, name, real=os.replace):
        if "worker1" in str(name):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(draft, name)

    before = contents("shards")
    monkeypatch.setattr(os, "replace", replace)
    assert meshloom("shard", *MODEL, "--precision", "f16", "-o", "shards") == 1
    assert "No space left" in capsys.readouterr().err and contents("shards") == before


def test_chains_with_a_users_step():
    torch.save({name: torch.tensor(-each.T) for name, each in WEIGHTS.items()}, "other.bin")
    chains = {"checkpoint": "other.bin", "parameters": {"*": {"steps": ["transpose", "minus"]}}}
    Path("chains.json").write_text(json.dumps(chains))
    Path("steps.py").write_text("import meshloom\nmeshloom.register_step('minus', lambda w: -w)")
    flags = "--weights", "chains.json", "--steps", "steps.py"
    assert meshloom("shard", *MODEL, *flags, "-o", "chained") == 0
    assert contents("chained") == contents("shards")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("shards", "--mesh", "tp=3", "-o", "new"), "compiled already; leave out --mesh"),
        ((*MODEL, "--steps", "none.py", "-o", "new"), "--steps none.py: FileNotFoundError"),
        (("shards", "-o", "."), "left as it is"),
    ],
)
def test_misuse_names_its_cause(capsys, arguments, message):
    assert meshloom("shard", *arguments) == 1
    assert message in capsys.readouterr().err and not Path("new").exists()


def test_a_language_model_from_a_bin_file_in_stages(capsys):
    folder = tiny_llama.save(Path("llama"))
    expected, _ = tiny_llama.reference(folder, tiny_llama.tokenizer().encode("Hello"), 4)
    state = {n: torch.tensor(w) for n, w in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    flags = "--mesh", "pp=2,tp=2", "--context", "16", "--target", "cpu", "-o", "saved"

    faulty = {name: w for name, w in state.items() if "1.mlp" not in name}
    torch.save(faulty | {"model.norm.weight": torch.ones(3)}, folder / "pytorch_model.bin")
    assert meshloom("shard", folder, *flags) == 1
    errors = capsys.readouterr().err
    assert errors.count('_proj.weight" is missing') == 3 and '"model.norm.weight" is f32' in errors
    assert "importing" not in errors

    torch.save(state, folder / "pytorch_model.bin")
    assert meshloom("shard", folder, *flags) == 0
    assert len(files_of("saved")) == 4
    assert meshloom("generate", "saved", "--prompt", "Hello", "--max-new-tokens", 4, "--json") == 0
    assert json.loads(capsys.readouterr().out)["tokens"] == expected
