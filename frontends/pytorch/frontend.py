"""The steps from a PyTorch model to an `Imported`."""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import sympy  # type: ignore[import-untyped]
import torch
from torch import nn
from torch.export import ExportedProgram

from meshloom.core.convention import order_in_memory
from meshloom.core.errors import ModelError
from meshloom.dialects.verifier import verify
from meshloom.frontends.dynamic import Dynamic, named_dimensions
from meshloom.frontends.failures import reported
from meshloom.frontends.imported import Imported
from meshloom.frontends.pytorch.aliasing import layout_dependence, written_constants
from meshloom.frontends.pytorch.calling import (
    Outputs,
    by_full_names,
    call_of,
    convention_of,
    default_leaves,
    signature_of,
    torch_parts,
)
from meshloom.frontends.pytorch.decomposing import decomposed
from meshloom.frontends.pytorch.eager import Eager
from meshloom.frontends.pytorch.effects.autograd import refuse_hooks, with_autograd
from meshloom.frontends.pytorch.effects.reachable import Reachable
from meshloom.frontends.pytorch.effects.repeating import Call, check_repeatable
from meshloom.frontends.pytorch.effects.watching import Around, Effects
from meshloom.frontends.pytorch.exporting import Example
from meshloom.frontends.pytorch.guards import given_guards, recorded_decisions, shape_guards
from meshloom.frontends.pytorch.importer import import_graph
from meshloom.frontends.pytorch.loops.rolling import Loops
from meshloom.frontends.pytorch.mutation import Writes, not_a_buffer
from meshloom.frontends.pytorch.source import place
from meshloom.frontends.pytorch.symbols import Symbols, input_nodes
from meshloom.frontends.pytorch.weights import Weights

_TRACING = threading.RLock()


@contextmanager
def _one_at_a_time() -> Iterator[None]:
    """PyTorch traces through global state, and swaps a model's parameters while it does."""
    with _TRACING:
        yield


def _adapted(model: nn.Module) -> AbstractContextManager[None]:
    """Transformers is slow to import, and a model that uses it has imported it."""
    if "transformers.modeling_utils" not in sys.modules:
        return nullcontext()
    from meshloom.frontends.huggingface.stand_ins.adapting import exportable

    return exportable(model)


@_one_at_a_time()
def read_exported(path: Path) -> ExportedProgram:
    """What `torch.export.save` wrote. PyTorch may unpickle parts of it."""
    with reported(f"cannot read {path}"), path.open("rb") as file:
        return torch.export.load(file)


@_one_at_a_time()
def import_torch(
    model: nn.Module | ExportedProgram,
    inputs: Any = None,
    dynamic: Dynamic | None = None,
    *,
    rename: Callable[[str], str] = str,
    training: bool = False,
) -> Imported:
    """Imports a model, which it leaves unchanged.

    `inputs` are example arguments of `forward`: a tuple of them, a mapping of them by name, or a
    single one. An exported program brings its own.
    `dynamic` maps an input's name and a dimension to the name of a symbol.
    `rename` gives the IR's name for each path to a weight or a submodule.

    For `training`, the function has no state, and keeps what its gradient depends on. It takes a
    last input, the key for random ops. Its last results are the new values of `Imported.written`.
    """
    if not isinstance(model, nn.Module | ExportedProgram):
        raise ModelError(
            f"cannot compile a {type(model).__name__}: expected an nn.Module, an ExportedProgram, "
            "an ONNX model, a ModuleOp, or the path of an .onnx, .mlir or .pt2 file"
        )
    signature = signature_of(model)
    args, kwargs = call_of(inputs, signature)
    if isinstance(model, ExportedProgram):
        if inputs is None:
            args, kwargs = model.example_inputs or ((), {})
        given = _Trace(model, model, given_guards(model), Effects())
        return _imported(given, signature, (args, kwargs), dynamic or {}, rename)
    example, orders = Example(model, args, kwargs, dynamic or {}), dict[str, Sequence[int]]()
    loops = Loops(model, training)

    if training:
        refuse_hooks(model)

    def export(around: Around, is_checked: bool = False) -> ExportedProgram:
        around = with_autograd(around) if training else around
        return loops.export(partial(example.export, orders, training=training), around, is_checked)

    def traced() -> _Trace:
        with recorded_decisions() as decisions:
            program = export(partial((effects := Effects()).record, model), is_checked=True)
        for tensor, write in written_constants(program):
            raise not_a_buffer(Reachable({"": model}).name_of(tensor), place(write))
        return _Trace(model, program, decisions, effects, training)

    def for_strides(wanted: Mapping[str, Sequence[int]]) -> _Trace:
        orders.update(wanted)
        return traced()

    def attempt() -> Imported:
        trace = traced()
        imported = _imported(trace, signature, (args, kwargs), dynamic or {}, rename, for_strides)
        check_repeatable(model, trace.program, trace.effects, export, example.resized)
        return imported

    with _adapted(model):
        imported = loops.settled(attempt)
    paths = [rename(path) for path, _ in model.named_modules(remove_duplicate=False)]
    return replace(imported, modules=paths)


class _Trace(NamedTuple):
    model: nn.Module | ExportedProgram
    program: ExportedProgram
    decisions: Sequence[sympy.Basic]
    effects: Effects
    training: bool = False


def _imported(
    trace: _Trace,
    signature: inspect.Signature,
    call: Call,
    dynamic: Dynamic,
    rename: Callable[[str], str],
    for_strides: Callable[[Mapping[str, Sequence[int]]], _Trace] | None = None,
) -> Imported:
    """`for_strides` traces again, where the examples' order in memory turns out to matter."""
    model, program, decisions, effects, training = trace
    convention, defaults = convention_of(program, signature), default_leaves(signature)
    names = convention.inputs
    examples = dict(zip(names, convention.flatten(*call, torch_parts, defaults), strict=True))
    dependence = layout_dependence(program, effects.inspected)
    traced = [node.meta["val"] for node in input_nodes(program)]
    orders = {names[n]: _order(traced[n].stride()) for n in sorted(dependence.ordered)}
    wanted = {name: order_in_memory(examples[name], orders[name]) for name in orders}
    if for_strides and wanted != orders and None not in wanted.values():
        return _imported(for_strides(cast(Any, wanted)), signature, call, dynamic, rename)
    anchored = tuple(names[n] for n in sorted(dependence.anchored))
    convention = replace(convention, orders=orders, anchored=anchored)
    flatten = partial(convention.flatten, parts=torch_parts, defaults=defaults)
    flatten(*call)
    weights, program = Weights.of(program, rename), decomposed(program, functional=training)
    writes = Writes.of(program, in_place=not training)
    dimensions = named_dimensions(by_full_names(dynamic, signature), examples)
    conditions = [*decisions, *dependence.conditions, *shape_guards(program)]
    symbols = Symbols(program, names, dimensions, conditions)
    module = import_graph(program, symbols, names, weights.names, rename, writes, training)
    verify(module)
    return Imported(
        module,
        weights.values,
        weights.aliases,
        list(examples.values()),
        convention,
        flatten,
        Outputs.of(program).unflatten,
        defaults,
        unsaved=weights.unsaved,
        source=Eager(model, call, weights.names, flatten),
        written=[weights.names[path] for path in writes.replacements if training],
    )


def _order(strides: Sequence[Any]) -> tuple[int, ...]:
    example = [each if isinstance(each, int) else each.node.hint for each in strides]
    return tuple(sorted(range(len(strides)), key=lambda dim: -example[dim]))
