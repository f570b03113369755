"""What the schemes share: taking a layer's tensors, and making an encoded weight of them."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn, TypeAlias

import numpy as np

from meshloom.core.dtypes import DType
from meshloom.core.errors import ModelError
from meshloom.core.quantization import Format, Part, WeightEncoding
from meshloom.runtime.arrays import Array, numpy_dtype
from meshloom.runtime.weights.encoded import Encoded
from meshloom.runtime.weights.safetensors_file import SmallFloats
from meshloom.runtime.weights.steps import Computed, describe
from meshloom.runtime.weights.stored import Stored

Config: TypeAlias = Mapping[str, Any]
"""The `quantization_config` of a model's config.json."""

INTEGERS: dict[int, Format] = {4: "int4", 8: "int8"}

_SCALE_TYPES = (DType.F16, DType.BF16, DType.F32)


def refuse(what: str) -> NoReturn:
    raise ModelError(f"the checkpoint is quantised with {what}, which is not supported")


class Tensors:
    """A checkpoint's `entries`, from which a scheme takes its own and to which it adds weights."""

    def __init__(self, entries: Mapping[str, Stored | str]) -> None:
        self.entries = dict(entries)

    def stems(self, suffix: str) -> list[str]:
        return [name.removesuffix(suffix) for name in self.entries if name.endswith(suffix)]

    def holds_fp8(self, name: str) -> bool:
        return isinstance(found := self.entries.get(name), SmallFloats) and found.code == "F8_E4M3"

    def take(self, name: str, *dtypes: DType, rank: int | None = None) -> Stored:
        """Removes a tensor, which must have one of these types. Of 8-bit floats, the bytes."""
        found = self.entries.pop(name, "is missing")
        if isinstance(found, SmallFloats):
            found = found.raw
        if isinstance(found, str):
            raise ModelError(f'"{name}" {found}')
        if found.dtype not in dtypes or rank not in (None, len(found.shape)) or 0 in found.shape:
            raise ModelError(f'"{name}" cannot be {describe(found)}')
        return found

    def take_scales(self, name: str, rank: int | None = None) -> Stored:
        """Unsigned bytes are powers of two, with a bias of 127."""
        found = self.take(name, *_SCALE_TYPES, DType.U8, rank=rank)
        if found.dtype is not DType.U8:
            return found

        def powers() -> Array:
            exact = np.ldexp(np.float32(1), found.read().astype(np.int32) - 127)
            return np.asarray(exact, numpy_dtype(DType.BF16))

        return Computed(powers, found.shape, DType.BF16)

    def add(self, name: str, make: Callable[..., Stored], *arguments: object) -> None:
        """A weight that cannot be made is at fault only if the model uses it."""
        try:
            self.entries[name] = make(self, *arguments)
        except ModelError as error:
            self.entries[name] = f"cannot be decoded: {error}"


def block_of(values: Stored, scales: Stored, stated: Iterable[tuple[int, int]]) -> tuple[int, int]:
    """The rows and columns that share a scale: a stated block, a channel, or the whole matrix."""
    if len(values.shape) >= 2:
        *batch, rows, columns = values.shape
        if math.prod(scales.shape) == 1:
            return rows, columns
        shape = (*scales.shape, 1) if scales.shape == (rows,) else scales.shape
        known = (*stated, (1, columns), (rows, 1), (rows, columns))
        fitting = {
            (min(height, rows), min(width, columns))
            for height, width in known
            if shape == (*batch, -(rows // -height), -(columns // -width))
        }
        if len(fitting) == 1:
            return fitting.pop()
    raise ModelError(f"scales of {describe(scales)} do not fit values of {describe(values)}")


def encoded(
    format: Format,
    values: Stored,
    scales: Stored,
    block: tuple[int, int],
    zeros: Stored | None = None,
    groups: Array | None = None,
) -> Encoded:
    """Each `block` of the last two dimensions has a scale, and the last may be cut short.

    The result's blocks lie in one row and divide it, so that a mesh can cut between any rows.
    """
    *batch, rows, columns = values.shape
    counts = -(rows // -block[0]), -(columns // -block[1])
    fits = math.prod(scales.shape) in (1, math.prod((*batch, *counts)))
    if not fits or (zeros and math.prod(zeros.shape) != math.prod(scales.shape)):
        raise ModelError(f"its scales or zero points do not fit values of {describe(values)}")
    if groups is not None and np.array_equal(groups, np.arange(columns) // block[1]):
        groups = None
    width = math.gcd(columns, block[1])
    if groups is not None and not (
        width > 1 and groups.shape == (columns,) and 0 <= groups.min() <= groups.max() < counts[1]
    ):
        raise ModelError(f"its columns do not each name one of its {counts[1]} groups")
    height = math.gcd(rows, block[0]) if block[1] == 1 else 1
    down = np.arange(0, rows, height) // block[0]
    across = np.arange(0, columns, width) // block[1]
    if groups is not None:
        across = np.minimum(np.arange(len(across)), counts[1] - 1)

    def spread(shared: Stored) -> Stored:
        def make() -> Array:
            grid = np.broadcast_to(shared.read().reshape(-1, *counts), (math.prod(batch), *counts))
            return grid.reshape(*batch, *counts).take(down, -2).take(across, -1)

        return Computed(make, (*batch, len(down), len(across)), shared.dtype)

    parts: dict[Part, Stored] = {"values": values, "scales": spread(scales)}
    if zeros:
        parts["zeros"] = spread(zeros)
    shape = (*(1,) * len(batch), height, width)
    encoding = WeightEncoding(format, shape, scales.dtype, bool(zeros), groups is not None)
    return Encoded(encoding, parts, None if groups is None else groups.astype(np.int32))
