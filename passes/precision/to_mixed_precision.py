"""Running products on narrow floats, and what is delicate on wide ones."""

from collections.abc import Set
from dataclasses import dataclass, field
from typing import Literal

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from meshloom.core.dtypes import DType
from meshloom.core.errors import CompileError
from meshloom.dialects.relax.function import graph_functions, role_of
from meshloom.dialects.relax.operator import (
    ALWAYS,
    NEVER,
    PrecisionClass,
    TensorOp,
    build,
    producer,
)
from meshloom.dialects.relax.types import TensorType, spec_of
from meshloom.dialects.rewriting import rewrite_graphs
from meshloom.dialects.tir.terms import const, is_exact
from meshloom.passes.precision.angles import angle_ops


@dataclass
class Convert(RewritePattern):
    """Rebuilds an op in `dtype`, and casts its result back, so that the graph stays well typed.

    The next op that converts looks through that cast, which then has no use left.
    """

    dtype: DType
    delicate: Set[Operation]
    converted: dict[SSAValue, SSAValue] = field(default_factory=dict)
    """For each cast back, the value that was computed in `dtype`."""
    casts: dict[SSAValue, SSAValue] = field(default_factory=dict)

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: TensorOp, rewriter: PatternRewriter) -> None:
        floats = [
            value
            for position, value in enumerate(op.inputs)
            if self._is_convertible(spec_of(value).dtype) and position not in op.OPERATOR.exempt
        ]
        if not self._wanted(op, floats):
            return
        if not isinstance(op.result.type, TensorType):
            raise CompileError("to-mixed-precision must run before propagate-sharding")
        inputs = [self._in_dtype(v, rewriter) if v in floats else v for v in op.inputs]
        options, old = op.options, spec_of(op.result).dtype
        if "dtype" in options and self._is_convertible(old):
            # A product can exceed f16, and so can a worker's share of one that does not.
            options["dtype"] = DType.F32 if self.dtype is DType.F16 else self.dtype
        new = build(op.OPERATOR.name, *inputs, **options)
        if spec_of(new.result).dtype is old:
            rewriter.replace(op, new)
            return
        back = build("cast", new.result, dtype=old)
        if spec_of(new.result).dtype is self.dtype:
            self.converted[back.result] = new.result
        rewriter.replace(op, [new, back])

    def _is_convertible(self, dtype: DType) -> bool:
        return dtype.is_float and dtype not in (self.dtype, DType.F64)

    def _wanted(self, op: TensorOp, floats: list[SSAValue]) -> bool:
        if self.dtype is DType.F32:
            narrow = floats or spec_of(op.result).dtype.is_narrow
            return bool(narrow) and not op.updated
        rule = op.OPERATOR.precision
        kind = rule if isinstance(rule, PrecisionClass) else rule(op)
        if kind is NEVER or not floats or op in self.delicate:
            return False
        if kind is ALWAYS:
            return all(self._survives(value) for value in floats)
        others = [value for value in floats if value not in self.converted]
        return len(others) < len(floats) and all(map(self._is_free, others))

    def _constants(self, value: SSAValue) -> list[tuple[float, float]]:
        """A constant's values, before and after conversion."""
        constant = producer(value, "constant")
        values = constant.options["values"] if constant else ()
        return [(v, const(v, self.dtype).value) for v in values]

    def _survives(self, value: SSAValue) -> bool:
        """Whether no constant becomes zero or infinity."""
        return all(old == new or 0 < abs(new) < float("inf") for old, new in self._constants(value))

    def _is_free(self, value: SSAValue) -> bool:
        """Whether it converts at load time, or at compile time without loss."""
        pairs = self._constants(value)
        return all(old == new for old, new in pairs) if pairs else role_of(value) == "weight"

    def _in_dtype(self, value: SSAValue, rewriter: PatternRewriter) -> SSAValue:
        if value in self.converted:
            return self.converted[value]
        cast = producer(value, "cast")
        if cast and is_exact(spec_of(cast.inputs[0]).dtype, spec_of(value).dtype):
            value = cast.inputs[0]
        if spec_of(value).dtype is self.dtype:
            return value
        if value not in self.casts:
            self.casts[value] = rewriter.insert(build("cast", value, dtype=self.dtype)).result
        return self.casts[value]


@dataclass(frozen=True)
class ToMixedPrecision(ModulePass):
    """Converts each operator by its class, casting each value once. Results keep their types.

    Products, attention and embedding tables always convert. Exponentials, norms, sums and residual
    additions never do. The rest convert if their operands already have. All accumulate in f32.
    A product that turns integer positions into the angles of a sine stays wide.
    With `dtype=f32`, every operator on narrow floats is widened instead.
    """

    name = "to-mixed-precision"
    dtype: Literal["bf16", "f16", "f32"] = "bf16"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        delicate = {inner for function in graph_functions(op) for inner in angle_ops(function)}
        rewrite_graphs(op, Convert(DType[self.dtype.upper()], delicate))
