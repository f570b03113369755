"""The kernel that combines the workers' partial results, with the bits of `reduce_arrays`."""

from functools import cache

from meshloom.core.dtypes import DType

_LANES = 16
_FLOATS = {DType.F16: "half", DType.F32: "float", DType.F64: "double"}

_FUNCTION = """\
define void @reduce(ptr %arguments, i64 %first, i64 %last, ptr %scratch, ptr %stop) {{
entry:
{arguments}
  %begin = mul i64 %first, %each
  %limit = mul i64 %last, %each
  %end = call i64 @llvm.smin.i64(i64 %limit, i64 %count)
  br label %vector
{vector}
{scalar}
done:
  ret void
}}
"""

_LOOP = """\
{name}:
  %{name}.i = phi i64 [{start}, %{before}], [%{name}.next, %{name}.body]
  %{name}.next = add i64 %{name}.i, {lanes}
  %{name}.fits = icmp sle i64 %{name}.next, %end
  br i1 %{name}.fits, label %{name}.body, label %{after}
{name}.body:
{body}
  br label %{name}"""


@cache
def reduce_source(reduction: str, dtype: DType, parts: int) -> str:
    """Its arguments are the target, the parts, their length, and the elements of a program."""
    names = ["target", *(f"part{n}" for n in range(parts)), "count", "each"]
    arguments = "\n".join(
        f"  %{name}.at = getelementptr i64, ptr %arguments, i64 {n}\n"
        f"  %{name} = load {'ptr' if n <= parts else 'i64'}, ptr %{name}.at"
        for n, name in enumerate(names)
    )

    def loop(name: str, lanes: int, **flow: str) -> str:
        body = _Body(name, lanes, dtype)
        total = body.load("part0")
        for part in names[2 : parts + 1]:
            total = body.combine(reduction, total, body.load(part))
        body.store(total)
        return _LOOP.format(name=name, lanes=lanes, body="\n".join(body.lines), **flow)

    return _FUNCTION.format(
        arguments=arguments,
        vector=loop("vector", _LANES, start="%begin", before="entry", after="scalar"),
        scalar=loop("scalar", 1, start="%vector.i", before="vector", after="done"),
    )


class _Body:
    """The instructions of one loop, on vectors of `lanes`. 16-bit floats are combined in f32."""

    def __init__(self, name: str, lanes: int, dtype: DType) -> None:
        self.lines: list[str] = []
        self._name, self._lanes, self._dtype = name, lanes, dtype
        self._element = _FLOATS.get(dtype, f"i{8 * dtype.itemsize}")
        self._stored = self._vector(self._element)
        self._wide = self._vector("float") if dtype.is_narrow else self._stored
        self._bits, self._mask = self._vector("i32"), self._vector("i1")

    def load(self, tensor: str) -> str:
        value = self._emit(f"load {self._stored}, ptr {self._address(tensor)}, align 1")
        if self._dtype is DType.BF16:
            bits = self._emit(f"zext {self._stored} {value} to {self._bits}")
            bits = self._emit(f"shl {self._bits} {bits}, splat (i32 16)")
            return self._emit(f"bitcast {self._bits} {bits} to {self._wide}")
        if self._dtype is DType.F16:
            return self._emit(f"fpext {self._stored} {value} to {self._wide}")
        return value

    def combine(self, reduction: str, left: str, right: str) -> str:
        operands, dtype = f"{self._wide} {left}, {right}", self._dtype
        if dtype is DType.BOOL:
            return self._emit(f"{'or' if reduction in ('sum', 'max') else 'and'} {operands}")
        if reduction in ("sum", "prod"):
            op = "f" * dtype.is_float + ("add" if reduction == "sum" else "mul")
            return self._emit(f"{op} {operands}")
        order = "lt" if reduction == "min" else "gt"
        if dtype.is_float:
            wins, is_nan = self._emit(f"fcmp o{order} {operands}"), self._is_nan(left)
            keeps = self._emit(f"or {self._mask} {wins}, {is_nan}")
        else:
            keeps = self._emit(f"icmp {'u' if dtype is DType.U8 else 's'}{order} {operands}")
        return self._emit(f"select {self._mask} {keeps}, {self._wide} {left}, {self._wide} {right}")

    def store(self, value: str) -> None:
        if self._dtype is DType.BF16:
            value = self._rounded_to_bf16(value)
        elif self._dtype is DType.F16:
            value = self._emit(f"fptrunc {self._wide} {value} to {self._stored}")
        address = self._address("target")
        self.lines.append(f"  store {self._stored} {value}, ptr {address}, align 1")

    def _rounded_to_bf16(self, value: str) -> str:
        """To nearest, and ties to even. A NaN here has only zeros to drop, so it stays one."""
        bits = self._emit(f"bitcast {self._wide} {value} to {self._bits}")
        kept = self._emit(f"lshr {self._bits} {bits}, splat (i32 16)")
        odd = self._emit(f"and {self._bits} {kept}, splat (i32 1)")
        almost = self._emit(f"add {self._bits} {bits}, splat (i32 32767)")
        rounded = self._emit(f"add {self._bits} {almost}, {odd}")
        high = self._emit(f"lshr {self._bits} {rounded}, splat (i32 16)")
        return self._emit(f"trunc {self._bits} {high} to {self._stored}")

    def _is_nan(self, value: str) -> str:
        return self._emit(f"fcmp uno {self._wide} {value}, {value}")

    def _address(self, tensor: str) -> str:
        return self._emit(f"getelementptr {self._element}, ptr %{tensor}, i64 %{self._name}.i")

    def _vector(self, element: str) -> str:
        return f"<{self._lanes} x {element}>"

    def _emit(self, instruction: str) -> str:
        name = f"%{self._name}.{len(self.lines)}"
        self.lines.append(f"  {name} = {instruction}")
        return name
