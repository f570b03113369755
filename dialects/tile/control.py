"""Kernels and their launches, control flow, and synchronisation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar, Self

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Region, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import NoTerminator

from meshloom.core.dtypes import DType
from meshloom.core.sizes import Size
from meshloom.dialects.syntax import (
    Spec,
    parse_size,
    parse_tuple,
    parse_value,
    require,
)
from meshloom.dialects.tile.base import TileOp
from meshloom.dialects.tile.compute import ConstantOp, IndexOp
from meshloom.dialects.tile.memory import BoxOp
from meshloom.dialects.tile.types import (
    TileType,
    is_index,
    tile_spec,
)
from meshloom.dialects.tir import ops as tir
from meshloom.dialects.tir.kernel import Grid

LOOP_STYLES = ("unrolled", "flattened")


@irdl_op_definition
class KernelOp(tir.KernelOp):
    """A list of launches, called like a `tir.func`."""

    name = "tile.kernel"

    def verify_(self) -> None:
        super().verify_()
        require(all(isinstance(op, LaunchOp) for op in self.body.ops), "it holds only tile.launch")


@irdl_op_definition
class LaunchOp(IRDLOperation):
    """`tile.launch 144 if (rows <= 1) warps 8 { ... }`: a Triton kernel on that many programs, with
    the conditions, `warps`, `stages` and `cost` of `tir.grid`.
    """

    name = "tile.launch"
    count = prop_def(tir.SubscriptAttr)
    grid = prop_def(tir.GridAttr)
    body = region_def("single_block")
    traits = traits_def(NoTerminator())

    def __init__(self, programs: Size, grid: Grid, body: Region) -> None:
        properties = {"count": tir.SubscriptAttr((programs,)), "grid": tir.GridAttr(grid)}
        super().__init__(properties=properties, regions=[body])

    @property
    def programs(self) -> Size:
        return self.count.data[0] or 0

    @property
    def is_dependent(self) -> bool:
        return any(isinstance(op, WaitOp) for op in self.body.walk())

    @property
    def is_wide(self) -> bool:
        """Whether it computes no index in 32 bits."""
        return not any(
            isinstance(op, BoxOp) or (isinstance(op, IndexOp) and op.spec.dtype is DType.I32)
            for op in self.body.walk()
        )

    def verify_(self) -> None:
        require(len(self.count.data) == 1, "a launch has one count of programs")
        plain = replace(self.grid.data, cost=Grid.cost) == self.grid.data.launch
        require(plain, "a launch has only conditions, warps, stages and a cost")
        inside = (op for op in self.body.walk() if not isinstance(op, TileOp | ForOp | IfOp))
        require(next(inside, None) is None, "a launch holds only ops on tiles")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return cls(parse_size(parser), tir.parse_grid(parser), parser.parse_region(()))

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {self.programs}{tir.format_grid(self.grid.data)}")
        tir.print_body(printer, self.body)


@irdl_op_definition
class ProgramIdOp(TileOp):
    """The program's number."""

    name = "tile.program_id"
    RULE: ClassVar = "gives an i32 scalar"

    def fits(self) -> bool:
        return self.spec == Spec((), DType.I32)


@irdl_op_definition
class ForOp(IRDLOperation):
    """`%r = tile.for %count (%start) { ^bb0(%i: ..., %carried: ...): ... tile.yield %next }`: a
    loop that carries values, and gives their last ones.

    `tile.for unrolled` has a constant count, and `tile.for flattened` is pipelined together with
    the loop inside it.
    """

    name = "tile.for"
    style = opt_prop_def(StringAttr)
    count = operand_def(TileType)
    initial = var_operand_def(TileType)
    final = var_result_def(TileType)
    body = region_def("single_block")
    traits = traits_def(NoTerminator())

    def __init__(
        self, count: SSAValue, initial: Sequence[SSAValue], body: Region, style: str | None = None
    ) -> None:
        super().__init__(
            operands=[count, initial],
            properties={"style": StringAttr(style) if style else None},
            result_types=[[value.type for value in initial]],
            regions=[body],
        )

    def verify_(self) -> None:
        last, types = self.body.block.last_op, tuple(self.result_types)
        require(
            isinstance(last, YieldOp)
            and tuple(last.operand_types) == tuple(self.initial.types) == types
            and self.body.block.arg_types == (self.count.type, *types)
            and is_index(self.count)
            and not tile_spec(self.count).shape,
            "a loop takes an integer scalar count, and yields the types that it carries",
        )
        style = self.style and self.style.data
        require(style in (None, *LOOP_STYLES), f"a loop may be {' or '.join(LOOP_STYLES)}")
        constant = isinstance(self.count.owner, ConstantOp)
        require(constant or style != "unrolled", "an unrolled loop has a constant count")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        style = parser.parse_optional_keyword_in(LOOP_STYLES)
        count, initial = parse_value(parser), parse_tuple(parser, lambda: parse_value(parser))
        return cls(count, initial, parser.parse_region(), style)

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {self.style.data} " if self.style else " ")
        printer.print_operand(self.count)
        printer.print_string(" ")
        printer.print_operands(self.initial)
        printer.print_string(" ")
        printer.print_region(self.body)


@irdl_op_definition
class YieldOp(TileOp):
    """Ends a `tile.for`, with the values to carry."""

    name = "tile.yield"
    RULE: ClassVar = "must end a tile.for"
    OPERANDS: ClassVar = None
    RESULTS: ClassVar = 0

    def fits(self) -> bool:
        return isinstance(self.parent_op(), ForOp) and self.next_op is None


@irdl_op_definition
class IfOp(IRDLOperation):
    """`tile.if %condition { ... }`: runs its body if an `i1` scalar is true."""

    name = "tile.if"
    condition = operand_def(TileType)
    body = region_def("single_block")
    traits = traits_def(NoTerminator())

    def __init__(self, condition: SSAValue, body: Region) -> None:
        super().__init__(operands=[condition], regions=[body])

    def verify_(self) -> None:
        scalar = tile_spec(self.condition) == Spec((), DType.BOOL)
        require(scalar and not self.body.block.args, "tile.if takes an i1 scalar")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return cls(parse_value(parser), parser.parse_region(()))

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_operand(self.condition)
        tir.print_body(printer, self.body)


@irdl_op_definition
class BarrierOp(TileOp):
    """Orders a program's own loads and stores across its threads."""

    name = "tile.barrier"
    RESULTS: ClassVar = 0


@irdl_op_definition
class WaitOp(TileOp):
    """Waits for the launch before this one to end, and lets the next one start.

    A launch that has one is dependent: what precedes the wait may run while the launch before it
    does.
    """

    name = "tile.wait"
    RESULTS: ClassVar = 0
