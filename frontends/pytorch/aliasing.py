"""Where a traced graph depends on how tensors lie in memory, and which of them share it.

A trace is made for one layout of the inputs, and for sizes that are not 1. Values never depend on
either, unless the model reads memory as such, or writes to what may be a view or may be a copy.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch import Tensor
from torch._C._functorch import get_unwrapped, is_functorch_wrapped_tensor
from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils import _pytree as pytree

from meshloom.core.errors import ModelError
from meshloom.frontends.pytorch.mutation import is_write
from meshloom.frontends.pytorch.source import place
from meshloom.frontends.pytorch.symbols import expression, input_nodes
from meshloom.frontends.pytorch.table import given_arguments

_VIEW_OR_COPY = frozenset({"contiguous", "reshape", "reshape_as", "flatten", "ravel"})
_READS_MEMORY = "as_strided", "resize"
_OWN_LAYOUT = "new_", "linear", "mm", "addmm", "bmm", "embedding", "sym_"


@dataclass
class Dependence:
    """`ordered` are the positions of the inputs whose strides matter, and `anchored` those whose
    offset in their storage does too. `conditions` on sizes must hold in every call.
    """

    ordered: set[int] = field(default_factory=set)
    anchored: set[int] = field(default_factory=set)
    conditions: list[sympy.Basic] = field(default_factory=list)


def layout_dependence(program: ExportedProgram, inspected: Sequence[Tensor]) -> Dependence:
    """Refuses writes that functionalisation would get wrong. `inspected` are the tensors whose
    strides the model asked for.
    """
    found, inputs = Dependence(), {node: n for n, node in enumerate(input_nodes(program))}
    aliases = _Aliases(program)
    for node in program.graph.nodes:
        if is_write(node):
            _check_write(node, aliases)
        if _name(node).startswith(_READS_MEMORY):
            sources = {inputs[each] for each in _layout_sources(node) if each in inputs}
            found.ordered |= sources
            found.anchored |= {n for each, n in inputs.items() if aliases.root(node) is each}
        elif _is_view_or_copy(node) and aliases.shows(node):
            found.ordered |= {inputs[each] for each in _layout_sources(node) if each in inputs}
            if node not in aliases.base:
                found.conditions += _stays_scattered(node.all_input_nodes[0].meta["val"])
    for tensor in inspected:
        found.ordered |= set(inputs.values())
        found.conditions += _stays_scattered(tensor) if _gaps(tensor) else []
    return found


def _name(node: Node) -> str:
    return str(getattr(getattr(node.target, "overloadpacket", None), "__name__", ""))


def _is_view_or_copy(node: Node) -> bool:
    has_format = _name(node) == "to" and dict(_arguments(node)).get("memory_format") is not None
    return has_format or _name(node) in _VIEW_OR_COPY


def _arguments(node: Node) -> Iterator[tuple[str, Any]]:
    return ((argument.name, value) for argument, value in given_arguments(node))


def _written(node: Node) -> list[Node]:
    given = [v for a, v in given_arguments(node) if a.alias_info and a.alias_info.is_write]
    return [each for each in pytree.tree_leaves(given) if isinstance(each, Node)]


def _storage(node: Node) -> object:
    value = node.meta.get("val")
    first = value[0] if isinstance(value, list | tuple) and value else value
    if isinstance(first, Tensor) and first.layout is torch.strided:
        while is_functorch_wrapped_tensor(first):
            first = get_unwrapped(first)
        return first.untyped_storage()
    return node


class _Aliases:
    """`base` gives, for a view or the result of a write in place, the tensor that it came from."""

    def __init__(self, program: ExportedProgram) -> None:
        self.base: dict[Node, Node] = {}
        self._derived: dict[Node, list[Node]] = defaultdict(list)
        self._writers: dict[Node, list[Node]] = defaultdict(list)
        for node in program.graph.nodes:
            storage = _storage(node)
            for operand in node.all_input_nodes if node.op == "call_function" else ():
                if _storage(operand) is storage:
                    self._derived[self.base.setdefault(node, operand)].append(node)
                    break
            for operand in _written(node) if is_write(node) else ():
                self._writers[operand].append(node)

    def chain(self, node: Node) -> list[Node]:
        nodes = [node]
        while nodes[-1] in self.base:
            nodes.append(self.base[nodes[-1]])
        return nodes

    def root(self, node: Node) -> Node:
        return self.chain(node)[-1]

    def shows(self, node: Node) -> bool:
        """Whether its result or its operand is written to later, and the other is then used."""
        if not self._writers:
            return False
        results = self._family(node)
        operands = self._family(self.root(node.all_input_nodes[0])) - results
        for written, read in (results, operands), (operands, results):
            writes = [write for each in written for write in self._writers[each] if write > node]
            outlives = any(each.op == "placeholder" for each in read)
            uses = (user for each in read for user in each.users)
            if writes and (outlives or max(uses, default=node) > min(writes)):
                return True
        return False

    def _family(self, node: Node) -> set[Node]:
        nodes = [node]
        for each in nodes:
            nodes += self._derived[each]
        return set(nodes)


def written_constants(program: ExportedProgram) -> Iterator[tuple[Tensor, Node]]:
    """The tensors, other than weights and buffers, that outlive a call, each with a write to it."""
    paths = program.graph_signature.inputs_to_lifted_tensor_constants
    if writes := list(filter(is_write, program.graph.nodes)) if paths else []:
        aliases = _Aliases(program)
        for write in writes:
            roots = (aliases.root(target).name for target in _written(write))
            yield from ((program.constants[paths[root]], write) for root in roots if root in paths)


def _check_write(write: Node, aliases: _Aliases) -> None:
    is_metadata = torch.Tag.inplace_view in getattr(write.target, "tags", ())
    for target in _written(write):
        *views, root = aliases.chain(target)
        is_held = root.op == "placeholder" and all(map(is_write, views))
        if _name(write) == "set_" or (is_metadata and is_held):
            raise ModelError(
                f"{write.target}{place(write)}\n  it changes the shape or the memory of an "
                "argument, a weight or a buffer; use the form that gives a new tensor"
            )
        for view in () if is_metadata else views:
            if not _is_writable(view):
                raise ModelError(
                    f"{write.target}{place(write)}\n  it writes through {_name(view)}(), which "
                    "repeats or leaves out elements; write to a slice, or by index"
                )


def _is_writable(view: Node) -> bool:
    """PyTorch rebuilds the base of these two from the view alone, by adding up its elements."""
    if _name(view) not in ("unfold", "expand", "expand_as", "broadcast_to"):
        return True
    given = dict(_arguments(view))
    counts = {expression(each.meta["val"].numel()) for each in (view, view.all_input_nodes[0])}
    return len(counts) == 1 and (_name(view) != "unfold" or given["size"] == given["step"])


def _layout_sources(node: Node) -> set[Node]:
    """The tensors whose strides may have decided those of its first operand."""
    nodes = node.all_input_nodes[:1]
    found = set(nodes)
    for each in nodes:
        if not _name(each).startswith(_OWN_LAYOUT):
            nodes += [operand for operand in each.all_input_nodes if operand not in found]
            found.update(each.all_input_nodes)
    return found


def _gaps(tensor: Tensor) -> list[sympy.Basic]:
    """By how much each stride misses the one that would join its dimension to the next."""
    dims = zip(map(expression, tensor.shape), map(expression, tensor.stride()), strict=True)
    steps = pairwise([*((size, stride) for size, stride in dims if size != 1), (1, 1)])
    gaps = (sympy.expand(stride - size * inner) for (_, stride), (size, inner) in steps)
    return [gap for gap in gaps if gap != 0]


def _stays_scattered(tensor: Tensor) -> list[sympy.Basic]:
    """Conditions under which it is no closer to contiguous than in the trace."""
    differences = [*(expression(size) - 1 for size in tensor.shape), *_gaps(tensor)]
    return [sympy.Ne(each, 0) for each in differences if not each.is_number]
