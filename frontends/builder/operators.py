"""Calling operators, built in or the user's own."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from meshloom.core.dtypes import DType
from meshloom.core.errors import CompileError
from meshloom.core.precision import Rule
from meshloom.dialects.relax.defined import DEFINITIONS, Definition
from meshloom.dialects.relax.operator import OPS
from meshloom.dialects.syntax import Spec
from meshloom.dialects.text.module import parse
from meshloom.dialects.tir.kernel import Kernel
from meshloom.dialects.tir.ops import FuncOp
from meshloom.dialects.tir.reader import read_kernel
from meshloom.frontends.builder import elements
from meshloom.frontends.builder.arithmetic import operand_types, options_from
from meshloom.frontends.builder.graphs import Tensor
from meshloom.frontends.builder.kernels import from_function, from_text, symbols_of


def _tensor_among(operands: Sequence[object]) -> Tensor | None:
    return next((operand for operand in operands if isinstance(operand, Tensor)), None)


def built_in(name: str, /, *operands: object, **options: Any) -> Any:
    """`relax.<name>` on the tensors of a graph, or on elements inside a kernel."""
    tensor = _tensor_among(operands)
    operate = elements.operate if tensor is None else tensor.operate
    return operate(name, operands, **options_from(options))


class Op:
    """A user's operator. Call it on the tensors of a graph, or `bind` it to a PyTorch op."""

    def __init__(self, source: Callable[..., object] | str, precision: object = None) -> None:
        self._types: list[DType] | None = None
        self._write: Callable[[Sequence[Spec], Mapping[str, Any]], Kernel]
        if isinstance(source, str):
            name, kernel = _read(source)
            self.operands = [buffer.name for buffer in kernel.inputs]
            self.options = symbols_of(kernel)
            self._write, self._types = partial(from_text, kernel), [b.dtype for b in kernel.inputs]
        elif inspect.isfunction(source):
            name, parameters = source.__name__, inspect.signature(source).parameters.values()
            self.operands = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD][1:]
            self.options = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
            self._write, self.__doc__ = partial(from_function, source), source.__doc__
        else:
            raise CompileError(f"an op is a function, or the text of a tir.func, not {source!r}")
        if name in OPS:
            raise CompileError(f"relax.{name} is built in; give your op another name")
        rule = None if precision is None else Rule.of(precision)
        self.definition = DEFINITIONS[f"relax.{name}"] = Definition(name, self._kernel, rule)

    def _kernel(self, operands: Sequence[Spec], options: Mapping[str, Any]) -> Kernel:
        try:
            return self._write(operands, options)
        except CompileError as error:
            raise CompileError(f"{self.definition.name}: {error}") from error.__cause__

    def number_type(self, position: int, usual: DType) -> DType:
        """The type that a number takes as this operand."""
        return self._types[position] if position < len(self._types or ()) and self._types else usual

    def __call__(self, *operands: object, **options: Any) -> Any:
        if (tensor := _tensor_among(operands)) is None:
            raise CompileError(f"{self.definition.name}: it is called on the tensors of a Graph")
        types = [self.number_type(n, t) for n, t in enumerate(operand_types("", operands))]
        results = tensor.call(self.definition, operands, types, options)
        return results[0] if len(results) == 1 else tuple(results)

    def bind(self, target: object) -> None:
        """Compiles each use of a PyTorch op as this one. `target` is the op, or "library::name"."""
        from meshloom.frontends.pytorch.binding import bind

        bind(self, target)


def _read(text: str) -> tuple[str, Kernel]:
    found = list(parse(text).ops)
    if len(found) != 1 or not isinstance(found[0], FuncOp):
        raise CompileError("the text of an op holds one tir.func, and nothing else")
    return found[0].sym_name.data, read_kernel(found[0])


def op(source: Callable[..., object] | str | None = None, /, *, precision: object = None) -> Any:
    """Defines an operator, as a decorator or from the text of a `tir.func`.

    The function takes a builder, then its operands, and its options by keyword. `precision` is its
    class: "always", "follow" or "never".
    """
    return partial(Op, precision=precision) if source is None else Op(source, precision)
