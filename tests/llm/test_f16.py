"""A language model that overflows f16 says so, recovers, and can be calibrated on a text."""

import pytest
import safetensors.torch
import tiny_llama

import meshloom as ml
from meshloom.tools.meshloom import main


def scaled(folder, factors):
    """With some weights of its second layer multiplied."""
    weights = safetensors.torch.load_file(file := tiny_llama.save(folder) / "model.safetensors")
    for name, factor in factors.items():
        weights[f"model.layers.1.{name}.weight"] *= factor
    safetensors.torch.save_file(weights, file, {"format": "pt"})
    return file.parent


def test_an_overflow_of_the_cache_is_an_error_of_each_call_that_has_one(tmp_path):
    folder = scaled(tmp_path, {"input_layernorm": 2.0**10, "self_attn.v_proj": 2.0**10})
    with ml.compile_generator(folder, precision="f16", context=16) as generator:
        for _ in range(2):
            with pytest.raises(ml.Error, match=r"^a value for the cache overflows f16 .*layers.1"):
                generator.prefill(0, [5, 6, 7])


def test_the_command_calibrates_on_a_text(tmp_path, capsys):
    folder = scaled(tmp_path, {"mlp.up_proj": 2.0**14, "mlp.down_proj": 2.0**-14})
    (text := tmp_path / "text.txt").write_text("Hello there")
    command = ["generate", str(folder), "--precision", "f16", "--prompt", "Hello there"]
    command += ["--context", "32", "--max-new-tokens", "2"]
    assert main(command) == 1 and "down_proj" in capsys.readouterr().err
    assert main([*command, "--calibrate", str(text)]) == 0
