"""Rewriting what the importer does not know into what it does, with PyTorch's own rules."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch.export import ExportedProgram

from meshloom.frontends.pytorch.failures import tracing
from meshloom.frontends.pytorch.guards import any_sizes
from meshloom.frontends.pytorch.importer import is_known
from meshloom.frontends.pytorch.integer_forms import by_factors, exact_linspace, exact_resize
from meshloom.frontends.pytorch.mutation import has_hidden_writes, is_write
from meshloom.frontends.pytorch.table import rule_for

# Export keeps these whole, though PyTorch can write them in other ATen ops.
_FURTHER = (
    *("upsample_nearest2d", "upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d"),
    *("addmv", "_addmm_activation", "dist", "ldexp", "tril_indices", "triu_indices"),
)


def decompositions() -> dict[Any, Callable[..., Any]]:
    """PyTorch's, for the ops that have no rule."""
    further = get_decompositions([getattr(torch.ops.aten, name) for name in _FURTHER])
    known: dict[Any, Any] = further | torch.export.default_decompositions().materialize()
    aten = torch.ops.aten
    for op in (op for op in known if op.overloadpacket is aten.linspace):
        known[op] = exact_linspace(known[op])
    for resize in aten.upsample_bilinear2d, aten.upsample_bicubic2d:
        known[resize.default] = exact_resize(known[resize.default])
        known[resize.vec] = by_factors(known[resize.vec], known[resize.default])
    return {op: function for op, function in known.items() if not rule_for(op)}


def decomposed(program: ExportedProgram, functional: bool = False) -> ExportedProgram:
    """The program without unknown ops and hidden writes, as far as PyTorch can remove them.

    That means tracing it again, which is slower than the export itself, so it is done only at need.
    A `functional` program has no writes at all.
    """
    writes = any(map(is_write, program.graph.nodes)) if functional else has_hidden_writes(program)
    if all(map(is_known, program.graph.nodes)) and not writes:
        return program
    if functional:
        _part_buffers(program)
    with tracing(), any_sizes():
        result: ExportedProgram = program.run_decompositions(decompositions())
    return result


def _part_buffers(program: ExportedProgram) -> None:
    """PyTorch cannot remove a write to a buffer with two names, so each unused name gets a copy."""
    paths = program.graph_signature.inputs_to_buffers
    tables: list[Any] = [program.state_dict, program.constants]
    counts = Counter(id(tensor) for table in tables for tensor in table.values())
    for node in program.graph.find_nodes(op="placeholder"):
        for table in tables:
            if not node.users and (path := paths.get(node.name)) in table:
                table[path] = table[path].clone() if counts[id(table[path])] > 1 else table[path]
