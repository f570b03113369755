"""Weights in half a byte give what PyTorch gives on the rounded weights, on any target and mesh."""

import copy

import numpy as np
import pytest
import torch
from offline import compile_all
from targets import on_every_target
from torch import nn

import meshloom as ml
from meshloom.core.dtypes import DType
from meshloom.core.quantization import Quantized
from meshloom.core.targets import Target
from meshloom.driver.building import build_executable
from meshloom.driver.importing import import_model
from meshloom.runtime.weights.quantizing import quantized
from meshloom.runtime.weights.stored import InMemory, everything
from meshloom.tools.meshloom import main

INT4 = ml.Precision("f32", weights="int4")
IDS = torch.tensor([0, 15, 16, 69, 33])


def parts(weight, block):
    def part(name):
        how = Quantized("int4", block, DType.BF16, source="w", part=name, dtype=DType.F32)
        shape = np.array(weight.shape) // how.strides
        return quantized(InMemory(weight), how, everything(shape)).read()

    return part("values"), part("scales").astype(np.float32)


def rounded(weight, block):
    values, scales = parts(np.asarray(weight), block)
    return values * np.kron(scales, np.ones(block, np.float32))


def as_q4_0(weight):
    blocks = weight.reshape(-1, 32)
    scales = np.take_along_axis(blocks, np.abs(blocks).argmax(1)[:, None], 1) / -8
    return (np.minimum(np.rint(blocks / scales), 7) * np.float16(scales)).reshape(weight.shape)


@pytest.mark.parametrize("draw", ["normal", "laplace", "uniform"])
def test_it_rounds_closer_than_q4_0(draw):
    weight = np.float32(getattr(np.random.default_rng(0), draw)(-0.01, 1, (64, 512)))
    values, _ = parts(weight, (1, 32))
    assert values.min() == -8 and values.max() <= 7
    ours, theirs = (np.linalg.norm(w - weight) for w in (rounded(weight, (1, 32)), as_q4_0(weight)))
    assert ours < 0.98 * theirs


@pytest.mark.parametrize("scale", [0, 2.0**-120, -1, 2.0**100])
def test_a_weight_on_the_grid_is_exact(scale):
    weight = np.float32(np.tile(np.arange(-8, 8), (3, 4)) * scale)
    assert np.array_equal(rounded(weight, (1, 32)), weight)
    assert np.array_equal(rounded(weight.T, (32, 1)), weight.T)


class Block(nn.Module):
    """A tied table, siblings of both layouts, and a depth that is no multiple of 8."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(70, 64)
        self.gate = nn.Linear(64, 44, bias=False)
        self.up = nn.Parameter(torch.randn(64, 44) / 8)
        self.down = nn.Parameter(torch.randn(44, 64) / 8)

    def forward(self, ids):
        x = self.table(ids)
        return (x + (self.gate(x).relu() * (x @ self.up)) @ self.down) @ self.table.weight.T


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return Block().eval().requires_grad_(False)


@pytest.fixture(scope="module")
def expected(model):
    blocks = {"table.weight": (1, 32), "gate.weight": (1, 32), "up": (32, 1), "down": (44, 1)}
    reference = copy.deepcopy(model)
    for name, weight in reference.named_parameters():
        weight.copy_(torch.from_numpy(rounded(weight, blocks[name])))
    return reference(IDS)


def assert_close(actual, expected, tolerance=1e-5):
    assert (actual - expected).norm() < tolerance * expected.norm()


@on_every_target
@pytest.mark.parametrize(("dtype", "tolerance"), [("f32", 1e-5), ("bf16", 1e-2)])
def test_every_target_decodes_it(model, expected, target, dtype, tolerance):
    precision = ml.Precision(dtype, weights="int4")
    with ml.compile(model, (IDS,), target=target, precision=precision) as program:
        assert_close(program(IDS), expected, tolerance)


@pytest.mark.parametrize(("panel", "rows"), [(0, (70, 88)), (16, (80, 96))])
def test_it_takes_half_a_byte_and_siblings_merge(model, expected, panel, rows):
    with ml.PassContext(config={"pack-weights.panel": panel}):
        program = ml.compile(model, (IDS,), target="numpy", precision=INT4)
    with program:
        assert_close(program(IDS), expected)
        assert len(program.session.executable.weights) == 2 * 3
        assert program.report.weight_bytes == [sum(rows) * (32 + 2 * 2) + 64 * (24 + 2)]


@pytest.mark.parametrize("workers", [2, 3])
@pytest.mark.parametrize(
    "shard", [{"gate.weight": "S[0]", "table.weight": "S[0]"}, {"table.weight": "S[1]"}, "auto"]
)
def test_any_mesh_runs_and_saves_it(model, expected, workers, shard, tmp_path):
    options = {"mesh": ml.Mesh(tp=workers), "shard": shard, "precision": INT4}
    with ml.compile(model, (IDS,), **options) as program:
        assert_close(program(IDS), expected)
        program.save(tmp_path / "saved")
        with ml.load(tmp_path / "saved") as again:
            assert torch.equal(again(IDS), program(IDS))
    (stored,) = (tmp_path / "saved").glob("weights*")
    assert stored.stat().st_size < 0.65 * sum(weight.numel() for weight in model.parameters())


def test_a_gathered_weight_stays_packed_where_it_is_held():
    layer, x = nn.Linear(64, 64, bias=False).requires_grad_(False), torch.randn(4096, 64)
    options = {"mesh": ml.Mesh(dp=2), "shard": {"input": "S[0]", "weight": "S[0]"}}
    with ml.compile(layer, (x,), target="numpy", precision=INT4, **options) as program:
        assert_close(program(x), x @ torch.from_numpy(rounded(layer.weight, (1, 32))).T)
        assert "all_gather" in [each.kind for each in program.report.collectives]
        assert program.report.weight_bytes[0] <= 32 * 32 + 64 * 2 * 2


def test_a_convolution_is_grouped_along_its_input_channels():
    layer, x = nn.Conv2d(32, 20, 3, bias=False).requires_grad_(False), torch.randn(1, 32, 5, 5)
    precision = ml.Precision("f32", weights="int4", group_size=16)
    with ml.compile(layer, (x,), precision=precision) as program:
        weight = torch.from_numpy(rounded(layer.weight, (1, 16, 3, 3)))
        assert_close(program(x), torch.conv2d(x, weight))


def test_the_planner_counts_half_a_byte():
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(2)))
    x, limit = torch.randn(1, 256), 2 * 256 * 256 * 3 // 8
    options = {"mesh": ml.Mesh(tp=2), "shard": "auto", "memory_limit": limit}
    with ml.compile(model, (x,), target="numpy", precision=INT4, **options) as program:
        assert program.report.weight_bytes[0] <= limit


def test_only_tensor_cores_get_the_weight_rounded_to_16_bits():
    layer = nn.Linear(64, 64, bias=False).requires_grad_(False)
    x = torch.eye(64)
    precision = ml.Precision("bf16", weights="int4", overrides={"linear": "always:f32:f32"})
    with ml.compile(layer, (x,), target="cpu", precision=precision) as program:
        assert np.array_equal(program(x).T, rounded(layer.weight, (1, 32)))
    module = import_model(layer, (x,)).module
    executable = build_executable(module, Target.named("cuda", "sm_80"), precision.without_rules)
    (code,) = compile_all(executable).values()
    assert "mma" in code.asm["ptx"]


def test_a_pipeline_holds_it_and_explain_describes_it(tmp_path, capsys):
    model = nn.Sequential(nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False))
    model, x = model.requires_grad_(False), torch.randn(4, 64)
    with ml.compile(model, (x,), mesh=ml.Mesh(pp=2), precision=INT4) as program:
        first, second = (torch.from_numpy(rounded(each.weight, (1, 32))) for each in model)
        assert_close(program(x), x @ first.T @ second.T)
        assert program.report.weight_bytes == [64 * (32 + 2 * 2)] * 2
        program.save(tmp_path / "saved", sharded=True)
        with ml.load(tmp_path / "saved") as again:
            assert torch.equal(again(x), program(x))
    assert not main(["explain", str(tmp_path / "saved")])
    assert "weight.scales" in capsys.readouterr().out
