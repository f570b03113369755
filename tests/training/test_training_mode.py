"""What a model does only in training: random ops, running statistics, and stopped gradients."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from trained import adamw, batches, eager_step, follow, mlp

import meshloom as ml
from meshloom import builder as mb


class Apply(nn.Module):
    """A function of its input and of a layer."""

    def __init__(self, function):
        super().__init__()
        self.function, self.layer = function, nn.Linear(10, 10)

    def forward(self, x):
        return self.function(x, self.layer)


def stopping(x, layer):
    with torch.no_grad():
        target, same = layer(x).relu_() + x.T.mT, x.float()
        with torch.enable_grad():
            inner = layer(x).sin()
    rounded = x + (x.round() - x).detach()
    mixed = target * same + inner + rounded * x.data + F.mish(x)
    again = checkpoint(layer, mixed, use_reentrant=False)
    return checkpoint(layer, again, use_reentrant=True).tanh()


def test_gradients_stop_where_they_do_in_pytorch():
    follow(mlp(Apply(stopping)), batches(2))


FLAT = [
    *(torch.sign, torch.floor, torch.ceil, torch.round, torch.trunc),
    *(partial(torch.div, other=0.3, rounding_mode=mode) for mode in ("floor", "trunc")),
    lambda p: p * 0,
    *(lambda p: torch.ones(10).copysign(p), lambda p: p**0, lambda p: (p > 0).float()),
]


class Flat(nn.Module):
    def __init__(self):
        super().__init__()
        self.each = nn.ParameterList(torch.randn(10) for _ in FLAT)

    def forward(self, x):
        return x + sum(function(p) for function, p in zip(FLAT, self.each, strict=True)) / 20


def test_a_parameter_decays_if_pytorch_gives_it_a_gradient_of_zeros():
    torch.manual_seed(0)
    follow(mlp(Flat()), batches(2), mesh=ml.Mesh(dp=2), shard={"*": "S[0]"})


@pytest.mark.parametrize("kind", ["backward_hook", "full_backward_hook", "full_backward_pre_hook"])
def test_a_modules_backward_hook_is_refused(kind):
    model = mlp()
    getattr(model.net[1], f"register_{kind}")(print)
    with pytest.raises(ml.Error, match=r'"net\.1" has a backward hook'):
        ml.compile_training(model, batches()[0], optimizer=adamw(model), target="numpy")


def test_running_statistics_are_kept():
    norms = nn.InstanceNorm1d(2, track_running_stats=True), nn.BatchNorm1d(2, momentum=0.3)
    model = mlp(nn.Unflatten(1, (2, 5)), *norms, nn.Flatten(), nn.BatchNorm1d(10).eval())
    follow(model, batches(), mesh=ml.Mesh(dp=2), shard={"*": "S[0]"})


def test_a_norm_may_have_two_names_and_run_twice():
    follow(mlp(*[nn.BatchNorm1d(10), nn.Tanh()] * 2), batches(2), target="numpy")


def test_layerdrop_with_no_probability_is_no_branch():
    follow(mlp(Apply(lambda x, f: x if torch.rand([]) < 0.0 else f(x))), batches(1))


@torch.library.custom_op("meshloom_tests::cubed", mutates_args=())
def cubed(x: torch.Tensor) -> torch.Tensor:
    return x**3


@mb.op
def cubed_kernel(k, x):
    return k.compute(x.shape, lambda i: x[i] * x[i] * x[i])


cubed.register_fake(torch.empty_like)
cubed_kernel.bind(cubed)


def test_a_custom_op_gets_its_gradient_from_its_kernel():
    model, reference = (mlp(Apply(f)) for f in (lambda x, _: cubed(x), lambda x, _: x**3))
    (batch,) = batches(1)
    reference.load_state_dict(model.state_dict())
    eager_step(reference, adamw(reference), batch)
    with ml.compile_training(model, batch, optimizer=adamw(model), target="numpy") as trainer:
        trainer.step(*batch)
        torch.testing.assert_close(trainer.state_dict(), dict(reference.state_dict()))


def clamping(x, layer):
    with torch.no_grad():
        x.clamp_(-0.1, 0.1)
    return x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, _: (x.register_hook(abs), x)[1], "hook on a gradient"),
        (lambda x, _: (x.grad_fn.register_hook(print), x)[1], "hook on a gradient"),
        (lambda x, _: x.grad_fn.next_functions[0][0].register_prehook(print), "hook on a gradient"),
        (lambda x, _: x * (x * 2).detach_(), "changes whether a tensor requires a gradient"),
        (lambda x, f: f.requires_grad_(False)(x), "changes whether a tensor requires a gradient"),
        (lambda x, _: torch.autograd.grad(x.sin().sum(), x)[0], "takes a gradient itself"),
        (lambda x, _: (x.sum().backward(), x)[1], "takes a gradient itself"),
        (clamping, "hidden from autograd"),
        (lambda x, _: (x.data.mul_(2), x)[1], "hidden from autograd"),
        (lambda x, f: (f.weight.data.mul_(2), f(x))[1], 'writes to "net.2.layer.weight"'),
    ],
)
def test_what_would_change_a_gradient_unseen_is_refused(function, message):
    model = mlp(Apply(function))
    with pytest.raises(ml.Error, match=message):
        ml.compile_training(model, batches()[0], optimizer=adamw(model), target="numpy")


class Noted(nn.Module):
    """Keeps what a random function gives in a buffer. With a rate of 1, its gradient shows too."""

    def __init__(self, function, shape):
        super().__init__()
        self.function, self.gain = function, nn.Parameter(torch.ones(shape))
        self.register_buffer("seen", torch.zeros_like(function(self.gain.detach())))

    def forward(self, x):
        y = self.function(x * self.gain)
        self.seen.copy_(y.detach())
        return y.sum() + 0 * self.gain.sum()


def drawn(function, shape, steps=1, **options):
    """For each step, what the function gave on ones, and the first step's gradient."""
    model, x = Noted(function, shape), torch.ones(shape)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    options = {"target": "numpy", "seed": 0} | options
    with ml.compile_training(model, (x,), optimizer=optimizer, **options) as trainer:
        states = [(trainer.step(x), trainer.state_dict())[1] for _ in range(steps)]
    return [state["seen"] for state in states], 1 - states[0]["gain"]


def test_dropout_has_one_mask_on_every_mesh_and_a_new_one_in_every_step():
    def twice(x):
        return torch.stack([F.dropout(x, 0.25), F.dropout(x, 0.25)])

    (first, second), gradient = drawn(twice, (31, 50), 2)
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (first == 0).float().mean() == pytest.approx(0.25, abs=0.03)
    torch.testing.assert_close(gradient, first.sum(0))
    for other in first[1], drawn(twice, (31, 50), seed=1)[0][0][0]:
        assert ((first[0] == 0) & (other == 0)).float().mean() < 0.1
    assert not torch.equal(first == 0, second == 0)
    options = {"mesh": ml.Mesh(a=2, b=3), "shard": {"x": "S[0], S[1]"}, "microbatches": 2}
    assert torch.equal(drawn(twice, (31, 50), target="cpu", **options)[0][0], first)


def test_attention_drops_its_weights():
    def attend(x):
        mask = torch.arange(8)[:, None] > torch.arange(8)
        values = torch.eye(8).expand(20, 1, 8, 8)
        return F.scaled_dot_product_attention(x, x[:, :1], values, mask, 0.5, enable_gqa=True)

    (weights,), gradient = drawn(attend, (20, 2, 8, 4))
    kept = 2 * torch.ones(8, 8).tril(-1) / torch.arange(8).clamp(min=1)[:, None]
    torch.testing.assert_close(weights, kept * (weights != 0))
    assert (weights != 0).sum() / (40 * 28) == pytest.approx(0.5, abs=0.06)
    assert gradient.isfinite().all()


def test_random_ops_have_pytorchs_distributions():
    def draws(x):
        return torch.stack(
            [
                *(torch.rand_like(x), torch.randn(x.shape), torch.empty_like(x).uniform_(-3, 1)),
                *(
                    torch.normal(x, 3.0),
                    torch.empty_like(x).normal_(2, 0.5),
                    torch.bernoulli(x / 4),
                ),
                *(torch.empty_like(x).bernoulli_(0.8), torch.randint(-2, 5, x.shape).float()),
                *(F.alpha_dropout(x, 0.3, True), F.dropout1d(x, 0.4)),
            ]
        )

    (ours,), _ = drawn(draws, (60, 50, 2))
    torch.manual_seed(0)
    theirs = draws(torch.ones(60, 50, 2))
    for statistic in torch.mean, torch.std:
        found = (statistic(each.flatten(1), 1) for each in (ours, theirs))
        torch.testing.assert_close(*found, atol=0.06, rtol=0.08)
    assert ours[7].unique().tolist() == list(range(-2, 5))
    assert torch.equal(ours[-1, ..., 0], ours[-1, ..., 1])
