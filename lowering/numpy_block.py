"""One block as vectorised NumPy: each of its axes is a dimension of an array."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from meshloom.core.bounds import Ranges, is_within, point_count
from meshloom.core.dtypes import DType
from meshloom.core.naming import Namer
from meshloom.core.sizes import Call, Expr, Size, leaves, linear_in, of
from meshloom.dialects.tir.kernel import Block
from meshloom.dialects.tir.terms import (
    COMBINERS,
    Apply,
    Buffer,
    Const,
    Index,
    Load,
    Term,
    for_dtype,
    identity,
)
from meshloom.lowering.source import INFIX, Lines, divided, grouped, number, size_code, ungrouped

Names = tuple[Expr, ...]

_FUNCTIONS = {
    "neg": "-{}",
    "max": "np.maximum({}, {})",
    "min": "np.minimum({}, {})",
    "floordiv": "{} // {}",
    "pow": "np.power({}, {})",
    "rsqrt": "np.reciprocal(np.sqrt({}))",
    "erf": "erf({})",
    "select": "np.where({}, {}, {})",
}


def dtype_code(dtype: DType) -> str:
    return f"{'ml_dtypes' if dtype is DType.BF16 else 'np'}.{dtype.library_name}"


class Array(NamedTuple):
    """Code for a value with one dimension for each of `axes`."""

    code: str
    axes: Names = ()

    def aligned(self, axes: Names) -> str:
        """With a dimension for each of `axes`, of size 1 where it does not vary."""
        code, order = grouped(self.code), [self.axes.index(a) for a in axes if a in self.axes]
        if order != sorted(order):
            code += ".T" if len(order) == 2 else f".transpose{tuple(order)}"
        if self.axes and self.axes != axes and set(self.axes) != set(axes[-len(self.axes) :]):
            code += f"[{', '.join(':' if axis in self.axes else 'None' for axis in axes)}]"
        return code


@dataclass
class Scope:
    """The function that is being written, and the Python names of what is in scope."""

    lines: Lines
    name: Namer
    buffers: dict[Buffer, str]
    sizes: dict[Expr, str]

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


class BlockPrinter:
    def __init__(self, scope: Scope, block: Block, around: Ranges) -> None:
        self.scope, self.block = scope, block
        self.ranges = around + block.axes
        self.extents = {name: point_count(extent, around) for name, extent in block.axes}
        self.values: dict[Term, Array] = {}
        self.aranges: dict[Expr, Array] = {}

    def _named(self, hint: str, code: str, axes: Names) -> Array:
        name = self.scope.name(hint)
        self.scope.lines.add(f"{name} = {code}")
        return Array(name, axes)

    def _axes(self, names: frozenset[Expr]) -> Names:
        return tuple(axis for axis in self.extents if axis in names)

    def _index(self, size: Size) -> Array:
        axes = self._axes(leaves(size))
        for axis in axes:
            if axis not in self.aranges:
                code = f"np.arange({self.scope.size(self.extents[axis])})"
                self.aranges[axis] = self._named(axis.leaf.name, code, (axis,))
        return Array(self.scope.size(size, {a: self.aranges[a].aligned(axes) for a in axes}), axes)

    def _slice(self, access: Load, dim: int) -> tuple[str, Names] | None:
        """The entry as an integer or a slice, where that reads the right elements."""
        entry, length = access.index[dim], access.buffer.shape[dim]
        if isinstance(entry, Term) or not is_within(entry, length, self.ranges):
            return None
        axes, code = self._axes(leaves(entry)), self.scope.size
        if not axes:
            return code(entry), ()
        others = access.buffer[(*access.index[:dim], *access.index[dim + 1 :])]
        step, start = linear_in(entry, axes[0]) or (0, 0)
        if (
            self._axes(leaves(start))
            or axes[0] in others.leaves
            or not (isinstance(step, int) and step > 0)
        ):
            return None
        stop = start + step * self.extents[axes[0]]
        bounds = [code(start) if start != 0 else "", code(stop) if stop != length else ""]
        return ":".join(bounds + [str(step)] * (step > 1)), axes

    def _view(self, access: Load) -> tuple[str, list[str], Names]:
        """A view, index arrays for its leading dimensions, and the axes of the elements."""
        slices = [self._slice(access, dim) for dim in range(len(access.index))]
        entries = [found[0] if found else ":" for found in slices]
        view = self.scope.buffers[access.buffer] + (
            f"[{', '.join(entries)}]" if entries else "[()]"
        )
        kept = [found for found in slices if found is None or found[1]]
        order = sorted(range(len(kept)), key=lambda dim: kept[dim] is not None)
        view += f".transpose{tuple(order)}" if order != sorted(order) else ""
        arrays = [
            self.term(entry) if isinstance(entry, Term) else self._index(entry)
            for entry, found in zip(access.index, slices, strict=True)
            if found is None
        ]
        axes = self._axes(frozenset(axis for array in arrays for axis in array.axes))
        sliced = (found[1][0] for found in kept if found)
        return view, [array.aligned(axes) for array in arrays], (*axes, *sliced)

    def term(self, term: Term) -> Array:
        if term not in self.values:
            self.values[term] = self._print(term)
        return self.values[term]

    def _print(self, term: Term) -> Array:
        match term:
            case Const(dtype, value):
                return Array(f"{dtype_code(dtype)}({number(value)})")
            case Index(_, size):
                index = self._index(size)
                return index if index.axes else Array(f"np.int64({index.code})")
            case Load():
                view, indices, axes = self._view(term)
                code = f"gather({', '.join((view, *indices))})" if indices else view
                return self._named(f"{term.buffer.name}_tile", code, axes)
            case Apply(DType.F32, "cast", (Load(DType.BF16) as operand,)) if self.block.reduce:
                source = self.term(operand)
                return self._named("wide", f"from_bf16({source.code})", source.axes)
            case Apply(dtype, "cast", (operand,)):
                source = self.term(operand)
                return self._named(
                    "cast", f"{grouped(source.code)}.astype({dtype_code(dtype)})", source.axes
                )
        assert isinstance(term, Apply)
        return self._apply(term.op, [self.term(arg) for arg in term.args])

    def _apply(self, op: str, args: list[Array]) -> Array:
        axes = self._axes(frozenset(axis for arg in args for axis in arg.axes))
        form = f"{{}} {INFIX[op]} {{}}" if op in INFIX else _FUNCTIONS.get(op, f"np.{op}({{}})")
        return self._named(op, form.format(*(arg.aligned(axes) for arg in args)), axes)

    def _contraction(self, summed: Names) -> Array | None:
        value = self.block.value
        if not (isinstance(value, Apply) and value.op == "mul" and self.block.combiner == "sum"):
            return None
        left, right = map(self.term, value.args)
        if value.dtype.is_narrow or not set(summed) <= set(left.axes) & set(right.axes):
            return None
        batch = tuple(axis for axis in left.axes if axis in right.axes and axis not in summed)
        rows = tuple(axis for axis in left.axes if axis not in right.axes)
        columns = tuple(axis for axis in right.axes if axis not in left.axes)
        if not (rows or columns):
            return None
        operands = left.aligned(batch + rows + summed), right.aligned(batch + summed + columns)
        code = f"contract({', '.join(operands)}, {len(batch)}, {len(summed)})"
        if not batch and len(summed) == 1 and len(columns) <= 1 and len(rows) <= 1:
            code = " @ ".join(operands)
        return self._named("product", code, batch + rows + columns)

    def _reduction(self, combiner: str, summed: Names) -> Array:
        value, dtype = self.term(self.block.value), self.block.value.dtype
        axes = self._axes(frozenset(value.axes + summed))
        code = value.aligned(axes)
        if not set(summed) <= set(value.axes):
            shape = "".join(f"{self.scope.size(self.extents[axis])}, " for axis in axes)
            code = f"np.broadcast_to({code}, ({shape.rstrip()}))"
        code += f".astype({dtype_code(dtype.wide)})" if dtype.is_narrow else ""
        if combiner in ("min", "max"):
            option = f", initial={number(identity(combiner, dtype).value)}"
        else:
            option = "" if dtype.is_float else f", {dtype_code(dtype)}"
        code += f".{combiner}({tuple(map(axes.index, summed))}{option})"
        return self._named(combiner, code, tuple(axis for axis in axes if axis not in summed))

    def print(self) -> None:
        block, summed = self.block, tuple(axis.var for axis in self.block.reduce)
        if summed and block.combiner:
            value = self._contraction(summed) or self._reduction(block.combiner, summed)
        else:
            value = self.term(block.value)
        if block.accumulate and block.combiner:
            op = for_dtype(COMBINERS[block.combiner], block.value.dtype)
            value = self._apply(op, [self.term(block.target), value])
        view, indices, axes = self._view(block.target)
        code = value.aligned(axes)
        self.scope.lines.add(
            f"scatter({', '.join((view, code, *indices))})" if indices else f"{view} = {code}"
        )
