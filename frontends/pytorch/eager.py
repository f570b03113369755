"""Running a PyTorch model itself, as the reference for its program, and leaving it as it was."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from meshloom.frontends.pytorch.effects.reachable import Reachable
from meshloom.frontends.pytorch.effects.repeating import Call


@dataclass(frozen=True)
class Eager:
    """`call` is the example. `names` gives the IR's name for each path to a weight."""

    model: nn.Module | ExportedProgram
    call: Call
    names: Mapping[str, str]
    inputs_of: Callable[[Sequence[Any], Mapping[str, Any]], list[Any]]

    name = "PyTorch"

    def results(
        self, weights: Mapping[str, Any], calls: Sequence[Sequence[Any]]
    ) -> list[list[Any]]:
        model = self.model if isinstance(self.model, nn.Module) else self.model.module()
        before = Reachable({"": model})
        try:
            with torch.no_grad():
                device = self._load(model, weights)
                return [self._run(model, [x.to(device).clone() for x in each]) for each in calls]
        finally:
            before.restore()

    def _load(self, model: nn.Module, weights: Mapping[str, Tensor]) -> torch.device:
        """Puts in the given weights, and a copy of each buffer. Gives the model's device."""
        held = (each for each in (*model.parameters(), *model.buffers()) if not each.is_meta)
        device, made = next((each.device for each in held), torch.device("cpu")), dict[int, Any]()
        for path, module in model.named_modules():
            tables: Sequence[dict[str, Any]] = module._parameters, module._buffers, vars(module)
            for table in tables:
                for name, old in list(table.items()):
                    if isinstance(old, Tensor):
                        new = weights.get(self.names.get(f"{path}.{name}".lstrip("."), ""), old)
                        new = torch.zeros_like(old, device=device) if new.is_meta else new
                        new = new.to(device, old.dtype, copy=table is module._buffers)
                        table[name] = made.setdefault(id(old), new)
        return device

    def _run(self, model: nn.Module, inputs: Sequence[Tensor]) -> list[Tensor]:
        # Two inputs may have one tensor as their example, so each gets a view of its own.
        args, kwargs = pytree.tree_map(_distinct, (tuple(self.call[0]), dict(self.call[1])))
        given = dict(zip(map(id, self.inputs_of(args, kwargs)), inputs, strict=True))
        args, kwargs = pytree.tree_map(lambda leaf: given.get(id(leaf), leaf), (args, kwargs))
        leaves = pytree.tree_leaves(model(*args, **kwargs), _is_cache)
        return [leaf.clone() for leaf in leaves if isinstance(leaf, Tensor)]


def _distinct(leaf: Any) -> Any:
    return leaf[...] if hasattr(leaf, "shape") and hasattr(leaf, "__len__") else leaf


def _is_cache(value: object) -> bool:
    """A program leaves transformers' KV cache out of its results."""
    return any(kind.__module__ == "transformers.cache_utils" for kind in type(value).__mro__)
