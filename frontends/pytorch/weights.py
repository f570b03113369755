"""A program's parameters, buffers and constants, with tied ones merged."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import torch
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from meshloom.core.errors import ModelError


@dataclass(frozen=True)
class Weights:
    """`names` maps each path in the model to a name in the IR. A tied weight takes its first."""

    names: dict[str, str] = field(default_factory=dict)
    values: dict[str, torch.Tensor] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)
    unsaved: set[str] = field(default_factory=set)

    @staticmethod
    def of(program: ExportedProgram, rename: Callable[[str], str]) -> Weights:
        weights, first = Weights(), dict[Hashable, str]()
        held = {**program.state_dict, **program.constants}
        for spec in program.graph_signature.input_specs:
            if spec.kind is InputKind.USER_INPUT:
                continue
            if spec.target is None or not isinstance(tensor := held[spec.target], torch.Tensor):
                raise ModelError(f'the model holds "{spec.arg.name}", which is not a tensor')
            if is_functorch_wrapped_tensor(tensor):
                raise ModelError(
                    "the model takes a gradient with torch.func, which cannot be traced; "
                    "write the gradient out in tensor ops"
                )
            if tensor.layout is not torch.strided:
                raise ModelError(f'the weight "{spec.target}" is not dense: {tensor.layout}')
            own = rename(spec.target)
            if spec.target not in program.state_dict:
                weights.unsaved.add(own)
            name = weights.names[spec.target] = first.setdefault(_identity(tensor), own)
            if name != own:
                weights.aliases[own] = name
            elif not tensor.is_meta:
                weights.values[name] = tensor.detach()
        return weights


def _identity(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors that are the same elements of the same memory."""
    if tensor.is_meta or not tensor.numel():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
