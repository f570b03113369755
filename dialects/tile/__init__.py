"""The tile dialect: scheduled kernels as operations on blocks of values, one for each Triton op.

Every op but the kernel, launch and loop is written `tile.<op> "kind" %a, %b {options} : type`.
Operands broadcast where a dimension is 1, and scalars broadcast everywhere.
"""

from xdsl.ir import Dialect

from meshloom.dialects.tile.base import TileOp
from meshloom.dialects.tile.compute import (
    MIN_DOT_DEPTH,
    ArangeOp,
    ArrangeOp,
    BroadcastOp,
    ConstantOp,
    DotOp,
    IndexOp,
    MapOp,
    ReduceOp,
)
from meshloom.dialects.tile.control import (
    BarrierOp,
    ForOp,
    IfOp,
    KernelOp,
    LaunchOp,
    ProgramIdOp,
    WaitOp,
    YieldOp,
)
from meshloom.dialects.tile.memory import (
    MEMORY_OPS,
    BoxOp,
    LoadBoxOp,
    LoadOp,
    StoreBoxOp,
    StoreOp,
    fits_box,
)
from meshloom.dialects.tile.types import TileType, tile_spec

__all__ = [
    "MEMORY_OPS",
    "MIN_DOT_DEPTH",
    "TILE",
    "ArangeOp",
    "ArrangeOp",
    "BarrierOp",
    "BoxOp",
    "BroadcastOp",
    "ConstantOp",
    "DotOp",
    "ForOp",
    "IfOp",
    "IndexOp",
    "KernelOp",
    "LaunchOp",
    "LoadBoxOp",
    "LoadOp",
    "MapOp",
    "ProgramIdOp",
    "ReduceOp",
    "StoreBoxOp",
    "StoreOp",
    "TileOp",
    "TileType",
    "WaitOp",
    "YieldOp",
    "fits_box",
    "tile_spec",
]

TILE = Dialect(
    "tile",
    [
        KernelOp,
        LaunchOp,
        ForOp,
        IfOp,
        ProgramIdOp,
        ArangeOp,
        ConstantOp,
        IndexOp,
        MapOp,
        BroadcastOp,
        ArrangeOp,
        LoadOp,
        StoreOp,
        LoadBoxOp,
        StoreBoxOp,
        DotOp,
        ReduceOp,
        BarrierOp,
        WaitOp,
        YieldOp,
    ],
    [TileType],
)
