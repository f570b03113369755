"""Writing the backward pass of a graph, one op at a time from the last to the first."""

import inspect
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

from xdsl.dialects.builtin import StringAttr, UnitAttr
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from meshloom.core.bounds import typical
from meshloom.core.errors import CompileError
from meshloom.core.placement import Partial, R
from meshloom.core.precision import PrecisionClass, Rule
from meshloom.core.sizes import Size
from meshloom.dialects.dist import AnnotateOp
from meshloom.dialects.relax.function import updated_by
from meshloom.dialects.relax.marks import BACKWARD, OWN_CLASS, PARTIAL_SUMS, PRECISION, keep_mark
from meshloom.dialects.relax.operator import NEVER, Operator, TensorOp, build, is_named
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.relax.options import Options
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.rewriting import Kernels, kernel_name
from meshloom.dialects.tir.kernel import Kernel
from meshloom.passes.autodiff.flat_kernels import defines_each_buffer, flat_backward
from meshloom.passes.autodiff.likelihood import Likelihood, likelihood_backward
from meshloom.passes.autodiff.loops import looping_backward
from meshloom.passes.autodiff.own_backward import OwnBackward
from meshloom.passes.autodiff.rules import RULES
from meshloom.passes.autodiff.steps import Backward, GradientBuilder

_FIRST_OF_TIES = ("max_pool", "adaptive_max_pool")


@lru_cache(maxsize=1 << 12)
def _derived(
    kernel: Kernel, wanted: tuple[bool, ...], seeded: tuple[bool, ...], is_pool: bool
) -> Backward:
    if defines_each_buffer(kernel):
        return flat_backward(kernel, wanted, seeded, "first" if is_pool else "shared")
    return looping_backward(kernel, wanted, seeded)


@lru_cache(maxsize=1 << 12)
def _by_rule(
    operator: Operator, kernel: Kernel, options: Options, wanted: tuple[bool, ...]
) -> Backward:
    k, (result,) = GradientBuilder(kernel, [True]), kernel.outputs
    parameters = operator.signature.parameters.values()
    defaults = {p.name: p.default for p in parameters if p.kind is inspect.Parameter.KEYWORD_ONLY}
    given = defaults | operator.all_options(options, result.spec)
    found = RULES[operator.name](k, result, k.cotangents[result], *kernel.inputs, **given)
    return k.backward([each if w else None for each, w in zip(found, wanted, strict=True)])


class _Slice(NamedTuple):
    """The cotangent of a slice, which may yet join those of its neighbours."""

    op: TensorOp
    cotangent: SSAValue

    @property
    def axis(self) -> int:
        return int(self.op.options["axis"] % len(spec_of(self.cotangent).shape))

    @property
    def start(self) -> Size:
        start: Size = self.op.options.get("start", 0)
        return start


class BackwardPass:
    """`varying` are the values that depend on one whose gradient is wanted."""

    def __init__(
        self, kernels: Kernels, forward: Sequence[Operation], end: Operation, varying: set[SSAValue]
    ) -> None:
        self.ops: list[Operation] = []
        self._kernels, self._end, self._varying = kernels, end, varying
        self._source: Operation = end
        self._sums: dict[SSAValue, SSAValue] = {}
        self._slices: dict[SSAValue, list[_Slice]] = defaultdict(list)
        self._copies: dict[SSAValue, SSAValue] = {}
        self._own = OwnBackward(forward)
        found = (each for each in map(Likelihood.match, forward) if each)
        self._losses = {each.logs: each for each in found if varying.isdisjoint(each.weights)}
        self._held = {op for each in self._losses.values() for op in each.readers}

    def _insert(self, op: Operation) -> Sequence[SSAValue]:
        op.location = self._source.location
        if not isinstance(op, AnnotateOp):
            op.attributes[BACKWARD] = UnitAttr()
        Rewriter.insert_op(op, InsertPoint.before(self._end))
        self.ops.append(op)
        return op.results

    def _emit(self, name: str, *operands: SSAValue, **options: Any) -> SSAValue:
        return self._insert(build(name, *operands, **options))[0]

    def filled(self, like: SSAValue, value: float) -> SSAValue:
        return self._emit("constant", **spec_of(like)._asdict(), values=(value,))

    def add(self, value: SSAValue, cotangent: SSAValue) -> None:
        if value in self._varying:
            before = self._sums.get(value)
            self._sums[value] = self._emit("add", before, cotangent) if before else cotangent

    def cotangent(self, value: SSAValue) -> SSAValue | None:
        """Complete once all the value's readers have been visited."""
        slices, source = self._slices.pop(value, []), self._source
        for axis in dict.fromkeys(each.axis for each in slices):
            self._add_slices(value, [each for each in slices if each.axis == axis])
        self._source = source
        return self._sums.get(value)

    def _add_slices(self, value: SSAValue, slices: list[_Slice]) -> None:
        """The parts of a split are concatenated, and not each padded with zeros."""
        axis, slices = slices[0].axis, sorted(slices, key=lambda each: typical(each.start))
        ends = [0, *accumulate(spec_of(each.cotangent).shape[axis] for each in slices)]
        if slices[1:] and ends == [*(each.start for each in slices), spec_of(value).shape[axis]]:
            self._source = slices[0].op
            self.add(value, self._emit("concat", *(s.cotangent for s in slices), axis=axis))
            return
        for self._source, cotangent in slices:
            self._through_kernel(self._source, [cotangent])

    def visit(self, op: Operation) -> None:
        """Passes the cotangents of the op's results on to its operands."""
        if is_named(op, "cotangent"):
            self._through_own_backward(op)
        if isinstance(op, TensorOp) and op in self._losses:
            self._through_likelihood(self._losses[op])
        cotangents = list(map(self.cotangent, op.results))
        if op in self._held or not any(cotangents) or self._varying.isdisjoint(op.operands):
            return
        self._source, g = op, cotangents[0]
        if isinstance(op, AnnotateOp) and g:
            given = op.sharding.data
            whole = tuple(R if isinstance(each, Partial) else each for each in given.placement)
            self.add(op.source, *self._insert(AnnotateOp(g, given._replace(placement=whole))))
        elif not (isinstance(op, TensorOp) and g and self._through_view(op, g)):
            self._through_kernel(op, cotangents)

    def _through_view(self, op: TensorOp, g: SSAValue) -> bool:
        """The gradients of these are operators too, which `canonicalize` can merge."""
        x = op.inputs[-1]
        match op.OPERATOR.name, op.options:
            case "detach" | "assign", _:
                for source in op.inputs[1:]:
                    self.add(source, g)
            case "own_backward", _:
                self._own.reach(op, g)
            case "reshape", _:
                self.add(x, self._emit("reshape", g, shape=spec_of(x).shape))
            case "cast", _:
                self.add(x, self._emit("cast", g, dtype=spec_of(x).dtype))
            case "transpose", {"order": order}:
                back = tuple(map(order.index, range(len(order))))
                self.add(x, self._emit("transpose", g, order=back))
            case "slice", options if options.get("step", 1) == 1:
                self._slices[x].append(_Slice(op, g))
            case _:
                return False
        return True

    def _through_likelihood(self, loss: Likelihood) -> None:
        given = [self.cotangent(op.result) for op in loss.readers]
        if not any(given):
            return
        logs = self._source = loss.logs
        pairs = zip(given, loss.readers, strict=True)
        inputs = [*loss.pick.inputs, *(g or self.filled(op.result, 0.0) for g, op in pairs)]
        for weights in loss.weights:
            axes = tuple(range(len(spec_of(weights).shape)))
            inputs += [weights, self._emit("sum", weights, axes=axes)]
        kernel = likelihood_backward(loss.axis, *map(spec_of, inputs))
        call = self._kernels.call("log_softmax_backward", kernel, inputs)
        _inherit_precision(logs, call, is_direct=True)
        self.add(logs.inputs[0], *self._insert(call))

    def _through_own_backward(self, last: TensorOp) -> None:
        """All results of one call have been visited by the time that its last `cotangent` is."""
        pairs = [(x, gradient) for x, gradient in self._own.take() if x in self._varying]
        values: dict[SSAValue, SSAValue] = {}
        for op in self._own.ops(last, [gradient for _, gradient in pairs]):
            self._source, result = op, op.results[0]
            if is_named(op, "cotangent"):
                values[result] = self._own.cotangents.get(result) or self.filled(result, 0.0)
            else:
                self._insert(op.clone(values))
        for x, gradient in pairs:
            self.add(x, values.get(gradient, gradient))

    def _through_kernel(self, op: Operation, cotangents: Sequence[SSAValue | None]) -> None:
        if not isinstance(op, TensorOp | CallTIROp):
            raise CompileError("it has no kernel")
        kernel, wanted = self._kernels.of(op), tuple(x in self._varying for x in op.inputs)
        name, seeded = kernel_name(op), tuple(each is not None for each in cotangents)
        if isinstance(op, TensorOp) and name in RULES:
            backward = _by_rule(op.OPERATOR, kernel, op.written_options.data, wanted)
        else:
            is_pool = isinstance(op, TensorOp) and name in _FIRST_OF_TIES
            backward = _derived(kernel, wanted, seeded, is_pool)
        given = (*op.inputs, *op.results, *filter(None, cotangents))
        values = dict(zip(backward.given, given, strict=True))
        for step in backward.steps:
            inputs = [self._unchanged(values[buffer]) for buffer in step.inputs]
            call = self._kernels.call(f"{name}_backward", step, inputs)
            is_direct = {*backward.given, *backward.gradients}.issuperset(step.parameters)
            _inherit_precision(op, call, is_direct)
            values |= zip(step.outputs, self._insert(call), strict=True)
        for x, gradient, is_wanted in zip(op.inputs, backward.gradients, wanted, strict=True):
            if is_wanted and gradient:
                self.add(x, values[gradient])

    def _unchanged(self, value: SSAValue) -> SSAValue:
        """A copy from before the update, of state that the forward pass overwrites."""
        updates = (use.operation for use in value.uses if use.index in updated_by(use.operation))
        if value not in self._copies and (update := next(updates, None)):
            copy = build("reshape", value, shape=spec_of(value).shape)
            copy.location = update.location
            Rewriter.insert_op(copy, InsertPoint.before(update))
            self._copies[value] = copy.result
        return self._copies.get(value, value)


def _inherit_precision(op: TensorOp | CallTIROp, step: CallTIROp, is_direct: bool) -> None:
    """For a later `to-mixed-precision`. What one step hands to another is never narrowed."""
    step.attributes[OWN_CLASS] = StringAttr(str(Rule(NEVER)))
    keep_mark(PARTIAL_SUMS, op, step)
    if not is_direct:
        return
    if isinstance(op, TensorOp):
        given = op.OPERATOR.precision
        kind = given if isinstance(given, PrecisionClass) else given(op)
        step.attributes[OWN_CLASS] = StringAttr(str(Rule(kind)))
    for mark in (OWN_CLASS, PRECISION):
        keep_mark(mark, op, step)
