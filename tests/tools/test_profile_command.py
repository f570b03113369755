"""`meshloom profile`."""

import json

import pytest
import tiny_llama

from meshloom.runtime.session.session import ProgramSession
from meshloom.runtime.targets.peak_rates import Limits
from meshloom.tools.meshloom import main


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    folder = tiny_llama.save(tmp_path_factory.mktemp("llama"), num_hidden_layers=1)
    return ["profile", str(folder), "--target", "cpu"]


def test_it_times_a_step_at_the_end_of_the_cache(command, tmp_path, capsys, monkeypatch):
    timed, time_steps, trace = [], ProgramSession.time_steps, tmp_path / "trace.json"
    monkeypatch.setattr(
        ProgramSession, "time_steps", lambda s, x: timed.append(x) or time_steps(s, x, 1)
    )
    monkeypatch.setattr("meshloom.inspection.profile.measure_limits", lambda *_: Limits(1e9, 1e9))
    assert main([*command, "--mesh", "tp=2", "--tokens", "3", "--json", "--trace", str(trace)]) == 0
    assert timed[0][1].tolist() == [125, 126, 127]
    steps = json.loads(capsys.readouterr().out)["steps"]
    collectives = [step for step in steps if step["kind"] == "collective"]
    assert [step["name"] for step in collectives] == ["all_reduce over tp"] * 3 + [
        "all_gather over tp"
    ]
    assert collectives[0]["bytes"] == 2 * 3 * tiny_llama.CONFIG["hidden_size"] * 4
    assert [event["args"] for event in json.loads(trace.read_text())["traceEvents"]] == steps


def test_more_tokens_than_the_cache_holds(command, capsys):
    assert main([*command, "--context", "8", "--tokens", "9"]) == 1
    assert "--tokens is 9, but the context holds 8" in capsys.readouterr().err
