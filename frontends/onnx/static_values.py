"""Computing a value of the graph at compile time, where an op needs it as a shape or an axis.

The elements of a folded tensor are Python numbers, or sizes with symbols.
"""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any, NoReturn

import numpy as np
from xdsl.ir import SSAValue

from meshloom.core.dtypes import DType
from meshloom.core.errors import ModelError
from meshloom.core.sizes import Expr, Size, in_order, leaves, maximum, minimum
from meshloom.dialects.relax.operator import TensorOp
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.relax.rules import resized
from meshloom.dialects.relax.types import spec_of
from meshloom.frontends.graph import Value
from meshloom.frontends.onnx.draft import Draft
from meshloom.frontends.onnx.reading import Array, loaded

MAX_FOLDED_ELEMENTS = 4096
MAX_FIXED_ELEMENTS = 64

_NUMERIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("add", "subtract", "multiply", "divide", "power")},
    **{name: getattr(np, name) for name in ("floor_divide", "fmod", "minimum", "maximum", "abs")},
    **{name: getattr(np, name) for name in ("negative", "floor", "ceil", "square", "sqrt")},
    **{name: getattr(np, name) for name in ("exp", "log", "equal", "not_equal")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tanh")},
    **{name: getattr(np, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    "less": np.less,
    "less_equal": np.less_equal,
    "relu": lambda x: np.maximum(x, 0),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "cast": lambda x: x,
}
_SYMBOLIC: dict[str, Callable[..., Size]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "minimum": minimum,
    "maximum": maximum,
    "square": lambda x: x * x,
    "relu": lambda x: maximum(x, 0),
    "abs": lambda x: maximum(x, -x),
    **dict.fromkeys(("floor", "ceil", "cast"), lambda x: x),
}
_HOLD_SIZES = DType.I32, DType.I64, DType.F32, DType.F64
_COMBINERS = {"sum": "add", "prod": "multiply", "min": "minimum", "max": "maximum"}


@dataclass
class Pins:
    """What must stay as it is in the example: the values of some inputs, and some symbols.

    If the result of a loop is needed at compile time, it `unrolls` all loops.
    """

    inputs: set[str] = field(default_factory=set)
    symbols: set[Expr] = field(default_factory=set)
    unrolls: bool = False

    def __len__(self) -> int:
        return len(self.inputs) + len(self.symbols) + self.unrolls


class _NotConstantError(ModelError):
    """`peek` came to something that only `demand` may decide."""


class Folder:
    """`given` are the symbols whose example values come from the user, and can so be pinned."""

    def __init__(
        self, graph: Draft, examples: Mapping[str, Any], given: set[Expr], pins: Pins
    ) -> None:
        self.weights_read: set[str] = set()
        self._graph, self._examples, self._given, self._pins = graph, examples, given, pins
        self._known: dict[SSAValue, Array] = {}
        self._opaque: set[SSAValue] = set()
        self._may_assume = True

    @property
    def unrolls(self) -> bool:
        return self._pins.unrolls

    def demand(self, value: Value) -> Array:
        """Reads weights, fixes inputs and makes assumptions about symbols, as far as it must."""
        pending = [value.ssa]
        while pending:
            top = pending[-1]
            operands = top.owner.inputs if isinstance(top.owner, TensorOp) else ()
            if top in self._known:
                pending.pop()
            elif top in self._opaque and not self._may_assume:
                raise _NotConstantError
            elif missing := [each for each in operands if each not in self._known]:
                pending += missing
            else:
                self._known[top] = self._compute(top, [self._known[each] for each in operands])
        return self._known[value.ssa]

    def peek(self, value: Value) -> Array | None:
        """The elements, if they follow from constants and sizes with no assumption."""
        if self._graph.depends_on_inputs(value):
            return None
        self._may_assume = False
        try:
            return self.demand(value)
        except ModelError:
            self._opaque.add(value.ssa)
            return None
        finally:
            self._may_assume = True

    def number(self, value: Value) -> float | None:
        """The one constant that all its elements are, if `peek` finds that."""
        while isinstance(op := value.ssa.owner, TensorOp) and op.OPERATOR.name == "broadcast":
            value = Value(self._graph, op.inputs[0])
        found = self.peek(value) if all(size == 1 for size in value.shape) else None
        return None if found is None or isinstance(found.item(), Expr) else found.item()

    def static(self, size: Size) -> int:
        """Its value in the example, which its symbols then keep."""
        if isinstance(size, int):
            return size
        self._assume()
        for name in in_order(leaves(size) - self._given):
            raise ModelError(f"it needs a number for the size {name}; give example inputs")
        self._pins.symbols |= leaves(size)
        return self._graph.assumptions.example(size)

    def _assume(self) -> None:
        if not self._may_assume:
            raise _NotConstantError

    def _compute(self, value: SSAValue, operands: list[Array]) -> Array:
        if not isinstance(op := value.owner, TensorOp):
            return self._argument(value)
        shape = tuple(map(self.static, spec_of(value).shape))
        if math.prod(shape) > MAX_FOLDED_ELEMENTS:
            _too_large()
        try:
            return np.asarray(self._apply(op, shape, *operands), object).reshape(shape)
        except IndexError:
            raise ModelError("an index that it needs lies outside its tensor") from None

    def _argument(self, value: SSAValue) -> Array:
        self._assume()
        if value not in self._graph.names:
            self._pins.unrolls |= isinstance(value.owner, CallTIROp)
            raise ModelError("it needs the state of a loop at compile time")
        name, (shape, dtype) = self._graph.names[value], spec_of(value)
        count = math.prod(map(self._graph.assumptions.example, shape))
        if not self._graph.depends_on_inputs(Value(self._graph, value)):
            if count > MAX_FOLDED_ELEMENTS:
                _too_large()
            self.weights_read.add(name)
            return _elements(loaded(self._graph.weights[name]), dtype)
        problem = f'it needs the values of the input "{name}" at compile time'
        if len(shape) > 1 or count > MAX_FIXED_ELEMENTS:
            limit = f"only a number or a vector of up to {MAX_FIXED_ELEMENTS} can be fixed"
            raise ModelError(f"{problem}, but {limit}")
        if name not in self._examples:
            raise ModelError(f"{problem}; give an example of it")
        self._pins.inputs.add(name)
        return np.array(self._examples[name].tolist(), object)

    def _apply(self, op: TensorOp, shape: tuple[int, ...], *x: Array) -> Any:
        name, options, dtype = op.OPERATOR.name, op.options, spec_of(op.result).dtype
        axis, step = options.get("axis", 0), options.get("step", 1)
        if name in _NUMERIC:
            scalar = partial(self._scalar, name, spec_of(op.inputs[0]).dtype, dtype)
            return np.frompyfunc(scalar, len(x), 1)(*x)
        if name in _COMBINERS:
            combine, axes = partial(self._scalar, _COMBINERS[name], dtype, dtype), options["axes"]
            rows = np.moveaxis(x[0], axes, range(-len(axes), 0)).reshape(math.prod(shape), -1)
            least, greatest = dtype.limits
            start = {"sum": 0, "prod": 1, "min": greatest, "max": least}[name]
            return [reduce(combine, list(row) or [start]) for row in rows]
        if name.startswith("scatter"):
            return self._scattered(name.partition("_")[2], dtype, axis, *x)
        match name:
            case "constant":
                return np.resize(_elements(np.array(options["values"]), dtype), shape)
            case "arange":
                sizes = [options.get("start", 0) + step * i for i in range(math.prod(shape))]
                return [self._scalar("cast", DType.I64, dtype, size) for size in sizes]
            case "reshape":
                return x[0]
            case "transpose":
                return x[0].transpose(options["order"])
            case "broadcast":
                return np.broadcast_to(x[0], shape)
            case "repeat":
                return np.repeat(x[0], options["times"], axis)
            case "concat":
                return np.concatenate(x, axis)
            case "slice":
                first = self.static(options.get("start", 0))
                return x[0].take(first + step * np.arange(shape[axis]), axis)
            case "take":
                return x[0].take(self._indices(x[1]), axis)
            case "take_along":
                return np.take_along_axis(x[0], self._indices(x[1]), axis)
            case "where":
                return np.where(x[0].astype(bool), x[1], x[2])
            case "cumsum":
                return x[0].cumsum(axis)
            case "cumprod":
                return x[0].cumprod(axis)
            case "matmul":
                return x[0] @ x[1]
            case "linear":
                return x[0] @ x[1].T
            case "argmax" | "argmin":
                return getattr(self._numbers(x[0]), name)(axis)
            case "argsort" | "topk":
                is_falling = options.get("descending", name == "topk" and options.get("largest", 1))
                order = self._numbers(-x[0] if is_falling else x[0]).argsort(axis, kind="stable")
                return order.take(range(shape[axis]), axis)
        raise ModelError(f"it needs the result of relax.{name} at compile time")

    def _scattered(
        self, combiner: str, dtype: DType, axis: int, x: Array, indices: Array, values: Array
    ) -> Array:
        result, places = x.copy(), np.broadcast_to(self._indices(indices), values.shape)
        combine = combiner and partial(self._scalar, _COMBINERS[combiner], dtype, dtype)
        for at, value in np.ndenumerate(values):
            place: Any = resized(at, axis % x.ndim, int(places[at]))
            result[place] = combine(result[place], value) if combine else value
        return result

    def _numbers(self, x: Array) -> Array:
        found = [self.static(each) if isinstance(each, Expr) else each for each in x.flat]
        return np.array(found).reshape(x.shape)

    def _indices(self, indices: Array) -> Array:
        found = np.array(list(map(self.static, indices.flat)), np.int64).reshape(indices.shape)
        if (found < 0).any():
            raise IndexError
        return found

    def _scalar(self, name: str, source: DType, target: DType, *operands: Any) -> Any:
        if any(isinstance(each, Expr) for each in operands):
            is_whole = all(not isinstance(n, float) or n.is_integer() for n in operands)
            sizes = [n if isinstance(n, Expr) else int(n) for n in operands] if is_whole else []
            if sizes and (found := self._symbolic(name, source, target, *sizes)) is not None:
                return found
            operands = tuple(self.static(n) if isinstance(n, Expr) else n for n in operands)
        with np.errstate(all="ignore"):
            result = _NUMERIC[name](*(np.array(n).astype(source.library_name) for n in operands))
            return _elements(np.asarray(result), target).item()

    def _symbolic(self, name: str, source: DType, target: DType, *sizes: Size) -> Size | None:
        simplify = self._graph.assumptions.simplify
        difference = sizes[0] - (0 if len(sizes) == 1 else sizes[1])
        if name in _SYMBOLIC and target in _HOLD_SIZES:
            return simplify(_SYMBOLIC[name](*sizes))
        if name == "floor_divide" and not self._is_negative(sizes[1] - 1):
            return simplify(sizes[0] // sizes[1])
        if name in ("less", "less_equal"):
            return self._is_negative(difference - int(name == "less_equal"))
        if target is DType.BOOL:
            return self.is_zero(difference) == (name == "equal")
        return None

    def _is_negative(self, size: Size) -> bool:
        assumptions = self._graph.assumptions
        if not (assumptions.proves(size) or assumptions.proves(-1 - size)):
            self._assume()
        return assumptions.is_negative(size)

    def is_zero(self, size: Size) -> bool:
        assumptions = self._graph.assumptions
        if assumptions.proves(size - 1) or assumptions.proves(-1 - size) or size == 0:
            return size == 0
        self._assume()
        if holds := assumptions.example(size) == 0:
            assumptions.require_equal(size, 0)
        else:
            assumptions.require(maximum(size, -size) - 1)
        return holds


def _elements(array: Array, dtype: DType) -> Array:
    """Rounded to the type, as Python numbers."""
    with np.errstate(all="ignore"):
        typed = array.astype(dtype.library_name)
    return (typed.astype(float) if dtype.is_float else typed).astype(object)


def _too_large() -> NoReturn:
    raise ModelError(f"it needs a tensor of over {MAX_FOLDED_ELEMENTS} elements at compile time")
