"""State that a model keeps by itself: in its modules' attributes, or in an object of its own that
one call returns and the next one takes.

The first call shows what that is. Every step is then made like a later call, on that same
structure with the cache's tensors in it.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from inspect import signature
from types import NoneType
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from meshloom.core.errors import ModelError
from meshloom.frontends.huggingface.cache import StepCache, Unknown
from meshloom.frontends.pytorch.effects.watching import written_by

_FILLS = {
    **dict.fromkeys((torch.zeros, torch.zeros_like, Tensor.new_zeros), 0.0),
    **dict.fromkeys((torch.ones, torch.ones_like, Tensor.new_ones), 1.0),
    **dict.fromkeys((torch.full, torch.full_like, Tensor.new_full), None),
}
_ARITHMETIC = Tensor.add_, Tensor.sub_, Tensor.mul_, Tensor.div_, Tensor.fill_
_SETTINGS = NoneType, int, float, str, torch.dtype, torch.device, transformers.PreTrainedConfig


class _Counter(Unknown):
    """Stands for a tensor of integers, to which a model may add, and which it may not read."""

    def __iadd__(self, _: object) -> _Counter:
        return self


class _Edit(NamedTuple):
    """Arithmetic in place, with a number."""

    function: Callable[..., Tensor]
    number: float


class _Writes(TorchFunctionMode):
    """Follows the tensors that are filled with one number, and the `edits` of weights."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._weights = set[Tensor](model.parameters())
        self.filled: dict[Tensor, float] = {}
        self.edits: dict[Tensor, list[_Edit]] = {}
        self._unread: set[Tensor] = set()

    def __torch_function__(
        self, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs := kwargs or {}))
        given = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        is_edit = function in _ARITHMETIC and len(given) == 1 and len(args) == 2 and not kwargs
        for target in written_by(function, args, kwargs):
            if target in self._weights and not is_edit:
                raise ModelError("it writes to a weight")
            if target in self._weights:
                self.edits.setdefault(target, []).append(_Edit(function, args[1]))
            elif target in self._unread and is_edit:
                self.filled[target] = function(torch.tensor(self.filled[target]), args[1]).item()
            elif len(given) == 1:
                self.filled.pop(target if target._base is None else target._base, None)
        if function in _FILLS:
            fill = _FILLS[function]
            self.filled[result] = kwargs.get("fill_value", args[-1]) if fill is None else fill
            self._unread.add(result)
        elif isinstance(result, Tensor | tuple) and not (is_edit or isinstance(result, torch.Size)):
            self._unread.difference_update(given)
        return result

    def start_of(self, state: Tensor, path: str) -> float:
        """The model updates what it has filled, or computes the state from one of its shape."""
        alike = {n for x, n in self.filled.items() if x.shape == state.shape}
        if state not in self.filled and len(alike) != 1:
            raise ModelError(f"it keeps {path} between steps, which starts from no one number")
        return self.filled[state] if state in self.filled else alike.pop()


@contextmanager
def _changing(model: nn.Module) -> Iterator[dict[tuple[str, str], Any]]:
    """On leaving, it has the attributes that were assigned, and has put the old ones back."""
    modules, changed = dict(model.named_modules()), dict[tuple[str, str], Any]()
    before = {path: dict(vars(module)) for path, module in modules.items()}
    try:
        yield changed
    finally:
        for path, module in modules.items():
            for name, value in list(vars(module).items()):
                if name not in before[path]:
                    changed[path, name] = vars(module).pop(name)
                elif value is not before[path][name]:
                    changed[path, name], vars(module)[name] = value, before[path][name]


def _contents(given: Any) -> Any:
    """Of a cache of transformers' kind, all but the keys and values."""
    if isinstance(given, transformers.Cache):
        usual = vars(transformers.DynamicCache())
        return {name: value for name, value in vars(given).items() if name not in usual}
    return getattr(given, "__dict__", given)


@dataclass
class OwnState:
    """`argument` is the name under which the model takes and gives `shell`, if it has an object.

    `held` has its attributes and that object's contents after a first call. Its floats are the
    `states`, each of which `starts` from one number.
    """

    argument: str | None = None
    shell: Any = None
    held: Any = None
    states: dict[str, Tensor] = field(default_factory=dict)
    starts: dict[str, float] = field(default_factory=dict)
    edits: dict[str, Sequence[_Edit]] = field(default_factory=dict)

    def find(
        self, takes_cache: bool, model: nn.Module, arguments: Mapping[str, Any], cache: StepCache
    ) -> Any:
        """Makes a first call, with one row."""
        arguments = {name: x for name, x in arguments.items() if takes_cache or x is not cache}
        with _changing(model) as attributes, _Writes(model) as writes:
            outputs = model(**arguments)
        for name in outputs.keys() & signature(model.forward).parameters.keys():
            if outputs[name] is not arguments.get(name):
                self.argument, self.shell = name, outputs[name]
        self.held = attributes, _contents(self.shell)
        for n, (keys, leaf) in enumerate(pytree.tree_leaves_with_path(self.held)):
            if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.shape[:1] == (1,):
                self.starts[name := f"own.state{n}"] = writes.start_of(leaf, self._path(keys))
                self.states[name] = leaf
            elif not isinstance(leaf, _SETTINGS) and not _is_count(leaf):
                raise ModelError(f"it keeps {self._path(keys)}, which has no row for a sequence")
        for name, weight in model.named_parameters(remove_duplicate=False):
            if edits := [each for each in writes.edits.get(weight, ()) if not _is_idle(each)]:
                self.edits[name] = edits
        return outputs

    def check(self, model: nn.Module, arguments: Mapping[str, Any], cache: StepCache) -> Any:
        """Makes a later call, which must update each state and no weight."""

        def watched(**given: Any) -> Any:
            before = {name: (x, x._version) for name, x in cache.states.items()}
            with _Writes(model) as writes:
                outputs = model(**given)
            if writes.edits:
                raise ModelError("it changes a weight in every step")
            found.update(before)
            return outputs

        found: dict[str, tuple[Tensor, int]] = {}
        outputs = self.step(model, arguments, cache, watched)
        if any(cache.states[name] is x and x._version == n for name, (x, n) in found.items()):
            raise ModelError("it keeps a tensor between steps, which no later step updates")
        return outputs

    def step(
        self, model: nn.Module, arguments: Mapping[str, Any], cache: StepCache, call: Any = None
    ) -> Any:
        """Calls the model on the cache's states, and leaves the new ones there."""
        leaves, tree = pytree.tree_flatten(self.held)
        given = [self._recalled(f"own.state{n}", leaf, cache) for n, leaf in enumerate(leaves)]
        attributes, contents = tree.unflatten(given)
        if self.argument:
            others = {name: x for name, x in arguments.items() if x is not cache}
            arguments = others | {self.argument: self._filled(contents, cache)}
        with self._edited(model), _changing(model) as attributes_after:
            for (path, name), value in attributes.items():
                vars(model.get_submodule(path))[name] = value
            outputs = (call or model)(**arguments)
        after = outputs[self.argument] if self.argument else None
        is_joined = after is cache
        after = {name: vars(cache)[name] for name in contents} if is_joined else _contents(after)
        news, new_tree = pytree.tree_flatten((attributes | attributes_after, after))
        if new_tree != tree:
            raise ModelError("what it keeps between steps changes its structure")
        paths = (keys for keys, _ in pytree.tree_leaves_with_path(self.held))
        for n, (keys, old, new) in enumerate(zip(paths, given, news, strict=True)):
            if not _is_alike(old, new):
                raise ModelError(f"{self._path(keys)} changes its value or shape with each step")
            if isinstance(new, Tensor):
                cache.states[f"own.state{n}"] = new
        return outputs

    def _recalled(self, name: str, leaf: object, cache: StepCache) -> object:
        if name not in self.states:
            return _Counter() if _is_count(leaf) else leaf
        state = cache.recall(name)
        assert state is not None
        if self.starts[name]:
            is_first = cache.positions[..., 0].reshape(-1, *[1] * (state.dim() - 1)) == 0
            state = torch.where(is_first, self.starts[name], state)
        cache.states[name] = state
        return state

    def _filled(self, contents: Any, cache: StepCache) -> Any:
        """A cache of transformers' kind becomes the step's, with its own attributes and methods."""
        if isinstance(self.shell, transformers.Cache):
            kind = type(self.shell)
            own = (name for base in kind.__mro__ if _is_models(base) for name in vars(base))
            for name in (each for each in own if each in vars(StepCache) and each[0] != "_"):
                raise ModelError(f"its cache has its own {name}")
            cache.__class__ = type(kind.__name__, (type(cache), kind), {"__len__": kind.__len__})
            vars(cache).update(contents)
            return cache
        if not hasattr(self.shell, "__dict__"):
            return contents
        vars(made := copy.copy(self.shell)).update(contents)
        return made

    @contextmanager
    def _edited(self, model: nn.Module) -> Iterator[None]:
        """The checkpoint has the weights as they were before the first call."""
        with ExitStack() as undo:
            for name, edits in self.edits.items():
                path, _, own = name.rpartition(".")
                weight = model.get_parameter(name)
                for function, number in edits:
                    weight = getattr(torch, function.__name__.removesuffix("_"))(weight, number)
                undo.enter_context(patch.dict(model.get_submodule(path)._parameters, {own: weight}))
            yield

    def _path(self, keys: Sequence[Any]) -> str:
        """Of a leaf of `held`."""
        if keys[0].idx:
            return f'"{self.argument}{pytree.keystr(tuple(keys[1:]))}"'
        return f'"{".".join(filter(None, keys[1].key))}{pytree.keystr(tuple(keys[2:]))}"'


def _is_models(kind: type) -> bool:
    return kind not in transformers.DynamicCache.__mro__


def _is_count(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and not leaf.is_floating_point()


def _is_idle(edit: _Edit) -> bool:
    return edit.number == 1 and edit.function in (Tensor.mul_, Tensor.div_)


def _is_alike(old: object, new: object) -> bool:
    if isinstance(old, Tensor):
        return isinstance(new, Tensor) and new.shape[1:] == old.shape[1:]
    return old is new or (type(old) is type(new) and old == new)
