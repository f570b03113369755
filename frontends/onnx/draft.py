"""The graph while an ONNX model is imported.

Rules emit ops freely, shape arithmetic included. What was needed only at compile time, or was fused
into something else, is left unused, and `finish` drops it.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from onnx import SparseTensorProto, TensorProto
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from meshloom.core.bounds import Ranges
from meshloom.core.dtypes import DType
from meshloom.core.errors import ModelError
from meshloom.core.sizes import Size
from meshloom.dialects.relax.defined import Definition
from meshloom.dialects.relax.function import entry_function, parameters, update_signature
from meshloom.dialects.relax.operator import producer
from meshloom.dialects.relax.options import Options
from meshloom.dialects.relax.pointwise import MAX_INLINE_ELEMENTS
from meshloom.dialects.syntax import Spec
from meshloom.frontends.assumptions import Assumptions
from meshloom.frontends.graph import Graph, Value, Written
from meshloom.frontends.imported import External
from meshloom.frontends.onnx.reading import Array, contents, loaded

MAX_OPS = 200_000


class TooLargeError(ModelError):
    """It ends the import, where other errors are collected."""


class Draft(Graph):
    """Equal ops are emitted once, so that patterns can compare values by identity."""

    def __init__(self, assumptions: Assumptions, path: Path | None) -> None:
        super().__init__(assumptions)
        self.names: dict[SSAValue, str] = {}
        self.weights: dict[str, Array | External] = {}
        self._path = path
        self._input_names: set[str] = set()
        self._from_inputs: set[SSAValue] = set()
        self._emitted: dict[tuple[Any, ...], Value] = {}
        self._stored: dict[str, tuple[TensorProto | SparseTensorProto, Value]] = {}

    def emit(self, name: str, *operands: Value, **options: Any) -> Value:
        if name == "reshape" and (inner := producer(operands[0].ssa, "reshape")):
            return Value(self, inner.inputs[0]).reshape(options["shape"])
        key = (name, Options.of(options), *(operand.ssa for operand in operands))
        if key not in self._emitted:
            if len(self._emitted) == MAX_OPS:
                raise TooLargeError(f"the model unrolls to more than {MAX_OPS:,} operations")
            self._emitted[key] = super().emit(name, *operands, **options)
            if any(map(self.depends_on_inputs, operands)):
                self._from_inputs.add(self._emitted[key].ssa)
        return self._emitted[key]

    def call(
        self, definition: Definition, operands: Sequence[Value], options: Mapping[str, Any]
    ) -> list[Value]:
        results = super().call(definition, operands, options)
        if any(map(self.depends_on_inputs, operands)):
            self._from_inputs.update(each.ssa for each in results)
        return results

    @contextmanager
    def stepping(
        self, axes: Ranges, state: Sequence[Spec]
    ) -> Iterator[tuple[list[Value], list[Written]]]:
        try:
            with super().stepping(axes, state) as (values, ops):
                self._from_inputs.update(each.ssa for each in values)
                yield values, ops
        finally:
            self._emitted = {key: x for key, x in self._emitted.items() if x.ssa.owner.parent}

    def depends_on_inputs(self, value: Value) -> bool:
        """On their values, that is. Their sizes do not count."""
        return value.ssa in self._from_inputs

    def input(self, name: str, spec: Spec) -> Value:
        value = self.argument("input", name, spec)
        self._from_inputs.add(value.ssa)
        self._input_names.add(name)
        self.names[value.ssa] = name
        return value

    def stored(self, name: str, tensor: TensorProto | SparseTensorProto) -> Value:
        """A weight, or a constant if it is one number or a few integers.

        Subgraphs and functions may each use a name for another tensor, which then gets a suffix.
        """
        for free in (f"{name}#{n}" if n else name for n in count()):
            if free in self._stored and self._stored[free][0] == tensor:
                return self._stored[free][1]
            if free not in self._stored and free not in self._input_names:
                break
        data = contents(tensor, self._path)
        dtype = data.dtype if isinstance(data, External) else _dtype_of(data)
        if math.prod(data.shape) <= (1 if dtype.is_float else MAX_INLINE_ELEMENTS):
            value = self.constant(data := loaded(data))
        else:
            value = self.argument("weight", free, Spec(data.shape, dtype))
            self.names[value.ssa] = free
        self.weights[free], self._stored[free] = data, (tensor, value)
        return value

    def constant(self, array: Array) -> Value:
        dtype = _dtype_of(array)
        values = array.astype(float if dtype.is_float else int).ravel().tolist() or [0]
        starts = range(0, len(values), MAX_INLINE_ELEMENTS)
        if len(starts) == 1:
            return self.emit("constant", shape=array.shape, dtype=dtype, values=tuple(values))
        parts = (self.constant(array.ravel()[at : at + MAX_INLINE_ELEMENTS]) for at in starts)
        return self.emit("concat", *parts, axis=0).reshape(array.shape)

    def vector(self, sizes: Sequence[Size]) -> Value:
        parts = [self.tensor(size, DType.I64).reshape((1,)) for size in sizes]
        if not parts:
            return self.tensor(0, DType.I64).broadcast((0,))
        return parts[0] if len(parts) == 1 else self.emit("concat", *parts, axis=0)

    def finish(self, results: Sequence[Value]) -> ModuleOp:
        block, kept = self._block, {each.ssa for each in results}
        for op in reversed(list(block.ops)):
            if not any(each.first_use or each in kept for each in op.results):
                self._remove(op)
        function = entry_function(module := super().finish(results))
        arguments = parameters(function)
        unused = {p.value for p in arguments if p.role == "weight" and p.value.first_use is None}
        for value in sorted(unused, key=lambda value: -value.index):
            block.erase_arg(value)
        update_signature(function, [p.attributes for p in arguments if p.value not in unused])
        return module


def _dtype_of(array: Array) -> DType:
    if (dtype := DType.named(array.dtype.name)) is None:
        raise ModelError(f"the element type {array.dtype} is not supported")
    return dtype
