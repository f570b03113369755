"""What a program cannot do is said in the user's terms, and leaves nothing wrong behind."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from targets import on_every_target
from torch import nn
from torch.autograd import forward_ad

import meshloom as ml
from meshloom.core.sizes import parse_size, symbol
from meshloom.dialects.text.module import parse
from meshloom.runtime.session.requirements import in_words

X = torch.tensor([1.0, 2, 3, 4])


def test_a_gradient_is_refused_where_it_would_pass_through_a_program():
    before, model, after = (nn.Linear(4, 4) for _ in range(3))
    with ml.compile(model, (X,)) as program:
        result = after(program(before(X)).relu_())
        torch.testing.assert_close(result, after(model(before(X)).relu()))
        with pytest.raises(ml.Error, match="pass through a compiled program"):
            result.sum().backward()
        with pytest.raises(ml.Error, match="pass through a compiled program"):
            torch.func.grad(lambda x: program(x).sum())(X)
        with forward_ad.dual_level(), pytest.raises(ml.Error, match="a compiled program"):
            program(forward_ad.make_dual(X, X))
        after(program(X)).sum().backward()
        with torch.no_grad():
            assert not program(X.clone().requires_grad_()).requires_grad


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x, at):
        return self.total.add_(x)[at * 2]


@on_every_target
@pytest.mark.parametrize("as_given", [torch.as_tensor, np.asarray], ids=["tensors", "arrays"])
def test_after_a_call_that_fails_late_state_must_be_reset(target, as_given):
    x, good, bad = map(as_given, (X, torch.tensor([1]), torch.tensor([2])))
    with ml.compile(Counting(), (X, torch.tensor([1])), target=target) as program:
        with pytest.raises(ml.Error, match="must have shape"):
            program(x[:3], good)
        assert program(x, good) == 3
        with pytest.raises(ml.Error, match="holds the index 4"):
            program(x, bad)
        with pytest.raises(ml.Error, match=r"(?s)an earlier call failed.*index 4.*reset\(\)"):
            program(x, good)
        program.session.reset()
        assert program(x, good) == 3


class Halves(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 2)

    def forward(self, x, at):
        return self.fc(x), at // at


def test_a_saved_program_and_its_page_hold_no_absolute_path(tmp_path):
    options = {"mesh": ml.Mesh(tp=2), "shard": {"fc.weight": "S[1]"}, "precision": "f16"}
    with ml.compile(Halves(), (X, torch.tensor([1])), **options) as program:
        program.save(tmp_path / "saved")
        program.explain().save_html(tmp_path / "page.html")
    for file in (tmp_path / "page.html", *(tmp_path / "saved").iterdir()):
        for folder in (__file__.rpartition("/tests/")[0], sys.prefix, str(tmp_path)):
            assert folder.encode() not in file.read_bytes(), file
    with ml.load(tmp_path / "saved") as loaded:
        assert loaded.report.collectives[0].cause.rpartition(":")[0].endswith(" test_refusals.py")
        assert loaded.explain().as_dict()["collectives"][0]["ops"][0]["op"] == "linear"


class Outer(nn.Module):
    def forward(self, x):
        return x[:, None] * x


def test_a_result_that_cannot_fit_is_refused_before_the_call():
    with ml.compile(Outer(), (X,), dynamic={"x": {0: "n"}}) as program:
        with pytest.raises(ml.Error, match=r"n = 1048576 does not fit: its results take 4.*TiB"):
            program(torch.ones(1 << 20))
        assert program(X)[3, 3] == 16


@pytest.mark.parametrize(
    ("size", "given", "words"),
    [
        ("min(n, 512) - n", 600, "n to be at most 512"),
        ("100 - 2 * n", 51, "n to be at most 50"),
        ("n - 3", 0, "n to be at least 3"),
        ("max(n - 1, 1 - n) - 1", 1, "n to be other than 1"),
        ("0 - mod(n, 2)", 3, ">= 0"),
    ],
)
def test_a_requirement_is_said_as_a_bound(size, given, words):
    assert in_words(parse_size(size), {symbol("n"): given}).endswith(words)


@pytest.mark.parametrize(
    ("dtype", "extra", "message"),
    [
        (torch.int8, "0.weight_scale", 'has the scale "0.weight_scale"'),
        (torch.float32, "0.weight_scale_inv", "has the scale"),
        (torch.float16, "0.scales", "has the scale"),
        (torch.int8, None, "holds 8-bit integers"),
    ],
)
def test_a_quantised_weight_is_not_taken_for_floats(dtype, extra, message):
    weights = {"0.weight": torch.ones(2, 4, dtype=dtype), "0.bias": X[:2]}
    weights |= {extra: X[:2]} if extra else {}
    with pytest.raises(ml.Error, match=f'"0.weight" {message}'):
        ml.compile(nn.Sequential(nn.Linear(4, 2)), (X,), weights=weights)


def test_unused_weights_are_named():
    model = nn.Linear(4, 2)
    with pytest.warns(UserWarning, match='does not use "second.layer"'):
        ml.compile(model, (X,), weights=model.state_dict() | {"second.layer": X}).close()


KERNEL = """tir.func @k(%x: !tir.buffer<[4], f32>) -> (%y: !tir.buffer<[4], f32>) {
  tir.block spatial(i: 4) {
    %a = tir.load %x[i]
    tir.store %a, TARGET
  }
}
"""


@pytest.mark.parametrize("target", ["%y[0]", "%x[i]", "%y[i, i]"])
def test_a_wrong_store_is_reported_at_its_line(target):
    with pytest.raises(ml.Error, match=r"^k.mlir:4:"):
        parse(KERNEL.replace("TARGET", target), "k.mlir")


@pytest.mark.parametrize("arguments", [["examples/mlp.mlir"], ["--version"]])
def test_output_to_a_full_disk_is_one_line_of_error(arguments):
    command = [sys.executable, "-P", "-m", "meshloom.tools.opt", *arguments]
    with open("/dev/full", "w") as full:
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (
        1,
        "error: cannot write the output: No space left on device\n",
    )
