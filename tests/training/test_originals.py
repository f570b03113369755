"""What is done to the PyTorch model and optimiser around compiling is followed, or refused."""

import copy

import pytest
import torch
from torch import nn
from trained import WithLoss, adamw, batches, eager_step, follow, mlp

import meshloom as ml

(BATCH,) = batches(1)


def test_changes_that_the_workers_would_not_see_are_refused():
    model = WithLoss(nn.Linear(6, 4)).eval()
    optimizer, other = adamw(model), copy.deepcopy(model)
    eager_step(other, stepped := adamw(other), BATCH)
    unstepped = optimizer.state_dict()
    with ml.compile_training(model, BATCH, optimizer=optimizer, target="numpy") as trainer:

        def refused(message):
            with pytest.raises(ml.Error, match=message):
                trainer.step(*BATCH)

        model.net.train()
        refused('"net" has left evaluation mode')
        model.eval()
        with optimizer.register_step_pre_hook(print):
            refused("hook on its step")
        optimizer.load_state_dict(stepped.state_dict())
        refused("stepped or loaded moments")
        optimizer.load_state_dict(unstepped)
        trainer.step(*BATCH)
        model.load_state_dict(other.state_dict())
        refused("have been written to")
        model.load_state_dict(trainer.state_dict())
        trainer.step(*BATCH)
        stale = trainer.state_dict()
        nn.init.zeros_(model.net[0].bias)
        refused('"net.0.bias", have been written to')
        model.load_state_dict(stale)
        trainer.step(*BATCH)
        model.load_state_dict(stale)
        refused("have been written to")
        assert trainer.steps == 3


@pytest.mark.parametrize("width", [5, 6], ids=["other shapes", "the same shapes"])
def test_a_run_is_not_resumed_with_its_groups_in_another_order(width, tmp_path):
    model = WithLoss(nn.Linear(6, 6), nn.Linear(6, width), loss=lambda x, _: x.sum())

    def optimizer(*order):
        groups = [{"params": model.net[n].parameters(), "lr": 0.1 + n} for n in order]
        return torch.optim.SGD(groups)

    with ml.compile_training(model, BATCH, optimizer=optimizer(0, 1), target="numpy") as trainer:
        trainer.save(tmp_path)
    with pytest.raises(ml.Error, match="in the order in which they were saved"):
        ml.load(tmp_path, optimizer=optimizer(1, 0))
    with ml.load(tmp_path, optimizer=optimizer(0, 1)) as trainer:
        model.load_state_dict(trainer.state_dict())
        trainer.step(*BATCH)


def test_a_parameter_that_missed_its_groups_steps_is_refused():
    model = mlp()
    optimizer = adamw(model)
    model.net[0].requires_grad_(False)
    eager_step(model, optimizer, BATCH)
    model.requires_grad_()
    with pytest.raises(ml.Error, match=r'taken steps without "net\.0\.weight"'):
        ml.compile_training(model, BATCH, optimizer=optimizer, target="numpy")


def test_an_unused_parameter_need_not_have_taken_steps():
    def stepped(model):
        eager_step(model, optimizer := adamw(model), BATCH)
        return optimizer

    model = mlp()
    model.unused = nn.Linear(3, 3)
    follow(model, [BATCH], stepped, target="numpy")
