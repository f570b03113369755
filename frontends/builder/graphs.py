"""A relax graph, written by a user."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import numpy as np
from xdsl.dialects.builtin import FileLineColLoc, IntAttr, ModuleOp, NameLoc, StringAttr

from meshloom.core.dtypes import DType
from meshloom.core.errors import CompileError
from meshloom.core.sizes import Expr, Shape
from meshloom.dialects.relax.defined import Definition
from meshloom.dialects.relax.function import Role
from meshloom.dialects.syntax import Spec
from meshloom.dialects.verifier import verify
from meshloom.frontends import graph as writing
from meshloom.frontends.assumptions import Assumptions
from meshloom.frontends.builder.arithmetic import (
    Arithmetic,
    dtype_from,
    number_from,
    operand_types,
    shape_from,
    size_from,
)


def _callers_line() -> FileLineColLoc:
    frame: FrameType = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("meshloom."):
        frame = frame.f_back
    return FileLineColLoc(StringAttr(frame.f_code.co_filename), IntAttr(frame.f_lineno), IntAttr(0))


class Graph:
    """Declare its arguments, compute with them, and `finish` it into a module for `ml.compile`."""

    def __init__(self) -> None:
        self._graph: writing.Graph | None = writing.Graph(Assumptions({}, ()))
        self._names: set[str] = set()

    def input(self, name: str, shape: Sequence[object], dtype: object = "f32") -> Tensor:
        """What the caller passes. A size that is text is symbolic: `("batch", 64)`."""
        return self._argument("input", name, shape, dtype)

    def weight(self, name: str, shape: Sequence[object], dtype: object = "f32") -> Tensor:
        """What is loaded once, from `ml.compile`'s `weights`."""
        return self._argument("weight", name, shape, dtype)

    def state(self, name: str, shape: Sequence[object], dtype: object = "f32") -> Tensor:
        """What starts as zeros, and keeps its updates between calls."""
        return self._argument("state", name, shape, dtype)

    def constant(self, values: object, dtype: object = "f32") -> Tensor:
        """A number, or nested lists of up to 16."""
        given, kind = np.array(values, object), dtype_from(dtype)
        numbers = tuple(number_from(number, kind) for number in given.flat)
        return self._emit("constant", shape=given.shape, dtype=kind, values=numbers)

    def arange(self, length: object, dtype: object = "i64") -> Tensor:
        return self._emit("arange", shape=shape_from([length]), dtype=dtype_from(dtype))

    def finish(self, *results: Tensor) -> ModuleOp:
        module = self._open().finish([self.value_of(result) for result in results])
        self._graph = None
        verify(module)
        return module

    def _open(self) -> writing.Graph:
        if self._graph is None:
            raise CompileError("the graph is finished; start another")
        self._graph.location = NameLoc(StringAttr(""), _callers_line())
        return self._graph

    def _argument(self, role: Role, name: str, shape: object, dtype: object) -> Tensor:
        spec = Spec(shape_from(shape), dtype_from(dtype))
        if not isinstance(name, str) or not name or name in self._names:
            raise CompileError(f"each argument needs a name of its own, not {name!r}")
        if role != "input" and any(isinstance(size, Expr) for size in spec.shape):
            raise CompileError(f'the {role} "{name}" cannot have a symbolic size')
        self._names.add(name)
        return Tensor(self, self._open().argument(role, name, spec))

    def value_of(self, tensor: object) -> writing.Value:
        if not isinstance(tensor, Tensor):
            raise CompileError(f"expected a tensor of the graph, not a {type(tensor).__name__}")
        if tensor.graph is not self:
            raise CompileError("a tensor belongs to another graph")
        return tensor.value

    def _value(self, operand: object, dtype: DType) -> writing.Value:
        if isinstance(operand, Tensor):
            return self.value_of(operand)
        given = size_from(operand) if isinstance(operand, Expr) else number_from(operand, dtype)
        return self._open().tensor(given, dtype)

    def _emit(self, name: str, *operands: writing.Value, **options: Any) -> Tensor:
        return Tensor(self, self._open().emit(name, *operands, **options))


@dataclass(frozen=True, eq=False)
class Tensor(Arithmetic):
    graph: Graph
    value: writing.Value

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def element_type(self) -> DType:
        return self.value.dtype

    def operate(self, name: str, operands: Sequence[object], **options: Any) -> Tensor:
        types = operand_types(name, operands)
        pairs = list(zip(operands, types, strict=True))
        narrow = next((t for x, t in pairs if t.is_narrow and not isinstance(x, Tensor)), None)
        if narrow is None:
            return self.graph._emit(name, *map(self.graph._value, operands, types), **options)
        # A number is not rounded to 16 bits; the result is.
        values = (self.graph._value(x, t.wide).cast(t.wide) for x, t in pairs)
        result = self.graph._emit(name, *values, **options)
        return result.cast(narrow) if result.element_type.is_float else result

    def call(
        self,
        definition: Definition,
        operands: Sequence[object],
        types: Sequence[DType],
        options: Mapping[str, Any],
    ) -> list[Tensor]:
        """A user's operator, on operands of this tensor's graph. Numbers take these `types`."""
        values = list(map(self.graph._value, operands, types))
        return [Tensor(self.graph, v) for v in self.graph._open().call(definition, values, options)]

    def __matmul__(self, other: Tensor) -> Tensor:
        return self.operate("matmul", [self, other])

    def __repr__(self) -> str:
        return f"Tensor<{Spec(self.shape, self.element_type)}>"
