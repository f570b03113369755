"""The benchmark runs, and notices a wrong answer. Its times are not judged here."""

import importlib
import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

FLAGS = ["--tiny", "--no-compile", "--runs", "1", "--precision", "bf16", "--json"]


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    importlib.import_module("run")._measure.cache_clear()
    return importlib.import_module


def test_each_kind_of_row_gives_its_targets_figures(module, monkeypatch, capsys):
    # A new process would spend longer on its imports than this whole test takes.
    monkeypatch.setattr(module("starting"), "_in_new_process", lambda job: job())
    rows = ["prefill-8b", "encoder", "*-135m", "layers"]
    assert module("run").main([*FLAGS, *rows]) == 0
    report = json.loads(capsys.readouterr().out)
    assert 0 < report["rows"]["decode-135m"]["meshloom"]["error"] < 0.05
    assert [(each["row"], each["figure"]) for each in report["targets"]] == [
        (target.row, target.figure)
        for target in module("goals").TARGETS
        if target.row in report["rows"] and target.figure != "over torch.compile"
    ]
    assert {target.row for target in module("goals").TARGETS} <= module("run").ROWS.keys()


def test_a_cache_that_lacks_a_token_fails_the_run(module, monkeypatch, capsys):
    systems = module("systems").SYSTEMS
    right = systems["meshloom"]

    def forgetful(model, work, settings):
        return right(model, replace(work, history=work.history[:, :-1]), settings)

    monkeypatch.setitem(systems, "meshloom", forgetful)
    assert module("run").main([*FLAGS, "batch-1b"]) == 1
    assert json.loads(capsys.readouterr().out)["wrong"] == ["batch-1b"]


def test_a_row_that_fails_loses_no_other(module, monkeypatch, capsys):
    rows = {"broken": lambda _: 1 / 0, "sound": lambda _: {"meshloom": {"ms": 1.0}}}
    monkeypatch.setattr(module("run"), "ROWS", rows)
    assert module("run").main(FLAGS) == 1
    report = json.loads(capsys.readouterr().out)
    assert list(report["rows"]) == ["sound"] and "ZeroDivisionError" in report["failed"]["broken"]


def test_the_planning_benchmark_prints_its_plan(module, capsys):
    module("planning").main(["--layers", "1"])
    assert "'all_reduce': " in capsys.readouterr().out


def test_the_memory_benchmark_sees_the_arena_that_the_report_gives(module, capsys):
    module("memory").main(["--tiny", "--json", "layers-2"])
    (row,) = json.loads(capsys.readouterr().out).values()
    assert 0 < row["live"] <= row["arena"] <= 1.1 * row["live"]
    assert row["first_call"] - row["later_call"] >= row["arena"] and row["eager"] > 0


def test_a_sample_of_opinfo_passes_or_is_refused(module, tmp_path):
    passed = ["atan2", "cummin", "index_reduce.mean", "nn.functional.group_norm", "take", "unfold"]
    refused, record = ["lgamma", "nonzero"], tmp_path / "record"
    for names in (passed[:1], passed + refused):
        assert not module("opinfo").main([*names, "--limit", "4", "--record", str(record)])
    found = [(r["name"], r["verdict"]) for r in map(json.loads, record.read_text().splitlines())]
    assert sorted(found) == sorted(
        [(n, "passed") for n in passed] + [(n, "refused") for n in refused]
    )


def test_opinfo_checks_gradients_and_notices_a_wrong_one(module, monkeypatch, capsys):
    from meshloom.passes.autodiff.rules import RULES

    monkeypatch.setitem(RULES, "tanh", RULES["sigmoid"])
    assert module("opinfo").main(["tanh", "index_fill", "--gradients", "--limit", "2"])
    printed = capsys.readouterr().out
    assert "tanh: wrong" in printed and "index_fill: passed" in printed


def test_opinfo_notices_a_wrong_rule(module, monkeypatch, capsys):
    from meshloom.frontends.pytorch import table

    monkeypatch.setitem(table._RULES, "aten.sinh", table._RULES["aten.cosh"])
    assert module("opinfo").main(["sinh"])
    assert "sinh: wrong" in capsys.readouterr().out


def test_a_sample_of_onnx_node_cases_passes_or_is_refused(module):
    cases = module("onnx_cases")
    kinds = Counter(cases.run_case(case, target="cpu").kind for case in cases.load_cases()[::16])
    assert kinds.keys() == {"passed", "refused"} and kinds["passed"] > 2 * kinds["refused"]


def test_the_onnx_cases_notice_a_wrong_result(module):
    cases = module("onnx_cases")
    by_name = {case.name: case for case in cases.load_cases()}
    swapped = replace(by_name["test_add"], model=by_name["test_sub"].model)
    assert cases.run_case(swapped, target="cpu").kind == "wrong"


def test_the_benchmark_of_calls_has_each_session(module, capsys):
    module("calls").main(["--runs", "3"])
    names = [line.partition(":")[0] for line in capsys.readouterr().out.splitlines()]
    assert names[1:] == ["thread, tp=1", "thread, tp=2", "process, tp=1", "process, tp=2"]
