"""Random layers as each quantisation library stores them, with the weights that they stand for.

Each function takes a generator and the weight's shape. It gives the tensors by their suffixes,
and the weight in f32.
"""

import math

import torch


def _words(levels, bits, dim, order=None):
    """Unsigned levels in i32 words along `dim`. `order` has the level that each field holds."""
    count, levels = 32 // bits, levels.movedim(dim, -1).long()
    levels = torch.nn.functional.pad(levels, (0, -levels.shape[-1] % count))
    fields = levels.unflatten(-1, (-1, count))[..., order or list(range(count))]
    words = (fields << torch.arange(0, 32, bits)).sum(-1)
    return words.to(torch.int32).movedim(-1, dim).contiguous()


def _integers(random, shape, bits, group, symmetric, shuffled=False):
    (rows, columns), top = shape, 1 << bits
    counts = rows, math.ceil(columns / group)
    levels = torch.randint(top, shape, generator=random)
    zeros = torch.full(counts, top // 2)
    zeros = zeros if symmetric else torch.randint(top, counts, generator=random)
    scales = ((0.5 + torch.rand(counts, generator=random)) * 3 / top / columns**0.5).half()
    order = torch.randperm(columns, generator=random) if shuffled else torch.arange(columns)
    groups = (order // group).int()
    return levels, zeros, scales, groups, (levels - zeros[:, groups]) * scales[:, groups].float()


def gptq(random, shape, bits=4, group=32, symmetric=False, shuffled=False, offset=1):
    """GPTQModel subtracts the offsets from whole words of zero points."""
    levels, zeros, scales, groups, weight = _integers(
        random, shape, bits, group, symmetric, shuffled
    )
    tensors = {
        "qweight": _words(levels.T, bits, 0),
        "qzeros": _words(zeros.T, bits, 1) - _words(torch.full_like(zeros.T, offset), bits, 1),
        "scales": scales.T.contiguous(),
        "g_idx": groups,
    }
    return tensors, weight


def awq(random, shape, group=16):
    levels, zeros, scales, _, weight = _integers(random, shape, 4, group, symmetric=False)
    qweight, qzeros = (_words(each.T, 4, 1, [0, 2, 4, 6, 1, 3, 5, 7]) for each in (levels, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T.contiguous()}, weight


def pack_quantized(random, shape, bits=4, group=16, symmetric=True, shuffled=False):
    levels, zeros, scales, groups, weight = _integers(
        random, shape, bits, group, symmetric, shuffled
    )
    tensors = {
        "weight_packed": _words(levels, bits, 1),
        "weight_scale": scales,
        "weight_shape": torch.tensor(shape),
    }
    tensors |= {} if symmetric else {"weight_zero_point": _words(zeros, bits, 0)}
    return tensors | ({"weight_g_idx": groups} if shuffled else {}), weight


def int_quantized(random, shape):
    levels, _, scales, _, weight = _integers(random, shape, 8, shape[1], symmetric=True)
    tensors = {"weight": (levels - 128).to(torch.int8), "weight_scale": scales}
    return tensors | {"input_scale": torch.ones(1)}, weight


def fp8(random, shape, block=None, suffix="weight_scale"):
    """Without a block, the whole tensor has one scale."""
    values = (torch.randn(shape, generator=random) * 64).to(torch.float8_e4m3fn)
    counts = [math.ceil(size / n) for size, n in zip(shape, block, strict=True)] if block else []
    spread = scales = (0.5 + torch.rand(counts, generator=random)) / 64 / shape[1] ** 0.5
    if block:
        spread = scales[torch.arange(shape[0]) // block[0]][:, torch.arange(shape[1]) // block[1]]
    return {"weight": values, suffix: scales}, values.float() * spread


def fp8_divided(random, shape):
    tensors, _ = fp8(random, shape, (1, shape[1]))
    powers = tensors.pop("weight_scale").log2().round().exp2()
    weight = tensors["weight"].float() * powers
    return tensors | {"weight_scale_inv": 1 / powers[:, 0]}, weight


def mxfp4(random, shape):
    """`shape` is `[experts, in, out]`. The weight is what transformers makes of the tensors."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    counts = shape[0], shape[2], shape[1] // 32
    blocks = torch.randint(256, (*counts, 16), generator=random, dtype=torch.uint8)
    scales = torch.randint(120, 124, counts, generator=random, dtype=torch.uint8)
    return {"blocks": blocks, "scales": scales}, convert_moe_packed_tensors(blocks, scales).float()


def _compressed(format, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


def _scheme(config, layer, **options):
    return config, lambda random, shape: layer(random, shape, **options)


_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
_GROUPS = {"strategy": "group", "group_size": 16}
_PACKED = _compressed("pack-quantized", num_bits=4, **_GROUPS)

SCHEMES = {
    "gptq": _scheme(_GPTQ, gptq, symmetric=True),
    "gptq, activation order": _scheme(_GPTQ | {"desc_act": True}, gptq, shuffled=True),
    "gptq v2, 8 bits": _scheme(
        _GPTQ | {"bits": 8, "checkpoint_format": "gptq_v2"}, gptq, bits=8, offset=0
    ),
    "awq": _scheme({"quant_method": "awq", "bits": 4, "group_size": 16, "version": "GEMM"}, awq),
    "w4a16": _scheme(_PACKED, pack_quantized),
    "w4a16, zero points": _scheme(_PACKED, pack_quantized, symmetric=False, shuffled=True),
    "w8a16": _scheme(_compressed("pack-quantized", num_bits=8, **_GROUPS), pack_quantized, bits=8),
    "w8a8": _scheme(_compressed("int-quantized", num_bits=8, strategy="channel"), int_quantized),
    "fp8, tensor": _scheme({"quant_method": "fp8"}, fp8),
    "fp8, channel": _scheme(
        _compressed("float-quantized", num_bits=8, type="float"), fp8, block=(1, 1 << 20)
    ),
    "fp8, divided": _scheme(
        {"quant_method": "fp8", "weight_scale_semantics": "inverse"}, fp8_divided
    ),
    "fp8, blocks": _scheme(
        {"quant_method": "fp8", "weight_block_size": [32, 32]},
        fp8,
        block=(32, 32),
        suffix="weight_scale_inv",
    ),
}
"""Each with its `quantization_config`, and the function that makes a layer."""
