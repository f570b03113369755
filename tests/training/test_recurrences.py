"""A loop over time trains as a loop, with a dynamic length and PyTorch's gradients."""

import copy

import pytest
import torch
import torch.nn.functional as F
from own_backward import reverse
from torch import nn
from torch._higher_order_ops import scan

import meshloom as ml

WIDTH = 16


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.into = function, nn.Linear(3, 3 * WIDTH)
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH) / 4)
        self.lstm = nn.LSTM(WIDTH, 4, batch_first=True)

    def forward(self, x):
        return (self.function(self, *self.into(x).chunk(3, -1)) - 0.5).square().mean()


def trained(function, lengths=(5, 1, 21), is_dynamic=True, **options):
    """The report. One step of SGD for each length must move the parameters as in PyTorch."""
    model, batches = Model(function), [torch.randn(2, length, 3) for length in lengths]
    eager, dynamic = copy.deepcopy(model), {"x": {1: "t"}} if is_dynamic else None
    ours, theirs = (torch.optim.SGD(each.parameters(), 0.1) for each in (model, eager))
    options = {"target": "numpy", "dynamic": dynamic, "optimizer": ours} | options
    with ml.compile_training(model, (batches[0],), **options) as trainer:
        for x in batches:
            theirs.zero_grad()
            (loss := eager(x)).backward()
            theirs.step()
            assert float(trainer.step(x)) == pytest.approx(loss.item(), rel=1e-4)
        torch.testing.assert_close(trainer.state_dict(), eager.state_dict(), atol=1e-5, rtol=1e-4)
        return trainer.report


def selective_scan(model, x, b, c):
    state, outputs = x.new_zeros(2, WIDTH, WIDTH), []
    for t in range(x.shape[1]):
        rate = F.softplus(x[:, t, :, None])
        state = (-rate * model.weight.exp()).exp() * state + rate * b[:, t, None]
        outputs.append((state * c[:, t, None]).sum(-1))
    return torch.stack(outputs, 1)


def gated_attention(model, q, k, v):
    state, out = q.new_zeros(2, WIDTH, WIDTH), torch.zeros_like(v)
    for t in range(q.shape[1]):
        state = state * k[:, t, :, None].sigmoid() + k[:, t, :, None] * v[:, t, None]
        out[:, t] = torch.einsum("bk,bkv->bv", q[:, t], state) / 8
    return out


def with_kinks(model, a, b, c):
    """The state starts at the kink of a ReLU."""
    state = a[:, 0] - a[:, 0].detach()
    for t in range(a.shape[1]):
        gate = state.detach() * c[:, t] / 4
        state = state.relu() @ model.weight + b[:, t].clamp(-0.3, 0.3) + gate
    return state


def partly_without_gradients(model, a, b, c):
    state = a.new_ones(2, WIDTH)
    for t in range(a.shape[1]):
        doubled = state * 2
        with torch.no_grad():
            gate = doubled.sigmoid()
        state = state * gate + a[:, t]
    return reverse(state, 0.5)


def scanning(model, a, b, c):
    def step(state, items):
        return state * items[0].sigmoid() + items[1], state.tanh()

    return scan(step, c[:, 0].clone(), (a.transpose(0, 1), b.transpose(0, 1)))[1]


def lstm(model, a, b, c):
    """It keeps a list of its weights, so the model is traced again to compare two calls."""
    return reverse(model.lstm(a)[0], 0.5)


def looking_up(model, a, b, c):
    state = a[:, 0]
    for t in range(a.shape[1]):
        state = state * 0.5 + model.weight[(state + b[:, t]).argmax(-1)]
    return state


@pytest.mark.parametrize("function", [selective_scan, gated_attention])
def test_a_recurrence_trains_at_any_length(function):
    trained(function, target="cpu")


@pytest.mark.parametrize(
    "function",
    [with_kinks, partly_without_gradients, scanning, lstm, looking_up],
)
def test_a_step_has_the_gradients_of_pytorch(function):
    trained(function, lengths=(4, 7))


def test_a_recurrence_trains_on_a_sharded_batch():
    report = trained(selective_scan, (4,), mesh=ml.Mesh(dp=2), shard={"x": "S[0]"})
    assert {each.kind for each in report.collectives} == {"all_reduce"}


class Halving(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, g):
        return g / 2


@pytest.mark.parametrize("function", [lambda x: x.amax(-1, keepdim=True), Halving.apply])
def test_a_step_with_a_gradient_of_its_own_is_unrolled(function):
    def using(model, a, b, c):
        state = a.new_zeros(2, WIDTH)
        for t in range(a.shape[1]):
            state = function(state * 0.5) + b[:, t]
        return state

    with pytest.raises(ml.Error, match=r"recurrences.py:\d+ fixes its length"):
        trained(using)


def test_a_function_keeps_its_backward_in_a_scan():
    def using(model, a, b, c):
        def step(state, item):
            return Halving.apply(state).tanh() + item, state.sin()

        return scan(step, c[:, 0].clone(), a.transpose(0, 1))[1]

    trained(using, (3,), is_dynamic=False)
