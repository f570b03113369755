"""PyTorch's types, symbolic sizes and guards, in Meshloom's terms."""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, TensorArgument
from torch.fx import Node
from torch.utils import _pytree as pytree

from meshloom.core.binding import bind_symbols
from meshloom.core.dtypes import DType
from meshloom.core.errors import ModelError
from meshloom.core.naming import Namer
from meshloom.core.sizes import Expr, Size, evaluate, maximum, minimum, product, symbol, total
from meshloom.dialects.syntax import Spec
from meshloom.frontends.assumptions import Assumptions
from meshloom.frontends.dynamic import Dimensions

# Export gives this lower bound to every symbol. Where a model needs it, a guard says so too.
_BLANKET_BOUND = 2


def element_type(dtype: object, subject: str) -> DType:
    """The type that PyTorch or NumPy calls `dtype`."""
    if (found := DType.named(str(dtype))) is None:
        known = ", ".join(each.library_name for each in DType)
        raise ModelError(f"{subject} has the type {dtype}; the supported types are {known}")
    return found


def input_nodes(program: ExportedProgram) -> list[Node]:
    """The tensors that the caller passes."""
    nodes = program.graph.find_nodes(op="placeholder")
    return [
        node
        for node, spec in zip(nodes, program.graph_signature.input_specs, strict=True)
        if spec.kind is InputKind.USER_INPUT and isinstance(spec.arg, TensorArgument)
    ]


class Symbols:
    """The symbols of a program's inputs, under the user's names, and what it assumes of them."""

    def __init__(
        self,
        program: ExportedProgram,
        inputs: Sequence[str],
        named: Dimensions,
        guards: Sequence[sympy.Basic],
    ) -> None:
        sizes = {
            (name, axis): size
            for name, node in zip(inputs, input_nodes(program), strict=True)
            for axis, size in enumerate(node.meta["val"].shape)
        }
        self._names: dict[sympy.Symbol, Size] = {}
        for (name, axis), wanted in named.items():
            expr = expression(sizes[name, axis])
            if expr.is_number:
                raise ModelError(
                    f"dynamic: {wanted} cannot vary, because the model fixes dimension {axis} "
                    f'of "{name}" at {expr}\n'
                    "  a weight's shape can do that, and so can len(), int() or math.* on the size"
                )
            if expr.is_Symbol:
                self._names.setdefault(expr, wanted)
        symbolic = [size for size in sizes.values() if isinstance(size, torch.SymInt)]
        namer = Namer(map(str, named.values()))
        for size in symbolic:
            for free in sorted(expression(size).free_symbols - self._names.keys(), key=str):
                self._names[free] = symbol(namer("n"))
        self._sizes: dict[sympy.Expr, Size] = {}
        solved = bind_symbols((self._translate(expression(n)), n.node.hint) for n in symbolic)
        example = {name: evaluate(value, {}) for name, value in solved.items()}
        # A guard keeps the symbols that export has since found equal to others.
        guards = [_replaced(g, symbolic[0].node.shape_env) for g in guards] if symbolic else []
        self.assumptions = Assumptions(example, self._facts(program, guards))
        first: dict[Expr, Size] = {}
        for dimension, wanted in named.items():
            actual = self.size(sizes[dimension])
            self.assumptions.require_equal(first.setdefault(wanted, actual), actual)

    def size(self, size: int | torch.SymInt) -> Size:
        if isinstance(size, int):
            return size
        expr = expression(size)
        if expr not in self._sizes:
            self._sizes[expr] = self.assumptions.simplify(self._translate(expr))
        return self._sizes[expr]

    def name(self, free: torch.SymInt, size: Size) -> None:
        """Gives a meaning to a symbol that no input has, such as the step of a loop."""
        self._names[expression(free)] = size
        self._sizes = {e: n for e, n in self._sizes.items() if not e.has(expression(free))}

    def spec(self, tensor: torch.Tensor, subject: str) -> Spec:
        return Spec(tuple(map(self.size, tensor.shape)), element_type(tensor.dtype, subject))

    def require(self, condition: bool | torch.SymBool) -> None:
        self.assumptions.require(self._margin(expression(condition)))

    def _facts(self, program: ExportedProgram, guards: Sequence[sympy.Basic]) -> Iterator[Size]:
        """Sizes that export took to be non-negative: from ranges, guards and every shape."""
        for expr, bounds in program.range_constraints.items():
            if self._is_known(expr) and bounds.lower.is_Integer and bounds.lower != _BLANKET_BOUND:
                yield self._translate(expr - bounds.lower)
            if self._is_known(expr) and isinstance(bounds.upper, sympy.Integer):
                yield self._translate(bounds.upper - expr)
        yield from map(self._margin, filter(self._is_known, guards))
        values = pytree.tree_leaves([node.meta.get("val") for node in program.graph.nodes])
        sizes = (n for value in values if isinstance(value, torch.Tensor) for n in value.shape)
        exprs = dict.fromkeys(expression(n) for n in sizes if isinstance(n, torch.SymInt))
        yield from map(self._translate, filter(self._is_known, exprs))

    def _is_known(self, expr: sympy.Basic) -> bool:
        """A symbol that no input has depends on data, and the op that makes it is refused."""
        return bool(expr.free_symbols <= self._names.keys())

    def _translate(self, expr: sympy.Expr) -> Size:
        if isinstance(expr, sympy.Integer):
            return int(expr)
        if not self._is_known(expr):
            raise ModelError("a size depends on the values in a tensor")
        if expr.is_Symbol:
            return self._names[expr]
        parts = map(self._translate, expr.args)
        match type(expr).__name__:
            case "Add":
                return total(parts)
            case "Mul":
                return product(parts)
            case "Min":
                return reduce(minimum, parts)
            case "Max":
                return reduce(maximum, parts)
            case "FloorDiv" | "CleanDiv":
                return next(parts) // next(parts)
            case "Mod" | "PythonMod":
                return next(parts) % next(parts)
            case "Pow" | "PowByNatural" if expr.args[1].is_Integer and expr.args[1] >= 0:
                return product([next(parts)] * int(expr.args[1]))
        raise self._inexpressible(expr)

    def _margin(self, condition: sympy.Basic) -> Size:
        """A size that is non-negative exactly when the condition holds."""
        match condition:
            case sympy.true | sympy.false:
                return 0 if condition else -1
            case sympy.And():
                return reduce(minimum, map(self._margin, condition.args))
            case sympy.Or():
                return reduce(maximum, map(self._margin, condition.args))
            case sympy.Not():
                return -1 - self._margin(condition.args[0])
            case sympy.Rel():
                gap = self._translate(condition.lhs) - self._translate(condition.rhs)
                distance = maximum(gap, -gap)
                margins = {">=": gap, ">": gap - 1, "<=": -gap, "<": -gap - 1}
                return (margins | {"==": -distance, "!=": distance - 1})[condition.rel_op]
        raise self._inexpressible(condition)

    def _inexpressible(self, expr: sympy.Basic) -> ModelError:
        names = {free: sympy.Symbol(str(name)) for free, name in self._names.items()}
        return ModelError(
            f"the model computes {expr.xreplace(names)} from a dynamic size, "
            "which is not integer arithmetic; make that size static"
        )


def expression(value: Any) -> sympy.Basic:
    return sympy.sympify(value) if isinstance(value, int | float) else value.node.expr


def _replaced(guard: sympy.Basic, shape_env: Any) -> sympy.Basic:
    """SymPy would take `n >= 1` for true, so each side is replaced on its own."""
    if isinstance(guard, sympy.Rel):
        return guard.func(*map(shape_env.replace, guard.args), evaluate=False)
    return shape_env.replace(guard)
