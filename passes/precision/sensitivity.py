"""Finding the matmuls whose rounding errors reach a model's predictions undamped."""

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from meshloom.dialects.relax.function import parameters, unannotated
from meshloom.dialects.relax.operator import TensorOp
from meshloom.dialects.relax.types import spec_of

_MATMULS = frozenset({"linear", "matmul"})
_MIXING = frozenset({*_MATMULS, "convolution", "attention"})
_SCALING = frozenset({"multiply", "rms_norm", "layer_norm"})

_Sources = dict[SSAValue, frozenset[SSAValue]]
"""For each value that no input or state affects, the weights that it is made of."""


def _name(op: object) -> str | None:
    return op.OPERATOR.name if isinstance(op, TensorOp) else None


def _fixed_values(function: func.FuncOp) -> _Sources:
    found: _Sources = {
        p.value: frozenset({p.value}) for p in parameters(function) if p.role == "weight"
    }
    for op in function.body.block.ops:
        if all(value in found for value in op.operands):
            sources = frozenset[SSAValue]().union(*(found[value] for value in op.operands))
            found |= dict.fromkeys(op.results, sources)
    return found


def _gains(value: SSAValue, fixed: _Sources) -> frozenset[SSAValue]:
    """The vectors of weights by which the value was last multiplied, as at the end of a norm."""
    while isinstance(op := unannotated(value).owner, TensorOp) and _name(op) not in _MIXING:
        if _name(op) in _SCALING:
            weights = (weight for factor in op.inputs[:2] for weight in fixed.get(factor, ()))
            if found := frozenset(w for w in weights if len(spec_of(w).shape) == 1):
                return found
        varying = [v for v in op.inputs if v not in fixed and spec_of(v).dtype.is_float]
        if len(varying) != 1:
            break
        (value,) = varying
    return frozenset()


def output_layers(function: func.FuncOp) -> dict[Operation, frozenset[SSAValue]]:
    """Each matmul that follows a norm and that no other follows, with the norm's gains."""
    fixed, found, mixed = _fixed_values(function), {}, set[SSAValue]()
    for op in reversed(list(function.body.block.ops)):
        is_last = mixed.isdisjoint(op.results)
        if _name(op) in _MIXING or not is_last:
            mixed.update(op.operands)
        if is_last and _name(op) in _MATMULS:
            varying = [value for value in op.operands if value not in fixed]
            if len(varying) == 1 and (gains := _gains(varying[0], fixed)):
                found[op] = gains
    return found
