"""Finding the values that constants and weights push out of a 16-bit type's range.

Each value has a scale: how far from 1 the known numbers on the way to it take it. Data count as 1.
The scale follows each kernel's arithmetic, so a norm or a softmax brings it back to 1 whether it is
one op or many.
"""

import math
from collections.abc import Iterable, Mapping
from functools import lru_cache

from xdsl.dialects import func
from xdsl.dialects.builtin import FloatAttr
from xdsl.ir import SSAValue

from meshloom.core.dtypes import DType
from meshloom.dialects.relax.function import parameters
from meshloom.dialects.relax.marks import MAGNITUDE
from meshloom.dialects.relax.operator import ALWAYS, TensorOp, producer
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.rewriting import Kernels
from meshloom.dialects.tir.kernel import Kernel
from meshloom.dialects.tir.terms import Apply, Const, Load, Term, const, walk
from meshloom.passes.precision.views import is_view

_LEAST_NORMAL = {DType.F16: 2.0**-14, DType.BF16: 2.0**-126, DType.F32: 2.0**-126}
_KEEPING = frozenset({"add", "sub", "max", "min", "select", "neg", "abs", "cast", "floor", "ceil"})
_POWERS = {"sqrt": 0.5, "rsqrt": -0.5}


def fits(magnitude: float, dtype: DType) -> bool:
    """Whether numbers up to this magnitude stay finite, and the greatest keep their digits."""
    return magnitude == 0 or _LEAST_NORMAL[dtype] <= const(magnitude, dtype).value < math.inf


def _scale(term: Term, known: Mapping[Term, float]) -> float:
    if not (isinstance(term, Apply) and term.dtype.is_float):
        return 1.0
    found = [known[arg] for arg in term.args if arg.dtype.is_float]
    if term.op == "mul":
        return found[0] * found[1] if all(found) else 0.0
    if term.op == "div":
        return found[0] / (found[1] or 1.0)
    if term.op in _POWERS:
        return math.pow(found[0] or 1.0, _POWERS[term.op])
    if term.op not in _KEEPING:
        return 1.0
    # A kernel's own factors, such as a mean's count, are left out above. Its epsilon is not.
    floats = (arg for arg in term.args if arg.dtype.is_float)
    sizes = (arg.value if isinstance(arg, Const) else known[arg] for arg in floats)
    return max((abs(size) for size in sizes if size > -math.inf), default=1.0)


@lru_cache(maxsize=1 << 12)
def _through(kernel: Kernel, scales: tuple[float, ...]) -> list[float]:
    """The scales of a kernel's outputs, from those of its inputs."""
    buffers = dict(zip(kernel.inputs, scales, strict=True))
    for block in kernel.blocks:
        known: dict[Term, float] = {}
        for term in walk(block.value):
            if isinstance(term, Load):
                known[term] = buffers.get(term.buffer, 1.0)
            else:
                known[term] = _scale(term, known)
        buffers[block.buffer] = max(known[block.value], buffers.get(block.buffer, 0.0))
    return [buffers.get(buffer, 1.0) for buffer in kernel.outputs]


def _finite(values: Iterable[float]) -> list[float]:
    return [abs(value) for value in values if math.isfinite(value)]


def out_of_range(function: func.FuncOp, kernels: Kernels, dtype: DType) -> set[SSAValue]:
    """The values that must not be converted to `dtype`."""
    scales: dict[SSAValue, float] = {}
    vanishing: set[SSAValue] = set()
    for weight in parameters(function):
        given = weight.attributes.get(MAGNITUDE)
        if isinstance(given, FloatAttr) and not fits(given.value.data, dtype):
            scales[weight.value] = given.value.data
    for op in function.body.block.ops:
        given_scales = tuple(scales.get(value, 1.0) for value in op.operands)
        if is_view(op):
            scales[op.results[0]] = max(given_scales)
            if not vanishing.isdisjoint(op.operands):
                vanishing.update(op.results)
        elif isinstance(op, TensorOp) and producer(op.result, "constant"):
            values = _finite(op.options["values"])
            scales[op.result] = max(values, default=0.0)
            if any(value and not const(value, dtype).value for value in values):
                vanishing.add(op.result)
        elif isinstance(op, TensorOp | CallTIROp) and set(given_scales) != {1.0}:
            found = _through(kernels.of(op), given_scales)
            # A trained matmul is taken to undo a moderate scale. Else scales would grow with depth.
            is_matmul = isinstance(op, TensorOp) and op.OPERATOR.precision is ALWAYS
            if not (is_matmul and all(fits(scale, dtype) for scale in (*given_scales, *found))):
                scales.update(zip(op.results, found, strict=True))
    return vanishing | {value for value, scale in scales.items() if not fits(scale, dtype)}
