"""The walk over a model's nodes, its subgraphs and its functions."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, helper
from onnx import OperatorSetIdProto as Opset
from onnx.defs import OpSchema
from xdsl.dialects.builtin import NameLoc, NoneAttr, StringAttr

from meshloom.core.errors import Error, ModelError
from meshloom.frontends.failures import summary
from meshloom.frontends.graph import Value
from meshloom.frontends.onnx import ops, schemas  # noqa: F401  (`ops` fills the table)
from meshloom.frontends.onnx.draft import MAX_OPS, Draft, TooLargeError
from meshloom.frontends.onnx.fusing import fused
from meshloom.frontends.onnx.static_values import Folder
from meshloom.frontends.onnx.table import RULES, Call, Datum, Rule, expect

MAX_NESTING = 32
MAX_NODES = 2 * MAX_OPS
MALFORMED = "its inputs or attributes are malformed"


class NodesError(ModelError):
    """The nodes that cannot be imported, by operator and reason."""

    def __init__(self, problems: Mapping[tuple[str, str], Sequence[str]]) -> None:
        lines = [
            f'  {operator}: {why}\n    at "{first}"' + f" and {len(others)} more" * bool(others)
            for (operator, why), (first, *others) in problems.items()
        ]
        super().__init__("\n".join(["cannot import these operations of the model:", *lines]))
        self.problems = problems


class _Failed:
    """Stands for the result of a node that could not be imported."""


@dataclass(frozen=True)
class _Scope:
    """A value may be a function that gives it: an initializer is read only if it is used."""

    values: ChainMap[str, Any]
    opsets: Mapping[str, int]
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)
    depth: int = 0

    def __getitem__(self, name: str) -> Any:
        expect(name in self.values, f'nothing before it defines "{name}"')
        if callable(value := self.values[name]):
            value = self.values[name] = value()
        return value


@dataclass(frozen=True)
class _Subgraph:
    importer: Importer
    proto: GraphProto
    scope: _Scope

    @property
    def output_count(self) -> int:
        return len(self.proto.output)

    def __call__(self, *inputs: Datum) -> list[Any]:
        names = [each.name for each in self.proto.input]
        expect(len(names) == len(inputs), f"its body must take {len(inputs)} inputs")
        return self.importer.graph_results(
            self.proto, dict(zip(names, inputs, strict=True)), self.scope
        )


class Importer:
    """`aliases` name weights after the nodes that read them, where an exporter lost their names."""

    def __init__(self, model: ModelProto, graph: Draft, folder: Folder) -> None:
        self.aliases: dict[str, str] = {}
        self._model, self._graph, self._folder = model, graph, folder
        self._functions = {(_domain(f.domain), f.name, f.overload): f for f in model.functions}
        self._visited = 0

    def results(self, inputs: Mapping[str, Datum]) -> list[Datum]:
        outer = _Scope(ChainMap(), _opsets(self._model.opset_import))
        return self.graph_results(self._model.graph, inputs, outer)

    def graph_results(
        self, proto: GraphProto, inputs: Mapping[str, Any], outer: _Scope
    ) -> list[Any]:
        tensors = [(each.name, each) for each in proto.initializer]
        sparse = [(each.values.name, each) for each in proto.sparse_initializer]
        stored = {name: partial(self._graph.stored, name, t) for name, t in (*tensors, *sparse)}
        scope = replace(outer, values=outer.values.new_child({**stored, **inputs}))
        return self._run(proto.node, scope, [each.name for each in proto.output])

    def _run(self, nodes: Iterable[NodeProto], scope: _Scope, outputs: Sequence[str]) -> list[Any]:
        """Goes on after a node that fails, to find the others."""
        if scope.depth > MAX_NESTING:
            raise TooLargeError(f"subgraphs and functions nest more than {MAX_NESTING} deep")
        scope = replace(scope, depth=scope.depth + 1)
        problems: dict[tuple[str, str], list[str]] = {}
        for node in nodes:
            results: Sequence[Any] = ()
            try:
                results = self._node(node, scope)
            except TooLargeError:
                raise
            except NodesError as error:
                for operator, why in error.problems:
                    key = f"{operator} in {_operator(node)}", why
                    problems.setdefault(key, []).append(_label(node))
            except Error as error:
                problems.setdefault((_operator(node), str(error)), []).append(_label(node))
            for position, name in enumerate(node.output):
                scope.values[name] = results[position] if position < len(results) else _Failed()
        if problems:
            raise NodesError(problems)
        for name in outputs:
            expect(name in scope.values, f'nothing defines the output "{name}"')
        return [scope[name] for name in outputs]

    def _node(self, node: NodeProto, scope: _Scope) -> Sequence[Any]:
        """Gives no results if an input failed. What can be checked without it still is."""
        self._visited += 1
        if self._visited > MAX_NODES:
            raise TooLargeError(f"the model unrolls to more than {MAX_NODES:,} nodes")
        if scope.depth == 1 or node.name:
            self._graph.location = NameLoc(StringAttr(_module_path(node)), NoneAttr())
        domain, given = _domain(node.domain), _attributes(node, scope)
        if function := self._functions.get((domain, node.op_type, node.overload)):
            own = {each.name: each for each in function.attribute_proto}
            return self._expand(function, node, self._inputs(node, scope), own | given, scope)
        schema = schemas.schema_for(domain, node.op_type, scope.opsets.get(domain))
        rule, has_body = None if domain else RULES.get(node.op_type), schemas.has_body(schema)
        expect(rule or has_body, "it is not supported")
        schemas.check_node(schema, node, given)
        attributes = schemas.defaults(schema) | given
        if rule and (dropped := _dropped(rule, schema, given)):
            expect(has_body, f'its attribute "{dropped[0]}" is not supported')
            rule = None
        inputs, bodies = self._inputs(node, scope), [a.g for a in given.values() if a.HasField("g")]
        read = (scope.values.get(name) for body in bodies for name in _names_read(body))
        if any(isinstance(each, _Failed) for each in (*inputs, *read)):
            for body in bodies:
                self.graph_results(body, {each.name: _Failed() for each in body.input}, scope)
            return ()
        types = schemas.result_types(schema, inputs, len(node.output))
        results = self._apply(rule, schema, node, inputs, attributes, scope) if rule else None
        if results is None:
            resolved = helper.make_node(node.op_type, node.input, node.output, domain=domain)
            resolved.attribute.extend(attributes.values())
            body = schemas.function_body(schema, scope.opsets[domain], resolved, inputs)
            return self._expand(body, node, inputs, attributes, scope)
        for name in filter(None, node.output[len(results) :]):
            raise ModelError(f'its output "{name}" is not supported')
        return [
            fused(self._folder, x).cast(dtype or x.dtype) if isinstance(x, Value) else x
            for x, dtype in zip(results, types, strict=False)
        ]

    def _inputs(self, node: NodeProto, scope: _Scope) -> list[Any]:
        inputs = [scope[name] if name else None for name in node.input]
        names = [self._graph.names.get(x.ssa, "") for x in inputs if isinstance(x, Value)]
        weights = [name for name in names if name in self._graph.weights]
        if len(weights) == 1 and _module_path(node) and not {".", "/"} & set(weights[0]):
            alias = f"{_module_path(node)}.{node.name.rpartition('/')[2]}"
            self.aliases.setdefault(alias, weights[0])
        return inputs

    def _apply(
        self,
        rule: Rule,
        schema: OpSchema,
        node: NodeProto,
        inputs: Sequence[Datum],
        attributes: Mapping[str, AttributeProto],
        scope: _Scope,
    ) -> Sequence[Any] | None:
        call = Call(self._graph, self._folder, schema.since_version, _label(node), node.output)
        options = {n: self._value(a, scope) for n, a in attributes.items() if n in rule.parameters}
        try:
            made = rule.function(call, *inputs, **options)
        except (ValueError, IndexError, ArithmeticError) as error:
            # A schema does not say which ranks and lengths fit, and the rules take them as given.
            raise ModelError(f"{MALFORMED} ({summary(error)})") from error
        if made is NotImplemented:
            return None
        return made if isinstance(made, tuple) else (made,)

    def _value(self, attribute: AttributeProto, scope: _Scope) -> Any:
        def decoded(value: Any) -> Any:
            return value.decode(errors="replace") if isinstance(value, bytes) else value

        value = helper.get_attribute_value(attribute)
        if isinstance(value, GraphProto):
            return _Subgraph(self, value, scope)
        return list(map(decoded, value)) if isinstance(value, list) else decoded(value)

    def _expand(
        self,
        function: FunctionProto,
        node: NodeProto,
        inputs: Sequence[Any],
        attributes: Mapping[str, AttributeProto],
        outer: _Scope,
    ) -> list[Any]:
        fits = len(inputs) <= len(function.input) and len(node.output) <= len(function.output)
        expect(fits, "it has more inputs or outputs than its function")
        values = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        opsets = {**outer.opsets, **_opsets(function.opset_import)}
        scope = _Scope(ChainMap(values), opsets, attributes, outer.depth)
        wanted = [own for own, name in zip(function.output, node.output, strict=False) if name]
        results = iter(self._run(function.node, scope, wanted))
        return [next(results) if name else None for name in node.output]


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _opsets(imports: Iterable[Opset]) -> dict[str, int]:
    return {_domain(each.domain): each.version for each in imports}


def _attributes(node: NodeProto, scope: _Scope) -> dict[str, AttributeProto]:
    """In a function, an attribute may stand for one of the caller's."""
    found = {}
    for attribute in node.attribute:
        if not attribute.ref_attr_name:
            found[attribute.name] = attribute
        elif (outer := scope.attributes.get(attribute.ref_attr_name)) is not None:
            expect(not outer.HasField("g"), "a subgraph cannot be passed into a function")
            found[attribute.name] = AttributeProto.FromString(outer.SerializeToString())
            found[attribute.name].name = attribute.name
    return found


def _dropped(rule: Rule, schema: OpSchema, given: Mapping[str, AttributeProto]) -> list[str]:
    """The attributes that the rule would not honour. One that has its default says nothing."""
    usual = schemas.defaults(schema)
    return [
        name
        for name in sorted(given.keys() - rule.parameters - rule.ignores)
        if name not in usual
        or helper.get_attribute_value(given[name]) != helper.get_attribute_value(usual[name])
    ]


def _names_read(graph: GraphProto) -> Iterator[str]:
    yield from (each.name for each in graph.output)
    for node in graph.node:
        yield from node.input
        for attribute in node.attribute:
            yield from _names_read(attribute.g) if attribute.HasField("g") else ()


def _operator(node: NodeProto) -> str:
    return ".".join(filter(None, (_domain(node.domain), node.op_type)))


def _label(node: NodeProto) -> str:
    return node.name or next(filter(None, node.output), node.op_type)


def _module_path(node: NodeProto) -> str:
    """Exporters name a node by its scopes: `/layer1/layer1.0/conv/Conv` is in `layer1.0.conv`."""
    scopes = [scope for scope in node.name.split("/")[:-1] if scope]
    following = [*scopes[1:], ""]
    return ".".join(s for s, n in zip(scopes, following, strict=False) if not n.startswith(f"{s}."))
