"""From the tile dialect to Triton, one op at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import singledispatchmethod
from pathlib import Path

from xdsl.ir import Block, BlockArgument, Operation, SSAValue

from meshloom.core import executable
from meshloom.core.bounds import is_nonnegative
from meshloom.core.dtypes import DType
from meshloom.core.naming import Namer
from meshloom.core.sizes import Call, Expr, Size, evaluate_shape, in_order, leaves
from meshloom.dialects import tile
from meshloom.dialects.syntax import Spec
from meshloom.dialects.tile import tile_spec
from meshloom.dialects.tir.ops import parameter_spec
from meshloom.dialects.tir.terms import COMPARISONS, SHIFTS
from meshloom.lowering.python_source import (
    INFIX,
    Library,
    Lines,
    divided,
    grouped,
    library,
    number,
    shifted,
    size_code,
    size_parameter,
    ungrouped,
)
from meshloom.lowering.triton.approximation import approximated

_CALLS = {
    "select": "tl.where",
    "tanh": "tanh",
    "pow": "power",
    "fmod": "fmod",
    "exp": "exp",
}

# In f32, `/` and `tl.sqrt` are approximate.
_ROUNDED_F32 = {"div": "tl.div_rn", "sqrt": "tl.sqrt_rn"}

_RANGES = {
    None: "range({})",
    "unrolled": "tl.static_range({})",
    "flattened": "tl.range({}, flatten=True)",
}


def triton_library() -> Library:
    return library(Path(__file__).with_name("intrinsics.py"))


def _dtype_code(dtype: DType) -> str:
    return "tl.int1" if dtype is DType.BOOL else f"tl.{dtype.library_name}"


def _index_call(call: Call, left: str, right: str) -> str:
    if call.function in ("min", "max"):
        return f"tl.{call.function}imum({left}, {right})"
    if not isinstance(call.right, int):
        right = f"tl.maximum({right}, 1)"
    if is_nonnegative(call.left):
        return divided(call, left, right)
    return f"floor_{call.function.removeprefix('floor')}({left}, {right})"


def _is_negative_zero(value: float) -> bool:
    """Triton 3.6 drops the sign of that literal."""
    return value == 0 and math.copysign(1, value) < 0


def _full(spec: Spec, value: float) -> str:
    if _is_negative_zero(value):
        return f"({_full(spec, 0.0)} * -1.0)"
    return f"tl.full({list(spec.shape)}, {number(value)}, {_dtype_code(spec.dtype)})"


def _exact_reciprocal(divisor: SSAValue) -> float | None:
    if not isinstance(constant := divisor.owner, tile.ConstantOp) or constant.spec.shape:
        return None
    fraction, exponent = math.frexp(value := constant.option("value"))
    return 1 / value if abs(fraction) == 0.5 and abs(exponent) < 100 else None


def _symbols(launch: tile.LaunchOp) -> tuple[Expr, ...]:
    found: set[Expr] = set()
    for op in launch.walk():
        if isinstance(op, tile.IndexOp):
            found |= leaves(op.option("value")) - set(op.option("names"))
    return in_order(found)


def _row_lengths(launch: tile.LaunchOp) -> frozenset[Expr]:
    """The symbols in the row lengths of matrices that are loaded straight into a `tile.dot`."""
    lengths: list[Size] = []
    for dot in (op for op in launch.walk() if isinstance(op, tile.DotOp)):
        for source in (factor.owner for factor in dot.args[:2]):
            if isinstance(source, tile.LoadOp):
                lengths += parameter_spec(source.args[0]).shape[-1:]
    return leaves(*lengths)


def _descriptor(op: tile.BoxOp) -> executable.Descriptor:
    buffer, (rows, columns) = op.args[0], evaluate_shape(op.box.shape, {})
    assert isinstance(buffer, BlockArgument)
    return executable.Descriptor(buffer.index, (rows, columns))


class _Printer:
    """`code` has, for each value, its name or an expression short enough to repeat."""

    def __init__(self, kernel: tile.KernelOp, launch: tile.LaunchOp) -> None:
        self.lines, self.name = Lines(), triton_library().namer()
        # The affixes also keep users' names apart from the options of a launch.
        buffers = kernel.body.block.args
        self.code: dict[SSAValue, str] = {
            b: self.name(f"{b.name_hint or 'buffer'}_ptr") for b in buffers
        }
        self.sizes = {size: self.name(size_parameter(size)) for size in _symbols(launch)}
        # A rank is a compile-time constant, so that uneven shards keep constant sizes.
        sizes = (n + ": tl.constexpr" * (s.leaf.kind == "rank") for s, n in self.sizes.items())
        self.boxes: dict[executable.Descriptor, str] = {}
        for op in launch.walk():
            if isinstance(op, tile.BoxOp) and _descriptor(op) not in self.boxes:
                self.boxes[_descriptor(op)] = self.name(f"{op.args[0].name_hint or 'buffer'}_boxes")
        self.parameters = ", ".join((*self.code.values(), *self.boxes.values(), *sizes))
        self.approximated = approximated(launch)
        # Triton compiles again when a size is 1 or a multiple of 16. Only matmuls gain from that,
        # whose rows can then be loaded 16 bytes at a time.
        aligned = _row_lengths(launch)
        free = [n for s, n in self.sizes.items() if s.leaf.kind != "rank" and s not in aligned]
        self.decorator = "@triton.jit" + f"(do_not_specialize={free})" * bool(free)

    def print_block(self, block: Block) -> None:
        for op in block.ops:
            code = self.expression(op)
            if code is None:
                continue
            if not op.results:
                self.lines.add(code)
            elif self._is_inlined(op):
                self.code[op.results[0]] = code
            else:
                kind = op.kind.data if isinstance(op, tile.TileOp) and op.kind else op.name[5:]
                name = self.code[op.results[0]] = self.name(op.results[0].name_hint or kind)
                self.lines.add(f"{name} = {code}")

    def _is_inlined(self, op: Operation) -> bool:
        """Cheap steps stay inside the line that uses them."""
        (result,) = op.results
        if isinstance(op, tile.ConstantOp | tile.ArrangeOp):
            return True
        short = all(len(self.code[operand]) < 32 for operand in op.operands)
        user = result.get_user_of_unique_use()
        nearby = (
            user is not None and user.parent is op.parent and not isinstance(user, tile.YieldOp)
        )
        return isinstance(op, tile.MapOp) and short and nearby and not result.name_hint

    def _operands(self, op: tile.TileOp) -> Iterator[str]:
        """A constant is a bare number wherever Triton gives it the type of the tile beside it."""
        typed = {tile_spec(a).dtype for a in op.args if not isinstance(a.owner, tile.ConstantOp)}
        typed |= {DType.I32} if DType.I64 in typed else set()
        for arg in op.args:
            constant, dtype = arg.owner, tile_spec(arg).dtype
            if isinstance(constant, tile.ConstantOp) and not constant.spec.shape and dtype in typed:
                value = constant.option("value")
                tiny = 0 < abs(value) < 1e-37 or _is_negative_zero(value)
                normal = dtype is DType.F32 and not tiny
                if normal or dtype in (DType.I32, DType.I64):
                    yield number(value)
                    continue
            yield self.code[arg]

    @singledispatchmethod
    def expression(self, op: Operation) -> str | None:
        raise NotImplementedError(op.name)

    @expression.register
    def _(self, op: tile.ProgramIdOp) -> str:
        return "tl.program_id(0)"

    @expression.register
    def _(self, op: tile.BarrierOp) -> str:
        return "tl.debug_barrier()"

    @expression.register
    def _(self, op: tile.ArangeOp) -> str:
        return f"tl.arange(0, {op.spec.shape[0]})"

    @expression.register
    def _(self, op: tile.ConstantOp) -> str:
        return _full(op.spec, op.option("value"))

    @expression.register
    def _(self, op: tile.IndexOp) -> str:
        names = self.sizes | dict(
            zip(op.option("names"), map(self.code.__getitem__, op.args), strict=True)
        )
        if op.spec.dtype is DType.I64:
            wide = [
                n
                for n, a in zip(op.option("names"), op.args, strict=True)
                if tile_spec(a).dtype is DType.I64
            ]
            names |= {n: f"tl.cast({code}, tl.int64)" for n, code in names.items() if n not in wide}
        return ungrouped(size_code(op.option("value"), names, _index_call))

    @expression.register
    def _(self, op: tile.MapOp) -> str:
        kind, args = op.kind.data if op.kind else "", list(self._operands(op))
        source, target = tile_spec(op.args[0]).dtype, op.spec.dtype
        if kind == "bitcast":
            return f"tl.cast({args[0]}, {_dtype_code(target)}, bitcast=True)"
        if kind == "cast":
            if DType.BF16 in (source, target):
                return f"{'from' if source is DType.BF16 else 'to'}_bf16({args[0]})"
            return f"tl.cast({args[0]}, {_dtype_code(target)})"
        if op in self.approximated:
            return f"tl.exp({args[0]})" if kind == "exp" else " / ".join(map(grouped, args))
        if kind == "div" and (reciprocal := _exact_reciprocal(op.args[1])):
            return f"{grouped(self.code[op.args[0]])} * {reciprocal}"
        if kind in _ROUNDED_F32 and target is DType.F32:
            return f"{_ROUNDED_F32[kind]}({', '.join(args)})"
        if kind in INFIX:
            code = f" {INFIX[kind]} ".join(map(grouped, args))
            return f"truth({code})" if kind in COMPARISONS and not op.spec.shape else code
        if kind in SHIFTS:
            return shifted(kind, self.code[op.args[0]], self.code[op.args[1]], target)
        if kind == "neg":
            return f"{grouped(args[0])} * -1.0"
        if kind in ("min", "max"):
            return f"{'' if source.is_float else 'tl.'}{kind}imum({', '.join(args)})"
        if kind in ("pow", "fmod", "floordiv"):
            args = [self.code[arg] for arg in op.args]
        if kind == "floordiv":
            typed = (
                code
                if tile_spec(arg).dtype is target
                else f"tl.cast({code}, {_dtype_code(target)})"
                for arg, code in zip(op.args, args, strict=True)
            )
            return f"floor_div_any({', '.join(typed)}, tl.uint{8 * target.itemsize})"
        return f"{_CALLS.get(kind, f'tl.{kind}')}({', '.join(args)})"

    @expression.register
    def _(self, op: tile.BroadcastOp) -> str:
        (source,), (shape, dtype) = op.args, op.spec
        if isinstance(constant := source.owner, tile.ConstantOp):
            return _full(op.spec, constant.option("value"))
        if tile_spec(source).shape:
            return f"tl.broadcast_to({self.code[source]}, {list(shape)})"
        return f"tl.full({list(shape)}, {self.code[source]}, {_dtype_code(dtype)})"

    @expression.register
    def _(self, op: tile.ArrangeOp) -> str:
        code, dims = grouped(self.code[op.args[0]]), op.option("dims")
        order = [dim for dim in dims if dim >= 0]
        if order != sorted(order):
            code = f"tl.permute({code}, {order})"
        return code + f"[{', '.join('None' if dim < 0 else ':' for dim in dims)}]" * (-1 in dims)

    def _bare(self, value: SSAValue) -> str:
        """A constant scalar as a number, where its type does not matter."""
        if isinstance(op := value.owner, tile.ConstantOp) and not op.spec.shape:
            return str(op.option("value"))
        return self.code[value]

    def _pointer(self, op: tile.TileOp) -> str:
        buffer, offsets = op.args[:2]
        return f"{self.code[buffer]} + {grouped(self._bare(offsets))}".removesuffix(" + 0")

    @expression.register
    def _(self, op: tile.LoadOp) -> str:
        masks = "".join(f", {self.code[mask]}, 0.0" for mask in op.args[2:])
        policy = ', eviction_policy="evict_first"' if op.kind else ""
        return f"tl.load({self._pointer(op)}{masks}{policy})"

    @expression.register
    def _(self, op: tile.BoxOp) -> str:
        row, column, *value = (self._bare(arg) for arg in op.args[1:])
        arguments = ", ".join((f"[{row}, {column}]", *value))
        return f"{self.boxes[_descriptor(op)]}.{'store' if value else 'load'}({arguments})"

    @expression.register
    def _(self, op: tile.WaitOp) -> str:
        return "wait_for_previous_launch()"

    @expression.register
    def _(self, op: tile.IfOp) -> None:
        with self.lines.under(f"if {self.code[op.condition]}:"):
            self.print_block(op.body.block)

    @expression.register
    def _(self, op: tile.StoreOp) -> str:
        return f"tl.store({', '.join((self._pointer(op), *(self.code[a] for a in op.args[2:])))})"

    @expression.register
    def _(self, op: tile.DotOp) -> str:
        args, dtype = ", ".join(self.code[arg] for arg in op.args), tile_spec(op.args[0]).dtype
        if dtype is DType.BF16:
            return f"dot_bf16({args})"
        return (
            f'tl.dot({args}, input_precision="ieee")' if dtype is DType.F32 else f"tl.dot({args})"
        )

    @expression.register
    def _(self, op: tile.ReduceOp) -> str:
        kind, args = (
            op.kind.data if op.kind else "",
            f"{self.code[op.args[0]]}, {op.option('axis')}",
        )
        if kind == "prod":
            return f"tl.reduce({args}, multiply)"
        return (
            f"reduce_{kind}({args})"
            if kind != "sum" and op.spec.dtype.is_float
            else f"tl.{kind}({args})"
        )

    @expression.register
    def _(self, op: tile.YieldOp) -> str | None:
        assert op.parent is not None
        carried = ", ".join(self.code[value] for value in op.parent.args[1:])
        return f"{carried} = {', '.join(self.code[arg] for arg in op.args)}" if carried else None

    @expression.register
    def _(self, op: tile.ForOp) -> None:
        index, *carried = op.body.block.args
        for inside, initial, final in zip(carried, op.initial, op.final, strict=True):
            name = self.code[initial]
            if not (
                initial.has_one_use() and name.isidentifier() and initial.owner.parent is op.parent
            ):
                name = self.name(inside.name_hint or "carried")
                self.lines.add(f"{name} = {self.code[initial]}")
            self.code[inside] = self.code[final] = name
        trips = _RANGES[op.style.data if op.style else None].format(self._bare(op.count))
        self.code[index] = self.name(index.name_hint or "step")
        with self.lines.under(f"for {self.code[index]} in {trips}:"):
            self.print_block(op.body.block)


def print_triton(kernel: tile.KernelOp, names: Namer) -> list[executable.KernelCode]:
    """One function for each launch, alone: `triton_library().module` completes them."""
    found = []
    for launch in kernel.body.ops:
        assert isinstance(launch, tile.LaunchOp)
        name, printer, grid = (
            names(kernel.sym_name.data),
            _Printer(kernel, launch),
            launch.grid.data,
        )
        printer.print_block(launch.body.block)
        header = f"{printer.decorator}\ndef {name}({printer.parameters}):"
        source = printer.lines.function(header, kernel.sym_name.data)
        conditions = tuple(high - low for low, high in grid.conditions)
        kernel_of_launch = executable.KernelCode(
            name,
            source,
            tuple(printer.sizes),
            conditions,
            launch.programs,
            grid.warps,
            grid.stages,
            tuple(printer.boxes),
            launch.is_dependent,
            *grid.cost,
            launch.is_wide,
        )
        found.append(kernel_of_launch)
    return found
