"""The pool of pages, and how much memory a cache takes."""

import os
from pathlib import Path

import pytest
import tiny_llama

import meshloom as ml
from meshloom.driver.options import CompileOptions
from meshloom.llm.cache_size import tokens_at_hand
from meshloom.llm.engine.pages import PagePool
from meshloom.llm.language_model import LanguageModel
from meshloom.llm.step_options import StepOptions


def idle_pages(pool, *keys):
    pages = [pool.take() for _ in keys]
    for key, page in zip(keys, pages, strict=True):
        pool.publish(key, page)
        pool.release(page)
    return pages


def test_the_least_recently_used_prefix_goes_first_and_none_in_use():
    pool = PagePool(3, most_idle=3)
    a, b, c = idle_pages(pool, b"a", b"b", b"c")
    pool.release(pool.share(b"a"))
    assert pool.share(b"b") == pool.share(b"b") == b
    pool.release(b)
    assert [pool.take(), pool.take(), pool.available] == [c, a, 0]
    assert [pool.share(key) for key in (b"a", b"b", b"c")] == [None, b, None]


def test_idle_prefixes_stop_touching_new_memory():
    pool = PagePool(1000, most_idle=4)
    touched = {page for n in range(100) for page in idle_pages(pool, bytes([n]))}
    assert touched == set(range(5)) and pool.share(bytes([99])) is not None


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_the_cache_follows_the_memory_and_only_what_is_written_is_resident(tmp_path, monkeypatch):
    folder = tiny_llama.save(tmp_path, num_hidden_layers=1, max_position_embeddings=1 << 20)
    model, options = LanguageModel(str(folder)), CompileOptions(target="cpu")
    per_token = 2 * 3 * 16 * 4
    monkeypatch.setenv("MESHLOOM_DEVICE_MEMORY", "100MiB")
    assert model.longest_context(options) == 1 << 17
    assert tokens_at_hand(model.pretrained, options, 64, 1) * per_token == pytest.approx(
        50 << 20, rel=0.01
    )
    monkeypatch.setenv("MESHLOOM_DEVICE_MEMORY", "2GiB")
    with model.compile(StepOptions(slots=8), options) as generator:
        assert generator.context == 1 << 20
        assert generator.report.state_bytes[0] == pytest.approx(1 << 30, rel=0.01)
        assert list(generator.generate([5, 6], 40)) == tiny_llama.reference(folder, [5, 6], 40)[0]
        before = resident()
        generator.step.session.reset()
        assert abs(resident() - before) < 1 << 20


def test_a_cache_holds_at_least_one_context():
    with pytest.raises(ml.Error, match="the cache's tokens must be an integer from 64"):
        StepOptions(context=64, cache_tokens=63)
