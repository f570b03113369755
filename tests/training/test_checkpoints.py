"""A run that is saved goes on as if it had not stopped, here or on another mesh."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from trained import adamw, assert_same_bits, batches, mlp, sgd

import meshloom as ml

DATA = batches(4)


def model():
    torch.manual_seed(0)
    made = mlp(nn.BatchNorm1d(10), nn.Dropout(0.3), nn.Linear(10, 10).requires_grad_(False))
    made.unused = nn.Parameter(torch.randn(3))
    return made


def finish(trainer):
    return torch.stack([trainer.step(*batch) for batch in DATA[2:]]), trainer.state_dict()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A run's folder after two steps in f16, and the losses and the state of two more."""
    folder, source = tmp_path_factory.mktemp("run"), model()
    options = {"mesh": ml.Mesh(dp=2), "shard": {"*": "S[0]"}, "precision": "f16", "target": "cpu"}
    with ml.compile_training(source, DATA[0], optimizer=adamw(source), **options) as trainer:
        trainer.step(DATA[0][0], DATA[0][1] * 1e3)
        trainer.step(*DATA[1])
        trainer.param_groups[0]["lr"] = 0.02
        trainer.save(folder)
        return folder, *finish(trainer)


def test_resuming_gives_the_same_bits(saved, tmp_path):
    folder, losses, state = saved
    copy = shutil.copytree(folder, tmp_path / "run")
    with ml.load(copy) as again:
        assert (again.steps, again.skipped, again.loss_scale) == (2, 1, 2**15)
        shutil.rmtree(copy)
        again.save(copy)
    with ml.load(copy) as again:
        found = finish(again)
    assert torch.equal(found[0], losses)
    assert_same_bits(found[1], state)


def test_the_state_loads_into_the_model_and_frozen_weights_are_not_rounded(saved):
    fresh, state = model(), saved[2]
    frozen = {name: fresh.state_dict()[name].clone() for name in ("net.4.weight", "unused")}
    fresh.load_state_dict(state)
    assert_same_bits({name: state[name] for name in frozen}, frozen)


@pytest.mark.parametrize(
    ("changes", "placement"),
    [
        ({"mesh": ml.Mesh(tp=1, dp=3)}, "R, S[0]"),
        ({"mesh": ml.Mesh(tp=2), "shard": {"net.0.weight": "S[1]"}}, "S[1]"),
        ({"mesh": ml.Mesh()}, "R"),
    ],
)
def test_resuming_on_another_mesh(saved, changes, placement):
    with ml.load(saved[0], target="numpy", **changes) as again:
        assert (again.report.placements["net.0.weight:exp_avg"] or "R") == placement
        torch.testing.assert_close(finish(again), saved[1:], atol=2e-3, rtol=2e-3)


def test_a_resumed_run_follows_the_optimiser_that_it_is_given(saved):
    optimizer = adamw(model())
    optimizer.param_groups[0]["lr"] = 0
    with ml.load(saved[0], optimizer=optimizer) as again:
        before = again.state_dict()["net.0.weight"]
        assert torch.equal(finish(again)[1]["net.0.weight"], before)
    with pytest.raises(ml.Error, match="saved with AdamW, not SGD"):
        ml.load(saved[0], optimizer=sgd(model()))


def test_a_run_is_no_program(saved, tmp_path):
    session = ml.runtime.Session(ml.Mesh(dp=2), target="cpu")
    with session, pytest.raises(ml.Error, match="is a training run"):
        session.load(saved[0])
    with ml.compile(nn.ReLU(), torch.ones(2), target="numpy") as program:
        program.save(tmp_path)
    with pytest.raises(ml.Error, match="only a training run takes this"):
        ml.load(tmp_path, mesh=ml.Mesh(dp=2))


def test_a_killed_worker_leaves_the_checkpoint_whole(saved, tmp_path):
    folder = shutil.copytree(saved[0], tmp_path / "run")
    files = {file.name: file.read_bytes() for file in folder.iterdir()}
    with ml.load(folder, session="process") as trainer:
        assert torch.equal(finish(trainer)[0], saved[1])
        os.kill(trainer.session.pids[1], signal.SIGKILL)
        with pytest.raises(ml.Error):
            trainer.save(folder)
        with pytest.raises(ml.Error, match="resume from the last checkpoint"):
            trainer.step(*DATA[0])
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == files


RANK = """
import sys, torch, meshloom as ml
from trained import batches
with ml.load(sys.argv[1], session="torchrun") as trainer:
    for batch in batches(4)[2:]:
        trainer.step(*batch)
    trainer.save(sys.argv[2] + "/run")
    state = trainer.state_dict()
    if not trainer.session.is_first:
        torch.save(state, sys.argv[2] + "/state.pt")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_ranks_train_and_save_together(saved, tmp_path):
    (script := tmp_path / "rank.py").write_text(RANK)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = [sys.executable, "-P", "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    variables = {
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONPATH": str(Path(__file__).parents[1] / "support"),
    }
    command = [*launcher, script, saved[0], tmp_path]
    subprocess.run(command, env=os.environ | variables, check=True, timeout=500)
    assert_same_bits(torch.load(tmp_path / "state.pt"), saved[2])
    with ml.load(tmp_path / "run") as again:
        assert_same_bits(again.state_dict(), saved[2])
