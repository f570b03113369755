"""The syntax that the dialects share: sizes, element types and shaped types."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

from xdsl.dialects import builtin
from xdsl.ir import Attribute, Data, Operation, SSAValue, TypeAttribute
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from meshloom.core import sizes
from meshloom.core.dtypes import DType
from meshloom.core.errors import Error
from meshloom.core.sizes import Shape, Size, format_shape
from meshloom.dialects.identity import ByInheritance

T = TypeVar("T")
OpT = TypeVar("OpT", bound=Operation)

_UI8 = builtin.IntegerType(8, builtin.Signedness.UNSIGNED)
SCALAR_TYPES: dict[DType, Any] = {
    dtype: _UI8 if dtype is DType.U8 else getattr(builtin, dtype.text) for dtype in DType
}
_DTYPES = {scalar: dtype for dtype, scalar in SCALAR_TYPES.items()}


def dtype_of(scalar: Attribute) -> DType | None:
    return _DTYPES.get(scalar)


@contextmanager
def as_parse_error(parser: AttrParser) -> Iterator[None]:
    """Reports an `Error` at the text that was being read."""
    start = parser.pos
    try:
        yield
    except Error as error:
        parser.raise_error(str(error), start, max(parser.pos - 1, start + 1))


def with_direct_access(op: type[OpT]) -> type[OpT]:
    """For an op whose operands are `inputs`, and whose results are `outputs` or one `result`.

    IRDL's accessors work out on each use where a variadic starts. Passes do little but use them.
    """
    direct: dict[str, Callable[[Any], Any]] = {
        "inputs": attrgetter("_operands"),
        "outputs": attrgetter("results"),
        "result": lambda self: tuple.__getitem__(self.results, 0),
    }
    for name in direct.keys() & vars(op).keys():
        setattr(op, name, property(direct[name]))
    return op


def require(condition: object, message: str) -> None:
    if not condition:
        raise VerifyException(message)


def parse_list(parser: AttrParser, item: Callable[[], T]) -> tuple[T, ...]:
    return tuple(parser.parse_comma_separated_list(parser.Delimiter.SQUARE, item))


def parse_tuple(parser: AttrParser, item: Callable[[], T]) -> tuple[T, ...]:
    return tuple(parser.parse_comma_separated_list(parser.Delimiter.PAREN, item))


def parse_optional_value(parser: Parser) -> SSAValue | None:
    """An operand whose type is not written, and which must therefore be defined above."""
    operand = parser.parse_optional_unresolved_operand()
    if operand is None:
        return None
    values = parser.ssa_values.get(operand.operand_name)
    if values is None:
        parser.raise_error(f"%{operand.operand_name} is not defined above", operand.span)
    return parser.resolve_operand(operand, values[operand.index % len(values)].type)


def parse_value(parser: Parser) -> SSAValue:
    return parser.expect(lambda: parse_optional_value(parser), "expected an operand")


def parse_values(parser: Parser) -> tuple[SSAValue, ...]:
    """Operands between commas, without brackets. There may be none."""
    values = parser.parse_optional_undelimited_comma_separated_list(
        lambda: parse_optional_value(parser), lambda: parse_value(parser)
    )
    return tuple(values or ())


def parse_size(parser: AttrParser, sign: str = "") -> Size:
    """`sign` is a minus that the caller has already consumed."""
    with as_parse_error(parser):
        return sizes.parse_size(sign + _size_text(parser))


def _size_text(parser: AttrParser) -> str:
    text: str = parser.parse_optional_punctuation("-") or ""
    number = parser.parse_optional_integer(allow_boolean=False, allow_negative=False)
    if number is not None:
        text += str(number)
    else:
        name = parser.parse_optional_identifier() or ""
        inner = parser.parse_optional_comma_separated_list(
            parser.Delimiter.PAREN, lambda: _size_text(parser)
        )
        if not name and inner is None:
            parser.raise_error("expected a size")
        text += name + ("" if inner is None else f"({', '.join(inner)})")
    for operator in ("+", "-", "*"):
        if parser.parse_optional_characters(operator):
            return f"{text} {operator} {_size_text(parser)}"
    return text


def parse_shape(parser: AttrParser) -> Shape:
    shape = parse_list(parser, lambda: parse_size(parser))
    if any(isinstance(size, int) and size < 0 for size in shape):
        parser.raise_error(f"the shape {format_shape(shape)} has a negative size")
    return shape


def parse_dtype(parser: AttrParser) -> DType:
    start = parser.pos
    dtype = dtype_of(parser.parse_type())
    if dtype is None:
        parser.raise_error(f"expected one of {', '.join(map(str, DType))}", start, start + 1)
    return dtype


class Spec(NamedTuple):
    """A shape and an element type."""

    shape: Shape
    dtype: DType

    def __str__(self) -> str:
        return f"{format_shape(self.shape)}, {self.dtype}"

    @property
    def nbytes(self) -> Size:
        return sizes.product(self.shape) * self.dtype.itemsize


def parse_spec(parser: AttrParser) -> Spec:
    shape = parse_shape(parser)
    parser.parse_punctuation(",")
    return Spec(shape, parse_dtype(parser))


class ShapedType(Data[Spec], TypeAttribute, metaclass=ByInheritance):
    """A type written `<[batch, 64], f32>`."""

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Spec:
        with parser.in_angle_brackets():
            return parse_spec(parser)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.data}>")
