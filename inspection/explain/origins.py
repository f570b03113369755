"""Where each placement came from: the user, the planner, or which other tensor."""

from collections.abc import Iterator, Mapping

from xdsl.dialects import func
from xdsl.ir import BlockArgument, Operation, SSAValue

from meshloom.core.placement import R, format_placement
from meshloom.dialects.dist import GLOBAL, AnnotateOp, DistTensorType, ReshardOp, layout_of
from meshloom.dialects.local_call import stated_types
from meshloom.dialects.relax.function import (
    CHECK,
    parameters,
    result_attributes,
    return_op,
    unannotated,
)
from meshloom.driver.reference.sites import module_of, name_of
from meshloom.inspection.explain.facts import Name, Origin

Anchors = dict[tuple[Operation, int], Name]
"""Operands that an annotation places, each with what to call that annotation."""


def result_names(function: func.FuncOp) -> list[Name]:
    count = sum(CHECK not in attributes for attributes in result_attributes(function))
    return [Name("output" + f".{n}" * (count > 1)) for n in range(count)]


def stated(function: func.FuncOp) -> dict[str, str]:
    """The arguments and results that the function places itself, with what it writes for them."""

    def written(kind: object, annotation: object) -> Iterator[str]:
        if isinstance(kind, DistTensorType):
            yield str(kind.layout)
        elif isinstance(annotation, AnnotateOp):
            yield format_placement(annotation.sharding.data.placement)

    arguments = (
        (p.name, p.attributes.get(GLOBAL, p.value.type), p.value.get_user_of_unique_use())
        for p in parameters(function)
    )
    returned = zip(function.function_type.outputs, result_attributes(function), strict=True)
    results = zip(
        result_names(function),
        (attributes.get(GLOBAL, kind) for kind, attributes in returned),
        (value.owner for value in return_op(function).operands),
        strict=False,
    )
    return {name: text for name, *how in (*arguments, *results) for text in written(*how)}


def anchors(function: func.FuncOp) -> Anchors:
    """Propagation drops the annotations, but keeps the ops that read them."""
    found: Anchors = {}
    results = dict(enumerate(result_names(function)))
    for op in function.body.block.ops:
        if stated_types(op):
            found |= {(op, n): Name(name_of(op)) for n in range(len(op.operands))}
        if not isinstance(op, AnnotateOp):
            continue
        value = unannotated(op.source)
        if isinstance(value, BlockArgument) and value.has_one_use():
            continue
        at = module_of(value.owner if isinstance(value.owner, Operation) else op)
        for use in op.result.uses:
            result = results.get(use.index) if isinstance(use.operation, func.ReturnOp) else None
            found[use.operation, use.index] = result or Name(f"the annotation of {at}")
    return found


def _nearest(
    function: func.FuncOp, seeds: Mapping[SSAValue, Name], axis: int
) -> dict[SSAValue, Name]:
    """For each value that the axis divides, the nearest seed that divided values lead to.

    As in inference, an op follows its operands first, and else what its consumers want.
    """

    def is_divided(value: SSAValue) -> bool:
        return layout_of(value).placement[axis] != R

    found = {value: (0, name) for value, name in seeds.items() if is_divided(value)}
    ops = [op for op in function.body.block.ops if op.results]
    sweeps = [(op, op.results) for op in ops] + [(op, op.operands) for op in reversed(ops)]
    count = -1
    while count != (count := len(found)):
        for op, values in sweeps:
            if known := [found[v] for v in (*op.operands, *op.results) if v in found]:
                distance, name = min(known, key=lambda each: each[0])
                for value in filter(is_divided, values):
                    found.setdefault(value, (distance + 1, name))
    return {value: name for value, (_, name) in found.items()}


def inferred(function: func.FuncOp, placed: Mapping[str, str], pins: Anchors) -> dict[str, Origin]:
    """After propagation: the origins of the arguments that it divided, beyond those `placed`."""
    arguments = {p.name: p.value for p in parameters(function)}
    seeds = {op.operands[n]: name for (op, n), name in pins.items() if op.parent}
    for op in function.body.block.ops:
        if stated_types(op) and not isinstance(op, ReshardOp):
            seeds |= dict.fromkeys(op.results, Name(name_of(op)))
    seeds |= {value: Name(name) for name, value in arguments.items() if name in placed}
    rest = {name: v for name, v in arguments.items() if name not in placed}
    divided = {name: v for name, v in rest.items() if set(layout_of(v).placement) != {R}}
    axes = next((layout_of(value).mesh.axes for value in divided.values()), ())
    nearest = {name: _nearest(function, seeds, axis) for axis, name in enumerate(axes)}
    return {
        name: Origin("inferred", "", tuple((a, n[value]) for a, n in nearest.items() if value in n))
        for name, value in divided.items()
    }
