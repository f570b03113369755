"""The walk over an exported graph that writes its relax function."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any

import torch
from torch._ops import OperatorBase
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind, TensorArgument
from torch.fx import GraphModule, Node, map_arg
from torch.utils import _pytree as pytree
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from meshloom.core.dtypes import DType
from meshloom.core.errors import Error, ModelError
from meshloom.dialects.relax.function import Role
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.syntax import Spec
from meshloom.frontends.graph import Graph, Value
from meshloom.frontends.imported import KEY
from meshloom.frontends.pytorch import aten  # noqa: F401  (fills the table)
from meshloom.frontends.pytorch.loops.importing import LOOP_RULES, Context, bodies, constant
from meshloom.frontends.pytorch.mutation import COPIES, Writes, is_write
from meshloom.frontends.pytorch.source import frame_of, location, place
from meshloom.frontends.pytorch.state import (
    copied,
    copy_into_state,
    put_into_state,
    replace_all,
    starting_as,
)
from meshloom.frontends.pytorch.symbols import Symbols, input_nodes
from meshloom.frontends.pytorch.table import Call, rule_for

_ASSERT_SIZES = torch.ops.aten._assert_scalar.default
_ASSERTIONS = {_ASSERT_SIZES, torch.ops.aten._assert_tensor_metadata.default}

# Arithmetic on floats that come from dynamic sizes, which is done on tensors of rank 0.
_REAL_OPS: dict[Any, str] = {
    operator.add: "add",
    operator.sub: "subtract",
    operator.mul: "multiply",
    operator.truediv: "divide",
    operator.pow: "power",
    operator.neg: "negative",
    torch.sym_sqrt: "sqrt",
}


def is_known(node: Node) -> bool:
    """Whether the node needs no decomposition. Arithmetic on sizes is read from its result."""
    is_size = isinstance(node.meta.get("val"), torch.SymInt | int)
    if is_size or not isinstance(node.target, OperatorBase):
        return True
    if node.target in LOOP_RULES:
        steps = (each for body in bodies(node) for each in body.graph.nodes)
        return all(is_known(each) and not is_write(each) for each in steps)
    return node.target in _ASSERTIONS or rule_for(node.target) is not None


def import_graph(
    program: ExportedProgram,
    symbols: Symbols,
    inputs: Sequence[str],
    weights: Mapping[str, str],
    rename: Callable[[str], str],
    writes: Writes,
    training: bool,
) -> ModuleOp:
    """`inputs` name the tensor inputs in order, and `weights` gives each path's name in the IR."""
    importer = _Importer(symbols, writes, training)
    importer.declare(program, inputs, weights)
    problems: dict[str, dict[object, Node]] = {}
    for node in program.graph.nodes:
        if node.op == "get_attr":
            importer.values[node] = operator.attrgetter(node.target)(program.graph_module)
        elif node.op == "call_function":
            importer.graph.location = location(node, rename)
            try:
                importer.run(node)
            except Error as error:
                uses = problems.setdefault(f"{node.target}: {error}", {})
                uses.setdefault(frame_of(node), node)
                importer.skip(node)
    if problems:
        lines = ["cannot import these operations of the model:"]
        for problem, uses in problems.items():
            lines += [f"  {problem}", *(f"   {at}" for at in map(place, uses.values()) if at)]
        raise ModelError("\n".join(lines))
    nodes = {node.name: node for node in program.graph.nodes}
    return importer.finish(
        [
            importer.values[nodes[spec.arg.name]]
            for spec in program.graph_signature.output_specs
            if spec.kind is OutputKind.USER_OUTPUT and isinstance(spec.arg, TensorArgument)
        ]
    )


class _Importer:
    def __init__(self, symbols: Symbols, writes: Writes, training: bool) -> None:
        self.graph = Graph(symbols.assumptions)
        self.graph.is_differentiated = self._training = training
        self._keys: Iterator[Value] | None = None
        self.values: dict[Node, Any] = {}
        self._symbols = symbols
        self._writes = writes
        self._held: dict[str, Value] = {}
        self._updated: set[SSAValue] = set()

    def declare(
        self, program: ExportedProgram, inputs: Sequence[str], weights: Mapping[str, str]
    ) -> None:
        """Adds the function's arguments: the inputs, then weights and state."""

        def argument(role: Role, name: str, node: Node) -> Value:
            spec = self._symbols.spec(node.meta["val"], f'the {role} "{name}"')
            return self.graph.argument(role, name, spec)

        for name, node in zip(inputs, input_nodes(program), strict=True):
            self.values[node] = argument("input", name, node)
        state = {weights[path] for path in self._writes.paths}
        preset = {weights[path] for path in self._writes.preset}
        if self._training:
            key, state, preset = (
                self.graph.argument("input", KEY, Spec((), DType.I64)),
                set(),
                set(),
            )
            self._keys = (key + draw for draw in count())
        declared: dict[str, Value] = {}
        nodes = program.graph.find_nodes(op="placeholder")
        for node, spec in zip(nodes, program.graph_signature.input_specs, strict=True):
            if spec.target is not None:
                name = weights[spec.target]
                if name not in declared:
                    is_plain = name in state - preset
                    given = argument("state" if is_plain else "weight", name, node)
                    declared[name] = starting_as(given, name) if name in preset else given
                self.values[node] = self._held[spec.target] = declared[name]
            elif node not in self.values:
                self.values[node] = node.meta["val"]

    def finish(self, results: Sequence[Value]) -> ModuleOp:
        """Buffers get their new values last. A result may be an old one."""
        replacements = self._writes.replacements.items()
        if self._training:
            pairs = ((self._held[path], self.values[node]) for path, node in replacements)
            results = [*results, *(old.like(new).broadcast(old.shape) for old, new in pairs)]
        elif replacements:
            results = list(map(copied, results))
            replace_all([(self._held[path], self.values[node]) for path, node in replacements])
        return self.graph.finish(results)

    def run(self, node: Node) -> None:
        expected = node.meta.get("val")
        for operand in node.all_input_nodes:
            if operand in self._writes.overwritten and operand in self.values:
                self._updated.add(self.values[operand].ssa)
        if node.target in _ASSERTIONS:
            if node.target is _ASSERT_SIZES and node.all_input_nodes[0] in self.values:
                self._symbols.require(self.values[node.all_input_nodes[0]])
        elif not all(operand in self.values for operand in node.all_input_nodes):
            if not is_known(node):
                raise _unsupported(node)
            self.skip(node)
        elif node.target is operator.getitem:
            results, position = self._resolve(node.args)
            if position < len(results):
                self.values[node] = results[position]
            elif node.users:
                raise ModelError(
                    f"result {position} of {node.all_input_nodes[0].target} is not supported"
                )
        elif node.target in _REAL_OPS and isinstance(expected, torch.SymFloat):
            reals = (self.graph.tensor(x, DType.F64) for x in self._resolve(node.args))
            self.values[node] = self.graph.pointwise(_REAL_OPS[node.target], *reals)
        elif node.target is torch.sym_float:
            self.values[node] = self.graph.tensor(self._resolve(node.args[0]), DType.F64)
        elif isinstance(expected, torch.SymInt):
            self.values[node] = self._symbols.size(expected)
        elif isinstance(expected, torch.SymBool | int):
            self.values[node] = expected
        elif node.target in LOOP_RULES:
            context = Context(self.graph, node, self._symbols, self.inline)
            self.values[node] = LOOP_RULES[node.target](context, *self._resolve(node.args))
        elif node in self._writes.updates:
            arguments = self._resolve(node.args)
            is_copy = node.target in COPIES
            self.values[node] = (
                copy_into_state(*arguments) if is_copy else put_into_state(*arguments[:3])
            )
        else:
            self.values[node] = self._call(node)

    def inline(self, body: GraphModule, arguments: Sequence[Any]) -> list[Any]:
        """Imports the body of a loop."""
        self.values.update(zip(body.graph.find_nodes(op="placeholder"), arguments, strict=True))
        for node in body.graph.nodes:
            if node.op == "get_attr":
                self.values[node] = constant(self.graph, operator.attrgetter(node.target)(body))
            elif node.op == "call_function":
                try:
                    self.run(node)
                except Error as error:
                    raise ModelError(f"{node.target} in a step: {error}") from None
        return list(self._resolve(pytree.tree_leaves(body.graph.output_node().args)))

    def skip(self, node: Node) -> None:
        """Stands in for what could not be imported, so that later problems are found too."""
        with contextlib.suppress(Error):
            if isinstance(expected := node.meta.get("val"), torch.Tensor):
                spec = self._symbols.spec(expected, "its result")
                self.values[node] = self.graph.argument("input", node.name, spec)

    def _resolve(self, arguments: Any) -> Any:
        return map_arg(arguments, self.values.__getitem__)

    def _call(self, node: Node) -> Value | list[Value]:
        expected = node.meta.get("val")
        tensors = [t for t in pytree.tree_leaves(expected) if isinstance(t, torch.Tensor)]
        specs = [self._symbols.spec(tensor, "its result") for tensor in tensors]
        if (rule := rule_for(node.target)) is None:
            raise _unsupported(node)
        arguments = self._resolve(rule.arguments(node))
        if any(isinstance(value, torch.SymBool) for value in arguments.values()):
            raise ModelError("a comparison of dynamic sizes cannot be its argument")
        made = rule.function(Call(self.graph, specs, node, self._symbols, self._keys), **arguments)
        if isinstance(made, Value):
            return self._detached(_checked(made, specs[0]))
        return [self._detached(_checked(*pair)) for pair in zip(made, specs, strict=False)]

    def _detached(self, value: Value) -> Value:
        """An op that changes nothing gives its operand. If that is state, it may yet be updated."""
        return copied(value) if value.ssa in self._updated else value


def _unsupported(node: Node) -> ModelError:
    if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
        return ModelError("it has no key; draw from meshloom.random instead")
    return ModelError("it is not supported")


def _checked(value: Value, spec: Spec) -> Value:
    if value.dtype not in (spec.dtype, spec.dtype.wide) or value.rank != len(spec.shape):
        raise ModelError(f"it imports as <{spec_of(value.ssa)}>, but PyTorch gives <{spec}>")
    return value.cast(spec.dtype).fit(spec.shape)
