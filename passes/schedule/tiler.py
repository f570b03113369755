"""Writing a nest out as loops over tiles, with a block for each step."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import groupby

from meshloom.core.bounds import Axis, Ranges, is_nonnegative, upper_bound
from meshloom.core.dtypes import DType
from meshloom.core.naming import Namer
from meshloom.core.sizes import Expr, Shape, Size, ceildiv, has_variables, minimum, var
from meshloom.dialects.tir.kernel import Bind, Block, Grid, Loop, Statement
from meshloom.dialects.tir.terms import (
    Apply,
    Buffer,
    Load,
    Reduce,
    Term,
    identity,
    index_value,
    reductions,
    replace_terms,
    select,
    substitute_term,
    walk,
)
from meshloom.passes.fusion.inlining import height

Tiles = Mapping[Expr, int]
"""The width of each axis's tile. An axis that is not listed takes one value at a time."""


def fits_one_tile(axis: Axis, tile: int) -> bool:
    bound = upper_bound(axis.extent)
    return tile > 1 and bound is not None and bound <= tile


def _derived(name: Expr, suffix: str) -> Expr:
    return var(f"{name.leaf.name}.{suffix}")


@dataclass
class Tiler:
    """Terms are given in the nest's own axes. Each block that is emitted covers the current tile.

    Scratch buffers span their whole axes, like the tensors that they stand for; `compact-buffers`
    then shrinks each to a tile. With `tile_sized`, they are that small from the start.
    """

    name: Namer
    tile_sized: bool = False
    body: list[Statement] = field(default_factory=list)
    scratch: list[Buffer] = field(default_factory=list)
    computed: dict[Term, Term] = field(default_factory=dict)
    """Terms whose values are in scratch, and the loads that read them."""
    _at: dict[Expr, Size] = field(default_factory=dict)
    _within: dict[Expr, Axis] = field(default_factory=dict)
    _spans: dict[Expr, Axis] = field(default_factory=dict)
    """For each open axis, how a scratch buffer that varies along it is indexed."""

    @contextmanager
    def loop(
        self, axes: Ranges, tiles: Tiles, grid: Grid | None = None, turn: Axis | None = None
    ) -> Iterator[None]:
        """Opens axes. With `turn`, programs along that axis take the tiles in rotation.

        What is computed inside for one tile alone is forgotten when the loop ends.
        """
        saved = self.body, dict(self._at), dict(self._within), dict(self._spans)
        before, lanes = set(self.computed), {_derived(axis.var, "lane") for axis in axes}
        outer = tuple(filter(None, [self._open(a, tiles.get(a.var, 1), turn) for a in axes]))
        self.body = []
        yield
        inner = tuple(self.body)
        self.body, self._at, self._within, self._spans = saved
        self.body += [Loop(outer, inner, grid=grid)] if outer or grid else inner
        self.computed = {
            term: element
            for term, element in self.computed.items()
            if term in before or lanes.isdisjoint(element.leaves)
        }

    def _open(self, axis: Axis, tile: int, turn: Axis | None) -> Axis | None:
        name, extent = axis
        self._spans[name] = axis
        # No buffer can have a length that depends on a loop.
        if self.tile_sized or has_variables(extent):
            self._spans[name] = Axis(_derived(name, "lane"), tile)
        self._at[_derived(name, "lane")] = name if tile > 1 else 0
        if tile == 1:
            return axis
        if fits_one_tile(axis, tile):
            self._within[name] = axis
            return None
        step = Axis(_derived(name, "tile"), ceildiv(extent, tile))
        number: Size = step.var
        if turn:
            step = Axis(step.var, ceildiv(step.extent - turn.var, turn.extent))
            number = step.var * turn.extent + turn.var
        self._at[name] = number * tile + name
        full = extent % tile == 0
        self._within[name] = Axis(name, tile if full else minimum(tile, extent - number * tile))
        return step

    @contextmanager
    def extended(self, name: Expr, extent: Size) -> Iterator[None]:
        """Lets the last tile of an open axis run on to `extent`, for work that stays in scratch."""
        before, tile = self._within[name], self._spans[name].extent
        start = self._at.get(name, name) - name
        self._within[name] = Axis(
            name, tile if extent % tile == 0 else minimum(tile, extent - start)
        )
        yield
        self._within[name] = before

    @contextmanager
    def only_where(self, condition: Term, row: Axis | None) -> Iterator[None]:
        """Cuts the tile of rows down to the run of those for which the condition holds somewhere
        in the other tiles. Without any, the work inside is skipped.
        """
        saved = self.body, dict(self._within), dict(self._at)
        rows, varying = (
            row and self._within.get(row.var),
            substitute_term(condition, self._at).leaves,
        )
        if across := tuple(a for a in self._within.values() if a != rows and a.var in varying):
            own = (self._spans[rows.var],) if rows and rows.var in varying else ()
            found = self.new_scratch("any", tuple(axis.extent for axis in own), condition.dtype)
            self.emit(element := found[tuple(axis.var for axis in own)], condition, "max", across)
            condition = element
        lane, most = self._spans[rows.var] if rows else (0, 1)
        live = self.bind(
            "live", "max", select(condition, index_value(lane + 1), index_value(0)), most
        )
        if rows:
            first = select(condition, index_value(lane), index_value(most))
            dead = self.bind("dead", "min", first, most) if across and rows.var in varying else 0
            self._at[rows.var] = self._at.get(rows.var, rows.var) + dead
            self._at[self._spans[rows.var].var] = rows.var + dead
            self._within[rows.var] = Axis(rows.var, minimum(rows.extent, live) - dead)
        self.body = []
        yield
        inner = Loop((Axis(var("live.any"), minimum(live, 1)),), tuple(self.body))
        self.body, self._within, self._at = saved
        self.body.append(inner)

    def open_axes(self, term: Term, last: Expr | None = None) -> Ranges:
        """The open axes along which a term varies, in the order of their loops but for `last`."""
        spans = sorted(self._spans.items(), key=lambda item: item[0] == last)
        return tuple(span for name, span in spans if {name, span.var} & term.leaves)

    def unknown(self, root: Term) -> list[Term]:
        """The parts of a term that are still to be computed, operands first."""
        seen, stack = set[Term](), [root]
        while stack:
            if (term := stack.pop()) not in seen and term not in self.computed:
                seen.add(term)
                stack += term.operands
        return [term for term in walk(root) if term in seen]

    def new_scratch(self, name: str, shape: Shape, dtype: DType) -> Buffer:
        self.scratch.append(Buffer(self.name(name), shape, dtype))
        return self.scratch[-1]

    def allocate(self, name: str, like: Term, whole: Ranges = (), last: Expr | None = None) -> Load:
        """An element of new scratch, for a value that varies as `like` does, and along all of the
        axes `whole`. The open axis `last` is innermost.
        """
        covered = {_derived(axis.var, "lane") for axis in whole}
        axes = (*(a for a in self.open_axes(like) if a.var not in covered), *whole)
        if last in self._spans:
            axes = tuple(sorted(axes, key=lambda axis: axis == self._spans[last]))
        buffer = self.new_scratch(name, tuple(axis.extent for axis in axes), like.dtype)
        return buffer[tuple(axis.var for axis in axes)]

    def emit(
        self,
        target: Load,
        value: Term,
        combiner: str | None = None,
        over: Ranges = (),
        accumulate: bool = False,
    ) -> None:
        match value:
            case Apply(_, "also", (own, Load() as place, other)):
                self.emit(place, other)
                self.emit(target, own)
                return
        placed = substitute_term(target, self._at)
        assert isinstance(placed, Load)
        value = substitute_term(replace_terms(value, self.computed), self._at)
        spatial = tuple(axis for name, axis in self._within.items() if name in placed.leaves)
        reduce = tuple(self._within[axis.var] for axis in over if axis.var in self._within)
        combines = combiner if reduce or accumulate else None
        self.body.append(Block(spatial, placed, value, reduce, combines, accumulate))

    def hold(self, name: str, term: Term, last: Expr | None = None) -> Load:
        """Computes a term once, for the blocks that follow."""
        element = self.allocate(name, term, last=last)
        self.emit(element, term)
        self.computed[term] = element
        return element

    def bind(self, name: str, combiner: str, term: Term, limit: Size) -> Expr:
        """A variable for the least or the greatest value of an integer term in the current tile."""
        buffer = self.new_scratch(name, (), term.dtype)
        placed = substitute_term(term, self._at)
        over = tuple(axis for axis in self._within.values() if axis.var in placed.leaves)
        self.emit(buffer[()], term, combiner, over)
        self.body.append(Bind(var(f"{name}.count"), limit, buffer))
        return var(f"{name}.count")

    def reduce_all(self, root: Term, tiles: Tiles, lanes: bool, peel: bool = False) -> None:
        """Computes the reductions in a term, inner ones first. Those that can, share a loop.

        With `lanes`, a loop keeps one accumulator for each element of its tile, and combines them
        after it ends, so that threads do not wait on each other in every iteration. With `peel`
        too, its first tile comes before the loop, where `chain-launches` can start on it early.
        """
        pending = [term for term in reductions(root) if term not in self.computed]

        def group(term: Reduce) -> tuple[int, str]:
            return height(term), str(term.axes)

        for _, members in groupby(sorted(pending, key=group), group):
            self._reduce_together(list(members), tiles, lanes, peel, root)

    def _reduce_together(
        self, terms: Sequence[Reduce], tiles: Tiles, lanes: bool, peel: bool, root: Term
    ) -> None:
        axes = terms[0].axes
        results = [self.allocate(term.combiner, term) for term in terms]
        looped = not all(fits_one_tile(axis, tiles.get(axis.var, 1)) for axis in axes)
        wide = [axis.var for axis in axes if tiles.get(axis.var, 1) > 1 and looped and lanes]
        lane_tiles = {_derived(name, "lane"): tiles[name] for name in wide}
        lane_axes = tuple(Axis(*item) for item in lane_tiles.items())
        partial = [self.allocate("partial", term, lane_axes) for term in terms] if wide else results
        bodies, (name, extent) = [term.body for term in terms], axes[0]
        if peel and wide and len(axes) == 1 and is_nonnegative(extent - 2 * tiles[name]):
            with self.loop((Axis(name, tiles[name]),), tiles):
                for body, element in zip(bodies, partial, strict=True):
                    self.emit(element, body)
            axes = (Axis(name, extent - tiles[name]),)
            bodies = [substitute_term(body, {name: name + tiles[name]}) for body in bodies]
        elif looped:
            with self.loop(lane_axes, lane_tiles):
                for term, element in zip(terms, partial, strict=True):
                    self.emit(element, identity(term.combiner, term.dtype))
        with self.loop(axes, tiles):
            for term, body, element in zip(terms, bodies, partial, strict=True):
                self.emit(element, body, term.combiner, () if wide else axes, looped)
        last = list(zip(terms, partial, results, strict=True))
        if peel:
            # With a folded norm's factor out of the way first, a GEMV needs fewer registers.
            last.sort(key=lambda each: len(self.open_axes(each[0])))
        for term, element, result in last:
            if wide:
                with self.loop(lane_axes, lane_tiles):
                    self.emit(result, element, term.combiner, lane_axes)
            self.computed[term] = result
            for factor in walk(root) if peel and wide else ():
                is_factor = isinstance(factor, Apply) and factor.op == "rsqrt"
                if is_factor and factor.leaves == term.leaves and reductions(factor)[-1:] == [term]:
                    self.hold("factor", factor)
