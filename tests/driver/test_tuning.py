"""The search keeps what was fastest, and later compilations take it."""

import pytest
import tiny_llama
from graphs import Graph, N, check

import meshloom as ml
from meshloom.core.errors import ExecutionError
from meshloom.driver.options import CompileOptions
from meshloom.llm.language_model import LanguageModel
from meshloom.llm.step_options import StepOptions
from meshloom.runtime.session.session import ProgramSession


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MESHLOOM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def timed(monkeypatch):
    """In place of a clock: a kernel of 8 warps takes 0.5 if it streams, and 0.99 if it does not."""
    executables = []

    def time_steps(session, inputs):
        executables.append(session.executable)
        kernels = [step.kernel for step in session.executable.steps]
        return [
            1.0 if k.warps != 8 else 0.5 if "evict_first" in k.source else 0.99 for k in kernels
        ]

    monkeypatch.setattr(ProgramSession, "time_steps", time_steps)
    return executables


def sources(rows=1, **options):
    g = Graph(n=rows)
    y = g.linear(g.input("x", N, 4096), g.weight("w", 16, 4096))
    report = check(g, g.softmax(y, axis=0), target="interpret", **options)
    return [kernel.source for kernel in report.kernels]


def test_a_clear_gain_is_kept_for_the_bucket_that_was_timed(timed):
    default, tuned = sources(), sources(tune=True)
    changed = [new for old, new in zip(default, tuned, strict=True) if old != new]
    assert len(changed) == 1 and "evict_first" in changed[0]
    rounds = len(timed)
    assert sources() == sources(rows=3) == sources(tune=True) == tuned
    assert len(timed) == rounds


def test_the_interpreters_times_are_not_taken_for_a_cards(timed):
    sources(tune=True)
    assert CompileOptions(target="interpret").code().tuned
    assert not CompileOptions(target="cuda", arch="sm_90").code().tuned


def test_without_a_cache_the_gain_lasts_one_compilation(timed, monkeypatch):
    monkeypatch.setenv("MESHLOOM_CACHE_DIR", "off")
    default = sources()
    assert sources(tune=True) != default == sources()


@pytest.mark.parametrize("text", ["", "[1]", '{"a": "b"}', '{"a": 1e999}', "\0"])
def test_a_damaged_record_is_forgotten(timed, cache, text):
    default, _ = sources(), sources(tune=True)
    (record,) = cache.glob("tuned-*.json")
    record.write_text(text)
    assert sources() == default


def test_a_tiling_that_fails_is_passed_over(monkeypatch):
    def time_steps(session, inputs):
        if any(
            step.kernel.warps == 8
            for step in session.executable.steps
            if "fma" in step.kernel.source
        ):
            raise ExecutionError("out of resources")
        return [1.0] * len(session.executable.steps)

    default = sources()
    monkeypatch.setattr(ProgramSession, "time_steps", time_steps)
    with pytest.warns(UserWarning, match="skips round .* out of resources"):
        assert sources(tune=True) == default


def test_a_search_needs_examples():
    g = Graph()
    with pytest.raises(ml.Error, match="needs example inputs"):
        ml.compile(g.module(g.exp(g.input("x", 4))), target="cpu", tune=True)


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.slow_on_mock
def test_a_model_that_is_tuned_by_the_clock_gives_the_same_tokens(tmp_path, target):
    folder, prompt = tiny_llama.save(tmp_path / "model"), [40, 69, 76, 76, 79]
    stages = set()
    model = LanguageModel(str(folder), lambda stage, *_: stages.add(stage))
    with model.compile(StepOptions(64), CompileOptions(target=target, tune=True)) as generator:
        assert list(generator.generate(prompt, 6)) == tiny_llama.reference(folder, prompt, 6)[0]
    assert "tuning" in stages
