"""Which program of a launch runs which iteration of a grid."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from xdsl import ir
from xdsl.rewriter import Rewriter

from meshloom.core.bounds import point_count, upper_bound
from meshloom.core.dtypes import DType
from meshloom.core.sizes import Expr, Size, ceildiv, minimum, product, total, var
from meshloom.dialects import tile
from meshloom.dialects.syntax import Spec
from meshloom.dialects.tir.kernel import Grid, Loop
from meshloom.lowering.triton.tile_values import Tile, TileBuilder

LowerIteration = Callable[[TileBuilder, Loop, dict[Expr, Tile]], None]
"""Writes the body of a grid, given the value of each of its axes."""

_NUMBER = var("program.id")


def _options(loop: Loop) -> Grid:
    assert loop.grid is not None
    return loop.grid


def _iterations(loop: Loop) -> Size:
    return product(point_count(axis.extent) for axis in loop.axes)


def _programs(loop: Loop) -> Size:
    most = _options(loop).programs
    return minimum(_iterations(loop), most) if most else _iterations(loop)


def _position(build: TileBuilder, loop: Loop, number: Tile) -> dict[Expr, Tile]:
    """The last axis varies fastest, except in a band, where the one before it does."""
    grid, known = _options(loop), {_NUMBER: number}

    def named(name: str, size: Size) -> Expr:
        known[var(f"program.{name}")] = build.index(size, known, name)
        return var(f"program.{name}")

    at: Size = named("number", _iterations(loop) - 1 - _NUMBER) if grid.reversed else _NUMBER
    # Where a program runs at all, an axis of at most one point has exactly one.
    extents = [1 if upper_bound(axis.extent) in (0, 1) else axis.extent for axis in loop.axes]
    values = list[Size]()
    for position, extent in enumerate(extents):
        quotient = at // product(extents[position + 1 :])
        is_outermost = extent != 1 and product(extents[:position]) == 1
        values.append(quotient if is_outermost else quotient % extent)
    if grid.band and len(extents) >= 2:
        rows, columns = extents[-2:]
        at = named("in_matrix", at % (rows * columns)) if len(extents) > 2 else at
        top = named("top", at // (grid.band * columns) * grid.band)
        at = named("in_band", at % (grid.band * columns))
        height = (
            grid.band if rows % grid.band == 0 else named("height", minimum(rows - top, grid.band))
        )
        values[-2:] = top + at % height, at // height
    return {
        axis.var: build.index(value, known, axis.var.leaf.name)
        for axis, value in zip(loop.axes, values, strict=True)
    }


def _lower_grid(build: TileBuilder, loop: Loop, number: Tile, lower: LowerIteration) -> None:
    """A persistent program takes every iteration that is a whole number of launches apart."""
    if not (most := _options(loop).programs):
        lower(build, loop, _position(build, loop, number))
        return
    turn = var("program.turn")
    count = build.index(
        ceildiv(_iterations(loop) - _NUMBER, most), {_NUMBER: number}, "turns"
    ).value
    body = ir.Block(arg_types=[count.type])
    body.args[0].name_hint = "turn"
    inside = build.inside(body)
    number = inside.index(
        _NUMBER + most * turn, {_NUMBER: number, turn: Tile(body.args[0])}, "tile"
    )
    lower(inside, loop, _position(inside, loop, number))
    body.add_op(tile.YieldOp([], None))
    build.block.add_op(tile.ForOp(count, [], ir.Region(body), "flattened"))


def lower_launch(loops: Sequence[Loop], lower: LowerIteration, wide: bool) -> tile.LaunchOp:
    """Joined grids each take a range of the programs, in order."""
    build = TileBuilder(ir.Block(), wide=wide)
    number = Tile(build.op(tile.ProgramIdOp, [], Spec((), DType.I32), hint="program"))
    first: Size = 0
    for loop in loops:
        if len(loops) == 1:
            _lower_grid(build, loop, number, lower)
        else:
            own, end = {_NUMBER: number}, first + _programs(loop)
            taken = build.map("lt", number, build.index(end, {}))
            if loop is not loops[0]:
                taken = build.map("and", build.map("le", build.index(first, {}), number), taken)
            inside = build.inside(ir.Block())
            _lower_grid(inside, loop, inside.index(_NUMBER - first, own, "program"), lower)
            build.block.add_op(tile.IfOp(taken.value, ir.Region(inside.block)))
        first += _programs(loop)
    for op in reversed(list(build.block.walk())):
        if isinstance(op, tile.TileOp) and op.outputs and not op.outputs[0].uses:
            Rewriter.erase_op(op)
    moved, flops = map(total, zip(*(_options(loop).cost for loop in loops), strict=True))
    options = replace(_options(loops[0]).launch, cost=(moved, flops))
    return tile.LaunchOp(first, options, ir.Region(build.block))
