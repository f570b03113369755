"""Exporting each distinct layer once. A layer that repeats another gets a copy of its ops."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from inspect import signature
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from xdsl.dialects import func
from xdsl.dialects.builtin import NameLoc, NoneAttr, StringAttr
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from meshloom.core.errors import InternalError
from meshloom.core.naming import Namer
from meshloom.dialects.relax.function import parameters, update_signature
from meshloom.dialects.relax.types import spec_of, tensor_type
from meshloom.dialects.syntax import Spec
from meshloom.frontends.graph import Value
from meshloom.frontends.pytorch.symbols import element_type
from meshloom.frontends.pytorch.table import Call, Rule, add_rule

_MARK = "<mark>"


@contextmanager
def skipping(
    model: nn.Module, repeats: Mapping[str, str], finish: Callable[[str], None]
) -> Iterator[None]:
    """Each key of `repeats` is the path of a layer that does what an earlier one does. In a trace
    it leaves only a mark, and that earlier layer is between two. `finish` takes that layer's path,
    and adds to it.
    """

    def skipped(path: str, hidden: Tensor, *_: object, **__: object) -> Tensor:
        marked: Tensor = _mark(hidden, f"for {path}")
        return marked

    def traced(path: str, forward: Any, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result = forward(_mark(hidden, f"from {path}"), *args, **kwargs)
        finish(path)
        marked: Tensor = _mark(result, f"to {path}")
        return marked

    with ExitStack() as undo:
        for path in dict.fromkeys([*repeats.values(), *repeats]):
            layer = model.get_submodule(path)
            own = (
                partial(skipped, path) if path in repeats else partial(traced, path, layer.forward)
            )
            undo.enter_context(patch.object(layer, "forward", own))
        yield


@contextmanager
def unlisted(model: nn.Module, repeats: Mapping[str, str]) -> Iterator[None]:
    """The repeats' own parameters are plain attributes meanwhile. Export takes a millisecond for
    each parameter, and looks at an attribute only if an op reads it.
    """
    holders = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    with ExitStack() as undo:
        for module in (each for path in repeats for each in model.get_submodule(path).modules()):
            listed = dict(module.named_parameters(recurse=False))
            own = {name: each.detach() for name, each in listed.items() if holders[id(each)] == 1}
            if own:
                undo.enter_context(patch.dict(module._parameters, dict.fromkeys(own)))
                undo.enter_context(patch.dict(vars(module), own))
        yield


def declare(function: func.FuncOp, weights: Mapping[str, Tensor]) -> None:
    """Adds arguments for those that it lacks, each after the weight before it."""
    block, arguments = function.body.block, parameters(function)
    found = {each.name: each.value for each in arguments}
    roles = {each.value: each.attributes for each in arguments}
    namer = Namer(value.name_hint or "" for value in found.values())
    position = sum(each.role == "input" for each in arguments)
    for name, weight in weights.items():
        if name not in found:
            dtype = element_type(weight.dtype, f'the weight "{name}"')
            found[name] = block.insert_arg(tensor_type(Spec(tuple(weight.shape), dtype)), position)
            found[name].name_hint = namer(name)
            roles[found[name]] = {"relax.weight": StringAttr(name)}
        position = max(position, found[name].index + 1)
    update_signature(function, [roles[value] for value in block.args])


def fill_in(
    function: func.FuncOp, repeats: Mapping[str, str], names: Mapping[str, Mapping[str, str]]
) -> None:
    """Replaces the marks. For each repeat, `names` maps the earlier layer's weights and state to
    its own, which are weights that nothing reads so far.
    """
    marks = {
        op.location.desc.data.removeprefix(_MARK): op
        for op in function.body.block.ops
        if isinstance(op.location, NameLoc) and op.location.desc.data.startswith(_MARK)
    }
    arguments = {each.name: each for each in parameters(function)}
    roles = {name: each.attributes for name, each in arguments.items()}
    for path, earlier in repeats.items():
        first, last, place = marks[f"from {earlier}"], marks[f"to {earlier}"], marks[f"for {path}"]
        values: dict[SSAValue, SSAValue] = {first.results[0]: place.operands[0]}
        for old, new in names[path].items():
            values[arguments[old].value] = arguments[new].value
            if spec_of(arguments[old].value) != spec_of(arguments[new].value):
                raise InternalError(f'"{new}" does not have the type of "{old}"')
            if arguments[old].role == "state":
                roles[new] = {"relax.state": StringAttr(new)}
        # What depends on none of these, such as a mask, serves both layers.
        for op in _between(first, last):
            if any(operand in values for operand in op.operands):
                copy = op.clone(values)
                copy.location = _moved(op.location, earlier, path)
                Rewriter.insert_op(copy, InsertPoint.before(place))
        for held in (arguments[name] for name in names[path]):
            updates = held.value.uses if held.role == "state" else ()
            if any(use.operation.results[0] not in values for use in updates):
                raise InternalError(f'"{held.name}" is updated outside its layer')
        place.operands = [values[last.operands[0]]]
    for op in marks.values():
        Rewriter.replace_op(op, [], [op.operands[0]])
    update_signature(function, list(roles.values()))


def _between(first: Operation, last: Operation) -> Iterator[Operation]:
    op = first.next_op
    while op is not None and op is not last:
        yield op
        op = op.next_op


def _moved(location: Any, old: str, new: str) -> Any:
    if not (isinstance(location, NameLoc) and f"{location.desc.data}.".startswith(f"{old}.")):
        return location
    return NameLoc(StringAttr(new + location.desc.data.removeprefix(old)), location.location)


@torch.library.custom_op("meshloom::mark", mutates_args=())
def _mark(x: Tensor, label: str) -> Tensor:
    return x.clone()


@_mark.register_fake
def _(x: Tensor, label: str) -> Tensor:
    return x.new_empty(x.shape)


def _import_mark(call: Call, x: Value, label: str) -> Value:
    call.graph.location = NameLoc(StringAttr(_MARK + label), NoneAttr())
    return call.graph.emit("reshape", x, shape=x.shape)


add_rule(_mark._opoverload, Rule(_import_mark, signature(_import_mark).parameters, frozenset()))
