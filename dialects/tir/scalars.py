"""Which `arith` or `math` op stands for each operation on terms."""

from typing import Any

from xdsl.dialects import arith, math
from xdsl.irdl import irdl_op_definition, traits_def
from xdsl.traits import Pure

from meshloom.core.dtypes import DType


@irdl_op_definition
class FmodOp(arith.FloatingPointLikeBinaryOperation):
    """The exact remainder, with the dividend's sign. xDSL lacks `arith.remf`."""

    name = "tir.fmod"
    traits = traits_def(Pure())


@irdl_op_definition
class DetachOp(arith.FloatingPointLikeBinaryOperation):
    """The first operand, whose gradient goes to the second instead. `legalize-ops` removes it."""

    name = "tir.detach"
    traits = traits_def(Pure())


FLOAT_OPS: dict[str, Any] = {
    "add": arith.AddfOp,
    "sub": arith.SubfOp,
    "mul": arith.MulfOp,
    "div": arith.DivfOp,
    "fmod": FmodOp,
    "neg": arith.NegfOp,
    "max": arith.MaximumfOp,
    "min": arith.MinimumfOp,
    "abs": math.AbsFOp,
    "ceil": math.CeilOp,
    "cos": math.CosOp,
    "erf": math.ErfOp,
    "exp": math.ExpOp,
    "floor": math.FloorOp,
    "log": math.LogOp,
    "pow": math.PowFOp,
    "rsqrt": math.RsqrtOp,
    "sin": math.SinOp,
    "sqrt": math.SqrtOp,
    "tanh": math.TanhOp,
}

INTEGER_OPS: dict[str, Any] = {
    "add": arith.AddiOp,
    "sub": arith.SubiOp,
    "mul": arith.MuliOp,
    "floordiv": arith.FloorDivSIOp,
    "max": arith.MaxSIOp,
    "min": arith.MinSIOp,
    "and": arith.AndIOp,
    "or": arith.OrIOp,
    "xor": arith.XOrIOp,
    "shl": arith.ShLIOp,
    "shr": arith.ShRSIOp,
    "abs": math.AbsIOp,
}

FLOAT_PREDICATES = {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole"}
INTEGER_PREDICATES = {"eq": "eq", "ne": "ne", "lt": "slt", "le": "sle"}
MIRRORED_PREDICATES = {"ogt": "olt", "oge": "ole", "sgt": "slt", "sge": "sle"}


def between(source: DType, target: DType) -> DType | None:
    """The type through which a conversion passes, if it takes two ops."""
    if source.is_narrow and target.is_narrow:
        return DType.F32
    pair = {source, target}
    if DType.U8 in pair and (DType.I8 in pair or source.is_float or target.is_float):
        return DType.I32
    return None


def cast_op(source: DType, target: DType) -> Any:
    """The op for a conversion. There is none to i1, or for those that pass through `between`."""
    if between(source, target):
        return None
    if source is DType.U8:
        return None if target is DType.BOOL else arith.ExtUIOp
    if source is DType.BOOL:
        return arith.UIToFPOp if target.is_float else arith.ExtUIOp
    if target is DType.BOOL:
        return None
    if source.is_float != target.is_float:
        return arith.FPToSIOp if source.is_float else arith.SIToFPOp
    if source.itemsize < target.itemsize:
        return arith.ExtFOp if source.is_float else arith.ExtSIOp
    return arith.TruncFOp if source.is_float else arith.TruncIOp
