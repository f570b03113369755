"""Weights in one byte each give what NumPy gives on the rounded weights, on any mesh."""

import ml_dtypes
import numpy as np
import pytest
import torch
from graphs import Graph, check
from offline import compile_all
from targets import on_every_target
from torch import nn

import meshloom as ml
from meshloom.core.dtypes import DType
from meshloom.core.targets import Target
from meshloom.dialects.text.module import parse, print_module
from meshloom.driver.building import build_executable
from meshloom.passes.precision.convert import convert

formats = pytest.mark.parametrize("format", ["int8", "fp8"])
groups = pytest.mark.parametrize("group", [None, 16])


def rounded(weight, format, group=None):
    """Rows are channels."""
    blocks = np.float32(weight).reshape(len(weight), -1, group or weight[0].size)
    scales = np.abs(blocks).max(-1, keepdims=True) / np.float32({"int8": 127, "fp8": 448}[format])
    values = blocks / np.where(scales, scales, 1)
    values = np.rint(values) if format == "int8" else values.astype(ml_dtypes.float8_e4m3fn)
    return (np.float32(values) * scales).reshape(weight.shape)


def weight(g, name, shape, format, group, transposed=False):
    """The program gets the weight as it is, and the reference gets it rounded."""
    values = g.random.standard_normal(shape).astype(np.float32) / 8
    values[1], values[2, :3] = 0, [3, 1e-4, -1e-4]
    exact, stored = rounded(values, format, group), values
    exact, stored = (exact.T, stored.T) if transposed else (exact, stored)
    result = g.weight(name, *exact.shape, values=exact)
    g.weights[name] = stored
    return result


def block(g, format, group):
    ids = g.input("ids", 3, dtype=DType.I64, values=[1, 9, 2])
    x = g.take(table := weight(g, "table", (12, 32), format, group), ids)
    gate, up = (g.linear(x, weight(g, name, (48, 32), format, group)) for name in ("gate", "up"))
    down = weight(g, "down", (32, 48), format, group, transposed=True)
    return g.linear(g.add(x, g.matmul(g.multiply(g.silu(gate), up), down)), table)


@on_every_target
@formats
@groups
def test_products_and_a_tied_table_are_held_as_bytes(target, format, group):
    precision = ml.Precision("f32", weights=format, group_size=group)
    # Without panels, nothing is padded.
    with ml.PassContext(config={"pack-weights.panel": 0}):
        report = check(g := Graph(), block(g, format, group), target=target, precision=precision)
    elements, channels = 12 * 32 + 3 * 48 * 32, 12 + 2 * 48 + 32
    assert report.weight_bytes == [elements + 4 * (elements // group if group else channels)]
    floats = check(g := Graph(), block(g, format, group), target=target, tolerance=1)
    assert report.launches == floats.launches
    assert report.arena_bytes[0] < 48 * 32


@on_every_target
@formats
@pytest.mark.parametrize(("dtype", "group"), [("bf16", None), ("f16", 16)])
def test_narrow_products_widen_them(target, format, dtype, group):
    precision = ml.Precision(dtype, weights=format, group_size=group)
    options = {"target": target, "tolerance": {"f16": 2e-3, "bf16": 2e-2}[dtype]}
    check(g := Graph(), block(g, format, group), precision=precision, **options)


@on_every_target
def test_every_fp8_byte_is_read_exactly(target):
    every = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    table = (g := Graph()).weight("table", 1, 256, values=np.nan_to_num(every)[None])
    row = g.take(table, g.input("ids", 1, dtype=DType.I64, values=[0]))
    check(g, row, target=target, precision=ml.Precision("bf16", weights="fp8"), tolerance=0)


@groups
@pytest.mark.parametrize("workers", [2, 3, 5])
@pytest.mark.parametrize(
    "shard", [{"gate": "S[0]", "table": "S[0]"}, {"down": "S[0]"}, {"table": "S[1]"}, "auto"]
)
def test_the_result_does_not_depend_on_the_mesh(group, workers, shard):
    precision = ml.Precision("f32", weights="int8", group_size=group)
    options = {"precision": precision, "mesh": ml.Mesh(tp=workers), "shard": shard}
    check(g := Graph(), block(g, "int8", group), **options)


def test_cuts_fall_between_groups():
    precision = ml.Precision("f32", weights="int8", group_size=16)
    options = {"precision": precision, "mesh": ml.Mesh(tp=2), "shard": {"gate": "S[0]"}}
    report = check(g := Graph(), block(g, "int8", 16), **options)
    assert report.placements["down"] == "S[0: 3 x 16]"
    assert report.placements["down.scales"] == "S[0]"
    assert [each.kind for each in report.collectives] == ["all_reduce"]


def test_convolutions_and_slices_of_one_weight_are_quantised():
    g = Graph()
    fused, x = weight(g, "fused", (24, 16), "int8", None), g.input("x", 2, 16)
    parts = [g.linear(x, g.slice(fused, shape=(12, 16), axis=0, start=at)) for at in (0, 12)]
    values = g.random.standard_normal((4, 3, 3))
    taps = g.weight("taps", 4, 3, 3, values=rounded(values, "int8"))
    g.weights["taps"] = np.float32(values)
    image = g.convolution(g.input("image", 1, 3, 7), taps, shape=(1, 4, 5))
    report = check(g, *parts, image, precision=ml.Precision(None, weights="int8"))
    assert report.weight_bytes == [24 * (16 + 4) + 4 * (9 + 4)]


def test_a_saved_program_holds_the_bytes(tmp_path):
    model = nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 64)).eval()
    precision, x = ml.Precision("bf16", weights="fp8", group_size=32), torch.randn(3, 64)
    options = {"mesh": ml.Mesh(tp=2), "shard": {"0.weight": "S[0]"}, "precision": precision}
    with ml.compile(model, (x,), target="cpu", **options) as program:
        program.save(tmp_path / "saved")
        with ml.load(tmp_path / "saved") as again:
            assert torch.equal(again(x), program(x))
    (stored,) = (tmp_path / "saved").glob("weights*")
    assert stored.stat().st_size < 0.35 * 4 * 2 * 64 * 96


def test_what_is_kept_wide_is_not_quantised():
    g = Graph()
    y = g.linear(g.linear(g.input("x", 2, 16), g.weight("a", 8, 16)), g.weight("b", 4, 8))
    precision = ml.Precision("bf16", weights="int8", overrides={"b": "never"})
    assert check(g, y, precision=precision, tolerance=3e-2).weight_bytes == [8 * 20 + 4 * 32]


def test_a_small_table_stays_floats():
    g = Graph()
    row = g.take(g.weight("table", 2, 8), g.input("ids", 1, dtype=DType.I64, values=[1]))
    y = g.linear(row, weight(g, "w", (256, 8), "int8", None))
    report = check(g, y, precision=ml.Precision(None, weights="int8"))
    assert report.weight_bytes == [4 * 16 + 256 * (8 + 4)]


@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_a_weight_that_has_no_scale_is_refused(value):
    g = Graph()
    y = g.linear(g.input("x", 2, 8), g.weight("w", 1, 8, values=[[value] * 8]))
    with pytest.raises(ml.Error, match=r'"w" holds (inf|nan), which cannot be quantised'):
        check(g, y, precision=ml.Precision("bf16", weights="int8"))


@formats
def test_the_module_reads_back_and_a_second_run_changes_nothing(format):
    precision = ml.Precision("bf16", weights=format, group_size=16)
    convert(module := (g := Graph()).module(block(g, format, 16)), precision)
    convert(again := parse(once := print_module(module)), precision)
    assert print_module(again) == once


@pytest.mark.parametrize(("format", "group"), [("fp8", None), ("int8", 16)])
def test_a_card_without_fp8_compiles_it(format, group):
    g = Graph()
    y = g.linear(g.input("x", 64, 64), weight(g, "w", (64, 64), format, group))
    precision = ml.Precision("bf16", weights=format, group_size=group)
    executable = build_executable(g.module(y), Target.named("cuda", "sm_80"), precision)
    (code,) = compile_all(executable).values()
    assert "mma" in code.asm["ptx"]
