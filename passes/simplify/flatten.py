"""Removing calls and tuples, so that later passes see one flat graph of tensors."""

from collections.abc import Iterator
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, StringAttr, TupleType
from xdsl.ir import Attribute, Block, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern
from xdsl.rewriter import InsertPoint, Rewriter

from meshloom.core.errors import CompileError
from meshloom.dialects.relax.function import (
    graph_functions,
    parameters,
    result_attributes,
    return_op,
    update_signature,
)
from meshloom.dialects.relax.ops import TupleGetOp, TupleOp
from meshloom.dialects.rewriting import rewrite_graphs
from meshloom.dialects.text.limits import MAX_OPS


@dataclass
class InlineCall(RewritePattern):
    functions: dict[str, func.FuncOp]

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: func.CallOp, rewriter: PatternRewriter) -> None:
        body = self.functions[op.callee.root_reference.data].body.block
        values: dict[SSAValue, SSAValue] = dict(zip(body.args, op.arguments, strict=True))
        *inner, returned = body.ops
        copies = [item.clone(values) for item in inner]
        rewriter.replace(op, copies, [values[value] for value in returned.operands])


class ForwardTupleItem(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: TupleGetOp, rewriter: PatternRewriter) -> None:
        if isinstance(op.source.owner, TupleOp):
            rewriter.replace(op, [], [op.source.owner.items[op.position.data]])


def flatten(module: ModuleOp) -> None:
    _inline_calls(module)
    for function in graph_functions(module):
        _flatten_signature(function)
    rewrite_graphs(module, ForwardTupleItem())


def _inline_calls(module: ModuleOp) -> None:
    functions = {function.sym_name.data: function for function in graph_functions(module)}
    callees = {
        name: [
            op.callee.root_reference.data for op in function.walk() if isinstance(op, func.CallOp)
        ]
        for name, function in functions.items()
    }
    try:
        order = list(TopologicalSorter(callees).static_order())
    except CycleError as error:
        raise CompileError(f"@{error.args[1][0]} calls itself; a graph cannot recurse") from None
    sizes: dict[str, int] = {}
    for name in order:
        sizes[name] = len(functions[name].body.block.ops) + sum(sizes[n] for n in callees[name])
        if callees[name] and sizes[name] > MAX_OPS:
            raise CompileError(f"@{name} has more than {MAX_OPS:,} ops once its calls are inlined")
    if called := set[str]().union(*callees.values()):
        rewrite_graphs(module, InlineCall(functions), repeat=True)
        for name in called:
            if name != "main":
                Rewriter.erase_op(functions[name])


def _flatten_signature(function: func.FuncOp) -> None:
    """Item `n` of a tuple argument `x` becomes the argument `x.n`; results are listed in order."""
    if not any(
        isinstance(t, TupleType)
        for t in (*function.function_type.inputs, *function.function_type.outputs)
    ):
        return
    block, returned = function.body.block, return_op(function)
    start = InsertPoint.at_start(block)
    arguments: list[dict[str, Attribute]] = []

    def rebuild(into: Block, kind: Attribute, key: str, name: str) -> SSAValue:
        if not isinstance(kind, TupleType):
            arguments.append({key: StringAttr(name)})
            return into.insert_arg(kind, len(into.args))
        items = [rebuild(into, item, key, f"{name}.{n}") for n, item in enumerate(kind.types)]
        whole = TupleOp(items)
        Rewriter.insert_op(whole, start)
        return whole.result

    for old in parameters(function):
        new = rebuild(block, old.value.type, f"relax.{old.role}", old.name)
        if not isinstance(new.type, TupleType):
            arguments[-1], new.name_hint = old.attributes, old.value.name_hint
        old.value.replace_all_uses_with(new)
        block.erase_arg(old.value)

    def leaves(value: SSAValue) -> Iterator[SSAValue]:
        if not isinstance(value.type, TupleType):
            yield value
            return
        for position in range(len(value.type.types)):
            item = TupleGetOp(value, position)
            block.insert_op_before(item, returned)
            yield from leaves(item.result)

    pairs = zip(returned.operands, result_attributes(function), strict=True)
    results = [(leaf, attributes) for value, attributes in pairs for leaf in leaves(value)]
    returned.operands = [leaf for leaf, _ in results]
    update_signature(function, arguments, [attributes for _, attributes in results])
