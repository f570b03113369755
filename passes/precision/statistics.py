"""Finding the small ops that spell out a norm or a softmax.

Their sums, roots and exponentials are f32 by class. The `x * x` and `x - top` that feed those
would follow a 16-bit `x`, and overflow or round where the single op does not.
"""

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from meshloom.dialects.relax.function import unannotated
from meshloom.dialects.relax.operator import ALWAYS, TensorOp, producer
from meshloom.passes.precision.views import sources, weight_views

_ROOTS = frozenset({"sqrt", "rsqrt"})
_STEPS = frozenset({"sum", "mean", "exp", "square", "power", *_ROOTS})
_ARITHMETIC = frozenset({"multiply", "subtract", "divide"})
_WHOLE = frozenset({"softmax", "log_softmax", "rms_norm", "layer_norm"})


def _is_square(op: TensorOp) -> bool:
    left, right = (next(sources(value)) for value in op.inputs[:2])
    return left is right


def statistic_ops(function: func.FuncOp) -> set[Operation]:
    """Arithmetic between activations on its way to such a step, and `x @ x.T` under a root."""
    weights = weight_views(ops := list(function.body.block.ops))
    feeding: set[SSAValue] = set()
    rooted: set[SSAValue] = set()
    found: set[Operation] = set()
    for op in (op for op in reversed(ops) if isinstance(op, TensorOp)):
        name, inputs = op.OPERATOR.name, [unannotated(value) for value in op.inputs]
        if op.OPERATOR.precision is ALWAYS or name in _WHOLE:
            if name in ("matmul", "linear") and op.result in rooted and _is_square(op):
                found.add(op)
            continue
        if name in _STEPS or op.result in feeding:
            feeding.update(inputs)
        if name in _ROOTS or (op.result in rooted and not _is_sum_of_activations(op, weights)):
            rooted.update(inputs)
        if name in _ARITHMETIC and op.result in feeding and _on_activations(op, weights):
            found.add(op)
    return found


def _on_activations(op: TensorOp, weights: set[SSAValue]) -> bool:
    return not any(value in weights or producer(value, "constant") for value in op.inputs)


def _is_sum_of_activations(op: TensorOp, weights: set[SSAValue]) -> bool:
    return op.OPERATOR.name == "add" and _on_activations(op, weights)
