"""From a worker's shard of an operand to the window that its kernel reads."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from meshloom.core.naming import Namer
from meshloom.core.sizes import Shape
from meshloom.dialects.ccl import HaloExchangeOp
from meshloom.dialects.relax.rules import resized
from meshloom.dialects.relax.types import TensorType
from meshloom.dialects.tir.terms import Buffer, Term, is_less, select
from meshloom.passes.sharding.division import Division
from meshloom.passes.sharding.halos import Halo, Interval, Side
from meshloom.passes.sharding.local_view.steps import Communicate, Compute, LocalStep


def exchange_rows(given: Buffer, taken: Buffer, side: Side, axes: Sequence[str]) -> Communicate:
    firsts = side.given.start, side.taken.start
    result = TensorType(taken.spec)
    return Communicate(given, taken, partial(HaloExchangeOp.of, axes, firsts, result))


def fill_window(
    shard: Buffer, window: Buffer, halo: Halo, division: Division, axes: Sequence[str], name: Namer
) -> Iterator[LocalStep]:
    """The slices that cross lie along the first dimension, so that each send is contiguous."""
    dim, held = halo.dim, division.halos[halo]
    place = division.worker, division.workers
    own, read = Interval.held(held, *place), halo.read(division.part, *place)
    others = shard.shape[:dim] + shard.shape[dim + 1 :]

    def rows(label: str, positions: Interval) -> Buffer:
        return replace(shard, name=name(label), shape=(positions.length, *others))

    def sent(positions: Interval, i: Shape) -> Term:
        return shard[(*i[1 : dim + 1], i[0] + positions.start - own.start, *i[dim + 1 :])]

    received: dict[str, tuple[Buffer, Interval]] = {}
    sides = halo.sides(division.part, held, *place)
    for label, side in zip(("before", "after"), sides, strict=True):
        if not side.taken.is_empty:
            given, taken = rows("edge", side.given), rows(label, side.taken)
            yield Compute.of("pack", given, partial(sent, side.given))
            yield exchange_rows(given, taken, side, axes)
            received[label] = taken, side.taken

    def element(i: Shape) -> Term:
        at = i[dim] + read.start
        value: Term = shard[resized(i, dim, at - own.start)]
        for label, (taken, positions) in received.items():
            theirs = taken[(at - positions.start, *i[:dim], *i[dim + 1 :])]
            if label == "before":
                value = select(is_less(at, own.start), theirs, value)
            else:
                value = select(is_less(at, own.stop), value, theirs)
        return value

    yield Compute.of("unpack", window, element)
