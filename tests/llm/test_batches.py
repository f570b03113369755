"""Batches of prompts, and the slots of the cache beneath them, against transformers."""

import math
import runpy
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import tiny_llama
import torch
import transformers
from safetensors.torch import load_file, save_file

import meshloom as ml
from meshloom.runtime.execute.loop import STEPS_AHEAD

pytestmark = pytest.mark.xdist_group("batches")

CONTEXT = 24
PROMPTS = ["Hello", "A", "The longest one", "Hi you", "é"]
DAMAGED = tiny_llama.END_ID
"""Its embedding is NaN."""

encode = tiny_llama.tokenizer().encode


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tiny_llama.save(tmp_path_factory.mktemp("llama"), tie_word_embeddings=False)
    weights = load_file(file := folder / "model.safetensors")
    weights["model.embed_tokens.weight"][DAMAGED] = math.nan
    save_file(weights, file)
    return folder


@pytest.fixture(scope="module")
def compiled(folder):
    options = {"mesh": ml.Mesh(tp=2), "target": "cpu"}
    with ml.compile_generator(folder, slots=3, context=CONTEXT, **options) as generator:
        yield generator


@pytest.fixture
def model(compiled):
    compiled.reset()
    return compiled


@cache
def peer(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def logits_after(folder, tokens):
    return peer(folder)(torch.tensor([tokens])).logits[0, -1].numpy()


def greedy(folder, prompt, count):
    tokens = encode(prompt)
    while len(tokens) < len(encode(prompt)) + count and tokens[-1] != tiny_llama.END_ID:
        tokens.append(int(logits_after(folder, tokens).argmax()))
    return tokens[len(encode(prompt)) :]


def tokens_of(pieces):
    found = {}
    for piece in pieces:
        found.setdefault(piece.prompt, []).append(piece.token)
    return [found[number] for number in sorted(found)]


def test_slots_are_filled_stepped_and_reset_one_by_one(folder, model, monkeypatch):
    monkeypatch.setattr("meshloom.llm.engine.runner.PREFILL_CHUNK", 4)
    held = {slot: [] for slot in range(3)}

    def check(slot, tokens, logits):
        held[slot] += tokens
        np.testing.assert_allclose(logits, logits_after(folder, held[slot]), atol=5e-5)

    def decode(tokens):
        for (slot, token), row in zip(tokens.items(), model.decode(tokens), strict=True):
            check(slot, [token], row)

    check(2, encode("The longest"), model.prefill(2, encode("The longest")))
    check(0, [5], model.prefill(0, np.array([5])))
    decode({2: 7, 0: 9})
    decode({1: 3})
    model.reset(2)
    held[2] = []
    check(2, [8, 9], model.prefill(2, [8, 9]))
    check(0, [1, 2, 3, 4], model.prefill(0, torch.tensor([1, 2, 3, 4])))
    decode({0: 11, 1: 12, 2: np.int64(13)})
    assert model.lengths == (7, 2, 3) and model.decode({}).shape == (0, model.vocabulary)


@pytest.mark.parametrize("ahead", [0, 3])
def test_prompts_of_unequal_length_take_turns_in_the_slots(folder, model, monkeypatch, ahead):
    monkeypatch.setitem(STEPS_AHEAD, "cpu", ahead)
    whole = [greedy(folder, prompt, 8) for prompt in PROMPTS]
    ends = whole[0][1], whole[2][4]
    lengths = [next((n + 1 for n, t in enumerate(own) if t in ends), 8) for own in whole]
    assert len(set(lengths)) > 2
    pieces = list(model.stream(PROMPTS, 8, stop_tokens=ends))
    assert tokens_of(pieces) == [own[:n] for own, n in zip(whole, lengths, strict=True)]
    assert [piece.prompt for piece in pieces[:3]] == [0, 1, 2]
    for number, tokens in enumerate(tokens_of(pieces)):
        own = [piece for piece in pieces if piece.prompt == number]
        assert "".join(piece.text for piece in own) == model.tokenizer.decode(tokens)
        last = "stop" if tokens[-1] in (*ends, tiny_llama.END_ID) else "length"
        assert [piece.finish for piece in own] == [None] * (len(own) - 1) + [last]


def test_a_stream_leaves_filled_slots_alone(folder, model):
    model.prefill(0, [4, 5, 6])
    paused = model.stream(PROMPTS, 1)
    assert [next(paused).token for _ in range(2)] == [greedy(folder, p, 1)[0] for p in PROMPTS[:2]]
    expected = logits_after(folder, [4, 5, 6, 7])
    np.testing.assert_allclose(model.decode({0: 7})[0], expected, atol=5e-5)
    with pytest.raises(ml.Error, match="paused"):
        next(paused)
    model.decode({1: 1, 2: 2})
    with pytest.raises(ml.Error, match="no slot is empty"):
        next(model.stream("a"))


def test_a_full_context_ends_one_prompt_and_is_an_error_after_the_others(folder, model):
    prompts, pieces = ["a" * (CONTEXT - 1), "Hello"], []
    with pytest.raises(ml.Error, match="prompt 0 stopped after 2 of 4 new tokens"):
        pieces.extend(model.stream(prompts, 4))
    assert tokens_of(pieces) == [greedy(folder, prompts[0], 2), greedy(folder, "Hello", 4)]
    assert [piece.finish for piece in model.stream(prompts[0])] == [None, "length"]


def test_a_conversation_goes_through_the_template(folder, model):
    messages = [{"role": "user", "content": "a"}]
    expected = [greedy(folder, "[user]a[assistant]", 3)]
    assert tokens_of(model.stream(messages, 3)) == expected
    assert tokens_of(model.stream(["a", messages], 3, chat=True)) == expected * 2


def test_a_stop_text_ends_a_stream_and_is_left_out(model):
    text = "".join(piece.text for piece in model.stream("Hello", 12))
    at = next(n for n in range(1, len(text)) if text[n].isascii() and text[n] not in text[:n])
    pieces = list(model.stream("Hello", 12, stop=text[at]))
    assert ("".join(piece.text for piece in pieces), pieces[-1].finish) == (text[:at], "stop")


def test_a_prompt_samples_the_same_alone_as_in_a_batch(model):
    options = {"temperature": 3, "top_k": 40, "top_p": 0.9}
    batch = tokens_of(model.stream(PROMPTS[:4], 4, seed=[1, 2, 3, 4], **options))
    alone = [model.generate(encode(PROMPTS[n]), 4, seed=n + 1, **options) for n in range(4)]
    assert batch == list(map(list, alone))
    fresh, fresher = tokens_of(model.stream(["A", "A"], 12, temperature=50))
    assert fresh != fresher


def test_a_prompt_has_the_same_bits_alone_as_in_a_batch_in_bf16(tmp_path):
    folder = tiny_llama.save(tmp_path, max_position_embeddings=256, eos_token_id=None)
    options = {"context": 192, "precision": "bf16", "target": "cpu", "sampling": False}
    tokens, found = np.random.default_rng(0).integers(256, size=160).tolist(), []
    for slots in 1, 4:
        with ml.compile_generator(folder, slots=slots, **options) as model:
            for slot in range(slots):
                model.prefill(slot, tokens[: 5 + 7 * slot])
            steps = (dict.fromkeys(reversed(range(slots)), token) for token in tokens[5:])
            found.append([model.decode(step)[-1] for step in steps])
    np.testing.assert_array_equal(*found)


@pytest.mark.parametrize("limit", [{"top_k": 1}, {"top_p": 1e-6}], ids=str)
def test_the_tightest_limit_is_greedy(folder, model, limit):
    pieces = model.stream(PROMPTS[:2], 3, temperature=9, **limit)
    assert tokens_of(pieces) == [greedy(folder, prompt, 3) for prompt in PROMPTS[:2]]


def test_values_that_are_not_finite_reach_no_other_slot_and_no_later_prompt(folder, model):
    assert np.isnan(model.prefill(1, [5, 6, 7, DAMAGED, 8])).all()
    model.prefill(0, [3] * 9)
    assert np.isfinite(model.decode({0: 3, 1: 3})).all(1).tolist() == [True, False]
    model.reset(1)
    expected = [logits_after(folder, tokens) for tokens in ([3] * 11, [4])]
    np.testing.assert_allclose(model.decode({0: 3, 1: 4}), expected, atol=5e-5)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda m: m.prefill(3, [1]), "a slot must be an integer from 0 to 2"),
        (lambda m: m.prefill(1, "text"), "must be a list, not str"),
        (lambda m: m.prefill(1, [1.5]), "no token's id"),
        (lambda m: m.prefill(0, [1] * CONTEXT), "holds 1 tokens.* no room for 24 more"),
        (lambda m: m.decode({0: 1, -1: 1}), "a slot must be"),
        (lambda m: m.decode({0: 257}), "outside the model's vocabulary"),
        (lambda m: m.decode([1]), "as {slot: token}"),
        (lambda m: m.stream([]), "no tokens"),
        (lambda m: m.stream(None), "must be a list"),
        (lambda m: m.stream("a", -1), "max_new_tokens must be"),
        (lambda m: m.stream("a", top_k=0), "top-k must be"),
        (lambda m: m.stream("a", top_p=math.nan), "top-p must be"),
        (lambda m: m.stream(["a", "b"], seed=[1]), "1 seeds for 2 prompts"),
        (lambda m: m.stream("a", stop=[""]), "not empty"),
        (lambda m: m.stream([{"text": "a"}]), "a conversation is a list of"),
        (lambda m: m.stream([1], chat=True), "not tokens"),
        (lambda m: ml.compile_generator(m), "save_pretrained"),
    ],
)
def test_misuse_changes_nothing(model, misuse, message):
    model.prefill(0, [1])
    with pytest.raises(ml.Error, match=message):
        misuse(model)
    assert model.lengths == (1, 0, 0)


def test_the_server_example_on_mixtral(tmp_path, monkeypatch, capsys):
    folder = tiny_llama.save(tmp_path, "mixtral", num_local_experts=12, num_hidden_layers=1)
    monkeypatch.setattr(sys, "argv", ["serve.py", str(folder)])
    file = Path(__file__).parents[2] / "examples/serve.py"
    example = runpy.run_path(str(file), run_name="__main__")
    decode = example["model"].tokenizer.decode
    replies = [f"{p!r}: {decode(greedy(folder, p, 12))!r}" for _, p in example["REQUESTS"]]
    assert sorted(capsys.readouterr().out.split("\n")[:-1]) == sorted(replies)


@pytest.mark.parametrize("target", ["interpret", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.slow_on_mock
def test_triton_source_steps_several_slots(tmp_path, target):
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 16}
    folder = tiny_llama.save(tmp_path, num_hidden_layers=1, intermediate_size=16, **heads)
    with ml.compile_generator(folder, slots=3, context=8, sampling=False, target=target) as model:
        found = [model.prefill(2, [5, 6, 7]), *model.decode({1: 4}), *model.decode({2: 8, 1: 9})]
    expected = [logits_after(folder, t) for t in ([5, 6, 7], [4], [5, 6, 7, 8], [4, 9])]
    np.testing.assert_allclose(found, expected, atol=5e-5)
