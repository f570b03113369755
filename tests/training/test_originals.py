"""What is done to the PyTorch model and optimiser around compiling is followed, or refused."""

import copy

import pytest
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
        assert trainer.steps == 2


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
