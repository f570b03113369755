"""Finding the matmuls of integers that were cast to floats, such as positions.

bf16 cannot tell position 1,001 from 1,000, and a sine turns that small relative error into a large
absolute one.
"""

from functools import lru_cache

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from meshloom.dialects.relax.function import unannotated
from meshloom.dialects.relax.operator import ALWAYS, TensorOp, producer
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.tir.kernel import Kernel
from meshloom.dialects.tir.terms import Apply, walk
from meshloom.passes.precision.views import weight_views

_PERIODIC = {"sin", "cos"}
_FLATTENING = {"exp", "log", "tanh", "erf", "rsqrt", *_PERIODIC}
_BOUNDED = {"tanh", "sigmoid", "erf", *_PERIODIC}

_Operations = dict[TensorOp, frozenset[str]]


@lru_cache(maxsize=1 << 12)
def _operations(kernel: Kernel) -> frozenset[str]:
    """What a kernel computes with. A cast from an integer to a float is called "count"."""
    terms = (t for t in walk(*(block.value for block in kernel.blocks)) if isinstance(t, Apply))
    return frozenset(
        "count" if t.op == "cast" and t.dtype.is_float and not t.args[0].dtype.is_float else t.op
        for t in terms
    )


def angle_ops(function: func.FuncOp) -> set[Operation]:
    ops = {op: _operations(op.kernel) for op in function.body.block.ops if isinstance(op, TensorOp)}
    return _periodic(ops) | _counting(ops, weight_views(list(function.body.block.ops)))


def _starts_count(op: TensorOp) -> bool:
    """Bytes and booleans are exact in any float."""
    name, kinds = op.OPERATOR.name, [spec_of(value).dtype for value in op.inputs]
    is_wide_integer = name == "cast" and not kinds[0].is_float and kinds[0].itemsize > 1
    return spec_of(op.result).dtype.is_float and (is_wide_integer or name == "arange")


def _counting(ops: _Operations, weights: set[SSAValue]) -> set[Operation]:
    """The ops to keep in f32 among those that read only cast integers, weights and constants: the
    first matmul, and those that lead to a bounded function.
    """
    after_matmul: dict[SSAValue, bool] = {}
    found: set[Operation] = set()
    for op, used in ops.items():
        floats = (unannotated(value) for value in op.inputs if spec_of(value).dtype.is_float)
        data = [v for v in floats if v not in weights and not producer(v, "constant")]
        if _starts_count(op):
            after_matmul[op.result] = False
        elif data and all(v in after_matmul for v in data) and used.isdisjoint(_FLATTENING):
            is_matmul, is_late = op.OPERATOR.precision is ALWAYS, any(map(after_matmul.get, data))
            after_matmul[op.result] = is_matmul or is_late
            found.update([op] * (is_matmul and not is_late))
    bounded: set[SSAValue] = set()
    for op in reversed(ops):
        if op.result in bounded or op.OPERATOR.name in _BOUNDED:
            bounded.update(v for v in map(unannotated, op.inputs) if v in after_matmul)
    return found | {op for op in ops if op.result in bounded}


def _periodic(ops: _Operations) -> set[Operation]:
    """The ops on any path from an integer to a sine or cosine, through no flattening function."""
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
