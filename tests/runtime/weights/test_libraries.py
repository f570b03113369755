"""Checkpoints that a quantisation library has written read as that library dequantises them."""

from types import SimpleNamespace

import numpy as np
import pytest
import tiny_llama
import torch
import transformers
from compressed_tensors import ModelCompressor, quantization
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

import meshloom as ml
from meshloom.frontends.huggingface.checkpoint.hub import read_json
from meshloom.runtime.weights.checkpoint import Checkpoint
from meshloom.runtime.weights.encoded import Encoded
from meshloom.runtime.weights.schemes.decoding import decoded

RANDOM = torch.Generator().manual_seed(0)
WEIGHT = torch.randn(128, 256, generator=RANDOM) * torch.rand(128, 1, generator=RANDOM)


def compress(model, preset):
    """Rounds to the nearest value, by each block's range."""
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for layer in (each for each in model.modules() if hasattr(each, "weight_scale")):
        rows, columns = (*layer.weight_scale.shape, 1)[:2]
        blocks = layer.weight.data.reshape(rows, len(layer.weight) // rows, columns, -1)
        found = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights)
        for name, value in zip(("weight_scale", "weight_zero_point"), found, strict=True):
            getattr(layer, name).data = value.reshape(layer.weight_scale.shape)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    return compressor


def compressed(folder, preset):
    """Saves one layer, and gives the weight that the library makes of it again."""
    model = torch.nn.Sequential(layer := torch.nn.Linear(256, 128, bias=False))
    layer.weight.data = WEIGHT.clone()
    compressor = compress(model, preset)
    save_file(model.state_dict(), folder / "model.safetensors")
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return layer.weight.detach().float()


def assert_reads_as(wanted, folder, config):
    weights = decoded(Checkpoint(folder), config)
    assert list(weights.names) == ["0.weight"] and isinstance(weights["0.weight"], Encoded)
    np.testing.assert_allclose(weights["0.weight"].read(), wanted, rtol=1e-6)


@pytest.mark.parametrize(
    "preset",
    [
        *("W4A16", "W4A16_ASYM", "W8A16", "W8A8", "W4A8", "W4AFP8"),
        *("FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP4A16", "MXFP8A16"),
    ],
)
def test_compressed_tensors(tmp_path, preset):
    wanted = compressed(tmp_path, preset)
    assert (wanted - WEIGHT).norm() < 0.2 * WEIGHT.norm()
    assert_reads_as(wanted, tmp_path, read_json(tmp_path / "config.json"))


def test_a_whole_model_is_verified_against_its_dequantised_self(tmp_path):
    """Transformers would round its activations too."""
    folder = tiny_llama.save(tmp_path / "floats", num_hidden_layers=1)
    compressor = compress(model := transformers.LlamaForCausalLM.from_pretrained(folder), "W8A8")
    model.save_pretrained(folder := tmp_path / "model")
    compressor.update_config(folder)
    tiny_llama.tokenizer().save_pretrained(folder)
    verdict = ml.verify(folder, "Hi", target="numpy")
    assert (verdict.reference, verdict.tolerance) == ("transformers", 1e-2)
    assert verdict.passed and verdict.error < 1e-5


@pytest.mark.parametrize(("preset", "named"), [("W3A16", "num_bits = 3"), ("MXFP6A16", "mxfp6")])
def test_its_other_widths_are_refused_by_name(tmp_path, preset, named):
    compressed(tmp_path, preset)
    with pytest.raises(ml.Error, match=named):
        decoded(Checkpoint(tmp_path), read_json(tmp_path / "config.json"))


@pytest.mark.parametrize(
    ("settings", "suffix"),
    [
        ({"weight_block_size": (32, 64)}, "weight_scale_inv"),
        ({"weight_block_size": None}, "qscale_weight"),
        ({"scale_fmt": "ue8m0"}, "scale"),
        ({"quant_method": "mxfp8", "weight_block_size": (1, 32), "scale_fmt": "ue8m0"}, "scale"),
    ],
)
def test_fp8_of_transformers(tmp_path, settings, suffix):
    """It also reads scales under the names that DeepSeek and Mistral give them."""
    config = transformers.FineGrainedFP8Config(**settings)
    quantizer = SimpleNamespace(quantization_config=config)
    values, scales = Fp8Quantize(quantizer).convert({"0.weight": WEIGHT}).values()
    wanted = Fp8Dequantize(quantizer)._dequantize_one(values, scales, torch.float32)
    save_file({"0.weight": values, f"0.{suffix}": scales}, tmp_path / "model.safetensors")
    config.to_json_file(tmp_path / "scheme.json")
    assert_reads_as(wanted, tmp_path, {"quantization_config": read_json(tmp_path / "scheme.json")})


def test_fp4_experts_in_a_checkpoint_of_fp8(tmp_path):
    values = torch.randint(-128, 128, (8, 32), generator=RANDOM, dtype=torch.int8)
    scales = torch.randint(120, 130, (8, 2), generator=RANDOM, dtype=torch.uint8)
    scales = scales.view(torch.float8_e8m0fnu)
    wanted = Fp8Dequantize(None)._dequantize_one(values, scales, torch.float32)
    save_file({"0.weight": values, "0.scale": scales}, tmp_path / "model.safetensors")
    config = {"quant_method": "fp8", "weight_block_size": [128, 128], "expert_dtype": "fp4"}
    assert_reads_as(wanted, tmp_path, {"quantization_config": config})
