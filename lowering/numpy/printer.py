"""From a tir kernel, scheduled or not, to a NumPy function."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from meshloom.core import executable
from meshloom.core.bounds import Ranges, point_count
from meshloom.core.sizes import in_order, leaves
from meshloom.dialects.tir.kernel import Bind, Block, Kernel, Loop, Statement, map_blocks
from meshloom.dialects.tir.terms import Apply, Buffer, loads, sizes_in
from meshloom.lowering.numpy.block import UFUNCS, BlockPrinter
from meshloom.lowering.numpy.scope import Scope, dtype_code
from meshloom.lowering.numpy.slices import without_divisions
from meshloom.lowering.numpy.variables import is_variable
from meshloom.lowering.python_source import Library, Lines, library, size_parameter


def numpy_library() -> Library:
    return library(Path(__file__).with_name("intrinsics.py"))


def _print_body(
    scope: Scope, body: tuple[Statement, ...], scratch: tuple[Buffer, ...], ranges: Ranges
) -> None:
    for buffer in scratch:
        name = scope.buffers[buffer] = scope.name(buffer.name)
        if is_variable(buffer, body, ranges):
            scope.variables.add(buffer)
        else:
            shape = scope.shape(tuple(map(point_count, buffer.shape)))
            scope.lines.add(f"{name} = np.empty({shape}, {dtype_code(buffer.dtype)})")
    for statement in body:
        if isinstance(statement, Block):
            BlockPrinter(scope, statement, ranges).print()
        elif isinstance(statement, Bind):
            name = scope.sizes[statement.var] = scope.name(statement.var.leaf.name)
            source, limit = scope.buffers[statement.source], scope.size(statement.limit)
            scope.lines.add(f"{name} = min(max(int({source}), 0), {limit})")
            ranges += (statement.axis,)
        else:
            _print_loop(scope, statement, ranges)


def _as_one_scatter(loop: Loop) -> tuple[str, Block] | None:
    """For a loop that only combines values into places that data name: how, and all its points."""
    match loop:
        case Loop(steps, (Block(spatial, target, Apply(_, op, (old, new)), (), None),), (), None):
            reads = {read.buffer for read in loads(new, *target.operands)}
            fixed = leaves(*sizes_in(target.index), *(axis.extent for axis in spatial))
            is_scatter = old is target and target.operands and target.buffer not in reads
            moves = len(steps) == 1 and steps[0].var in target.leaves - fixed
            if is_scatter and op in UFUNCS and moves:
                return UFUNCS[op], Block(steps + spatial, target, new)
    return None


def _print_loop(scope: Scope, loop: Loop, ranges: Ranges) -> None:
    if found := _as_one_scatter(loop):
        BlockPrinter(scope, found[1], ranges).print_combining(found[0])
        return
    scope = replace(scope, sizes=dict(scope.sizes), variables=set(scope.variables))
    with ExitStack() as nested:
        for low, high in loop.grid.conditions if loop.grid else ():
            nested.enter_context(scope.lines.under(f"if {scope.size(low)} <= {scope.size(high)}:"))
        for axis in loop.axes:
            name = scope.sizes[axis.var] = scope.name(axis.var.leaf.name)
            nested.enter_context(
                scope.lines.under(f"for {name} in range({scope.size(axis.extent)}):")
            )
        _print_body(scope, loop.body, loop.scratch, ranges + loop.axes)


def print_numpy(kernel: Kernel, name: str, origin: str) -> executable.KernelCode:
    """The function `name`, alone: `numpy_library().module` completes it."""
    namer = numpy_library().namer()
    sizes = in_order(leaf for leaf in kernel.leaves if leaf.leaf.kind != "var")
    buffers = {buffer: namer(buffer.name) for buffer in kernel.parameters}
    scope = Scope(Lines(), namer, buffers, {size: namer(size_parameter(size)) for size in sizes})
    header = f"def {name}({', '.join((*buffers.values(), *scope.sizes.values()))}):"
    _print_body(scope, map_blocks(kernel.body, without_divisions), kernel.scratch, ())
    return executable.KernelCode(name, scope.lines.function(header, origin), sizes)
