"""Writing a relax function as arithmetic on values."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from xdsl.dialects import func
from xdsl.dialects.builtin import UNKNOWN_LOC, LocationAttr, ModuleOp, StringAttr
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from meshloom.core.bounds import Ranges
from meshloom.core.dtypes import DType
from meshloom.core.errors import ModelError
from meshloom.core.naming import Namer
from meshloom.core.sizes import Expr, Shape, Size, product
from meshloom.dialects.relax.defined import Definition, Uses
from meshloom.dialects.relax.function import REQUIRES, Role, update_signature
from meshloom.dialects.relax.operator import TensorOp, build
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.relax.rules import resized
from meshloom.dialects.relax.types import SizesAttr, TensorType, spec_of
from meshloom.dialects.rewriting import kernel_name
from meshloom.dialects.syntax import Spec
from meshloom.dialects.tir.kernel import Kernel
from meshloom.frontends.assumptions import Assumptions


class Written(NamedTuple):
    """An op that was taken out of the graph again."""

    name: str
    kernel: Kernel
    operands: tuple[SSAValue, ...]
    results: tuple[SSAValue, ...]
    is_operator: bool


class Graph:
    """`@main` while it is being written. Each new op gets the current `location`.

    Only if it `is_differentiated` does it keep what matters to nothing but its gradient.
    """

    def __init__(self, assumptions: Assumptions) -> None:
        self.assumptions = assumptions
        self.location: LocationAttr = UNKNOWN_LOC
        self.is_differentiated = False
        self._block = Block()
        self._roles: list[dict[str, Attribute]] = []
        self._namer = Namer()
        self._uses = Uses()

    def argument(self, role: Role, name: str, spec: Spec) -> Value:
        value = self._block.insert_arg(TensorType(spec), len(self._roles))
        value.name_hint = self._namer(name)
        self._roles.append({f"relax.{role}": StringAttr(name)})
        return Value(self, value)

    def emit(self, name: str, *operands: Value, **options: Any) -> Value:
        op = build(name, *(operand.ssa for operand in operands), **options)
        op.location = self.location
        self._block.add_op(op)
        return Value(self, op.result)

    def call(
        self, definition: Definition, operands: Sequence[Value], options: Mapping[str, Any]
    ) -> list[Value]:
        """A use of an operator that the user has defined."""
        op = self._uses.call(definition, [operand.ssa for operand in operands], options)
        op.location = self.location
        self._block.add_op(op)
        return [Value(self, result) for result in op.results]

    @contextmanager
    def stepping(
        self, axes: Ranges, state: Sequence[Spec]
    ) -> Iterator[tuple[list[Value], list[Written]]]:
        """Gives values for the state of a loop over these axes, and a list. On leaving, the new
        ops that depend on either have moved from the graph to the list.
        """
        arguments, before = Block(arg_types=map(TensorType, state)).args, self._block.last_op
        taken: list[Written] = []
        try:
            with self.assumptions.stepping(axes):
                yield [Value(self, argument) for argument in arguments], taken
        finally:
            taken += self._take_out(before, set(arguments), axes)

    def _take_out(
        self, before: Operation | None, moving: set[SSAValue], axes: Ranges
    ) -> Iterator[Written]:
        following, moved = before.next_op if before else self._block.first_op, []
        while op := following:
            following = op.next_op
            if not isinstance(op, TensorOp | CallTIROp):
                raise ModelError(f"a step of a loop cannot hold {op.name}")
            kernel = op.kernel if isinstance(op, TensorOp) else self._uses.kernels[op]
            if not (moving.isdisjoint(op.operands) and kernel.leaves.isdisjoint(dict(axes))):
                values = tuple(op.operands), tuple(op.results)
                yield Written(kernel_name(op), kernel, *values, isinstance(op, TensorOp))
                moving.update(op.results)
                moved.append(op)
        for op in moved:
            self._remove(op)

    def _remove(self, op: Operation) -> None:
        self._uses.forget(op)
        self._block.detach_op(op).drop_all_references()

    def finish(self, results: Sequence[Value]) -> ModuleOp:
        self._block.add_op(func.ReturnOp(*(result.ssa for result in results)))
        function = func.FuncOp("main", ((), ()), Region(self._block))
        update_signature(function, self._roles)
        if self.assumptions.requirements:
            function.attributes[REQUIRES] = SizesAttr(tuple(self.assumptions.requirements))
        self._uses.declare(module := ModuleOp([function]))
        return module

    def tensor(self, operand: Operand, dtype: DType) -> Value:
        """The operand in this type. A scalar becomes a tensor of rank 0."""
        if isinstance(operand, Value):
            return operand.cast(dtype)
        if isinstance(operand, Expr):
            return self.emit("arange", shape=(), dtype=dtype, start=operand)
        if dtype is DType.BOOL:
            operand = operand != 0
        number = float(operand) if dtype.is_float else int(operand)
        return self.emit("constant", shape=(), dtype=dtype, values=(number,))

    def positions(self, shape: Shape, axis: int) -> Value:
        """Each element's index along `axis`, in a form that broadcasts to `shape`."""
        row = self.emit("arange", shape=(shape[axis],), dtype=DType.I64)
        return row.reshape((shape[axis], *(1,) * (len(shape[axis:]) - 1)))

    def pointwise(self, name: str, *operands: Value) -> Value:
        shape = self.common_shape(*(operand.shape for operand in operands))
        return self.emit(name, *(operand.aligned(shape) for operand in operands))

    def common_shape(self, *shapes: Shape) -> Shape:
        """The shape to which these broadcast in the example."""
        rank = max(map(len, shapes))
        columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
        return tuple(
            max(sizes, key=lambda size: (self.assumptions.example(size) != 1, size != 1))
            for sizes in columns
        )


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of a graph. A scalar beside it takes its type. What changes nothing emits no op."""

    graph: Graph
    ssa: SSAValue

    @property
    def shape(self) -> Shape:
        return spec_of(self.ssa).shape

    @property
    def dtype(self) -> DType:
        return spec_of(self.ssa).dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def wide(self) -> Value:
        """In the type in which arithmetic on it is done."""
        return self.cast(self.dtype.wide)

    def apply(self, name: str, *others: Operand) -> Value:
        """The pointwise operator `name`, with this value as its first operand."""
        return self.graph.pointwise(name, self, *map(self.like, others))

    def like(self, operand: Operand) -> Value:
        return self.graph.tensor(operand, self.dtype)

    def __add__(self, other: Operand) -> Value:
        return self.apply("add", other)

    def __sub__(self, other: Operand) -> Value:
        return self.apply("subtract", other)

    def __mul__(self, other: Operand) -> Value:
        return self.apply("multiply", other)

    def __truediv__(self, other: Operand) -> Value:
        return self.apply("divide", other)

    def __neg__(self) -> Value:
        return self.apply("negative")

    def __abs__(self) -> Value:
        return self.apply("abs")

    def __invert__(self) -> Value:
        return self.apply("not")

    def __and__(self, other: Operand) -> Value:
        return self.apply("and", other)

    def __or__(self, other: Operand) -> Value:
        return self.apply("or", other)

    def __lt__(self, other: Operand) -> Value:
        return self.apply("less", other)

    def __gt__(self, other: Operand) -> Value:
        return self.like(other) < self

    def __le__(self, other: Operand) -> Value:
        return self.apply("less_equal", other)

    def __ge__(self, other: Operand) -> Value:
        return self.like(other) <= self

    def equals(self, other: Operand) -> Value:
        return self.apply("equal", other)

    def where(self, condition: Value, otherwise: Operand) -> Value:
        """This value where the condition holds."""
        return self.graph.pointwise("where", condition, self, self.like(otherwise))

    def cast(self, dtype: DType) -> Value:
        return self if dtype is self.dtype else self.graph.emit("cast", self, dtype=dtype)

    def detach(self) -> Value:
        """The same values, through which no gradient passes."""
        is_needed = self.graph.is_differentiated and self.dtype.is_float
        return self.graph.emit("detach", self) if is_needed else self

    def with_gradient_of(self, stand_in: Callable[[], Value]) -> Value:
        """The same values, with the gradient that the result of `stand_in` would have."""
        if not (self.graph.is_differentiated and self.dtype.is_float):
            return self
        return self.graph.emit("detach", self, self.like(stand_in()).broadcast(self.shape))

    def with_slope(self, x: Value, slope: Callable[[], Value]) -> Value:
        """The same values, with this as their derivative with respect to `x`."""
        return self.with_gradient_of(lambda: slope().detach() * x)

    def transpose(self, order: Sequence[int]) -> Value:
        if list(order) == sorted(order):
            return self
        return self.graph.emit("transpose", self, order=tuple(order))

    def slice(self, axis: int, start: Size, length: Size, step: int = 1) -> Value:
        shape = resized(self.shape, axis, length)
        if (start, step, shape) == (0, 1, self.shape):
            return self
        return self.graph.emit("slice", self, shape=shape, axis=axis, start=start, step=step)

    def fit(self, shape: Shape) -> Value:
        """The same tensor, under sizes that are written otherwise but required to be equal."""
        result = self
        for axis, (own, wanted) in enumerate(zip(self.shape, shape, strict=True)):
            if own != wanted:
                self.graph.assumptions.require_equal(own, wanted)
                result = result.slice(axis, 0, wanted)
        return result

    def reshape(self, shape: Shape) -> Value:
        if shape == self.shape:
            return self
        source = self
        if product(shape) != product(self.shape):
            source = self.flatten().fit((product(shape),))
        return self.graph.emit("reshape", source, shape=shape)

    def flatten(self) -> Value:
        return self.reshape((product(self.shape),))

    def aligned(self, shape: Shape) -> Value:
        """The same tensor, with each size either 1 or the one that `shape` has there."""
        example = self.graph.assumptions.example
        pairs = zip(self.shape, shape[len(shape) - self.rank :], strict=True)
        return self.fit(tuple(1 if own != n and example(own) == 1 else n for own, n in pairs))

    def broadcast(self, shape: Shape) -> Value:
        source = self.aligned(shape)
        if source.shape == shape:
            return source
        return self.graph.emit("broadcast", source, shape=shape)


Operand: TypeAlias = Value | Size | float
