"""`Precision(calibrate=...)` keeps few ops wide, and those are enough."""

import math
import random
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from targets import on_every_target
from torch import nn

import meshloom as ml
from meshloom.core.dtypes import DType
from meshloom.driver import building
from meshloom.driver.reference.deviation import deviation
from meshloom.passes.precision.culprits import fewest_wide
from meshloom.tools.meshloom import main

SHARD = {"*.up.weight": "S[0]"}


class Block(nn.Module):
    """The gain is undone, so it changes only what the second product is given."""

    def __init__(self, gain):
        super().__init__()
        self.up, self.down, self.gain = nn.Linear(16, 30), nn.Linear(30, 16), gain

    def forward(self, x):
        return x + self.down(self.up(x).relu() * self.gain) / self.gain


def blocks(*gains):
    torch.manual_seed(0)
    model = nn.Sequential(*map(Block, gains)).eval().requires_grad_(False)
    return model, [torch.randn(4, 16) * 8 for _ in range(2)]


def error(program, model, batches):
    return max(deviation(program(x).numpy(), model(x).numpy()) for x in batches)


def kept(program):
    return [(each.module, each.op) for each in program.report.kept_wide]


def narrow_matrices(program):
    executable = program.session.executable
    tensors = [executable.tensors[weight.tensor] for weight in executable.weights]
    return sum(len(t.shape) > 1 and t.dtype is DType.F16 for t in tensors)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mesh": ml.Mesh(tp=4), "shard": SHARD},
        {"mesh": ml.Mesh(pp=2, tp=2), "shard": SHARD, "microbatches": 2},
    ],
    ids=["one worker", "sharded", "pipeline"],
)
def test_an_overflow_is_repaired_with_most_products_narrow(options):
    model, batches = blocks(1, 2e4, 1, 1, 3e4, 1)
    plain = ml.compile(model, batches[0], precision="f16", **options)
    with plain, pytest.raises(ml.Error, match="overflows f16"):
        plain(batches[0])
    precision = ml.Precision("f16", calibrate=iter(batches), tolerance=1e-2)
    with ml.compile(model, batches[0], precision=precision, **options) as program:
        assert error(program, model, [*batches, torch.randn(4, 16) * 8]) < 1e-2
        assert kept(program) == [("1.down", "linear"), ("4.down", "linear")]
        assert narrow_matrices(program) == 10
        assert program.report.kept_wide[0].reason == "in f16 a result is not finite"


@on_every_target
@pytest.mark.slow_on_mock
def test_every_batch_counts(target):
    model, (x, _) = blocks(2e4, 1)
    for batches, wanted in ([x / 100], []), ([x / 100, {"input": x}], [("0.down", "linear")]):
        precision = ml.Precision("f16", calibrate=batches)
        with ml.compile(model, x, precision=precision, target=target) as program:
            assert kept(program) == wanted


def test_no_kept_op_can_be_dropped():
    model, batches = blocks(1, 1, 1, 1)
    with ml.compile(model, batches[0], precision="bf16") as plain:
        tolerance = error(plain, model, batches) * 0.6
    precision = ml.Precision("bf16", calibrate=batches, tolerance=tolerance)
    with ml.compile(model, batches[0], precision=precision) as program:
        assert error(program, model, batches) <= tolerance
        found = program.report.kept_wide
    assert 0 < len(found) < 8 and {each.op for each in found} == {"linear"}
    for dropped in found:
        others = {f"{each.module}.weight": "never" for each in found if each is not dropped}
        with ml.compile(model, batches[0], precision=ml.Precision(overrides=others)) as program:
            assert (worse := error(program, model, batches)) > tolerance
        assert float(dropped.reason.split()[-1]) == pytest.approx(worse, rel=0.02)


@pytest.mark.parametrize("dtype", ["f32", "f16"])
def test_a_weight_that_quantising_ruins_is_left_whole(dtype):
    model, batches = blocks(1, 1, 1)
    # The input that meets the outliers is zero, so they only coarsen the scales.
    model[0].up.weight[:, 0] = 100
    batches = [x * (torch.arange(16) > 0) for x in batches]
    options = {"mesh": ml.Mesh(tp=2), "shard": SHARD}
    verdict = ml.verify(model, batches[0], precision=ml.Precision(dtype, weights="int8"), **options)
    assert not verdict and (verdict.tolerance, verdict.first.module) == (1e-1, "0.up")
    precision = ml.Precision(dtype, weights="int8", calibrate=batches)
    with ml.compile(model, batches[0], precision=precision, **options) as program:
        assert kept(program) == [("0.up", "linear")] and error(program, model, batches) < 1e-2


def test_the_real_program_must_meet_the_tolerance():
    """The workers' shares of this product nearly cancel, and each is rounded to bf16."""
    layer = nn.Linear(4, 2, bias=False).requires_grad_(False)
    layer.weight[:] = torch.tensor([256.0, 256, -256, -255])
    x = torch.full((3, 4), 200.0)
    precision = ml.Precision("bf16", partial_sums="bf16", calibrate=[x])
    with ml.compile(layer, x, precision=precision) as whole:
        assert not kept(whole)
    options = {"mesh": ml.Mesh(tp=2), "shard": {"weight": "S[1]", "input": "S[1]"}}
    with ml.compile(layer, x, precision=precision, **options) as program:
        assert len(kept(program)) == 1 and error(program, layer, [x]) == 0


def test_the_decision_is_saved_cached_and_explained(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MESHLOOM_CACHE_DIR", str(tmp_path / "cache"))
    model, (x, _) = blocks(1, 2e4)

    def compiled(batch):
        return ml.compile(model, x, precision=ml.Precision("f16", calibrate=[batch]))

    with compiled(x / 100) as tame, compiled(x) as program:
        assert kept(tame) == []
        with pytest.raises(ml.Error, match="overflows f16"):
            tame(x)
        program.save(tmp_path / "saved")
    monkeypatch.setattr(building, "lower", lambda *_: pytest.fail("it was compiled again"))
    (record,) = program.report.kept_wide
    # A saved program names its source files without their folders.
    saved = replace(record, source=Path(record.source).name)
    for again, wanted in (compiled(x), record), (ml.load(tmp_path / "saved"), saved):
        with again:
            assert again.report.kept_wide == [wanted]
            assert error(again, model, [x]) < 1e-2
    monkeypatch.undo()
    assert main(["explain", str(tmp_path / "saved")]) == 0
    (row,) = (line for line in capsys.readouterr().out.splitlines() if " linear " in line)
    assert " 1.down " in row and row.endswith("calibration: in f16 a result is not finite")


def test_verify_checks_the_calibrated_program():
    model, batches = blocks(1, 2e4)
    precision = ml.Precision("f16", calibrate=batches, tolerance=5e-3)
    verdict = ml.verify(model, batches[0], precision=precision)
    assert verdict and verdict.tolerance == 5e-3 and verdict.modules["1.down"] < 5e-3


X = torch.ones(4, 16) * 30


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibrate": []}, "calibrate: the list is empty"),
        ({"calibrate": X}, "calibrate: expected a list"),
        ({"calibrate": [X, X[:2]]}, r"calibrate\[1\]: .* must have shape \[4, 16\], not \[2, 16\]"),
        ({"calibrate": [X.double()]}, "must be float32, not float64"),
        ({"calibrate": [(X, X)]}, r"calibrate\[0\]: the model takes \(input\)"),
        ({"calibrate": [X * math.nan]}, "NaN even in f32"),
        ({"calibrate": [X], "tolerance": "tight"}, "tolerance: expected"),
        ({"tolerance": 1e-2}, "add calibrate="),
        ({"calibrate": [X], "results": "bf16", "tolerance": 1e-5}, "1e-05 cannot be met"),
        ({"calibrate": [X], "overrides": {"0.down": "always"}}, "0.01 cannot be met"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ml.Error, match=message):
        ml.compile(blocks(2e4)[0], X, precision=ml.Precision("f16", **options))


def test_it_needs_the_weights():
    precision = ml.Precision("f16", calibrate=[X])
    with pytest.raises(ml.Error, match="the weights' values"):
        ml.compile(blocks(1)[0].to("meta"), X.to("meta"), precision=precision)
    with pytest.raises(ml.Error, match=r'"fc1\.weight" is missing'):
        ml.compile("examples/mlp.mlir", precision=precision)


@pytest.mark.parametrize("count", [16, 256, 4096])
def test_measurements_grow_with_the_logarithm_of_the_model(count):
    culprits = set(random.Random(count).sample(range(count), 3))
    measure = cache(lambda narrow: math.inf if narrow & culprits else len(narrow) * 1e-7)
    assert fewest_wide(range(count), measure, 1e-2).keys() == culprits
    assert measure.cache_info().misses <= 6 * math.log2(count) + 6


def test_two_ops_that_fail_only_together_are_found_as_fast():
    measure = cache(lambda narrow: math.inf if {100, 700} <= narrow else len(narrow) * 1e-7)
    assert fewest_wide(range(1024), measure, 1e-2).keys() in ({100}, {700})
    assert measure.cache_info().misses < 40


@pytest.mark.parametrize("seed", range(10))
def test_independent_errors_give_the_least_count(seed):
    errors = np.random.default_rng(seed).lognormal(0, 2, 60)
    tolerance = np.linalg.norm(errors) / 10
    least = next(n for n in range(61) if np.linalg.norm(np.sort(errors)[: 60 - n]) <= tolerance)
    found = fewest_wide(range(60), lambda narrow: np.linalg.norm(errors[[*narrow]]), tolerance)
    assert len(found) == least and min(found.values()) > tolerance


def test_the_command_calibrates_on_npz_files(tmp_path, capsys):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)), torch.randn(3, 4) * 1e3
    model[0].weight.data *= 1e3
    torch.export.save(torch.export.export(model, (x,)), path := tmp_path / "model.pt2")
    np.savez(call := tmp_path / "call.npz", input=x.numpy())
    command = ["compile", str(path), "-o", str(tmp_path / "out"), "--precision", "f16"]
    assert main([*command, "--calibrate", str(call), "--calibrate-tolerance", "5e-3"]) == 0
    with ml.load(tmp_path / "out") as program:
        assert [each.module for each in program.report.kept_wide] == ["1"]
        torch.testing.assert_close(
            program(x), model(x), rtol=0, atol=5e-3 * model(x).abs().max().item()
        )
    np.savez(call, other=x.numpy())
    np.save(tmp_path / "x.npy", x.numpy())
    for file, message in (call, "the inputs are (input)"), (tmp_path / "x.npy", "numpy.savez"):
        assert main([*command, "--calibrate", str(file)]) == 1
        assert message in capsys.readouterr().err
