"""Matmuls of 16-bit activations with 4-bit weights, as integer dot products.

Widening each weight to a float would take longer than reading it from memory. So the activations
are rounded to 12-bit integers, with a scale for each 32 of a row. Two of them, and two weights,
share a 32-bit lane, and one instruction multiplies and adds both pairs. A group sums exactly.
"""

from collections.abc import Callable
from typing import NamedTuple

from meshloom.core.bounds import Axis, simplify
from meshloom.core.dtypes import DType
from meshloom.core.sizes import Expr, Size, var
from meshloom.dialects.tir.kernel import Block, Grid
from meshloom.dialects.tir.terms import (
    Apply,
    Buffer,
    Const,
    Index,
    Load,
    Reduce,
    Term,
    apply,
    cast,
    const,
    dot_of_halves,
    index_value,
    map_sizes,
    substitute_term,
    transform,
)
from meshloom.passes.schedule.cpu.rows import write_rows
from meshloom.passes.schedule.cpu.sums import reduce_in_tiles
from meshloom.passes.schedule.launches import Launches
from meshloom.passes.schedule.tiler import Tiler
from meshloom.passes.schedule.tiling import share

_GROUP, _WORD, _BITS = 32, 8, 4
_GROUPS_IN_TILE = 8

_GREATEST = 2047
"""A weight lies in the top bits of its half, so a group's sum of such activations fits an i32."""

_WEIGHT_FACTOR = 1 << 16 - _BITS
_LEAST_MAGNITUDE = 2.0**-100
_ROWS = 8

_GROUP_NUMBER, _PAIR = var("dot.group"), Axis(var("dot.pair"), _GROUP // 2)


class PackedWeight(NamedTuple):
    """For one group and one pair of it: the word that holds the pair, and the group's scale."""

    word: Term
    scale: Term


class Rounded(NamedTuple):
    """A staged operand as pairs of integers, and the scales of its groups."""

    pairs: Buffer
    scales: Buffer


def _at(term: Term, depth: Axis, place: Size) -> Term:
    ranges = (Axis(_GROUP_NUMBER, depth.extent // _GROUP), _PAIR)
    moved = substitute_term(term, {depth.var: _GROUP * _GROUP_NUMBER + place})
    return transform(moved, lambda each: map_sizes(each, lambda size: simplify(size, ranges)))


def packed_weight(term: Reduce, right: Term) -> PackedWeight | None:
    """If the factor is what `pack-weights` decodes from words, times a scale for whole groups."""
    depth, *others = term.axes
    if others or depth.extent % _GROUP != 0 or term.dtype is not DType.F32:
        return None
    level = right
    scale: Term = const(1, term.dtype)
    if isinstance(right, Apply) and right.op == "mul":
        level, scale = right.args[0], _at(right.args[1], depth, 2 * _PAIR.var + 1)
    while isinstance(level, Apply) and level.op == "cast":
        level = level.args[0]
    spare = 32 - _BITS
    match level:
        case Apply(
            _, "shr", (Apply(_, "shl", (word, Apply(_, "cast", (Index(_, left),)))), Const(_, down))
        ):
            is_word = (left, down) == (spare - _BITS * (depth.var % _WORD), spare)
            if (
                is_word
                and _PAIR.var not in _at(word, depth, _PAIR.var % _WORD).leaves | scale.leaves
            ):
                return PackedWeight(_at(word, depth, _PAIR.var // 4 * _WORD), scale)
    return None


def launch_rounding(out: Launches, operand: Buffer) -> Rounded:
    """Pair `p` of a row has the elements that lie in the same place of a word's two halves."""
    *sizes, length = operand.shape
    rows = tuple(Axis(var(f"row{n}"), size) for n, size in enumerate(sizes))
    group, word, place = (Axis(var(n), e) for n, e in (("g", length // _GROUP), ("w", 4), ("p", 4)))
    member, at = Axis(var("k1.0"), _GROUP), tuple(axis.var for axis in rows)
    scale = out.new_workspace("scales", const(0, DType.F32), (*rows, group))
    pair = out.new_workspace("pairs", const(0, DType.I32), (*rows, group, _PAIR))

    def element(offset: Size) -> Term:
        return operand[(*at, _GROUP * group.var + offset)]

    def half(offset: Size) -> Term:
        level = element(_WORD * word.var + place.var + offset) * apply("div", 1, scale)
        return cast(apply("floor", level + 0.5), DType.I32)

    largest = Reduce(DType.F32, "max", (member,), apply("abs", element(member.var)))
    both = apply("or", apply("and", half(0), 0xFFFF), apply("shl", half(_WORD // 2), 16))
    target = pair.buffer[(*at, group.var, 4 * word.var + place.var)]
    with out.tiler.loop(rows, share(rows, _ROWS), Grid()):
        write_rows(out, Block((group,), scale, apply("max", largest, _LEAST_MAGNITUDE) / _GREATEST))
        write_rows(out, Block((group, word, place), target, both))
    return Rounded(pair.buffer, scale.buffer)


def sum_in_integers(
    tiler: Tiler,
    term: Reduce,
    left: Load,
    rounded: Rounded,
    weight: PackedWeight,
    column: Expr,
    stage: Callable[[Term], None] | None,
) -> None:
    """`left` reads the operand that was rounded. `stage` holds a tile of the weights' pairs."""
    groups = Axis(_GROUP_NUMBER, term.axes[0].extent // _GROUP)
    row = (*left.index[:-1], groups.var)
    up = cast(index_value(16 - _BITS - _BITS * (_PAIR.var % 4)), DType.I32)
    pairs = apply("and", apply("shl", weight.word, up), -0x0FFF1000)
    dots = Reduce(
        DType.I32, "sum", (_PAIR,), dot_of_halves(rounded.pairs[(*row, _PAIR.var)], pairs)
    )
    scaled = cast(dots, DType.F32) * weight.scale * rounded.scales[row]
    total = Reduce(DType.F32, "sum", (groups,), scaled)
    tiles = {groups.var: _GROUPS_IN_TILE, _PAIR.var: _GROUP // 2}

    def each_group() -> None:
        reduce_in_tiles(tiler, dots, tiles, prepare=lambda: stage and stage(pairs), last=column)

    reduce_in_tiles(tiler, total, tiles, prepare=each_group)
    tiler.computed[term] = tiler.computed[total] * (1 / _WEIGHT_FACTOR)
