"""From scheduled tir to the tile dialect."""

from dataclasses import dataclass, replace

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
from xdsl.rewriter import Rewriter
from xdsl.utils.exceptions import VerifyException

from meshloom.core.bounds import Ranges, point_count
from meshloom.core.dtypes import DType
from meshloom.core.errors import CompileError
from meshloom.core.naming import Namer
from meshloom.core.sizes import product, var
from meshloom.dialects import tile
from meshloom.dialects.syntax import Spec
from meshloom.dialects.tir.kernel import Bind, Block, Grid, Loop, Statement, blocks
from meshloom.dialects.tir.ops import FuncOp
from meshloom.dialects.tir.reader import read_kernel
from meshloom.dialects.tir.terms import Buffer
from meshloom.dialects.tir.writer import declare_parameters
from meshloom.lowering.tile_block import BlockLowering, Program
from meshloom.lowering.tile_values import Tile, TileBuilder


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
            program.variables[statement.var] = count = build.cast(clamped, DType.I32)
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
    _lower_loop(TileBuilder(body, dict(build.known)), inside, rest, (*ranges, axis))
    body.add_op(tile.YieldOp([inside.registers[buffer] for buffer in carried], None))
    op = tile.ForOp(count, initial, ir.Region(body))
    build.block.add_op(op)
    program.registers.update(zip(carried, op.final, strict=True))


def _lower_launch(grid: Loop, memory: dict[Buffer, ir.SSAValue]) -> tile.LaunchOp:
    inner = blocks(grid.body)
    targets = [block.buffer for block in inner]
    read = {access.buffer for block in inner for access in block.reads}
    read |= {block.buffer for block in inner if block.accumulate}
    program = Program(memory, {b for b in targets if b in read or targets.count(b) > 1})
    build, number = TileBuilder(ir.Block()), var("program.id")
    ids = {number: Tile(build.op(tile.ProgramIdOp, [], Spec((), DType.I32), hint="program"))}
    for position, axis in enumerate(grid.axes):
        index = number // (product(later.extent for later in grid.axes[position + 1 :]) or 1)
        index = index % (axis.extent or 1) if position else index
        program.variables[axis.var] = build.index(index, ids, axis.var.leaf.name)
    _lower_body(build, program, grid.body, grid.axes)
    for op in reversed(list(build.block.walk())):
        if isinstance(op, tile.TileOp) and op.outputs and not op.outputs[0].uses:
            Rewriter.erase_op(op)
    programs = product(point_count(axis.extent) for axis in grid.axes)
    return tile.LaunchOp(programs, grid.grid or Grid(), ir.Region(build.block))


class ConvertKernel(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: FuncOp, rewriter: PatternRewriter) -> None:
        kernel, name = read_kernel(op), op.sym_name.data
        if not kernel.is_scheduled:
            raise CompileError(f"@{name} is not scheduled; run schedule-kernels first")
        body, outputs = declare_parameters(kernel)
        memory: dict[Buffer, ir.SSAValue] = dict(zip(kernel.parameters, body.args, strict=True))
        try:
            body.add_ops(_lower_launch(s, memory) for s in kernel.body if isinstance(s, Loop))
        except (CompileError, VerifyException) as error:
            raise CompileError(f"@{name}: {error}") from None
        rewriter.replace(op, tile.KernelOp(name, len(kernel.inputs), outputs, ir.Region(body)))


@dataclass(frozen=True)
class ConvertTIRToTile(ModulePass):
    """Turns each `tir.grid` into a `tile.launch`.

    Each axis of a block becomes a dimension of a tile, masked where it may not be full. Compacted
    scratch buffers become values, and sums of products become `tile.dot`.
    """

    name = "convert-tir-to-tile"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        PatternRewriteWalker(ConvertKernel(), apply_recursively=False).rewrite_module(op)
