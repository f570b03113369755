"""The syntax and the checks that all ops on tiles share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, Self

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    opt_prop_def,
    prop_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer

from meshloom.dialects.relax.options import Options, OptionsAttr, parse_options
from meshloom.dialects.syntax import (
    Spec,
    parse_values,
    require,
)
from meshloom.dialects.tile.types import (
    TileType,
    tile_spec,
)


class TileOp(IRDLOperation):
    """A subclass states its `KINDS`, `OPTIONS` and `OPERANDS`, and its type rule as `fits`, which
    `RULE` puts in words.
    """

    RULE: ClassVar[str] = ""
    KINDS: ClassVar[Sequence[str | None]] = (None,)
    OPTIONS: ClassVar[Sequence[str]] = ()
    OPERANDS: ClassVar[Sequence[int] | None] = (0,)
    RESULTS: ClassVar[int] = 1

    args = var_operand_def()
    kind = opt_prop_def(StringAttr)
    written_options = prop_def(OptionsAttr)
    outputs = var_result_def(TileType)

    def __init__(
        self,
        args: Sequence[SSAValue],
        result: Attribute | None,
        kind: str | None = None,
        **options: Any,
    ) -> None:
        properties = {
            "kind": None if kind is None else StringAttr(kind),
            "written_options": OptionsAttr(Options.of(options)),
        }
        super().__init__(
            operands=[args], properties=properties, result_types=[[result] if result else []]
        )

    def option(self, name: str) -> Any:
        return self.written_options.data.values[name]

    @property
    def spec(self) -> Spec:
        return tile_spec(self.outputs[0])

    def fits(self) -> bool:
        return True

    def verify_(self) -> None:
        require((self.kind and self.kind.data) in self.KINDS, f"{self.name} has no such kind")
        given = sorted(self.written_options.data.values)
        require(given == sorted(self.OPTIONS), f"{self.name} has the options {list(self.OPTIONS)}")
        counted = self.OPERANDS is None or len(self.args) in self.OPERANDS
        require(
            counted and len(self.outputs) == self.RESULTS, "wrong number of operands or results"
        )
        require(self.fits(), f"{self.name} {self.RULE}")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        kind = parser.parse_optional_str_literal()
        args = parse_values(parser) if cls.OPERANDS != (0,) else ()
        options = parse_options(parser).values
        result = parser.parse_type() if parser.parse_optional_punctuation(":") else None
        return cls(args, result, kind, **options)

    def print(self, printer: Printer) -> None:
        printer.print_string(f' "{self.kind.data}"' if self.kind else "")
        printer.print_string(" " * bool(self.args))
        printer.print_list(self.args, printer.print_operand)
        options = self.written_options.data
        printer.print_string(f" {options.text}" if options.values else "")
        for output in self.outputs:
            printer.print_string(f" : {output.type}")
