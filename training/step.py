"""The step as one function: forward, backward, and the optimiser's updates of state.

Its inputs are the model's, the key, the loss scale and the optimiser's coefficients. It gives the
loss, the gradients' norm, and whether it has updated anything.
"""

import math
from collections.abc import Mapping

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import Attribute, SSAValue

from meshloom.core.dtypes import DType
from meshloom.core.errors import ModelError
from meshloom.core.placement import Shard
from meshloom.dialects.dist import AUTO, TRAINING
from meshloom.dialects.relax.function import (
    CHECK,
    entry_function,
    parameters,
    result_attributes,
    return_op,
)
from meshloom.dialects.relax.operator import is_named
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.rewriting import editing_kernels, kernel_name, rewrite_graphs
from meshloom.dialects.syntax import Spec
from meshloom.driver.options import CompileOptions
from meshloom.frontends.graph import Value
from meshloom.passes.autodiff.differentiate import differentiate
from meshloom.passes.check_indices import CheckIndices
from meshloom.training import updates
from meshloom.training.editing import Ending
from meshloom.training.microbatches import in_microbatches
from meshloom.training.optimizers import Coefficients, moment_name
from meshloom.training.placements import (
    gather_parameters,
    pin_uses,
    pinned,
    place_arguments,
    placed,
)
from meshloom.training.run import Setup

SCALE, COEFFICIENTS = "training.loss_scale", "training.coefficients"

_ADDED_AT_ONCE = 16

_CLIPPING_EPSILON = 1e-6
"""As in `torch.nn.utils.clip_grad_norm_`."""


def build_step(
    module: ModuleOp, setup: Setup, options: CompileOptions, aliases: Mapping[str, str]
) -> None:
    """Turns the forward function into the step, annotated for the options' mesh."""
    trained = _add_gradients(module, setup)
    if setup.microbatches > 1:
        CheckIndices().apply(Context(), module)
        in_microbatches(module, setup.microbatches)
    function = entry_function(module)
    returned = list(zip(return_op(function).operands, result_attributes(function), strict=True))
    loss, *others = (value for value, attributes in returned if CHECK not in attributes)
    # To the user, the loss is the only output.
    Ending(module, "").give([loss])
    place_arguments(module, options, aliases)
    for parameter in parameters(function) if setup.microbatches > 1 else ():
        if parameter.role == "input":
            _place_microbatches(parameter.value)
    gather_parameters(module)
    checks = {value: attributes for value, attributes in returned if CHECK in attributes}
    _Optimizer(module, setup).run(trained, others, checks)
    rewrite_graphs(module)
    module.attributes[TRAINING] = UnitAttr()


def _add_gradients(module: ModuleOp, setup: Setup) -> list[str]:
    """Appends them to the results, and names their parameters. As in PyTorch, one that the loss
    does not depend on has none, and does not decay.
    """
    graph = Ending(module, "loss")
    arguments = {p.name: p.value for p in parameters(graph.function)}
    results = list(return_op(graph.function).operands)
    loss = Value(graph, results[0]).wide
    scale = graph.argument("input", SCALE, Spec((), DType.F32))
    graph.give(results)
    names = [name for group in setup.groups for name in group.parameters]
    seed = scale.cast(loss.dtype).ssa if setup.scales_loss else None
    found = differentiate(module, {loss.ssa: seed}, [arguments[name] for name in names])
    gradients = {name: value for name, value in zip(names, found, strict=True) if value}
    if not gradients:
        raise ModelError(
            "the loss depends on none of the optimiser's parameters that need a gradient"
        )
    graph.give([*return_op(graph.function).operands, *gradients.values()])
    return list(gradients)


def _place_microbatches(argument: SSAValue) -> None:
    """Each microbatch of an input lies as the input does, so that all workers have a part of it.
    The only operator that is left to read an input stacks them.
    """
    if not (annotation := placed(argument)):
        return
    sharding = annotation.sharding.data
    stacked = tuple(Shard(e.dim + 1) if isinstance(e, Shard) else e for e in sharding.placement)
    for user in [use.operation for use in annotation.result.uses]:
        if is_named(user, "reshape"):
            pin_uses(user.result, sharding._replace(placement=stacked))
        elif isinstance(user, CallTIROp) and kernel_name(user).startswith("local_part"):
            pin_uses(user.results[0], sharding)


class _Optimizer:
    def __init__(self, module: ModuleOp, setup: Setup) -> None:
        self._module, self._setup = module, setup
        self._graph = Ending(module, "optimizer")
        self._arguments = {p.name: p.value for p in parameters(self._graph.function)}
        self._annotations = {name: placed(value) for name, value in self._arguments.items()}

    def run(
        self,
        trained: list[str],
        results: list[SSAValue],
        checks: Mapping[SSAValue, Mapping[str, Attribute]],
    ) -> None:
        """`results` are the faults, the buffers' new values and the gradients."""
        graph, setup = self._graph, self._setup
        loss = Value(graph, return_op(graph.function).operands[0])
        faults, *rest = (Value(graph, each) for each in results)
        written = dict(zip(setup.written, rest, strict=False))
        pairs = zip(trained, rest[len(written) :], strict=True)
        gradients = {name: self._as_parameter(name, value) for name, value in pairs}
        dtype = max((each.dtype for each in gradients.values()), key=lambda d: d.itemsize)
        squares = [graph.total(each.apply("square")).cast(dtype) for each in gradients.values()]
        factor = graph.tensor(1, dtype) / self._value(SCALE)
        norm = self._sum(squares).apply("sqrt") * factor
        if setup.max_grad_norm is not None:
            clipping = norm.like(setup.max_grad_norm) / (norm + _CLIPPING_EPSILON)
            factor = factor * clipping.apply("minimum", 1)
        applies = (abs(loss) < math.inf) & (norm < math.inf) & faults.equals(0)
        kept = {name: new.where(applies, self._value(name)) for name, new in written.items()}
        self._update(gradients, factor, applies)
        for name, value in kept.items():
            graph.emit("assign", self._state(name), value)
        graph.give([loss.ssa, norm.ssa, applies.ssa], checks)

    def _sum(self, scalars: list[Value]) -> Value:
        """A few calls of one kernel, where fusion would make a new kernel of each addition."""
        with editing_kernels(self._module) as kernels:
            while len(scalars) > 1:
                taken, scalars = scalars[:_ADDED_AT_ONCE], scalars[_ADDED_AT_ONCE:]
                kernel = updates.scalar_sum(len(taken), taken[0].dtype)
                scalars.append(self._graph.add(kernels.call("add", kernel, [x.ssa for x in taken])))
        return scalars[0]

    def _value(self, name: str) -> Value:
        annotation = self._annotations[name]
        return Value(self._graph, annotation.result if annotation else self._arguments[name])

    def _state(self, name: str) -> Value:
        attributes = self._graph.attributes[self._arguments[name].index]
        attributes["relax.state"] = attributes.pop("relax.weight")
        return self._value(name)

    def _as_parameter(self, name: str, gradient: Value) -> Value:
        """Placed as its parameter at once, a fully sharded one never waits whole."""
        if annotation := self._annotations[name]:
            return Value(self._graph, pinned(gradient.ssa, annotation.sharding.data))
        return gradient

    def _moment(self, name: str, moment: str) -> Value:
        """It follows its parameter, unless the planner is free to choose."""
        graph, parameter = self._graph, self._arguments[name]
        value = graph.argument("state", moment_name(name, moment), spec_of(parameter))
        if AUTO in graph.attributes[parameter.index]:
            graph.attributes[-1][AUTO] = UnitAttr()
        return value

    def _update(self, gradients: Mapping[str, Value], factor: Value, applies: Value) -> None:
        graph, groups = self._graph, self._setup.groups
        table = Spec((len(groups), len(Coefficients._fields)), factor.dtype)
        shared = {
            updates.COEFFICIENTS: graph.argument("input", COEFFICIENTS, table),
            updates.FACTOR: factor,
            updates.APPLIES: applies,
        }
        with editing_kernels(self._module) as kernels:
            for number, group in enumerate(groups):
                for name in filter(gradients.__contains__, group.parameters):
                    values = shared | {m: self._moment(name, m) for m in group.method.moments}
                    values |= {
                        updates.PARAMETER: self._state(name),
                        updates.GRADIENT: gradients[name],
                    }
                    spec = spec_of(self._arguments[name])
                    kernel = updates.update(group.method, spec, table, number)
                    operands = [values[buffer.name].ssa for buffer in kernel.inputs]
                    graph.add(kernels.call("update_parameter", kernel, operands))
