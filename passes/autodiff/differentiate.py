"""Gradients of a function's values with respect to others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from meshloom.core.errors import CompileError, suggestion
from meshloom.dialects.dist import LOCAL_VIEW, has_global_view, usual_sizes_of
from meshloom.dialects.relax.function import (
    CHECK,
    entry_function,
    is_overwritten,
    parameters,
    result_attributes,
    return_op,
    update_signature,
)
from meshloom.dialects.relax.operator import TensorOp, build, is_named
from meshloom.dialects.relax.ops import KernelCallOp
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.rewriting import editing_kernels, kernel_name, rewrite_graphs
from meshloom.dialects.text.diagnostics import at
from meshloom.passes.autodiff.backward_pass import BackwardPass
from meshloom.passes.autodiff.cross_entropy import cut_logits, interleave
from meshloom.passes.autodiff.recomputation import recompute_pointwise
from meshloom.passes.simplify.flatten import flatten

Seeds: TypeAlias = Mapping[SSAValue, SSAValue | None] | Sequence[tuple[SSAValue, SSAValue | None]]
"""Each loss with its cotangent, or None for ones. In pairs, a loss may have several."""


def _is_detach(op: Operation) -> bool:
    return is_named(op, "detach")


def _varying(ops: Sequence[Operation], wrt: Sequence[SSAValue]) -> set[SSAValue]:
    found = set(wrt)
    for op in ops:
        if not found.isdisjoint(op.operands[1:] if _is_detach(op) else op.operands):
            found.update(result for result in op.results if spec_of(result).dtype.is_float)
    return found


def _bypass(detach: Operation) -> None:
    """The op itself stays, since the caller may hold its result."""
    detach.operands = [source := detach.operands[0]]
    if not is_overwritten(source):
        detach.results[0].replace_all_uses_with(source)


def differentiate(module: ModuleOp, seeds: Seeds, wrt: Sequence[SSAValue]) -> list[SSAValue | None]:
    """Writes the backward pass at the end of the entry function, which has no calls or tuples.

    Gives the gradient of each of `wrt`, or None where no loss depends on it. The function's
    signature does not change.
    """
    if has_global_view(module) or LOCAL_VIEW in module.attributes:
        raise CompileError("differentiate must run before propagate-sharding")
    pairs = list(seeds.items() if isinstance(seeds, Mapping) else seeds)
    for value, seed in (*pairs, *((each, None) for each in wrt)):
        if not spec_of(value).dtype.is_float:
            raise CompileError(f"only floats have gradients, and not <{spec_of(value)}>")
        if seed and seed.type != value.type:
            raise CompileError(f"the seed must be <{spec_of(value)}>, not <{spec_of(seed)}>")
    block, given = (
        entry_function(module).body.block,
        {*wrt, *(x for pair in pairs for x in pair if x)},
    )
    chunks = cut_logits(list(block.ops), given, usual_sizes_of(module)) if pairs else set()
    *ops, end = block.ops
    with editing_kernels(module) as kernels:
        backward = BackwardPass(kernels, ops, end, _varying(ops, wrt))
        for loss, seed in pairs:
            backward.add(loss, seed or backward.filled(loss, 1.0))
        for op in reversed(ops):
            try:
                backward.visit(op)
            except CompileError as error:
                name = kernel_name(op) if isinstance(op, TensorOp | KernelCallOp) else op.name
                raise at(op, CompileError(f"{name} has no gradient: {error}")) from None
        gradients = list(map(backward.cotangent, wrt))
    for op in filter(_is_detach, ops):
        _bypass(op)
    recompute_pointwise(ops, backward.ops)
    interleave(chunks, ops, end)
    return gradients


@dataclass(frozen=True)
class Differentiate(ModulePass):
    """Adds the gradients of result number `loss` to the function's results, one for each argument
    in `wrt`. By default those are the float weights, or else the float inputs.

    `seed` names the argument that is the loss's cotangent. Without one, a loss that is no scalar
    counts as its sum. The gradient for an argument on which the loss does not depend is zero.
    """

    name = "differentiate"
    loss: int = 0
    wrt: tuple[str, ...] = ()
    seed: str | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        flatten(op)
        function = entry_function(op)
        returned, attributes = return_op(function), result_attributes(function)
        count = sum(CHECK not in each for each in attributes)
        if not 0 <= self.loss < count:
            raise CompileError(f"differentiate: there is no result {self.loss}, but only {count}")
        arguments = {each.name: each for each in parameters(function)}

        def named(name: str) -> SSAValue:
            if name not in arguments:
                near = suggestion(name, arguments)
                raise CompileError(f'differentiate: there is no argument "{name}"{near}')
            return arguments[name].value

        floats = [p for p in arguments.values() if spec_of(p.value).dtype.is_float]
        usual = [p.name for p in floats if p.role == "weight"] or [
            p.name for p in floats if p.role == "input" and p.name != self.seed
        ]
        wrt = list(map(named, self.wrt or usual))
        seeds = {returned.operands[self.loss]: named(self.seed) if self.seed else None}
        found = zip(differentiate(op, seeds, wrt), wrt, strict=True)
        gradients = [gradient or _zeros(value, returned) for gradient, value in found]
        returned.operands = [*returned.operands[:count], *gradients, *returned.operands[count:]]
        attributes[count:count] = [{} for _ in gradients]
        update_signature(function, results=attributes)
        rewrite_graphs(op)


def _zeros(like: SSAValue, end: Operation) -> SSAValue:
    zeros = build("constant", **spec_of(like)._asdict(), values=(0.0,))
    Rewriter.insert_op(zeros, InsertPoint.before(end))
    return zeros.result
