"""The user's rules reach the ops that they name, and nothing else."""

import re
import warnings

import numpy as np
import pytest
import torch
from graphs import Graph, check
from targets import on_every_target
from torch import nn
from xdsl.context import Context

import meshloom as ml
from meshloom.dialects.text.module import parse, print_module
from meshloom.lowering.legalize_ops import LegalizeOps
from meshloom.tools.opt import main

X = torch.randn(2, 8, generator=torch.Generator().manual_seed(0))
SIZES = {"body.0": 8 * 16, "body.2": 16 * 4, "head": 4 * 2}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 16, False), nn.ReLU(), nn.Linear(16, 4, False))
        self.head = nn.Linear(4, 2, False)

    def forward(self, x):
        return self.head(self.body(x))


@pytest.fixture(scope="module")
def model():
    return torch.export.export(Model().eval(), (X,))


@pytest.fixture(autouse=True)
def registry(monkeypatch, tmp_path):
    """The cache is on, since no rule may be lost to it."""
    monkeypatch.setattr(ml.Precision, "registered", {})
    monkeypatch.setenv("MESHLOOM_CACHE_DIR", str(tmp_path / "cache"))


def wide_modules(model, **options):
    with ml.compile(model, precision=ml.Precision("f16", **options), target="cpu") as program:
        torch.testing.assert_close(program(X), model.module()(X), atol=2e-3, rtol=0)
    extra = program.report.weight_bytes[0] // 2 - sum(SIZES.values())
    return [name for name, size in SIZES.items() if extra & size]


@pytest.mark.parametrize(
    ("overrides", "wide"),
    [
        ({}, []),
        ({"head": "never"}, ["head"]),
        ({"*.2": "never"}, ["body.2"]),
        ({"body.0.weight": "never"}, ["body.0"]),
        ({"body.2": "always", "body": "never"}, ["body.0"]),
        ({"head": "always", "linear": "never"}, ["body.0", "body.2"]),
        (
            {"linear": lambda op: "never" if op.results[0].shape[-1] < 8 else None},
            ["body.2", "head"],
        ),
    ],
)
def test_overrides(model, overrides, wide):
    assert wide_modules(model, overrides=overrides) == wide


def test_a_registration_holds_until_it_is_taken_back_and_yields_to_overrides(model):
    assert wide_modules(model) == []
    ml.Precision.register("relax.linear", lambda op: "never" if op.module == "head" else "always")
    assert wide_modules(model) == ["head"]
    assert wide_modules(model, overrides={"linear": "always"}) == []
    ml.Precision.register("relax.linear", None)
    assert wide_modules(model) == []


def test_results_in_another_type_and_the_module_unchanged(model):
    before = print_module(module := ml.trace(model))
    weights = {name: value.detach() * 1e-7 for name, value in model.state_dict.items()}
    precision = ml.Precision("f16", overrides={"head": "never"}, results="f16")
    with ml.compile(module, weights=weights, precision=precision, target="cpu") as program:
        assert program(X).dtype is torch.float16
    assert print_module(module) == before


@on_every_target
@pytest.mark.parametrize(
    ("rule", "wanted"),
    [("always", 2**24), ("always:f64:f32", 2**24 + 2), (("never", None, "bf16"), 2**24)],
)
def test_accumulation_and_output_types(target, rule, wanted):
    x = (g := Graph()).input("x", 1, 3, values=[[2**24, 1, 1]])
    module = g.module(g.linear(x, g.weight("w", 1, 3, values=[[1, 1, 1]])))
    precision = ml.Precision("bf16", overrides={"linear": rule})
    with ml.compile(module, weights=g.weights, precision=precision, target=target) as program:
        assert program(g.inputs["x"]).item() == wanted


def kernels():
    """Two calls of a kernel, with what they should give."""
    g = Graph()
    y = g.linear(g.linear(g.input("x", 2, 8), g.weight("a", 8, 8)), g.weight("b", 8, 8))
    LegalizeOps().apply(Context(), module := g.module(y))
    return parse(print_module(module).replace("@linear", "@mine")), g, y.array


def test_a_kernel_without_a_class():
    module, g, _ = kernels()

    def compiled(**options):
        ml.compile(module, weights=g.weights, precision=ml.Precision("f16", **options)).close()

    for _ in range(2):
        with pytest.warns(UserWarning, match=r"@mine \(2 calls\)") as caught:
            compiled()
        assert len(caught) == 1
    with pytest.raises(ml.Error, match="no class is set for @mine"):
        compiled(missing="error")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        compiled(missing="ignore")
        compiled(overrides={"mine": "never"}, missing="error")


@on_every_target
@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_a_kernel_with_a_class_converts(target, dtype):
    module, g, wanted = kernels()
    precision = ml.Precision(dtype, overrides={"mine": "always"}, missing="error")
    with ml.compile(module, weights=g.weights, precision=precision, target=target) as program:
        np.testing.assert_allclose(program(g.inputs["x"]), wanted, atol=3e-2)
    assert program.report.weight_bytes == [2 * 2 * 64]


def test_opt_runs_a_file_of_registrations(tmp_path, capsys):
    (rules := tmp_path / "rules.py").write_text(
        "import meshloom as ml\nml.Precision.register('mine', lambda op: ('always', 'f32', 'f16'))"
    )
    (path := tmp_path / "in.mlir").write_text(print_module(kernels()[0]))
    assert not main([str(path), "-p", f'to-mixed-precision{{dtype=f16 rules="{rules}"}}'])
    assert len(re.findall(r'"never".*: !relax.tensor<\[2, 8\], f16>', capsys.readouterr().out)) == 2
    assert not ml.Precision.registered


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int8"}, 'no precision "int8"'),
        ({"overrides": {"linaer": "never"}}, r'matches no op.*\n.*did you mean "linear"'),
        ({"overrides": {"w": "sometimes"}}, "is no precision class"),
        ({"overrides": {"w": "always:f16"}}, 'no accumulation type "f16"'),
        ({"overrides": {"w": lambda op: 1 / 0}}, 'function for "w" failed on linear: division'),
        ({"overrides": ["w"]}, "must be a dict"),
        ({"missing": "quiet"}, 'missing is "ignore"'),
        ({"weights": "int2"}, 'weights is "int8", "fp8" or "int4"'),
        ({"group_size": 64}, "needs weights"),
        ({"weights": "int8", "group_size": 0}, "a group has 8 or more"),
    ],
)
def test_bad_options_are_refused(options, message):
    y = (g := Graph()).linear(g.input("x", 2, 8), g.weight("w", 8, 8))
    with pytest.raises(ml.Error, match=message):
        check(g, y, precision=ml.Precision(**options))
