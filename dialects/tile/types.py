"""The type of a tile, and how shapes of tiles broadcast."""

from __future__ import annotations

import math
from collections.abc import Sequence

from xdsl.ir import SSAValue
from xdsl.irdl import (
    irdl_attr_definition,
)
from xdsl.utils.exceptions import VerifyException

from meshloom.core.dtypes import DType
from meshloom.core.sizes import Size
from meshloom.dialects.syntax import (
    ShapedType,
    Spec,
    require,
)

MAX_ELEMENTS = 1 << 20


@irdl_attr_definition
class TileType(ShapedType):
    """`!tile.tile<[4, 1024], f32>`. With the shape `[]` it is a scalar."""

    name = "tile.tile"

    def verify(self) -> None:
        widths = [
            size for size in self.data.shape if isinstance(size, int) and size.bit_count() == 1
        ]
        require(len(widths) == len(self.data.shape), "a tile's sizes are powers of two")
        require(math.prod(widths) <= MAX_ELEMENTS, f"a tile has at most {MAX_ELEMENTS} elements")


def tile_spec(value: SSAValue) -> Spec:
    if not isinstance(value.type, TileType):
        raise VerifyException(f"expected a tile, not {value.type}")
    return value.type.data


def broadcasts(value: SSAValue, shape: tuple[Size, ...]) -> bool:
    own = tile_spec(value).shape
    return not own or (
        len(own) == len(shape) and all(a in (1, b) for a, b in zip(own, shape, strict=True))
    )


def span(values: Sequence[SSAValue], shape: tuple[Size, ...]) -> bool:
    """Whether they broadcast together to exactly this shape, which Triton then gives them."""
    shapes = [own for value in values if (own := tile_spec(value).shape)]
    fit = all(broadcasts(value, shape) for value in values)
    return fit and tuple(map(max, zip(*shapes, strict=True))) == shape


def is_index(value: SSAValue) -> bool:
    return tile_spec(value).dtype in (DType.I32, DType.I64)
