"""Generation from tiny random models, against transformers."""

import math
import shutil

import numpy as np
import pytest
import tiny_llama
from safetensors.torch import load_file, save_file

import meshloom as ml
from meshloom.driver.options import CompileOptions
from meshloom.inspection.report import describe
from meshloom.llm.language_model import LanguageModel
from meshloom.llm.step_options import StepOptions
from meshloom.runtime.execute.loop import STEPS_AHEAD
from meshloom.runtime.execute.worker import Worker
from meshloom.runtime.targets.numpy_device import CpuDevice

PROMPT = [40, 69, 76, 76, 79]
# A lead that the rounding errors of bf16 cannot overturn.
CLEAR_MARGIN = 0.25


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_llama.save(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def generator(llama):
    with LanguageModel(str(llama)).compile(
        StepOptions(16), CompileOptions(target="cpu")
    ) as compiled:
        yield compiled


def generate(folder, count, **options):
    with LanguageModel(str(folder)).compile(
        StepOptions(32), CompileOptions(**{"target": "cpu"} | options)
    ) as compiled:
        return list(compiled.generate(PROMPT, count))


def rewritten(folder, destination, change):
    file = shutil.copytree(folder, destination / "copy") / "model.safetensors"
    save_file(change(load_file(file)), file)
    return file.parent


@pytest.mark.parametrize("workers", [1, 2])
def test_a_layer_is_six_launches_for_one_token(llama, tmp_path, workers):
    def launches(folder):
        model = LanguageModel(str(folder))
        with model.compile(
            StepOptions(128), CompileOptions(mesh=ml.Mesh(tp=workers), target="interpret")
        ) as compiled:
            return describe(compiled.step.session.executable, (), {}).launches

    assert launches(llama) - launches(tiny_llama.save(tmp_path, num_hidden_layers=1)) == 6


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_gives_transformers_tokens(llama, workers):
    expected, _ = tiny_llama.reference(llama, PROMPT, 16)
    assert len(set(expected)) > 8
    assert generate(llama, 16, mesh=ml.Mesh(tp=workers)) == expected


@pytest.mark.parametrize("precision", ["f32", "f16", "bf16"])
def test_triton_source_gives_transformers_tokens(llama, precision):
    expected, margin = tiny_llama.reference(llama, PROMPT, 3)
    assert margin > CLEAR_MARGIN
    options = {"mesh": ml.Mesh(tp=2), "precision": precision, "target": "interpret"}
    assert generate(llama, 3, **options) == expected


LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("llama", {"num_key_value_heads": 1, "rope_parameters": LLAMA3_ROPE}),
        ("mistral", {"sliding_window": 3, "tie_word_embeddings": False}),
        ("mistral", {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}),
        ("qwen3", {}),
    ],
)
def test_other_families(tmp_path, model_type, changes):
    folder = tiny_llama.save(tmp_path, model_type, **changes)
    assert generate(folder, 8, mesh=ml.Mesh(tp=2)) == tiny_llama.reference(folder, PROMPT, 8)[0]


@pytest.mark.parametrize(
    ("model_type", "changes", "shard"),
    [
        ("llama", {}, "auto"),
        ("gpt2", {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 18}, None),
    ],
)
def test_the_compiler_plans_when_asked_or_when_transformers_has_no_plan(
    tmp_path, model_type, changes, shard
):
    folder = tiny_llama.save(tmp_path, model_type, **changes)
    options = {"mesh": ml.Mesh(tp=2), "target": "cpu", "shard": shard}
    with LanguageModel(str(folder)).compile(StepOptions(32), CompileOptions(**options)) as compiled:
        assert list(compiled.generate(PROMPT, 8)) == tiny_llama.reference(folder, PROMPT, 8)[0]
        report = compiled.program.report
    assert len(report.collectives) <= 2 * tiny_llama.CONFIG["num_hidden_layers"] + 2
    assert max(report.weight_bytes) < 0.6 * (folder / "model.safetensors").stat().st_size


def test_one_compilation_serves_prompts_of_any_length(llama, generator, monkeypatch):
    monkeypatch.setattr("meshloom.llm.engine.runner.PREFILL_CHUNK", 4)
    for prompt in (PROMPT * 2, PROMPT[:1], PROMPT):
        assert list(generator.generate(prompt, 4)) == tiny_llama.reference(llama, prompt, 4)[0]


def test_stops_after_an_end_token(llama, tmp_path):
    tokens, _ = tiny_llama.reference(llama, PROMPT, 3)
    folder = tiny_llama.save(tmp_path, eos_token_id=[tiny_llama.END_ID, tokens[-1]])
    assert generate(folder, 8) == tokens == tiny_llama.reference(folder, PROMPT, 8)[0]


@pytest.mark.parametrize("ahead", [0, 3])
def test_steps_in_flight_neither_leak_tokens_nor_pass_the_context(
    llama, generator, monkeypatch, ahead
):
    monkeypatch.setitem(STEPS_AHEAD, "cpu", ahead)
    expected, _ = tiny_llama.reference(llama, PROMPT, 12)
    assert list(generator.generate(PROMPT, 12)) == expected
    abandoned = generator.generate(PROMPT[::-1], 12)
    next(abandoned)
    stopped = generator.stream(PROMPT, 12, stop_tokens=expected[2:3])
    assert [piece.token for piece in stopped] == expected[:3]
    with pytest.raises(ml.Error, match="finish one loop or generation"):
        next(abandoned)


def test_the_logits_stay_on_the_workers(generator, monkeypatch):
    read, sizes = CpuDevice.read, []
    monkeypatch.setattr(CpuDevice, "read", lambda d, x: sizes.append(x.size) or read(d, x))
    assert len(list(generator.generate(PROMPT, 3))) == 3
    assert set(sizes) == {1}


def test_a_seed_fixes_the_samples(llama):
    options = {"target": "cpu", "mesh": ml.Mesh(tp=2)}
    with LanguageModel(str(llama)).compile(
        StepOptions(16, sampling=True), CompileOptions(**options)
    ) as sampler:
        first, again, other, fresh, fresher = (
            list(sampler.generate(PROMPT, 12, temperature=5, seed=seed))
            for seed in (1, 1, 2, None, None)
        )
        assert first == again != other and fresh != fresher
        greedy = list(sampler.generate(PROMPT, 4, seed=1))
        logits = sampler.program(np.array([PROMPT]), np.arange(len(PROMPT)))
    assert greedy == tiny_llama.reference(llama, PROMPT, 4)[0]
    assert logits.argmax() == greedy[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": 0.5}, "compiled without sampling"),
        ({"temperature": -1}, "temperature must be"),
        ({"temperature": math.nan}, "temperature must be"),
        ({"seed": 1 << 63}, "seed must be"),
        ({"seed": 0.5}, "seed must be"),
    ],
)
def test_bad_sampling_options(generator, options, message):
    with pytest.raises(ml.Error, match=message):
        next(generator.generate(PROMPT, 1, **options))


def test_running_past_the_context_is_an_error_after_the_tokens_that_fit(llama, generator):
    tokens = []
    with pytest.raises(ml.Error, match="after 2 of 9 new tokens: the context of 16 is full"):
        tokens.extend(generator.generate(PROMPT * 3, 9))
    assert tokens == tiny_llama.reference(llama, PROMPT * 3, 2)[0]
    with pytest.raises(ml.Error, match=r"index 16, outside \[0, 16\)"):
        generator.program(np.array([[1]]), np.array([16]))


def test_a_long_prompt_needs_only_the_arena_of_a_chunk(llama, monkeypatch):
    monkeypatch.setattr("meshloom.llm.engine.runner.PREFILL_CHUNK", 4)
    monkeypatch.setenv("MESHLOOM_CHECK_MEMORY", "1")
    arenas, replace_arena = [], Worker.replace_arena
    monkeypatch.setattr(
        Worker, "replace_arena", lambda w, n: (arenas.append(n), replace_arena(w, n))
    )
    with LanguageModel(str(llama)).compile(
        StepOptions(32), CompileOptions(mesh=ml.Mesh(tp=2), target="cpu")
    ) as compiled:
        assert (
            list(compiled.generate(PROMPT * 5, 3)) == tiny_llama.reference(llama, PROMPT * 5, 3)[0]
        )
        executable, report = compiled.step.session.executable, compiled.program.report
    assert arenas == describe(executable, [(1, 4), (4,)], {}).arena_bytes
    assert all(report.placements[port.name].startswith("S[1") for port in executable.states)


def test_a_model_that_does_not_fit_is_told_a_mesh(llama, monkeypatch):
    model = LanguageModel(str(llama))
    with model.compile(
        StepOptions(16), CompileOptions(mesh=ml.Mesh(tp=2), target="cpu")
    ) as compiled:
        report = describe(compiled.step.session.executable, [(1, 16), (16,)], {})
    most = max(
        map(sum, zip(report.weight_bytes, report.state_bytes, report.arena_bytes, strict=True))
    )
    monkeypatch.setenv("MESHLOOM_DEVICE_MEMORY", str(most))
    with pytest.raises(ml.Error, match="smallest mesh that would fit is tp=2: "):
        model.compile(StepOptions(16), CompileOptions(target="cpu"))


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([], "no tokens"),
        ([1] * 17, "context holds 16"),
        ([257], "vocabulary"),
        ([-1], "vocabulary"),
    ],
)
def test_bad_prompts(generator, prompt, message):
    with pytest.raises(ml.Error, match=message):
        next(generator.generate(prompt, 1))


def test_the_default_context_fits_the_tokens_within_the_models_limit(llama):
    model = LanguageModel(str(llama))
    assert model.longest_context(CompileOptions(target="cpu")) == 128
    assert [model.context_for(PROMPT, count) for count in (1, 60, 1000)] == [8, 128, 128]
    with pytest.raises(ml.Error, match="exceeds the model's 128 tokens"):
        model.compile(StepOptions(129), CompileOptions())


def test_the_default_precision_is_the_checkpoints(llama, generator, tmp_path):
    folder = rewritten(llama, tmp_path, lambda old: {n: t.bfloat16() for n, t in old.items()})
    with LanguageModel(str(folder)).compile(
        StepOptions(16), CompileOptions(target="cpu")
    ) as narrow:
        ratio = narrow.program.report.weight_bytes[0] / generator.program.report.weight_bytes[0]
    assert ratio == pytest.approx(0.5, abs=0.01)


def test_logits_that_are_not_finite(llama, tmp_path):
    name = "model.norm.weight"
    folder = rewritten(llama, tmp_path, lambda old: old | {name: old[name] * math.nan})
    with pytest.raises(ml.Error, match="not finite"):
        generate(folder, 1)


def test_tied_weights_that_differ_in_the_checkpoint(llama, tmp_path):
    name = "model.embed_tokens.weight"
    folder = rewritten(llama, tmp_path, lambda old: old | {"lm_head.weight": -old[name]})
    assert generate(folder, 4) == tiny_llama.reference(folder, PROMPT, 4)[0]
