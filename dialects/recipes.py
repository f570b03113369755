"""The attribute that says how the loader makes a weight from stored tensors."""

from __future__ import annotations

from typing import Any, get_args

from xdsl.ir import Attribute, Data, SSAValue
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from meshloom.core.dtypes import DType
from meshloom.core.executable import Read, Recipe, Transform
from meshloom.core.layout import Layout, place
from meshloom.core.mesh import Mesh
from meshloom.core.precision import FLOATS
from meshloom.core.quantization import BITS, Part, Quantized, WeightEncoding
from meshloom.core.sizes import Shape
from meshloom.dialects.dist import GLOBAL, DistTensorType
from meshloom.dialects.relax.function import Parameter, argument_attributes
from meshloom.dialects.relax.types import TensorLike, TensorType, spec_of
from meshloom.dialects.syntax import Spec, parse_list, parse_tuple, require

LOAD, QUANTIZED, ENCODING = "relax.load", "relax.quantized", "relax.encoding"

_FLAGS = ("zero_points", "reordered")


def _word(parser: AttrParser, *choices: Any) -> Any:
    found = (choice for choice in choices if parser.parse_optional_keyword(str(choice)))
    return next(found, None) or parser.raise_error(f"expected {' or '.join(map(str, choices))}")


def _parse_options(parser: AttrParser) -> dict[str, Any]:
    scale = _word(parser, *FLOATS) if parser.parse_optional_keyword("scale") else DType.F32
    return {"scale": scale, **{flag: bool(parser.parse_optional_keyword(flag)) for flag in _FLAGS}}


def _format_options(encoding: WeightEncoding) -> str:
    scale = f" scale {encoding.scale}" * (encoding.scale is not DType.F32)
    return scale + "".join(f" {flag}" for flag in _FLAGS if getattr(encoding, flag))


def _divides(block: tuple[int, ...], shape: Shape) -> bool:
    pairs = zip(block, shape, strict=False)
    return len(block) == len(shape) and all(n > 0 and size % n == 0 for n, size in pairs)


@irdl_attr_definition
class EncodingAttr(Data[WeightEncoding]):
    """`#relax.encoding<int4 [1, 128] scale f16 zero_points>`"""

    name = "relax.encoding"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> WeightEncoding:
        with parser.in_angle_brackets():
            format, block = _word(parser, *BITS), parse_list(parser, parser.parse_integer)
            return WeightEncoding(format, block, **_parse_options(parser))

    def print_parameter(self, printer: Printer) -> None:
        how = self.data
        printer.print_string(f"<{how.format} {list(how.block)}{_format_options(how)}>")

    def verify_on(self, tensor: Spec) -> None:
        fits = tensor.shape and tensor.dtype.is_float and _divides(self.data.block, tensor.shape)
        require(fits, f"<{tensor}> cannot be stored as {self}")


@irdl_attr_definition
class QuantizedAttr(Data[Quantized]):
    """`#relax.quantized<"fc1.weight" int8 scales [1, 64] bf16>`"""

    name = "relax.quantized"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Quantized:
        with parser.in_angle_brackets():
            source, format = parser.parse_str_literal(), _word(parser, *BITS)
            part, block = _word(parser, *get_args(Part)), parse_list(parser, parser.parse_integer)
            dtype, options = _word(parser, *FLOATS), _parse_options(parser)
            return Quantized(format, block, source=source, part=part, dtype=dtype, **options)

    def print_parameter(self, printer: Printer) -> None:
        how = self.data
        with printer.in_angle_brackets():
            printer.print_string_literal(how.source)
            printer.print_string(f" {how.format} {how.part} {list(how.block)} {how.dtype}")
            printer.print_string(_format_options(how))

    def verify_on(self, tensor: Spec) -> None:
        how = self.data
        whole = tuple(size * n for size, n in zip(tensor.shape, how.strides, strict=False))
        fits = 0 < len(how.block) == len(tensor.shape) and _divides(how.block, whole)
        is_typed = tensor.dtype is how.parts.get(how.part)
        require(fits and is_typed, f"<{tensor}> cannot be the {how.part} of {self}")


@irdl_attr_definition
class RecipeAttr(Data[Recipe]):
    """`#relax.recipe<cast["bf16"]("fc1.weight" : !relax.tensor<[8, 4], f32>)>`"""

    name = "relax.recipe"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Recipe:
        with parser.in_angle_brackets():
            return _parse(parser)

    def print_parameter(self, printer: Printer) -> None:
        with printer.in_angle_brackets():
            _print(printer, self.data)


def _parse(parser: AttrParser) -> Recipe:
    if (name := parser.parse_optional_str_literal()) is not None:
        parser.parse_punctuation(":")
        stored = parser.parse_type()
        if not isinstance(stored, TensorLike):
            parser.raise_error("expected a tensor type")
        how = None
        if parser.parse_optional_keyword("of"):
            how = QuantizedAttr.parse_parameter(parser)
        return Read(name, _layout(stored, Mesh()), stored.spec.dtype, how)
    step = parser.parse_identifier()
    arguments: tuple[int | str, ...] = parse_list(
        parser, lambda: parser.parse_optional_str_literal() or parser.parse_integer()
    )
    return Transform(step, arguments, parse_tuple(parser, lambda: _parse(parser)))


def _print(printer: Printer, recipe: Recipe) -> None:
    if isinstance(recipe, Read):
        printer.print_string_literal(recipe.name)
        printer.print_string(" : ")
        printer.print_attribute(
            DistTensorType((recipe.layout, recipe.dtype))
            if recipe.layout.mesh.axes
            else TensorType(Spec(recipe.layout.shape, recipe.dtype))
        )
        if recipe.quantized:
            printer.print_string(" of ")
            QuantizedAttr(recipe.quantized).print_parameter(printer)
        return
    arguments = (f'"{item}"' if isinstance(item, str) else str(item) for item in recipe.arguments)
    printer.print_string(f"{recipe.step}[{', '.join(arguments)}]")
    with printer.in_parens():
        printer.print_list(recipe.inputs, lambda source: _print(printer, source))


def _layout(tensor: Attribute, mesh: Mesh) -> Layout:
    return (
        tensor.layout if isinstance(tensor, DistTensorType) else place(spec_of(tensor).shape, mesh)
    )


def whole_layout(local: Attribute, attributes: dict[str, Attribute], mesh: Mesh) -> Layout:
    """How an argument or result of the local view relates to the caller's whole tensor."""
    return _layout(attributes.get(GLOBAL, local), mesh)


def recipe_of(weight: Parameter, mesh: Mesh) -> Recipe:
    given = weight.attributes.get(LOAD)
    if isinstance(given, RecipeAttr):
        return given.data
    layout = whole_layout(weight.value.type, weight.attributes, mesh)
    how = weight.attributes.get(QUANTIZED)
    quantized = how.data if isinstance(how, QuantizedAttr) else None
    return Read(weight.name, layout, spec_of(weight.value).dtype, quantized)


def held_share(value: SSAValue) -> float:
    """The part of its tensor's bytes that a weight takes once it is packed. Of others, 1."""
    how = argument_attributes(value).get(QUANTIZED)
    return (how.data.packed_bits or 8) / 8 if isinstance(how, QuantizedAttr) else 1
