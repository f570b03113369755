"""Which entries of a subscript NumPy can take as slices, which is far faster than by index."""

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from meshloom.core.bounds import Axis, Ranges, is_within, point_count
from meshloom.core.sizes import Call, Size, atoms, leaves, linear_in, product, var
from meshloom.dialects.tir.kernel import Block
from meshloom.dialects.tir.terms import Load, Term, loads, sizes_in, substitute_term


class Run(NamedTuple):
    """Evenly spaced elements of one dimension, which `axes` count like the digits of a number.

    Without axes it is the one element at `start`.
    """

    start: Size
    step: int
    axes: Ranges
    is_inside: bool

    @property
    def length(self) -> Size:
        return product(axis.extent for axis in self.axes)


def _run(access: Load, dim: int, block: Block, around: Ranges) -> Run | None:
    if isinstance(entry := access.index[dim], Term):
        return None
    others = access.buffer[(*access.index[:dim], *access.index[dim + 1 :])]
    start, strides = entry, dict[Axis, int]()
    for name, extent in block.axes:
        if name in leaves(entry):
            stride, start = linear_in(start, name) or (0, 0)
            if name in others.leaves | leaves(start) or not isinstance(stride, int) or stride <= 0:
                return None
            strides[Axis(name, point_count(extent, around))] = stride
    axes = sorted(strides, key=strides.__getitem__, reverse=True)
    if any(strides[a] != strides[b] * b.extent for a, b in pairwise(axes)):
        return None
    is_inside = is_within(entry, access.buffer.shape[dim], around + block.axes)
    return Run(start, min(strides.values(), default=1), tuple(axes), is_inside)


def runs(access: Load, block: Block, around: Ranges) -> list[Run | None]:
    """For each dimension, the run that the block walks in it, if it is one."""
    return [_run(access, dim, block, around) for dim in range(len(access.index))]


def _division(block: Block) -> tuple[Axis, int] | None:
    """An axis that a subscript divides evenly, with its least divisor."""
    accesses = loads(block.value, block.target)
    found = [
        (axis, atom.right)
        for atom in (atom for a in accesses for size in sizes_in(a.index) for atom in atoms(size))
        if isinstance(atom, Call) and atom.function in ("floordiv", "mod")
        for axis in block.axes
        if atom.left == axis.var and isinstance(atom.right, int)
        if atom.right > 1 and axis.extent % atom.right == 0 and axis.extent != atom.right
    ]
    return min(found, key=lambda each: each[1], default=None)


def without_divisions(block: Block) -> Block:
    """Splits each axis that is read as `k // c` or `k % c` in two, which makes those runs."""
    if (division := _division(block)) is None:
        return block
    axis, divisor = division
    # No name in the IR has a space, so these are new.
    high = Axis(var(f"{axis.var.leaf.name} high"), axis.extent // divisor)
    low = Axis(var(f"{axis.var.leaf.name} low"), divisor)

    def split(axes: Ranges) -> Ranges:
        return tuple(new for old in axes for new in ((high, low) if old == axis else (old,)))

    target, value = (
        substitute_term(term, {axis.var: high.var * divisor + low.var})
        for term in (block.target, block.value)
    )
    assert isinstance(target, Load)
    spatial, reduce = split(block.spatial), split(block.reduce)
    block = replace(block, spatial=spatial, target=target, value=value, reduce=reduce)
    return without_divisions(block.simplified())
