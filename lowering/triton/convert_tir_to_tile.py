"""From scheduled tir to the tile dialect."""

from dataclasses import dataclass, replace
from functools import partial

from xdsl import ir
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import (
    PatternRewriter,
    PatternRewriteWalker,
    RewritePattern,
    op_type_rewrite_pattern,
)
from xdsl.utils.exceptions import VerifyException

from meshloom.core.bounds import Ranges
from meshloom.core.dtypes import DType
from meshloom.core.errors import CompileError
from meshloom.core.naming import Namer
from meshloom.core.sizes import Expr
from meshloom.dialects import tile
from meshloom.dialects.text.diagnostics import at
from meshloom.dialects.tir.kernel import Bind, Block, Loop, Statement, blocks
from meshloom.dialects.tir.ops import FuncOp
from meshloom.dialects.tir.reader import read_kernel
from meshloom.dialects.tir.terms import Buffer
from meshloom.dialects.tir.writer import declare_parameters
from meshloom.lowering.triton.index_width import needs_wide_indices
from meshloom.lowering.triton.tile_block import BlockLowering, Program
from meshloom.lowering.triton.tile_launch import lower_launch
from meshloom.lowering.triton.tile_values import Tile, TileBuilder

_MOST_UNROLLED = 16


def _lower_body(
    build: TileBuilder, program: Program, body: tuple[Statement, ...], ranges: Ranges
) -> None:
    for statement in body:
        if isinstance(statement, Block):
            BlockLowering(build, program, statement, ranges).lower()
        elif isinstance(statement, Bind):
            source = statement.source[()]
            given = BlockLowering(build, program, Block((), source, source), ranges).term(source)
            limit = build.index(statement.limit, program.variables)
            clamped = build.map(
                "min", limit, build.map("max", given, build.constant(0, given.dtype))
            )
            count = clamped if build.wide else build.cast(clamped, DType.I32)
            program.variables[statement.var] = count
            count.value.name_hint = Namer()(statement.var.leaf.name)
            ranges += (statement.axis,)
        else:
            _lower_loop(build, program, statement, ranges)


def _lower_loop(build: TileBuilder, program: Program, loop: Loop, ranges: Ranges) -> None:
    if not loop.axes:
        _lower_body(build, program, loop.body, ranges)
        return
    axis, *others = loop.axes
    written = dict.fromkeys(block.buffer for block in blocks(loop.body))
    carried = [buffer for buffer in written if buffer in program.registers]
    initial = [program.registers[buffer] for buffer in carried]
    count = build.index(axis.extent, program.variables).value
    body = ir.Block(arg_types=[value.type for value in (count, *initial)])
    for value, name in zip(
        body.args, (axis.var.leaf.name, *(b.name for b in carried)), strict=True
    ):
        value.name_hint = Namer()(name)
    inside = replace(
        program,
        variables=program.variables | {axis.var: Tile(body.args[0])},
        registers=program.registers | dict(zip(carried, body.args[1:], strict=True)),
    )
    rest = replace(loop, axes=tuple(others))
    _lower_loop(build.inside(body), inside, rest, (*ranges, axis))
    body.add_op(tile.YieldOp([inside.registers[buffer] for buffer in carried], None))
    short = isinstance(axis.extent, int) and 0 < axis.extent <= _MOST_UNROLLED and not others
    style = "unrolled" if short and program.options.streaming else None
    op = tile.ForOp(count, initial, ir.Region(body), style)
    build.block.add_op(op)
    program.registers.update(zip(carried, op.final, strict=True))


def _lower_iteration(
    memory: dict[Buffer, ir.SSAValue], build: TileBuilder, grid: Loop, position: dict[Expr, Tile]
) -> None:
    inner = blocks(grid.body)
    targets = [block.buffer for block in inner]
    read = {access.buffer for block in inner for access in block.reads}
    read |= {block.buffer for block in inner if block.accumulate}
    ordered = {buffer for buffer in targets if buffer in read or targets.count(buffer) > 1}
    _lower_body(build, Program(memory, ordered, grid, position), grid.body, grid.axes)


def _launches(body: tuple[Statement, ...]) -> list[list[Loop]]:
    found: list[list[Loop]] = []
    for loop in body:
        assert isinstance(loop, Loop) and loop.grid is not None
        found += [[]] * (not loop.grid.joined)
        found[-1].append(loop)
    return found


@dataclass
class ConvertKernel(RewritePattern):
    wide_indices: bool

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: FuncOp, rewriter: PatternRewriter) -> None:
        kernel, name = read_kernel(op), op.sym_name.data
        if not kernel.is_scheduled:
            raise at(op, CompileError(f"@{name} is not scheduled; run schedule-kernels first"))
        body, outputs = declare_parameters(kernel)
        memory: dict[Buffer, ir.SSAValue] = dict(zip(kernel.parameters, body.args, strict=True))
        try:
            lower = partial(_lower_iteration, memory)
            wide = self.wide_indices or needs_wide_indices(kernel)
            body.add_ops(lower_launch(loops, lower, wide) for loops in _launches(kernel.body))
        except (CompileError, VerifyException) as error:
            raise at(op, CompileError(f"@{name}: {error}")) from None
        rewriter.replace(op, tile.KernelOp(name, len(kernel.inputs), outputs, ir.Region(body)))


@dataclass(frozen=True)
class ConvertTIRToTile(ModulePass):
    """Turns each `tir.grid` into a `tile.launch`, which the grids that are joined to it share.

    Each axis of a block becomes a dimension of a tile, masked where it may not be full. Compacted
    scratch buffers become values, and sums of products become `tile.dot`.

    Indices have 32 bits, and 64 in a kernel whose constant sizes need them. `wide_indices` gives
    every kernel 64, for symbolic sizes that will reach 2^31 elements.
    """

    name = "convert-tir-to-tile"

    wide_indices: bool = False

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        pattern = ConvertKernel(self.wide_indices)
        PatternRewriteWalker(pattern, apply_recursively=False).rewrite_module(op)
