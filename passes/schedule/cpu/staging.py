"""Computing a matmul's operand ahead of it, into workspace that is laid out for its reader."""

import math

from meshloom.core.bounds import Axis, Ranges, typical
from meshloom.core.sizes import Expr, Size, linear_in, maximum, var
from meshloom.dialects.tir.kernel import Block
from meshloom.dialects.tir.terms import Term, loads, reductions, sizes_in, substitute_term
from meshloom.passes.analysis.structure import used_by
from meshloom.passes.schedule.cpu.rows import launch_rows
from meshloom.passes.schedule.launches import Launches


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
        joined = Axis(var(f"{position.var.leaf.name}.window"), maximum(reach, 0))
        taps = pow(gap, -1, stride)
        at = joined.var - shift
        values = {position.var: (1 - taps * gap) // stride * at, tap.var: taps * at}
        moved, place = substitute_term(term, values), stride * position.var + gap * tap.var + shift
        is_same = substitute_term(moved, {joined.var: place}) is term
        return (moved, joined, place) if is_same else None
    return None


def staged(out: Launches, term: Term, spatial: Ranges, depth: Ranges, depth_last: bool) -> Term:
    """Launches the term into workspace, and gives the load that reads it.

    A convolution's input is held once, with its padding, and not once for each tap. With
    `depth_last`, what is left of the reduction axes is innermost, as channels are in NHWC.
    """
    spatial, depth = used_by(term, spatial), used_by(term, depth)
    places: dict[Expr, Size] = {}
    for tap in () if reductions(term) else depth:
        for position in spatial:
            if position.var not in places and (found := _window(term, position, tap)):
                term, joined, places[found[1].var] = found
                spatial = tuple(joined if axis == position else axis for axis in spatial)
                depth = tuple(axis for axis in depth if axis != tap)
                break
    axes = spatial + depth if depth_last else depth + spatial
    element = out.new_workspace("operand", term, axes)
    # A reduction's variables are named by its height, which this nest's own axes must not share.
    names = {axis.var: var(f"s{n}") for n, axis in enumerate(axes)}
    own = tuple(Axis(names[axis.var], axis.extent) for axis in axes)
    target = element.buffer[tuple(names.values())]
    launch_rows(out, Block(own, target, substitute_term(term, names)).simplified())
    return substitute_term(element, places)
