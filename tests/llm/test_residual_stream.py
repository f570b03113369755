"""The types in which a bf16 language model runs on a GPU."""

import json

import numpy as np
import tiny_llama

from meshloom.driver.options import CompileOptions
from meshloom.llm.language_model import LanguageModel
from meshloom.llm.step_options import StepOptions


def test_a_bf16_residual_stream_halves_the_gains_and_keeps_the_logits(tmp_path):
    file = tiny_llama.save(tmp_path, num_hidden_layers=1) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"dtype": "bfloat16"}))
    model, found = LanguageModel(str(tmp_path)), {}
    for target in ("numpy", "interpret"):
        with model.compile(
            StepOptions(16), CompileOptions(target=target, precision="bf16")
        ) as generator:
            steps = np.arange(3), np.array([3])
            logits = np.stack([generator.program(7 * at[None] + 3, at)[0] for at in steps])
            found[target] = logits, generator.program.report.weight_bytes[0]
    (wanted, wide), (got, narrow) = found.values()
    np.testing.assert_allclose(got, wanted, rtol=0, atol=4e-2 * np.abs(wanted).max())
    assert wide - narrow == 3 * 2 * tiny_llama.CONFIG["hidden_size"]
