"""A model that was imported for training, as a model that gives its gradients."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr, UnitAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from meshloom.dialects.dist import AUTO, TRAINING
from meshloom.dialects.relax.function import (
    entry_function,
    parameters,
    return_op,
    update_signature,
)
from meshloom.dialects.relax.marks import BACKWARD
from meshloom.dialects.relax.operator import is_named
from meshloom.dialects.rewriting import rewrite_graphs
from meshloom.frontends.imported import Imported
from meshloom.frontends.ir import import_ir
from meshloom.passes.autodiff.differentiate import differentiate
from meshloom.passes.simplify.canonicalize import Canonicalize

_VIEWS = "reshape", "transpose", "broadcast", "repeat"


def _flat(imported: Imported, examples: Sequence[Any]) -> Imported:
    rewrite_graphs(imported.module)
    plain = import_ir(imported.module, tuple(examples))
    calling = ("module", "examples", "convention", "flatten", "unflatten", "defaults", "source")
    return replace(imported, **{name: getattr(plain, name) for name in calling})


def forward_model(imported: Imported, inputs: Sequence[Any]) -> Imported:
    """It takes and gives the flat tensors of `@main`. `inputs` are examples of them."""
    imported = replace(imported, module=imported.module.clone())
    differentiate(imported.module, {}, [])
    return _flat(imported, inputs)


def _with_gradients(
    imported: Imported, seeded: Iterable[int], wrt: Sequence[str]
) -> tuple[ModuleOp, dict[str, SSAValue]]:
    """A copy that also takes a cotangent for each result at these positions, and the gradients of
    those arguments in `wrt` on which the results depend.
    """
    module = imported.module.clone()
    Canonicalize().apply(Context(), module)
    module.attributes[TRAINING] = UnitAttr()
    function = entry_function(module)
    values = {each.name: each.value for each in parameters(function)}
    results = {f"cotangent.{n}": return_op(function).operands[n] for n in seeded}
    seeds = list(zip(results.values(), _inputs_like(function, results), strict=True))
    found = zip(wrt, differentiate(module, seeds, [values[name] for name in wrt]), strict=True)
    return module, {name: gradient for name, gradient in found if gradient}


def _inputs_like(function: FuncOp, values: Mapping[str, SSAValue]) -> list[SSAValue]:
    """Adds one of each name."""
    block, attributes = function.body.block, [each.attributes for each in parameters(function)]
    added: list[SSAValue] = [block.insert_arg(x.type, len(block.args)) for x in values.values()]
    update_signature(function, attributes + [{"relax.input": StringAttr(n)} for n in values])
    return added


def _give(function: FuncOp, values: Iterable[SSAValue]) -> None:
    return_op(function).operands = list(values)
    update_signature(function, results=[{} for _ in return_op(function).operands])


def backward_model(
    imported: Imported, inputs: Sequence[Any], cotangents: Mapping[int, Any], wrt: Sequence[str]
) -> tuple[Imported, list[str]]:
    """It takes the inputs of `@main`, and then a cotangent for each result whose position is in
    `cotangents`, which has examples of them. It runs both passes, and gives a gradient for each
    argument in the list: those of `wrt` on which these results depend.
    """
    module, gradients = _with_gradients(imported, cotangents, wrt)
    _give(entry_function(module), gradients.values())
    examples = [*inputs, *cotangents.values()]
    return _flat(replace(imported, module=module), examples), list(gradients)


class Passes(NamedTuple):
    """`forward` gives the results of `@main`, and then the `saved` activations, which stay sharded
    as they are computed. `backward` takes examples of the inputs, the cotangents and those
    activations, and makes the model that gives the `gradients` from them.
    """

    forward: Imported
    backward: Callable[[Sequence[Any]], Imported]
    saved: list[str]
    gradients: list[str]


def split_passes(
    imported: Imported, inputs: Sequence[Any], seeded: Sequence[int], wrt: Sequence[str]
) -> Passes:
    """As `backward_model`, but as two models, of which the second repeats only views and work on
    weights.
    """
    module, gradients = _with_gradients(imported, seeded, wrt)
    function = entry_function(module)
    found = _activations(function, len(seeded), gradients.values())
    saved = {f"saved.{n}": value for n, value in enumerate(found)}
    count = len(results := return_op(function).operands)
    _give(function, [*results, *found])
    forward = module.clone()
    _give(function, gradients.values())
    for old, new in zip(found, _inputs_like(function, saved), strict=True):
        old.replace_all_uses_with(new)
    rewrite_graphs(forward)
    function = entry_function(forward)
    kept = [each.attributes for each in parameters(function)[: -len(seeded)]]
    for cotangent in reversed(function.body.block.args[len(kept) :]):
        function.body.block.erase_arg(cotangent)
    update_signature(function, kept, [*[{}] * count, *[{AUTO: UnitAttr()}] * len(saved)])
    first, second = (replace(imported, module=each) for each in (forward, module))
    return Passes(_flat(first, inputs), partial(_flat, second), list(saved), list(gradients))


def _activations(function: FuncOp, seeds: int, gradients: Iterable[SSAValue]) -> list[SSAValue]:
    """What the gradients need of the forward pass. The last arguments are so many cotangents."""
    arguments = parameters(function)[:-seeds]
    given: set[SSAValue] = {each.value for each in arguments if each.role == "input"}
    cotangents: set[SSAValue] = set(function.body.block.args[-seeds:])
    *ops, _ = function.body.block.ops
    for op in ops:
        for sources in given, cotangents:
            sources.update(() if sources.isdisjoint(op.operands) else op.results)
    needed, found = set(gradients), list[SSAValue]()
    for op in reversed(ops):
        if not (read := [value for value in op.results if value in needed]):
            continue
        is_view = any(is_named(op, name) for name in _VIEWS)
        if BACKWARD in op.attributes or is_view or read[0] in cotangents or read[0] not in given:
            needed.update(op.operands)
        else:
            found += read
    return found[::-1]
