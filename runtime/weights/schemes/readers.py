"""How each library stores a quantised layer."""

from collections.abc import Callable
from typing import Any

import numpy as np

from meshloom.core.dtypes import DType
from meshloom.core.errors import ModelError
from meshloom.core.quantization import DIVISOR
from meshloom.runtime.arrays import Array
from meshloom.runtime.weights import steps
from meshloom.runtime.weights.packing import BitFields, Unpacked
from meshloom.runtime.weights.schemes.tensors import (
    INTEGERS,
    Config,
    Tensors,
    block_of,
    encoded,
    refuse,
)
from meshloom.runtime.weights.stored import Stored

_AWQ_FIELDS = (0, 4, 1, 5, 2, 6, 3, 7)
_MX_BLOCK = 32
_COMPRESSED_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision"),
)


def _unpacked(packed: Stored, fields: BitFields, length: int) -> Stored:
    width = 8 * packed.dtype.itemsize
    if -(length * fields.bits // -width) != packed.shape[fields.axis]:
        raise ModelError(f"{steps.describe(packed)} cannot hold {length} of {fields.bits} bits")
    return Unpacked(packed, fields, [range(length)])


def _setting(config: Config, keys: tuple[str, ...], allowed: tuple[Any, ...], scheme: str) -> Any:
    """The value that the config has under any of these keys, by default the first allowed."""
    given = [(key, config[key]) for key in keys if config.get(key)]
    for key, value in given:
        if str(value).lower() not in map(str, allowed):
            refuse(f"{scheme} and {key} = {value!r:.40}")
    return str(given[0][1]).lower() if given else allowed[0]


def _gptq_layer(tensors: Tensors, layer: str, group: int, is_one_short: bool) -> Stored:
    """Everything is transposed. Values are packed along the inputs, zeros along the outputs."""
    words, zero_words = (
        tensors.take(f"{layer}.{part}", DType.I32, rank=2) for part in ("qweight", "qzeros")
    )
    scales, groups = tensors.take_scales(f"{layer}.scales", rank=2), None
    if f"{layer}.g_idx" in tensors.entries:
        groups = np.array(tensors.take(f"{layer}.g_idx", DType.I32, DType.I64, rank=1).read())
    if (bits := 32 * zero_words.shape[1] // words.shape[1]) not in INTEGERS:
        raise ModelError(f"GPTQ with {bits} bits is not supported")
    inputs = words.shape[0] * 32 // bits if groups is None else len(groups)
    values = steps.transpose([_unpacked(words, BitFields(0, bits, biased=True), inputs)])
    ones = sum(1 << shift for shift in range(0, 32, bits))

    def zeros() -> Array:
        """The first format subtracts its ones from whole words, so a zero borrows from the next."""
        return (zero_words.read().view(np.uint32) + np.uint32(ones * is_one_short)).view(np.int32)

    is_symmetric = (zeros().view(np.uint32) == ones << bits - 1).all()
    corrected = steps.Computed(zeros, zero_words.shape, DType.I32)
    stored = _unpacked(corrected, BitFields(1, bits, biased=True), words.shape[1])
    # A layer may have a group size of its own.
    width = int(np.bincount(groups.clip(0, inputs)).max()) if groups is not None else group
    scales = steps.transpose([scales])
    block = block_of(values, scales, [(1, width)] if width > 0 else [])
    offsets = None if is_symmetric else steps.transpose([stored])
    return encoded(INTEGERS[bits], values, scales, block, offsets, groups)


def _gptq(tensors: Tensors, config: Config) -> None:
    _setting(config, ("bits",), tuple(INTEGERS), "GPTQ")
    _setting(config, ("adapter", "rotation", "is_marlin_format"), (None,), "GPTQ")
    version = _setting(config, ("checkpoint_format", "format"), ("gptq", "gptq_v2"), "GPTQ")
    group = int(config.get("group_size") or -1)
    for layer in tensors.stems(".qweight"):
        tensors.add(f"{layer}.weight", _gptq_layer, layer, group, version == "gptq")


def _awq_layer(tensors: Tensors, layer: str, group: int) -> Stored:
    """Everything is transposed, and packed along the outputs: the even ones, then the odd ones."""
    scales = tensors.take_scales(f"{layer}.scales", rank=2)
    fields = BitFields(1, 4, biased=True, order=_AWQ_FIELDS)
    values, zeros = (
        steps.transpose([_unpacked(tensors.take(name, DType.I32, rank=2), fields, scales.shape[1])])
        for name in (f"{layer}.qweight", f"{layer}.qzeros")
    )
    scales = steps.transpose([scales])
    block = block_of(values, scales, [(1, group)] if group > 0 else [])
    return encoded("int4", values, scales, block, zeros)


def _awq(tensors: Tensors, config: Config) -> None:
    _setting(config, ("bits", "w_bit"), (4,), "AWQ")
    _setting(config, ("version", "format", "checkpoint_format"), ("gemm",), "AWQ")
    group = int(config.get("group_size") or config.get("q_group_size") or -1)
    for layer in tensors.stems(".qweight"):
        tensors.add(f"{layer}.weight", _awq_layer, layer, group)
    # Any other scales divide an activation, and the next layer's weight was multiplied by them.
    for layer in tensors.stems(".scales"):
        tensors.entries[f"{layer}.{DIVISOR}"] = tensors.take_scales(f"{layer}.scales", rank=1)


def _fp8_weight(
    tensors: Tensors, name: str, scale: str, blocks: list[tuple[int, int]], divides: bool
) -> Stored:
    """Plain bytes hold two values of MXFP4 each."""
    is_fp8 = tensors.holds_fp8(name)
    values, given = tensors.take(name, DType.I8), tensors.take_scales(scale)

    def reciprocals() -> Array:
        return np.asarray(1 / given.read().astype(np.float32))

    scales = steps.Computed(reciprocals, given.shape, DType.F32) if divides else given
    if not is_fp8:
        return _fp4(values, scales)
    return encoded("fp8", values, scales, block_of(values, scales, blocks))


def _block(sizes: Any) -> tuple[int, int]:
    """Older configs write it as "128x128"."""
    rows, columns = map(int, sizes.split("x") if isinstance(sizes, str) else sizes)
    if min(rows, columns) < 1:
        raise ValueError("a block is empty")
    return rows, columns


def _fp8(tensors: Tensors, config: Config) -> None:
    """Despite its name, an inverse scale multiplies, unless the config says what it means."""
    divides = _setting(config, ("weight_scale_semantics",), (None, "inverse"), "fp8") == "inverse"
    blocks = [_block(size)] if (size := config.get("weight_block_size")) else []
    blocks += [(1, _MX_BLOCK)] * (config["quant_method"].lower() == "mxfp8")
    for name, held in list(tensors.entries.items()):
        layer = name.removesuffix(".weight")
        known = f"{name}_scale_inv", f"{name}_scale", f"{layer}.scale", f"{layer}.qscale_weight"
        scale = next((each for each in known if each in tensors.entries), None)
        is_fp4 = scale and isinstance(held, Stored) and held.dtype is DType.I8
        if is_fp4 or tensors.holds_fp8(name):
            tensors.add(name, _fp8_weight, name, scale or known[0], blocks, divides)


def _fp4(packed: Stored, scales: Stored) -> Stored:
    values = _unpacked(packed, BitFields(len(packed.shape) - 1, 4), 2 * packed.shape[-1])
    return encoded("fp4", values, scales, block_of(values, scales, [(1, _MX_BLOCK)]))


def _mxfp4_experts(tensors: Tensors, name: str) -> Stored:
    """Stored as `[experts, out, blocks, bytes]`, where the model has `[experts, in, out]`."""
    blocks = tensors.take(f"{name}_blocks", DType.U8, rank=4)
    packed = steps.reshape([blocks], [*blocks.shape[:2], -1])
    return steps.transpose([_fp4(packed, tensors.take_scales(f"{name}_scales"))], [0, 2, 1])


def _mxfp4(tensors: Tensors, config: Config) -> None:
    for name in tensors.stems("_blocks"):
        tensors.add(name, _mxfp4_experts, name)


def _compressed_weight(
    tensors: Tensors, name: str, blocks: list[tuple[int, int]], widths: set[int]
) -> Stored:
    scales, zeros, groups = tensors.take_scales(f"{name}_scale"), None, None
    is_fp8, bits = tensors.holds_fp8(name), 8
    if f"{name}_packed" not in tensors.entries:
        values = tensors.take(name, DType.I8)
    elif (packed := tensors.take(f"{name}_packed", DType.I32, DType.U8, rank=2)).dtype is DType.U8:
        return _fp4(packed, scales)
    else:
        columns = int(tensors.take(f"{name}_shape", DType.I32, DType.I64, rank=1).read()[-1])
        bits = next((n for n in sorted(widths) if -(columns * n // -32) == packed.shape[1]), 8)
        values = _unpacked(packed, BitFields(1, bits, biased=True), columns)
    if f"{name}_zero_point" in tensors.entries:
        zeros = tensors.take(f"{name}_zero_point", DType.I8, DType.I32)
        if zeros.dtype is DType.I32:
            zeros = _unpacked(zeros, BitFields(0, bits, biased=True), values.shape[0])
        elif not zeros.read().any():
            zeros = None
    if zeros and is_fp8:
        raise ModelError("fp8 with zero points is not supported")
    if f"{name}_g_idx" in tensors.entries:
        found = np.array(tensors.take(f"{name}_g_idx", DType.I32, DType.I64, rank=1).read())
        groups = None if (found == -1).all() else found
    format = "fp8" if is_fp8 else INTEGERS[bits]
    return encoded(format, values, scales, block_of(values, scales, blocks), zeros, groups)


def _compressed_tensors(tensors: Tensors, config: Config) -> None:
    scheme, schemes = "compressed-tensors", list((config.get("config_groups") or {}).values())
    _setting(config, ("transform_config",), (None,), scheme)
    _setting(config.get("sparsity_config") or {}, ("format",), ("dense",), f"{scheme}' sparsity")
    for each in schemes and (config, *schemes):
        _setting(each, ("format",), _COMPRESSED_FORMATS, scheme)
    weights = [each["weights"] for each in schemes if each.get("weights")]
    for each in weights:
        _setting(each, ("num_bits",), tuple(INTEGERS), scheme)
        _setting(each, ("strategy",), ("tensor", "channel", "group", "block"), scheme)
    blocks = [_block((1, w["group_size"])) for w in weights if (w.get("group_size") or 0) > 0]
    blocks += [_block(w["block_structure"]) for w in weights if w.get("block_structure")]
    widths = {int(each.get("num_bits", 8)) for each in weights}
    for layer in tensors.stems(".weight_scale"):
        tensors.add(f"{layer}.weight", _compressed_weight, f"{layer}.weight", blocks, widths)


READERS: dict[str, Callable[[Tensors, Config], None]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fp8,
    "fp8": _fp8,
    "gptq": _gptq,
    "mxfp4": _mxfp4,
    "mxfp8": _fp8,
}
"""By the config's `quant_method`."""
