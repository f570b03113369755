"""Fewer, larger kernels."""

import re
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import TypeGuard

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern
from xdsl.rewriter import InsertPoint, Rewriter

from meshloom.core.sizes import Size
from meshloom.dialects.dist import expect_local_view
from meshloom.dialects.relax.function import graph_functions, is_overwritten, parameters
from meshloom.dialects.relax.operator import computes
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.rewriting import Kernels, editing_kernels, rewrite_graphs
from meshloom.dialects.tir.kernel import Kernel
from meshloom.passes.buffers.load_steps import is_stored_once, load_step
from meshloom.passes.fusion.merge import is_cheap, is_view, merge


@lru_cache(maxsize=1 << 12)
def _is_linear(kernel: Kernel) -> bool:
    return computes(kernel, "linear", dtype=kernel.outputs[0].dtype)


@dataclass
class MergeSiblingProducts(RewritePattern):
    """Products of one input with several weights become one, with the weights stacked at load."""

    kernels: Kernels
    weights: set[SSAValue]
    order: dict[Operation, int]

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: CallTIROp, rewriter: PatternRewriter) -> None:
        if not self._qualifies(op):
            return
        x, dtype = op.inputs[0], spec_of(op.outputs[0]).dtype
        siblings = [
            user
            for use in x.uses
            if isinstance(user := use.operation, CallTIROp) and use.index == 0
            if self._qualifies(user) and spec_of(user.outputs[0]).dtype is dtype
        ]
        if len(siblings) < 2 or is_overwritten(x):
            return
        siblings.sort(key=self.order.__getitem__)

        def call(name: str, *inputs: SSAValue, **options: object) -> CallTIROp:
            return rewriter.insert(self.kernels.call_operator(name, *inputs, **options))

        stacked = call("concat", *(sibling.inputs[1] for sibling in siblings), axis=0)
        self.weights.update(stacked.outputs)
        (whole,) = call("linear", x, *stacked.outputs, dtype=dtype).outputs
        shapes = [spec_of(sibling.outputs[0]).shape for sibling in siblings]
        starts: list[Size] = [0, *accumulate(shape[-1] for shape in shapes)]
        parts = [
            call("slice", whole, shape=s, axis=-1, start=at)
            for s, at in zip(shapes, starts, strict=False)
        ]
        for sibling, part in zip(siblings, parts, strict=True):
            rewriter.replace(sibling, [], part.outputs)

    def _qualifies(self, op: CallTIROp) -> bool:
        return (
            len(op.inputs) == 2
            and is_stored_once(op.inputs[1], self.weights)
            and _is_linear(self.kernels.of(op))
        )


def _users(value: SSAValue) -> set[Operation]:
    return {use.operation for use in value.uses}


@dataclass
class PullProducers(RewritePattern):
    """A call takes in each producer that only it uses, and a copy of each cheap one.

    Calls are visited in order, so pointwise work joins the product before it, as an epilogue,
    before the product after it can claim it as a prologue.
    """

    kernels: Kernels
    weights: set[SSAValue]

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: CallTIROp, rewriter: PatternRewriter) -> None:
        if op.outputs[0] in self.weights:
            return
        while fused := next(filter(None, (self._fused(op, value) for value in op.inputs)), None):
            producers = dict.fromkeys(value.owner for value in op.inputs)
            rewriter.replace(op, fused)
            for producer in producers:
                if self._is_movable(producer) and not producer.outputs[0].uses:
                    rewriter.erase(producer)
            op = fused

    def _is_movable(self, op: object) -> TypeGuard[CallTIROp]:
        return (
            isinstance(op, CallTIROp)
            and len(op.outputs) == 1
            and op.outputs[0] not in self.weights
            and not any(map(is_overwritten, (*op.inputs, *op.outputs)))
        )

    def _fused(self, op: CallTIROp, value: SSAValue) -> CallTIROp | None:
        if not self._is_movable(source := value.owner):
            return None
        producer, consumer = self.kernels.of(source), self.kernels.of(op)
        if not is_cheap(producer):
            # A view is better folded into the index of what reads it.
            read_by_calls = all(isinstance(user, CallTIROp) for user in _users(op.outputs[0]))
            if _users(value) != {op} or (is_view(consumer) and read_by_calls):
                return None
        inputs = list(dict.fromkeys(v for v in (*source.inputs, *op.inputs) if v is not value))
        wiring = tuple(
            tuple(None if v is value else inputs.index(v) for v in call.inputs)
            for call in (source, op)
        )
        if (kernel := merge(producer, consumer, wiring)) is None:
            return None
        named = [call for call in (source, op) if not is_cheap(self.kernels.of(call))] or [op]
        parts = (re.sub(r"_\d+$", "", part) for c in named for part in c.kernel_name.split("."))
        return self.kernels.call(".".join(dict.fromkeys(parts)), kernel, inputs)


def _hoist_loads(function: func.FuncOp, kernels: Kernels) -> set[SSAValue]:
    """The values that are known at load time. Their calls move to the top of the function,
    because siblings merge where the first of them stands, and need all their weights there.
    """
    block, early = function.body.block, []
    weights: set[SSAValue] = {p.value for p in parameters(function) if p.role == "weight"}
    for call in block.ops:
        if isinstance(call, CallTIROp) and load_step(call, kernels, weights):
            weights.update(call.outputs)
            early.append(call)
    for call in reversed(early):
        block.detach_op(call)
        Rewriter.insert_op(call, InsertPoint.at_start(block))
    return weights


@dataclass(frozen=True)
class FuseKernels(ModulePass):
    """Merges sibling products of one input, then producers into consumers.

    Two kernels merge if the result is still one launch and repeats no reduction. Work on weights
    alone is left for `lift-weight-transforms`.
    """

    name = "fuse-kernels"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        expect_local_view(op, self.name)
        with editing_kernels(op) as kernels:
            functions = graph_functions(op)
            weights = {value for function in functions for value in _hoist_loads(function, kernels)}
            order = {o: n for f in functions for n, o in enumerate(f.body.block.ops)}
            rewrite_graphs(op, MergeSiblingProducts(kernels, weights, order))
            rewrite_graphs(op, PullProducers(kernels, weights))
