"""Small models that give a loss, and the check that a trainer follows eager PyTorch."""

import copy

import torch
from torch import nn
from torch.nn import functional as F

import meshloom as ml


class WithLoss(nn.Module):
    def __init__(self, *layers, loss=F.mse_loss):
        super().__init__()
        self.net, self.loss = nn.Sequential(*layers), loss

    def forward(self, x, y):
        return self.loss(self.net(x), y)


def mlp(*between, width=10, **options):
    torch.manual_seed(0)
    return WithLoss(nn.Linear(6, width), nn.Tanh(), *between, nn.Linear(width, 4), **options)


def batches(count=3, rows=7, classes=False):
    torch.manual_seed(1)
    return [
        (torch.randn(rows, 6), torch.randint(4, (rows,)) if classes else torch.randn(rows, 4))
        for _ in range(count)
    ]


def adamw(model):
    """With a smaller `eps`, a gradient that is only rounding noise would take a whole step."""
    return torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-3, weight_decay=0.1)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def call(function, batch):
    return function(**batch) if isinstance(batch, dict) else function(*batch)


def eager_step(model, optimizer, batch, max_grad_norm=None):
    """Gives the loss and the gradients' norm."""
    optimizer.zero_grad()
    result = call(model, batch)
    (loss := getattr(result, "loss", result)).backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm or float("inf"))
    optimizer.step()
    return loss.detach(), float(norm)


def follow(model, data, optimizer=adamw, scheduler=None, tolerance=2e-5, **options):
    """Compares the loss, the norm and the whole state after each step. Gives the report."""
    reference = copy.deepcopy(model)
    ours, theirs = optimizer(model), optimizer(reference)
    schedulers = [scheduler(each) for each in (ours, theirs) if scheduler]
    close = {"rtol": tolerance, "atol": tolerance}
    options = {"target": "numpy"} | options
    with ml.compile_training(model, data[0], optimizer=ours, **options) as trainer:
        for batch in data:
            loss, norm = eager_step(reference, theirs, batch, options.get("max_grad_norm"))
            torch.testing.assert_close(call(trainer.step, batch), loss, **close)
            torch.testing.assert_close(trainer.grad_norm, norm, **close)
            torch.testing.assert_close(trainer.state_dict(), dict(reference.state_dict()), **close)
            for each in schedulers:
                each.step()
        return trainer.report


def assert_same_bits(first, second):
    torch.testing.assert_close(dict(first), dict(second), rtol=0, atol=0)
