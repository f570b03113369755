"""What the `cuda` target asks of the driver, as a mock of it records."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import triton
from graphs import Graph, N, check

import meshloom as ml
from meshloom.core.errors import ExecutionError
from meshloom.runtime.targets import compiling, launching

pytestmark = pytest.mark.gpu

X = np.arange(40, dtype=np.float32)


def doubling(b):
    x, y = b.input("x", [40]), b.tensor([40])
    b.add(x, x, y)
    b.output(y, [40])
    return b


def test_a_call_is_launched_then_captured_then_replayed(build, mock_driver):
    session, seen = doubling(build("cuda")).open(), []
    for scale in (1, 2, 3):
        mock_driver.events.clear()
        np.testing.assert_array_equal(session.call([scale * X])[0], 2 * scale * X)
        seen.append([e for e in mock_driver.events if e[0] in ("launch", "capture", "replay")])
    launch = "launch", "add", 3, 128, 0, False
    assert seen == [[launch], [launch, ("capture", 1), ("replay", 1)], [("replay", 1)]]


def test_a_call_on_another_stream_is_ordered_after_the_last(build, mock_driver):
    session, x = doubling(build("cuda")).open(), torch.from_numpy(X).cuda()
    for _ in range(3):
        with torch.cuda.stream(torch.cuda.Stream()):
            (y,) = session.call_directly([x])
    with pytest.raises(RuntimeError, match="races"):
        y + 1
    torch.cuda.synchronize()
    assert y.tolist() == (2 * X).tolist()


def test_only_the_gpus_in_use_get_a_context(mock_driver, monkeypatch):
    monkeypatch.setenv("MOCK_GPUS", "90,90,90,80")
    monkeypatch.setattr(mock_driver, "contexts", set())
    g = Graph()
    module = g.module(g.relu(g.input("x", 40)))
    with ml.compile(module, target="cuda", devices=[3]) as program:
        for _ in range(3):
            np.testing.assert_array_equal(program(X), X)
    ml.compile(module, target="cuda").close()
    assert mock_driver.contexts == {0, 3}
    assert next(event for event in mock_driver.events if event[0] == "context") == ("context", 3)


def test_a_new_length_compiles_nothing(monkeypatch):
    g, compiled = Graph(), []
    y = g.softmax(g.linear(g.input("x", N, 32), g.weight("w", 32, 32)), axis=0)
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **given: compiled.append(given)
    )
    with ml.compile(g.module(y), weights=g.weights, target="cuda") as program:
        program(np.ones((100, 32), np.float32))
        assert compiled
        compiled.clear()
        for n in (112, 1, 16, 1030):
            np.testing.assert_allclose(program(np.ones((n, 32), np.float32)), 1 / n, rtol=1e-5)
    assert not compiled


def test_a_kernel_that_spills_gets_more_registers(mock_driver, monkeypatch):
    def run():
        g = Graph()
        check(g, g.softmax(g.input("x", 2, 2000), axis=1), target="cuda")

    usual = launching.launch_options
    monkeypatch.setattr(launching, "launch_options", lambda code: usual(code) | {"maxnreg": 24})
    run()
    monkeypatch.setattr(compiling, "register_limit", lambda *resources: None)
    with pytest.raises(ExecutionError, match=r"spills \d+ bytes"):
        run()


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(9, 16), torch.nn.Linear(16, 9)
        self.head.weight = self.embed.weight
        self.register_buffer("total", torch.ones(1, 16))
        self.scale = torch.rand(16)

    def forward(self, token):
        ramp = torch.arange(16, device=token.device) * torch.tensor(0.5, device=token.device)
        return self.head(self.total.add_(self.embed(token) * self.scale + ramp))


@torch.no_grad()
def test_a_model_on_the_gpu_compiles_and_little_comes_before_its_replay(request):
    model, token = Counting().eval().cuda(), torch.tensor([3], device="cuda")
    model.scale = model.scale.cuda()
    model.total.zero_()
    with ml.compile(model, (token,)) as program:
        for _ in range(2):
            torch.testing.assert_close(program(token), model(token))
        driver = request.getfixturevalue("mock_driver")
        program(token)
    before = [event[0] for event in driver.events]
    # The token is copied in, and read once to be checked, since there is state to protect.
    assert before[: before.index("replay")] == ["copy", "op", "synchronize"]


ILLEGAL = """
import triton
import triton.language as tl

@triton.jit
def illegal(out):
    tl.store(out + 4096 + tl.arange(0, 16), 1.0)
"""


def test_the_mock_reports_a_store_outside_the_allocation(build, mock_driver):
    b = build("cuda")
    b.launch("illegal", ILLEGAL, b.tensor([16]))
    with pytest.raises(ExecutionError, match="illegal address"):
        b.open().call([])


def test_nccl_is_never_torn_down_under_a_live_graph(mock_driver, tmp_path):
    """The mock refuses where NCCL would hang. Each rank goes through every way out."""
    script, log = Path(__file__).with_name("nccl_script.py"), tmp_path / "log"
    environment = os.environ | {"MOCK_GPUS": "90,90", "MOCK_GPU_LOG": str(log)}
    environment |= {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen([sys.executable, "-P", script, str(rank), tmp_path], env=environment)
        for rank in range(2)
    ]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    events = list(map(json.loads, log.read_text().splitlines()))
    assert [event for event in events if event[1] == "refused"] == []
    for rank in ranks:
        own = [event[1] for event in events if event[0] == rank.pid]
        ends = [kind for kind in own if kind in ("shutdown", "abort", "exit")]
        assert ends == ["shutdown", "abort", "abort", "shutdown", "shutdown"]
        assert own.count("capture") == 5 and own.count("context") == 1
