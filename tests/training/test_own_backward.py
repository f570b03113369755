"""A `torch.autograd.Function` gives its gradient itself."""

import pytest
import torch
from own_backward import Mixed
from torch import nn
from trained import adamw, batches, follow, mlp

import meshloom as ml


def test_functions_follow_pytorch_on_an_uneven_mesh():
    torch.manual_seed(0)
    shard = {"x": "S[0], R", "y": "S[0], R", "net.0.weight": "R, S[0]"}
    data, dynamic = [*batches(1), *batches(1, rows=4)], {name: {0: "rows"} for name in "xy"}
    follow(mlp(Mixed()), data, mesh=ml.Mesh(dp=2, tp=3), shard=shard, dynamic=dynamic)


class Stopped(nn.Module):
    def forward(self, x):
        return x - 2 * x.detach()


def test_a_rule_of_precision_leaves_gradients_their_way():
    torch.manual_seed(0)
    precision = ml.Precision("f32", overrides={"net.[23]": "always:f64"})
    follow(mlp(Mixed(), Stopped()), batches(1), precision=precision)


def test_a_run_with_functions_resumes_on_another_mesh(tmp_path):
    model, (first, second) = mlp(Mixed()), batches(2)
    with ml.compile_training(model, first, optimizer=adamw(model), target="numpy") as trainer:
        trainer.save(tmp_path / "run")
        trainer.step(*second)
        wanted = trainer.state_dict()
    with ml.load(tmp_path / "run", mesh=ml.Mesh(dp=2), shard={"x": "S[0]"}) as trainer:
        trainer.step(*second)
        torch.testing.assert_close(trainer.state_dict(), wanted)


class Calling(nn.Module):
    def __init__(self, forward, backward):
        super().__init__()
        members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        self.function = type("Own", (torch.autograd.Function,), members)
        self.register_buffer("seen", torch.ones(()))

    def forward(self, x):
        y = self.function.apply(x, self.seen)
        self.seen += 1
        return y


def keeping(context, x, seen):
    context.seen = seen
    return x * 2


@pytest.mark.parametrize(
    ("forward", "backward", "message"),
    [
        (keeping, lambda _, g: (g if g.sum() > 0 else -g, None), "(?s)Own.backward: its control"),
        (keeping, lambda _, g: g, "Own.backward: it gives 1 gradients for 2 arguments"),
        (keeping, lambda c, g: (c.seen.add_(g.sum()) * g, None), "writes to a tensor that it has"),
        (keeping, lambda c, g: (g * c.seen, None), "reads a tensor that the model overwrites"),
        (lambda _, x, seen: x.mul_(2) + 1, lambda _, g: (g, None), "without ctx.mark_dirty"),
    ],
)
def test_what_cannot_be_traced_is_refused_by_name(forward, backward, message):
    model = mlp(Calling(forward, backward))
    with pytest.raises(ml.Error, match=message):
        ml.compile_training(model, batches()[0], optimizer=adamw(model), target="numpy")
