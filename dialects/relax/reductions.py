"""Reductions, and the normalisations that are built on them. All accumulate in f32 or wider."""

from collections.abc import Callable
from dataclasses import dataclass

from meshloom.core.dtypes import DType
from meshloom.core.precision import PrecisionClass
from meshloom.core.sizes import Shape, format_shape, product
from meshloom.dialects.relax.operator import FOLLOW, NEVER, expect, operator
from meshloom.dialects.relax.rules import broadcast_index, dimension, expect_float
from meshloom.dialects.relax.structural import flat_index
from meshloom.dialects.tir.builder import KernelBuilder
from meshloom.dialects.tir.terms import Buffer, Term, apply, cast, index_value, select, widen

Element = Callable[[Shape], Term]


@dataclass(frozen=True)
class Rows:
    """The rows of `x`: a row is all the elements that differ only along `axes`."""

    k: KernelBuilder
    x: Buffer
    axes: tuple[int, ...]

    @staticmethod
    def of(k: KernelBuilder, x: Buffer, *axes: int) -> "Rows":
        dims = sorted(dimension(x, axis) for axis in axes)
        expect(len(set(dims)) == len(dims), f"{list(axes)} names an axis twice")
        return Rows(k, x, tuple(dims))

    def across(self, index: Shape) -> Shape:
        return tuple(entry for dim, entry in enumerate(index) if dim not in self.axes)

    def along(self, index: Shape) -> Shape:
        return tuple(index[dim] for dim in self.axes)

    def join(self, across: Shape, along: Shape) -> Shape:
        outer, inner = iter(across), iter(along)
        return tuple(next(inner if d in self.axes else outer) for d in range(len(self.x.shape)))

    def wide(self, index: Shape) -> Term:
        return widen(self.x[index])

    def reduce(self, combiner: str, element: Element, name: str) -> Element:
        """Reduces each row. The result takes any index into `x`, and gives its row's value."""
        shape = self.x.shape
        result = self.k.reduce(
            combiner,
            self.across(shape),
            self.along(shape),
            lambda i, r: element(self.join(i, r)),
            name,
        )
        # A sum starts at +0.0, which shows even in that of one element.
        if combiner == "sum" and result.dtype.is_float and set(self.along(shape)) == {1}:
            return lambda i: result[self.across(i)] + 0
        return lambda i: result[self.across(i)]

    def mean(self, element: Element, name: str) -> Element:
        count = cast(index_value(product(self.along(self.x.shape))), self.x.dtype.wide)
        summed = self.reduce("sum", element, name)
        return lambda i: summed(i) / count

    def result(self, element: Element, keepdims: bool, dtype: DType) -> Buffer:
        """One value for each row."""
        across = self.across(self.x.shape)
        if keepdims:
            shape = self.join(across, (1,) * len(self.axes))
            return self.k.compute(shape, lambda i: cast(element(i), dtype))
        origin = (0,) * len(self.axes)
        return self.k.compute(across, lambda i: cast(element(self.join(i, origin)), dtype))


def _reduction(combiner: str, precision: PrecisionClass) -> None:
    @operator(precision, combiner)
    def define(
        k: KernelBuilder, x: Buffer, *, axes: tuple[int, ...], keepdims: bool = False
    ) -> Buffer:
        """The reduction over `axes`."""
        rows = Rows.of(k, x, *axes)
        return rows.result(rows.reduce(combiner, rows.wide, combiner), keepdims, x.dtype)


def _position(combiner: str) -> None:
    @operator(FOLLOW, f"arg{combiner}")
    def define(
        k: KernelBuilder, x: Buffer, *, axes: tuple[int, ...], keepdims: bool = False
    ) -> Buffer:
        """The first position of the extreme as `i64`, counted through `axes`. NaN is the most
        extreme.
        """
        rows = Rows.of(k, x, *axes)
        best, lengths = rows.reduce(combiner, rows.wide, "best"), rows.along(x.shape)

        def candidate(i: Shape) -> Term:
            value = rows.wide(i)
            found = apply("or", apply("eq", value, best(i)), apply("ne", value, value))
            position = index_value(flat_index(lengths, rows.along(i)))
            return select(found, position, index_value(product(lengths)))

        return rows.result(rows.reduce("min", candidate, "first"), keepdims, DType.I64)


_reduction("sum", NEVER)
_reduction("prod", NEVER)
_reduction("max", FOLLOW)
_reduction("min", FOLLOW)
_position("max")
_position("min")


@operator(NEVER)
def mean(k: KernelBuilder, x: Buffer, *, axes: tuple[int, ...], keepdims: bool = False) -> Buffer:
    """The mean of a float over `axes`."""
    rows = Rows.of(k, x, *axes)
    return rows.result(rows.mean(rows.wide, "sum"), keepdims, expect_float(x))


def _shifted(k: KernelBuilder, x: Buffer, axis: int) -> tuple[Element, Element]:
    """Each element less its row's greatest, and the row's sum of their exponentials."""
    expect_float(x)
    rows = Rows.of(k, x, axis)
    top = rows.reduce("max", rows.wide, "top")

    def shifted(i: Shape) -> Term:
        return rows.wide(i) - top(i)

    return shifted, rows.reduce("sum", lambda i: apply("exp", shifted(i)), "total")


@operator(NEVER)
def softmax(k: KernelBuilder, x: Buffer, *, axis: int) -> Buffer:
    """The exponentials, divided by their sum along `axis`."""
    shifted, total = _shifted(k, x, axis)
    return k.compute(x.shape, lambda i: cast(apply("exp", shifted(i)) / total(i), x.dtype))


@operator(NEVER)
def log_softmax(k: KernelBuilder, x: Buffer, *, axis: int) -> Buffer:
    """The logarithm of `softmax`."""
    shifted, total = _shifted(k, x, axis)
    return k.compute(x.shape, lambda i: cast(shifted(i) - apply("log", total(i)), x.dtype))


@operator(NEVER)
def logsumexp(
    k: KernelBuilder, x: Buffer, *, axes: tuple[int, ...], keepdims: bool = False
) -> Buffer:
    """The logarithm of the sum of exponentials, without overflow."""
    dtype, rows = expect_float(x), Rows.of(k, x, *axes)
    top, (least, greatest) = rows.reduce("max", rows.wide, "top"), dtype.wide.limits

    def shift(i: Shape) -> Term:
        """Finite, since an infinity less itself is NaN."""
        return apply("min", apply("max", top(i), least), greatest)

    total = rows.reduce("sum", lambda i: apply("exp", rows.wide(i) - shift(i)), "total")
    return rows.result(lambda i: apply("log", total(i)) + shift(i), keepdims, dtype)


def _normalised(
    rows: Rows, element: Element, epsilon: float, gain: Buffer | None, bias: Buffer | None
) -> Buffer:
    shape, dtype = rows.x.shape, expect_float(rows.x)
    affine = [(op, operand) for op, operand in (("mul", gain), ("add", bias)) if operand]
    for _, operand in affine:
        wanted = shape[rows.axes[0] :]
        expect(
            operand.shape == wanted, f"{operand.name} must have the shape {format_shape(wanted)}"
        )
    power = rows.mean(lambda i: element(i) * element(i), "squares")

    def result(i: Shape) -> Term:
        value = element(i) * apply("rsqrt", power(i) + epsilon)
        for op, operand in affine:
            value = apply(op, value, cast(operand[broadcast_index(operand.shape, i)], dtype.wide))
        return cast(value, dtype)

    return rows.k.compute(shape, result)


@operator(NEVER)
def rms_norm(
    k: KernelBuilder, x: Buffer, gain: Buffer | None = None, *, axis: int, epsilon: float
) -> Buffer:
    """Normalises over the dimensions from `axis` on."""
    rows = Rows.of(k, x, *range(dimension(x, axis), len(x.shape)))
    return _normalised(rows, rows.wide, epsilon, gain, None)


@operator(NEVER)
def layer_norm(
    k: KernelBuilder,
    x: Buffer,
    gain: Buffer | None = None,
    bias: Buffer | None = None,
    *,
    axis: int,
    epsilon: float,
) -> Buffer:
    """Centres and normalises over the dimensions from `axis` on."""
    rows = Rows.of(k, x, *range(dimension(x, axis), len(x.shape)))
    centre = rows.mean(rows.wide, "sum")
    return _normalised(rows, lambda i: rows.wide(i) - centre(i), epsilon, gain, bias)
