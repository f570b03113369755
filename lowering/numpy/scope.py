"""The NumPy function that is being written, and code for the arrays in it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from meshloom.core.dtypes import DType
from meshloom.core.naming import Namer
from meshloom.core.sizes import Call, Expr, Shape, Size, leaves, of
from meshloom.dialects.tir.terms import Buffer
from meshloom.lowering.python_source import Lines, divided, grouped, size_code, ungrouped

Names = tuple[Expr, ...]


def dtype_code(dtype: DType) -> str:
    return f"{'ml_dtypes' if dtype is DType.BF16 else 'np'}.{dtype.library_name}"


def transposed(code: str, order: list[int]) -> str:
    if order == sorted(order):
        return code
    return code + (".T" if len(order) == 2 else f".transpose{tuple(order)}")


class Array(NamedTuple):
    """Code for a value with one dimension for each of `axes`."""

    code: str
    axes: Names = ()

    def aligned(self, axes: Names) -> str:
        """With a dimension for each of `axes`, of size 1 where it does not vary."""
        code = transposed(grouped(self.code), [self.axes.index(a) for a in axes if a in self.axes])
        if self.axes and self.axes != axes and set(self.axes) != set(axes[-len(self.axes) :]):
            code += f"[{', '.join(':' if axis in self.axes else 'None' for axis in axes)}]"
        return code


@dataclass
class Scope:
    """The Python names of what is in scope. `variables` are the buffers that have no memory."""

    lines: Lines
    name: Namer
    buffers: dict[Buffer, str]
    sizes: dict[Expr, str]
    variables: set[Buffer] = field(default_factory=set)

    def size(self, size: Size, arrays: Mapping[Expr, str] | None = None) -> str:
        """`arrays` has the code for the variables that are arrays."""

        def call(atom: Call, left: str, right: str) -> str:
            if atom.function in ("floordiv", "mod"):
                divisor = right if isinstance(atom.right, int) else f"{right} or 1"
                return divided(atom, left, divisor)
            if not leaves(of(atom)).isdisjoint(arrays or ()):
                return f"np.{atom.function}imum({left}, {right})"
            if of(atom) not in self.sizes:
                self.sizes[of(atom)] = self.name("count")
                self.lines.add(f"{self.sizes[of(atom)]} = {atom.function}({left}, {right})")
            return self.sizes[of(atom)]

        return ungrouped(size_code(size, {**self.sizes, **(arrays or {})}, call))

    def shape(self, shape: Shape) -> str:
        return f"[{', '.join(map(self.size, shape))}]"
