"""Changing the axes of a nest, and not what it computes."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from meshloom.core.bounds import Axis, Ranges, point_count
from meshloom.core.sizes import Call, Expr, Size, atoms, ceildiv, minimum, product, var
from meshloom.dialects.tir.kernel import Block
from meshloom.dialects.tir.terms import Load, Term, loads, sizes_in, substitute_term


def reindexed(nest: Block, spatial: Ranges, values: Mapping[Expr, Size]) -> Block:
    """The nest on new axes, in terms of which `values` gives the old ones."""
    target = substitute_term(nest.target, values)
    assert isinstance(target, Load)
    return Block(spatial, target, substitute_term(nest.value, values)).simplified()


def _split(nest: Block, axis: Axis, factor: int, offset: int) -> Block:
    """With `axis + offset` as a group and a place in it."""
    outer = Axis(var(f"{axis.var.leaf.name}.group"), ceildiv(axis.extent + offset, factor))
    inner, at = Axis(axis.var, factor), nest.spatial.index(axis)
    spatial = (*nest.spatial[:at], outer, inner, *nest.spatial[at + 1 :])
    return reindexed(nest, spatial, {axis.var: outer.var * factor + inner.var - offset})


def groupings(nest: Block, term: Term) -> Iterator[Block]:
    """For each `(axis + offset) // size` at which the term loads, the nest with an axis for those
    groups. Points that this adds at the ends store outside the buffer, and so do nothing.
    """
    entries = (entry for read in loads(term) for entry in sizes_in(read.index))
    dimensions = set(zip(nest.target.index, nest.buffer.shape, strict=True))
    for atom in dict.fromkeys(atom for entry in entries for atom in atoms(entry)):
        if isinstance(atom, Call) and atom.function == "floordiv" and isinstance(atom.right, int):
            for axis in nest.spatial:
                offset = atom.left - axis.var
                is_even = offset == 0 and axis.extent % atom.right == 0
                if isinstance(offset, int) and offset >= 0 and (is_even or axis in dimensions):
                    yield _split(nest, axis, atom.right, offset)


def merged_axis(axes: Ranges) -> tuple[Axis, dict[Expr, Size]]:
    """One axis in place of several, and each of those in terms of it."""
    extents = [axis.extent for axis in axes]
    merged = Axis(axes[-1].var, product(map(point_count, extents)))
    values: dict[Expr, Size] = {}
    for position, axis in enumerate(axes):
        quotient = merged.var // (product(extents[position + 1 :]) or 1)
        values[axis.var] = quotient % (axis.extent or 1) if position else quotient
    return merged, values


def merge_axes(nest: Block, axes: Ranges) -> Block:
    """One axis in place of several, so that a tile can be full where each of them is short."""
    if len(axes) < 2:
        return nest
    merged, values = merged_axis(axes)
    spatial = tuple(merged if a == axes[-1] else a for a in nest.spatial if a not in axes[:-1])
    return reindexed(nest, spatial, values)


def capped(nest: Block, axes: Ranges, limit: int) -> Block:
    """The nest for calls in which these axes are no longer than `limit`."""
    spatial = (Axis(a.var, minimum(a.extent, limit)) if a in axes else a for a in nest.spatial)
    return replace(nest, spatial=tuple(spatial))
