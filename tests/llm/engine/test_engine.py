"""Requests in continuous batches on a paged cache: against transformers, and against themselves."""

import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny_llama
import torch
import transformers

import meshloom as ml
from meshloom.inspection.report import describe
from meshloom.llm.engine.requests import Request, Statistics
from meshloom.llm.sampling import Sampling
from meshloom.llm.step_inputs import ending_at
from meshloom.runtime.execute.loop import STEPS_AHEAD
from meshloom.runtime.execute.plan import Plan
from meshloom.runtime.weights.checkpoint import ArrayWeights

pytestmark = pytest.mark.xdist_group("engine")

CONTEXT, PAGES = 128, 10
TOKENS = np.random.default_rng(0).integers(256, size=200).tolist()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_llama.save(tmp_path_factory.mktemp("llama"), eos_token_id=None)


@pytest.fixture(scope="module")
def model(folder):
    sizes = {"context": CONTEXT, "slots": 4, "cache_tokens": 16 * PAGES}
    with ml.compile_generator(folder, scoring=True, target="cpu", **sizes) as generator:
        yield generator


@pytest.fixture
def engine(model):
    model.engine.runner.cache.clear()
    yield model.engine
    assert model.engine.is_idle and model.engine.statistics.used_pages == 0


def run(engine, *requests):
    """The events of each request."""
    events = {request: [] for request in requests}
    for request in requests:
        engine.add(request)
    while not engine.is_idle:
        for event in engine.step():
            events[event.request].append(event)
    return list(events.values())


def tokens_of(events):
    return [event.token for event in events]


def answer(events):
    return [(each.token, each.logprobs, each.prompt_logprobs, each.finish) for each in events]


def random_request(draw, longest):
    """Prompts are cut from a few texts, so that many start alike."""
    start = draw.choice([0, 0, 0, 50, 100])
    prompt = TOKENS[start : start + draw.randint(1, longest)] + TOKENS[-3:][: draw.randint(0, 3)]
    limits = draw.choice([{}, {"top_k": 20}, {"top_p": 0.9}, {"min_p": 0.05}])
    return Request(
        prompt,
        draw.randint(1, 30),
        Sampling.of(draw.choice([0, 0.8, 3]), **limits),
        seed=draw.randrange(1 << 40),
        frequency_penalty=draw.choice([None] * 5 + [0.5]),
        logprobs=draw.choice([None, None, 2]),
        prompt_logprobs=draw.choice([None] * 5 + [1]),
    )


def assert_same_in_a_crowd(engine, seed, count, longest, **settings):
    """Requests arrive and are cancelled at random. Gives the statistics of the crowd alone."""
    draw, alone = random.Random(seed), {}
    for request in (replace(random_request(draw, longest), **settings) for _ in range(count)):
        engine.runner.cache.clear()
        alone[request] = answer(*run(engine, request))
    arriving, events, cancelled = list(alone), {request: [] for request in alone}, set()
    before = engine.statistics
    while arriving or not engine.is_idle:
        while arriving and draw.random() < 0.3:
            engine.add(arriving.pop())
        if draw.random() < 0.1 and (victim := draw.choice(list(alone))) not in arriving:
            engine.cancel(victim)
            cancelled.add(victim)
        for event in engine.step():
            assert event.request not in cancelled
            events[event.request].append(event)
    for request, wanted in alone.items():
        found = answer(events[request])
        assert found == (wanted[: len(found)] if request in cancelled else wanted)
    after = engine.statistics
    assert after.used_pages == 0
    return after.preemptions - before.preemptions, after.cached_tokens - before.cached_tokens


@pytest.mark.parametrize(("seed", "ahead"), [(0, 0), (1, 0), (2, 3)])
def test_a_request_has_the_same_bits_alone_as_in_a_crowd(engine, monkeypatch, seed, ahead):
    monkeypatch.setitem(STEPS_AHEAD, "cpu", ahead)
    preemptions, cached_tokens = assert_same_in_a_crowd(engine, seed, 20, 90)
    assert preemptions > 0 and cached_tokens > 0


DYNAMIC = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
LATENT = {"q_lora_rank": None, "kv_lora_rank": 8, "qk_rope_head_dim": 16, "qk_nope_head_dim": 8}
LATENT |= {"v_head_dim": 8, "num_key_value_heads": 9, "num_hidden_layers": 1}
WINDOW = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}


@pytest.mark.parametrize(
    ("model_type", "changes", "shares"),
    [
        ("gemma2", WINDOW, False),
        ("lfm2", {"layer_types": ["conv", "full_attention"], "head_dim": 8}, False),
        ("llama", {"rope_parameters": DYNAMIC, "max_position_embeddings": 24}, True),
        ("deepseek_v3", LATENT, True),
    ],
    ids=["a ring beside pages", "a state beside pages", "frequencies by the length", "latent keys"],
)
def test_other_caches_survive_a_crowd(tmp_path, monkeypatch, model_type, changes, shares):
    monkeypatch.setitem(STEPS_AHEAD, "cpu", 2)
    folder = tiny_llama.save(tmp_path, model_type, eos_token_id=None, **changes)
    sizes = {"context": 80, "slots": 3, "cache_tokens": 96}
    with ml.compile_generator(folder, sampling=False, target="cpu", **sizes) as model:
        prompts = [TOKENS[:20], TOKENS[:37], TOKENS[:36]]
        found = run(model.engine, *(Request(prompt, 20) for prompt in prompts))
        assert list(map(tokens_of, found)) == [
            tiny_llama.reference(folder, prompt, 20)[0] for prompt in prompts
        ]
        crowd = assert_same_in_a_crowd(model.engine, 0, 12, 45, prompt_logprobs=None)
    assert crowd[0] > 0 and (crowd[1] > 0) == shares


def test_log_probabilities_are_transformers(folder, engine):
    prompt = TOKENS[:70]
    (events,) = run(engine, Request(prompt, 4, logprobs=3, prompt_logprobs=3))
    ids = torch.tensor(prompt + tokens_of(events))
    with torch.no_grad():
        theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)(ids[None, :-1])
    wanted = theirs.logits[0].log_softmax(-1)
    found = [*events[0].prompt_logprobs, *(event.logprobs for event in events)]
    assert [each.chosen for each in found] == pytest.approx(
        wanted.gather(1, ids[1:, None])[:, 0].tolist(), abs=1e-4
    )
    top = np.array([each.top for each in found])
    np.testing.assert_allclose(top, np.stack(wanted.topk(3)[::-1], -1), atol=1e-4)
    assert [event.prompt_logprobs for event in events[1:]] == [None] * 3
    ((only,),) = run(engine, Request(prompt, 0, prompt_logprobs=3))
    assert (only.token, only.finish, only.prompt_logprobs) == (None, "length", found[:69])


def test_a_shared_prefix_is_computed_once(engine):
    samples = [Request(TOKENS[:100], 2, Sampling(1.0), seed) for seed in range(3)]
    assert [events[-1].cached_tokens for events in run(engine, *samples)] == [0, 96, 96]
    (first,) = run(engine, Request(TOKENS[:40], 30))
    assert first[0].cached_tokens == 32
    # An answer is a prefix too, and the last token of a prompt is always computed.
    (second,) = run(engine, Request(TOKENS[:40] + tokens_of(first)[:24], 6))
    assert (second[0].cached_tokens, tokens_of(second)) == (48, tokens_of(first)[24:])
    assert run(engine, Request([1, *TOKENS[1:40]], 1))[0][0].cached_tokens == 0


def test_loading_weights_or_states_empties_the_prefix_cache(model, engine):
    def cached_tokens():
        return run(engine, Request(TOKENS[:40], 1))[0][0].cached_tokens

    assert (cached_tokens(), cached_tokens()) == (0, 32)
    model.step.session.reload_weights(ArrayWeights({}), [])
    assert (cached_tokens(), cached_tokens()) == (0, 32)
    model.step.session.load_states(ArrayWeights({}))
    assert cached_tokens() == 0


def test_warming_up_runs_the_step_and_leaves_no_trace(model, engine):
    runs = model.step.session.runs
    engine.warm_up()
    assert model.step.session.runs > runs and engine.statistics == Statistics(pages=PAGES)


def test_a_long_prompt_holds_up_neither_a_running_request_nor_a_short_one(engine, monkeypatch):
    monkeypatch.setattr(engine, "_shared_chunk", 8)
    running, long, short = Request([1], 99), Request(TOKENS[:90], 1), Request([2, 3, 4], 1)
    engine.add(running)
    engine.step()
    engine.add(long)
    engine.add(short)
    steps = [[event.request for event in engine.step()] for _ in range(12)]
    assert steps == [[running, short], *[[running]] * 10, [running, long]]
    engine.cancel(running)


def test_a_prompt_of_several_chunks_overtakes_a_longer_one(engine, monkeypatch):
    monkeypatch.setattr(engine, "_shared_chunk", 8)
    long, short = Request(TOKENS[:90], 1), Request(TOKENS[100:120], 1)
    engine.add(long)
    engine.add(short)
    assert [[event.request for event in engine.step()] for _ in range(3)] == [[], [], [short]]
    engine.cancel(long)


def test_a_full_context_ends_a_request(engine):
    unlimited, cut = run(engine, Request(TOKENS[:126]), Request(TOKENS[:126], 9))
    assert [event.finish for event in unlimited] == [None, None, "length"]
    assert [event.finish for event in cut] == [None, None, "context"]


class Only:
    """A constraint that allows these tokens in turn, and then fails."""

    def __init__(self, *choices):
        self.choices, self.heard = choices, []

    def allowed(self):
        if len(self.heard) == len(self.choices):
            raise ml.Error("the grammar is lost")
        return np.isin(np.arange(257), self.choices[len(self.heard)])

    def accept(self, token):
        self.heard.append(token)


def test_settings_and_failures_are_each_requests_own(folder, engine):
    constraint, hot = Only([7], [8, 9], [10]), Sampling(5.0)
    plain, constrained, biased, lost, impossible, extreme = run(
        engine,
        Request(TOKENS[:5], 6),
        Request(TOKENS[:5], 6, hot, constraint=constraint, logit_bias={8: -100}, stop_tokens=[10]),
        Request(TOKENS[:5], 3, hot, logit_bias={33: 1000}),
        Request(TOKENS[:5], 6, constraint=Only([7])),
        Request(TOKENS[:5], 6, constraint=Only([])),
        Request(TOKENS[:5], 6, Sampling(1e-300, top_p=0.5), repetition_penalty=1e-300),
    )
    assert tokens_of(plain) == tiny_llama.reference(folder, TOKENS[:5], 6)[0]
    assert tokens_of(constrained) == constraint.heard == [7, 9, 10]
    assert (constrained[-1].finish, extreme[-1].finish) == ("stop", "length")
    assert tokens_of(biased) == [33] * 3
    assert [(e.token, e.finish) for e in lost] == [(7, None), (None, "error")]
    assert "grammar is lost" in str(lost[-1].error) and "every token" in str(impossible[0].error)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prompt": [1] * 129}, "the context holds 128"),
        ({"max_new_tokens": -1}, "max_new_tokens must be"),
        ({"logit_bias": {257: 1}}, "outside the model's vocabulary"),
        ({"logit_bias": {1: float("nan")}}, "finite numbers"),
        ({"logprobs": -1}, "the number of log-probabilities"),
        ({"seed": 1 << 63}, "the seed must be"),
    ],
)
def test_a_bad_request_is_refused_at_once(engine, settings, message):
    with pytest.raises(ml.Error, match=message):
        engine.add(Request(**{"prompt": [1]} | settings))


def test_the_cache_is_made_again_after_an_interrupt_or_a_call_from_outside(
    folder, model, engine, monkeypatch
):
    def interrupted(_):
        raise KeyboardInterrupt

    engine.add(Request(TOKENS[:40], 9))
    events = engine.step() + engine.step()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Plan, "start", interrupted)
        engine.step()
    events += engine.step() + engine.step()
    model.program(np.array([TOKENS[100:]]), np.arange(100)[None])
    while not engine.is_idle:
        events += engine.step()
    assert tokens_of(events) == tiny_llama.reference(folder, TOKENS[:40], 9)[0]


def test_slots_that_the_caller_fills_keep_their_pages(model, engine):
    model.prefill(1, TOKENS[:120])
    with pytest.raises(ml.Error, match="the cache is full"):
        model.prefill(2, TOKENS[:40])
    ((refused,),) = run(engine, Request(TOKENS[100:140], 1))
    assert "the cache is full" in str(refused.error) and model.lengths == (0, 120, 0, 0)
    model.reset()


def test_a_program_of_format_1_has_a_page_for_each_slot(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "head_dim": 4, "num_hidden_layers": 1}
    folder = tiny_llama.save(tmp_path, num_attention_heads=2, num_key_value_heads=1, **sizes)
    prompts = [[5, 6, 7, 8], [3], [5, 6, 9]]
    with ml.compile_generator(Path(__file__).parents[2] / "fixtures/format1_llama") as model:
        found = run(model.engine, *(Request(prompt, 6) for prompt in prompts))
    assert list(map(tokens_of, found)) == [tiny_llama.reference(folder, p, 6)[0] for p in prompts]
    assert [events[0].cached_tokens for events in found] == [0, 0, 2]


def test_attention_reads_the_pages_where_they_lie(model):
    inputs = ending_at(model.decoder, CONTEXT, 1)
    report = describe(model.step.session.executable, [each.shape for each in inputs], {})
    one_layers_keys = 3 * CONTEXT * 16 * 4
    assert report.arena_bytes[0] < one_layers_keys
