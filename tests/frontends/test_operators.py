"""Each family of ATen ops, compiled and compared with eager PyTorch."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import meshloom as ml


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
        w.gather(1, n),
    ),
    "creation": lambda x, i: (
        *(torch.zeros(2, 3), torch.ones_like(i), x.new_full((2,), 1.5), torch.full((2,), True)),
        *(torch.arange(7, 0, -2), torch.arange(0.5, 2, 0.4), torch.eye(2, 3)),
        x + torch.tensor([1.0, 2, 3, 4]),
    ),
    "decomposed": lambda x, t, w, v: (
        F.batch_norm(x, v, v * v),
        *(F.mish(x), F.hardswish(x), F.glu(x), x.roll(1, 1)),
        *(x.logsumexp(1), t.movedim(0, 2), torch.outer(x[0], w[0]), x.lerp(t, 0.25)),
    ),
    "writes in place": writes_in_place,
    "grad modes": without_gradients,
}


def compiled_and_eager(formula):
    operands = _operands()
    code = formula.__code__
    inputs = tuple(operands[name] for name in code.co_varnames[: code.co_argcount])
    with ml.compile(Formulas(formula), inputs, target="cpu") as program:
        return program(*inputs), formula(*inputs)


@pytest.mark.parametrize("family", FORMULAS)
def test_gives_what_pytorch_gives(family):
    torch.testing.assert_close(*compiled_and_eager(FORMULAS[family]), equal_nan=True)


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
