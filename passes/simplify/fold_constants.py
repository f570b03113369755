"""Computing small constant subgraphs at compile time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np
from numpy.typing import NDArray
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from meshloom.core.sizes import evaluate_shape, product
from meshloom.dialects.relax.operator import TensorOp, build, producer
from meshloom.dialects.relax.pointwise import MAX_INLINE_ELEMENTS
from meshloom.dialects.relax.types import TensorType, spec_of
from meshloom.dialects.rewriting import rewrite_graphs
from meshloom.dialects.tir.kernel import Kernel

Evaluator: TypeAlias = Callable[[Kernel, Sequence[NDArray[Any]]], NDArray[Any]]


def _is_small(op: TensorOp) -> bool:
    count = product(spec_of(op.result).shape)
    return isinstance(count, int) and 0 < count <= MAX_INLINE_ELEMENTS


def _array(constant: TensorOp) -> NDArray[Any]:
    shape, dtype = spec_of(constant.result)
    values = np.array(constant.options["values"]).astype(dtype.library_name)
    return np.resize(values, evaluate_shape(shape, {}))


@dataclass
class FoldOp(RewritePattern):
    evaluate: Evaluator

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: TensorOp, rewriter: PatternRewriter) -> None:
        found = [producer(value, "constant") for value in op.inputs]
        constants = [constant for constant in found if constant and _is_small(constant)]
        if not (0 < len(constants) == len(found) and _is_small(op)):
            return
        # Left as it is, a division by zero is an error of the call.
        if op.OPERATOR.name == "floor_divide" and 0 in constants[1].options["values"]:
            return
        kernel = op.kernel
        fixed = all(name.leaf.kind == "var" for name in kernel.leaves)
        if not fixed or not isinstance(op.result.type, TensorType):
            return
        values = (
            self.evaluate(kernel, [_array(constant) for constant in constants]).ravel().tolist()
        )
        distinct = values[:1] if len(set(map(repr, values))) == 1 else values
        spec = spec_of(op.result)._asdict()
        rewriter.replace(op, build("constant", **spec, values=tuple(distinct)))


@dataclass(frozen=True)
class FoldConstants(ModulePass):
    """Replaces an operator on small constants with its value.

    A pass cannot run IR by itself: the pipeline subclasses this one to give it an evaluator.
    """

    name = "fold-constants"
    evaluator: ClassVar[Evaluator]

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        rewrite_graphs(op, FoldOp(type(self).evaluator))
