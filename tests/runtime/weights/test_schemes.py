"""Quantised checkpoints give the dequantised model's results, and stay packed."""

import pickle

import numpy as np
import pytest
import quantized_layers
import torch
from quantized_layers import SCHEMES
from safetensors.torch import save_file
from targets import on_every_target
from torch import nn

import meshloom as ml
from meshloom.runtime.weights import steps
from meshloom.runtime.weights.checkpoint import Checkpoint, Table
from meshloom.runtime.weights.schemes.decoding import decoded, with_groups

pytestmark = pytest.mark.filterwarnings("ignore:.*does not use.*groups")

X = torch.randn(3, 64, generator=torch.Generator().manual_seed(0))


class Gated(nn.Module):
    """80 is no multiple of the blocks of 32."""

    def __init__(self):
        super().__init__()
        self.gate, self.up = (nn.Linear(64, 80, bias=False) for _ in range(2))
        self.down = nn.Linear(80, 64, bias=False)

    def forward(self, x):
        return self.down(self.gate(x).relu() * self.up(x))


def opened(folder, config, tensors):
    save_file(tensors, file := folder / "model.safetensors")
    return with_groups(decoded(Checkpoint(file), {"quantization_config": config}))


def stored(folder, scheme):
    """The dequantised model, and its checkpoint."""
    (config, make), tensors = SCHEMES[scheme], {}
    model, random = Gated().requires_grad_(False), torch.Generator().manual_seed(0)
    for name, layer in model.named_children():
        own, weight = make(random, tuple(layer.weight.shape))
        layer.weight.copy_(weight)
        tensors |= {f"{name}.{suffix}": tensor for suffix, tensor in own.items()}
    return model, opened(folder, config, tensors)


def compiled(weights, kind=Gated, precision="f32", **options):
    return ml.compile(kind(), (X,), weights=weights, precision=precision, **options)


def assert_close(actual, expected):
    assert (actual - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_it_reads_as_the_dequantised_weight(scheme, tmp_path):
    model, weights = stored(tmp_path, scheme)
    assert {name.removesuffix(".groups") for name in weights.names} == {*model.state_dict()}
    expected, ranges = model.down.weight.numpy(), [[range(3, 9), range(50, 51)], [range(13, 77)]]
    assert np.array_equal(weights["down.weight"].read(), expected)
    sent = pickle.loads(pickle.dumps(weights["down.weight"].piece(ranges)))
    assert np.array_equal(sent.read(), expected[[*range(3, 9), 50], 13:77])


@pytest.mark.parametrize("scheme", SCHEMES)
def test_it_stays_packed_on_a_mesh_and_when_saved(scheme, tmp_path):
    model, weights = stored(tmp_path, scheme)
    shard = {"gate.weight": "S[0]", "up.weight": "S[0]", "down.weight": "S[1]"}
    with compiled(weights, target="numpy", mesh=ml.Mesh(tp=2), shard=shard) as program:
        assert_close(program(X), model(X))
        assert [each.kind for each in program.report.collectives] == ["all_reduce"]
        bits = weights["down.weight"].encoding.bits
        assert sum(program.report.weight_bytes) < 3 * 64 * 80 * (bits + 3.5) / 8
        program.save(tmp_path / "saved")
        with ml.load(tmp_path / "saved") as again:
            assert torch.equal(again(X), program(X))


@on_every_target
@pytest.mark.parametrize("scheme", ["gptq, activation order", "awq"])
def test_every_target_decodes_zero_points_and_groups(target, scheme, tmp_path):
    model, weights = stored(tmp_path, scheme)
    with compiled(weights, target=target) as program:
        assert_close(program(X), model(X))


class Experts(nn.Module):
    def __init__(self, shape=(4, 64, 48)):
        super().__init__()
        self.proj = nn.Parameter(torch.zeros(shape), False)

    def forward(self, x):
        matrices = self.proj if self.proj.shape[1] == 64 else self.proj.mT
        return x[:, None] @ matrices[x[:, :4].argmax(-1)]


@on_every_target
def test_mxfp4_experts_stay_in_half_a_byte(target, tmp_path):
    tensors, weight = quantized_layers.mxfp4(torch.Generator().manual_seed(0), (4, 64, 48))
    tensors = {f"proj_{suffix}": tensor for suffix, tensor in tensors.items()}
    weights = opened(tmp_path, {"quant_method": "mxfp4"}, tensors)
    assert np.array_equal(weights["proj"].read(), weight)
    (model := Experts()).proj.copy_(weight)
    with compiled(weights, Experts, target=target) as program:
        assert_close(program(X), model(X))
        assert program.report.weight_bytes[0] < 0.8 * weight.numel()


def test_experts_that_are_stored_one_at_a_time_stay_packed(tmp_path):
    model, weights = stored(tmp_path, "awq")
    stacked = steps.stack([weights[f"{name}.weight"] for name in ("gate", "up") * 2])
    experts = Experts((4, 80, 64))
    experts.proj.copy_(torch.stack([model.gate.weight, model.up.weight] * 2))
    with compiled(Table({"proj": stacked}), lambda: Experts((4, 80, 64))) as program:
        assert_close(program(X), experts(X))
        assert program.report.weight_bytes[0] < experts.proj.numel()


def test_a_weight_that_is_kept_wide_is_dequantised_and_reported(tmp_path):
    model, weights = stored(tmp_path, "gptq, activation order")
    precision = ml.Precision("f32", overrides={"down.weight": "never"})
    with compiled(weights, precision=precision, target="numpy") as program:
        assert_close(program(X), model(X))
        assert list(program.report.left_as_floats) == ["down.weight"]


COMPRESSED = SCHEMES["w4a16"][0]


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "gptq", "bits": 3}, "GPTQ and bits = 3"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "awq", "version": "gemv"}, "AWQ and version = 'gemv'"),
        (COMPRESSED | {"format": "nvfp4-pack-quantized"}, "nvfp4"),
        (COMPRESSED | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (COMPRESSED | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (COMPRESSED | {"config_groups": [1]}, "damaged"),
    ],
)
def test_another_scheme_is_refused_by_name(config, named, tmp_path):
    with pytest.raises(ml.Error, match=named):
        opened(tmp_path, config, {"x": torch.zeros(1)})


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"g_idx": torch.full((64,), 2, dtype=torch.int32)}, "do not"),
        ({"scales": torch.ones(3, 80)}, "do not fit"),
        ({"qweight": torch.ones(8, 80)}, '"up.qweight" cannot be f32'),
    ],
)
def test_a_damaged_layer_is_named(change, named, tmp_path):
    config, make = SCHEMES["gptq"]
    tensors = make(torch.Generator(), (80, 64))[0] | change
    weights = opened(tmp_path, config, {f"up.{suffix}": t for suffix, t in tensors.items()})
    with pytest.raises(ml.Error, match=f'"up.weight" cannot be decoded: .*{named}'):
        weights["up.weight"]


def test_8_bit_floats_are_refused_without_their_scheme(tmp_path):
    weights = opened(tmp_path, None, quantized_layers.fp8(torch.Generator(), (8, 8))[0])
    with pytest.raises(ml.Error, match="F8_E4M3"):
        weights["weight"]
