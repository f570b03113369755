"""The ops that load and store tiles, through pointers or by TMA."""

from __future__ import annotations

from typing import ClassVar

from xdsl.ir import SSAValue
from xdsl.irdl import (
    irdl_op_definition,
)

from meshloom.core.dtypes import DType
from meshloom.core.sizes import Size
from meshloom.dialects.syntax import (
    Spec,
)
from meshloom.dialects.tile.base import TileOp
from meshloom.dialects.tile.types import (
    broadcasts,
    is_index,
    tile_spec,
)
from meshloom.dialects.tir import ops as tir

MAX_BOX_SIDE = 256


def _accesses(buffer: SSAValue, offsets: SSAValue, value: SSAValue, *masks: SSAValue) -> bool:
    return (
        isinstance(buffer.type, tir.BufferType)
        and buffer.type.data.dtype is tile_spec(value).dtype
        and is_index(offsets)
        and all(tile_spec(mask).dtype is DType.BOOL for mask in masks)
        and all(broadcasts(other, tile_spec(offsets).shape) for other in (value, *masks))
    )


@irdl_op_definition
class LoadOp(TileOp):
    """`tile.load %buffer, %offsets, %mask`: zero where the optional mask is false.

    What is loaded `"once"` is the first to leave the cache.
    """

    name = "tile.load"
    KINDS: ClassVar = (None, "once")
    RULE: ClassVar = "gives the buffer's elements in the shape of integer offsets, under an i1 mask"
    OPERANDS: ClassVar = (2, 3)

    def fits(self) -> bool:
        buffer, offsets, *masks = self.args
        whole = tile_spec(offsets).shape == self.spec.shape
        return whole and _accesses(buffer, offsets, self.outputs[0], *masks)


@irdl_op_definition
class StoreOp(TileOp):
    """`tile.store %buffer, %offsets, %value, %mask`: nothing where the optional mask is false."""

    name = "tile.store"
    RULE: ClassVar = "takes the buffer's elements in the shape of integer offsets, under an i1 mask"
    OPERANDS: ClassVar = (3, 4)
    RESULTS: ClassVar = 0

    def fits(self) -> bool:
        return _accesses(*self.args)


def fits_box(buffer: Spec, box: tuple[Size, ...]) -> bool:
    """Whether TMA can copy such tiles: their rows, and the buffer's, align to 16 bytes."""
    return (
        len(buffer.shape) >= len(box) == 2
        and buffer.dtype.is_float
        and all((size * buffer.dtype.itemsize) % 16 == 0 for size in (box[1], buffer.shape[-1]))
        and all(isinstance(size, int) and size <= MAX_BOX_SIDE for size in box)
    )


class BoxOp(TileOp):
    """`%buffer, %row, %column`: a TMA tile (a box, in CUDA's terms) of the buffer as a matrix.

    The matrix's columns are the last dimension, and its rows all the others. The column must align
    to 16 bytes. Outside the matrix, loads give zero and stores drop.
    """

    RULE: ClassVar = "takes i32 scalars, and a float tile of rank 2 whose rows align to 16 bytes"

    @property
    def box(self) -> Spec:
        return tile_spec((*self.args, *self.outputs)[3])

    def fits(self) -> bool:
        buffer, *start = self.args[:3]
        return (
            isinstance(buffer.type, tir.BufferType)
            and buffer.type.data.dtype is self.box.dtype
            and fits_box(buffer.type.data, self.box.shape)
            and all(tile_spec(value) == Spec((), DType.I32) for value in start)
        )


@irdl_op_definition
class LoadBoxOp(BoxOp):
    """`tile.load_box %buffer, %row, %column`: a TMA load of the tile that starts there. The buffer
    counts as a matrix, whose columns are its last dimension and whose rows are all the others.

    Its rows and `%column` align to 16 bytes. Outside the matrix it gives zero.
    """

    name = "tile.load_box"
    OPERANDS: ClassVar = (3,)


@irdl_op_definition
class StoreBoxOp(BoxOp):
    """`tile.store_box %buffer, %row, %column, %value`: a TMA store, addressed as `tile.load_box`
    is. Outside the matrix it stores nothing.
    """

    name = "tile.store_box"
    OPERANDS: ClassVar = (4,)
    RESULTS: ClassVar = 0


MEMORY_OPS = LoadOp, StoreOp, BoxOp
