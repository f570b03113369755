"""A model for each mechanism of attention and of the cache, against transformers."""

import importlib.util
import json
from pathlib import Path

import numpy as np
import pytest
import tiny_llama
import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaAttention
from transformers.models.recurrent_gemma.modeling_recurrent_gemma import RecurrentGemmaMlp
from transformers.models.rwkv.modeling_rwkv import RwkvFeedForward

import meshloom as ml
from meshloom.core.dtypes import DType
from meshloom.dialects.relax.function import entry_function
from meshloom.driver.options import CompileOptions
from meshloom.frontends.huggingface import CausalModel, default_plan, import_decoder, locate
from meshloom.llm.language_model import LanguageModel
from meshloom.llm.pretrained import Pretrained
from meshloom.llm.step_inputs import ending_at
from meshloom.llm.step_options import StepOptions
from meshloom.runtime.execute.loop import STEPS_AHEAD
from meshloom.runtime.weights.checkpoint import Checkpoint

_SPEC = importlib.util.spec_from_file_location(
    "architectures", Path(__file__).parents[2] / "benchmarks" / "architectures.py"
)
_SPEC.loader.exec_module(sweep := importlib.util.module_from_spec(_SPEC))

TOKENS = np.random.default_rng(1).integers(3, 90, 60).tolist()


@pytest.mark.parametrize(
    ("model_type", "changes", "form"),
    [
        pytest.param("llama", {"sliding_window": 2}, "fixed", id="a key that the model ignores"),
        pytest.param("gemma2", {"attn_logit_softcapping": 0.02}, "fixed", id="soft cap"),
        pytest.param("gpt_oss", {"slots": 2}, "fixed", id="sinks, windows and experts, in pages"),
        pytest.param("dbrx", {"target": "numpy"}, "fixed", id="experts in one matrix"),
        pytest.param("diffllama", {}, "fixed", id="a norm over heads"),
        pytest.param("mamba2", {"n_groups": 2}, "fixed, recurrent", id="a scan by heads"),
        pytest.param("olmo_hybrid", {}, "fixed, recurrent", id="the delta rule"),
        pytest.param(
            "qwen4_text",
            {"target": "numpy"},
            "stepwise and growing, recurrent",
            id="an index of compressed groups",
        ),
        pytest.param("minimax", {"target": "numpy"}, "fixed, recurrent", id="a cache of its own"),
        pytest.param(
            "recurrent_gemma", {"target": "numpy"}, "stepwise, recurrent", id="state in attributes"
        ),
        pytest.param("jetmoe", {"target": "numpy"}, "fixed", id="experts that split their rows"),
        pytest.param("bloom", {}, "growing", id="ALiBi by hand"),
        pytest.param("roberta", {}, "growing", id="positions that start elsewhere"),
    ],
)
def test_a_mechanism_on_two_workers(model_type, changes, form):
    assert sweep.check(model_type, **changes) == ("passed", form)


def test_the_sweep_notices_a_wrong_mask(monkeypatch):
    monkeypatch.setattr(
        "meshloom.frontends.huggingface.attention._Mask._evaluate",
        lambda mask, count: torch.arange(count, device="meta") <= mask.queries.positions[:, None],
    )
    monkeypatch.setenv("MESHLOOM_CACHE_DIR", "off")
    assert sweep.check("mistral", workers=1, target="numpy").verdict == "wrong"


def saved(folder, model_type, **changes):
    sweep.save(model := sweep.build(model_type, **changes), folder)
    return model


def greedy(model, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(sweep.uncached(model, tokens).argmax()))
    return tokens[len(prompt) :]


def assert_close(logits, model, tokens):
    np.testing.assert_allclose(logits, sweep.uncached(model, tokens), atol=2e-4)


def test_a_window_is_a_ring_in_each_slot(tmp_path):
    theirs = saved(tmp_path, "mistral", layer_types=["sliding_attention"] * 2, eos_token_id=None)
    with ml.compile_generator(tmp_path, context=64, slots=2, sampling=False) as ours:
        assert {port.layout.shape[2] for port in ours.step.session.executable.states} == {32}
        assert_close(ours.prefill(1, TOKENS[:50]), theirs, TOKENS[:50])
        assert_close(ours.prefill(0, TOKENS[:2]), theirs, TOKENS[:2])
        long, short = ours.decode({1: TOKENS[50], 0: TOKENS[2]})
        assert_close(long, theirs, TOKENS[:51])
        assert_close(short, theirs, TOKENS[:3])
        ours.reset()
        assert list(ours.generate(TOKENS[:28], 8)) == greedy(theirs, TOKENS[:28], 8)


@pytest.mark.parametrize("model_type", ["llama4_text", "gpt_neo"])
def test_a_window_is_a_ring_in_the_growing_form_too(tmp_path, model_type):
    """One has a mask from transformers, and the other has its own. Their other layer sees all."""
    theirs = saved(tmp_path, model_type)
    with ml.compile_generator(tmp_path, context=64, sampling=False, target="numpy") as ours:
        assert ours.decoder.growing
        states = ours.step.session.executable.states
        assert sorted(port.layout.shape[2] for port in states) == [32, 32, 64, 64]
        for start, end in (0, 2), (2, 47), (47, 48), (48, 49):
            assert_close(ours.prefill(0, TOKENS[start:end]), theirs, TOKENS[:end])


def test_experts_that_would_take_every_token_take_only_their_own(tmp_path):
    sweep.build("llama4_text").config.save_pretrained(tmp_path)
    model = CausalModel.read(tmp_path, None)
    names = [op.name for op in import_decoder(model, 8, DType.F32).module.walk()]
    assert names.count("relax.routed_matmul") == 4
    assert (
        default_plan(model, ml.Mesh(tp=2))["model.layers.0.feed_forward.experts.down_proj"]
        == "S[1]"
    )


def test_a_growing_model_that_ignores_its_window_keeps_all_keys(tmp_path):
    sweep.build("opt", sliding_window=4).config.save_pretrained(tmp_path)
    form = CausalModel.read(tmp_path, None).survey.form
    assert form.growing and form.window is None


def test_latent_attention_expands_only_the_pages_in_use(tmp_path, monkeypatch):
    """So it is compiled once, for the model's whole limit."""
    monkeypatch.setattr("meshloom.frontends.huggingface.survey._LEAST_LATENT", 16)
    theirs = saved(tmp_path, "deepseek_v3", max_position_embeddings=1 << 14, eos_token_id=None)
    options = CompileOptions(mesh=ml.Mesh(tp=2), target="cpu")
    with LanguageModel(str(tmp_path)).compile(StepOptions(), options) as ours:
        assert ours.context == 1 << 14
        steps = (ending_at(ours.decoder, end, 1) for end in (16, 17, 5000, 1 << 14))
        assert [pages.shape for *_, pages in steps] == [(1, 1), (1, 2), (1, 512), (1, 1024)]
        assert list(ours.generate(TOKENS[:12], 24)) == greedy(theirs, TOKENS[:12], 24)
        assert_close(ours.prefill(0, TOKENS), theirs, TOKENS)


def test_a_recurrent_state_survives_a_neighbour_that_stops_early(tmp_path, monkeypatch):
    monkeypatch.setitem(STEPS_AHEAD, "cpu", 3)
    theirs = saved(tmp_path, "mamba", eos_token_id=None, tie_word_embeddings=False)
    prompts = [TOKENS[:3], TOKENS[3:8], TOKENS[9:10]]
    wanted = [greedy(theirs, prompt, 8) for prompt in prompts]
    stop = next(token for token in wanted[0][:5] if token not in wanted[1])
    wanted = [own[: own.index(stop) + 1] if stop in own else own for own in wanted]
    options = {"context": 16, "slots": 2, "sampling": False, "target": "cpu"}
    with ml.compile_generator(tmp_path, **options) as ours:
        assert ours.decoder.chunk is None
        pieces = list(ours.stream(prompts, 8, stop_tokens=[stop]))
    assert [[piece.token for piece in pieces if piece.prompt == n] for n in range(3)] == wanted


def test_longrope_starts_again_when_a_sequence_becomes_long(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 8}
    rope |= {"short_factor": [1.0, 1.5, 2, 3], "long_factor": [4.0, 5, 6, 7], "factor": 8.0}
    theirs = saved(tmp_path, "llama", rope_parameters=rope, eos_token_id=None)
    with ml.compile_generator(tmp_path, context=16, slots=2, sampling=False) as ours:
        assert_close(ours.prefill(0, TOKENS[:8]), theirs, TOKENS[:8])
        ours.prefill(1, TOKENS[:2])
        long, short = ours.decode({0: TOKENS[8], 1: TOKENS[2]})
        assert_close(long, theirs, TOKENS[:9])
        assert_close(short, theirs, TOKENS[:3])
        ours.reset()
        assert list(ours.generate(TOKENS[:5], 10)) == greedy(theirs, TOKENS[:5], 10)


@pytest.mark.parametrize("kind", ["yarn", "dynamic"])
def test_rope_scaling_reaches_past_the_trained_positions(tmp_path, kind):
    rope = {"rope_type": kind, "rope_theta": 100.0, "factor": 4.0}
    changes = {"rope_parameters": rope, "max_position_embeddings": 8, "num_hidden_layers": 1}
    folder = tiny_llama.save(tmp_path, **changes)
    with ml.compile_generator(folder, sampling=False) as ours:
        assert ours.context == 32
        for prompt in TOKENS[:5], TOKENS[:20]:
            assert list(ours.generate(prompt, 10)) == tiny_llama.reference(folder, prompt, 10)[0]


def repeats_among_four(folder, model_type="llama", **changes):
    settings = tiny_llama.CONFIG | {"num_hidden_layers": 4} | changes
    transformers.AutoConfig.for_model(model_type, **settings).save_pretrained(folder)
    found = CausalModel.read(folder, None).survey.repeats
    return {int(path[-1]): int(earlier[-1]) for path, earlier in found.items()}


@pytest.mark.parametrize(
    ("model_type", "changes", "repeats"),
    [
        ("llama", {}, {1: 0, 2: 0, 3: 0}),
        ("mamba", {}, {1: 0, 2: 0, 3: 0}),
        ("gemma2", {}, {2: 0, 3: 1}),
        ("smollm3", {"no_rope_layers": [1, 1, 0, 1], "pad_token_id": 0}, {1: 0, 3: 0}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "num_attention_heads": 4}, {}),
    ],
)
def test_only_layers_that_do_the_same_are_exported_once(tmp_path, model_type, changes, repeats):
    assert repeats_among_four(tmp_path, model_type, **changes) == repeats


def test_layers_that_differ_in_a_number_from_numpy_are_told_apart(tmp_path, monkeypatch):
    """Each such number is freed before the next is made, and so may have its identity."""

    def forward(layer, *args, **options):
        mixed, weights = plain(layer, *args, **options)
        return mixed * np.sqrt(1 + layer.layer_idx // 2), weights

    plain = LlamaAttention.forward
    monkeypatch.setattr(LlamaAttention, "forward", forward)
    assert repeats_among_four(tmp_path) == {1: 0, 3: 2}


@pytest.mark.parametrize(
    "setting",
    [lambda n: (n, 0), lambda n: transformers.LlamaConfig(rope_theta=1e4 + n)],
    ids=["a tuple", "a config"],
)
def test_a_setting_tells_layers_apart_even_if_a_short_step_ignores_it(
    tmp_path, monkeypatch, setting
):
    def build(layer, config, layer_idx):
        plain(layer, config, layer_idx)
        layer.for_long_sequences = setting(layer_idx % 2)

    plain = LlamaAttention.__init__
    monkeypatch.setattr(LlamaAttention, "__init__", build)
    assert repeats_among_four(tmp_path) == {2: 0, 3: 1}


def test_layers_whose_weights_a_first_call_scales_are_told_apart(tmp_path, monkeypatch):
    def forward(model, *args, **options):
        if not hasattr(model, "total"):
            model.layers[3].mlp.down_proj.weight.div_(2)
            model.total = torch.zeros(1, 2, device="meta")
        model.total = model.total + 1
        return plain(model, *args, **options)

    plain = transformers.LlamaModel.forward
    monkeypatch.setattr(transformers.LlamaModel, "forward", forward)
    assert repeats_among_four(tmp_path) == {1: 0, 2: 0}


def test_a_repeated_layer_is_what_its_own_export_would_be(tmp_path):
    transformers.LlamaConfig(**tiny_llama.CONFIG).save_pretrained(tmp_path)
    copied = import_decoder(model := CausalModel.read(tmp_path, None), 8, DType.F32)
    model.survey.repeats.clear()
    functions = [
        entry_function(each.module) for each in (copied, import_decoder(model, 8, DType.F32))
    ]
    for name in ("relax.linear", "relax.update", "relax.attention"):
        ours, own = ([op.location for op in f.walk() if op.name == name] for f in functions)
        assert ours == own != []
    assert functions[0].arg_attrs == functions[1].arg_attrs


@pytest.mark.parametrize(
    ("model_type", "is_stepwise"),
    [("zamba", False), ("zaya", False), ("xlstm", True), ("gemma4_unified", False)],
)
def test_the_form_follows_from_the_models_code(tmp_path, model_type, is_stepwise):
    """They scan each head by itself, update a state by their own code, branch on the number of
    tokens, and mask for images, though text has none.
    """
    sweep.build(model_type).config.save_pretrained(tmp_path)
    form = CausalModel.read(tmp_path, None).survey.form
    assert (form.stepwise, form.growing) == (is_stepwise, False)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_prompt_that_is_read_in_both_directions_is_refused(tmp_path, attention):
    """The model asks for a causal mask all the same, as PaliGemma's does."""
    config = transformers.GemmaConfig(**tiny_llama.CONFIG, use_bidirectional_attention=True)
    settings = config.to_dict() | {"attn_implementation": attention}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(ml.Error, match="its attention is not causal"):
        CausalModel.read(tmp_path, None)


def test_a_conversion_that_only_drops_the_last_rows_needs_no_rule(tmp_path):
    theirs = saved(tmp_path, "inkling2_text", unpadded_vocab_size=90)
    opened = Pretrained(locate(str(tmp_path), print))
    _, (stored,), _ = opened.outline.conversions["lm_head.weight"]
    assert Checkpoint(tmp_path)[stored].shape[0] == sweep.WORDS
    ours = opened.weights["lm_head.weight"]
    np.testing.assert_array_equal(ours.read(), theirs.lm_head.weight.detach(), strict=True)


def test_a_layer_that_runs_in_a_loop_has_keys_for_each_pass(tmp_path):
    sweep.build("dory", n_recurrent_loops=3).config.save_pretrained(tmp_path)
    found = CausalModel.read(tmp_path, None).survey.sequences
    assert {name for name in found if name.endswith("keys")} == {f"{n}.keys" for n in range(4)}


@pytest.mark.parametrize(
    ("model_type", "message"),
    [
        ("openai-gpt", "keeps nothing in transformers' cache"),
    ],
)
def test_a_refusal_gives_the_reason(model_type, message):
    verdict, reason = sweep.check(model_type)
    assert verdict == "refused" and message in reason


def test_a_state_starts_as_the_model_makes_it_and_weights_are_as_it_edits_them(tmp_path):
    """With keys this far below zero, a greatest key that started from zero would give 0 / 0."""
    model = sweep.build("rwkv", rescale_every=1)
    for block in model.rwkv.blocks:
        block.attention.key.weight.data *= 200
    sweep.save(model, tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    options = {"context": 8, "sampling": False, "target": "numpy", "precision": "f32"}
    with ml.compile_generator(tmp_path, **options) as ours:
        assert ours.decoder.growing, "its code for one token would mix the rows of a batch"
        for tokens in (TOKENS[:4], TOKENS[4:7]):
            ours.reset()
            wanted = sweep.uncached(theirs, tokens)
            np.testing.assert_allclose(ours.prefill(0, tokens), wanted, atol=2e-3)


def counting(layer, hidden):
    layer.calls = getattr(layer, "calls", 0) + 1


def remembering_the_first(layer, hidden):
    layer.first = layer.first if hasattr(layer, "first") else hidden[:, :, :5]


def keeping_zeros(layer, hidden):
    layer.table = layer.table if hasattr(layer, "table") else hidden.new_zeros(1, 7)


def decaying_a_weight(layer, hidden):
    next(layer.parameters()).mul_(0.9)


@pytest.mark.parametrize(
    ("model_type", "kind", "effect", "message"),
    [
        ("rwkv", RwkvFeedForward, counting, 'calls" changes its value or shape'),
        ("rwkv", RwkvFeedForward, decaying_a_weight, "changes a weight in every step"),
        ("recurrent_gemma", RecurrentGemmaMlp, remembering_the_first, "starts from no one number"),
        ("recurrent_gemma", RecurrentGemmaMlp, keeping_zeros, "no later step updates"),
    ],
)
def test_what_no_step_could_repeat_is_refused(
    tmp_path, monkeypatch, model_type, kind, effect, message
):
    def forward(layer, hidden, **options):
        with torch.no_grad():
            effect(layer, hidden)
        return plain(layer, hidden, **options)

    saved(tmp_path, model_type)
    plain = kind.forward
    monkeypatch.setattr(kind, "forward", forward)
    with pytest.raises(ml.Error, match=message):
        CausalModel.read(tmp_path, None)
