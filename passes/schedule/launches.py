"""The launches of one kernel, as they are written."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeAlias

from meshloom.core.bounds import Axis, Ranges, point_count, upper_bound
from meshloom.core.dtypes import DType
from meshloom.core.naming import Namer
from meshloom.core.sizes import Size
from meshloom.core.targets import Target
from meshloom.dialects.tir.kernel import Block, Kernel, Loop
from meshloom.dialects.tir.terms import Buffer, Load, Reduce, Term, cast, replace_terms
from meshloom.passes.analysis.cost import bytes_moved, flops
from meshloom.passes.analysis.reindex import capped
from meshloom.passes.analysis.structure import matmuls, row_mask
from meshloom.passes.schedule import gpu_tiles, numpy_tiles
from meshloom.passes.schedule.tiler import Tiler
from meshloom.passes.schedule.tiling import Tiling, grid_axes

Conditions: TypeAlias = tuple[tuple[Size, Size], ...]
"""Pairs `low <= high`, under which a launch is made."""

Choose: TypeAlias = Callable[[Conditions, int], int]
"""Which of that many tilings to take for a launch. The first is the default."""


def _scaled_depth(term: Reduce, factor: Size) -> Term:
    (name, extent), *others = term.axes
    return replace(term, axes=(Axis(name, extent * factor), *others))


class Launches:
    def __init__(self, kernel: Kernel, target: Target, choose: Choose) -> None:
        self.target = target
        self.name = Namer(buffer.name for buffer in kernel.buffers)
        self.tiler = Tiler(self.name, tile_sized=target.generator == "llvm")
        self.workspace: list[Buffer] = []
        self._choose = choose

    def new_workspace(self, name: str, like: Term, axes: Ranges) -> Load:
        shape = tuple(point_count(axis.extent) for axis in axes)
        self.workspace.append(Buffer(self.name(name), shape, like.dtype))
        return self.workspace[-1][tuple(axis.var for axis in axes)]

    def choose(self, tilings: Sequence[Tiling], conditions: Conditions) -> Tiling:
        distinct = [tiling for n, tiling in enumerate(tilings) if tiling not in tilings[:n]]
        return distinct[self._choose(conditions, len(distinct))]

    def row_tilings(self, nest: Block) -> list[Tiling]:
        return gpu_tiles.rows(nest) if self.target.generator == "triton" else numpy_tiles.rows(nest)

    def write(
        self,
        nest: Block,
        tiling: Tiling,
        conditions: Conditions | None,
        also: Sequence[Block] = (),
        spread: bool = False,
    ) -> None:
        """As one launch, or without `conditions` as loops inside the current program.

        Those in `also` have the nest's axes, and no reductions but its own. With `spread`, programs
        divide every axis, and repeat the reductions.
        """
        terms = [term for each in (nest, *also) for term in (each.target, each.value)]
        grid = None
        if conditions is not None:
            cost = bytes_moved(nest.spatial, *terms), flops(nest)
            grid = replace(tiling.grid, conditions=conditions, cost=cost)
        outer, tiler = nest.spatial if spread else grid_axes(nest), self.tiler
        tiler.computed = {}
        with tiler.loop(outer, tiling.tiles, grid):
            if (found := matmuls(nest)) and (mask := row_mask(nest, found[0].columns)):
                # A tile whose rows are all masked has no depth to sum.
                live = tiler.bind("live", "max", cast(mask, DType.I64), 1)
                shallow: dict[Term, Term] = {m.term: _scaled_depth(m.term, live) for m in found}
                nest = replace(nest, value=replace_terms(nest.value, shallow))
            tiler.reduce_all(nest.value, tiling.tiles, tiling.lanes, tiling.grid.streaming)
            with tiler.loop(tuple(a for a in nest.spatial if a not in outer), tiling.tiles):
                for each in (*also, nest):
                    tiler.emit(each.target, each.value)

    def write_updates(self, nest: Block, blocks: Sequence[Block]) -> None:
        """One launch for the blocks that `nest` joins. A new value waits in registers while a later
        block reads it, so that no load has to wait behind a store's barrier.
        """
        tiler, tiling = self.tiler, self.choose(self.row_tilings(nest), ())
        cost = bytes_moved(nest.spatial, nest.target, nest.value), flops(nest)
        tiler.computed, held = {}, dict[Load, Load]()
        with tiler.loop(grid_axes(nest), tiling.tiles, replace(tiling.grid, cost=cost)):
            for done, block in enumerate(blocks, 1):
                new = tiler.allocate("new", block.target)
                tiler.emit(new, block.value)
                tiler.computed[block.target] = held[block.target] = new
                if not any(read in held for later in blocks[done:] for read in later.reads):
                    while held:
                        tiler.emit(*held.popitem())

    def write_each(self, nests: Sequence[Block], conditions: Conditions) -> None:
        """With the default tiles, for nests that hold no matmul."""
        for nest in nests:
            self.write(nest, self.row_tilings(nest)[0], conditions)

    def write_beside(self, nests: Sequence[Block], conditions: Conditions) -> None:
        """The same, in the launch of one token's GEMV or attention. Tiles for more tokens would
        set the registers of that launch.
        """
        for nest in nests:
            free = tuple(axis for axis in nest.spatial if upper_bound(axis.extent) is None)
            one = capped(nest, free, 1) if conditions else nest
            self.write(nest, self.row_tilings(one)[0], conditions)

    @contextmanager
    def only_if(self, conditions: Conditions) -> Iterator[None]:
        """Adds the conditions to the launches that are written inside."""
        start = len(self.tiler.body)
        yield
        for position, loop in enumerate(self.tiler.body[start:], start):
            assert isinstance(loop, Loop) and loop.grid
            grid = replace(loop.grid, conditions=conditions + loop.grid.conditions)
            self.tiler.body[position] = replace(loop, grid=grid)

    @contextmanager
    def as_one(self) -> Iterator[None]:
        """On a GPU, the grids that are written inside share the launch of the last one."""
        start = len(self.tiler.body)
        yield
        loops = [s for s in self.tiler.body[start:] if isinstance(s, Loop)]
        for position, loop in enumerate(loops if self.target.generator == "triton" else ()):
            own, last = loop.grid, loops[-1].grid
            assert own is not None and last is not None
            grid = replace(own, warps=last.warps, stages=last.stages, joined=position > 0)
            self.tiler.body[start + position] = replace(loop, grid=grid)
