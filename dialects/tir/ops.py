"""The types and ops of the tir dialect, and their syntax."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, Self

from xdsl.dialects.builtin import ArrayAttr, IntAttr, StringAttr, UnitAttr, i64
from xdsl.ir import Attribute, Data, Region, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer
from xdsl.traits import (
    IsolatedFromAbove,
    MemoryReadEffect,
    NoTerminator,
    Pure,
    SymbolOpInterface,
)

from meshloom.core.bounds import Axis, Ranges
from meshloom.core.sizes import Size, symbol
from meshloom.dialects.identity import ByInheritance
from meshloom.dialects.syntax import (
    SCALAR_TYPES,
    ShapedType,
    Spec,
    as_parse_error,
    dtype_of,
    parse_list,
    parse_optional_value,
    parse_size,
    parse_tuple,
    parse_value,
    require,
)
from meshloom.dialects.tir.kernel import Grid
from meshloom.dialects.tir.terms import COMBINERS


@irdl_attr_definition
class BufferType(ShapedType):
    """`!tir.buffer<[m, 64], f32>`"""

    name = "tir.buffer"


def parse_axis(parser: AttrParser) -> Axis:
    with as_parse_error(parser):
        name = symbol(parser.parse_identifier())
    parser.parse_punctuation(":")
    return Axis(name, parse_size(parser))


def format_axes(axes: Ranges) -> str:
    return f"({', '.join(f'{axis.var}: {axis.extent}' for axis in axes)})"


@irdl_attr_definition
class AxesAttr(Data[Ranges]):
    """Named variables with their extents: `(i: rows, j: 64)`."""

    name = "tir.axes"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Ranges:
        with parser.in_angle_brackets():
            return parse_tuple(parser, lambda: parse_axis(parser))

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{format_axes(self.data)}>")


@irdl_attr_definition
class SubscriptAttr(Data[tuple["Size | None", ...]]):
    """A list of sizes. A `?` stands for the op's next index operand."""

    name = "tir.subscript"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> tuple[Size | None, ...]:
        with parser.in_angle_brackets():
            return parse_list(
                parser,
                lambda: None if parser.parse_optional_punctuation("?") else parse_size(parser),
            )

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<[{', '.join('?' if s is None else str(s) for s in self.data)}]>")


_COUNTS = ("warps", "stages", "programs", "band", "prefetch")
_FLAGS = ("early_results", "reversed", "streaming", "load_boxes", "store_boxes", "joined")


def parse_grid(parser: AttrParser) -> Grid:
    def condition() -> tuple[Size, Size]:
        low = parse_size(parser)
        if not parser.parse_optional_keyword("le"):
            parser.parse_punctuation("<")
            parser.parse_punctuation("=")
        return low, parse_size(parser)

    conditions = parse_tuple(parser, condition) if parser.parse_optional_keyword("if") else ()
    options: dict[str, Any] = {}
    while word := parser.parse_optional_keyword_in({*_COUNTS, *_FLAGS, "cost"} - options.keys()):
        if word == "cost":
            options[word] = parse_tuple(parser, lambda: parse_size(parser))
        else:
            options[word] = word in _FLAGS or parser.parse_integer(False, allow_negative=False)
    grid = Grid(conditions, **options)
    if len(grid.cost) != 2:
        parser.raise_error("a cost is the bytes and the FLOPs")
    if grid.warps.bit_count() != 1 or grid.stages < 1:
        parser.raise_error("warps is a power of two, and stages is 1 or more")
    return grid


def format_grid(grid: Grid) -> str:
    text = f" if ({', '.join(f'{a} <= {b}' for a, b in grid.conditions)})" * bool(grid.conditions)
    for word in _COUNTS:
        text += f" {word} {getattr(grid, word)}" * (getattr(grid, word) != getattr(Grid, word))
    text += "".join(f" {word}" for word in _FLAGS if getattr(grid, word))
    return text + " cost({}, {})".format(*grid.cost) * (grid.cost != Grid.cost)


@irdl_attr_definition
class GridAttr(Data[Grid]):
    """A grid's conditions and options, as the generic syntax shows them."""

    name = "tir.launch"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Grid:
        with parser.in_angle_brackets():
            return parse_grid(parser)

    def print_parameter(self, printer: Printer) -> None:
        # MLIR skips the body of an unknown attribute by matching its brackets.
        printer.print_string(f"<{format_grid(self.data).strip().replace('<=', 'le')}>")


def print_body(printer: Printer, body: Region) -> None:
    printer.print_string(" ")
    printer.print_region(body, print_entry_block_args=False, print_empty_block=False)


def parameter_spec(parameter: SSAValue) -> Spec:
    """What a call passes for it. A scalar parameter takes a tensor of rank 0."""
    if isinstance(parameter.type, BufferType):
        return parameter.type.data
    dtype = dtype_of(parameter.type)
    require(dtype, f"a kernel takes buffers and scalars, not {parameter.type}")
    assert dtype is not None
    return Spec((), dtype)


class KernelOp(IRDLOperation, metaclass=ByInheritance):
    """What `relax.call_tir` calls: `@name(%input: type) -> (%output: type) { ... }`.

    The body's arguments are the inputs, then the outputs. An output that is written without a
    type names an input, which is updated in place.
    """

    sym_name = prop_def(StringAttr)
    input_count = prop_def(IntAttr[int])
    output_positions = prop_def(ArrayAttr[IntAttr[int]])
    body = region_def("single_block")

    traits = traits_def(IsolatedFromAbove(), SymbolOpInterface(), NoTerminator())

    def __init__(self, name: str, input_count: int, outputs: Sequence[int], body: Region) -> None:
        properties: dict[str, Attribute] = {
            "sym_name": StringAttr(name),
            "input_count": IntAttr(input_count),
            "output_positions": ArrayAttr(map(IntAttr, outputs)),
        }
        super().__init__(properties=properties, regions=[body])

    @property
    def inputs(self) -> tuple[SSAValue, ...]:
        return self.body.block.args[: self.input_count.data]

    @property
    def positions(self) -> list[int]:
        """For each output, its position among the body's arguments."""
        return [position.data for position in self.output_positions]

    @property
    def outputs(self) -> tuple[SSAValue, ...]:
        return tuple(self.body.block.args[position] for position in self.positions)

    def verify_(self) -> None:
        count, positions = self.input_count.data, self.positions
        fresh = [position for position in positions if not 0 <= position < count]
        require(
            fresh == list(range(count, len(self.body.block.args)))
            and len(set(positions)) == len(positions) > 0,
            "a kernel needs one or more outputs, each named once",
        )
        for argument in self.body.block.args:
            parameter_spec(argument)
        require(all(isinstance(o.type, BufferType) for o in self.outputs), "outputs are buffers")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        name = parser.parse_symbol_name().data
        arguments = list(parse_tuple(parser, parser.parse_argument))
        inputs = [argument.name.text for argument in arguments]

        def output() -> int:
            argument = parser.parse_argument(expect_type=False)
            if argument.name.text in inputs:
                return inputs.index(argument.name.text)
            parser.parse_punctuation(":")
            arguments.append(argument.resolve(parser.parse_type()))
            return len(arguments) - 1

        parser.parse_punctuation("->")
        outputs = parse_tuple(parser, output)
        return cls(name, len(inputs), outputs, parser.parse_region(arguments))

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_symbol_name(self.sym_name)
        with printer.in_parens():
            printer.print_list(
                self.body.block.args[: len(self.inputs)], printer.print_block_argument
            )
        printer.print_string(" -> ")
        with printer.in_parens():
            printer.print_list(
                self.positions,
                lambda p: printer.print_block_argument(
                    self.body.block.args[p], print_type=p >= len(self.inputs)
                ),
            )
        print_body(printer, self.body)


@irdl_op_definition
class FuncOp(KernelOp):
    """A kernel. A name in its sizes is a variable in scope, or else a symbol."""

    name = "tir.func"


@irdl_op_definition
class AllocOp(IRDLOperation):
    """`%t = tir.alloc : !tir.buffer<[m], f32>`: scratch, undefined until it is written. Its shape
    cannot depend on a loop.
    """

    name = "tir.alloc"
    result = result_def(BufferType)
    assembly_format = "attr-dict `:` type($result)"


@irdl_op_definition
class BlockOp(IRDLOperation, metaclass=ByInheritance):
    """`tir.block spatial(i: m) reduce(k: 64) { ... }`: scalar ops, then one `tir.store`, at every
    point of the axes, in any order. An extent of zero or less has no points.

    For native code, `vectorize(i: 8) unroll(i: 2, k: 4)` after the axes gives one axis that many
    lanes, and has an iteration take that many values or vectors of each axis that it names.
    """

    name = "tir.block"
    spatial = prop_def(AxesAttr)
    reduce = prop_def(AxesAttr)
    vectorize = opt_prop_def(AxesAttr)
    unroll = opt_prop_def(AxesAttr)
    body = region_def("single_block")
    traits = traits_def(NoTerminator())

    LISTS: ClassVar = ("spatial", "reduce", "vectorize", "unroll")

    def __init__(self, lists: Sequence[Ranges], body: Region) -> None:
        named = zip(self.LISTS, lists, strict=True)
        given = {word: AxesAttr(axes) for word, axes in named if axes or word in self.LISTS[:2]}
        super().__init__(properties=given, regions=[body])

    @property
    def lists(self) -> list[Ranges]:
        given = (self.spatial, self.reduce, self.vectorize, self.unroll)
        return [() if each is None else each.data for each in given]

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        lists = [
            parse_tuple(parser, lambda: parse_axis(parser))
            if parser.parse_optional_keyword(word)
            else ()
            for word in cls.LISTS
        ]
        return cls(lists, parser.parse_region(()))

    def print(self, printer: Printer) -> None:
        for word, axes in zip(self.LISTS, self.lists, strict=True):
            printer.print_string(f" {word}{format_axes(axes)}" if axes else "")
        print_body(printer, self.body)


class LoopOp(IRDLOperation):
    axes = prop_def(AxesAttr)
    grid = opt_prop_def(GridAttr)
    body = region_def("single_block")
    traits = traits_def(NoTerminator())

    def __init__(self, axes: Ranges, body: Region, grid: Grid | None = None) -> None:
        properties = {"axes": AxesAttr(axes), "grid": GridAttr(grid) if grid else None}
        super().__init__(properties=properties, regions=[body])

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        axes = parse_tuple(parser, lambda: parse_axis(parser))
        grid = parse_grid(parser) if cls is GridOp else None
        return cls(axes, parser.parse_region(()), grid)

    def print(self, printer: Printer) -> None:
        grid = format_grid(self.grid.data) if self.grid else ""
        printer.print_string(f" {format_axes(self.axes.data)}{grid}")
        print_body(printer, self.body)


@irdl_op_definition
class ForOp(LoopOp):
    """`tir.for (t: n) { ... }`: iterations run in order."""

    name = "tir.for"


@irdl_op_definition
class GridOp(LoopOp):
    """`tir.grid (t: n) if (rows <= 64) warps 8 stages 3 { ... }`: one launch of independent
    programs, made only if the conditions hold.

    No iteration may read what another writes. A scheduled kernel is a list of these, and any other
    kernel has none.
    """

    name = "tir.grid"


@irdl_op_definition
class BindOp(IRDLOperation):
    """`tir.bind used: 4096 = %count`: names the integer in a buffer of rank 0, clamped to `[0,
    4096]`, for the extents after it.
    """

    name = "tir.bind"
    source = operand_def(BufferType)
    axes = prop_def(AxesAttr)

    def __init__(self, limit: Axis, source: SSAValue) -> None:
        super().__init__(operands=[source], properties={"axes": AxesAttr((limit,))})

    def verify_(self) -> None:
        require(len(self.axes.data) == 1, "tir.bind names one variable")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        limit = parse_axis(parser)
        parser.parse_punctuation("=")
        return cls(limit, parse_value(parser))

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {format_axes(self.axes.data)[1:-1]} = ")
        printer.print_operand(self.source)


@irdl_op_definition
class IndexOp(IRDLOperation, metaclass=ByInheritance):
    """`%n = tir.index i + 1`: an index or a size as an i64 value."""

    name = "tir.index"
    size = prop_def(SubscriptAttr)
    result = result_def(i64)
    traits = traits_def(Pure())

    def __init__(self, size: Size) -> None:
        super().__init__(properties={"size": SubscriptAttr((size,))}, result_types=[i64])

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return cls(parse_size(parser))

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {self.size.data[0]}")


Entries = Sequence["Size | SSAValue"]


class AccessOp(IRDLOperation, metaclass=ByInheritance):
    """An op on one element, `%buffer[i + 1, %id]`. An entry is a size or an integer value."""

    subscript = prop_def(SubscriptAttr)

    @staticmethod
    def split(entries: Entries) -> tuple[SubscriptAttr, list[SSAValue]]:
        sizes = tuple(None if isinstance(entry, SSAValue) else entry for entry in entries)
        return SubscriptAttr(sizes), [entry for entry in entries if isinstance(entry, SSAValue)]

    def entries(self, values: Sequence[SSAValue]) -> Entries:
        require(self.subscript.data.count(None) == len(values), "each ? needs one index operand")
        remaining = iter(values)
        return [next(remaining) if size is None else size for size in self.subscript.data]

    @staticmethod
    def parse_element(parser: Parser) -> tuple[SSAValue[Any], Entries]:
        buffer = parse_value(parser)
        if not isinstance(buffer.type, BufferType):
            parser.raise_error("expected a buffer")
        return buffer, parse_list(
            parser, lambda: parse_optional_value(parser) or parse_size(parser)
        )

    def print_element(self, printer: Printer, buffer: SSAValue, values: Sequence[SSAValue]) -> None:
        printer.print_operand(buffer)
        with printer.in_square_brackets():
            printer.print_list(
                self.entries(values),
                lambda e: (
                    printer.print_operand(e)
                    if isinstance(e, SSAValue)
                    else printer.print_string(str(e))
                ),
            )


@irdl_op_definition
class LoadOp(AccessOp):
    """`%x = tir.load %a[i + 1, %id]`: an entry is a size, or an `i32` or `i64` value. An index
    outside the buffer gives zero.
    """

    name = "tir.load"
    buffer = operand_def(BufferType)
    indices = var_operand_def()
    result = result_def()
    traits = traits_def(MemoryReadEffect())

    def __init__(self, buffer: SSAValue, entries: Entries) -> None:
        subscript, values = self.split(entries)
        super().__init__(
            operands=[buffer, values],
            properties={"subscript": subscript},
            result_types=[SCALAR_TYPES[parameter_spec(buffer).dtype]],
        )

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return cls(*cls.parse_element(parser))

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        self.print_element(printer, self.buffer, self.indices)


@irdl_op_definition
class StoreOp(AccessOp):
    """`tir.store sum %x, %c[i, j] accumulate`: it uses every spatial axis and no reduction axis. An
    index outside the buffer stores nothing.

    `sum`, `prod`, `min` or `max` combines the value over the block's reduction axes, and with
    `accumulate` also with what the buffer held.
    """

    name = "tir.store"
    value = operand_def()
    buffer = operand_def(BufferType)
    indices = var_operand_def()
    combiner = opt_prop_def(StringAttr)
    accumulate = opt_prop_def(UnitAttr)

    def __init__(
        self,
        value: SSAValue,
        buffer: SSAValue,
        entries: Entries,
        combiner: str | None,
        accumulate: bool,
    ) -> None:
        subscript, values = self.split(entries)
        properties = {
            "subscript": subscript,
            "combiner": StringAttr(combiner) if combiner else None,
            "accumulate": UnitAttr() if accumulate else None,
        }
        super().__init__(operands=[value, buffer, values], properties=properties)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        combiner = parser.parse_optional_keyword_in(COMBINERS)
        value = parse_value(parser)
        parser.parse_punctuation(",")
        buffer, entries = cls.parse_element(parser)
        accumulate = parser.parse_optional_keyword("accumulate") is not None
        return cls(value, buffer, entries, combiner, accumulate)

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {self.combiner.data} " if self.combiner else " ")
        printer.print_operand(self.value)
        printer.print_string(", ")
        self.print_element(printer, self.buffer, self.indices)
        printer.print_string(" accumulate" if self.accumulate is not None else "")
