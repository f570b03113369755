"""Mixed precision keeps f32 parameters, and no bad batch spoils them."""

import os
import signal

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from trained import WithLoss, adamw, assert_same_bits, batches, follow, mlp, sgd

import meshloom as ml
from meshloom.training import run

ON_TWO = {"mesh": ml.Mesh(dp=2), "shard": {"*": "S[0]"}}


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 1e-2), ("f16", 1e-3)])
def test_mixed_precision_stays_near_f32(precision, tolerance):
    report = follow(mlp(), batches(), sgd, tolerance=tolerance, precision=precision, **ON_TWO)
    assert sum(report.state_bytes) == 2 * sum(p.nbytes for p in mlp().parameters())


def test_a_16_bit_model_gets_master_weights():
    """Each update is too small for bf16, which eager PyTorch would round away."""
    model = WithLoss(nn.Linear(1, 1, bias=False), loss=lambda a, _: a.sum()).bfloat16()
    nn.init.ones_(model.net[0].weight)
    batch, optimizer = (
        [torch.ones(1, 1).bfloat16()] * 2,
        torch.optim.SGD(model.parameters(), 2**-10),
    )
    with ml.compile_training(model, batch, optimizer=optimizer, target="numpy") as trainer:
        for _ in range(16):
            trainer.step(*batch)
        expected = torch.full((1, 1), 1 - 2**-6, dtype=torch.bfloat16)
        assert_same_bits(trainer.state_dict(), {"net.0.weight": expected})


@pytest.mark.filterwarnings("error")
def test_an_overflow_on_one_worker_is_skipped_by_all_and_halves_the_scale(monkeypatch):
    monkeypatch.setattr(run, "GROWTH_INTERVAL", 2)
    model, ((x, y),) = mlp(), batches(1)
    options = {"optimizer": adamw(model), "precision": "f16", "target": "cpu"}
    with ml.compile_training(model, (x, y), **options, **ON_TWO) as trainer:
        far = y.clone()
        far[-1] = 1e3
        assert trainer.step(x, far).isfinite()
        assert (trainer.skipped, trainer.loss_scale) == (1, 2**15)
        assert_same_bits(trainer.state_dict(), model.state_dict())
        scales = [(trainer.step(x, y), trainer.loss_scale)[1] for _ in range(2)]
        assert (trainer.skipped, scales) == (1, [2**15, 2**16])


def test_a_bad_batch_leaves_the_run_as_if_it_had_not_come(tmp_path):
    def loss(scores, classes):
        return (
            F.cross_entropy(scores, classes)
            + (scores * (classes != 3).any()).square().sqrt().mean()
        )

    model, (first, (x, y)) = mlp(nn.BatchNorm1d(10), loss=loss), batches(2, classes=True)
    options = {"optimizer": adamw(model), "target": "cpu"} | ON_TWO
    with ml.compile_training(model, first, **options) as trainer:
        trainer.step(*first)
        trainer.save(tmp_path)
        with pytest.warns(UserWarning, match="step 2 was skipped: the loss is not finite"):
            assert trainer.step(x.index_fill(0, torch.tensor(6), torch.nan), y).isnan()
        with pytest.warns(UserWarning, match="step 3 was skipped: a gradient is not finite"):
            trainer.step(x, torch.full_like(y, 3))
        with pytest.raises(ml.Error, match=r"index 9, outside \[0, 4\)"):
            trainer.step(x, y.index_fill(0, torch.tensor(6), 9))
        with pytest.raises(ml.Error, match="must have shape"):
            trainer.step(x[1:], y)
        trainer.step(x, y)
        with ml.load(tmp_path) as clean:
            clean.step(x, y)
            assert_same_bits(trainer.state_dict(), clean.state_dict())


def test_ctrl_c_lets_the_step_finish_unless_it_is_repeated(monkeypatch, tmp_path, request):
    # A background job starts with the signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    model, (batch,) = mlp(), batches(1)
    with ml.compile_training(model, batch, optimizer=adamw(model), target="numpy") as trainer:
        ask, presses = trainer.session._ask, 1

        def interrupted(*arguments):
            for _ in range(presses):
                os.kill(os.getpid(), signal.SIGINT)
            return ask(*arguments)

        monkeypatch.setattr(trainer.session, "_ask", interrupted)
        with pytest.raises(KeyboardInterrupt):
            trainer.step(*batch)
        presses = 0
        trainer.save(tmp_path)
        presses = 2
        with pytest.raises(KeyboardInterrupt):
            trainer.step(*batch)
        with pytest.raises(ml.Error, match="stopped halfway"):
            trainer.save(tmp_path)
    with ml.load(tmp_path) as again:
        assert again.steps == 1


def test_repeated_microbatches_keep_to_their_memory_and_are_each_checked(monkeypatch, tmp_path):
    monkeypatch.setenv("MESHLOOM_CHECK_MEMORY", "1")
    model, ((x, y),) = mlp(nn.Dropout(0.3), loss=F.cross_entropy), batches(1, 12, classes=True)
    y[:3], states = -100, []
    for count in 1, 3:
        options = {"optimizer": sgd(model), "microbatches": count, "target": "cpu"} | ON_TWO
        with ml.compile_training(model, (x, y), **options) as trainer:
            for row, label in (4, 9), (3, -2):
                with pytest.raises(ml.Error, match=f"index {label}, outside"):
                    trainer.step(x, y.index_fill(0, torch.tensor(row), label))
            trainer.step(x, y)
            trainer.save(tmp_path)
            states.append(trainer.state_dict())
    assert any("accumulate" in each.name for each in trainer.report.kernels)
    torch.testing.assert_close(*states)
    with ml.load(tmp_path, mesh=ml.Mesh(dp=3), target="numpy") as again:
        assert_same_bits(again.state_dict(), states[1])
