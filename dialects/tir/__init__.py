"""The tir dialect: kernels, as blocks of scalar computation over buffers."""

from xdsl.ir import Dialect

from meshloom.dialects.tir import ops, scalars

TIR = Dialect(
    "tir",
    [
        ops.FuncOp,
        ops.AllocOp,
        ops.BlockOp,
        ops.ForOp,
        ops.GridOp,
        ops.BindOp,
        ops.IndexOp,
        ops.LoadOp,
        ops.StoreOp,
        scalars.FmodOp,
        scalars.DetachOp,
    ],
    [ops.BufferType, ops.AxesAttr, ops.SubscriptAttr, ops.GridAttr],
)
