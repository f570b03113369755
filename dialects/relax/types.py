"""The types and attributes of the relax dialect."""

from __future__ import annotations

from abc import abstractmethod
from functools import lru_cache

from xdsl.ir import Attribute, Data, SSAValue
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from meshloom.core.sizes import Shape, format_shape
from meshloom.dialects.syntax import ShapedType, Spec, parse_list, parse_size


class TensorLike:
    """A type that relax ops accept: a tensor, placed on a mesh or not."""

    @property
    @abstractmethod
    def spec(self) -> Spec: ...


@irdl_attr_definition
class TensorType(ShapedType, TensorLike):
    """`!relax.tensor<[batch, 64], f16>`"""

    name = "relax.tensor"

    @property
    def spec(self) -> Spec:
        return self.data


tensor_type = lru_cache(maxsize=1 << 12)(TensorType)
"""Attributes are slow to make, and a graph has few distinct types."""


def spec_of(value: SSAValue | Attribute) -> Spec:
    tensor = getattr(value, "type", value)
    if not isinstance(tensor, TensorLike):
        raise VerifyException(f"expected a tensor, not {tensor}")
    return tensor.spec


@irdl_attr_definition
class SizesAttr(Data[Shape]):
    """`#relax.sizes<[n, 2 * n]>`"""

    name = "relax.sizes"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Shape:
        with parser.in_angle_brackets():
            return parse_list(parser, lambda: parse_size(parser))

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{format_shape(self.data)}>")
