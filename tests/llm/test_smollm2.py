"""The real SmolLM2 against transformers, and its kernels against a GPU's limits."""

import numpy as np
import pytest
import torch
import transformers
from offline import SM90_SHARED_MEMORY, compile_all

import meshloom as ml
from meshloom.core.dtypes import DType
from meshloom.driver.options import CompileOptions
from meshloom.llm.language_model import LanguageModel
from meshloom.llm.step_options import StepOptions

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("smollm2")]

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The three primary colours are"
COUNT, CONTEXT, LAYERS = 24, 1024, 30


@pytest.fixture(scope="module")
def model():
    return LanguageModel(NAME)


@pytest.fixture(scope="module")
def reference():
    return transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)


@pytest.fixture(scope="module")
def prompt():
    return transformers.AutoTokenizer.from_pretrained(NAME)(PROMPT).input_ids


@pytest.fixture(scope="module")
def expected(reference, prompt):
    output = reference.generate(torch.tensor([prompt]), max_new_tokens=COUNT, do_sample=False)
    assert output.shape[1] == len(prompt) + COUNT
    return output[0, len(prompt) :].tolist()


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("session", ["thread", "process"])
@pytest.mark.parametrize("workers", [1, 2, 3])
def test_f32_gives_transformers_tokens(
    model, reference, prompt, expected, workers, session, target
):
    options = {"precision": "f32", "target": target, "session": session}
    with model.compile(
        StepOptions(CONTEXT), CompileOptions(mesh=ml.Mesh(tp=workers), **options)
    ) as generator:
        assert list(generator.generate(prompt, COUNT)) == expected
        report = generator.program.report
        assert report.weight_bytes == generator.program._session.weight_bytes
    assert max(report.weight_bytes) <= 1.15 / workers * 4 * reference.num_parameters()
    # Besides two a layer: the embedding's all-reduce, and the gather of the logits.
    sharded = ["all_reduce"] * (1 + 2 * LAYERS) + ["all_gather"]
    assert [collective.kind for collective in report.collectives] == sharded * (workers > 1)


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bf16_halves_the_weights_and_errs_like_autocast(model, reference, prompt, expected, target):
    tokens = torch.tensor([prompt + expected])
    with torch.no_grad():
        exact = reference(tokens).logits[0].numpy()
        with torch.autocast("cpu", torch.bfloat16):
            autocast = reference(tokens).logits[0].float().numpy()
    with model.compile(
        StepOptions(CONTEXT), CompileOptions(mesh=ml.Mesh(tp=2), precision="bf16", target=target)
    ) as generator:
        steps = [generator.program(tokens[:, [n]], torch.tensor([n])) for n in range(len(exact))]
        report = generator.program.report
    ours, theirs = (
        np.median(np.linalg.norm(logits - exact, axis=1))
        for logits in (np.stack(steps).reshape(exact.shape), autocast)
    )
    assert ours <= 1.25 * theirs
    assert max(report.weight_bytes) <= 1.15 / 2 * 2 * reference.num_parameters()
    query, key = (report.placements[f"model.layers.0.self_attn.{n}_proj.weight"] for n in "qk")
    assert (query, key) == ("S[0: 9 x 64]", "S[0: ~3 x 64]")


@pytest.mark.parametrize("dtype", [DType.BF16, DType.F32], ids=str)
def test_every_kernel_compiles_for_sm90(model, dtype):
    options = CompileOptions(mesh=ml.Mesh(tp=2), precision=dtype.text, target="cuda")
    executable = model.compilation(StepOptions(CONTEXT), options).compile().description.executable
    compiled = compile_all(executable, worker=1)
    assert len(compiled) > 20
    assert max(kernel.metadata.shared for kernel in compiled.values()) <= SM90_SHARED_MEMORY
    on_tensor_cores = [name for name, kernel in compiled.items() if "wgmma" in kernel.asm["ptx"]]
    assert bool(on_tensor_cores) == (dtype is DType.BF16)
