"""Writes in place: which can be imported as they stand, and which are updates of state."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node

from meshloom.core.errors import ModelError
from meshloom.frontends.pytorch.source import place

COPIES = (torch.ops.aten.index_copy_.default, torch.ops.aten.index_copy.default)
_PUTS = (torch.ops.aten.index_put_.default, torch.ops.aten.index_put.default)


def _replaces_slices(node: Node) -> bool:
    """Whether it overwrites the slices that integers name along one dimension, in all rows of the
    first or in those that more integers name.
    """
    if node.target not in _PUTS:
        return node.target in COPIES
    arguments: Any = node.args
    _, indices, _, *accumulate = arguments
    types = [index.meta["val"].dtype for index in indices if index is not None]
    fits = len(types) == 1 or (len(types) == 2 and indices[0] is not None)
    adds = any([*accumulate, *node.kwargs.values()])
    return fits and {torch.int32, torch.int64}.issuperset(types) and not adds


def _chain(last: Node) -> list[Node]:
    """`last`, and back from it each tensor of which the one before replaces slices."""
    nodes = [last]
    while _replaces_slices(nodes[-1]):
        nodes.append(nodes[-1].all_input_nodes[0])
    return nodes


def is_write(node: Node) -> bool:
    is_mutable = isinstance(node.target, OpOverload) and node.target._schema.is_mutable
    return is_mutable and node.target is not torch.ops.aten.detach_.default


def has_hidden_writes(program: ExportedProgram) -> bool:
    """Whether a write may show through a name other than its own result, so that it is not SSA."""
    buffers = program.graph_signature.inputs_to_buffers
    for node in filter(is_write, program.graph.nodes):
        _, *older = _chain(node)
        if not older or older[-1].name not in buffers or any(len(n.users) > 1 for n in older):
            return True
    return False


def _is_in_place(last: Node, path: str | None, buffers: Mapping[str, str]) -> bool:
    """Whether `last` comes of the buffer by replacing slices, after which nothing reads the old."""
    nodes = _chain(last)
    is_last_use = (new is max(old.users) for new, old in pairwise(nodes))
    return buffers.get(nodes[-1].name) == path and all(is_last_use)


@dataclass(frozen=True)
class Writes:
    """What a call does to buffers, which go by their paths."""

    updates: dict[Node, str]
    """The ops that overwrite slices of one in place."""

    replacements: dict[str, Node]
    """The values that others have when the call ends."""

    preset: set[str]
    """Those of either kind that may start with something other than zeros."""

    @staticmethod
    def of(program: ExportedProgram, in_place: bool = True) -> Writes:
        """Refuses a write to anything but a buffer. Without `in_place`, all are replacements."""
        signature = program.graph_signature
        buffers, replacements = signature.inputs_to_buffers, {}
        finals = list(filter(is_write, program.graph.nodes))
        results = program.graph.output_node().args[0]
        assert isinstance(results, tuple | list)
        for spec, node in zip(signature.output_specs, results, strict=True):
            # A token only orders ops with effects, which are refused like other unknown ops.
            if spec.kind in (OutputKind.USER_OUTPUT, OutputKind.TOKEN):
                continue
            assert isinstance(node, Node)
            if spec.kind is OutputKind.USER_INPUT_MUTATION:
                raise ModelError(
                    f'the model writes to its input "{spec.target}"{place(node)}\n'
                    "  write to a clone, and return that"
                )
            if spec.target is None or spec.target not in buffers.values():
                raise not_a_buffer(spec.target, place(node))
            if in_place and _is_in_place(node, spec.target, buffers):
                finals.append(node)
            else:
                replacements[spec.target] = node
        chains = map(_chain, finals)
        updates = {node: buffers[root.name] for *nodes, root in chains for node in nodes}
        held = {**program.state_dict, **program.constants}
        preset = set()
        for path in {*updates.values(), *replacements}:
            _refuse_sharing(path, held)
            # On the meta device, what is filled slice by slice is taken for an empty cache.
            if path in replacements if held[path].is_meta else held[path].any():
                preset.add(path)
        return Writes(updates, replacements, preset)

    @cached_property
    def overwritten(self) -> set[Node]:
        """The values of buffers that `updates` destroy."""
        return {node.all_input_nodes[0] for node in self.updates}

    @property
    def paths(self) -> set[str]:
        return {*self.updates.values(), *self.replacements}


def not_a_buffer(name: str | None, where: str) -> ModelError:
    subject = f'"{name}"' if name else "a tensor that outlives the call"
    return ModelError(
        f"the model writes to {subject}{where}\n  only a buffer can be updated; register it as one"
    )


def _refuse_sharing(path: str, held: Mapping[str, torch.Tensor]) -> None:
    """Export takes views of one storage for separate tensors. A second name for one is no view."""
    own = held[path]
    for name, other in () if own.is_meta or not own.numel() else held.items():
        is_shared = other.untyped_storage().data_ptr() == own.untyped_storage().data_ptr()
        if is_shared and not other.is_set_to(own) and _overlap(own, other):
            raise ModelError(
                f'the model writes to "{path}", which shares memory with "{name}"; clone it'
            )


def _overlap(*tensors: torch.Tensor) -> bool:
    """Whether the ranges of memory that they span have a byte in common."""

    def end(x: torch.Tensor) -> int:
        last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        return x.data_ptr() + (last + 1) * x.element_size()

    return max(x.data_ptr() for x in tensors) < min(map(end, tensors))
