"""Tracing a Python loop over time as one op, so that its length can be long or dynamic.

A first trace only notices such a loop, and starts again. In the function that has it, `range`,
`zip`, `enumerate` and `unbind` then give sequences of which a `for` statement sees one symbolic
item. A loop that turns out to be no recurrence is traced step by step, like any other.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from types import CodeType, FrameType
from typing import Any, TypeVar
from unittest.mock import patch

import torch
from torch import SymInt, Tensor, nn
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import is_fake
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from meshloom.core.errors import ModelError
from meshloom.frontends.composites.recurrence import LONG
from meshloom.frontends.failures import summary
from meshloom.frontends.pytorch.decomposing import decompositions
from meshloom.frontends.pytorch.effects.watching import Around
from meshloom.frontends.pytorch.failures import tracing
from meshloom.frontends.pytorch.guards import any_sizes
from meshloom.frontends.pytorch.importer import is_known
from meshloom.frontends.pytorch.loops.frames import (
    For,
    is_looping,
    is_passing,
    models_frame,
    starting,
)
from meshloom.frontends.pytorch.loops.items import Builtin, Items
from meshloom.frontends.pytorch.loops.layers import stand_in_for
from meshloom.frontends.pytorch.loops.recording import Recording
from meshloom.frontends.pytorch.loops.scans import STAND_INS, Recorder, in_training
from meshloom.frontends.pytorch.loops.script import Departure, Playback, Rolled, Script
from meshloom.frontends.pytorch.loops.steps import STEPS, Retrace, Site, Step, any_step, loop
from meshloom.frontends.pytorch.loops.tape import Tape
from meshloom.frontends.pytorch.mutation import is_write
from meshloom.frontends.pytorch.symbols import expression

T = TypeVar("T")

_INDEXING = Tensor.__getitem__, Tensor.select, torch.select
_UNBINDING = Tensor.unbind, torch.unbind


class _Finished(BaseException):
    """Leaves a run that was only a check, before anything keeps its effects."""


class Loops(TorchFunctionMode):
    """What the traces of one model have found out about its loops."""

    def __init__(self, model: nn.Module, training: bool) -> None:
        super().__init__()
        self._model, self._training = model, training
        self._watched: dict[CodeType, dict[str, Any]] = {}
        self._sites: dict[tuple[CodeType, int], Site] = {}
        self._reset()

    def _reset(self) -> None:
        self._steps: dict[str, Step] = {}
        self._recordings: list[Recording] = []
        self._indices: dict[tuple[FrameType, int], set[str]] = defaultdict(set)
        self._tape: Tape | None = None
        self._site: Site | None = None
        self._script, self._is_scripted = Script(), False
        self._playback: Playback | None = None

    @property
    def _is_stepping(self) -> bool:
        return bool(self._tape or (self._playback and self._playback.is_stepping))

    def settled(self, attempt: Callable[[], T]) -> T:
        """Repeats the attempt until each loop has a plan that works."""
        while True:
            try:
                return attempt()
            except Retrace:
                continue
            except ModelError as error:
                sites = (each for each in self._sites.values() if each.reason and each.is_dynamic)
                notes = [f"\n  the loop at {s.place} fixes its length: {s.reason}" for s in sites]
                if not notes:
                    raise
                raise ModelError(f"{error}{''.join(notes)}") from error

    def export(
        self, export: Callable[[Around], ExportedProgram], around: Around, is_checked: bool
    ) -> ExportedProgram:
        """Whatever fails after a loop was rolled may have failed because of that."""
        self._reset()
        try:
            program = export(partial(self._around, around, is_checked))
            if self._steps and any(map(is_fake, program.constants.values())):
                raise ModelError("a step keeps a tensor other than in a local variable")
            for name, step in self._steps.items():
                STEPS[name], self._site = step, step.site
                with tracing(), any_sizes():
                    step.trace(_is_plain, decompositions)
        except ModelError as error:
            if self._site is None:
                raise
            raise self._site.failed(str(error).removeprefix("cannot export the model: ")) from None
        return program

    def _around(
        self, around: Around, is_checked: bool, call: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        index: Callable[[SymInt], int] = SymInt.__index__

        def noticing(size: SymInt) -> int:
            if not expression(size).is_number and starting(frame := sys._getframe(1)):
                self._watch(frame)
            return index(size)

        with ExitStack() as undo:
            undo.enter_context(patch.object(SymInt, "__index__", noticing))
            for module, name, record in STAND_INS:
                plain = getattr(module, name)
                undo.enter_context(
                    patch.object(module, name, partial(self._scanning, record, plain))
                )
            own = {"range": self._range, "zip": self._zip, "enumerate": self._enumerate}
            for names in self._watched.values():
                for name in own.keys() - names.keys():
                    names[name] = Builtin(name, own[name])
                    undo.callback(names.pop, name)
            undo.callback(self._stop_recording)
            undo.enter_context(self)
            is_scripted = is_checked and self._watched
            results = around(partial(self._scripted, call) if is_scripted else call, args, kwargs)
            if self._tape:
                raise ModelError("it is left early")
            for each in self._recordings:
                if any(tensor._version != version for tensor, version in each.guarded):
                    raise each.site.failed("memory that its results share is written later", False)
            if is_scripted and self._script.loops:
                self._check(partial(around, partial(self._scripted, call), args, kwargs))
        return results

    def _scripted(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._is_scripted = True
        try:
            results = call(*args, **kwargs)
        finally:
            self._is_scripted = False
        (self._playback or self._script).end([*pytree.tree_leaves(results), *self._model.buffers()])
        if self._playback:
            raise _Finished
        return results

    def _check(self, run: Callable[[], object]) -> None:
        """What follows a dynamic loop may depend on its having had no step, or a single one. Calls
        with such a length are then refused.
        """
        sites = [each.site for each in self._script.loops]
        for most in (None, 0, 1) if any(site.is_dynamic for site in sites) else (None,):
            while reason := self._departure(run, playback := Playback(self._script, most)):
                short = [s for s in playback.sites if s.is_dynamic and s.least <= (most or 0)]
                if most is None or not short:
                    raise (playback.sites or sites)[-1].failed(reason)
                short[-1].least = most + 1

    def _departure(self, run: Callable[[], object], playback: Playback) -> str | None:
        mode = detect_fake_mode()
        assert mode and mode.shape_env
        self._playback = playback
        try:
            with disable_proxy_modes_tracing(), mode.shape_env.suppress_guards():
                run()
        except Departure as place:
            return f"with the loop written out, the model does something else at {place}"
        except Exception as error:
            return f"with the loop written out, the model fails: {summary(error)}"
        except _Finished:
            pass
        finally:
            self._playback = None
        return None

    def _stop_recording(self) -> None:
        for recording in self._recordings:
            recording.undo.close()

    def _watch(self, frame: FrameType) -> None:
        if not is_passing(frame) and frame.f_code not in self._watched:
            self._watched[frame.f_code] = frame.f_globals
            raise Retrace

    def _is_long(self, length: int | SymInt) -> bool:
        size = expression(length)
        return not size.is_number or size >= LONG

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        return self._call(function, (args, kwargs), partial(self._traced, function, args, kwargs))

    def _call(self, function: object, arguments: Any, make: Callable[[], Any]) -> Any:
        if self._is_scripted:
            return (self._playback or self._script).call(function, arguments, make)
        return make()

    def _traced(self, function: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        if self._tape:
            return self._tape.record(function, args, kwargs)
        if stand_in := stand_in_for(function, args):
            return stand_in(*args)
        if function in _UNBINDING and (items := self._slices(*args, **kwargs)) is not None:
            return items
        if function in _INDEXING and not isinstance(args[0], nn.Parameter):
            self._count(args[1:])
        return function(*args, **kwargs)

    def _count(self, index: object) -> None:
        """Notices a line in a loop that indexes with many different integers."""
        if is_looping(frame := models_frame()):
            numbers = [each for each in pytree.tree_leaves(index) if isinstance(each, int | slice)]
            (seen := self._indices[frame, frame.f_lasti]).add(repr(numbers))
            if len(seen) >= LONG - 1:
                self._watch(frame)

    def _slices(self, input: Tensor, dim: int = 0) -> Items | None:
        if not (input.ndim and self._is_long(length := input.shape[dim])):
            return None
        if not starting(frame := models_frame()):
            return None
        self._watch(frame)
        if not self._may_roll(length):
            return None

        def plain() -> list[Tensor]:
            return [input.select(dim, position) for position in range(length)]

        return Items(self._iterate, length, partial(input.select, dim), plain)

    def _is_wanted(self) -> bool:
        frame = models_frame()
        return not self._is_stepping and frame.f_code in self._watched and bool(starting(frame))

    def _may_roll(self, length: int | SymInt) -> bool:
        """If so, its loop is to blame from now on."""
        site = self._site_at(models_frame(), length)
        self._site = self._site if site.reason else site
        return not site.reason

    def _range(self, *bounds: Any) -> Any:
        start, stop, stride = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
        is_plain = all(isinstance(each, int | SymInt) for each in bounds) and type(stride) is int
        if not (is_plain and stride and self._is_wanted()):
            return range(*bounds)
        gap = abs(stride)
        length = ((stop - start) * (gap // stride) + gap - 1) // gap
        least = start if stride > 0 else start - gap * (length - 1)
        if not (self._is_long(length) and self._may_roll(length)):
            return range(*bounds)

        def item(position: Any) -> Any:
            number = least + gap * position
            return self._playback.value(number) if self._playback else number

        return Items(self._iterate, length, item, partial(range, *bounds), stride < 0)

    def _zip(self, *sequences: Any, strict: bool = False) -> Any:
        plain = partial(zip, *sequences, strict=strict)
        if not (sequences and self._is_wanted()):
            return plain()
        found: list[Any] = [self._slices(x) if isinstance(x, Tensor) else x for x in sequences]
        if not all(isinstance(each, Items) and each.length == found[0].length for each in found):
            return plain()
        first: Items = found[0]

        def item(position: Any) -> tuple[Any, ...]:
            return tuple(each.at(position, first.is_reversed) for each in found)

        return Items(self._iterate, first.length, item, plain, first.is_reversed)

    def _enumerate(self, iterable: Any, start: int = 0) -> Any:
        is_tensor = isinstance(iterable, Tensor) and self._is_wanted()
        if not isinstance(found := self._slices(iterable) if is_tensor else iterable, Items):
            return enumerate(iterable, start)
        return self._zip(self._range(start, start + found.length), found)

    def _site_at(self, frame: FrameType, length: int | SymInt) -> Site:
        place = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        offset = statement.body.start if (statement := starting(frame)) else frame.f_lasti
        site = self._sites.setdefault((frame.f_code, offset), Site(place))
        site.is_dynamic |= not expression(length).is_number
        return site

    def _iterate(self, items: Items, frame: FrameType, statement: For) -> Iterator[Any]:
        site = self._site_at(frame, items.length)
        if site.reason or self._is_stepping:
            return iter(items.plain())
        return self._once(items, frame, statement, site)

    def _once(self, items: Items, frame: FrameType, statement: For, site: Site) -> Iterator[Any]:
        length, first = items.length, 0
        if site.is_peeled:
            self._site = site
            yield items.item(length - 1 if items.is_reversed else 0)
            length, first = length - 1, 0 if items.is_reversed else 1
        if self._playback:
            for position in self._playback.steps(site, length, items.is_reversed):
                yield items.item(first + position)
            return
        with self._script.paused(), self._differentiating(True):
            self._site, rolled = site, Rolled(site, any_step(length), len(self._script.calls))
            self._recordings.append(
                recording := Recording(frame, statement, rolled, self._training)
            )
            recording.start()
        self._tape = recording.tape
        yield items.item(first + rolled.index)
        self._tape, rolled.end = None, len(self._script.calls)
        with self._script.paused(), self._differentiating(True):
            recording.finish(items.is_reversed, partial(self._run, length))
        self._script.loops.append(rolled)

    def _differentiating(self, is_on: bool) -> AbstractContextManager[object]:
        """A step's own ops say where its gradients stop, whatever the grad mode is around it."""
        return torch.set_grad_enabled(is_on) if self._training else nullcontext()

    def _run(self, length: Any, step: Step, operands: list[Tensor]) -> list[Tensor]:
        details = step.site.place, step.following, step.results, len(step.last), step.is_reversed
        name = step.tape.close(step.index, *details)
        self._steps.setdefault(name, step)
        outflow = *step.following, *step.results
        stacks = len(step.results) if step.index is None else len(step.stacked)
        like = [step.tape.values[slot] for slot in step.results]
        count = torch.sym_max(length, 0)  # type: ignore[no-untyped-call]
        rows = [()] * (len(like) - stacks) + [(count,)] * stacks
        shapes = ((*row, *x.shape) for row, x in zip(rows, like, strict=True))
        pairs = zip(shapes, like, strict=True)
        like = [torch.empty(shape, dtype=x.dtype, device=x.device) for shape, x in pairs]
        with self._differentiating(any(step.tape.values[n].requires_grad for n in outflow)):
            return list(loop(name, length, operands, like))

    def _scanning(
        self, record: Callable[..., Any], plain: Callable[..., Any], *args: Any, **options: Any
    ) -> Any:
        """Records the function of one of PyTorch's scans, unless that has failed before."""
        site = self._site_at(models_frame(), args[-1][0].shape[0])
        if site.reason or self._is_stepping:
            return (in_training(record, plain) if self._training else plain)(*args, **options)
        self._site, tape = site, Tape()

        def on_tape(function: Callable[[], Any]) -> Any:
            self._tape = tape
            results, self._tape = function(), None
            if tape.written:
                raise ModelError("its function writes in place")
            return results

        return self._call(
            record, args, partial(record, Recorder(site, tape, on_tape, self._run), *args)
        )


def _is_plain(body: GraphModule) -> bool:
    """Refuses random numbers, for which each step would need a key of its own."""
    for node in body.graph.nodes:
        is_off = node.target is torch.ops.aten.dropout.default and not node.args[2]
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) and not is_off:
            raise ModelError("a step may draw random numbers")
    return all(is_known(node) and not is_write(node) for node in body.graph.nodes)
