"""Scatters that combine, on a GPU: as many programs as it takes, and no atomics.

A loop over the values would leave most of the GPU idle. With many places, the values are sorted by
place, and each place then takes its own in their order. With few, chunks of the values combine side
by side into copies of the result. Either way the order is fixed, so each run gives the same bits.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from meshloom.core.bounds import Axis, Ranges, point_count, upper_bound
from meshloom.core.dtypes import DType
from meshloom.core.naming import Namer
from meshloom.core.rates import Rates
from meshloom.core.sizes import (
    Expr,
    Size,
    ceildiv,
    has_variables,
    minimum,
    power_of_two,
    product,
    var,
)
from meshloom.dialects.relax.sorting import Entries, Sorter, searchsorted
from meshloom.dialects.tir.builder import KernelBuilder, axes_over
from meshloom.dialects.tir.kernel import Block, Grid, Kernel, Loop, Statement
from meshloom.dialects.tir.terms import (
    COMBINERS,
    Apply,
    Buffer,
    Index,
    Load,
    Term,
    apply,
    cast,
    identity,
    index_value,
    is_less,
    loads,
    replace_terms,
    select,
    substitute_term,
    transform,
    walk,
)
from meshloom.passes.analysis.cost import Work, launch_cost
from meshloom.passes.analysis.nests import nests
from meshloom.passes.analysis.reindex import merged_axis
from meshloom.passes.analysis.streaming import expected
from meshloom.passes.analysis.structure import used_by
from meshloom.passes.schedule.launches import Launches
from meshloom.passes.schedule.tiling import share
from meshloom.passes.schedule.workspace import sharing_workspace

_IN_ORDER = 256
"""Up to this many values, one loop over them is faster than anything else."""

_LEAST_CHUNK, _FEW_PLACES = 64, 4096
_CROWDED = 256
"""With this many values for a place, floats give up their order for that of the chunks."""

_TILE, _WIDE_MERGE = 512, 16
_EXACT_IN_F32 = 1 << 24


class Scatter(NamedTuple):
    """In each `step`, the block updates the elements that `place` names in dimension `dim`."""

    step: Axis
    block: Block
    dim: int

    @staticmethod
    def match(loop: Statement) -> Scatter | None:
        if not (isinstance(loop, Loop) and loop.axes and len(loop.body) == 1 and not loop.scratch):
            return None
        if not isinstance(block := loop.body[0], Block) or block.combiner:
            return None
        target, extents = block.target, [axis.extent for axis in loop.axes + block.axes]
        if len(target.operands) != 1 or any(map(has_variables, extents)):
            return None
        dim = target.index.index(target.operands[0])
        pairs = [*zip(target.index, block.buffer.shape, strict=True)]
        others = [pair for pair in pairs[:dim] + pairs[dim + 1 :] if pair != (0, 1)]
        is_whole = len(others) == len(block.spatial) and set(others) == set(block.spatial)
        if not is_whole or {r for r in block.reads if r.buffer is block.buffer} != {target}:
            return None
        step, values = merged_axis(loop.axes)
        return Scatter(step, _substituted(block, values) if loop.axes[1:] else block, dim)

    @property
    def place(self) -> Term:
        return self.block.target.operands[0]

    @property
    def places(self) -> Size:
        return self.block.buffer.shape[self.dim]

    @property
    def rows(self) -> Ranges:
        """The axes along which the places differ."""
        return used_by(self.place, self.block.spatial)

    def combined(self) -> tuple[str, Term] | None:
        """The combiner and the value, if that is all there is to an update."""
        names, value = {op: name for name, op in COMBINERS.items()}, self.block.value
        if isinstance(value, Apply) and value.op in names and value.args[0] is self.block.target:
            is_free = self.block.target not in loads(value.args[1])
            return (names[value.op], value.args[1]) if is_free else None
        return None

    def pays_to_sort(self, rates: Rates) -> bool:
        count, rows = expected(self.step.extent), expected(product(a.extent for a in self.rows))
        passes = 3 * max(count // _IN_ORDER, 2).bit_length()
        work = Work(0, 3 * _IN_ORDER * count * rows, 16 * passes * count * rows, passes)
        longest = count / max(expected(self.places), 1)
        return work.seconds(rates) + longest * rates.step < count * rates.step


def _substituted(block: Block, values: dict[Expr, Size]) -> Block:
    target = substitute_term(block.target, values)
    assert isinstance(target, Load)
    return replace(block, target=target, value=substitute_term(block.value, values))


def _is_short(scatter: Scatter) -> bool:
    return (upper_bound(scatter.step.extent) or math.inf) <= _IN_ORDER


def _chunked(scatter: Scatter, name: Namer) -> tuple[tuple[Statement, ...], Buffer] | None:
    (step, block, dim), places = scatter, upper_bound(scatter.places)
    if _is_short(scatter) or places is None or places > _FEW_PLACES or not scatter.combined():
        return None
    combiner, value = scatter.combined() or ("", block.value)
    rounds = value.dtype.is_float and combiner in ("sum", "prod")
    is_crowded = isinstance(step.extent, int) and step.extent >= _CROWDED * max(places, 4)
    size = max(power_of_two(places // 4), _LEAST_CHUNK)
    if value.dtype.is_narrow or (rounds and not is_crowded) or expected(step.extent) < 4 * size:
        return None
    chunk = Axis(var("chunk.number"), ceildiv(step.extent, size))
    inner, at = Axis(step.var, minimum(size, step.extent)), chunk.var * size + step.var
    parts = Buffer(name("parts"), (chunk.extent, *block.buffer.shape), value.dtype)
    place = cast(substitute_term(scatter.place, {step.var: at}), DType.I64)
    place = select(is_less(at, step.extent, (chunk, inner)), place, index_value(-1))
    index = block.target.index
    own = parts[(chunk.var, *index[:dim], place, *index[dim + 1 :])]
    update = apply(COMBINERS[combiner], own, substitute_term(value, {step.var: at}))
    axes, i = axes_over(block.buffer.shape)
    return (
        Block((chunk, *axes), parts[(chunk.var, *i)], identity(combiner, value.dtype)),
        Loop((inner,), (Block((chunk, *block.spatial), own, update),)),
        Block(axes, block.buffer[i], parts[(chunk.var, *i)], (chunk,), combiner, accumulate=True),
    ), parts


def with_chunked_scatters(kernel: Kernel) -> Kernel:
    """Such as a histogram."""
    name, body, scratch = Namer(b.name for b in kernel.buffers), list[Statement](), kernel.scratch
    for statement in kernel.body:
        found = (scatter := Scatter.match(statement)) and _chunked(scatter, name)
        body += found[0] if found else [statement]
        scratch += found[1:] if found else ()
    return replace(kernel, body=tuple(body), scratch=scratch)


def _sorted(out: Launches, scatter: Scatter, launch: Callable[[Block], None]) -> list[Buffer]:
    """For each row, the steps in the order of their places, and where each place's begin."""
    axes, places = (*scatter.rows, scatter.step), scatter.places
    shape = tuple(point_count(axis.extent) for axis in axes)
    # The sort is fastest on floats.
    dtype = DType.F32 if (upper_bound(places) or math.inf) < _EXACT_IN_F32 else DType.I64
    place = apply("min", apply("max", cast(scatter.place, DType.I64), -1), index_value(places))
    k, names = KernelBuilder([*dict.fromkeys(r.buffer for r in loads(place))]), dict(axes)

    def key(i: tuple[Size, ...]) -> Term:
        return cast(substitute_term(place, dict(zip(names, i, strict=True))), dtype)

    sorter = Sorter(k, len(axes) - 1, descending=False)
    if upper_bound(shape[-1]) is None:
        # Wider merges are fewer kernels to compile, for every length that a symbol could take.
        sorter = replace(sorter, fan_in=_WIDE_MERGE)
    keys, order = sorter.sort(Entries(k.compute(shape, key)), shape[-1])
    wanted = k.compute((*shape[:-1], places + 1), lambda i: cast(index_value(i[-1]), dtype))
    kernel = k.finish(order, searchsorted(k, keys, wanted))
    own = (buffer for buffer in kernel.buffers if buffer not in kernel.inputs)
    kernel = kernel.with_buffers({b: replace(b, name=out.name(b.name)) for b in own})
    for nest in sharing_workspace(nests(kernel), kernel.parameters):
        out.workspace += [nest.buffer] * (nest.buffer not in out.workspace)
        launch(nest)
    return list(kernel.outputs)


def _at_step(out: Launches, scatter: Scatter, step: Term, launch: Callable[[Block], None]) -> Term:
    """The block's value in a step that is data. What needs more of the step than to look it up is
    computed for all steps beforehand.
    """
    name, target = scatter.step.var, scatter.block.target

    def looked_up(term: Term) -> Term:
        if isinstance(term, Load):
            return term.buffer[tuple(step if at == name else at for at in term.index)]
        return step if isinstance(term, Index) and term.size == name else term

    updating = [term for term in walk(scatter.block.value) if target in loads(term)]
    given = (
        each for t in updating if t is not target for each in t.operands if each not in updating
    )
    found: dict[Term, Term] = {}
    for term in dict.fromkeys(given):
        found[term] = transform(term, looked_up)
        if name in found[term].leaves:
            axes = used_by(term, (scatter.step, *scatter.block.spatial))
            launch(Block(axes, staged := out.new_workspace("values", term, axes), term))
            found[term] = looked_up(staged)
    return replace_terms(scatter.block.value, found | {target: target})


def _launch_sorted(out: Launches, scatter: Scatter, launch: Callable[[Block], None]) -> None:
    """A program takes a tile of the result, and loops as long as any of its places has values."""
    (order, starts), (step, block, dim), tiler = _sorted(out, scatter, launch), scatter, out.tiler
    place, turn, row = (
        Axis(var("place.own"), scatter.places),
        var("turn.own"),
        [*dict(scatter.rows)],
    )
    first = starts[(*row, place.var)]
    count = starts[(*row, place.var + 1)] - first
    value = _at_step(out, scatter, order[(*row, first + index_value(turn))], launch)
    element = block.buffer[(*block.target.index[:dim], place.var, *block.target.index[dim + 1 :])]
    axes = Block((place, *block.spatial), element, element).in_memory_order
    tiler.computed = {}
    with tiler.loop(axes, share(axes, _TILE), Grid(cost=launch_cost((Loop((step,), (block,)),)))):
        total = tiler.hold("total", element)
        longest = tiler.bind("longest", "max", count, step.extent)
        tiler.hold("count", count)
        with tiler.loop((Axis(turn, longest),), {}):
            updated = replace_terms(value, {block.target: element})
            tiler.emit(total, select(apply("lt", index_value(turn), count), updated, element))
        tiler.emit(element, element)


def launch_scatter(
    out: Launches, scatter: Scatter, launch: Callable[[Block], None], in_order: Callable[[], None]
) -> None:
    """`in_order` writes the plain loop. Where the number of values is a symbol, both are there."""
    count = scatter.step.extent
    if _is_short(scatter) or not scatter.pays_to_sort(out.target.gpu.rates):
        in_order()
    elif isinstance(count, int):
        _launch_sorted(out, scatter, launch)
    else:
        with out.only_if(((count, _IN_ORDER),)):
            in_order()
        with out.only_if(((_IN_ORDER + 1, count),)):
            _launch_sorted(out, scatter, launch)
