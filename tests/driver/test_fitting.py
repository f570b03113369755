"""What cannot fit its device is refused before it is loaded."""

import re

import numpy as np
import pytest
import torch
from graphs import Graph, N

import meshloom as ml
from meshloom.dialects.text.module import parse
from meshloom.runtime.execute.worker import Worker
from meshloom.runtime.session.capacity import shortfall
from meshloom.runtime.session.options import SessionOptions
from meshloom.runtime.targets import devices

WEIGHTS, ARENA = 2 * 512 * 256 * 4, 8 * 512 * 4
SHARD = {"up": "S[0]", "down": "S[1]"}
HUGE = """
!state = !relax.tensor<[1048576, 1073741824], f32>
func.func @main(%s: !state {relax.state = "s"}) -> !relax.tensor<[], f32> {
  %y = relax.sum %s {axes = [0, 1]} : !relax.tensor<[], f32>
  func.return %y : !relax.tensor<[], f32>
}
"""


def mlp(**options):
    g = Graph(n=8)
    x = g.input("x", N, 256)
    y = g.linear(g.tanh(g.linear(x, g.weight("up", 512, 256))), g.weight("down", 256, 512))
    return ml.compile(g.module(y), (g.inputs["x"],), weights=g.weights, target="cpu", **options)


def refusal(monkeypatch, memory, make):
    monkeypatch.setenv("MESHLOOM_DEVICE_MEMORY", str(memory))
    monkeypatch.setattr(Worker, "__init__", lambda *_: pytest.fail("a worker was started"))
    with pytest.raises(ml.Error, match="the program does not fit") as caught:
        make()
    return str(caught.value)


def figures(message):
    found = re.findall(r"(weights|state|arena): ([\d,]+) byte", message)
    return {name: int(count.replace(",", "")) for name, count in found}


def test_the_last_byte_decides(monkeypatch):
    monkeypatch.setenv("MESHLOOM_DEVICE_MEMORY", str(WEIGHTS + ARENA))
    mlp().close()
    message = refusal(monkeypatch, WEIGHTS + ARENA - 1, mlp)
    assert figures(message) == {"weights": WEIGHTS, "state": 0, "arena": ARENA}
    assert 'the smallest mesh that would fit is tp=2 with shard="auto"' in message


@pytest.mark.parametrize(("workers", "share", "smallest"), [(2, 0.23, 5), (8, 0.4, 3)])
def test_workers_share_the_host_and_the_mesh_is_the_smallest(monkeypatch, workers, share, smallest):
    mesh = ml.Mesh(tp=workers)
    message = refusal(monkeypatch, int(WEIGHTS * share), lambda: mlp(mesh=mesh, shard=SHARD))
    assert f"the {workers} workers that share it need" in message
    assert figures(message)["weights"] == WEIGHTS
    assert f"the smallest mesh that would fit is tp={smallest}: " in message


def test_no_mesh_is_promised_where_none_fits(monkeypatch):
    assert "no larger mesh was found to fit" in refusal(monkeypatch, 1000, mlp)


def test_only_workers_on_one_gpu_add_up(monkeypatch):
    with mlp(mesh=ml.Mesh(tp=4), shard=SHARD) as program:
        executable = program.session.executable
    monkeypatch.setenv("MESHLOOM_DEVICE_MEMORY", str(WEIGHTS // 3))
    sizes = dict.fromkeys(executable.symbols, 8)
    assert shortfall(executable, sizes, {w: w for w in range(4)}) is None
    lack = shortfall(executable, sizes, {0: 0, 1: 1, 2: 2, 3: 1})
    assert (lack.gpu, lack.workers, lack.held.weights) == (1, [1, 3], WEIGHTS // 2)
    assert set(devices.place_workers(executable.mesh, "cpu", SessionOptions()).values()) == {None}


def test_a_saved_program_is_refused_too(monkeypatch, tmp_path):
    with mlp() as program:
        program.save(tmp_path / "saved")
    message = refusal(monkeypatch, WEIGHTS // 3, lambda: ml.load(tmp_path / "saved"))
    assert "a mesh of about 4 workers or more" in message


def test_a_call_that_is_too_large_leaves_the_program_as_it_was(monkeypatch):
    monkeypatch.setenv("MESHLOOM_DEVICE_MEMORY", str(WEIGHTS + 2 * ARENA))
    with mlp() as program:
        with pytest.raises(ml.Error, match="a call with n = 17 does not fit"):
            program(np.ones((17, 256), np.float32))
        assert program(np.ones((16, 256), np.float32)).shape == (16, 256)


def test_state_beyond_any_real_machine_is_refused(monkeypatch):
    message = refusal(monkeypatch, "", lambda: ml.compile(parse(HUGE), target="cpu"))
    assert figures(message)["state"] == 1 << 52


def test_a_model_without_weights_still_gives_its_report(monkeypatch):
    monkeypatch.setenv("MESHLOOM_DEVICE_MEMORY", "1KiB")
    model = torch.nn.Linear(64, 64, bias=False, device="meta")
    assert ml.compile(model, (torch.ones(2, 64),), target="cpu").report.weight_bytes == [16384]


def test_a_bad_setting_is_named(monkeypatch):
    monkeypatch.setenv("MESHLOOM_DEVICE_MEMORY", "plenty")
    with pytest.raises(ml.Error, match=r"MESHLOOM_DEVICE_MEMORY: .* not 'plenty'"):
        mlp()


@pytest.mark.parametrize("shard", [None, SHARD], ids=str)
def test_a_memory_limit_is_refused_with_the_same_advice(shard):
    with pytest.raises(ml.Error, match="over the memory limit") as caught:
        mlp(mesh=ml.Mesh(tp=2), shard=shard, memory_limit=WEIGHTS // 4 + 16 * 1024)
    assert "holds: weights 512.0 KiB, state 0 B, arena " in str(caught.value)
    assert str(caught.value).endswith("the smallest mesh that would fit is tp=4")
