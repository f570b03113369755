"""One block as vectorised NumPy: each of its axes is a dimension of an array."""

from collections import Counter

from meshloom.core.bounds import Ranges, point_count
from meshloom.core.dtypes import DType
from meshloom.core.sizes import Expr, Size, leaves, minimum
from meshloom.dialects.tir.kernel import Block
from meshloom.dialects.tir.terms import (
    COMBINERS,
    SHIFTS,
    Apply,
    Const,
    Index,
    Load,
    Term,
    for_dtype,
    identity,
    walk,
)
from meshloom.lowering.numpy.scope import Array, Names, Scope, dtype_code, transposed
from meshloom.lowering.numpy.slices import Run, runs
from meshloom.lowering.python_source import INFIX, grouped, number, shifted

_FUNCTIONS = {
    "neg": "-{}",
    "max": "np.maximum({}, {})",
    "min": "np.minimum({}, {})",
    "floordiv": "{} // {}",
    "fmod": "np.fmod({}, {})",
    "pow": "np.power({}, {})",
    "rsqrt": "np.reciprocal(np.sqrt({}))",
    "erf": "erf({})",
    "select": "np.where({}, {}, {})",
}
UFUNCS = {"add": "np.add", "mul": "np.multiply", "min": "np.minimum", "max": "np.maximum"}
_MOST_DEAD = 8


def _is_slice(run: Run, is_read: bool) -> bool:
    """A read may also reach outside its buffer, and is then padded."""
    return run.is_inside or (is_read and bool(run.axes))


class BlockPrinter:
    def __init__(self, scope: Scope, block: Block, around: Ranges) -> None:
        self.scope, self.block, self.around = scope, block, around
        self.extents = {name: point_count(extent, around) for name, extent in block.axes}
        self.values: dict[Term, Array] = {}
        self.aranges: dict[Expr, Array] = {}
        self.uses = Counter(o for term in walk(block.value, block.target) for o in term.operands)
        # The line that stores the value comes last, and spells it out again.
        self.uses.update(block.value.operands)
        self.dead: list[str] = []

    def _named(self, hint: str, array: Array) -> Array:
        if array.code.isidentifier():
            return array
        name = self.scope.name(hint)
        self.scope.lines.add(f"{name} = {array.code}")
        return Array(name, array.axes)

    def _axes(self, names: frozenset[Expr]) -> Names:
        return tuple(axis for axis in self.extents if axis in names)

    def _shape(self, axes: Names) -> str:
        return self.scope.shape(tuple(self.extents[axis] for axis in axes))

    def _index(self, size: Size) -> Array:
        axes = self._axes(leaves(size))
        for axis in axes:
            if axis not in self.aranges:
                code = f"np.arange({self.scope.size(self.extents[axis])})"
                self.aranges[axis] = self._named(axis.leaf.name, Array(code, (axis,)))
        return Array(self.scope.size(size, {a: self.aranges[a].aligned(axes) for a in axes}), axes)

    def _entry(self, run: Run | None, length: Size) -> str:
        code = self.scope.size
        if run is None or not run.is_inside:
            return ":"
        if not run.axes:
            return code(run.start)
        stop = run.start + run.step * run.length
        bounds = [code(run.start) if run.start != 0 else "", code(stop) if stop != length else ""]
        return ":".join(bounds + [str(run.step)] * (run.step > 1))

    def _runs(self, access: Load, is_read: bool) -> list[Run | None]:
        """Each dimension's run, or None where it needs an array of indices."""
        found = runs(access, self.block, self.around)
        found = [run if run and _is_slice(run, is_read) else None for run in found]
        if None in found and any(run and run.axes[1:] for run in found):
            return [run if run and run.is_inside else None for run in found]
        return found

    def _padded(self, code: str, dim: int, run: Run, is_clipped: bool) -> str:
        start = self.scope.size(minimum(run.start, 0) if is_clipped else run.start)
        step = f", {run.step}" * (run.step > 1)
        return f"padded({code}, {dim}, {start}, {self.scope.size(run.length)}{step})"

    def _view(self, access: Load, found: list[Run | None]) -> tuple[str, list[str], Names]:
        """A view, index arrays for its leading dimensions, and the axes of the elements.

        With index arrays, runs that reach outside are only clipped, and `_load` pads them.
        """
        sliced = tuple(axis.var for run in found if run for axis in run.axes)
        view = self.scope.buffers[access.buffer]
        if access.buffer in self.scope.variables:
            return view, [], sliced
        entries = list(map(self._entry, found, access.buffer.shape))
        while entries[-1:] == [":"]:
            entries.pop()
        view += f"[{', '.join(entries)}]" if entries else ""
        # The dimensions of the view, each with its length and whether it is sliced.
        dims: list[tuple[Size, bool]] = []
        pairs = zip(found, access.buffer.shape, strict=True)
        kept = [(run, length) for run, length in pairs if run is None or run.axes]
        for run, length in kept:
            dims += [(a.extent, True) for a in run.axes] if run else [(point_count(length), False)]
        # Padding copies, so it waits until every dimension is as short as it will be.
        straying = [(dim, run) for dim, (run, _) in enumerate(kept) if run and not run.is_inside]
        clipped = straying if None in found else straying[1:]
        for dim, run in clipped:
            start, count = map(self.scope.size, (run.start, run.length * run.step))
            view = f"clipped({view}, {dim}, {start}, {count})"
        for dim, run in () if None in found else straying:
            view = self._padded(view, dim, run, (dim, run) in clipped)
        if len(dims) > len(kept):
            view += f".reshape({self.scope.shape(tuple(length for length, _ in dims))})"
        view = transposed(view, sorted(range(len(dims)), key=lambda dim: dims[dim][1]))
        arrays = [
            self.term(entry) if isinstance(entry, Term) else self._index(entry)
            for entry, run in zip(access.index, found, strict=True)
            if run is None
        ]
        axes = self._axes(frozenset(axis for array in arrays for axis in array.axes))
        return view, [array.aligned(axes) for array in arrays], axes + sliced

    def _load(self, access: Load) -> Array:
        found = self._runs(access, is_read=True)
        code, indices, axes = self._view(access, found)
        if indices:
            code = f"gather({', '.join((code, *indices))})"
            for run in (run for run in found if run and not run.is_inside):
                code = self._padded(code, axes.index(run.axes[0].var), run, is_clipped=True)
        return Array(code, axes)

    def term(self, term: Term) -> Array:
        if term not in self.values:
            array = self._print(term)
            if isinstance(term, Load):
                array = self._named(f"{term.buffer.name}_tile", array)
            elif isinstance(term, Apply):
                array = self._named(term.op, array)
                self._release(term)
            self.values[term] = array
        return self.values[term]

    def _release(self, user: Apply) -> None:
        """Frees the operands that nothing else needs, a few at a time. Fresh memory for every step
        of a long computation would cost several times its arithmetic.
        """
        for operand in user.args:
            self.uses[operand] -= 1
            is_held = isinstance(operand, Apply) and operand in self.values
            if is_held and not self.uses[operand] and self.values[operand].axes:
                self.dead.append(self.values[operand].code)
        if len(self.dead) >= _MOST_DEAD:
            self.scope.lines.add(f"del {', '.join(self.dead)}")
            self.dead.clear()

    def _print(self, term: Term) -> Array:
        match term:
            case Const(dtype, value):
                return Array(f"{dtype_code(dtype)}({number(value)})")
            case Index(_, size):
                index = self._index(size)
                return index if index.axes else Array(f"np.int64({index.code})")
            case Load():
                return self._load(term)
            case Apply(DType.F32, "cast", (Load(DType.BF16) as operand,)) if self.block.reduce:
                source = self.term(operand)
                return Array(f"from_bf16({source.code})", source.axes)
            case Apply(dtype, "bitcast", (operand,)):
                bits = self.term(operand)
                return Array(f"{grouped(bits.code)}.view({dtype_code(dtype)})", bits.axes)
            case Apply(dtype, "cast", (operand,)):
                return _converted(self.term(operand), dtype)
            case Apply(dtype, op, operands) if op in SHIFTS:
                word, amount = map(self.term, operands)
                axes = self._axes(frozenset(word.axes + amount.axes))
                return Array(shifted(op, word.aligned(axes), amount.aligned(axes), dtype), axes)
        assert isinstance(term, Apply)
        return self._apply(term.op, [self.term(arg) for arg in term.args])

    def _apply(self, op: str, args: list[Array]) -> Array:
        axes = self._axes(frozenset(axis for arg in args for axis in arg.axes))
        form = f"{{}} {INFIX[op]} {{}}" if op in INFIX else _FUNCTIONS.get(op, f"np.{op}({{}})")
        return Array(form.format(*(arg.aligned(axes) for arg in args)), axes)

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
        is_matrix = len(rows) == len(columns) == 1
        if len(summed) == 1 and (is_matrix or len(batch + rows + columns) == 1):
            code = " @ ".join(operands)
        return Array(code, batch + rows + columns)

    def _reduction(self, combiner: str, summed: Names) -> Array:
        value, dtype = self.term(self.block.value), self.block.value.dtype
        axes = self._axes(frozenset(value.axes + summed))
        code = value.aligned(axes)
        if not set(summed) <= set(value.axes):
            code = f"np.broadcast_to({code}, {self._shape(axes)})"
        code += f".astype({dtype_code(dtype.wide)})" if dtype.is_narrow else ""
        if combiner in ("min", "max"):
            option = f", initial={number(identity(combiner, dtype).value)}"
        else:
            option = "" if dtype.is_float else f", {dtype_code(dtype)}"
        reducer = UFUNCS[COMBINERS[combiner]]
        code = f"{reducer}.reduce({code}, {tuple(map(axes.index, summed))}{option})"
        return Array(code, tuple(axis for axis in axes if axis not in summed))

    def _value(self) -> Array:
        """What the block stores. A reduction of 16-bit floats is still in f32."""
        block, summed = self.block, tuple(axis.var for axis in self.block.reduce)
        if summed and block.combiner:
            value = self._contraction(summed) or self._reduction(block.combiner, summed)
        else:
            value = self._print(block.value)
        if block.accumulate and block.combiner:
            op = for_dtype(COMBINERS[block.combiner], block.value.dtype)
            value = self._apply(op, [self.term(block.target), self._named("part", value)])
        return value

    def _is_in_memory(self, term: Term) -> bool:
        return isinstance(term, Load) and term.buffer not in self.scope.variables

    def _contents(self, value: Array, axes: Names) -> str:
        """The value as a variable must hold it: whole, typed, and safe from later stores."""
        block = self.block
        if set(value.axes) != set(axes):
            dtype = dtype_code(block.buffer.dtype)
            return f"np.full({self._shape(axes)}, {value.aligned(axes)}, {dtype})"
        is_combined = block.combiner and (block.reduce or block.accumulate)
        if block.buffer.dtype.is_narrow if is_combined else self._is_in_memory(block.value):
            value = _converted(value, block.buffer.dtype)
        return value.code if value.axes == axes else value.aligned(axes)

    def print(self) -> None:
        value = self._value()
        target = self.block.target
        view, indices, axes = self._view(target, self._runs(target, is_read=False))
        code = value.code if value.axes == axes else value.aligned(axes)
        if self.block.buffer in self.scope.variables:
            line = f"{view} = {self._contents(value, axes)}"
        elif indices:
            line = f"scatter({', '.join((view, code, *indices))})"
        else:
            line = f"{view}{'' if view.endswith(']') else '[...]'} = {code}"
        self.scope.lines.add(line)

    def print_combining(self, ufunc: str) -> None:
        """Combines the value into a target that several points may share, in their order."""
        value, target = self._value(), self.block.target
        view, indices, axes = self._view(target, self._runs(target, is_read=False))
        operands = ", ".join((ufunc, view, value.aligned(axes), *indices))
        self.scope.lines.add(f"scatter_into({operands})")


def _converted(array: Array, dtype: DType) -> Array:
    """Always a copy."""
    return Array(f"{grouped(array.code)}.astype({dtype_code(dtype)})", array.axes)
