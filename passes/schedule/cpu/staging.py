"""Computing a reduction's operand ahead of it, into memory that is laid out for its reader."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from meshloom.core.bounds import Axis, Ranges, point_count, simplify, typical
from meshloom.core.sizes import Expr, Size, ceildiv, leaves, linear_in, maximum, power_of_two, var
from meshloom.dialects.tir.kernel import Block, Grid
from meshloom.dialects.tir.terms import (
    Buffer,
    Load,
    Reduce,
    Term,
    loads,
    reductions,
    replace_terms,
    sizes_in,
    substitute_term,
)
from meshloom.passes.analysis.cost import arithmetic, bytes_moved, flops
from meshloom.passes.analysis.reindex import reindexed
from meshloom.passes.analysis.structure import has_at_most, most_points, used_by
from meshloom.passes.schedule.cpu.accesses import even_tile, is_contiguous
from meshloom.passes.schedule.cpu.rows import launch_rows, write_rows
from meshloom.passes.schedule.launches import Launches
from meshloom.passes.schedule.tiling import cover, share

_USUALLY_HELD, _MOST_HELD = 1 << 11, 1 << 16
"""The elements of padded planes in one program's scratch."""

_RUN = 2048
"""The neighbouring elements that a program takes into panels, of each of a few rows."""

_MANY_REPEATS = 64

_FEW_REPEATS, _CHEAP = 8, 3
"""So many instructions may be repeated for so many results."""


def _window(term: Term, position: Axis, tap: Axis) -> tuple[Term, Axis, Size] | None:
    """If the term depends on two axes only through `stride * position + gap * tap`, it is a term
    on that one axis. Gives the term, the axis and the sum.
    """
    for entry in (entry for read in loads(term) for entry in sizes_in(read.index)):
        stride, gap = ((linear_in(entry, axis.var) or (0,))[0] for axis in (position, tap))
        if not (isinstance(stride, int) and isinstance(gap, int) and stride > 0 and gap):
            continue
        common = math.gcd(stride, gap)
        stride, gap = stride // common, gap // common
        shift = max(-gap, 0) * (tap.extent - 1)
        reach = stride * (position.extent - 1) + abs(gap) * (tap.extent - 1) + 1
        if typical(reach) > typical(position.extent * tap.extent):
            return None
        joined = Axis(var(f"{position.var.leaf.name}.window"), simplify(maximum(reach, 1), ()))
        taps = pow(gap, -1, stride)
        at = joined.var - shift
        values = {position.var: (1 - taps * gap) // stride * at, tap.var: taps * at}
        moved, place = substitute_term(term, values), stride * position.var + gap * tap.var + shift
        is_same = substitute_term(moved, {joined.var: place}) is term
        return (moved, joined, place) if is_same else None
    return None


class Operand(NamedTuple):
    """A term on axes of its own. `places` gives the new ones in terms of its reader's."""

    term: Term
    spatial: Ranges
    depth: Ranges
    places: dict[Expr, Size]


def _without_overlaps(term: Term, spatial: Ranges, depth: Ranges) -> Operand:
    """A convolution's input is held once, with its padding, and not once for each tap."""
    spatial, depth = used_by(term, spatial), used_by(term, depth)
    places: dict[Expr, Size] = {}
    for tap in () if reductions(term) else depth:
        for position in spatial:
            if position.var not in places and (found := _window(term, position, tap)):
                term, joined, places[found[1].var] = found
                spatial = tuple(joined if axis == position else axis for axis in spatial)
                depth = tuple(axis for axis in depth if axis != tap)
                break
    return Operand(term, spatial, depth, places)


def _filling(element: Load, term: Term, axes: Ranges) -> Block:
    """A reduction's variables are named by its height, which this nest's axes must not share."""
    names = {axis.var: var(f"staged.{n}") for n, axis in enumerate(axes)}
    own = tuple(Axis(names[axis.var], axis.extent) for axis in axes)
    return reindexed(Block(axes, element, term), own, names)


def after_reductions(out: Launches, term: Term, axes: Ranges, chosen: Iterable[Reduce]) -> Term:
    """Each of those that the axes alone determine gets a launch. Inner ones come first."""
    held: dict[Term, Term] = {}
    for inner in chosen:
        own = used_by(inner, axes)
        if all(name in dict(own) for name in inner.leaves if name.leaf.kind == "var"):
            value = replace_terms(inner, held)
            held[inner] = element = out.new_workspace(inner.combiner, inner, own)
            launch_rows(out, _filling(element, value, own))
    return replace_terms(term, held)


def staged(out: Launches, term: Term, spatial: Ranges, depth: Ranges, depth_last: bool) -> Load:
    """Launches the term into workspace, and gives the load that reads it.

    With `depth_last`, what is left of the reduction axes is innermost, as channels are in NHWC.
    """
    term, spatial, depth, places = _without_overlaps(term, spatial, depth)
    axes = spatial + depth if depth_last else depth + spatial
    if axes[:-1] and any(used_by(inner, axes) == axes[-1:] for inner in reductions(term)):
        # A program that kept to a few values of the last axis could store no vectors.
        term = after_reductions(out, term, axes, reductions(term))
    element = out.new_workspace("operand", term, axes)
    launch_rows(out, _filling(element, term, axes))
    return element.buffer[tuple(places.get(axis.var, axis.var) for axis in axes)]


def in_panels(out: Launches, term: Term, spatial: Ranges, depth: Ranges, column: Axis) -> Load:
    """Launches the term into workspace as `pack-weights` lays a weight out, and gives its load."""
    panel = out.target.cpu.panel
    outer, depth = (used_by(term, axes) for axes in (spatial, depth))
    outer = tuple(axis for axis in outer if axis != column)
    count = ceildiv(column.extent, panel)
    shape = (*(a.extent for a in outer), count, *(a.extent for a in depth), panel)
    buffer = Buffer(out.name("panels"), tuple(map(point_count, shape)), term.dtype)
    out.workspace.append(buffer)
    within = (column.var // panel, *(axis.var for axis in depth), column.var % panel)
    element = buffer[(*(axis.var for axis in outer), *within)]
    wide = column._replace(extent=count * panel)
    # Each program reads long runs of the operand, in whichever direction those lie.
    is_across = is_contiguous(term, column, out.target.cpu.lanes)
    axes = (*outer, *depth, wide) if is_across else (*outer, wide, *depth)
    nest = _filling(element, term, axes)
    *_, short, long = nest.spatial[-2:] if is_across else nest.spatial[len(outer) :]
    tiles = {short.var: cover(short, panel), long.var: even_tile(long.extent, _RUN, panel)}
    with out.tiler.loop(nest.spatial, tiles, Grid(cost=(bytes_moved(axes, element, term), 0))):
        out.tiler.emit(nest.target, nest.value)
    return element


def launch_with_padding(out: Launches, nest: Block, windowed: Mapping[Term, Ranges]) -> None:
    """For reductions that read these terms through windows on those axes. With their padding in
    memory they need no masks. A program holds small planes in its own scratch.
    """
    nest = replace(nest, spatial=nest.in_memory_order)
    operands = {t: _without_overlaps(t, nest.spatial, depth) for t, depth in windowed.items()}
    slid = leaves(*(place for each in operands.values() for place in each.places.values()))
    count = next((n for n, axis in enumerate(nest.spatial) if axis.var in slid), 0)
    outer = tuple(a for a in nest.spatial[:count] if any(a.var in t.leaves for t in windowed))
    planes = {t: (*o.depth, *(a for a in o.spatial if a not in outer)) for t, o in operands.items()}
    largest = max(most_points(axes) or math.inf for axes in planes.values())
    if largest > _MOST_HELD:
        held: dict[Term, Term] = {
            t: staged(out, t, nest.spatial, depth, False) for t, depth in windowed.items()
        }
        launch_rows(out, replace(nest, value=replace_terms(nest.value, held)))
        return
    grid = Grid(cost=(bytes_moved(nest.spatial, nest.target, nest.value), flops(nest)))
    with out.tiler.loop(outer, share(outer, _USUALLY_HELD // power_of_two(int(largest))), grid):
        held = {}
        for term, operand in operands.items():
            element = out.tiler.allocate("padded", operand.term, planes[term])
            write_rows(out, _filling(element, operand.term, planes[term]))
            held[term] = substitute_term(element, operand.places)
        inner = tuple(axis for axis in nest.spatial if axis not in outer)
        write_rows(out, Block(inner, nest.target, replace_terms(nest.value, held)))


def without_repeats(out: Launches, nest: Block) -> Block:
    """Stages arithmetic that a reduction would do again for each of many results."""
    held: dict[Term, Term] = {}
    for term in reductions(nest.value):
        around, pending, seen = used_by(term, nest.spatial), [term.body], set(held)
        while pending:
            part = pending.pop()
            if part in seen or not used_by(part, term.axes) or isinstance(part, Reduce):
                continue
            seen.add(part)
            ignored = tuple(axis for axis in around if axis.var not in part.leaves)
            if has_at_most(ignored, _FEW_REPEATS):
                pending += part.operands
            elif arithmetic(part) > _CHEAP and loads(part):
                held[part] = staged(out, part, nest.spatial, term.axes, depth_last=True)
    return replace(nest, value=replace_terms(nest.value, held))


def without_repeated_gathers(out: Launches, nest: Block) -> Block:
    """Stages what many rows would each fetch an element at a time, as all do a padding mask."""
    held: dict[Term, Term] = {}
    scopes = [((), nest.value), *((term.axes, term.body) for term in reductions(nest.value))]
    for depth, body in scopes:
        known = {axis.var for axis in nest.spatial + depth}
        for read in loads(body):
            last = read.index[-1] if read.index else None
            if not isinstance(last, Term) or reductions(read) or read in held:
                continue
            along = (depth or nest.in_memory_order)[-1:]
            ignored = tuple(axis for axis in nest.spatial if axis.var not in read.leaves)
            is_closed = all(name in known for name in read.leaves if name.leaf.kind == "var")
            if is_closed and used_by(last, along) and not has_at_most(ignored, _MANY_REPEATS):
                held[read] = staged(out, read, nest.in_memory_order, depth, depth_last=True)
    return replace(nest, value=replace_terms(nest.value, held))
