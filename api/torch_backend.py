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
from meshloom.core.errors import Error, ExecutionError, ModelError
from meshloom.dialects.relax.function import entry_function, parameters
from meshloom.dialects.relax.types import spec_of
from meshloom.driver.gradients import forward_model, split_passes
from meshloom.driver.options import Shard
from meshloom.driver.torch_options import TorchOptions, close_sessions, for_results, with_inputs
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
    return [each.program for each in _LOADED if not each.is_closed]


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

    After the graph's results, it gives the new values of the arguments at `targets`, and then what
    it saves for its `backward` program. That one gives only the gradients of its `targets`.
    """

    targets: Sequence[int] = ()
    backward: Callable[[Sequence[Tensor], Mapping[str, Tensor]], _Loaded] | None = None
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

    @property
    def is_closed(self) -> bool:
        return self.program.session.is_closed

    @property
    def checksums(self) -> Mapping[str, object]:
        """Of the weights in the last run. Frozen ones have none."""
        return self._held if self._marks is checksums else {}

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
            self._held = self._held | dict.fromkeys(stale)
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


class _Backward(NamedTuple):
    """The results that have a cotangent, and the arguments that want a gradient, by position."""

    seeded: tuple[int, ...]
    wanted: tuple[int, ...]


@dataclass(eq=False)
class _Instance:
    """One module's use of a graph: its names for the tensors, by position, and its programs.

    `shard` and `modules` come from the caller, who is no longer on the stack in a backward pass.
    A call saves activations for a backward pass like the last one, so inference saves none.
    """

    names: Mapping[int, Sequence[str]]
    programs: dict[tuple[Hashable, _Backward | None], _Loaded] = field(default_factory=dict)
    is_dynamic: bool = True
    shard: Shard | None = None
    modules: Sequence[str] = ()
    last_backward: _Backward | None = None

    def weights(self, args: Sequence[Any], positions: Sequence[int]) -> dict[str, Tensor]:
        return {self.names[n][0]: args[n] for n in positions}


class _Call(NamedTuple):
    """A forward pass. If it has saved activations, `loaded` ran it, and they are for `backward`."""

    instance: _Instance
    key: Tensor
    backward: _Backward | None
    loaded: _Loaded | None
    is_dynamic: bool
    checksums: Mapping[str, object]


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
        captured, count = self._captured, len(self._captured.results.computed)
        if not count:
            return [], None, ()
        with self._lock:
            instance = self._instance(args)
            call, targets, results = self._run(instance, args, None, instance.last_backward)
        changing = {*captured.results.written, *targets}
        kept = [
            x.clone() if n in changing or (isinstance(x, Tensor) and x.is_inference()) else x
            for n, x in enumerate(args if captured.results.has_gradient else ())
        ]
        for n, value in zip(targets, results[count:], strict=False):
            args[n].copy_(value)
        saved = results[count + len(targets) :]
        return results[:count], partial(self._backward, call, len(args)), [*kept, *saved]

    def _run(
        self,
        instance: _Instance,
        args: Sequence[Any],
        key: Tensor | None,
        backward: _Backward | None,
    ) -> tuple[_Call, Sequence[int], Sequence[Tensor]]:
        """The forward pass, with its program's `targets` and results. It may draw the key."""
        loaded, is_dynamic = self._program(instance, args, backward)
        if key is None:
            key = torch.randint(2**62, (), device="cpu") if loaded.is_random else _NO_KEY
        inputs = [*self._captured.inputs(args, is_dynamic), *[key] * loaded.takes_key]
        results = loaded.run(instance.weights(args, self._captured.weights), inputs)
        call = _Call(
            instance, key, backward, loaded if backward else None, is_dynamic, loaded.checksums
        )
        return call, loaded.targets, results

    def _backward(
        self,
        call: _Call,
        count: int,
        kept: Sequence[Any],
        cotangents: Mapping[int, Tensor],
        wanted: Sequence[int],
    ) -> dict[int, Tensor]:
        """If the call has saved nothing for these cotangents, it runs again first, from its key."""
        captured, instance, args, saved = self._captured, call.instance, kept[:count], kept[count:]
        backward, before = _Backward(tuple(cotangents), tuple(wanted)), call.checksums
        with self._lock:
            if call.backward != backward or not call.loaded or call.loaded.is_closed:
                call, targets, results = self._run(instance, args, call.key, backward)
                saved = results[len(captured.results.computed) + len(targets) :]
                instance.programs = {k: each for k, each in instance.programs.items() if k[1]}
            instance.last_backward = backward
            inputs = captured.inputs(args, call.is_dynamic)
            inputs += [call.key, *cotangents.values(), *saved]
            weights = instance.weights(args, captured.weights)
            assert call.loaded and call.loaded.backward
            loaded = call.loaded.backward(inputs, weights)
            gradients = loaded.run(weights, inputs)
            # Autograd sees no write through `.data`, and the backward pass repeats work on weights.
            for name in (name for name in before if before[name] != loaded.checksums[name]):
                raise ExecutionError(
                    f'"{name}" has changed between the forward pass and its backward pass; '
                    "change it before the one or after the other"
                )
            return dict(zip(loaded.targets, gradients, strict=True))

    def _program(
        self, instance: _Instance, args: Sequence[Any], backward: _Backward | None
    ) -> tuple[_Loaded, bool]:
        """For the forward pass, and whether it takes sizes that vary."""
        captured, load = self._captured, partial(self._loaded, instance, args, backward)
        if captured.is_dynamic and instance.is_dynamic:
            inputs = captured.inputs(args, is_dynamic=True)
            try:
                loaded = load(is_dynamic=True)
            except ModelError as error:
                loaded = load(is_dynamic=False)
                instance.is_dynamic = False
                warnings.warn(f"a graph is compiled for each size: {error}", stacklevel=2)
            if instance.is_dynamic and loaded.takes([*inputs, *[_NO_KEY] * loaded.takes_key]):
                return loaded, True
        return load(is_dynamic=False), False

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
        key = self._captured.compiled_in(args, is_dynamic), backward
        kept = instance.programs
        # A dict keeps its order, so inserting again makes the first entry the least recent.
        loaded = kept.pop(key, None)
        if loaded is None or loaded.is_closed:
            if len(kept) >= KEPT_PROGRAMS:
                del kept[next(iter(kept))]
            with torch.inference_mode(False), torch.no_grad():
                loaded = self._compile(instance, args, backward, is_dynamic)
        kept[key] = loaded
        return loaded

    def _compile(
        self, instance: _Instance, args: Sequence[Any], backward: _Backward | None, is_dynamic: bool
    ) -> _Loaded:
        captured, options = self._captured, self._options()
        load = partial(captured.imported, args, instance.names, is_dynamic)
        weights = instance.weights(args, captured.weights)
        try:
            imported, names = load(training=backward is not None)
        except ModelError:
            # It may have dropout, or a norm that tracks its statistics.
            if backward or not captured.results.has_gradient:
                raise
            imported, names = load(training=True)
        own = {each.name for each in parameters(entry_function(imported.module))}
        inputs = [*(each.detach() for each in captured.inputs(args, is_dynamic)), _NO_KEY]
        positions = {name: n for n, name in names.items()}
        if backward is None:
            caller = Caller.here()
            is_whole = caller.is_first and not captured.ends_in_break
            instance.shard = options.shard_for({*own, *imported.aliases}, caller, is_whole)
            elsewhere = [name for tied in caller.tensors.values() for name in tied]
            instance.modules = [*(path for path, _ in caller.modules), *elsewhere]
            is_part = bool(options.shard and caller.is_compiled and not is_whole)
            model = forward_model(imported, inputs) if KEY in own else imported
            loaded = _load(options, instance.modules, model, instance.shard, weights, is_part)
        else:
            wrt = [names[n] for n in backward.wanted if n in names]
            passes = split_passes(imported, inputs, backward.seeded, wrt)
            count = len(captured.results.computed) + len(imported.written)
            shard = for_results(instance.shard, count)
            loaded = _load(options, instance.modules, passes.forward, shard, weights)
            placements = loaded.program.report.placements
            saved = {name: placements[f"output.{n}"] for n, name in enumerate(passes.saved, count)}
            shard = with_inputs(for_results(shard, 0), saved)
            loaded.backward = _LaterBackward(
                partial(_load, options, instance.modules, shard=shard),
                passes.backward,
                [positions[name] for name in passes.gradients],
            )
        loaded.targets = [positions[name] for name in imported.written]
        return loaded


@dataclass
class _LaterBackward:
    """Compiles a backward program at its first call, which has examples of its inputs."""

    load: Callable[..., _Loaded]
    model: Callable[[Sequence[Tensor]], Imported]
    targets: Sequence[int]
    loaded: _Loaded | None = None

    def __call__(self, inputs: Sequence[Tensor], weights: Mapping[str, Tensor]) -> _Loaded:
        if self.loaded is None or self.loaded.is_closed:
            examples = [torch.empty((), dtype=x.dtype).expand(x.shape) for x in inputs]
            self.loaded = self.load(model=self.model(examples), weights=weights)
            self.loaded.targets = self.targets
        return self.loaded


def _load(
    options: TorchOptions,
    modules: Sequence[str],
    model: Imported,
    shard: Shard | None,
    weights: Mapping[str, Tensor],
    is_part: bool = True,
) -> _Loaded:
    """That only a part of the model has nothing to shard is no cause for a warning."""
    own = {each.name: each.value for each in parameters(entry_function(model.module))}
    added = (name for name in own if name == KEY or name.startswith("cotangent."))
    scalars = {name: "R" for name in added if not spec_of(own[name]).shape}
    current = {name: weights.get(name, x) for name, x in model.weights.items()}
    workers = options.workers()
    with warnings.catch_warnings():
        if is_part:
            warnings.filterwarnings("ignore", "nothing is sharded")
        program = compile(
            replace(
                model,
                modules=modules,
                weights=current,
            ),
            mesh=options.mesh,
            shard=with_inputs(shard, scalars),
            precision=options.precision,
            target=options.target,
            session=workers,
            tune=options.tune,
        )
    loaded = _Loaded(program, workers, weights, options.frozen)
    loaded.takes_key = KEY in own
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
