"""How a weight is held as small numbers and scales."""

from dataclasses import dataclass, fields
from typing import Literal, TypeAlias

from meshloom.core.dtypes import DType

Format: TypeAlias = Literal["int8", "fp8", "int4", "fp4"]
"""Signed integers, or the floats E4M3 and E2M1. Until weights are packed, each value takes one
element of an i8 tensor, and one of 4 bits is sign-extended.
"""

Part: TypeAlias = Literal["values", "scales", "zeros"]

BITS: dict[Format, int] = {"int8": 8, "fp8": 8, "int4": 4, "fp4": 4}
GREATEST: dict[Format, int] = {"int8": 127, "fp8": 448, "int4": 8, "fp4": 6}

ROUNDED: tuple[Format, ...] = ("int8", "fp8", "int4")
"""The formats to which the loader can round floats. The others come only from checkpoints."""

MIN_BLOCK = 8
"""With fewer elements to a scale, the scales would take what the bytes save."""

WORD_BITS = 32
"""Values of under a byte are packed into i32 words, the first in the lowest bits."""

DIVISOR = "result_divisor"
"""Ends the name of a tensor by which a checkpoint divides the result of a module, as AWQ does."""


def format_name(given: object) -> str:
    """The name of the format that a user means, if it is one of its usual spellings."""
    name = str(getattr(given, "__name__", given)).strip().lower().removeprefix("torch.")
    is_fp8 = name in ("f8", "float8", "e4m3", "fp8_e4m3", "float8_e4m3fn")
    return "fp8" if is_fp8 else {"i8": "int8", "i4": "int4"}.get(name, name)


@dataclass(frozen=True)
class WeightEncoding:
    """An element is `(value - zero) * scale`, where each `block` of elements shares a scale.

    Without `zero_points` every zero is 0. If it is `reordered`, the members of a block are not
    neighbours: the tensor `NAME.groups` has the block of each index along the divided dimension.
    """

    format: Format
    block: tuple[int, ...]
    scale: DType = DType.F32
    zero_points: bool = False
    reordered: bool = False

    @property
    def bits(self) -> int:
        return BITS[self.format]

    @property
    def parts(self) -> dict[Part, DType]:
        """The tensors that hold it, with their element types."""
        found: dict[Part, DType] = {"values": DType.I8, "scales": self.scale, "zeros": DType.I8}
        return {part: t for part, t in found.items() if self.zero_points or part != "zeros"}

    @property
    def grouped(self) -> int:
        """The dimension along which a `reordered` weight's blocks are looked up."""
        return self.block.index(max(self.block))


@dataclass(frozen=True, kw_only=True)
class Quantized(WeightEncoding):
    """One part of the stored tensor `source` in this encoding. Kernels decode it to `dtype`."""

    source: str
    part: Part
    dtype: DType

    @property
    def encoding(self) -> WeightEncoding:
        return WeightEncoding(*(getattr(self, field.name) for field in fields(WeightEncoding)))

    @property
    def strides(self) -> tuple[int, ...]:
        """How many of the source's elements one of this part's stands for, along each dimension."""
        return (1,) * len(self.block) if self.part == "values" else self.block

    @property
    def packed_bits(self) -> int:
        """The bits that one of its elements takes in memory, if that is under a byte, or else 0."""
        return self.bits % 8 if self.part == "values" else 0
