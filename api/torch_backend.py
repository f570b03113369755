"""`torch.compile(model, backend="meshloom", options={...})`.

A graph is compiled at its first call, not when Dynamo hands it over. Only a call says whose
weights it has, and an error raised then reaches the user as it is.
"""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from meshloom.compiler import compile
from meshloom.core.errors import Error, ModelError
from meshloom.dialects.relax.function import entry_function, parameters
from meshloom.driver.gradients import backward_model, forward_model
from meshloom.driver.options import Shard
from meshloom.driver.torch_options import TorchOptions, close_sessions, without_outputs
from meshloom.frontends.imported import KEY, Imported
from meshloom.frontends.pytorch.dynamo.captured import Captured
from meshloom.frontends.pytorch.dynamo.names import Caller
from meshloom.frontends.pytorch.dynamo.results import Gradients
from meshloom.inspection.program import Program
from meshloom.runtime.arrays import to_numpy, to_torch
from meshloom.runtime.session.session import Session
from meshloom.runtime.session.signature import bind_inputs
from meshloom.runtime.weights.stored import InMemory, Stored
from meshloom.runtime.weights.watching import checksums

KEPT_PROGRAMS = 8
"""Of one graph and one module, for different values of what is compiled in."""

_NO_KEY = torch.tensor(0, device="cpu")

_LOADED: weakref.WeakKeyDictionary[_Loaded, None] = weakref.WeakKeyDictionary()


def programs() -> list[Program]:
    """Those that `torch.compile` has loaded, oldest first."""
    return [each.program for each in _LOADED if not each.program.session.is_closed]


@dataclass(frozen=True)
class _Tensors:
    """A source of weights that touches only those that are asked for."""

    tensors: Mapping[str, Tensor]

    @property
    def names(self) -> Collection[str]:
        return self.tensors.keys()

    def __getitem__(self, name: str) -> Stored:
        return InMemory(to_numpy(self.tensors[name]))


class _Loaded:
    """A program, and a mark of each weight that its workers hold.

    Its last results are the new values, or else the gradients, of the arguments at `targets`.
    """

    targets: Sequence[int] = ()
    takes_key = is_random = False

    def __init__(
        self, program: Program, workers: Session, weights: Mapping[str, Tensor], frozen: bool
    ) -> None:
        self.program, self._workers = program, workers
        self._marks: Callable[[Mapping[str, Tensor]], Mapping[str, object]]
        self._marks = _identities if frozen else checksums
        self._held = dict(self._marks(weights))
        self._requires = bool(program.session.executable.requires)
        _LOADED[self] = None

    def takes(self, inputs: Sequence[Tensor]) -> bool:
        """Tracing may have assumed more of the sizes than Dynamo checks."""
        try:
            if self._requires:
                bind_inputs(self.program.session.executable, [tuple(x.shape) for x in inputs])
        except Error:
            return False
        return True

    def run(self, weights: Mapping[str, Tensor], inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        marks = dict(self._marks(weights))
        if marks != self._held:
            stale = {name for name in marks if marks[name] != self._held[name]}
            # If loading fails, nothing is known of what the workers hold of these.
            self._held |= dict.fromkeys(stale)
            self.program.session.reload_weights(_Tensors(weights), stale)
            self._held = marks
        session = self.program.session
        direct = session.call_directly(inputs)
        return direct or list(map(to_torch, session.call(list(map(to_numpy, inputs)))))


class _Identity:
    """Equal for the same tensor, which it does not keep alive."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = weakref.ref(tensor)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self._tensor() is other._tensor()


def _identities(weights: Mapping[str, Tensor]) -> dict[str, _Identity]:
    return {name: _Identity(tensor) for name, tensor in weights.items()}


@dataclass(eq=False)
class _Instance:
    """One module's use of a graph: its names for the tensors, by position, and its programs.

    `shard` and `modules` come from the caller, who is no longer on the stack in a backward pass.
    """

    names: Mapping[int, Sequence[str]]
    programs: dict[Hashable, _Loaded] = field(default_factory=dict)
    is_dynamic: bool = True
    shard: Shard | None = None
    modules: Sequence[str] = ()

    def weights(self, args: Sequence[Any], positions: Sequence[int]) -> dict[str, Tensor]:
        return {self.names[n][0]: args[n] for n in positions}


class _Backward(NamedTuple):
    """The cotangents of some results, and the arguments that want a gradient, by position."""

    cotangents: Mapping[int, Tensor]
    wanted: Sequence[int]


class _Graph:
    def __init__(self, captured: Captured, options: Callable[[], TorchOptions]) -> None:
        self._captured, self._options = captured, options
        self._by_names: dict[Hashable, _Instance] = {}
        self._by_weights: dict[tuple[int, ...], _Instance] = {}
        self._lock = threading.RLock()

    def call(self, *args: Any) -> tuple[Any, ...]:
        captured = self._captured
        captured.results.check(args, captured.sources)
        results = captured.results.finish(args, partial(self._forward, args))
        if captured.grad_mode is not None:
            torch.set_grad_enabled(captured.grad_mode)
        return results

    def _forward(
        self, args: Sequence[Any]
    ) -> tuple[Sequence[Tensor], Gradients | None, Sequence[Any]]:
        """The backward pass keeps no activations: it runs the forward pass again, from its key."""
        captured, count = self._captured, len(self._captured.results.computed)
        if not count:
            return [], None, ()
        with self._lock:
            instance = self._instance(args)
            loaded, inputs = self._program(instance, args, None)
            key = torch.randint(2**62, (), device="cpu") if loaded.is_random else _NO_KEY
            inputs += [key] * loaded.takes_key
            results = loaded.run(instance.weights(args, captured.weights), inputs)
        changing = {*captured.results.written, *loaded.targets}
        kept = [
            x.clone() if n in changing or (isinstance(x, Tensor) and x.is_inference()) else x
            for n, x in enumerate(args if captured.results.has_gradient else ())
        ]
        for n, value in zip(loaded.targets, results[count:], strict=True):
            args[n].copy_(value)
        return results[:count], partial(self._backward, instance, key), kept

    def _backward(
        self,
        instance: _Instance,
        key: Tensor,
        args: Sequence[Any],
        cotangents: Mapping[int, Tensor],
        wanted: Sequence[int],
    ) -> dict[int, Tensor]:
        with self._lock:
            loaded, inputs = self._program(instance, args, _Backward(cotangents, wanted))
            inputs += [key, *cotangents.values()]
            gradients = loaded.run(instance.weights(args, self._captured.weights), inputs)
        return dict(zip(loaded.targets, gradients, strict=True))

    def _program(
        self, instance: _Instance, args: Sequence[Any], backward: _Backward | None
    ) -> tuple[_Loaded, list[Tensor]]:
        """With the inputs that it takes from the arguments."""
        captured, load = self._captured, partial(self._loaded, instance, args, backward)
        if captured.is_dynamic and instance.is_dynamic and captured.can_vary(args):
            inputs = captured.inputs(args, is_dynamic=True)
            try:
                loaded = load(is_dynamic=True)
            except ModelError as error:
                loaded = load(is_dynamic=False)
                instance.is_dynamic = False
                warnings.warn(f"a graph is compiled for each size: {error}", stacklevel=2)
            seeds = backward.cotangents.values() if backward else ()
            if instance.is_dynamic and loaded.takes(
                [*inputs, *[_NO_KEY] * loaded.takes_key, *seeds]
            ):
                return loaded, inputs
        return load(is_dynamic=False), captured.inputs(args, is_dynamic=False)

    def _instance(self, args: Sequence[Any]) -> _Instance:
        """A wrong guess, as when an identity is used again, only has the weights sent again."""
        captured = self._captured
        identities = tuple(id(args[n]) for n in captured.weights)
        if identities not in self._by_weights:
            caller = Caller.here()
            names = captured.names(args, caller)
            key = id(caller.model), *(names[n][0] for n in captured.weights)
            if key not in self._by_names and caller.model is not None:
                weakref.finalize(caller.model, _forget, weakref.ref(self), key)
            found = self._by_names.setdefault(key, _Instance(names))
            others = {k: each for k, each in self._by_weights.items() if each is not found}
            self._by_weights = others | {identities: found}
            return found
        return self._by_weights[identities]

    def forget(self, key: Hashable) -> None:
        gone = self._by_names.pop(key, None)
        self._by_weights = {k: each for k, each in self._by_weights.items() if each is not gone}

    def _loaded(
        self, instance: _Instance, args: Sequence[Any], backward: _Backward | None, is_dynamic: bool
    ) -> _Loaded:
        key = self._captured.compiled_in(args, is_dynamic), backward and tuple(map(tuple, backward))
        kept = instance.programs
        # A dict keeps its order, so inserting again makes the first entry the least recent.
        loaded = kept.pop(key, None)
        if loaded is None or loaded.program.session.is_closed:
            if len(kept) >= KEPT_PROGRAMS:
                del kept[next(iter(kept))]
            with torch.inference_mode(False), torch.no_grad():
                loaded = self._compile(instance, args, backward, is_dynamic)
        kept[key] = loaded
        return loaded

    def _imported(
        self, instance: _Instance, args: Sequence[Any], backward: _Backward | None, is_dynamic: bool
    ) -> tuple[Imported, list[int]]:
        """With the positions of the arguments that its last results update, or are gradients of."""
        captured = self._captured
        load = partial(captured.imported, args, instance.names, is_dynamic)
        try:
            if backward is None:
                return load(training=False)[0], []
        except ModelError:
            # It may have dropout, or a norm that tracks its statistics.
            if not captured.results.has_gradient:
                raise
        imported, names = load(training=True)
        inputs = [*(each.detach() for each in captured.inputs(args, is_dynamic)), _NO_KEY]
        if backward is None:
            model, targets = forward_model(imported, inputs), imported.written
        else:
            wrt = [names[n] for n in backward.wanted if n in names]
            model, targets = backward_model(imported, inputs, backward.cotangents, wrt)
        positions = {name: n for n, name in names.items()}
        return model, [positions[name] for name in targets]

    def _compile(
        self, instance: _Instance, args: Sequence[Any], backward: _Backward | None, is_dynamic: bool
    ) -> _Loaded:
        options, caller = self._options(), Caller.here()
        is_whole = caller.is_first and not self._captured.ends_in_break
        imported, targets = self._imported(instance, args, backward, is_dynamic)
        own = {each.name: each.value for each in parameters(entry_function(imported.module))}
        if backward is None:
            instance.shard = options.shard_for({*own, *imported.aliases}, caller, is_whole)
            elsewhere = [name for tied in caller.tensors.values() for name in tied]
            instance.modules = [*(path for path, _ in caller.modules), *elsewhere]
        workers = options.workers()
        with warnings.catch_warnings():
            if backward or (options.shard and caller.is_compiled and not is_whole):
                warnings.filterwarnings("ignore", "nothing is sharded")
            program = compile(
                replace(imported, modules=instance.modules),
                mesh=options.mesh,
                shard=without_outputs(instance.shard) if backward else instance.shard,
                precision=options.precision,
                target=options.target,
                session=workers,
                tune=options.tune,
            )
        weights = instance.weights(args, self._captured.weights)
        loaded = _Loaded(program, workers, weights, options.frozen)
        loaded.targets, loaded.takes_key = targets, KEY in own
        loaded.is_random = KEY in own and bool(own[KEY].uses)
        return loaded


def _forget(graph: weakref.ref[_Graph], key: Hashable) -> None:
    if (found := graph()) is not None:
        found.forget(key)


class _Backend:
    __name__ = "meshloom"

    def __call__(
        self,
        module: fx.GraphModule,
        examples: Sequence[Any],
        *,
        options: Mapping[str, Any] | None = None,
        mode: str | None = None,
    ) -> Callable[..., tuple[Any, ...]]:
        chosen = partial(TorchOptions.of, dict(options or {}), mode)
        return _Graph(Captured(module, examples), chosen).call

    def reset(self) -> None:
        """`torch.compiler.reset()` calls this."""
        for program in programs():
            program.close()
        close_sessions()


backend = _Backend()
