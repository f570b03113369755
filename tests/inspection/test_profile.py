"""Profiles: their sums, their table and their trace."""

import io
import json
from dataclasses import replace

import pytest
import torch
from graphs import Graph, N
from rich.console import Console

import meshloom as ml
from meshloom.core.executable import Launch
from meshloom.inspection.profile import Entry, Profile
from meshloom.runtime.session.session import ProgramSession
from meshloom.runtime.targets.peak_rates import Limits

LIMITS = Limits(copy_rate=1000, multiply_rate=100)
ODD = "[bold]x[/]\x1b[2J"


def step(name, *modules, seconds=1.0, share=0.5):
    return Entry(name, "kernel", modules, 1, seconds, 10, 20, share)


PROFILE = Profile(
    [
        step("lookup", ODD),
        step("linear", "layers.0", "layers.0.mlp.fc1", "layers.0.mlp.fc2", share=1.0),
        step(
            "linear", "layers.11", "layers.11.mlp.fc1", "layers.11.mlp.fc2", seconds=3.0, share=0.2
        ),
        step("linear", "layers.11.out", seconds=2.0),
    ],
    LIMITS,
)


def test_a_profile_holds_each_step_against_the_tighter_limit(monkeypatch):
    g = Graph(n=3)
    y = g.linear(g.input("x", N, 8), g.weight("w", 4, 8))
    options = {"weights": g.weights, "target": "numpy", "shard": {"w": "S[1]"}}
    with ml.compile(g.module(y), mesh=ml.Mesh(tp=2), **options) as program:
        executable = program.session.executable
        launch, collective = executable.steps
        assert isinstance(launch, Launch)
        kernel = replace(launch.kernel, bytes=100 * N, flops=20 * N)
        steps = Launch(kernel, launch.tensors, ("fc",)), collective, launch
        monkeypatch.setattr(program.session, "executable", replace(executable, steps=steps))
        monkeypatch.setattr(ProgramSession, "time_steps", lambda *_: [2.0, 0.192, None])
        monkeypatch.setattr("meshloom.inspection.profile.measure_limits", lambda *_: LIMITS)
        profile = program.profile(x=g.inputs["x"])
    assert profile.steps == [
        Entry(kernel.name, "kernel", ("fc",), 1, 2.0, 300, 60, 0.3),
        Entry("all_reduce over tp", "collective", ("fc",), 1, 0.192, 96, 0, 0.5),
    ]


def test_repeated_layers_fold_and_the_slowest_comes_first():
    modules = "layers.*", "layers.*.mlp.fc1", "layers.*.mlp.fc2"
    assert PROFILE.folded[0] == Entry("linear", "kernel", modules, 2, 4.0, 20, 40, 0.4)
    assert PROFILE.folded[1:] == [PROFILE.steps[3], PROFILE.steps[0]]
    assert (PROFILE.total.count, PROFILE.total.seconds) == (4, 7.0)


def test_the_table_shows_a_models_names_as_text():
    Console(file=(output := io.StringIO()), width=100).print(PROFILE)
    assert "layers.*.mlp.{fc1, fc2}" in output.getvalue()
    assert r"[bold]x[/]\x1b[2J" in output.getvalue()
    assert "57.1%" in output.getvalue()


def test_the_trace_lays_the_steps_end_to_end(tmp_path):
    PROFILE.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [(e["ts"] / 1e6, e["dur"] / 1e6) for e in events] == [(0, 1), (1, 1), (2, 3), (5, 2)]
    assert events[0]["args"]["modules"] == [ODD]
    with pytest.raises(ml.Error, match="cannot write"):
        PROFILE.save_trace(tmp_path)


@pytest.mark.gpu
def test_a_gpu_is_profiled_inside_its_graph(recwarn):
    model, x = torch.nn.Linear(512, 512), torch.ones(64, 512)
    with ml.compile(model, (x,), target="cuda", precision="bf16") as program:
        profile = program.profile(x.cuda())
    assert len(profile.steps) == program.report.launches
    assert not any("CUPTI" in str(warning.message) for warning in recwarn)
