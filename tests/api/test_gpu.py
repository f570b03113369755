"""`cuda` against `cpu`, on a whole model, with the calls that replay a CUDA graph."""

import numpy as np
import pytest
import tiny_llama
import torch

import meshloom as ml
from meshloom.driver.options import CompileOptions
from meshloom.llm.language_model import LanguageModel
from meshloom.llm.step_options import StepOptions

pytestmark = pytest.mark.gpu


def logits(model, **options):
    """Of a prompt, of single tokens, and of the prompt again."""
    steps = [range(20), *(range(n, n + 1) for n in range(20, 26)), range(20), range(20)]
    with model.compile(
        StepOptions(128), CompileOptions(mesh=ml.Mesh(tp=2), **options)
    ) as generator:
        positions = [np.array(step, np.int64) for step in steps]
        return np.stack([generator.program(7 * at[None] + 3, at) for at in positions])


@pytest.mark.parametrize("session", ["thread", "process"])
@pytest.mark.parametrize(("precision", "error"), [("f32", 1e-4), ("f16", 1e-2), ("bf16", 6e-2)])
@pytest.mark.slow_on_mock
def test_cuda_agrees_with_cpu(tmp_path, recwarn, session, precision, error):
    """With one GPU, the process session is two NCCL ranks on it."""
    model = LanguageModel(str(tiny_llama.save(tmp_path)))
    wanted = logits(model, target="cpu", precision=precision)
    got = logits(model, target="cuda", precision=precision, session=session)
    np.testing.assert_allclose(got, wanted, rtol=0, atol=error * np.abs(wanted).max())
    warned = any("workers share" in str(warning.message) for warning in recwarn)
    assert warned == (torch.cuda.device_count() == 1)
