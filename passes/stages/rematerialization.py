"""The values that each stage makes for itself, because that is cheaper than a send."""

from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from meshloom.dialects.dist import AnnotateOp, ReshardOp
from meshloom.dialects.relax.function import parameters
from meshloom.dialects.relax.operator import TensorOp
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.rewriting import Kernels
from meshloom.dialects.tir.terms import Term


def is_light(op: Operation, kernels: Kernels, has_weights: bool = True) -> bool:
    """Whether it works element by element: it does not reduce, or look rows up in a weight."""
    if not isinstance(op, TensorOp | CallTIROp):
        return isinstance(op, AnnotateOp | ReshardOp)
    kernel = kernels.of(op)
    reduced = (axis for block in kernel.blocks for axis in block.reduce)
    entries = (entry for block in kernel.blocks for read in block.reads for entry in read.index)
    return (
        kernel.is_flat
        and all(axis.extent == 1 for axis in reduced)
        and not (has_weights and any(isinstance(entry, Term) for entry in entries))
    )


@dataclass(frozen=True)
class Rematerialized:
    """`ops` are those on constants alone, and light ones on weights and integer inputs: casts of a
    tied weight, masks, rotary angles. `weights` has each value that is only a form of weights.
    """

    ops: set[Operation]
    weights: dict[SSAValue, tuple[SSAValue, ...]]

    @staticmethod
    def of(function: func.FuncOp, kernels: Kernels) -> "Rematerialized":
        given = parameters(function)
        found = Rematerialized(set(), {p.value: (p.value,) for p in given if p.role == "weight"})
        indices: set[SSAValue] = {
            p.value for p in given if p.role == "input" and not spec_of(p.value).dtype.is_float
        }
        for op in list(function.body.block.ops)[:-1]:
            if not all(value in indices or value in found.weights for value in op.operands):
                continue
            stored = tuple(w for value in op.operands for w in found.weights.get(value, ()))
            if not indices.isdisjoint(op.operands):
                # With a matrix, the result is data: an embedding, say, and not a range of angles.
                has_matrix = any(len(spec_of(weight).shape) > 1 for weight in stored)
                if is_light(op, kernels, bool(stored)) and not has_matrix:
                    found.ops.add(op)
                    indices.update(op.results)
            elif not stored or is_light(op, kernels):
                found.ops.add(op)
                found.weights.update(dict.fromkeys(op.results, tuple(dict.fromkeys(stored))))
        return found

    def weights_of(self, op: Operation) -> list[SSAValue]:
        return list(dict.fromkeys(w for value in op.operands for w in self.weights.get(value, ())))
