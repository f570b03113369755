"""Results at the edges of arithmetic are eager PyTorch's, or errors, on any mesh."""

import math

import pytest
import torch
import torch.nn.functional as F
from targets import on_every_target
from torch import nn

import meshloom as ml

TP, X = ml.Mesh(tp=2), torch.tensor([1.0, 2, 3, 4])


class Formula(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleDict(layers)

    def forward(self, x, y=None):
        return self.function(x, y, **self.layers)


def assert_same(results, wanted):
    """Zeros too."""
    torch.testing.assert_close(results, wanted, equal_nan=True)
    for name, value in wanted.items():
        is_zero = (value == 0) & (results[name] == 0)
        assert torch.equal(results[name][is_zero].signbit(), value[is_zero].signbit()), name


@on_every_target
@pytest.mark.slow_on_mock
def test_zeros_keep_their_signs(target):
    def formulas(x, y):
        found = {name: getattr(torch, name)(x) for name in ("round", "asin", "atan", "relu")}
        found |= {"tens": x.round(decimals=-1), "//": x // y, "%": x % y, "ceil": x.ceil()}
        found |= {"above": x.clamp(min=0), "below": x.clamp(max=0), "shrink": F.softshrink(x)}
        return found | {"pad": F.pad(x, (1, 1), value=-0.0), "sum": x[:, None].sum(1), "-": -x}

    values = torch.tensor([0.0, -0.0, 0.25, -0.25, -0.5, 2, -3])
    inputs = torch.cartesian_prod(values, values[2:]).T.contiguous().unbind()
    with ml.compile(Formula(formulas), inputs, target=target) as program:
        assert_same(program(*inputs), formulas(*inputs))


def test_a_partial_sum_is_reduced_before_what_would_change_its_zeros_or_infinities():
    def formulas(x, y):
        sums = (x * (n + 2) for n in range(9))
        return {
            "divided": (next(sums).sum() / y[0]).clamp(max=5),
            "scaled": next(sums).sum() * (1 / y[0]),
            "by infinity": next(sums).sum() * math.inf,
            "by zero": -next(sums).sum() * 0,
            "negated": -next(sums).sum(),
            "product": next(sums).view(4, 1).sum(0) @ (1 / y[:1, None]),
            "looked up": (-x)[y[:1].long() + 2],
        }

    with ml.compile(Formula(formulas), (X, X), mesh=TP, shard={"x": "S[0]"}) as program:
        for x in [1.0, 2, 0, 0], [1.0, 2, -4, 0], [1.0, 2, -3, 0]:
            inputs = torch.tensor(x), torch.zeros(4)
            assert_same(program(*inputs), formulas(*inputs))


def test_a_partial_sum_still_passes_a_positive_constant():
    model = Formula(lambda x, y: x.sum() * 0.5 + y.mean())
    with ml.compile(model, (X, X), mesh=TP, shard={"x": "S[0]", "y": "S[0]"}) as program:
        assert program(X, X) == 7.5
        assert [each.bytes for each in program.report.collectives] == [4]


@pytest.mark.parametrize(("partial_sums", "wanted"), [(None, 1), ("bf16", 0)])
def test_partial_sums_cross_in_f32_unless_the_user_asks(partial_sums, wanted):
    x = torch.tensor([[256.0, 1, -256, 0]], dtype=torch.bfloat16)
    model = Formula(lambda x, y: (x.sum(), F.linear(x, y)))
    options = {"precision": ml.Precision(None, partial_sums=partial_sums), "shard": {"x": "S[1]"}}
    with ml.compile(model, (x, torch.ones_like(x)), mesh=TP, **options) as program:
        assert program(x, torch.ones_like(x)) == (1, wanted)


class Divisions(nn.Module):
    def forward(self, x, y):
        first = x // y
        return first, x % (y - 1), torch.div(x, y - 2, rounding_mode="trunc"), x.fmod(y.sum())


@on_every_target
@pytest.mark.parametrize("shard", [None, {"x": "S[1]"}])
def test_an_integer_division_by_zero_is_an_error(target, shard):
    x, y = torch.arange(-5, 5).view(2, 5), torch.tensor([3, -4, 5, 7, -2])
    options = {"mesh": TP if shard else None, "shard": shard, "target": target}
    with ml.compile(Divisions(), (x, y), **options) as program:
        for last, line in (0, 1), (1, 2), (2, 2), (-11, 2):
            where = f"test_check_arithmetic.py:{Divisions.forward.__code__.co_firstlineno + line}"
            with pytest.raises(ml.Error, match=f"divided by zero .*{where}"):
                program(x, torch.cat([y[:4], torch.tensor([last])]))
        torch.testing.assert_close(program(x, y), Divisions()(x, y))


def test_a_constant_divisor_is_checked_only_if_it_is_zero():
    at = torch.arange(4)
    with ml.compile(Formula(lambda x, y: x // 2 + x % 3), (at,)) as program:
        assert not program.session.executable.checks
    for function in (lambda x, y: x % 0), (lambda x, y: x + torch.full((), 7) // 0):
        with ml.compile(Formula(function), (at,)) as program, pytest.raises(ml.Error, match="zero"):
            program(at)


def two_layers(x, y, up, down):
    return down(up(x) * y).argmax(-1)


@on_every_target
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mesh": TP, "shard": {"layers.up.weight": "S[0]"}},
        {"mesh": ml.Mesh(tp=3), "shard": {"x": "S[0]"}},
        {"mesh": ml.Mesh(pp=2), "microbatches": 2},
    ],
    ids=["one worker", "sharded", "uneven rows", "stages"],
)
def test_an_overflow_of_f16_names_its_op_though_an_argmax_hides_it(target, options, tmp_path):
    torch.manual_seed(0)
    model = Formula(two_layers, up=nn.Linear(4, 8), down=nn.Linear(8, 5))
    x, y = torch.stack([X, -X]), torch.ones(2, 1)
    with ml.compile(model, (x, y), precision="f16", target=target, **options) as program:
        program.save(tmp_path / "saved")
    with ml.load(tmp_path / "saved") as program:
        for inputs, name in ((x * 1e5, y), "up"), ((x, y * torch.tensor([[1], [1e6]])), "down"):
            with pytest.raises(ml.Error, match=rf"of linear overflows f16 \(layers.{name}, "):
                program(*inputs)
        assert torch.equal(program(x, y), model(x, y))


def test_what_the_source_model_makes_infinite_is_no_error():
    model = Formula(lambda x, y, fc: (fc(x), (y * 2).half()), fc=nn.Linear(4, 2))
    inputs = torch.tensor([[math.inf, 0, 0, 0], [65504, 0, 0, 0]]), X * 1e5
    with ml.compile(model, inputs, precision="f16") as program:
        torch.testing.assert_close(program(*inputs), model(*inputs), rtol=1e-2, atol=0)


def test_arithmetic_that_follows_in_f16_is_checked_too():
    table = nn.Embedding.from_pretrained(torch.tensor([[1.0], [300]]))
    model = Formula(lambda x, y, table: (table(x) * table(y)).sort(0)[1], table=table)
    at = torch.tensor([0, 1])
    with ml.compile(model, (at, at), precision="f16") as program:
        program(at, at.flip(0))
        with pytest.raises(ml.Error, match="the result of multiply overflows f16"):
            program(at, at)


@pytest.mark.parametrize("precision", [None, "bf16"])
def test_other_precisions_have_no_check(precision):
    with ml.compile(nn.Linear(4, 2), (X,), precision=precision) as program:
        assert not program.session.executable.checks


def test_a_negative_index_is_named_as_it_was_given():
    with ml.compile(Formula(lambda x, y: x[y]), (X, torch.tensor([0]))) as program:
        assert program(X, torch.tensor([-4])) == 1
        with pytest.raises(ml.Error, match="the index -5,"):
            program(X, torch.tensor([-5]))
