"""The CPU benchmark runs, judges fairly, and notices a wrong answer. Times are not judged here."""

import importlib
import itertools
from functools import partial
from pathlib import Path

import families
import pytest
import torch

import meshloom as ml

ROOT = Path(__file__).parents[1]


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


@pytest.fixture
def run(module, tmp_path_factory, capsys):
    """Gives the exit status, and the lines of the output."""
    flags = ["--tiny", "--rounds", "1", "--threads", str(torch.get_num_threads())]
    flags += ["--cache", str(tmp_path_factory.getbasetemp() / "benchmarks"), "--peers", "eager"]

    def run(*arguments):
        return module("run_cpu").main([*flags, *arguments]), capsys.readouterr().out.splitlines()

    return run


def test_each_kind_of_row_is_timed_beside_its_peer(run):
    status, (_, _, *lines) = run("call", "index-add", "conv/depthwise", "gpt2", "llama-1b/f32")
    assert status == 0
    assert [line[:30].strip() for line in lines] == [
        *("call", "ops/index-add", "conv/depthwise", "families/gpt2"),
        *("llama-1b/f32 prefill", "llama-1b/f32 decode"),
    ]
    assert all("eager" in line for line in lines[:4])
    assert all("transformers" in line and "without llama.cpp" in line for line in lines[4:])
    assert "GB/s" in lines[-1]


def test_experts_are_timed_beside_a_dense_layer(run):
    status, (*_, line) = run("experts")
    assert status == 0 and line.startswith("experts") and "dense" in line


def test_random_graphs_are_listed_with_the_worst_first(module, capsys):
    flags = ["reduction", "--seeds", "3", "--worst", "2", "--rounds", "1", "--milliseconds", "0"]
    assert module("variants").main(flags) == 0
    ratios = [float(line.split()[6][:-1]) for line in capsys.readouterr().out.splitlines()[1:]]
    assert len(ratios) == 2 and ratios == sorted(ratios)


def test_a_profile_follows_the_prefill_and_the_decode_step(run):
    status, lines = run("llama-1b/f32", "--peers", "none", "--profile")
    assert status == 0 and sum("total" in line for line in lines) == 2


def test_every_model_family_has_a_row(module):
    assert module("cpu.networks").FAMILIES.keys() > families.FAMILIES.keys()


def test_a_wrong_answer_fails_its_row_and_spares_the_others(run, monkeypatch):
    compile, wrong = ml.compile, iter([torch.nn.Softmax(0)])
    monkeypatch.setattr(ml, "compile", lambda m, *a, **k: compile(next(wrong, m), *a, **k))
    status, (*_, softmax, swiglu) = run("softmax", "swiglu")
    assert status == 1
    assert softmax.startswith("ops/softmax FAILED: the relative error") and "eager" in swiglu


def test_a_cache_that_lacks_tokens_fails_the_row(run, monkeypatch):
    prefill = ml.Generator.prefill
    monkeypatch.setattr(ml.Generator, "prefill", lambda it, slot, ids: prefill(it, slot, ids[1:]))
    status, lines = run("llama-1b/f32")
    assert status == 1 and "FAILED: the relative error" in lines[-1]


def test_a_peer_that_is_not_installed_is_named(run, module, monkeypatch):
    monkeypatch.setitem(module("cpu.options").PEERS, "torch.compile", ("no_such_module",))
    status, lines = run("softmax", "--peers", "eager,torch.compile")
    assert status == 0 and lines[0].startswith("torch.compile is not installed")
    assert lines[-1].endswith("without torch.compile")


@pytest.mark.parametrize(
    ("peers", "expected"),
    [
        ({"a": 3, "b": 1.5}, "b 1.5 s 1.50x 1.20x met"),
        ({"a": 3, "b": 1.1}, "b 1.1 s 1.10x 1.20x MISSED"),
        ({"a": 3}, "a 3 s 3.00x 1.20x not judged"),
        ({"a": 1.1}, "a 1.1 s 1.10x 1.20x MISSED"),
    ],
)
def test_a_target_is_met_only_against_the_fastest_of_all_its_peers(module, peers, expected):
    results = module("cpu.results")
    result = results.Result({"meshloom": 1, **peers}, results.Target(1.2, ("a", "b")), error=0)
    assert " ".join(result.line("row", judged=True).split()).startswith(f"row 1 s {expected}")


def test_systems_take_turns_and_keep_their_best(module):
    clock = partial(next, itertools.count(10, -1))
    assert module("cpu.timing").best_turns({"a": clock, "b": clock}, 3) == {"a": 6, "b": 5}
