"""Each family of ATen ops, compiled and compared with eager PyTorch."""

import math

import pytest
import torch
import torch.nn.functional as F
from targets import on_every_target
from torch import nn

import meshloom as ml
from meshloom.frontends.pytorch.decomposing import decompositions
from meshloom.frontends.pytorch.table import rule_for


class Formulas(nn.Module):
    """A function of some tensors, as a module."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def _operands():
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    return {
        "x": normal(3, 4),
        "y": normal(3, 4),
        "v": normal(4),
        "w": normal(5, 4),
        "t": normal(2, 3, 4),
        "s": normal(),
        "q": normal(2, 4, 3, 8),
        "k": normal(2, 2, 5, 8),
        "h": normal(3, 4).bfloat16(),
        "f": normal(3, 4).half(),
        "i": torch.tensor([[7, -7, 0, 3], [-2, 5, 9, -9], [1, 4, -4, 2]]),
        "j": torch.tensor([2, -3, 4, -1], dtype=torch.int32),
        "n": torch.tensor([[2, 0], [1, 2]]),
        "m": normal(3, 4) > 0,
        "b": torch.tensor([[0, 1, 127, 128], [255, 200, 3, 9], [77, 254, 130, 5]]).byte(),
        "c": torch.tensor([3, 0, 1]),
        "p": normal(3, 4).softmax(1),
        "u": normal(2, 4, 3, 4, 5),
        "e": torch.tensor([-math.inf, -2.5, -1e-10, 0.0, 1e-7, 0.5, 1.5, 95, math.inf, math.nan]),
    }


def writes_in_place(x, y, m):
    out = x * 2
    row = out[1]
    out[:, 1:3] += y[:, :2]
    out[0] = 7
    out[:, ::3] = -y[:, :2]
    out[m] = 0.5
    row.mul_(3)
    return out.t().relu_(), row


def assigned(x, index, values):
    x = x.clone()
    x[index] = values
    return x


def without_gradients(x):
    with torch.enable_grad():
        y = x + 1
    return y.detach() * 2


einsum, sdpa = torch.einsum, F.scaled_dot_product_attention

# A formula's parameters name its operands.
FORMULAS = {
    "arithmetic": lambda x, y, v: (x + v, x - y, 2 - x, x * 3, x / y, 1 / x, -x, x.add(y, alpha=2)),
    "functions": lambda x: (
        *(x.exp(), x.sin(), x.cos(), x.tan(), x.tanh(), x.erf(), x.abs().sqrt()),
        *(x.abs().log(), x.abs().log2(), x.abs().log10(), x.abs().rsqrt()),
    ),
    "powers": lambda x, i: (x**2, x**3, x**0, x**-2, x.abs() ** 0.5, x.abs() ** x, 2**x, i**3),
    "extreme values": lambda e: (
        *(e.log1p(), e.expm1(), e.round(), e.trunc(), e.floor(), e.ceil(), e.sign()),
        *(e.isnan(), e.isinf(), e.relu(), e.clamp(-1, 1), F.softplus(e), F.elu(e)),
    ),
    "integers": lambda i, j: (
        *(i + j, i // j, i % j, i / j, i.div(j, rounding_mode="trunc"), i // 2, j * 3),
        *(i & j, i | 1, i ^ j, ~i, i.fmod(j), i.abs(), i.floor(), i.sign()),
    ),
    "promotion": lambda x, h, f, i, j, m, s: (
        *(x + h, h + f, i + 0.5, j + i, m + m, m * x, m + 1, h * s, i * s, j.sin()),
        *(x.long(), x.bool(), i.half(), h.type_as(x), x.double() * 0.1),
    ),
    "comparisons": lambda x, y, i, m: (
        *(x < y, x <= 0, x > y, x >= 0.5, i == 3, i != x, i > 2.5, m > (x > y)),
        *(~m, m & (x > y), torch.logical_or(x, i), torch.logical_not(i)),
    ),
    "integer bits": lambda i, j, c: (
        *(i << c[:, None], i >> c[:, None], j << 31, i >> 64, i**7, i ** j.long(), 2**c),
    ),
    "bytes": lambda b, x, i: (
        *(b + b, b * 3, b // 7, b > 130, b / 255, -b, ~b, b >> 1, b + i, b.sum(0), b.any(1)),
        *(b.max(), b.char(), b.half(), x.abs().byte(), b.sort().values, b.clamp(10, 200)),
    ),
    "trigonometry": lambda e, x: (
        *(f(v) for v in (e, x * 1e-4, x / 3) for f in (torch.asin, torch.acos, torch.atanh)),
        *(f(v) for v in (e, x * 1e20) for f in (torch.atan, torch.asinh, torch.acosh)),
        *(e.sinh(), e.cosh(), e.atan2(-e[:, None]), e.hypot(e[:, None]), e.fmax(e[:, None])),
    ),
    "choices": lambda x, y, t, m, i: (
        *(torch.where(m, x, y), torch.where(m, 1.5, i), x.masked_fill(m, -math.inf)),
        *(t.tril(), t.triu(1), m.tril(-1), x.clamp(max=y), i.clamp(min=0.5), x.maximum(y)),
    ),
    "activations": lambda x: (
        *(x.sigmoid(), F.silu(x), F.gelu(x), F.gelu(x, approximate="tanh"), F.relu6(x * 9)),
        *(F.leaky_relu(x, 0.2), F.elu(x, 0.5), F.softplus(x, 2, 1), F.dropout(x, training=False)),
    ),
    "products": lambda x, w, v, t: (
        *(F.linear(t, w, w[:, 0]), F.linear(v, w), t @ w.T, t @ v, v @ w.T, v @ v, x.mm(w.t())),
        *(t.bmm(t.mT), torch.addmm(w[:, 0], x, w.T, beta=2, alpha=0.5), x @ t.transpose(1, 2)),
    ),
    "einsum": lambda t, w, x, q, v: (
        *(einsum("abc,dc->dab", t, w), einsum("bhqd,bhkd->bhqk", q, q), einsum("ab,ab", x, x)),
        *(einsum("...c,c", t, v), einsum("a...,...->...", t, x), einsum("abc->ca", t)),
        *(einsum("ab,cb,b->c", x, w, v), einsum("a,b", v, v), einsum("ab,cb", x, w[:, :1])),
    ),
    "attention": lambda q, k, x: (
        *(sdpa(q, q, q), sdpa(q, q, q, is_causal=True, scale=0.3), sdpa(x, x, x)),
        sdpa(q, k, k[..., :6], is_causal=True, enable_gqa=True),
        sdpa(q, k[:1, :1], k[0, 0]),
    ),
    "attention masks": lambda q, m, x: (
        sdpa(q, q, q, m[:, :3] & (torch.arange(3) > 0)[:, None]),
        sdpa(q, q, q, x[:1, :3]),
    ),
    "reductions": lambda t, i, m, s: (
        *(t.sum(), t.sum((0, -1), True), t.mean(1), t.prod(2), t.amax((1, 2)), t.min(), m.sum(0)),
        *(*t.max(1), t.argmin(), i.argmax(1, True), m.any(1), m.all(), i.all(0), s.sum(0)),
        i.sum(1, dtype=torch.float32),
    ),
    "statistics": lambda t: (
        *(t.var(), t.var(1, unbiased=False), t.std((0, 2), correction=2, keepdim=True)),
        *(t.norm(dim=1), F.normalize(t, p=1), t.norm(p=3), t.norm(p=math.inf, dim=0)),
    ),
    "norms": lambda t, x, v, h: (
        *(t.softmax(1), t.log_softmax(-1), h.softmax(0, torch.float32), F.rms_norm(t, [4], v)),
        *(F.layer_norm(t, [3, 4], x, -x), F.layer_norm(t, [4], None, v), F.rms_norm(t, [3, 4])),
    ),
    "channel norms": lambda q, x, v: (
        *(F.group_norm(q, 2, v, -v), F.group_norm(x, 1), F.batch_norm(x, v, v * v)),
        F.batch_norm(q, v, v.exp(), -v, v),
    ),
    "views": lambda t, v: (
        *(t.view(6, -1), t.permute(2, 0, -2).flatten(1), t.unflatten(2, (2, 2)), t.flip(0, 2)),
        *(t[:1, None].squeeze(), v.expand(2, 3, -1), t.transpose(0, 2).contiguous()),
    ),
    "slices": lambda t: (
        *(t[1], t[:, -1], t[..., 1::2], t[:, -9:2], t[:, 1:99], t[:, 2:1], t.narrow(2, -3, 2)),
        *(*t.split(3, 2), *t.split([1, 2], 1), *t.chunk(3, -1), *t.unbind(1)),
    ),
    "joins": lambda x, y, i, v: (
        *(torch.cat([x, i, y], -1), torch.stack([x, y], 1), x.repeat(2, 1, 3)),
        *(x.repeat_interleave(2, 0), x.repeat_interleave(2), F.pad(x, (1, -2, 0, 2), value=3)),
    ),
    "lookups": lambda t, w, n: (
        *(F.embedding(n, w), t.index_select(1, n[0]), t[:, n - 3], t[:, n, -n], t[n - 1, :, n]),
        *(w.gather(1, n), t.gather(-2, n[None]), w.take_along_dim(n[:1], 1), F.one_hot(n, 4)),
        *(t.take(n - 3), t.take(n[0, 0]), t[0, 0, 0].take(n[0, 0] * 0 - 1)),
    ),
    "creation": lambda x, i: (
        *(torch.zeros(2, 3), torch.ones_like(i), x.new_full((2,), 1.5), torch.full((2,), True)),
        *(torch.arange(7, 0, -2), torch.arange(0.5, 2, 0.4), torch.eye(2, 3)),
        x + torch.tensor([1.0, 2, 3, 4]),
    ),
    "decomposed": lambda x, t, w, v: (
        F.batch_norm(x, v, v * v),
        *(F.mish(x), F.hardswish(x), F.glu(x), x.roll(1, 1), F.pad(t, (2, 1), "reflect")),
        *(x.logsumexp(1), t.movedim(0, 2), torch.outer(x[0], w[0]), x.lerp(t, 0.25)),
        *(F.conv1d(t, t), F.cross_entropy(x, x.argmax(1)), *t.topk(2), *t.aminmax(dim=1)),
    ),
    "writes in place": writes_in_place,
    "grad modes": without_gradients,
}

ON_EVERY_TARGET = {
    "selection": lambda t, e, h, i, s: (
        *(*t.topk(2), *t.topk(2, 1, largest=False), *t.topk(0), *t.kthvalue(2, 1, True)),
        *(*e.topk(3), *e.topk(3, largest=False), *h.topk(1, 0), *i.topk(4), *s.topk(1)),
    ),
    "sorting": lambda t, e, m, i: (
        *(*t.sort(1), *e.sort(descending=True), t.argsort(0), *m.sort(stable=True), t.msort()),
        (i // 4).argsort(dim=1, descending=True, stable=True),
    ),
    "convolution": lambda t, q, k, v, u: (
        *(F.conv1d(t, t[..., :2], v[:2], 2, 3), F.conv1d(t[0], t, padding="same", dilation=2)),
        *(F.conv2d(q, k[:, :, :2, :3], None, (1, 2), (0, 1), (2, 1), 2), F.conv2d(q, q)),
        F.conv2d(q, q.view(8, 1, 3, 8)[..., :3], padding=1, groups=4),
        F.conv3d(u, u[:, :, :2, :2, :3], v[:2], (1, 2, 1), 1),
    ),
    "transposed convolution": lambda t, q, v, u: (
        F.conv_transpose1d(t, t.transpose(0, 1), v[:2], 3, 2, 1, dilation=2),
        F.conv_transpose2d(q, q.view(4, 2, 8, 3)[:, :, :2], v, 2, (0, 1), (1, 0), 2),
        F.conv_transpose3d(u[0], u.transpose(0, 1)[:, :, :2, :1, :2], stride=(1, 2, 1)),
    ),
    "max pools": lambda t, q, u, e, h: (
        *(F.max_pool1d(t, 2), F.max_pool1d(h, 3, 2, 1), F.max_pool2d(q, (2, 3), 1, 1, (1, 2))),
        *(F.max_pool2d(q[0], 2, ceil_mode=True), F.max_pool3d(u, 3, 2, 1, ceil_mode=True)),
        *F.max_pool2d(q.round(), 3, (1, 2), 1, return_indices=True),
        *F.max_pool1d(torch.cat([e[:1], e, e.flip(0)])[None], 3, 2, 1, return_indices=True),
    ),
    "average pools": lambda t, q, u, h: (
        *(F.avg_pool1d(t, 3, 2, 1), F.avg_pool1d(h, 2), F.avg_pool2d(q, 2, divisor_override=3)),
        *(F.avg_pool2d(q, 3, (2, 3), 1, True, counted) for counted in (True, False)),
        *(F.avg_pool3d(u, (2, 3, 2), ceil_mode=True), F.avg_pool2d(q[0], 3, 2, 1, True)),
    ),
    "adaptive pools": lambda t, q, u: (
        *(F.adaptive_avg_pool1d(t, 3), F.adaptive_avg_pool2d(q, 1), F.adaptive_max_pool1d(t, 7)),
        *(F.adaptive_avg_pool2d(q, (None, 5)), F.adaptive_avg_pool3d(u, (2, 2, 7))),
        *(F.adaptive_max_pool3d(u[0], 2), *F.adaptive_max_pool2d(q, (2, 3), return_indices=True)),
    ),
    "class losses": lambda x, c, p, v, t, n: (
        *(F.cross_entropy(x, c), F.cross_entropy(v, c[0]), F.cross_entropy(x, c * 0 - 100)),
        *(F.cross_entropy(x, p, v.abs(), label_smoothing=0.2), F.nll_loss(x, c, v, ignore_index=3)),
        F.cross_entropy(t, n.repeat(1, 2), p[:, 0], ignore_index=1, reduction="none"),
        *(
            F.cross_entropy(x, c, v.abs(), ignore_index=0, reduction=how, label_smoothing=0.1)
            for how in ("none", "mean", "sum")
        ),
    ),
    "other losses": lambda x, y, p, v: (
        *(F.mse_loss(x, y), F.l1_loss(x, y, reduction="sum"), F.mse_loss(x, y, reduction="none")),
        *(F.smooth_l1_loss(x, y, beta=0.5), F.huber_loss(x, y), F.kl_div(x, p, reduction="sum")),
        *(F.binary_cross_entropy(p, p.round(), v), F.binary_cross_entropy(p.round(), p)),
        F.binary_cross_entropy_with_logits(x * 99, p, v, pos_weight=v.abs()),
    ),
    "spreads": lambda t, e, h: (
        *(*torch.var_mean(t, 1), *torch.std_mean(t, (0, 2), correction=0, keepdim=True)),
        *(t.logsumexp((0, 2), True), e[:, None].logsumexp(1), e[:8].logsumexp(0), h.logsumexp(1)),
    ),
    "float division": lambda x, y, s: (
        *(x // y, x % y, x.fmod(y), (x * 1e6) % 0.3, (s * 0 + 1) // 0.1, x // 0),
    ),
    "scatters": lambda x, y, n, c, t, m, v: (
        *(x.scatter(0, n, y), x.scatter(1, n, 2.5), x.scatter_add(1, n // 2, y)),
        *(x.scatter_reduce(1, n // 2, y, how, include_self=False) for how in ("amax", "mean")),
        *(x.index_add(1, c // 2, y[:, :3], alpha=2), x.index_copy(1, c, y[:, 1:])),
        *(
            t.index_put((n // 2, -n), v, accumulate=True),
            assigned(t, (n[0] // 2, ..., c[:2]), v[:3]),
        ),
        *(x.masked_scatter(m, t), assigned(t, (..., c[:, None] > x[0] * 0), v[0])),
    ),
    "scans": lambda t, i, e: (
        *(t.cumprod(1), t.logcumsumexp(2), *i.cummin(1), *e.cummax(0), e.flip(0).logcumsumexp(0)),
    ),
    "searches": lambda t, x, v, e: (
        *(*t.median(2), *e.median(0), e.nanmedian(), torch.bucketize(t, v.sort().values)),
        torch.searchsorted(x.sort().values, x, right=True),
    ),
    "windows": lambda t, q, x: (
        *(t.unfold(2, 2, 1), t.diagonal(1, 2, 1), t.diagonal_scatter(x[:2, :3], -1, 2, 1)),
        *(einsum("aii->ia", t[..., :3]), (t * 2).as_strided((3, 2), (5, 1), 2)),
        F.fold(t.view(1, 4, 6), (3, 4), 2),
    ),
    "sampling": lambda q, t, w, c: (
        F.grid_sample(q, t.view(2, 2, 3, 2), align_corners=False),
        F.grid_sample(q, t.view(2, 2, 3, 2), "nearest", "reflection", True),
        *(F.interpolate(q, (4, 5), mode=mode) for mode in ("nearest", "bilinear")),
        *(torch.cdist(t, w), F.pdist(w, 1), F.embedding_bag(c, w, torch.tensor([0, 2, 2]))),
    ),
    "norms without statistics": lambda q, v: (
        *(F.instance_norm(q, weight=v), F.batch_norm(q, None, None, v, training=True)),
        *torch.native_layer_norm(q, [8], None, None, 1e-5),
    ),
    "margins": lambda t: (
        *(t.roll(5), t.roll((1, -5, 0), (0, 2, 1)), t.roll(3, 1), t[:0].roll(1, 0)),
        *(F.pad(t, (3, 1, 0, 2), mode) for mode in ("reflect", "replicate", "circular")),
        *(F.pad(t, (-2, 2), mode) for mode in ("reflect", "replicate", "circular")),
    ),
}
"""The families that need kernels of their own, or index in ways that no other op does."""


def inputs_of(formula):
    operands = _operands()
    code = formula.__code__
    return tuple(operands[name] for name in code.co_varnames[: code.co_argcount])


def compiled_and_eager(formula, target="cpu"):
    inputs = inputs_of(formula)
    with ml.compile(Formulas(formula), inputs, target=target) as program:
        return program(*inputs), formula(*inputs)


@pytest.mark.parametrize("family", FORMULAS)
def test_gives_what_pytorch_gives(family):
    torch.testing.assert_close(*compiled_and_eager(FORMULAS[family]), equal_nan=True)


@on_every_target
@pytest.mark.parametrize("family", ON_EVERY_TARGET)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.slow_on_mock
def test_gives_what_pytorch_gives_on_every_target(family, target):
    results = compiled_and_eager(ON_EVERY_TARGET[family], target)
    torch.testing.assert_close(*results, equal_nan=True)


@pytest.mark.parametrize(
    ("family", "dim"),
    [("scatters", 0), ("scatters", -1), ("scans", -1), ("searches", -1), ("windows", -1)],
)
def test_gives_what_pytorch_gives_with_every_input_sharded(family, dim):
    inputs = inputs_of(formula := ON_EVERY_TARGET[family])
    shard = {f"tensors.{n}": f"S[{dim % x.dim()}]" for n, x in enumerate(inputs)}
    model, mesh = Formulas(formula), ml.Mesh(tp=3)
    with ml.compile(model, inputs, mesh=mesh, shard=shard, target="cpu") as program:
        torch.testing.assert_close(program(*inputs), formula(*inputs), equal_nan=True)


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, at: x.scatter_add(0, at, x),
        lambda x, at: x.index_put((at,), x[:2]),
        lambda x, at: assigned(x, x < at[1], x[:2]),
    ],
    ids=["scatter", "put", "mask"],
)
def test_values_without_a_place_are_refused(formula):
    x, at = torch.arange(4.0), torch.tensor([0, 2])
    with ml.compile(Formulas(formula), (x, at), target="cpu") as program:
        torch.testing.assert_close(program(x, at), formula(x, at))
        with pytest.raises(ml.Error, match="outside"):
            program(x, at * 2)


@on_every_target
def test_constants_of_unsigned_bytes(target):
    def formula(x):
        padded = F.pad(x, (1, 2), value=200)
        return padded, x.masked_fill(x > 150, 255), x.cummax(1).values, F.max_pool2d(x[None], 2)

    x = (torch.arange(12).view(3, 4) * 83 % 256).to(torch.uint8)
    with ml.compile(Formulas(formula), (x,), target=target) as program:
        torch.testing.assert_close(program(x), formula(x))


def test_differences():
    def formula(x, i, m, h):
        return (
            *(x.diff(), x.diff(2, 0), x.diff(0, prepend=x), x.diff(5), x.diff(1, 0, x[:1], x)),
            *(i.diff(append=x), i.diff(3), m.diff(2), m.diff(prepend=i), h.diff(3)),
        )

    torch.testing.assert_close(*compiled_and_eager(formula))


def test_dynamic_lengths():
    def formula(x, w):
        return (
            *(*x.topk(3), x.argsort(), x.roll(7, 2), x.roll(-1, 2), F.pad(x, (2, 1), "reflect")),
            *(F.conv1d(x, w, stride=2, padding=1), F.conv_transpose1d(x, w, stride=2)),
            F.cross_entropy(x, x.argmin(1), label_smoothing=0.1),
            x.diff(n=2, prepend=x[..., :1]),
        )

    model, w, dynamic = Formulas(formula), torch.randn(3, 3, 2), {"tensors.0": {2: "n"}}
    with ml.compile(model, (torch.randn(2, 3, 9), w), dynamic=dynamic) as program:
        for x in (torch.randn(2, 3, length) for length in (3, 7, 300)):
            torch.testing.assert_close(program(x, w), formula(x, w))
        with pytest.raises(ml.Error, match="needs n to be at least 3"):
            program(torch.randn(2, 3, 2), w)


@on_every_target
@pytest.mark.slow_on_mock
def test_pools_of_dynamic_lengths(target):
    def formula(x):
        return (
            *(F.max_pool2d(x, 3, 2, 1), F.avg_pool1d(x, 3, 2, 1, count_include_pad=False)),
            *(F.max_pool2d(x, 2, ceil_mode=True), F.avg_pool2d(x, 2, ceil_mode=True)),
            *(F.adaptive_avg_pool2d(x, (2, 3)), F.adaptive_max_pool2d(x, 2)),
        )

    model, dynamic = Formulas(formula), {"tensors.0": {2: "n"}}
    with ml.compile(model, (torch.randn(2, 3, 9),), dynamic=dynamic, target=target) as program:
        for x in (torch.randn(2, 3, length) for length in (5, 9, 70)):
            torch.testing.assert_close(program(x), formula(x))


def test_a_class_that_does_not_exist_is_refused():
    x, classes = torch.ones(2, 4), torch.tensor([1, 4])
    for formula in (F.cross_entropy, lambda x, classes: x * F.one_hot(classes, 4)):
        program = ml.compile(Formulas(formula), (x, classes % 4))
        with program, pytest.raises(ml.Error, match=r"outside \[0, 4\)"):
            program(x, classes)


def test_a_scalar_is_not_rounded_to_16_bits():
    results = compiled_and_eager(lambda h, f: (h * 1.003, f * 1.0004, (f * 1e-3) * 70000.0))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_log1p_and_expm1_keep_small_values():
    results = compiled_and_eager(lambda x: ((x * 1e-6).log1p(), (x * 1e-6).expm1()))
    torch.testing.assert_close(*results, rtol=1e-6, atol=0)


def test_an_index_past_its_own_dimension_is_refused():
    with pytest.raises(ml.Error, match=r"outside \[0, 4\)"):
        x, rows, columns = torch.ones(3, 4), torch.tensor([0]), torch.tensor([4])
        with ml.compile(Formulas(lambda x, i, j: x[i, j]), (x, rows, columns)) as program:
            program(x, rows, columns)


@pytest.mark.parametrize("layer", [nn.TransformerEncoderLayer, nn.TransformerDecoderLayer])
def test_pytorchs_own_layers(layer):
    model = layer(8, 2, 16, batch_first=True).eval()
    inputs = (torch.randn(2, 3, 8),) * (1 + (layer is nn.TransformerDecoderLayer))
    with ml.compile(model, inputs, target="cpu") as program:
        torch.testing.assert_close(program(*inputs), model(*inputs))


def test_a_bilinear_layer():
    model, inputs = nn.Bilinear(3, 4, 5), (torch.randn(2, 6, 3), torch.randn(2, 6, 4))
    with ml.compile(model, inputs, target="cpu") as program:
        torch.testing.assert_close(program(*inputs), model(*inputs))


def test_an_op_with_effects_is_refused_by_its_name():
    with pytest.raises(ml.Error, match=r"linalg_inv.*: it is not supported"):
        ml.trace(Formulas(torch.linalg.inv), (torch.eye(3),))


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_recurrent_layers(layer):
    model, x = layer(3, 4, bidirectional=True).eval(), torch.randn(2, 1, 3)
    with ml.compile(model, (x,), target="cpu") as program:
        torch.testing.assert_close(program(x), model(x))


def test_core_aten_is_covered_but_for_what_the_docs_list():
    names = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    pairs = (name.partition(".") for space, _, name in names if space == "aten")
    ops = (getattr(getattr(torch.ops.aten, name), kind or "default") for name, _, kind in pairs)
    known = decompositions()
    left = {
        op.overloadpacket.__name__
        for op in ops
        if torch.Tag.core in op.tags and not rule_for(op) and op not in known
    }
    # Sizes are read from the trace, and `resize_` is traced as `resize`.
    left = {name for name in left - {"resize_"} if "backward" not in name and "sym_" not in name}
    assert left == {"_fft_c2r", "_fft_r2c", "nonzero", "randperm"}
