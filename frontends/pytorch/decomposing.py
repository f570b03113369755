"""Rewriting what the importer does not know into what it does, with PyTorch's own rules."""

import torch
from torch._ops import OperatorBase
from torch.export import ExportedProgram
from torch.fx.experimental import _config as shape_config

from meshloom.frontends.pytorch.failures import tracing
from meshloom.frontends.pytorch.importer import ASSERTIONS
from meshloom.frontends.pytorch.mutation import has_hidden_writes
from meshloom.frontends.pytorch.table import rule_for


def decomposed(program: ExportedProgram) -> ExportedProgram:
    """The program without unknown ops and hidden writes, as far as PyTorch can remove them.

    That means tracing it again, which is slower than the export itself, so it is done only at need.
    """
    ops = {node.target for node in program.graph.nodes if isinstance(node.target, OperatorBase)}
    if all(rule_for(op) for op in ops - ASSERTIONS) and not has_hidden_writes(program):
        return program
    with tracing(), shape_config.patch(backed_size_oblivious=True):
        known = torch.export.default_decompositions()
        return program.run_decompositions({op: known[op] for op in known if not rule_for(op)})
