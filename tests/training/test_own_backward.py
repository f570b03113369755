"""A `torch.autograd.Function` gives its gradient itself."""

import pytest
import torch
from own_backward import Mixed
from torch import nn
from trained import adamw, batches, follow, mlp

import meshloom as ml
from meshloom import builder as mb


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
        (keeping, lambda c, g: (setattr(c.seen, "grad", g.sum()), None), "to a tensor's grad"),
        (lambda _, x, seen: x.mul_(2) + 1, lambda _, g: (g, None), "without ctx.mark_dirty"),
    ],
)
def test_what_cannot_be_traced_is_refused_by_name(forward, backward, message):
    model = mlp(Calling(forward, backward))
    with pytest.raises(ml.Error, match=message):
        ml.compile_training(model, batches()[0], optimizer=adamw(model), target="numpy")


class Sharing(nn.Module):
    """The backward of the first function reads a dict, to which something writes later."""

    def __init__(self, later):
        super().__init__()
        self.later = later

    def forward(self, x):
        shared = {"factor": 1.0}
        first = Calling(lambda _, x: x * 2, lambda _, g: g * shared["factor"])
        return self.later(first.function.apply(x), shared)


def in_a_backward(x, shared):
    second = Calling(lambda _, x: x * 3, lambda _, g: shared.update(factor=g) or g)
    return second.function.apply(x)


@pytest.mark.parametrize(
    "later",
    [
        lambda x, shared: shared.update(factor=2.0) or x,
        lambda x, shared: shared.update(factor=x.detach()) or x,
        in_a_backward,
    ],
)
def test_a_backward_that_reads_later_python_state_is_refused(later):
    model = mlp(Sharing(later))
    with pytest.raises(ml.Error, match=r"Own\.backward reads Python state that changes after"):
        ml.compile_training(model, batches()[0], optimizer=adamw(model), target="numpy")


@torch.library.custom_op("meshloom_tests::mixed", mutates_args=())
def mixed(pair: list[torch.Tensor], sizes: list[int], *, gain: float = 2.0) -> list[torch.Tensor]:
    return [pair[0] * pair[1] * gain, pair[0] + len(sizes)]


@mb.op
def mixed_kernel(k, a, b, *, sizes, gain):
    products = k.compute(a.shape, lambda i: a[i] * b[i] * gain)
    return products, k.compute(a.shape, lambda i: a[i] + len(sizes))


def keep_first(ctx, inputs, keyword_only_inputs, output):
    ctx.save_for_backward(inputs[0][0], output[1])
    ctx.gain = keyword_only_inputs["gain"]


def no_derivative(ctx, gradients):
    first, result = ctx.saved_tensors
    assert ctx.needs_input_grad[0] == [True, True]
    return [gradients[0].sin() * ctx.gain - gradients[1], gradients[1] * first * result], None


mixed.register_fake(lambda pair, *_, **__: [torch.empty_like(each) for each in pair])
mixed.register_autograd(no_derivative, setup_context=keep_first)
mixed_kernel.bind(mixed)


class Formulas(nn.Module):
    def forward(self, x):
        a, b = mixed([x, x.cos()], [1, 2])
        a, b = torch.ops.meshloom_tests.mixed([a, b], sizes=[3], gain=0.5)
        return a - b


def test_a_custom_op_has_the_gradient_that_it_registers():
    follow(mlp(Formulas()), batches(2), mesh=ml.Mesh(dp=2), shard={"x": "S[0]"})


def test_a_formula_that_cannot_be_found_is_refused():
    torch.library.define("meshloom_tests::hidden", "(Tensor x) -> Tensor")
    torch.library.register_fake("meshloom_tests::hidden", torch.empty_like)
    torch.library.register_autograd("meshloom_tests::hidden", lambda _, gradient: gradient)
    model = mlp(Sharing(lambda x, _: torch.ops.meshloom_tests.hidden(x)))
    with pytest.raises(ml.Error, match="whose own backward would never run"):
        ml.compile_training(model, batches()[0], optimizer=adamw(model), target="numpy")
