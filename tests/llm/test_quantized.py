"""A quantised language model gives the logits of its dequantised self, and stays packed."""

import json
import re

import numpy as np
import pytest
import quantized_layers
import tiny_llama
import torch
import transformers
from quantized_layers import SCHEMES
from safetensors.torch import load_file, save_file

import meshloom as ml
from meshloom.core.executable import reads
from meshloom.frontends.huggingface import locate
from meshloom.llm.pretrained import Pretrained
from meshloom.tools.meshloom import main

PROMPT = [40, 69, 76, 76, 79]
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}


def quantize(folder, config, make, pattern):
    """Rewrites the checkpoint. Gives the dequantised model, and how many elements were replaced."""
    file, random = folder / "model.safetensors", torch.Generator().manual_seed(0)
    floats, stored, count = load_file(file), load_file(file), 0
    for name in sorted(filter(re.compile(pattern).search, floats)):
        tensors, floats[name] = make(random, tuple(stored.pop(name).shape))
        stem = name.removesuffix("weight") if name.endswith(".weight") else f"{name}_"
        stored |= {stem + suffix: tensor for suffix, tensor in tensors.items()}
        count += floats[name].numel()
    save_file(floats, file)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        logits = model(torch.tensor([PROMPT])).logits[0, -2:].numpy()
    file.unlink()
    save_file(stored, file)
    described = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(described | {"quantization_config": config}))
    return logits, count


@pytest.mark.parametrize(
    ("model_type", "changes", "scheme", "pattern"),
    [
        ("llama", {}, SCHEMES["gptq, activation order"], r"_proj\.weight"),
        ("mixtral", EXPERTS, SCHEMES["fp8, blocks"], r"(_proj|\.w\d)\.weight"),
        ("gpt_oss", EXPERTS, ({"quant_method": "mxfp4"}, quantized_layers.mxfp4), r"_proj$"),
    ],
    ids=["gptq", "fp8 experts", "mxfp4"],
)
def test_logits_on_two_workers(tmp_path, model_type, changes, scheme, pattern):
    folder = tiny_llama.save(tmp_path, model_type, **SIZES | changes)
    wanted, count = quantize(folder, *scheme, pattern)
    options = {"mesh": ml.Mesh(tp=2), "precision": "f32", "sampling": False}
    with ml.compile_generator(str(folder), context=16, **options) as generator:
        found = [generator.prefill(0, tokens) for tokens in (PROMPT[:-1], PROMPT[-1:])]
        executable = generator.step.session.executable
        assert generator.report.left_as_floats == {}
    np.testing.assert_allclose(found, wanted, atol=2e-4 * np.abs(wanted).max())
    loaded = [read for weight in executable.weights for read in reads(weight.recipe)]
    values = [read for read in loaded if read.quantized and read.quantized.part == "values"]
    assert sum(np.prod(read.layout.shape) for read in values) == count


def test_explain_counts_the_weights_as_they_are_packed(tmp_path, capsys):
    folder = tiny_llama.save(tmp_path, **SIZES)
    quantize(folder, *SCHEMES["gptq"], r"_proj\.weight")
    command = ["explain", str(folder), "--target", "numpy", "--context", "16", "--json"]
    assert main(command) == 0
    explained = json.loads(capsys.readouterr().out)
    with ml.compile_generator(folder, context=16, sampling=False, target="numpy") as generator:
        assert explained["weight_bytes"] == list(generator.report.weight_bytes)
    (folder / "model.safetensors").unlink()
    assert main(command) == 1
    assert "only its checkpoint tells its size; download it" in capsys.readouterr().err


def test_awq_may_scale_an_activation(tmp_path):
    """The next layer's columns were multiplied by those scales, before they were rounded."""
    sizes = SIZES | {"num_hidden_layers": 2}
    folder, (config, make) = tiny_llama.save(tmp_path, "starcoder2", **sizes), SCHEMES["awq"]
    scales = iter(given := 0.5 + torch.rand(2, 96, generator=torch.Generator().manual_seed(0)))

    def scaled(random, shape):
        tensors, weight = make(random, shape)
        return tensors, weight / next(scales)

    wanted, _ = quantize(folder, config, scaled, r"mlp\.c_proj\.weight")
    added = {f"model.layers.{n}.mlp.act.scales": each.clone() for n, each in enumerate(given)}
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    save_file(tensors | added, folder / "model.safetensors")
    options = {"mesh": ml.Mesh(tp=2), "precision": "f32", "sampling": False, "target": "numpy"}
    with ml.compile_generator(folder, context=16, **options) as generator:
        np.testing.assert_allclose(generator.prefill(0, PROMPT), wanted[-1], atol=1e-3)
        assert generator.report.left_as_floats == {}
    save_file(tensors | {"model.gone.scales": given[0]}, folder / "model.safetensors")
    with pytest.raises(ml.Error, match=r'scales the result of "model.gone", which the model lacks'):
        ml.compile_generator(folder)


def test_gptq_stores_a_transposed_layer_like_any_other(tmp_path):
    folder = tiny_llama.save(tmp_path, "gpt2", **SIZES)
    (config, make), weights = SCHEMES["gptq"], []

    def transposed(random, shape):
        tensors, weight = make(random, shape[::-1])
        weights.append(weight.T.contiguous())
        return tensors, weights[-1]

    quantize(folder, config, transposed, name := "transformer.h.0.attn.c_proj.weight")
    assert np.array_equal(Pretrained(locate(str(folder), print)).weights[name].read(), *weights)


def test_the_cache_tells_checkpoints_apart_by_their_outliers(tmp_path):
    def left_as_floats(gain):
        folder = tiny_llama.save(tmp_path / str(gain), **SIZES)
        tensors = load_file(file := folder / "model.safetensors")
        tensors["model.norm.weight"][3] = gain
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, file)
        options = {"precision": ml.Precision("f32", weights="int4"), "target": "numpy"}
        with ml.compile_generator(str(folder), context=16, sampling=False, **options) as generator:
            return [name for name in generator.report.left_as_floats if "embed" in name]

    assert left_as_floats(1) == []
    assert left_as_floats(20) == ["model.embed_tokens.weight"]
