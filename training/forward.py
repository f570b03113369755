"""From a PyTorch model and its optimiser to the forward function that the step is built around.

That function has no state. It gives the loss, the number of faults in the batch, and the new
values of the buffers that the model updates. Its precision is settled, so that the backward pass
takes its types from it, as it does under `torch.autocast`.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Any

import torch
from torch import nn
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from meshloom.core.convention import Convention
from meshloom.core.dtypes import DType
from meshloom.core.errors import CompileError, ModelError
from meshloom.core.precision import OWN, Precision
from meshloom.core.sizes import format_shape, product
from meshloom.dialects import plugins
from meshloom.dialects.relax.function import entry_function, parameters, return_op
from meshloom.dialects.relax.marks import NARROWED
from meshloom.dialects.relax.operator import build, producer
from meshloom.dialects.relax.types import TensorType, spec_of
from meshloom.dialects.syntax import Spec
from meshloom.driver.importing import Dynamic
from meshloom.driver.marking import note_weights
from meshloom.driver.weights import find_weights, meta_weights
from meshloom.frontends.graph import Value
from meshloom.frontends.imported import Imported
from meshloom.frontends.pytorch import import_torch
from meshloom.passes.check_indices import index_bounds
from meshloom.passes.precision.classify import classify
from meshloom.passes.precision.convert import convert
from meshloom.passes.simplify.canonicalize import Canonicalize
from meshloom.runtime.arrays import Array, to_numpy
from meshloom.runtime.collector import collector_paused
from meshloom.runtime.weights.checkpoint import ArrayWeights, Weights, combine
from meshloom.training.editing import Ending
from meshloom.training.optimizers import Group, Method, kind_of, moment_name
from meshloom.training.run import Entry, Setup


@dataclass(frozen=True)
class Forward:
    """`values` has the weights, and the moments that the optimiser already has. It is nothing for
    a model on the meta device. `steps` are those that each group has taken.
    """

    imported: Imported
    setup: Setup
    values: Weights | None
    steps: tuple[int, ...]


@collector_paused()
def import_forward(
    model: Any,
    inputs: Any,
    dynamic: Dynamic | None,
    optimizer: Any,
    precision: Precision,
    weights: Any,
) -> Forward:
    if not isinstance(model, nn.Module):
        raise ModelError(f"cannot train a {type(model).__name__}: expected an nn.Module")
    kind, paths = kind_of(optimizer), _paths(model)
    for option in ("weights", "calibrate", "results"):
        if getattr(precision, option):
            raise CompileError(f"precision: {option}= is not supported in training")
    methods = [Method.of(kind, options) for options in optimizer.param_groups]
    trained = [_trained(options["params"], paths) for options in optimizer.param_groups]
    plugins.import_ops()
    imported = import_torch(model, inputs, dynamic, training=True)
    module, aliases = imported.module, imported.aliases
    for alias, name in aliases.items():
        _refuse_sharing(model, alias, name, trained)
    named = [{aliases.get(path, path): p for path, p in group.items()} for group in trained]
    groups = tuple(map(Group, methods, map(tuple, named)))
    steps, moments = _progress(optimizer, methods, named)
    values = None if weights is None and meta_weights(imported) else find_weights(imported, weights)
    _keep_loss(imported)
    _convert(imported, values, precision)
    _widen(module, {name for group in groups for name in group.parameters})
    _count_faults(module)
    types = (spec_of(value).dtype for op in module.walk() for value in _tensors(op.results))
    setup = Setup(
        kind,
        groups,
        tuple(p.name for p in parameters(entry_function(module)) if p.role == "weight"),
        tuple(imported.written),
        _entries(model, paths, aliases),
        scales_loss=DType.F16 in types,
    )
    imported = replace(imported, aliases={**_keywords(imported.convention), **aliases})
    return Forward(imported, setup, values and combine(values, ArrayWeights(moments)), steps)


def _keywords(convention: Convention) -> dict[str, str]:
    """So that `shard` can name `labels`, which a wrapper takes as `kwargs.labels`."""
    starts = [f"{p.name}." for p in convention.parameters if p.kind == "var_keyword"]
    return {n.removeprefix(s): n for s in starts for n in convention.inputs if n.startswith(s)}


def _tensors(values: Collection[SSAValue]) -> list[SSAValue]:
    return [value for value in values if isinstance(value.type, TensorType)]


def _paths(model: nn.Module) -> dict[int, str]:
    return {
        id(tensor): path for path, tensor in (*model.named_buffers(), *model.named_parameters())
    }


def _trained(given: Collection[torch.Tensor], paths: Mapping[int, str]) -> dict[str, torch.Tensor]:
    for parameter in given:
        if id(parameter) not in paths:
            raise ModelError(
                f"optimizer: its parameter of shape {format_shape(parameter.shape)} is not the "
                "model's; make the optimiser from model.parameters()"
            )
    found = {paths[id(each)]: each for each in given if each.requires_grad}
    if len(found) < sum(each.requires_grad for each in given):
        raise ModelError("optimizer: a group lists a parameter twice; list a tied one once")
    return found


def _refuse_sharing(
    model: nn.Module, alias: str, name: str, trained: Collection[Mapping[str, torch.Tensor]]
) -> None:
    """Two parameters on one memory are one weight here, but have a gradient each in PyTorch."""
    if any(path in group for path in (alias, name) for group in trained):
        tensors = model.state_dict(keep_vars=True)
        if tensors.get(alias) is not tensors.get(name):
            raise ModelError(
                f'"{alias}" and "{name}" share memory, but are not one parameter; '
                "tie them by assigning the parameter itself, or clone one"
            )


def _progress(
    optimizer: Any, methods: list[Method], named: list[dict[str, torch.Tensor]]
) -> tuple[tuple[int, ...], dict[str, Array]]:
    """What an optimiser that has already stepped holds. SGD only says whether it has."""
    steps, moments = [], dict[str, Array]()
    for number, (method, group) in enumerate(zip(methods, named, strict=True)):
        states = {name: state for name, p in group.items() if (state := optimizer.state.get(p))}
        counts = {int(state.get("step", 1)) for state in states.values()}
        if len(counts) > 1:
            raise ModelError(
                f"optimizer: the parameters of group {number} have taken from {min(counts)} to "
                f"{max(counts)} steps; put those that differ in a group of their own"
            )
        steps.append(max(counts, default=0))
        for name, state in states.items():
            held = (moment for moment in method.moments if moment in state)
            moments |= {moment_name(name, moment): to_numpy(state[moment]) for moment in held}
    return tuple(steps), moments


def _entries(
    model: nn.Module, paths: Mapping[int, str], aliases: Mapping[str, str]
) -> dict[str, Entry]:
    entries = {}
    for key, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) not in paths:
            raise ModelError(f'"{key}" of the model\'s state_dict is no parameter or buffer')
        dtype, path = DType.named(str(tensor.dtype)), paths[id(tensor)]
        assert dtype is not None
        entries[key] = Entry(aliases.get(path, path), dtype)
    return entries


def _keep_loss(imported: Imported) -> None:
    """Drops the model's other results, and with them the ops that only they need."""
    graph = Ending(imported.module, "loss")
    values = [Value(graph, each) for each in return_op(graph.function).operands]
    split = len(values) - len(imported.written)
    loss = imported.unflatten(values[:split])
    if isinstance(loss, Mapping):
        loss = loss.get("loss")
    elif hasattr(loss, "loss"):
        loss = loss.loss
    elif isinstance(loss, tuple | list) and loss:
        loss = loss[0]
    if not isinstance(loss, Value):
        raise ModelError(
            "the model gives no loss: forward must return it, or a result with `.loss`\n"
            "  a transformers model does so if the inputs have `labels`"
        )
    if product(loss.shape) != 1 or not loss.dtype.is_float:
        raise ModelError(
            f"the loss must be one float, but forward gives <{spec_of(loss.ssa)}>\n"
            "  wrap the model in a module whose forward takes the targets too, and returns the loss"
        )
    graph.give([each.ssa for each in (loss.reshape(()), *values[split:])])


def _convert(imported: Imported, values: Weights | None, precision: Precision) -> None:
    """An overflow of f16 is no error here: it shows in the gradients, and the step is skipped."""
    module = imported.module
    if precision != OWN:
        if values is not None:
            note_weights(module, values, precision)
        classify(module, precision, imported.modules, imported.aliases)
    Canonicalize().apply(Context(), module)
    if precision != OWN:
        convert(module, precision.without_rules)
        Canonicalize().apply(Context(), module)
    for op in module.walk():
        op.attributes.pop(NARROWED, None)


def _widen(module: ModuleOp, trained: Collection[str]) -> None:
    """Gives each 16-bit parameter a master copy in f32."""
    graph = Ending(module, "")
    for parameter in parameters(graph.function):
        shape, dtype = spec_of(parameter.value)
        if parameter.name not in trained or not dtype.is_narrow:
            continue
        master = Rewriter.replace_value_with_new_type(
            parameter.value, TensorType(Spec(shape, DType.F32))
        )
        if uses := list(master.uses):
            cast = build("cast", master, dtype=dtype)
            first = next(op for op in graph.function.body.block.ops if master in op.operands)
            Rewriter.insert_op(cast, InsertPoint.before(first))
            cast.location = first.location
        for use in uses:
            if not (use.operation.results and producer(use.operation.results[0], "cast")):
                use.operation.operands[use.index] = cast.result
    graph.give(list(return_op(graph.function).operands))


def _count_faults(module: ModuleOp) -> None:
    """An index outside its table and a division by zero are errors, but they are raised after the
    call. So the step counts them itself, and changes nothing if there is any.
    """
    graph = Ending(module, "faults")
    found = []
    for value, length in index_bounds(graph.function).items():
        if value not in graph.function.body.block.args:
            index = Value(graph, value).cast(DType.I64)
            found.append((index < 0) | (index >= length))
    for op in list(graph.function.body.block.ops):
        division = op.results and producer(op.results[0], "floor_divide")
        if division and not producer(division.inputs[1], "constant"):
            found.append(Value(graph, division.inputs[1]).equals(0))
    counts = [graph.total(each.cast(DType.F32)) for each in found]
    faults = reduce(add, counts) if counts else graph.tensor(0, DType.F32)
    loss, *written = return_op(graph.function).operands
    graph.give([loss, faults.ssa, *written])
