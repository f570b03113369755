"""A model that was imported for training, as a model that gives its gradients."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import StringAttr, UnitAttr

from meshloom.dialects.dist import TRAINING
from meshloom.dialects.relax.function import (
    entry_function,
    parameters,
    return_op,
    update_signature,
)
from meshloom.dialects.rewriting import rewrite_graphs
from meshloom.frontends.imported import Imported
from meshloom.frontends.ir import import_ir
from meshloom.passes.autodiff.differentiate import differentiate
from meshloom.passes.simplify.canonicalize import Canonicalize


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


def backward_model(
    imported: Imported, inputs: Sequence[Any], cotangents: Mapping[int, Any], wrt: Sequence[str]
) -> tuple[Imported, list[str]]:
    """It takes the inputs of `@main`, and then a cotangent for each result whose position is in
    `cotangents`, which has examples of them. It runs the forward pass again, and gives a gradient
    for each argument in the list: those of `wrt` on which these results depend.
    """
    module = imported.module.clone()
    Canonicalize().apply(Context(), module)
    module.attributes[TRAINING] = UnitAttr()
    function = entry_function(module)
    block, returned, arguments = function.body.block, return_op(function), parameters(function)
    attributes, seeds = [each.attributes for each in arguments], []
    for position in cotangents:
        result = returned.operands[position]
        seeds.append((result, block.insert_arg(result.type, len(block.args))))
        attributes.append({"relax.input": StringAttr(f"cotangent.{position}")})
    update_signature(function, attributes)
    values = {each.name: each.value for each in arguments}
    found = zip(wrt, differentiate(module, seeds, [values[name] for name in wrt]), strict=True)
    gradients = {name: gradient for name, gradient in found if gradient}
    returned.operands = list(gradients.values())
    update_signature(function, results=[{} for _ in gradients])
    examples = [*inputs, *cotangents.values()]
    return _flat(replace(imported, module=module), examples), list(gradients)
