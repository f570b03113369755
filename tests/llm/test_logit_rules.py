"""A model's generation config, penalties, min-p and log-probabilities, against transformers."""

import json
from dataclasses import replace

import numpy as np
import pytest
import tiny_llama
import torch
import transformers

import meshloom as ml
from meshloom.llm.engine.choosing import choose
from meshloom.llm.generator import Generator
from meshloom.llm.logit_rules import LogitRules
from meshloom.llm.sampling import Sampling

PROMPT = [40, 69, 76, 76, 79]
COUNT = 24


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tiny_llama.save(tmp_path_factory.mktemp("llama"))
    settings = {"eos_token_id": tiny_llama.END_ID, "repetition_penalty": 1.8, "do_sample": True}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="module")
def theirs(llama):
    return transformers.AutoModelForCausalLM.from_pretrained(llama)


@pytest.fixture(scope="module")
def ours(llama):
    with ml.compile_generator(llama, context=80, slots=2, scoring=True, target="cpu") as model:
        yield model


def configured(model, **settings):
    ends = tuple(settings.get("eos_token_id", ()))
    decoder = replace(model.decoder, generation=json.dumps(settings), stop_tokens=ends)
    return Generator(model.step, decoder, model.tokenizer)


def greedy(model, prompt=PROMPT, **settings):
    options = {"max_new_tokens": COUNT, "do_sample": False, "repetition_penalty": 1.0} | settings
    return model.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()


def test_the_models_own_penalty_applies_and_greedy_stays_the_default(ours, theirs):
    plain, penalised = greedy(theirs), greedy(theirs, repetition_penalty=1.8)
    assert list(ours.generate(PROMPT, COUNT)) == penalised != plain
    assert [p.token for p in ours.stream(PROMPT, COUNT, repetition_penalty=1)] == plain


def test_without_a_generation_config_the_settings_are_those_of_the_config(tmp_path):
    folder = tiny_llama.save(tmp_path, num_hidden_layers=1)
    (folder / "generation_config.json").unlink()
    plain, _ = tiny_llama.reference(folder, PROMPT, 8)
    config = json.loads((folder / "config.json").read_text())
    config |= {"repetition_penalty": 1.8, "suppress_tokens": plain[:1]}
    (folder / "config.json").write_text(json.dumps(config))
    with ml.compile_generator(folder, context=16, target="numpy") as model:
        assert (
            list(model.generate(PROMPT, 8)) == tiny_llama.reference(folder, PROMPT, 8)[0] != plain
        )


@pytest.mark.parametrize(
    "settings",
    [
        lambda t: {"no_repeat_ngram_size": 1},
        lambda t: {"no_repeat_ngram_size": 2, "sequence_bias": [[[5], 30.0], [[5, 6], 40.0]]},
        lambda t: {"bad_words_ids": [[t[5]], t[1:3]]},
        lambda t: {"suppress_tokens": [t[2], 9999]},
        lambda t: {"begin_suppress_tokens": [t[0], t[3]]},
        lambda t: {"forced_eos_token_id": 7},
        lambda t: {"forced_bos_token_id": 7, "begin_suppress_tokens": t[:9]},
        lambda t: {"eos_token_id": t[1:4], "min_new_tokens": 3},
        lambda t: {"eos_token_id": t[1:4], "min_length": 4},
    ],
)
def test_each_setting_gives_transformers_tokens(ours, theirs, settings):
    changed = False
    for prompt in PROMPT, PROMPT[:1]:
        given = settings(plain := greedy(theirs, prompt))
        wanted = greedy(theirs, prompt, **given)
        assert list(configured(ours, **given).generate(prompt, COUNT)) == wanted
        changed |= wanted != plain[: len(wanted)]
    assert changed


def test_the_models_stop_strings_end_the_text(ours):
    pieces = list(configured(ours).stream(PROMPT, COUNT))
    stop = next(piece for piece in pieces[3:] if piece.text.isascii() and len(piece.text) == 1)
    stopped = list(configured(ours, stop_strings=[stop.text]).generate(PROMPT, COUNT))
    assert stopped[-1] == stop.token and len(stopped) < COUNT


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"guidance_scale": 2.0}, "guidance_scale = 2.0, which is not supported"),
        ({"bad_words_ids": [[999]]}, "cannot have bad_words_ids"),
        ({"repetition_penalty": "high"}, "cannot have repetition_penalty"),
    ],
)
def test_other_settings_are_refused(ours, settings, message):
    with pytest.raises(ml.Error, match=message):
        configured(ours, **settings).stream(PROMPT)


def test_presence_and_frequency_count_only_new_tokens():
    rules = LogitRules().changed(presence_penalty=1, frequency_penalty=0.25)
    assert rules.apply(np.zeros(4), [0], [1, 2, 2], 9, ()).tolist() == [0, -1.25, -1.5, 0]
    with pytest.raises(ml.Error, match="repetition_penalty must be a number above 0"):
        rules.changed(repetition_penalty=0)


@pytest.mark.parametrize("limits", [{}, {"top_k": 5}, {"top_k": 40, "top_p": 0.7}])
def test_the_host_samples_what_the_workers_do(ours, limits):
    def tokens(**more):
        options = {"temperature": 2, "seed": [3, 1 << 40], **limits, **more}
        return [p.token for p in configured(ours).stream([PROMPT, PROMPT[:2]], 12, **options)]

    assert tokens(logprobs=True) == tokens()


def test_min_p_keeps_the_tokens_that_transformers_does():
    scores = np.linspace(0, 4, 12, dtype=np.float32)
    kept = transformers.MinPLogitsWarper(0.4)(None, torch.tensor(scores[None]) / 2).isfinite()
    drawn = {choose(scores, Sampling.of(2, min_p=0.4), 1, seed) for seed in range(200)}
    assert drawn == {*kept[0].nonzero().flatten().tolist()} and 1 < len(drawn) < 12


def test_log_probabilities_are_transformers(ours, theirs):
    prompt = np.random.default_rng(0).integers(256, size=70).tolist()
    pieces = list(ours.stream(prompt, 4, logprobs=True))
    ids = torch.tensor([*prompt, *(piece.token for piece in pieces)])
    wanted = theirs(ids[None]).logits[0].log_softmax(-1).gather(1, ids[1:, None])[:, 0].detach()
    found = [*ours.logprobs(prompt), *(piece.logprob for piece in pieces)]
    np.testing.assert_allclose(found, wanted, atol=1e-4)


def test_a_paused_stream_notices_a_call_when_the_host_chooses(ours):
    next(stream := ours.stream(PROMPT, 4))
    ours.program(np.array([[1]]), np.array([[0]]))
    with pytest.raises(ml.Error, match="while this stream was paused"):
        next(stream)
