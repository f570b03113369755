"""The code that comes with a checkpoint runs if the user asks, and only then."""

import json

import numpy as np
import pytest
import tiny_llama
import torch
import transformers

import meshloom as ml
from meshloom.frontends.huggingface import locate
from meshloom.frontends.huggingface.eager import Transformers
from meshloom.llm.pretrained import Pretrained
from meshloom.tools.meshloom import main

PROMPT = [40, 69, 76, 76, 79]
CODE = """
import pathlib
import transformers

pathlib.Path({ran!r}).touch()

class Config(transformers.LlamaConfig):
    model_type = "negated"

class Model(transformers.LlamaForCausalLM):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.model.norm.register_forward_hook(lambda module, args, result: result * {factor})
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    modules = "transformers.dynamic_module_utils.HF_MODULES_CACHE"
    monkeypatch.setattr(modules, str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    monkeypatch.setenv("MESHLOOM_CACHE_DIR", str(tmp_path / "cache"))
    folder = tiny_llama.save(tmp_path / "model", num_hidden_layers=1)
    write_code(folder, -1)
    return folder


def write_code(folder, factor):
    (folder / "own.py").write_text(CODE.format(ran=str(folder.parent / "ran"), factor=factor))


def name_code(folder, prefix="", **changes):
    classes = {"AutoConfig": f"{prefix}own.Config", "AutoModelForCausalLM": f"{prefix}own.Model"}
    config = json.loads((file := folder / "config.json").read_text())
    file.write_text(json.dumps(config | {"auto_map": classes} | changes))


def test_it_runs_only_when_asked_for(folder, capsys):
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder)
    wanted = -plain(torch.tensor([PROMPT])).logits[0, -1].detach()
    name_code(folder, model_type="negated")
    options = {"context": 8, "sampling": False, "target": "numpy"}
    assert main(["generate", str(folder), "--prompt", "a"]) == 1
    assert "--trust-remote-code" in capsys.readouterr().err
    with pytest.raises(ml.Error, match="expected True or False"):
        ml.compile_generator(folder, trust_remote_code="no", **options)
    assert not (folder.parent / "ran").exists()
    with ml.compile_generator(folder, trust_remote_code=True, **options) as model:
        np.testing.assert_allclose(model.prefill(0, PROMPT), wanted, atol=1e-4)
    with pytest.raises(ml.Error, match="runs only if you ask"):
        ml.compile_generator(folder, **options)


@pytest.mark.parametrize("command", ["verify", "explain", "profile"])
def test_the_commands_that_inspect_it_ask_too(folder, capsys, command):
    name_code(folder, model_type="negated")
    arguments = [command, str(folder), "--target", "numpy", "--context", "8"]
    arguments += ["--tokens", "2"]
    assert main(arguments) == 1
    assert "--trust-remote-code" in capsys.readouterr().err
    assert not (folder.parent / "ran").exists()
    assert main([*arguments, "--trust-remote-code"]) == 0


def test_the_cache_tells_each_version_of_the_code_from_transformers_own(folder):
    def opened(trusts):
        return Pretrained(locate(str(folder), print, trust_remote_code=trusts))

    name_code(folder)
    own = opened(False)
    assert type(own.model.module) is transformers.LlamaForCausalLM
    assert not (folder.parent / "ran").exists()
    first = opened(True).identity
    write_code(folder, 2)
    assert len({repr(own.identity), repr(first), repr(opened(True).identity)}) == 3


@pytest.mark.parametrize("kernel", ["kernels-community/flash-attn2", "flash_attention_2"])
def test_a_config_cannot_ask_for_a_kernel_from_the_hub(folder, monkeypatch, kernel):
    def fetch(*args, **options):
        pytest.fail(f"transformers would download and run {args}")

    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel", fetch)
    monkeypatch.setattr("transformers.modeling_utils.lazy_import_flash_attention", fetch)
    name_code(folder, attn_implementation=kernel)
    files = locate(str(folder), print)
    assert Pretrained(files).model.module.config._attn_implementation == "sdpa"
    ((logits,),) = Transformers(files, PROMPT, [len(PROMPT)]).results({}, [])
    assert logits.isfinite().all()


def test_code_in_another_repository_is_refused(folder):
    name_code(folder, "someone/else--")
    with pytest.raises(ml.Error, match='names code in "someone/else"'):
        locate(str(folder), print, trust_remote_code=True)
