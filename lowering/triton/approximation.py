"""Where a launch may use the GPU's approximate `exp` and division."""

from xdsl.ir import Operation, SSAValue

from meshloom.core.dtypes import DType
from meshloom.dialects import tile

_CONTINUOUS = ("add", "sub", "mul", "div", "fma", "neg", "abs", "min", "max", "exp", "select")


def approximated(launch: tile.LaunchOp) -> set[Operation]:
    """Only beside 16-bit matmuls is arithmetic what limits a launch. There, an `exp` may be off by
    a few parts in a million if all that depends on it is rounded to 16 bits, and so may a division
    by such a value: the softmax of FlashAttention, and SiLU in an epilogue.
    """
    ops = list(launch.walk())
    dots = (op for op in ops if isinstance(op, tile.DotOp))
    if not any(tile.tile_spec(op.args[0]).dtype.is_narrow for op in dots):
        return set()
    inexact: set[SSAValue] = set()
    for op in ops:
        if _kind(op) == "exp" and tile.tile_spec(op.results[0]).dtype is DType.F32:
            inexact |= _until_rounded(op.results[0])
    return {
        op
        for op in ops
        if (_kind(op) == "exp" and op.results[0] in inexact)
        or (_kind(op) == "div" and op.operands[1] in inexact)
    }


def _kind(op: Operation) -> str | None:
    return op.kind.data if isinstance(op, tile.MapOp) and op.kind else None


def _until_rounded(source: SSAValue) -> set[SSAValue]:
    """The values that depend on it, or none if one is stored or compared before it is rounded."""
    found, pending = {source}, [source]
    while pending:
        for use in pending.pop().uses:
            if (following := _following(use.operation, use.index)) is None:
                return set()
            pending += set(following) - found
            found.update(following)
    return found


def _following(op: Operation, operand: int) -> tuple[SSAValue, ...] | None:
    """What a small error in this operand makes a small error in, or None if it may not stay so."""
    if _kind(op) == "cast":
        return () if tile.tile_spec(op.results[0]).dtype.is_narrow else None
    if isinstance(op, tile.ForOp):
        return op.body.block.args[operand], op.final[operand - 1]
    if isinstance(op, tile.YieldOp) and (loop := op.parent_op()):
        return _following(loop, operand + 1)
    moves = isinstance(op, tile.BroadcastOp | tile.ArrangeOp | tile.ReduceOp | tile.DotOp)
    return tuple(op.results) if moves or _kind(op) in _CONTINUOUS else None
