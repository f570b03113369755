"""Rewriting what the importer does not know into what it does, with PyTorch's own rules."""

import torch
from torch.export import ExportedProgram

from meshloom.frontends.pytorch.failures import tracing
from meshloom.frontends.pytorch.guards import any_sizes
from meshloom.frontends.pytorch.importer import is_known
from meshloom.frontends.pytorch.mutation import has_hidden_writes
from meshloom.frontends.pytorch.table import rule_for


def decomposed(program: ExportedProgram) -> ExportedProgram:
    """The program without unknown ops and hidden writes, as far as PyTorch can remove them.

    That means tracing it again, which is slower than the export itself, so it is done only at need.
    """
    if all(map(is_known, program.graph.nodes)) and not has_hidden_writes(program):
        return program
    with tracing(), any_sizes():
        known = torch.export.default_decompositions()
        table = {op: known[op] for op in known if not rule_for(op)}
        result: ExportedProgram = program.run_decompositions(table)
    return result
