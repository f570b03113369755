"""Between a model's nested arguments and results, and the flat tensors of its graph."""

from __future__ import annotations

import dataclasses
import inspect
from collections import OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import nn
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind, TensorArgument
from torch.utils import _pytree as pytree

from meshloom.core.convention import Constant, Container, Convention, Parameter, Tree
from meshloom.core.errors import ModelError


def is_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray)


def signature_of(model: nn.Module | ExportedProgram) -> inspect.Signature:
    if isinstance(model, nn.Module):
        return inspect.signature(model.forward)
    call = model.module_call_graph[0].signature
    assert call is not None
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Signature([inspect.Parameter(n, kind) for n in call.forward_arg_names or ()])


def call_of(inputs: Any, signature: inspect.Signature) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """Example inputs as `args` and `kwargs`. A mapping may be keywords, or the one argument."""
    if inputs is None or isinstance(inputs, tuple | list):
        return inputs or (), {}
    if isinstance(inputs, Mapping):
        # A wrapper's `forward(*args, **kwargs)` names no argument, and passes any on.
        is_open = all(
            p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in signature.parameters.values()
        )
        is_named = is_open or not signature.parameters.keys().isdisjoint(inputs)
        if (is_named and _binds(signature, (), inputs)) or not _binds(signature, (inputs,), {}):
            return (), dict(inputs)
    return (inputs,), {}


def by_full_names(named: Mapping[str, Any], signature: inspect.Signature) -> Mapping[str, Any]:
    """What `**kwargs` takes as `mask` is the input `kwargs.mask`, and users may write either."""
    rest = [p.name for p in signature.parameters.values() if p.kind is p.VAR_KEYWORD]
    if not rest or not isinstance(named, Mapping):
        return named
    return {
        name if str(name).partition(".")[0] in signature.parameters else f"{rest[0]}.{name}": value
        for name, value in named.items()
    }


def _binds(signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _key(entry: Any) -> Any:
    return getattr(entry, dataclasses.fields(entry)[0].name)


def named_leaves(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """What the arguments hold, by names such as `x`, `pair.0` and `batch.mask`."""
    leaves, _ = pytree.tree_flatten_with_path(arguments)
    return {".".join(str(_key(entry)) for entry in path): leaf for path, leaf in leaves}


def torch_parts(value: Any) -> list[tuple[Any, Any]] | None:
    """The keys and items of any container that is registered with PyTorch."""
    if pytree.tree_is_leaf(value):
        return None
    items, _ = pytree.tree_flatten_with_path(value, is_leaf=lambda item: item is not value)
    return [(_key(entry), item) for (entry,), item in items]


def convention_of(program: ExportedProgram, signature: inspect.Signature) -> Convention:
    specs = program.graph_signature.input_specs
    flat = [spec.arg for spec in specs if spec.kind is InputKind.USER_INPUT]
    args, kwargs = program.call_spec.in_spec.unflatten(_tensors_or_values(flat, "takes"))
    given = signature.bind(*args, **kwargs).arguments
    parameters = tuple(map(_parameter, signature.parameters.values()))
    leaves: dict[str, Any] = {}
    for each in parameters:
        is_given = each.name in given
        leaves |= named_leaves({each.name: given[each.name]}) if is_given else each.default or {}
    names = {leaf.name: n for n, leaf in leaves.items() if isinstance(leaf, TensorArgument)}
    return Convention(
        parameters,
        tuple(names[argument.name] for argument in flat if argument.name in names),
        Outputs.of(program).tree(),
        {n: Constant(repr(leaf)) for n, leaf in leaves.items() if n not in names.values()},
        from_torch=True,
    )


def default_leaves(signature: inspect.Signature) -> dict[str, Any]:
    parameters = signature.parameters.items()
    return named_leaves({name: p.default for name, p in parameters if p.default is not p.empty})


def _parameter(parameter: inspect.Parameter) -> Parameter:
    name, kind = parameter.name, cast(Any, parameter.kind.name.lower())
    if parameter.default is parameter.empty:
        return Parameter(name, kind)
    leaves = named_leaves({name: parameter.default})
    return Parameter(name, kind, {n: Constant(repr(leaf)) for n, leaf in leaves.items()})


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

    def tree(self) -> Tree | None:
        """Nothing if a key is no literal, or a container holds only real tensors."""
        try:
            return _tree(self.unflatten(list(map(_Output, range(len(self.leaves))))))
        except Exception:  # The container's own code may raise anything.
            return None


@dataclasses.dataclass(frozen=True)
class _Output:
    position: int


def _tree(value: Any) -> Tree:
    if isinstance(value, _Output):
        return value.position
    if (parts := torch_parts(value)) is None:
        return _literal(value)
    keys, items = tuple(_literal(k) for k, _ in parts), tuple(_tree(item) for _, item in parts)
    if type(value) in (dict, OrderedDict, defaultdict):
        return Container("dict", items, keys)
    if isinstance(value, tuple) and (fields := getattr(value, "__match_args__", None)):
        return Container("namedtuple", items, tuple(map(_literal, fields)), type(value).__name__)
    if isinstance(value, Sequence):
        return Container("tuple" if isinstance(value, tuple) else "list", items)
    return Container("record", items, keys, type(value).__name__)


def _literal(value: object) -> Constant:
    constant = Constant(repr(value))
    if repr(constant.value) != constant.text:
        raise ValueError(f"{value!r} is no literal")
    return constant


def _tensors_or_values(arguments: Sequence[Any], verb: str) -> list[Any]:
    if not all(isinstance(each, TensorArgument | ConstantArgument) for each in arguments):
        raise ModelError(f"the model {verb} a value that varies but is no tensor; make it a tensor")
    return [each.value if isinstance(each, ConstantArgument) else each for each in arguments]
