"""Rebuilding each op in the types that its rule and the analyses allow."""

from dataclasses import dataclass, field

from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern
from xdsl.rewriter import InsertPoint, Rewriter

from meshloom.core.dtypes import DType
from meshloom.core.errors import CompileError
from meshloom.core.precision import Precision, PrecisionClass, Rule
from meshloom.dialects.dist import AnnotateOp
from meshloom.dialects.local_call import LocalCallOp
from meshloom.dialects.relax.function import (
    entry_function,
    graph_functions,
    return_op,
    role_of,
    update_signature,
)
from meshloom.dialects.relax.marks import NARROWED, PARTIAL_SUMS, mark
from meshloom.dialects.relax.operator import ALWAYS, FOLLOW, NEVER, TensorOp, build, producer
from meshloom.dialects.relax.ops import KernelCallOp
from meshloom.dialects.relax.types import TensorType, spec_of
from meshloom.dialects.rewriting import Kernels, editing_kernels, kernel_name, rewrite_graphs
from meshloom.dialects.syntax import Spec
from meshloom.dialects.tir.terms import Term, const, is_exact
from meshloom.passes.fusion.inlining import has_arithmetic
from meshloom.passes.precision.classify import Computation, is_convertible
from meshloom.passes.precision.decisions import convertible_operands, decide
from meshloom.passes.precision.quantize import quantize
from meshloom.passes.precision.retyping import retyped
from meshloom.passes.precision.views import weight_views
from meshloom.passes.simplify.flatten import flatten


@dataclass
class Convert(RewritePattern):
    """Rebuilds an op in `dtype`, and casts its results back, so that the graph stays well typed.

    The next op that converts looks through such a cast, which then has no use left.
    """

    dtype: DType
    partial_sums: DType | None
    kernels: Kernels
    rules: dict[Computation, Rule]
    weights: set[SSAValue]
    computed: dict[SSAValue, SSAValue] = field(default_factory=dict)
    """For each cast back, the value that was computed."""
    casts: dict[SSAValue, SSAValue] = field(default_factory=dict)
    narrowing: set[SSAValue] = field(default_factory=set)
    """The casts of values that are not known before a call."""

    @op_type_rewrite_pattern
    def match_and_rewrite(
        self, op: TensorOp | KernelCallOp | AnnotateOp, rewriter: PatternRewriter
    ) -> None:
        if isinstance(op, AnnotateOp):
            self._annotate_narrow(op, rewriter)
            return
        if op.updated or op not in self.rules:
            return
        if producer(op.results[0], "cast") and self.dtype.is_narrow:
            self._share_cast(op, rewriter)
            return
        rule, floats = self.rules[op], convertible_operands(op, self.dtype)
        converts = self._converts(op, rule.kind, [op.inputs[position] for position in floats])
        if not converts and not (rule.kind is NEVER and self._changes_types(op, rule)):
            return
        if isinstance(op, LocalCallOp):
            raise CompileError(f'precision: the local kernel @{op.kernel_name} can only be "never"')
        if not all(isinstance(result.type, TensorType) for result in op.results):
            raise CompileError("to-mixed-precision must run before propagate-sharding")
        inputs = list(op.inputs)
        for position in floats if converts else ():
            inputs[position] = narrow = self._in_dtype(inputs[position], rewriter)
            if narrow in self.narrowing:
                _watch(narrow.owner, f"an operand of {kernel_name(op)}")
        new = self._rebuilt(op, inputs, rule) if converts else None
        new = rewriter.insert(new or self._as_kernel(op, inputs, rule))
        if self.partial_sums and converts and rule.kind is ALWAYS and self.dtype.is_narrow:
            new.attributes[PARTIAL_SUMS] = StringAttr(self.partial_sums.text)
        # Attention gives means of its values, which cannot be out of range.
        if kernel_name(op) != "attention" and has_arithmetic(*self._stored(new)):
            _watch(new, f"the result of {kernel_name(op)}")
        pairs = zip(new.results, op.results, strict=True)
        rewriter.replace(op, [], [self._cast_back(*pair, rewriter) for pair in pairs])

    def _stored(self, op: Operation) -> list[Term]:
        assert isinstance(op, TensorOp | KernelCallOp)
        return [block.value for block in self.kernels.of(op).blocks]

    def _annotate_narrow(self, op: AnnotateOp, rewriter: PatternRewriter) -> None:
        """Unless the placement is for a result or a kernel, which keep their types."""
        users = (use.operation for use in op.result.uses)
        if self._is_narrow(op.source) and all(isinstance(user, TensorOp) for user in users):
            new = rewriter.insert(AnnotateOp(self.computed[op.source], op.sharding.data))
            rewriter.replace(op, [], [self._cast_back(new.result, op.result, rewriter)])

    def _share_cast(self, op: Computation, rewriter: PatternRewriter) -> None:
        """A cast that the model has itself serves as ours."""
        (source,), (result,) = op.inputs, op.results
        if spec_of(result).dtype is not self.dtype or not isinstance(result.type, TensorType):
            return
        if self._is_narrow(source) or source in self.casts:
            rewriter.replace(op, [], [self._in_dtype(source, rewriter)])
        elif role_of(source) != "state":
            self.casts[source] = result

    def _converts(self, op: Computation, kind: PrecisionClass, floats: list[SSAValue]) -> bool:
        if kind is NEVER:
            return False
        if self.dtype is DType.F32:
            return bool(floats) or any(spec_of(result).dtype.is_narrow for result in op.results)
        if kind is FOLLOW:
            others = [value for value in floats if not self._is_narrow(value)]
            return len(others) < len(floats) and all(map(self._is_free, others))
        return bool(floats)

    def _changes_types(self, op: Computation, rule: Rule) -> bool:
        kinds = {spec_of(value).dtype for value in op.results if spec_of(value).dtype.is_float}
        return any(rule.accumulation is DType.F64 or rule.output not in (None, k) for k in kinds)

    def _is_narrow(self, value: SSAValue) -> bool:
        return value in self.computed and spec_of(self.computed[value]).dtype is self.dtype

    def _is_free(self, value: SSAValue) -> bool:
        """Whether it converts at load time, or at compile time without loss."""
        if constant := producer(value, "constant"):
            return all(v == const(v, self.dtype).value for v in constant.options["values"])
        return value in self.weights

    def _output(self, rule: Rule) -> DType:
        """A matmul can exceed f16, and so can a worker's share of one that does not."""
        return rule.output or (DType.F32 if self.dtype is DType.F16 else self.dtype)

    def _rebuilt(self, op: Computation, inputs: list[SSAValue], rule: Rule) -> Operation | None:
        """The same operator on other operands, if it can have the rule's types."""
        if not isinstance(op, TensorOp) or rule.accumulation is DType.F64:
            return None
        options = op.options
        if "dtype" in options and spec_of(op.result).dtype in (DType.F16, DType.BF16, DType.F32):
            options["dtype"] = self._output(rule)
        elif rule.output not in (None, self.dtype):
            return None
        new = build(op.OPERATOR.name, *inputs, **options)
        new.attributes |= op.attributes
        return new

    def _as_kernel(self, op: Computation, inputs: list[SSAValue], rule: Rule) -> Operation:
        """A call of a kernel that computes in the accumulation type, and converts at its edges."""
        kernel = self.kernels.of(op)
        if isinstance(op, TensorOp):

            def wide(dtype: DType) -> DType:
                return (rule.accumulation or dtype.wide) if dtype.is_float else dtype

            specs = [Spec(shape, wide(dtype)) for shape, dtype in map(spec_of, inputs)]
            options = {k: wide(v) if k == "dtype" else v for k, v in op.options.items()}
            kernel = op.OPERATOR.kernel(specs, **options)
        elif rule.accumulation is DType.F64:
            raise CompileError(f"precision: @{op.kernel_name} accumulates as it is written")
        output = {ALWAYS: self._output(rule), FOLLOW: rule.output or self.dtype, NEVER: rule.output}
        outputs = [
            (is_convertible(dtype, None) and output[rule.kind]) or dtype
            for _, dtype in map(spec_of, op.results)
        ]
        kernel = retyped(kernel, [spec_of(value).dtype for value in inputs], outputs)
        call = self.kernels.call(kernel_name(op), kernel, inputs)
        mark(call, Rule(NEVER))
        return call

    def _cast_back(self, new: SSAValue, old: SSAValue, rewriter: PatternRewriter) -> SSAValue:
        if new.type == old.type:
            return new
        back = rewriter.insert(build("cast", new, dtype=spec_of(old).dtype)).result
        self.computed[back] = new
        return back

    def _in_dtype(self, value: SSAValue, rewriter: PatternRewriter) -> SSAValue:
        value = self.computed.get(value, value)
        cast = producer(value, "cast")
        if cast and is_exact(spec_of(cast.inputs[0]).dtype, spec_of(value).dtype):
            value = cast.inputs[0]
        if spec_of(value).dtype is self.dtype:
            return value
        if value not in self.casts:
            self.casts[value] = rewriter.insert(self._conversion(value, rewriter)).results[0]
        if value not in self.weights and not producer(value, "constant"):
            self.narrowing.add(self.casts[value])
        return self.casts[value]

    def _conversion(self, value: SSAValue, rewriter: PatternRewriter) -> Operation:
        """A weight is cast before it is rearranged, which lets the loader do it."""
        view = value.owner
        if value in self.weights and isinstance(view, TensorOp):
            inputs = [self._in_dtype(operand, rewriter) for operand in view.inputs]
            return build(view.OPERATOR.name, *inputs, **view.options)
        return build("cast", value, dtype=self.dtype)


def _watch(op: object, subject: str) -> None:
    """Has `check-arithmetic` look at what it rounds to f16."""
    if isinstance(op, Operation) and any(spec_of(v).dtype is DType.F16 for v in op.results):
        op.attributes.setdefault(NARROWED, StringAttr(subject))


def watch_casts(module: ModuleOp, subject: str) -> None:
    """For a module whose own casts to f16 are not those of its source model."""
    for op in entry_function(module).body.block.ops:
        if op.results and producer(op.results[0], "cast"):
            _watch(op, subject)


def _mark_partial_sums(module: ModuleOp, dtype: DType) -> None:
    """For the matmuls that the model itself has in 16 bits."""
    for op in (op for function in graph_functions(module) for op in function.body.block.ops):
        is_matmul = isinstance(op, TensorOp) and op.OPERATOR.precision is ALWAYS
        if is_matmul and any(spec_of(value).dtype.is_narrow for value in op.operands):
            op.attributes[PARTIAL_SUMS] = StringAttr(dtype.text)


def _cast_results(module: ModuleOp, dtype: DType) -> None:
    returned = return_op(function := entry_function(module))
    casts: dict[SSAValue, SSAValue] = {}
    for value in dict.fromkeys(returned.operands):
        if is_convertible(spec_of(value).dtype, dtype):
            casts[value] = _result_in(value, dtype, InsertPoint.before(returned))
    returned.operands = [casts.get(value, value) for value in returned.operands]
    update_signature(function)


def _result_in(value: SSAValue, dtype: DType, where: InsertPoint) -> SSAValue:
    """A result's placement is the annotation that gives it, so that stays last."""
    new: Operation
    if isinstance(value.owner, AnnotateOp):
        new = AnnotateOp(_result_in(value.owner.source, dtype, where), value.owner.sharding.data)
    elif (cast := producer(value, "cast")) and spec_of(cast.inputs[0]).dtype is dtype:
        return cast.inputs[0]
    else:
        _watch(new := build("cast", value, dtype=dtype), "a result")
    Rewriter.insert_op(new, where)
    return new.results[0]


def convert(module: ModuleOp, precision: Precision) -> None:
    """The overrides and registrations must be marks already."""
    flatten(module)
    if precision.partial_sums:
        _mark_partial_sums(module, precision.partial_sums)
    if (dtype := precision.dtype) is not None:
        with editing_kernels(module) as kernels:
            ops = [op for function in graph_functions(module) for op in function.body.block.ops]
            rules = {op: each.rule for op, each in decide(module, kernels, dtype).items()}
            pattern = Convert(dtype, precision.partial_sums, kernels, rules, weight_views(ops))
            rewrite_graphs(module, pattern)
    quantize(module, precision)
    if precision.results:
        _cast_results(module, precision.results)
        rewrite_graphs(module)
