"""Replacing the loads of a scratch buffer with the computation that fills it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, lru_cache, reduce
from operator import add, mul

from meshloom.core.bounds import Axis, Ranges
from meshloom.core.dtypes import DType
from meshloom.core.sizes import Atom, Call, Expr, Size, leaves, of, terms, var
from meshloom.dialects.tir.kernel import Block, Kernel
from meshloom.dialects.tir.terms import (
    COMBINERS,
    Apply,
    Index,
    Load,
    Reduce,
    Term,
    apply,
    cast,
    const,
    index_value,
    is_less,
    loads,
    reductions,
    select,
    substitute_term,
    transform,
    walk,
)


@cache
def height(term: Term) -> int:
    """How deeply reductions nest in a term."""
    below = max((height(inner) for o in term.operands for inner in reductions(o)), default=0)
    return below + isinstance(term, Reduce)


def has_arithmetic(*roots: Term) -> bool:
    """Comparing floats counts, as in a ReLU."""
    applied = (term for term in walk(*roots) if isinstance(term, Apply))
    return any(
        term.args[0].dtype.is_float and term.op not in ("cast", "bitcast") for term in applied
    )


def one_range_each(root: Term) -> Term:
    """Renames reduction variables, until none of them has two extents. So what a schedule keeps of
    a term for one reduction covers the range of any other that holds the term.
    """
    bound = dict.fromkeys(axis for term in reductions(root) for axis in term.axes)
    own: dict[Axis, Expr] = {}
    for axis in bound:
        own[axis] = axis.var
        while any(own[axis] == taken for other, taken in own.items() if other != axis):
            own[axis] = var(f"{own[axis].leaf.name}.other")

    def renamed(term: Term) -> Term:
        if not isinstance(term, Reduce):
            return term
        body = substitute_term(term.body, {axis.var: own[axis] for axis in term.axes})
        return replace(term, axes=tuple(Axis(own[a], a.extent) for a in term.axes), body=body)

    return transform(root, renamed) if len(dict(list(bound))) < len(bound) else root


@lru_cache(maxsize=1 << 12)
def as_one_term(block: Block) -> Block:
    """The block with its reduction, and what it accumulates onto, inside its value.

    Reduction variables are named by height. So equal reductions are one term, reductions that can
    share a loop have the same axes, and substituting outer variables never captures one.
    """
    value = block.value
    if block.reduce and block.combiner:
        level = height(value) + 1
        axes = tuple(Axis(var(f"k{level}.{n}"), a.extent) for n, a in enumerate(block.reduce))
        renamed = {old.var: new.var for old, new in zip(block.reduce, axes, strict=True)}
        value = Reduce(value.dtype, block.combiner, axes, substitute_term(value, renamed))
    if block.accumulate and block.combiner:
        value = apply(COMBINERS[block.combiner], block.target, value)
    return Block(block.spatial, block.target, one_range_each(value))


def _places_a_store(block: Block, later: list[Block]) -> bool:
    """Schedules look for reductions in what a nest stores, and not in where it stores it."""
    return any(a.buffer is block.buffer for b in later for a in loads(*b.target.operands))


def _can_inline(kernel: Kernel, blocks: list[Block], position: int, through_data: bool) -> bool:
    block, later = blocks[position], blocks[position + 1 :]
    sources = {access.buffer for access in block.reads}
    return (
        block.buffer in kernel.scratch
        and block.defines_buffer
        and block.buffer not in sources
        and not any(other.buffer in (block.buffer, *sources) for other in later)
        and all(
            through_data or not access.operands
            for other in later
            for access in other.reads
            if access.buffer is block.buffer
        )
        and not ((block.reduce or reductions(block.value)) and _places_a_store(block, later))
    )


def _looked_up(producer: Block, access: Load) -> dict[Expr, Term]:
    """The producer's axes that the access gives as data."""
    pairs = zip(producer.target.index, access.index, strict=True)
    return {
        a: cast(at, DType.I64) for a, at in pairs if isinstance(a, Expr) and isinstance(at, Term)
    }


def _computed(size: Size, data: Mapping[Expr, Term]) -> Term:
    """The size as a value, in which data stands for some of its variables."""

    def factor(atom: Atom) -> Term:
        if not isinstance(atom, Call) or of(atom).leaves.isdisjoint(data):
            return data.get(of(atom)) or index_value(of(atom))
        left, right = _computed(atom.left, data), _computed(atom.right, data)
        if atom.function == "mod":
            return left - apply("floordiv", left, right) * right
        return apply(atom.function, left, right)

    products = (
        reduce(mul, map(factor, monomial)) * c if monomial else index_value(c)
        for monomial, c in terms(size)
    )
    return reduce(add, products)


def _value_at(producer: Block, access: Load, ranges: Ranges) -> Term:
    """What the load would read, which is zero outside the buffer."""
    looked_up = _looked_up(producer, access)
    places = {axis: var(f"data.{n}") for n, axis in enumerate(looked_up)}
    data = {places[axis]: at for axis, at in looked_up.items()}
    value = substitute_term(producer.value, producer.position(access.index) | places)

    def moved(at: Size | Term) -> Size | Term:
        return at if isinstance(at, Term) or leaves(at).isdisjoint(data) else _computed(at, data)

    def with_data(term: Term) -> Term:
        if isinstance(term, Load):
            return term.buffer[tuple(map(moved, term.index))]
        is_moved = isinstance(term, Index) and not term.leaves.isdisjoint(data)
        return _computed(term.size, data) if isinstance(term, Index) and is_moved else term

    value, zero = transform(value, with_data) if data else value, const(0, value.dtype)
    for entry, length in zip(access.index, access.buffer.shape, strict=True):
        if isinstance(entry, Term):
            at = cast(entry, DType.I64)
            inside = apply("and", apply("le", 0, at), apply("lt", at, index_value(length)))
            value = select(inside, value, zero)
            continue
        value = select(is_less(entry, length, ranges), value, zero)
        value = select(is_less(entry, 0, ranges), zero, value)
    return value


@lru_cache(maxsize=1 << 12)
def inlined_into(reader: Block, producer: Block, around: Ranges = ()) -> Block:
    """`around` are the loops that hold the reader."""

    def rewrite(term: Term) -> Term:
        if isinstance(term, Load) and term.buffer is producer.buffer:
            return _value_at(producer, term, around + reader.axes)
        return term

    return reader.map_terms(rewrite).simplified(around)


def inline(
    kernel: Kernel, wanted: Callable[[Block, list[Block]], bool], through_data: bool = False
) -> Kernel:
    """Inlines each block of a flat kernel that can be, if `wanted(block, readers)`. One that is
    read at an index that is data can be only `through_data`.
    """
    blocks, position = list(kernel.blocks), 0
    while position < len(blocks):
        block = blocks[position]
        readers = [b for b in blocks if any(access.buffer is block.buffer for access in b.reads)]
        if _can_inline(kernel, blocks, position, through_data) and wanted(block, readers):
            producer = as_one_term(blocks.pop(position))
            blocks[position:] = [
                inlined_into(b, producer) if b in readers else b for b in blocks[position:]
            ]
        else:
            position += 1
    written = {block.buffer for block in blocks}
    scratch = tuple(buffer for buffer in kernel.scratch if buffer in written)
    return replace(kernel, body=tuple(blocks), scratch=scratch)


def inline_pointwise(kernel: Kernel) -> Kernel:
    return inline(kernel, lambda block, _: not block.reduce)
