"""Running a matmul inside the reductions that read it, so that its result is never held."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce

from meshloom.core.bounds import Axis, is_nonnegative, point_count, upper_bound
from meshloom.core.naming import Namer
from meshloom.core.sizes import Size, evaluate, leaves, product, var
from meshloom.dialects.tir.kernel import Block, Kernel
from meshloom.dialects.tir.terms import (
    COMBINERS,
    Buffer,
    Reduce,
    Term,
    apply,
    loads,
    reductions,
    replace_terms,
    substitute_term,
    transform,
    walk,
)
from meshloom.passes.analysis.attention import MAX_HEAD_WIDTH, Attention, is_closed, looping
from meshloom.passes.analysis.cost import multiplications
from meshloom.passes.analysis.masks import compared_sizes, decided
from meshloom.passes.analysis.structure import Matmul, has_at_most, most_points, used_by
from meshloom.passes.fusion.inlining import as_one_term, inline

_LONG = 1024
"""From this many keys on, streaming pays. A length that is a symbol counts as this."""

_FEW_QUERIES = 64
_MOST_SINKS = 16
_MOST_PASSES = 4


def expected(size: Size) -> int:
    """The size on the first worker, in a call with long sequences."""
    return evaluate(size, {n: 0 if n.leaf.kind == "rank" else _LONG for n in leaves(size)})


def _pays(match: Attention) -> bool:
    """Whether the scores are much larger than what they are made from, unlike an MLP's hidden
    layer. Softmax attention with heads of one tile pays at any length.
    """
    if 2 * multiplications(match, once=True) < multiplications(match):
        return False
    sides = [axis.extent for axis in (*match.widths, *match.scores.term.axes)]
    keys = expected(match.keys.extent)
    if match.is_softmax and match.widths:
        return keys >= _LONG or all((upper_bound(n) or _LONG) <= MAX_HEAD_WIDTH for n in sides)
    if keys < _LONG or has_at_most(match.scored, _FEW_QUERIES):
        return False
    is_quadratic = most_points(match.queries) is None and upper_bound(match.keys.extent) is None
    if is_quadratic or not match.widths:
        return True
    queries, head = expected(product(a.extent for a in match.queries)), sum(map(expected, sides))
    # Each tile of a wide head computes the scores again, which only two long sides can excuse.
    is_one_tile = has_at_most(match.widths, MAX_HEAD_WIDTH)
    return min(queries, keys) >= 3 * head or (is_one_tile and keys >= 4 * head)


def streamed(kernel: Kernel, is_plain: Callable[[Block], bool]) -> tuple[Block, ...] | None:
    """The kernel's nests, if some of them stream a matmul with gain and none holds its result.
    `is_plain` says which other nests a schedule can take.
    """
    found = in_passes(kernel, is_plain)
    return found if found and all(map(_pays, filter(None, map(Attention.match, found)))) else None


def in_passes(kernel: Kernel, is_plain: Callable[[Block], bool]) -> tuple[Block, ...] | None:
    """The same, whether that gains or not."""
    held = {
        block.buffer
        for block in kernel.blocks
        if Matmul.match(as_one_term(block).value, block.spatial)
    }
    for block in kernel.blocks:
        if block.reduce and not held.isdisjoint(read.buffer for read in block.reads):
            break
    else:
        return None
    size = {block.buffer: expected(product(block.buffer.shape)) for block in kernel.blocks}
    least = max(map(size.__getitem__, held)) * 3 // 4

    def meets_scores(block: Block, _: object = None) -> bool:
        touched = (block.buffer, *(read.buffer for read in block.reads))
        return not block.reduce or any(size.get(buffer, 0) >= least for buffer in touched)

    found = _passes(inline(kernel, lambda *_: True, through_data=True), is_plain)
    if found or all(map(meets_scores, kernel.blocks)):
        return found
    # What prepares the queries or the keys, as their norms do, runs first.
    return _passes(inline(kernel, meets_scores, through_data=True), is_plain)


def _passes(kernel: Kernel, is_plain: Callable[[Block], bool]) -> tuple[Block, ...] | None:
    name, found = Namer(buffer.name for buffer in kernel.buffers), list[Block]()
    pending = list(map(as_one_term, kernel.blocks))
    most = len(pending) + len(kernel.outputs) * (_MOST_PASSES - 1)
    while pending:
        nest = pending.pop(0)
        nest = replace(nest, value=transform(nest.value, _without_sinks))
        if Attention.match(nest) or (not looping(nest) and is_plain(nest)):
            found.append(nest)
        elif len(found) + len(pending) < most and (two := _outlined(nest, name)):
            pending[:0] = two
        else:
            return None
    matches = list(filter(None, map(Attention.match, found)))
    scores = (product(axis.extent for axis in (*match.scored, match.keys)) for match in matches)
    largest = max(map(expected, scores), default=0)
    workspace = (nest.buffer for nest in found if nest.buffer not in kernel.parameters)
    is_lean = all(4 * expected(product(buffer.shape)) <= largest for buffer in workspace)
    return tuple(found) if matches and is_lean else None


def _across(nest: Block, outer: Reduce) -> Reduce | None:
    """A pass over the other side of the scores that `outer` needs for each of its keys, as a
    softmax over the queries does. That is worth it only for scores of one matmul, with nothing as
    large held beside them. A backward pass would compute two matmuls again for each gradient.
    """
    around = nest.spatial + outer.axes
    bound = (axis for term in reductions(nest.value) for axis in term.axes)
    # A buffer for these keys would not cover a longer range of the same variable.
    if any(axis.var in dict(outer.axes) and axis not in outer.axes for axis in bound):
        return None
    body = Block(around, nest.target, outer.body)
    scores = [t for t in reductions(outer.body) if is_closed(t, body) and Matmul.match(t, around)]
    if len(scores) != 1 or scores[0] in looping(body):
        return None
    spanned = {axis.var for axis in used_by(scores[0], around)}
    if any(read.dtype.is_float and spanned <= read.leaves for read in loads(outer.body)):
        return None
    return next(iter(looping(body)), None)


def _outlined(nest: Block, name: Namer) -> tuple[Block, Block] | None:
    """A first nest for what keeps this one from a single pass, and the rest."""
    if not (found := looping(nest)):
        return None
    first = found[0]
    part: Term
    around = nest.spatial + first.axes
    inner = (term for term in reductions(first.body) if used_by(term, first.axes))
    if across := _across(nest, first):
        part, axes = across, used_by(across, around)
    elif not all(Matmul.match(term, around) for term in inner):
        part, axes = first.body, used_by(first.body, around)
    elif first.axes[1:]:
        # A reduction of all the scores takes each row first.
        part = replace(first, axes=first.axes[-1:])
        axes = used_by(part, nest.spatial + first.axes[:-1])
        by_rows = replace(first, axes=first.axes[:-1], body=part)
        nest = replace(nest, value=replace_terms(nest.value, {first: by_rows}))
    elif first is nest.value:
        return None
    else:
        part, axes = first, used_by(first, nest.spatial)
    buffer = Buffer(name("pass"), tuple(point_count(axis.extent) for axis in axes), part.dtype)
    # A reduction's variables are named by its height, which a nest's own axes must not share.
    names = {axis.var: var(f"{buffer.name}.{n}") for n, axis in enumerate(axes)}
    own = tuple(Axis(names[axis.var], axis.extent) for axis in axes)
    rest = replace_terms(nest.value, {part: buffer[tuple(names)]})
    earlier = Block(own, buffer[tuple(names.values())], substitute_term(part, names))
    return earlier, replace(nest, value=rest)


def _without_sinks(term: Term) -> Term:
    """A reduction over scores that a few other values are concatenated to, as one over the scores
    alone, combined with those values.
    """
    if not (isinstance(term, Reduce) and len(term.axes) == 1 and reductions(term.body)):
        return term
    ((key, extent),) = term.axes
    body = decided(term.body, term.axes)

    def part(start: Size, length: Size) -> Term:
        return decided(substitute_term(body, {key: start + key}), (Axis(key, length),))

    for left, right in filter(None, map(compared_sizes, walk(body))):
        cut = right - left + key
        if key in leaves(cut) or any(name.leaf.kind == "var" for name in leaves(cut)):
            continue
        for start, count, rest in ((cut, extent - cut, 0), (0, cut, cut)):
            is_inside = is_nonnegative(extent - count)
            if isinstance(count, int) and 0 < count <= _MOST_SINKS and is_inside:
                sinks = [decided(substitute_term(body, {key: start + n}), ()) for n in range(count)]
                if not any(key in each.leaves for each in reductions(part(start, count))):
                    main = replace(
                        term, axes=(Axis(key, extent - count),), body=part(rest, extent - count)
                    )
                    return reduce(
                        partial(apply, COMBINERS[term.combiner]), sinks, _without_sinks(main)
                    )
    return replace(term, body=body)
