"""Finding the products that turn integer positions into angles.

bf16 cannot tell position 1,001 from 1,000, and a sine turns that small relative error into a large
absolute one.
"""

from functools import lru_cache

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from meshloom.dialects.relax.function import unannotated
from meshloom.dialects.relax.operator import TensorOp
from meshloom.dialects.tir.kernel import Kernel
from meshloom.dialects.tir.terms import Apply, walk

_PERIODIC = {"sin", "cos"}
_FLATTENING = {"exp", "log", "tanh", "erf", "rsqrt", *_PERIODIC}


@lru_cache(maxsize=1 << 12)
def _operations(kernel: Kernel) -> frozenset[str]:
    """What a kernel computes with. A cast from an integer to a float is called "count"."""
    terms = (t for t in walk(*(block.value for block in kernel.blocks)) if isinstance(t, Apply))
    return frozenset(
        "count" if t.op == "cast" and t.dtype.is_float and not t.args[0].dtype.is_float else t.op
        for t in terms
    )


def angle_ops(function: func.FuncOp) -> set[Operation]:
    """The ops on a path from an integer to a sine or cosine, through no flattening function."""
    ops = {op: _operations(op.kernel) for op in function.body.block.ops if isinstance(op, TensorOp)}
    counted: set[SSAValue] = set()
    for op, used in ops.items():
        inherits = not counted.isdisjoint(map(unannotated, op.inputs))
        if "count" in used or (inherits and used.isdisjoint(_FLATTENING)):
            counted.add(op.result)
    angles: set[SSAValue] = set()
    for op, used in reversed(ops.items()):
        if op.result in angles or not used.isdisjoint(_PERIODIC):
            angles.update(counted.intersection(map(unannotated, op.inputs)))
    return {op for op in ops if op.result in angles}
