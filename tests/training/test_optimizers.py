"""Optimisers, schedulers, clipping and accumulation do what PyTorch's do, or are refused."""

import copy
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F
from trained import WithLoss, adamw, batches, eager_step, follow, mlp, sgd

import meshloom as ml

BY_BATCH = {"x": "S[0]", "y": "S[0]"}


def grouped(kind, *groups, **common):
    """One parameter for each group of options."""

    def make(model):
        pairs = zip(model.parameters(), groups, strict=True)
        return kind([{"params": [p], **options} for p, options in pairs], **common)

    return make


SGD = grouped(
    optim.SGD,
    {},
    {"momentum": 0.8, "dampening": 0.3, "weight_decay": 0.1},
    {"momentum": 0.9, "nesterov": True, "lr": torch.tensor(0.02)},
    {"maximize": True, "weight_decay": 0.2},
    lr=0.1,
)
ADAM = grouped(
    optim.Adam,
    {"weight_decay": 0.3},
    {"amsgrad": True, "betas": (0.5, 0.6)},
    {"decoupled_weight_decay": True, "weight_decay": 0.3, "maximize": True},
    {"lr": 0.1, "eps": 1e-2},
    lr=0.01,
)


@pytest.mark.parametrize("optimizer", [SGD, ADAM], ids=["SGD", "Adam"])
def test_each_option_of_each_group_counts(optimizer):
    data = [(x.double(), y.double()) for x, y in batches(4)]
    follow(mlp().double(), data, optimizer, tolerance=1e-12, max_grad_norm=0.7)


@pytest.mark.filterwarnings("error")
def test_a_scheduler_changes_the_rate_and_the_betas():
    cycle = partial(optim.lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=8)
    follow(mlp(), batches(5), scheduler=cycle)


def test_frozen_tied_and_unused_parameters():
    model = mlp(nn.Linear(10, 10), nn.Tanh(), nn.Linear(10, 10))
    model.net[4].weight, model.unused = model.net[2].weight, nn.Linear(3, 3)
    model.net[0].weight.requires_grad_(False)
    report = follow(model, batches())
    assert {"net.0.weight:exp_avg", "unused.weight:exp_avg"}.isdisjoint(report.placements)


@pytest.mark.parametrize("optimizer", [adamw, sgd])
def test_an_optimiser_that_has_stepped_carries_on(optimizer):
    first, *rest = batches(3)

    def stepped(model):
        eager_step(model, made := optimizer(model), first)
        return made

    follow(mlp(), rest, stepped)


def weighted(scores, classes):
    return F.cross_entropy(scores, classes, torch.tensor([1.0, 3.0, 0.5, 2.0]), ignore_index=1)


@pytest.mark.parametrize(
    ("model", "classes"),
    [
        (partial(mlp, loss=weighted), True),
        (partial(mlp, loss=partial(F.mse_loss, reduction="sum")), False),
        (lambda: mlp(nn.BatchNorm1d(10), loss=lambda a, b: (a @ b.T).logsumexp(0).mean()), False),
    ],
    ids=["weighted mean", "sum", "rows that mix"],
)
@pytest.mark.parametrize("rows", [11, 9], ids=["written out", "repeated"])
def test_microbatches_and_uneven_shards_give_the_whole_batchs_step(model, classes, rows):
    options = {"mesh": ml.Mesh(dp=2), "shard": BY_BATCH, "microbatches": 3, "target": "numpy"}
    follow(model(), batches(2, rows=rows, classes=classes), **options)


def test_microbatches_of_a_dynamic_batch_may_be_empty():
    data = [batches(1, rows)[0] for rows in (5, 2)]
    dynamic = {"x": {0: "n"}, "y": {0: "n"}}
    options = {"mesh": ml.Mesh(dp=2), "shard": BY_BATCH, "dynamic": dynamic, "target": "numpy"}
    follow(mlp(), data, microbatches=3, **options)


class Mine(optim.AdamW):
    pass


def hooked(model):
    (optimizer := adamw(model)).register_step_post_hook(print)
    return optimizer


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": lambda m: optim.RMSprop(m.parameters())}, "RMSprop is not supported"),
        ({"optimizer": lambda m: Mine(m.parameters())}, "Mine is not supported"),
        ({"optimizer": lambda m: optim.SGD(m.parameters(), differentiable=True)}, "differentiable"),
        ({"optimizer": lambda m: adamw(copy.deepcopy(m))}, r"\[10, 6\] is not the model's"),
        ({"optimizer": lambda m: adamw(m.requires_grad_(False))}, "depends on none"),
        ({"optimizer": hooked}, "hook on its step"),
        ({"mesh": ml.Mesh(pp=2)}, "no pipeline stages"),
        ({"max_grad_norm": 0}, "max_grad_norm: expected a positive"),
        ({"microbatches": 1.5}, "microbatches: expected"),
        ({"seed": "1"}, "seed: expected"),
        ({"precision": ml.Precision(weights="int8")}, "weights= is not supported"),
        ({"shard": {"z": "S[0]"}}, "matches no parameter"),
    ],
)
def test_refusals(options, message):
    model = mlp()
    options = options | {"optimizer": options.get("optimizer", adamw)(model)}
    with pytest.raises(ml.Error, match=message):
        ml.compile_training(model, batches()[0], target="numpy", **options)


def test_a_model_must_give_one_loss():
    model = mlp(loss=partial(F.mse_loss, reduction="none"))
    with pytest.raises(ml.Error, match=r"must be one float, but forward gives <\[7, 4\], f32>"):
        ml.compile_training(model, batches()[0], optimizer=adamw(model), target="numpy")


def test_changes_that_the_step_cannot_follow_are_refused():
    model, (batch,) = WithLoss(nn.Linear(6, 4)), batches(1)
    optimizer = optim.SGD([model.net[0].weight], 0.1)
    with ml.compile_training(model, batch, optimizer=optimizer, target="numpy") as trainer:
        group = trainer.param_groups[0]
        for name, value, message in [("momentum", 0.9, "switched"), ("lr", torch.nan, "finite")]:
            old, group[name] = group[name], value
            with pytest.raises(ml.Error, match=message):
                trainer.step(*batch)
            group[name] = old
        model.requires_grad_(False)
        with pytest.raises(ml.Error, match="which of them require a gradient"):
            trainer.step(*batch)
        optimizer.add_param_group({"params": [model.net[0].bias]})
        with pytest.raises(ml.Error, match="2 parameter groups"):
            trainer.step(*batch)
        assert trainer.steps == 0


@pytest.mark.parametrize("target", ["cpu", "interpret"])
def test_a_parameter_is_one_launch_and_eight_tiny_ones_share_theirs(target):
    class Sum(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.each = torch.nn.ParameterList(torch.randn(5) for _ in range(9))

        def forward(self, x):
            return (torch.stack(list(self.each)) * x).square().sum()

    model, data = Sum(), [(torch.randn(9, 5),) for _ in range(2)]
    report = follow(
        model,
        data,
        lambda m: torch.optim.Adam(m.parameters(), 0.1, weight_decay=0.5),
        target=target,
    )
    assert sum("update_parameter" in each.name for each in report.kernels) == 2
