"""What the engine asks of the driver on the `cuda` target, and when a row keeps its bits."""

from collections import Counter

import numpy as np
import pytest
import tiny_llama
import triton

import meshloom as ml

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("engine on a GPU")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 16}
    sizes |= {"num_hidden_layers": 1, "intermediate_size": 16}
    return tiny_llama.save(tmp_path_factory.mktemp("llama"), **sizes)


@pytest.fixture(scope="module")
def model(folder):
    with ml.compile_generator(folder, slots=3, context=32, sampling=False, target="cuda") as made:
        yield made


def test_a_decode_step_is_one_replay(folder, model, mock_driver):
    prompt, count = [5, 6, 7], 8
    for _ in range(2):
        mock_driver.events.clear()
        assert list(model.generate(prompt, count)) == tiny_llama.reference(folder, prompt, count)[0]
    asked = Counter(event[0] for event in mock_driver.events)
    # The prefill is captured at this, its second call.
    assert (asked["replay"], asked["capture"]) == (1 + count, 1)
    last = max(n for n, event in enumerate(mock_driver.events) if event[0] == "capture")
    assert "launch" not in {event[0] for event in mock_driver.events[last:]}


def test_a_new_prompt_length_or_batch_compiles_nothing(model, monkeypatch):
    list(model.generate([5, 6, 7], 1))
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **by: compiled.append(by))
    for prompts in ([[1] * 17], [[2], [3, 4]], [[5] * 4, [6] * 2, [7] * 18]):
        assert len(list(model.stream(prompts, 2))) == 2 * len(prompts)
    assert not compiled


def test_a_row_has_the_same_bits_in_all_batches_that_take_the_same_launches(model):
    found = []
    for step in ({0: 9, 1: 8}, {2: 3, 1: 4, 0: 9}):
        model.reset()
        for slot, prompt in enumerate(([5, 6, 7], [1] * 17, [2])):
            model.prefill(slot, prompt)
        found.append(model.decode(step)[list(step).index(0)])
    model.reset()
    np.testing.assert_array_equal(*found)
