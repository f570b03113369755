"""From a kernel to its launches, each chosen by the structure of a nest."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from meshloom.core.bounds import Axis, Ranges, upper_bound
from meshloom.core.naming import Namer
from meshloom.core.sizes import Size, minimum, product
from meshloom.dialects.tir.kernel import Bind, Block, Grid, Kernel, Loop, Statement, buffers_used
from meshloom.dialects.tir.terms import Buffer, Load, Term, reductions, replace_terms, unwidened
from meshloom.passes.fusion.inlining import as_one_term
from meshloom.passes.fusion.structure import Attention, nests, products, used_by
from meshloom.passes.schedule.online_softmax import write_attention
from meshloom.passes.schedule.tile_sizes import FEW_ROWS, ROW_BUCKETS, Cpu, Gpu, Tiling, grid_axes
from meshloom.passes.schedule.tiler import Tiler

Conditions = tuple[tuple[Size, Size], ...]


class _Scheduler:
    def __init__(self, kernel: Kernel, machine: Cpu | Gpu) -> None:
        self.machine = machine
        self.name = Namer(buffer.name for buffer in kernel.buffers)
        self.tiler = Tiler(self.name)
        self.workspace: list[Buffer] = []
        self.outlined: dict[Term, Load] = {}

    def new_workspace(self, name: str, like: Term, axes: Ranges) -> Load:
        self.workspace.append(Buffer(self.name(name), tuple(a.extent for a in axes), like.dtype))
        return self.workspace[-1][tuple(axis.var for axis in axes)]

    def nest(self, nest: Block) -> None:
        if match := Attention.match(nest):
            for part, rows, conditions in self.buckets(nest, match.queries, ROW_BUCKETS[:1]):
                self.attention(part, rows, conditions)
        elif found := products(nest):
            for part, rows, conditions in self.buckets(nest, found[0].rows, ROW_BUCKETS):
                if rows is None or rows > FEW_ROWS:
                    part = self.without_reducing_prologues(part, nest, conditions)
                self.write(part, self.machine.product(part, products(part), rows), conditions)
        else:
            self.write(nest, self.machine.rows(nest), ())

    def buckets(
        self, nest: Block, rows: Ranges, limits: tuple[int, ...]
    ) -> Iterator[tuple[Block, int | None, Conditions]]:
        """A copy of the nest for each range of row counts, with its limit and its conditions."""
        count = product(axis.extent for axis in rows)
        if upper_bound(count) is not None or isinstance(self.machine, Cpu):
            yield nest, upper_bound(count), ()
            return
        above: Conditions = ()
        for limit in limits:
            spatial = tuple(
                Axis(axis.var, minimum(axis.extent, limit)) if axis in rows else axis
                for axis in nest.spatial
            )
            yield replace(nest, spatial=spatial), limit, (*above, (count, limit))
            above = ((limit + 1, count),)
        yield nest, None, above

    def without_reducing_prologues(self, part: Block, nest: Block, conditions: Conditions) -> Block:
        """Every tile of columns would repeat a norm before a product, so it gets its own launch.

        That launch serves this bucket and all the larger ones.
        """
        for match in products(nest):
            for operand in map(unwidened, (match.left, match.right)):
                if reductions(operand) and operand not in self.outlined:
                    axes = used_by(operand, nest.spatial + match.term.axes)
                    self.outlined[operand] = self.new_workspace("operand", operand, axes)
                    prologue = Block(axes, self.outlined[operand], operand)
                    self.write(prologue, self.machine.rows(prologue), conditions[:1])
        return replace(part, value=replace_terms(part.value, self.outlined))

    def attention(self, nest: Block, rows: int | None, conditions: Conditions) -> None:
        match = Attention.match(nest)
        assert match is not None
        tiling = self.machine.attention(match, rows)
        grid = Grid(conditions, tiling.warps, tiling.stages)
        self.tiler.computed = {}
        if rest := write_attention(self.tiler, nest, match, tiling, grid, self.new_workspace):
            whole = {axis.var: tiling.tiles[axis.var] for axis in match.widths}
            splits = {a.var: tiling.splits for term in reductions(rest.value) for a in term.axes}
            self.write(rest, Tiling(whole | splits), conditions)

    def write(self, nest: Block, tiling: Tiling, conditions: Conditions | None) -> None:
        """As one launch, or without `conditions` as loops inside the current program."""
        grid = None if conditions is None else Grid(conditions, tiling.warps, tiling.stages)
        outer, tiler = grid_axes(nest), self.tiler
        tiler.computed = {}
        with tiler.loop(outer, tiling.tiles, grid):
            tiler.reduce_all(nest.value, tiling.tiles, tiling.lanes)
            with tiler.loop(tuple(a for a in nest.spatial if a not in outer), tiling.tiles):
                tiler.emit(nest.target, nest.value)

    def in_order(self, body: tuple[Statement, ...]) -> None:
        """The general schedule: one program runs the kernel's own loops, a tile at a time."""
        for statement in body:
            if isinstance(statement, Block):
                nest = as_one_term(statement)
                self.write(nest, self.machine.rows(nest), None)
            elif isinstance(statement, Bind):
                self.tiler.body.append(statement)
            else:
                before, self.tiler.body = self.tiler.body, []
                self.in_order(statement.body)
                self.tiler.body = [*before, Loop(statement.axes, tuple(self.tiler.body))]


@lru_cache(maxsize=1 << 12)
def schedule(kernel: Kernel, machine: Cpu | Gpu) -> Kernel:
    """The scheduled kernel has its workspace as further outputs."""
    scheduler = _Scheduler(kernel, machine)
    if kernel.is_flat:
        found = nests(kernel)
        scheduler.workspace += dict.fromkeys(n.buffer for n in found if n.buffer in kernel.scratch)
        for nest in found:
            scheduler.nest(nest)
    elif isinstance(machine, Cpu):
        return replace(kernel, body=(Loop((), kernel.body, grid=Grid()),))
    else:
        scheduler.workspace += (b for b in buffers_used(kernel.body) if b not in kernel.parameters)
        with scheduler.tiler.loop((), {}, Grid()):
            scheduler.in_order(kernel.body)
    outputs = (*kernel.outputs, *scheduler.workspace)
    return Kernel(
        kernel.inputs, outputs, tuple(scheduler.tiler.body), tuple(scheduler.tiler.scratch)
    )
