"""The gradient of a kernel whose blocks each define one buffer.

The blocks are visited last to first. The chain rule gives each load a cotangent, and an element's
gradient is the sum of those over the points that read it.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial, reduce
from typing import Literal, TypeAlias

from meshloom.core.bounds import typical
from meshloom.core.dtypes import DType
from meshloom.core.sizes import Expr, Shape, Size, product
from meshloom.dialects.relax.structural import flat_index
from meshloom.dialects.tir.builder import axes_over
from meshloom.dialects.tir.kernel import Block, Kernel
from meshloom.dialects.tir.terms import (
    Apply,
    Buffer,
    Const,
    Load,
    Term,
    apply,
    cast,
    const,
    identity,
    index_value,
    replace_terms,
    select,
    substitute_term,
    unwidened,
    widen,
)
from meshloom.passes.analysis.masks import decided
from meshloom.passes.autodiff.chain_rule import only_where, pull_back, scaled
from meshloom.passes.autodiff.inversion import readers
from meshloom.passes.autodiff.steps import Backward, GradientBuilder, combining_store
from meshloom.passes.fusion.inlining import inline_pointwise

Ties: TypeAlias = Literal["shared", "first"]
"""Which of several equal extremes get the gradient of a `max` or a `min`."""

_Part: TypeAlias = Buffer | Callable[[Shape], Term]

_MOST_WASTE = 8
"""A sum for each element may do this many times the work of a combining store."""


def defines_each_buffer(kernel: Kernel) -> bool:
    written = [block.buffer for block in kernel.blocks]
    is_once = len(set(written)) == len(written) and all(b.defines_buffer for b in kernel.blocks)
    return kernel.is_flat and is_once and not kernel.is_in_place


def varying_buffers(kernel: Kernel, inputs: Collection[Buffer]) -> set[Buffer]:
    """These inputs, and the floats that are computed from them."""
    found, count = set(inputs), -1
    while count < (count := len(found)):
        for block in kernel.blocks:
            if block.buffer.dtype.is_float and any(a.buffer in found for a in block.reads):
                found.add(block.buffer)
    return found


def summand_cotangents(block: Block, g: Term) -> list[tuple[Term, Term]]:
    """The factors of a sum of products get plain products, so a matmul's gradients are matmuls,
    in the same 16-bit type.
    """
    value = block.value
    if not (block.reduce and isinstance(value, Apply) and value.op == "mul"):
        return [(value, g)]
    left, right = map(widen, value.args)
    if (dtype := unwidened(left).dtype) is unwidened(right).dtype:
        g = widen(cast(g, dtype))
    return [(value.args[0], g * right), (value.args[1], g * left)]


def _over_row(k: GradientBuilder, block: Block, combiner: str, value: Term, name: str) -> Load:
    """Another reduction over the block's axes."""
    element = k.buffer(block.buffer.shape, value.dtype, name)[block.target.index]
    k.add(Block(block.spatial, element, value, block.reduce, combiner))
    return element


def _of_product(k: GradientBuilder, block: Block, g: Term) -> Term:
    """The product of the others, without a division by zero."""
    value = widen(block.value)
    is_zero = apply("eq", value, 0)
    factor = select(is_zero, const(1, value.dtype), value)
    zeros = _over_row(k, block, "sum", cast(is_zero, DType.I64), "zeros")
    others = _over_row(k, block, "prod", factor, "nonzero") / factor
    return only_where(apply("eq", zeros, cast(is_zero, DType.I64)), scaled(g, others))


def _of_extreme(k: GradientBuilder, block: Block, g: Term, ties: Ties) -> Term:
    value = widen(block.value)
    is_extreme = apply("or", apply("eq", value, widen(block.target)), apply("ne", value, value))
    match block.value:
        case Apply(_, "select", (is_inside, _, Const() as padding)) if block.combiner:
            if padding is identity(block.combiner, padding.dtype):
                is_extreme = apply("and", is_extreme, is_inside)
    if ties == "shared":
        count = _over_row(k, block, "sum", cast(is_extreme, g.dtype), "ties")
        return only_where(is_extreme, scaled(g, count, "div"))
    names, extents = zip(*block.reduce, strict=True)
    place = cast(index_value(flat_index(extents, names)), DType.I32)
    candidate = select(is_extreme, place, identity("min", DType.I32))
    return only_where(apply("eq", place, _over_row(k, block, "min", candidate, "first")), g)


def _seeds(k: GradientBuilder, block: Block, g: Term, ties: Ties) -> list[tuple[Term, Term]]:
    if not block.reduce or block.combiner == "sum":
        return summand_cotangents(block, g)
    is_product = block.combiner == "prod"
    return [
        (block.value, _of_product(k, block, g) if is_product else _of_extreme(k, block, g, ties))
    ]


def _part(k: GradientBuilder, block: Block, read: Load, cotangent: Term, seed: Load) -> _Part:
    """What one load adds to its buffer's gradient. Outside the block's spatial axes, and where a
    condition fails, `seed` is zero, and with it the cotangent.
    """
    buffer, found = read.buffer, readers(block, read)
    extents, name = tuple(axis.extent for axis in found.free), f"d_{buffer.name}"
    stores = typical(product(buffer.shape) + product(axis.extent for axis in block.axes))
    if typical(product(buffer.shape + extents)) > _MOST_WASTE * stores:
        sums = k.zeros(buffer, name)
        k.append(combining_store(sums[read.index], cotangent, block.axes))
        return sums
    value = substitute_term(cotangent, found.point)
    if found.conditions:
        moved = substitute_term(seed, found.point)
        holds = reduce(partial(apply, "and"), found.conditions)
        value = replace_terms(value, {moved: only_where(holds, moved)})

    def element(i: Shape, r: Shape = ()) -> Term:
        pairs = zip((*found.element, *(axis.var for axis in found.free)), i + r, strict=True)
        names: dict[Expr, Size] = {old: new for old, new in pairs if isinstance(old, Expr)}
        ranges = axes_over(buffer.shape)[0] + axes_over(extents, "r")[0]
        return decided(substitute_term(value, names), ranges)

    if all(extent == 1 for extent in extents):
        return lambda i: element(i, (0,) * len(extents))
    return k.reduce("sum", buffer.shape, extents, element, name)


def _total(k: GradientBuilder, parts: Sequence[_Part], like: Buffer) -> Buffer:
    if len(parts) == 1 and isinstance(parts[0], Buffer):
        return k.rounded(parts[0], like)

    def element(i: Shape) -> Term:
        terms = (widen(part[i]) if isinstance(part, Buffer) else part(i) for part in parts)
        return reduce(partial(apply, "add"), terms)

    return k.gradient(like, element)


def _cotangent(k: GradientBuilder, parts: Sequence[_Part], buffer: Buffer) -> Buffer:
    """Of a buffer that the kernel writes: in the wide type, unless it only widens another."""
    (first, *others), index = parts, axes_over(buffer.shape)[1]
    only = first[index] if isinstance(first, Buffer) else unwidened(first(index))
    is_copy = isinstance(only, Load) and (only.index, only.buffer.shape) == (index, buffer.shape)
    if isinstance(only, Load) and is_copy and not others:
        return only.buffer
    return _total(k, parts, Buffer(buffer.name, buffer.shape, buffer.dtype.wide))


def flat_backward(
    kernel: Kernel, wanted: Sequence[bool], seeded: Sequence[bool], ties: Ties = "shared"
) -> Backward:
    """`wanted` says which operands need a gradient, and `seeded` which results have a cotangent."""
    kernel = inline_pointwise(kernel)
    k = GradientBuilder(kernel, seeded)
    inputs = [buffer for buffer, is_wanted in zip(kernel.inputs, wanted, strict=True) if is_wanted]
    varying = varying_buffers(kernel, inputs)
    parts: dict[Buffer, list[_Part]] = defaultdict(list, {b: [g] for b, g in k.cotangents.items()})
    for block in kernel.blocks:
        if block.buffer in kernel.scratch:
            k.add(block)
    for block in reversed(kernel.blocks):
        if not parts[block.buffer] or block.buffer not in varying:
            continue
        seed = _cotangent(k, parts[block.buffer], block.buffer)[block.target.index]
        # Reading a result, such as that of `exp`, spares computing it again.
        is_result = isinstance(block.value, Apply) and not block.reduce
        known: dict[Term, Term] = {block.value: block.target} if is_result else {}
        for read, cotangent in pull_back(_seeds(k, block, widen(seed), ties), varying).items():
            parts[read.buffer].append(_part(k, block, read, replace_terms(cotangent, known), seed))
    return k.backward([_total(k, parts[b], b) if parts[b] else None for b in kernel.inputs])
