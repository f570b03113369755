"""Running `torch.export` on a module."""

import inspect
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.fx.experimental import _config as shape_config
from torch.utils import _pytree as pytree

from meshloom.core.errors import ModelError
from meshloom.frontends.pytorch.calling import is_tensor, named_leaves
from meshloom.frontends.pytorch.dynamic import Dynamic, named_dimensions
from meshloom.frontends.pytorch.failures import tracing
from meshloom.frontends.pytorch.symbols import element_type

# With an example of 0 or 1, a dimension would pass for an empty or a broadcast one.
_LEAST_EXAMPLE = 2


def export(model: nn.Module, args: tuple[Any, ...], dynamic: Dynamic) -> ExportedProgram:
    signature = inspect.signature(model.forward)
    try:
        leaves = named_leaves(signature.bind(*args))
    except TypeError as error:
        wanted = ", ".join(signature.parameters)
        raise ModelError(f"the example inputs do not fit forward({wanted}): {error}") from None
    tensors = {name: leaf for name, leaf in leaves.items() if is_tensor(leaf)}
    dimensions = named_dimensions(dynamic, tensors)
    device = next((t.device for t in chain(model.parameters(), model.buffers())), "cpu")
    shapes = ShapesCollection()  # type: ignore[no-untyped-call]
    # Export reads no values, and would merge two inputs whose examples are one tensor.
    for name, example in tensors.items():
        axes = [axis for owner, axis in dimensions if owner == name]
        shape = [max(n, _LEAST_EXAMPLE * (axis in axes)) for axis, n in enumerate(example.shape)]
        dtype = getattr(torch, element_type(example.dtype, f'the input "{name}"').library_name)
        leaves[name] = torch.empty(shape, dtype=dtype, device=device)
        shapes[leaves[name]] = dict.fromkeys(axes, Dim.AUTO)
    stand_ins = pytree.tree_structure(args).unflatten(leaves.values())
    # Unless it is oblivious to sizes, export takes each for at least 2, and records no such guard.
    with tracing(), torch.no_grad(), shape_config.patch(backed_size_oblivious=True):
        return torch.export.export(
            model, stand_ins, dynamic_shapes=shapes if dimensions else None, strict=False
        )
