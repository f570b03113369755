"""A graph from Dynamo, whose arguments are all alike, as a module with weights and inputs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from operator import attrgetter
from typing import Any

import torch
from torch import fx, nn
from torch._higher_order_ops import scan
from torch._ops import HigherOrderOperator

from meshloom.core.errors import ModelError
from meshloom.core.naming import Namer
from meshloom.dialects.relax.function import entry_function, parameters
from meshloom.frontends.imported import Imported
from meshloom.frontends.pytorch.dynamo.names import Caller, path_of, prefixes
from meshloom.frontends.pytorch.dynamo.results import SET_GRAD_MODE, Results, example_of, symbol_of
from meshloom.frontends.pytorch.frontend import import_torch

_PORTS = "placeholder", "output"
_GET_DATA = attrgetter("_autograd._get_data_attr")(torch._C)
"""Dynamo's op for `tensor.data`, which export cannot trace."""


class Captured:
    """Arguments go by their positions.

    `weights` stay on the workers. `tensors` are passed in each call, among them any that the graph
    writes to. `counts` are integers that are no size of those, and `floats` are compiled in.
    """

    def __init__(self, module: fx.GraphModule, examples: Sequence[Any]) -> None:
        self._module = module
        self._nodes: list[fx.Node] = list(module.graph.find_nodes(op="placeholder"))
        origins = [node.meta["grapharg"] for node in self._nodes]
        self.sources: list[str] = [getattr(each.source, "name", "") for each in origins]
        self.ends_in_break: bool = module.compile_subgraph_reason.graph_break  # type: ignore[union-attr,assignment]
        self.results = Results(module.graph)
        self.weights, self.tensors, self.floats = list[int](), list[int](), list[int]()
        self._sizes: dict[Any, tuple[int, int]] = {}
        others = []
        for position, node in enumerate(self._nodes):
            if not isinstance(example := example_of(node), torch.Tensor):
                others.append(position)
            elif origins[position].pass_arg_as_tensor and all(map(_takes_number, node.users)):
                self.floats.append(position)
            elif position not in self.results.written and _is_weight(node, examples[position]):
                self.weights.append(position)
            else:
                self.tensors.append(position)
                self._sizes |= {symbol_of(n): (position, d) for d, n in enumerate(example.shape)}
        self._sizes.pop(None, None)
        self.counts = [
            position
            for position in others
            if self._nodes[position].users and self._symbol(position) not in self._sizes
        ]
        modes = [node.args[0] for node in module.graph.nodes if node.target is SET_GRAD_MODE]
        self._starts_with_grad = torch.is_grad_enabled()
        self._requiring = {n for n in (*self.weights, *self.tensors) if examples[n].requires_grad}
        self.grad_mode = bool(modes[-1]) if modes else None

    @cached_property
    def is_dynamic(self) -> bool:
        shapes = (example_of(self._nodes[position]).shape for position in self.tensors)
        return any(map(self._symbol, self.counts)) or not all(map(_is_static, shapes))

    def _varying(self, args: Sequence[Any], is_dynamic: bool) -> list[int]:
        """The counts that are not compiled in. Code often treats zero apart, as in `x[-0:]`."""
        return [n for n in self.counts if is_dynamic and self._symbol(n) and args[n] > 0]

    def compiled_in(self, args: Sequence[Any], is_dynamic: bool) -> Hashable:
        """What a program depends on, beyond what Dynamo checks before it calls this graph."""
        floats = tuple(repr(args[n].item()) for n in self.floats)
        varying = self._varying(args, is_dynamic)
        fixed = tuple(None if n in varying else repr(args[n]) for n in self.counts)
        return floats, fixed, None if is_dynamic else tuple(args[n].shape for n in self.tensors)

    def names(self, args: Sequence[Any], caller: Caller) -> dict[int, list[str]]:
        """Each tensor's names. The first is its own, and no other tensor has it."""
        found, taken = {}, set()
        for n in (*self.weights, *self.tensors):
            own, *others = caller.names_of(args[n], self.sources[n])
            while own in taken:
                own += "'"
            taken.add(own)
            found[n] = [own, *others]
        counts = Counter(name for names in found.values() for name in names)
        return {
            n: [own, *(x for x in others if counts[x] == 1)] for n, (own, *others) in found.items()
        }

    def inputs(self, args: Sequence[Any], is_dynamic: bool) -> list[torch.Tensor]:
        """A count that varies travels as the length of an empty tensor."""
        counts = [args[n] for n in self._varying(args, is_dynamic)]
        return [*(args[n] for n in self.tensors), *(torch.empty(count, 0) for count in counts)]

    def imported(
        self,
        args: Sequence[Any],
        names: Mapping[int, Sequence[str]],
        is_dynamic: bool,
        training: bool,
    ) -> tuple[Imported, dict[int, str]]:
        """The graph, whose results are those of `self.results.computed`, and its name for each
        tensor. `training` is that of `import_torch`.
        """
        counts = self._varying(args, is_dynamic)
        module, ports = self._rewritten(args, names, counts, training), [*self.tensors, *counts]
        labels: dict[str, str] = {}
        dynamic = {}
        for node, position in zip(module.graph.find_nodes(op="placeholder"), ports, strict=True):
            example = example_of(self._nodes[position])
            shape = example.shape if position in self.tensors else [example]
            dynamic[node.target] = {
                dim: labels.setdefault(str(size), f"size{len(labels)}")
                for dim, size in enumerate(shape)
                if is_dynamic and not _is_static([size])
            }
        paths = {f"weight{n}": names[n][0] for n in self.weights}
        inputs = tuple(each.detach() for each in self.inputs(args, is_dynamic))
        for tensor, n in zip(inputs, ports, strict=True):
            tensor.requires_grad_(training and n in self._requiring)
        imported = import_torch(
            module, inputs, dynamic, rename=lambda path: paths.get(path, path), training=training
        )
        for each in parameters(entry_function(imported.module)):
            if each.role == "state":
                raise ModelError(f'the model updates "{each.name}" as in training; call its eval()')
        own = dict(zip(self.tensors, imported.convention.inputs, strict=False))
        own |= {n: names[n][0] for n in self.weights}
        aliases = {name: own[n] for n in own for name in names[n] if name not in own.values()}
        return replace(imported, aliases=aliases), own

    def _symbol(self, position: int) -> Any:
        return symbol_of(example_of(self._nodes[position]))

    def _rewritten(
        self,
        args: Sequence[Any],
        names: Mapping[int, Sequence[str]],
        counts: Sequence[int],
        training: bool,
    ) -> fx.GraphModule:
        """For `training`, it keeps its grad modes, and which tensors require a gradient."""
        graph, held = fx.Graph(), dict[str, Any]()
        namer = Namer(["self", *(names[n][0] for n in self.weights)])
        ports = {
            n: graph.placeholder(namer(names[n][0] if n in names else "count"))
            for n in (*self.tensors, *counts)
        }
        values: dict[fx.Node, Any] = {}
        storages = set()
        for n, node in enumerate(self._nodes):
            if n in self.weights:
                # The importer would merge weights that share memory, which they may stop doing.
                is_shared = (storage := args[n].untyped_storage()) in storages
                storages.add(storage)
                weight = args[n].detach().clone() if is_shared else args[n].detach()
                is_trained = training and n in self._requiring
                held[f"weight{n}"] = nn.Parameter(weight) if is_trained else weight
                values[node] = graph.get_attr(f"weight{n}")
            elif n in self.results.written:
                values[node] = graph.call_method("clone", (ports[n],))
            elif n in self.floats:
                values[node] = graph.call_function(_Number, (args[n].item(),))
            elif n in counts:
                values[node] = graph.call_method("size", (ports[n], 0))
            elif n in self.tensors:
                values[node] = ports[n]
            elif self._symbol(n) in self._sizes:
                owner, dim = self._sizes[self._symbol(n)]
                values[node] = graph.call_method("size", (ports[owner], dim))
            elif isinstance(args[n], int | float) or not node.users:
                values[node] = args[n]
            else:
                raise ModelError(f"the graph takes a {type(args[n]).__name__}, {self.sources[n]}")
        places = prefixes([self.sources[n] for n in self.weights], [names[n] for n in self.weights])
        if training:
            graph.call_function(SET_GRAD_MODE, (self._starts_with_grad,))

        def copy(module: fx.GraphModule, prefix: str) -> None:
            """The compiler decides what to recompute, so a checkpointed call is inlined."""
            for node in (each for each in module.graph.nodes if each.op not in _PORTS):
                if node.target is SET_GRAD_MODE and not training:
                    values[node] = None
                elif node.target is torch.ops.higher_order.tag_activation_checkpoint:
                    path, *given = node.args
                    body = attrgetter(path.target)(module)
                    taken = body.graph.find_nodes(op="placeholder")
                    values.update(zip(taken, fx.map_arg(given, values.__getitem__), strict=True))
                    copy(body, f"{prefix}{path.target}_")
                    values[node] = fx.map_arg(body.graph.output_node().args[0], values.__getitem__)
                else:
                    values[node] = new = graph.node_copy(node, values.__getitem__)
                    new.meta = _origin(node, places)
                    if training and node.target is torch.ops.higher_order.scan:
                        new.target = _scan
                    if node.target is _GET_DATA:
                        new.target = torch.detach
                    if node.op in ("get_attr", "call_module"):
                        new.target = prefix + node.target
                        held[new.target] = attrgetter(node.target)(module)

        copy(self._module, "")
        if training:
            graph.call_function(SET_GRAD_MODE, (True,))
        graph.output(tuple(values[node] for node in self.results.computed))
        return fx.GraphModule(held, graph)


class _Number(float):
    """For the tensor in which Dynamo passes a float, here and to the bodies of its calls."""

    def item(self) -> float:
        return float(self)


def _scan(body: fx.GraphModule, initial: Any, xs: Any, others: Sequence[Any]) -> Any:
    """As the model has called it, so that training sees where a step stops or changes gradients."""

    def step(state: list[torch.Tensor], items: list[torch.Tensor]) -> tuple[Any, Any]:
        results = body.forward(*state, *items, *others)
        return list(results[: len(state)]), list(results[len(state) :])

    state, outputs = scan(step, list(initial), list(xs))
    return *state, *outputs


def _takes_number(user: fx.Node) -> bool:
    return user.target == "item" or isinstance(user.target, HigherOrderOperator)


def _is_static(shape: Sequence[Any]) -> bool:
    return all(isinstance(size, int) or size.node.expr.is_number for size in shape)


def _is_weight(node: fx.Node, example: object) -> bool:
    """Dynamo marks the tensors that it finds in a module."""
    is_marked = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return (is_marked or isinstance(example, nn.Parameter)) and _is_static(example_of(node).shape)


def _origin(node: fx.Node, places: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """The source line and the module path, for messages and for rules of precision."""
    meta: dict[str, Any] = {"stack_trace": node.stack_trace}
    for source, kind in node.meta.get("nn_module_stack", {}).values():
        variable, *rest = path_of(source)
        path = ".".join([*places.get(variable, ()), *rest])
        meta["nn_module_stack"] = {path: (path, kind.__qualname__)}
    return meta
