"""Between a model's nested arguments and results, and the flat tensors of its graph."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind, TensorArgument
from torch.utils import _pytree as pytree

from meshloom.core.errors import ExecutionError, ModelError


def is_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray)


def signature_of(model: nn.Module | ExportedProgram) -> inspect.Signature:
    if isinstance(model, nn.Module):
        return inspect.signature(model.forward)
    call = model.module_call_graph[0].signature
    assert call is not None
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Signature([inspect.Parameter(n, kind) for n in call.forward_arg_names or ()])


def named_leaves(bound: inspect.BoundArguments) -> dict[str, Any]:
    """What the arguments hold, by names such as `x`, `pair.0` and `batch.mask`."""

    def spell(key: Any) -> str:
        return str(getattr(key, dataclasses.fields(key)[0].name))

    leaves, _ = pytree.tree_flatten_with_path(bound.arguments)
    return {".".join(map(spell, path)): leaf for path, leaf in leaves}


@dataclasses.dataclass(frozen=True)
class Inputs:
    """The tensors that a call passes, and the other arguments, whose values export fixed."""

    signature: inspect.Signature
    names: tuple[str, ...]
    fixed: Mapping[str, Any]

    @staticmethod
    def of(program: ExportedProgram, signature: inspect.Signature) -> Inputs:
        specs = program.graph_signature.input_specs
        flat = [spec.arg for spec in specs if spec.kind is InputKind.USER_INPUT]
        args, kwargs = program.call_spec.in_spec.unflatten(_tensors_or_values(flat, "takes"))
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        leaves = named_leaves(bound)
        names = {leaf.name: n for n, leaf in leaves.items() if isinstance(leaf, TensorArgument)}
        fixed = {name: leaf for name, leaf in leaves.items() if name not in names.values()}
        return Inputs(signature, tuple(names[a.name] for a in flat if a.name in names), fixed)

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        takes = f"the model takes ({', '.join(self.names)})"
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ExecutionError(f"{takes}: {error}") from None
        bound.apply_defaults()
        leaves = named_leaves(bound)
        if leaves.keys() != {*self.names, *self.fixed}:
            given = ", ".join(name for name in leaves if name not in self.fixed)
            raise ExecutionError(f"{takes} as in the example, but the call has ({given})")
        for name, value in self.fixed.items():
            if not _is_same(leaves[name], value):
                found = "a tensor" if is_tensor(leaves[name]) else repr(leaves[name])
                raise ExecutionError(
                    f'the argument "{name}" was compiled in as {value!r}, so it cannot be {found}; '
                    "compile again with the new value"
                )
        for name in self.names:
            if not (is_tensor(leaves[name]) or isinstance(leaves[name], np.generic)):
                found = type(leaves[name]).__name__
                raise ExecutionError(f'the input "{name}" must be a tensor, not {found}')
        return [leaves[name] for name in self.names]


@dataclasses.dataclass(frozen=True)
class Outputs:
    """What the model returns: its structure, and for each leaf a tensor's place or a value."""

    structure: pytree.TreeSpec
    leaves: Sequence[Any]

    @staticmethod
    def of(program: ExportedProgram) -> Outputs:
        specs = program.graph_signature.output_specs
        flat = [spec.arg for spec in specs if spec.kind is OutputKind.USER_OUTPUT]
        return Outputs(program.call_spec.out_spec, _tensors_or_values(flat, "returns"))

    def unflatten(self, results: Sequence[Any]) -> Any:
        tensors = iter(results)
        return self.structure.unflatten(
            [next(tensors) if isinstance(leaf, TensorArgument) else leaf for leaf in self.leaves]
        )


def _tensors_or_values(arguments: Sequence[Any], verb: str) -> list[Any]:
    if not all(isinstance(each, TensorArgument | ConstantArgument) for each in arguments):
        raise ModelError(f"the model {verb} a value that varies but is no tensor; make it a tensor")
    return [each.value if isinstance(each, ConstantArgument) else each for each in arguments]


def _is_same(given: Any, fixed: Any) -> bool:
    """By their text, 1 differs from 1.0 and from True, as it does in type promotion."""
    return given is fixed or (not is_tensor(given) and repr(given) == repr(fixed))
