"""Each op's precision rule, from its class, the user's marks and the analyses, with the reason."""

from typing import NamedTuple

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from meshloom.core.dtypes import DType
from meshloom.core.precision import PrecisionClass, Rule
from meshloom.dialects.relax.function import graph_functions
from meshloom.dialects.relax.marks import OWN_CLASS, marked_rule
from meshloom.dialects.relax.operator import ALWAYS, FOLLOW, NEVER, TensorOp
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.rewriting import Kernels, kernel_name
from meshloom.passes.precision.angles import angle_ops
from meshloom.passes.precision.classify import Computation, is_convertible
from meshloom.passes.precision.ranges import out_of_range
from meshloom.passes.precision.statistics import statistic_ops
from meshloom.passes.precision.views import is_view, sources, weight_views


class Decision(NamedTuple):
    """`reason` says why the op stays in f32, if it does."""

    rule: Rule
    reason: str = ""


def convertible_operands(op: Computation, dtype: DType) -> list[int]:
    """The positions of the operands that conversion would change."""
    exempt = op.OPERATOR.exempt if isinstance(op, TensorOp) else ()
    kinds = (spec_of(value).dtype for value in op.inputs)
    return [n for n, kind in enumerate(kinds) if is_convertible(kind, dtype) and n not in exempt]


def _following(rule: Rule, otherwise: str) -> Decision:
    return Decision(rule, "it follows a wide operand" if rule.kind is FOLLOW else otherwise)


def _by_class(op: Computation) -> Decision:
    if own := marked_rule(op, OWN_CLASS):
        return _following(own, 'its class is "never"')
    if not isinstance(op, TensorOp):
        return Decision(Rule(NEVER), "the kernel has no class")
    if isinstance(given := op.OPERATOR.precision, PrecisionClass):
        return _following(Rule(given), 'its class is "never"')
    if kernel_name(op) == "add":
        return _following(Rule(given(op)), "it adds two activations, as a residual does")
    return _following(Rule(given(op)), 'its class is "never" for these operands')


def _for_narrowing(
    function: func.FuncOp, kernels: Kernels, dtype: DType
) -> dict[Computation, Decision]:
    """The user's marks beat what the analyses advise, but nothing is converted out of range."""
    ops = [op for op in function.body.block.ops if isinstance(op, Computation)]
    delicate = dict.fromkeys(statistic_ops(function), "it is a step of a norm or a softmax")
    delicate |= dict.fromkeys(angle_ops(function), "it works on integers, such as positions")
    unfit = out_of_range(function, kernels, dtype)
    weights, wide = weight_views(list(function.body.block.ops)), set[SSAValue]()
    found: dict[Computation, Decision] = {}
    for op in ops:
        if marked := marked_rule(op):
            found[op] = _following(marked, f'it was given the rule "{marked}"')
        else:
            found[op] = Decision(Rule(NEVER), delicate[op]) if op in delicate else _by_class(op)
        given = [op.inputs[position] for position in convertible_operands(op, dtype)]
        if not unfit.isdisjoint((*given, *op.results)):
            reason = f"a constant or a weight takes it out of the range of {dtype}"
            found[op] = Decision(Rule(NEVER, found[op].rule.accumulation), reason)
        if found[op].rule.kind is NEVER and not is_view(op) and kernel_name(op) != "cast":
            wide.update(w for value in given if value in weights for w in sources(value))
    # Rounding the rows of a table that is held in f32 anyway would save nothing.
    for op in ops:
        is_lookup = kernel_name(op) == "take" and op.inputs[0] in weights and not marked_rule(op)
        is_open = found[op].rule.kind is not NEVER
        if is_lookup and is_open and not wide.isdisjoint(sources(op.inputs[0])):
            found[op] = Decision(Rule(NEVER), "its table is held in f32 for another op")
    return found


def decide(module: ModuleOp, kernels: Kernels, dtype: DType) -> dict[Computation, Decision]:
    """For each op of a flat module. With f32, every operator is widened unless it is marked."""
    found: dict[Computation, Decision] = {}
    for function in graph_functions(module):
        if dtype is not DType.F32:
            found |= _for_narrowing(function, kernels, dtype)
            continue
        for op in (op for op in function.body.block.ops if isinstance(op, Computation)):
            is_operator = isinstance(op, TensorOp) or marked_rule(op, OWN_CLASS)
            default = Rule(ALWAYS if is_operator else NEVER)
            found[op] = Decision(marked_rule(op) or default)
    return found
