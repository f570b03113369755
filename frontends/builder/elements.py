"""The elements and indices that a kernel's definition computes with."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from meshloom.core.dtypes import DType
from meshloom.core.errors import CompileError
from meshloom.core.sizes import Expr, Shape, Size, maximum, minimum
from meshloom.dialects.relax.operator import OPS
from meshloom.dialects.syntax import Spec
from meshloom.dialects.tir import terms
from meshloom.dialects.tir.terms import Buffer, Term
from meshloom.frontends.builder.arithmetic import Arithmetic, number_from, operand_types

# Indices stay polynomials, since sharding, fusion and tiling read their rules from those.
_ON_SIZES: dict[str, Callable[..., Size]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "floor_divide": operator.floordiv,
    "negative": operator.neg,
    "minimum": minimum,
    "maximum": maximum,
}
_ON_ORDER: dict[str, Callable[[Size, Size], Term]] = {
    "less": terms.is_less,
    "less_equal": lambda left, right: terms.is_less(left, right + 1),
}


def _as_size(operand: object) -> Size | None:
    given = operand.value if isinstance(operand, Element) else operand
    return given if isinstance(given, int | Expr) and not isinstance(given, bool) else None


@dataclass(frozen=True, eq=False)
class Element(Arithmetic):
    """An index, or a term. A 16-bit float is held in f32, and rounded only as a result."""

    value: Term | Size
    declared: DType | None = None

    @property
    def element_type(self) -> DType | None:
        return self.declared

    def operate(self, name: str, operands: Sequence[object], **options: Any) -> Element:
        return operate(name, operands, **options)

    def __mod__(self, other: object) -> Any:
        left, right = _as_size(self), _as_size(other)
        if left is None or right is None or not _divides(right):
            return super().__mod__(other)
        return Element(left % right)


def _divides(size: Size) -> bool:
    """Whether polynomials can be divided by it: they take a divisor to be positive."""
    if size == 0:
        raise CompileError("an index is divided by zero")
    return size > 0 if isinstance(size, int) else size.atom is not None and not size.leaves - {size}


def term_of(operand: object, dtype: DType) -> Term:
    """In the type in which `dtype` is computed."""
    given = operand.value if isinstance(operand, Element) else operand
    if isinstance(given, Term):
        return given
    if isinstance(operand, Element | Expr):
        assert isinstance(given, int | Expr)
        return terms.cast(terms.index_value(given), dtype.wide)
    return terms.const(number_from(given, dtype), dtype.wide)


def operate(name: str, operands: Sequence[object], **options: Any) -> Element:
    """What `relax.<name>` computes for tensors of rank 0."""
    sizes = [size for size in map(_as_size, operands) if size is not None]
    if len(sizes) == len(operands) == 2 - (name == "negative") and not options:
        if name in _ON_ORDER:
            return Element(_ON_ORDER[name](*sizes), DType.BOOL)
        if name in _ON_SIZES and (name != "floor_divide" or _divides(sizes[1])):
            return Element(_ON_SIZES[name](*sizes))
    types, definition = operand_types(name, operands), OPS[name].OPERATOR
    declared = definition.kernel([Spec((), dtype) for dtype in types], **options).outputs[0]
    kernel = definition.kernel([Spec((), dtype.wide) for dtype in types], **options)
    if declared.shape or len(kernel.body) != 1 or kernel.blocks[0].axes:
        raise CompileError(f"{name} works on tensors, not on the elements inside a kernel")
    given = zip(kernel.inputs, operands, types, strict=True)
    loads: dict[Term, Term] = {buffer[()]: term_of(x, dtype) for buffer, x, dtype in given}
    return Element(terms.widen(terms.replace_terms(kernel.blocks[0].value, loads)), declared.dtype)


@dataclass(frozen=True, eq=False)
class Array:
    """An operand of a kernel, or a tensor that it has computed."""

    buffer: Buffer
    element_type: DType

    __iter__ = None

    @property
    def shape(self) -> Shape:
        return self.buffer.shape

    @property
    def dtype(self) -> str:
        return self.element_type.text

    def __getitem__(self, index: object) -> Element:
        """Zero outside the array."""
        entries = index if isinstance(index, tuple | list) else (index,)
        if len(entries) != len(self.shape):
            raise CompileError(
                f"{self.buffer.name} has {len(self.shape)} dimensions, "
                f"and is given {len(entries)} indices"
            )
        return Element(terms.widen(self.buffer[tuple(map(_entry, entries))]), self.element_type)


def _entry(given: object) -> Size | Term:
    if isinstance(given, int) and given < 0:
        raise CompileError(f"the index {given} does not count from the end; add the size to it")
    if (size := _as_size(given)) is not None:
        return size
    if isinstance(given, Element) and given.dtype in ("i32", "i64"):
        return given.value
    kind = given.dtype if isinstance(given, Element) else type(given).__name__
    raise CompileError(f"an index is a size, or a value of type i32 or i64, not {kind}")
