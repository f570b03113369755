"""The launches of a nest without matmuls: pointwise work, and reductions of rows."""

from collections.abc import Callable
from dataclasses import replace

from meshloom.core.bounds import Axis, Ranges, upper_bound
from meshloom.core.gpus import Gpu
from meshloom.core.sizes import Expr, Size, ceildiv, power_of_two, product, var
from meshloom.dialects.tir.kernel import Block
from meshloom.dialects.tir.terms import (
    Reduce,
    Term,
    apply,
    cast,
    const,
    identity,
    is_less,
    reductions,
    replace_terms,
    select,
    substitute_term,
    transform,
    unwidened,
)
from meshloom.passes.analysis.structure import Matmul, has_at_most, matmuls, most_points, used_by
from meshloom.passes.schedule.launches import Launches
from meshloom.passes.schedule.tiling import grid_axes, volume, widest

_LONG_ROW = 1 << 15
"""From here on, one program would take several times as long over a row as another launch does."""

_CHUNK, _MANY_CHUNKS, _MOST_CHUNKS = 2048, 127, 512
_LEAST_COLUMN, _MATMUL_TILE = 4096, 64 * 64


def launch_rows(out: Launches, nest: Block) -> None:
    is_gpu = out.target.generator == "triton"
    nest = _with_own_axes(nest) if is_gpu else nest
    if is_gpu and (dynamic := _dynamic_length(out, nest)):
        length, longest = dynamic
        with out.only_if(((length, longest),)):
            _launch(out, nest, None)
        with out.only_if(((longest + 1, length),)):
            _launch(out, nest, _CHUNK, is_dynamic=True)
        return
    least = _chunk_of_columns(out, nest) if is_gpu else None
    _launch(out, nest, least or (_CHUNK if is_gpu and _would_idle(nest, out.target.gpu) else None))


def _launch(out: Launches, nest: Block, least: int | None, is_dynamic: bool = False) -> None:
    """With `least`, its reductions run over chunks of at least so many points."""
    if least:
        chunked: list[Block] = []
        nest = after_chunks(out, nest, chunked.append, _leading, least, is_dynamic)
        for independent in _waves(chunked):
            with out.as_one():
                out.write_each(independent, ())
    out.write(nest, out.choose(out.row_tilings(nest), ()), (), spread=bool(least))


def _dynamic_length(out: Launches, nest: Block) -> tuple[Size, int] | None:
    """If few programs would reduce a length that is a symbol: that, and the most to leave them."""
    axes, found = grid_axes(nest), reductions(nest.value)
    lengths = {product(dict(t.axes).values()) for t in found if most_points(t.axes) is None}
    if len(lengths) != 1 or not (count := most_points(axes)):
        return None
    width = volume(out.row_tilings(nest)[0].tiles, axes)
    is_idle = -(count // -width) <= out.target.gpu.processors // 4
    return (lengths.pop(), max(_LONG_ROW // width, _LEAST_COLUMN)) if is_idle else None


def after_chunks_of_depth(out: Launches, nest: Block, launch: Callable[[Block], None]) -> Block:
    """Split-K, for matmuls whose results would give programs to few of the SMs."""
    depths = [most_points(match.term.axes) or 0 for match in matmuls(nest)]
    programs, sms = -((most_points(nest.spatial) or 0) // -_MATMUL_TILE), out.target.gpu.processors
    if min(depths) < _LONG_ROW or not 0 < programs <= sms // 4:
        return nest
    return after_chunks(
        out, nest, launch, _leading, max(_CHUNK, min(depths) * programs // (4 * sms))
    )


def _with_own_axes(nest: Block) -> Block:
    """Only reductions over the same axes share a variable. Otherwise a vector's wide tile would
    also be that of a matrix's rows, beside the wide tile of its columns.
    """
    owners: dict[Expr, Ranges] = {}
    numbers: dict[Ranges, int] = {}

    def renamed(term: Term) -> Term:
        if not isinstance(term, Reduce):
            return term
        if all(owners.setdefault(axis.var, term.axes) == term.axes for axis in term.axes):
            return term
        number = numbers.setdefault(term.axes, len(numbers))
        own = {axis.var: var(f"{axis.var.leaf.name}.own{number}") for axis in term.axes}
        axes = tuple(Axis(own[axis.var], axis.extent) for axis in term.axes)
        return replace(term, axes=axes, body=substitute_term(term.body, own))

    return replace(nest, value=transform(nest.value, renamed))


def _leading(axes: Ranges) -> Ranges:
    """The first axis that has enough chunks, which are then consecutive in memory."""
    long = tuple(axis for axis in axes if not has_at_most((axis,), _MANY_CHUNKS))
    return long[:1] or widest(axes)


def _would_idle(nest: Block, gpu: Gpu) -> bool:
    """Whether the rows are long, and may be too few to keep the GPU busy. If they turn out to be
    many, chunks cost little: such rows would not stay in the cache between reductions anyway.
    """
    rows, lengths = grid_axes(nest), [most_points(term.axes) for term in reductions(nest.value)]
    # Every program would repeat a reduction of unknown length, which cannot be cut into chunks.
    if not lengths or None in lengths:
        return False
    after = most_points(tuple(axis for axis in nest.spatial if axis not in rows))
    long = any((length or 0) >= _LONG_ROW for length in (*lengths, after))
    return long and (most_points(rows) or 0) <= gpu.processors // 4


def _chunk_of_columns(out: Launches, nest: Block) -> int | None:
    """Down columns, a program takes many side by side, so that even hundreds make few programs.
    If those would be long, this gives the length of chunks that fill the GPU.
    """
    axes, gpu = grid_axes(nest), out.target.gpu
    length = min((most_points(term.axes) or 0 for term in reductions(nest.value)), default=0)
    if length < _LEAST_COLUMN or not (count := most_points(axes)):
        return None
    width = volume(out.row_tilings(nest)[0].tiles, axes)
    programs = -(count // -width)
    if width == 1 or length * width < _LONG_ROW or programs > gpu.processors // 4:
        return None
    return max(length * programs // (4 * gpu.processors), _CHUNK // width)


def _waves(nests: list[Block]) -> list[list[Block]]:
    """Each nest is in the first wave after all those that it reads."""
    waves: list[list[Block]] = []
    for nest in nests:
        sources = {read.buffer for read in nest.reads}
        after = (n + 1 for n, wave in enumerate(waves) if any(b.buffer in sources for b in wave))
        number = max(after, default=0)
        waves += [[]] * (number == len(waves))
        waves[number].append(nest)
    return waves


def _masked(inside: Term, factor: Term) -> Term:
    narrow = unwidened(factor)
    return cast(select(inside, narrow, const(0, narrow.dtype)), factor.dtype)


def after_chunks(
    out: Launches,
    nest: Block,
    launch: Callable[[Block], None],
    cut: Callable[[Ranges], Ranges] = widest,
    least: int = _CHUNK,
    is_dynamic: bool = False,
) -> Block:
    """Each reduction gets a launch over chunks of the rows. What reads it combines the chunks.
    `cut` picks the axis to divide, into chunks of at `least` so many points. A shorter reduction
    stays where it is, and so does one of unknown length, unless that `is_dynamic`.
    """
    combined: dict[Term, Term] = {}
    number = var("chunk.number")
    while number in dict(nest.spatial):  # A chunk may be long enough to be cut again.
        number = var(f"{number.leaf.name}.inner")
    for term in reductions(nest.value):
        points = most_points(term.axes)
        if not is_dynamic if points is None else points <= least:
            continue
        if points is None:
            axis, count = next(a for a in term.axes if most_points((a,)) is None), _MOST_CHUNKS
            size = ceildiv(axis.extent, count)
        else:
            (axis,) = cut(term.axes)
            length = upper_bound(axis.extent) or 1
            size = power_of_two(length // min(points // least, _MOST_CHUNKS))
            count = -(length // -size)
        chunk = Axis(number, count)
        inner = tuple(Axis(a.var, size) if a == axis else a for a in term.axes)
        at, axes = chunk.var * size + axis.var, (*used_by(term, nest.spatial), chunk)
        body = substitute_term(replace_terms(term.body, combined), {axis.var: at})
        inside = is_less(at, axis.extent, (chunk, *inner))
        if Matmul.match(term, nest.spatial):
            # With the mask on its factors, it stays a matmul.
            body = apply("mul", *(_masked(inside, factor) for factor in body.operands))
        else:
            body = select(inside, body, identity(term.combiner, term.dtype))
        saved = out.new_workspace("chunks", term, axes)
        launch(Block(axes, saved, Reduce(term.dtype, term.combiner, inner, body)))
        over = Axis(var(f"{axis.var.leaf.name}.chunk"), chunk.extent)
        each = substitute_term(saved, {chunk.var: over.var})
        combined[term] = Reduce(term.dtype, term.combiner, (over,), each)
    return replace(nest, value=replace_terms(nest.value, combined))
