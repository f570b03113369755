"""Each operator's gradient against autograd, in f64."""

import math

import pytest
import torch
from gradients import check_gradients, compile_gradients, leaf
from targets import on_triton
from torch.nn import functional as F

import meshloom as ml

INF = math.inf


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def each_on_its_own(functions, *inputs, **options):
    """One program, in which no function's gradient can hide another's."""
    count = len(inputs)

    def together(*x):
        return [f(*x[n * count : (n + 1) * count]) for n, f in enumerate(functions)]

    copies = [x.detach().clone().requires_grad_(x.requires_grad) for _ in functions for x in inputs]
    return check_gradients(together, *copies, **options)


def test_unary_functions_at_zeros_kinks_and_far_out():
    functions = [torch.exp, torch.log, torch.sqrt, torch.rsqrt, torch.sin, torch.cos, torch.tanh]
    functions += [torch.erf, torch.floor, torch.atan, torch.abs, torch.neg, torch.square]
    functions += [torch.relu, torch.sigmoid, F.silu, F.gelu, F.relu6, F.hardtanh, F.leaky_relu]
    functions += [F.elu, F.softplus, torch.log1p, torch.expm1, torch.sinh, torch.asinh, torch.asin]
    functions += [torch.acos, torch.erfc, torch.reciprocal, lambda x: x**2.5, lambda x: 2**x]
    functions += [lambda x: F.gelu(x, approximate="tanh"), lambda x: x.clamp(0, 1)]
    functions += [lambda x: x.float().double(), F.logsigmoid, F.hardswish, F.hardsigmoid]
    points = leaf(values=[-3, -1, -0.3, 0, 0.7, 1, 3, 6])
    each_on_its_own(functions, points, tolerance=1e-7)
    saturating = [torch.sigmoid, torch.tanh, torch.relu, torch.atan, torch.erf, torch.abs]
    each_on_its_own(saturating, leaf(values=[-INF, -800, 800, INF]))


def test_binary_functions_broadcast_and_share_ties():
    functions = [torch.add, torch.sub, torch.mul, torch.div, torch.maximum, torch.minimum]
    functions += [torch.fmax, torch.atan2, lambda a, b: (a + 1.5) ** b.abs(), torch.clamp_min]
    functions += [lambda a, b: torch.where(a > b, a, b), lambda a, b: torch.fmod(a, b + 0.25)]
    a, b = leaf(values=[[-1.5], [0], [2]]), leaf(values=[2, -1.5, 0.5, 1])
    each_on_its_own(functions, a, b)


def test_reductions_with_ties_and_zeros():
    functions = [lambda x: x.sum(0), lambda x: x.mean((0, 1), True), lambda x: x.amax(1)]
    functions += [torch.min, lambda x: x.max(1)[0], lambda x: x.prod(1), lambda x: x.std(1)]
    functions += [lambda x: x.logsumexp(1), lambda x: x.softmax(0), lambda x: x.log_softmax(1)]
    functions += [lambda x: x.norm(dim=1), lambda x: x.norm(3, 1), torch.median]
    functions += [lambda x: x.cumsum(1), lambda x: x.cumprod(1), lambda x: x.cummax(1)[0]]
    functions += [lambda x: x.logcumsumexp(0), lambda x: x.sort(stable=True)[0]]
    rows = [[2, 2, -1, 2], [0, 3, 0.5, -1], [0, 0, 0, 0], [0, 2, 0, -1], [1, -2, 3, 4]]
    each_on_its_own(functions, leaf(values=rows))


def test_views_and_lookups():
    ids = torch.tensor([[3, 0, 3], [1, 3, 3]])
    functions = [lambda x: x.reshape(4, 30), lambda x: x.permute(2, 0, 1), lambda x: x.flip(1)]
    functions += [lambda x: x[1:, ::2, 3], lambda x: x[:1].expand(3, 2, 4, 5), torch.triu]
    functions += [lambda x: torch.cat(x.chunk(2, 1)[::-1], 2), lambda x: x.roll(2, 0)]
    functions += [lambda x: x.repeat_interleave(3, 1), lambda x: F.pad(x, (1, 2), "reflect")]
    functions += [lambda x: x[:, ids], lambda x: x.unfold(0, 3, 2), lambda x: x + x.detach() ** 2]
    functions += [lambda x: x.view(20, 6).gather(0, ids.repeat(6, 2))]
    functions += [lambda x: F.embedding(ids, x.view(30, 4), padding_idx=1)]
    functions += [lambda x: F.embedding(ids.repeat(4, 1), x.view(30, 4), scale_grad_by_freq=True)]
    each_on_its_own(functions, leaf(6, 4, 5))


def test_scatters():
    ids = torch.tensor([[0, 0, 0, 2], [1, 2, 1, 1]])
    functions = [lambda x, v: x.scatter(1, ids[:, 2:] * 0 + torch.tensor([2, 0]), v[:, :2])]
    for kind in ("sum", "prod", "amax", "amin", "mean"):
        functions.append(lambda x, v, kind=kind: x.scatter_reduce(1, ids, v, kind))
    x, values = leaf(values=[[2, 1, 0], [5, -1, 3]]), leaf(values=[[2, 2, 1, 4], [0, 3, -1, -1]])
    each_on_its_own(functions, x, values)


def test_matmuls_and_norms():
    def layers(x, w, square, gain, bias):
        yield from (F.linear(x, w), x @ w.T[None], x.mT @ x, x[0] @ x.mT, x[0, 0] @ w[0])
        yield from (F.layer_norm(x, [5], gain, bias), F.rms_norm(x, [5], gain, 0.1))
        yield from (F.layer_norm(x, [3, 5], square), F.group_norm(x.mT, 5, gain, bias))
        yield F.batch_norm(x.mT, None, None, gain, bias, training=True)
        yield F.cross_entropy(x[0], torch.tensor([4, -100, 0]), label_smoothing=0.1)
        classes = torch.tensor([[2, 0, 1, 1, -100]] * 2)
        yield F.cross_entropy(x, classes, torch.arange(3.0).double(), label_smoothing=0.2)

    inputs = leaf(2, 3, 5), leaf(4, 5), leaf(3, 5), leaf(5), leaf(5)
    check_gradients(lambda *x: list(layers(*x)), *inputs)


def test_convolutions():
    functions = [
        lambda x, w: F.conv2d(x, w, padding=1, groups=2),
        lambda x, w: F.conv2d(x[:, :2], w, stride=(2, 3), padding=(1, 0)),
        lambda x, w: F.conv2d(x, w[:, :1], stride=2, dilation=2, padding=2, groups=4),
        lambda x, w: F.conv1d(x[:, :2, 0], w[..., 0, :1], stride=2),
        lambda x, w: F.conv_transpose2d(x, w, stride=2, padding=1, output_padding=1, groups=2),
    ]
    each_on_its_own(functions, leaf(2, 4, 6, 7), leaf(4, 2, 3, 2))


def test_pools_give_a_tie_to_the_first():
    functions = [lambda x: F.max_pool2d(x, 3, 2, 1), lambda x: F.adaptive_max_pool2d(x, (2, 3))]
    functions += [lambda x: F.max_pool1d(x, 2, 1, dilation=3), lambda x: F.avg_pool2d(x, 2)]
    functions += [lambda x: F.avg_pool2d(x, 3, 2, 1, True, False)]
    functions += [lambda x: F.adaptive_avg_pool2d(x, (3, 20))]
    x = torch.randint(3, (2, 5, 23)).double()
    x[0, :2, :2] = -INF
    each_on_its_own(functions, x.requires_grad_())


def attention_cases(tokens):
    visible = torch.rand(tokens, tokens) < 0.7
    visible[1] = False
    attend = F.scaled_dot_product_attention
    return [
        lambda q, k, v, bias: attend(q, k, v, is_causal=True, enable_gqa=True),
        lambda q, k, v, bias: attend(q[:, :2], k, v, visible),
        lambda q, k, v, bias: attend(q, k, v, bias, scale=0.3, enable_gqa=True),
    ]


def attention_inputs(tokens, batch=2):
    shapes = (batch, 4, tokens, 8), (batch, 2, tokens, 8), (batch, 2, tokens, 6), (4, 1, tokens)
    return [leaf(*shape) for shape in shapes]


def test_attention():
    each_on_its_own(attention_cases(7), *attention_inputs(7))


def test_long_attention_holds_no_scores():
    tokens = 1030
    report = each_on_its_own(attention_cases(tokens), *attention_inputs(tokens, 1))
    assert report.arena_bytes[0] < tokens * tokens * 8


def dropping(q, k, v, bias):
    return F.scaled_dot_product_attention(q, k, v, bias, 0.3, enable_gqa=True)


def dropping_causally(q, k, v, bias):
    return F.scaled_dot_product_attention(q, k, v, None, 0.3, True, enable_gqa=True)


@pytest.mark.parametrize(
    ("function", "tokens", "options"),
    [
        (dropping, 7, {"mesh": ml.Mesh(a=2, b=3), "shard": {"x.0": "S[1], S[2]"}}),
        (dropping_causally, 1030, {}),
    ],
    ids=["short", "long"],
)
def test_attention_with_dropout(function, tokens, options):
    report = check_dropout(function, attention_inputs(tokens, 1), **options)
    assert report.arena_bytes[0] < max(tokens * tokens, 1 << 16)


@on_triton
@pytest.mark.slow_on_mock
def test_attention_with_dropout_on_triton(target):
    inputs = [x.detach().float().requires_grad_() for x in attention_inputs(5, 1)]
    check_dropout(dropping_causally, inputs, target=target, dynamic={"x.0": {2: "queries"}})


def check_dropout(function, inputs, **options):
    """The reference is written out, with the mask that the step's first key gives."""
    q, k, v, bias = inputs
    if function is dropping_causally:
        bias = torch.full((q.shape[2],) * 2, -INF).triu(1)
    scores = q @ k.repeat_interleave(2, 1).mT / math.sqrt(q.shape[-1]) + bias
    kept = ml.random.uniform(torch.tensor(0), scores.shape) >= 0.3
    y = (scores.softmax(-1) * kept / 0.7) @ v.repeat_interleave(2, 1)
    program, arguments, names = compile_gradients(function, inputs, **options)
    wanted = torch.autograd.grad(y, inputs[: len(names)], arguments[-1])
    with program:
        torch.testing.assert_close(program(*arguments), wanted)
    return program.report


def test_dynamic_sizes():
    def model(q, k, v, bias):
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return mixed.flatten(1).mean(1), F.avg_pool1d(bias, 3, 2)[..., 1:]

    dynamic = {f"x.{n}": {2: "tokens"} for n in range(4)}
    check_gradients(model, *attention_inputs(9), dynamic=dynamic)


def test_a_masked_branch_leaks_no_nan():
    """PyTorch itself gives NaN here."""

    def pointwise(x):
        return torch.where(x > 0, x.sqrt() * x.log() / x, x * 2)

    program, (x, key, g), wanted = compile_gradients(pointwise, (leaf(values=[-1, 0, 1]),))
    with program:
        torch.testing.assert_close(program(x, key, g), g * torch.tensor([2, 2, 1]))
    assert all(each.isnan().any() for each in wanted.values())


def mixed_layers(x, w, filters, gain, table, ids):
    tokens = F.rms_norm(F.embedding(ids, table), [16], gain)
    q, k, v = F.linear(tokens, w).view(2, 5, 3, 2, 16).permute(2, 0, 3, 1, 4)
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
    loss = F.cross_entropy(F.silu(mixed).flatten(0, 1), ids.flatten())
    return loss, F.max_pool2d(F.conv2d(x, filters, stride=2, padding=1), 2).cumsum(1)


def mixed_inputs(dtype):
    shapes = (2, 3, 8, 8), (96, 16), (4, 3, 3, 3), (16,), (32, 16)
    x, w, *others = (leaf(*shape, dtype=dtype) for shape in shapes)
    return x, (w.detach() / 4).requires_grad_(), *others, torch.randint(32, (2, 5))


@on_triton
@pytest.mark.slow_on_mock
def test_on_triton(target):
    check_gradients(mixed_layers, *mixed_inputs(torch.float32), tolerance=1e-4, target=target)


@pytest.mark.parametrize("own", [False, True], ids=["converted", "in the model"])
def test_in_bf16(own):
    inputs = mixed_inputs(torch.bfloat16 if own else torch.float32)
    check_gradients(mixed_layers, *inputs, tolerance=4e-2, precision=None if own else "bf16")
