"""Operators that rearrange elements and compute nothing."""

from itertools import accumulate

from meshloom.core.bounds import is_nonnegative
from meshloom.core.precision import PrecisionClass
from meshloom.core.sizes import Shape, Size, common_factor, format_shape, product, total
from meshloom.dialects.relax.function import role_of
from meshloom.dialects.relax.operator import (
    ALWAYS,
    FOLLOW,
    NEVER,
    TensorOp,
    expect,
    operator,
)
from meshloom.dialects.relax.rules import (
    broadcast_index,
    broadcast_shapes,
    common_dtype,
    dimension,
    expect_index,
    reindexed,
    resized,
)
from meshloom.dialects.tir.builder import KernelBuilder, axes_over
from meshloom.dialects.tir.kernel import Block
from meshloom.dialects.tir.terms import Buffer, Term, is_less, select


def flat_index(shape: Shape, index: Shape) -> Size:
    return total(entry * product(shape[dim + 1 :]) for dim, entry in enumerate(index))


def _reshaped_index(source: Shape, target: Shape, index: Shape) -> Shape:
    """Pairs off runs of dimensions with equal products, so no index mixes more than it must."""
    if not source or 0 in source:
        return (0,) * len(source)
    ours, theirs = next(
        (
            (m, n)
            for m in range(1, len(source))
            for n in range(len(target) + 1)
            if product(source[:m]) == product(target[:n])
        ),
        (len(source), len(target)),
    )
    head = _by_digits(source[:ours], target[:theirs], index[:theirs])
    if head is None:
        flat = flat_index(target[:theirs], index[:theirs])
        quotients = [flat // product(source[dim + 1 : ours]) for dim in range(ours)]
        head = tuple(entry % source[dim] if dim else entry for dim, entry in enumerate(quotients))
    return (*head, *_reshaped_index(source[ours:], target[theirs:], index[theirs:]))


def _by_digits(source: Shape, target: Shape, index: Shape) -> Shape | None:
    """If both shapes only group one list of factors, each entry is a sum of the others' digits."""
    strides = [
        [product(shape[dim:]) for dim in range(len(shape) + 1)] for shape in (source, target)
    ]
    if any(a % b != 0 and b % a != 0 for a in strides[0] for b in strides[1]):
        return None

    def digit(dim: int, other: int) -> Size:
        (end, step), (their_end, their_step) = strides[0][dim:][:2], strides[1][other:][:2]
        low, high = step if step % their_step == 0 else their_step, common_factor(end, their_end)
        if low % high == 0:
            return 0
        quotient = index[other] // (low // their_step)
        return (quotient if high == their_end else quotient % (high // low)) * (low // step)

    return tuple(total(digit(d, other) for other in range(len(target))) for d in range(len(source)))


@operator(FOLLOW)
def reshape(k: KernelBuilder, x: Buffer, *, shape: Shape) -> Buffer:
    """The same elements, in row-major order."""
    expect(
        product(x.shape) == product(shape),
        f"{format_shape(x.shape)} and {format_shape(shape)} differ in their number of elements",
    )
    return k.compute(shape, lambda i: x[_reshaped_index(x.shape, shape, i)])


@operator(FOLLOW)
def transpose(k: KernelBuilder, x: Buffer, *, order: tuple[int, ...]) -> Buffer:
    """Dimension `d` of the result is dimension `order[d]` of the operand."""
    dims = list(range(len(x.shape)))
    expect(sorted(order) == dims, f"{list(order)} is not an order of {dims}")
    shape = tuple(x.shape[dim] for dim in order)
    return k.compute(shape, lambda i: x[tuple(i[order.index(dim)] for dim in dims)])


@operator(FOLLOW)
def broadcast(k: KernelBuilder, x: Buffer, *, shape: Shape) -> Buffer:
    """`x`, repeated along new leading dimensions and those of size 1."""
    fits = broadcast_shapes(x.shape, shape) == shape
    expect(fits, f"cannot broadcast {format_shape(x.shape)} to {format_shape(shape)}")
    return k.compute(shape, lambda i: x[broadcast_index(x.shape, i)])


@operator(FOLLOW)
def repeat(k: KernelBuilder, x: Buffer, *, axis: int, times: int) -> Buffer:
    """Each element `times` times in a row."""
    axis = dimension(x, axis)
    expect(times > 0, "times must be positive")
    shape = resized(x.shape, axis, x.shape[axis] * times)
    return k.compute(shape, lambda i: x[resized(i, axis, i[axis] // times)])


@operator(FOLLOW, "slice")
def slice_(
    k: KernelBuilder, x: Buffer, *, shape: Shape, axis: int, start: Size = 0, step: int = 1
) -> Buffer:
    """The elements `start + step * i` along `axis`, as many as the result type says."""
    axis = dimension(x, axis)
    same = len(shape) == len(x.shape) and resized(x.shape, axis, shape[axis]) == shape
    expect(same, f"{format_shape(shape)} is no slice of {format_shape(x.shape)} on axis {axis}")
    outside = any(
        is_nonnegative(-1 - end) or is_nonnegative(end - x.shape[axis])
        for end in (start, start + step * (shape[axis] - 1))
    )
    expect(shape[axis] == 0 or not outside, f"it reaches outside the {x.shape[axis]} elements")
    return k.compute(shape, lambda i: x[resized(i, axis, start + step * i[axis])])


@operator(FOLLOW)
def concat(k: KernelBuilder, *parts: Buffer, axis: int) -> Buffer:
    """The parts, one after another along `axis`."""
    expect(parts, "it needs an operand")
    common_dtype(*parts)
    axis = dimension(parts[0], axis)
    agree = len({(len(part.shape), resized(part.shape, axis, 0)) for part in parts}) == 1
    expect(agree, f"the operands may differ only on axis {axis}")
    starts: list[Size] = [0, *accumulate(part.shape[axis] for part in parts)]

    def element(i: Shape) -> Term:
        pieces = [x[resized(i, axis, i[axis] - at)] for x, at in zip(parts, starts, strict=False)]
        result: Term = pieces[-1]
        for n in reversed(range(len(parts) - 1)):
            result = select(is_less(i[axis], starts[n + 1]), pieces[n], result)
        return result

    return k.compute(resized(parts[0].shape, axis, starts[-1]), element)


def _lookup_class(op: TensorOp) -> PrecisionClass:
    """An embedding table is stored in 16 bits, like the matmul weight that it may be tied to."""
    return ALWAYS if role_of(op.inputs[0]) == "weight" else FOLLOW


@operator(_lookup_class)
def take(k: KernelBuilder, table: Buffer, indices: Buffer, *, axis: int = 0) -> Buffer:
    """Looks up `indices` along `axis`; their dimensions take its place."""
    expect_index(indices)
    axis = dimension(table, axis)
    end = axis + len(indices.shape)
    shape = (*table.shape[:axis], *indices.shape, *table.shape[axis + 1 :])
    return k.compute(shape, lambda i: table[(*i[:axis], indices[i[axis:end]], *i[end:])])


@operator(FOLLOW)
def take_along(k: KernelBuilder, x: Buffer, indices: Buffer, *, axis: int) -> Buffer:
    """Each row along `axis` is looked up with its own row of `indices`."""
    expect_index(indices)
    axis = dimension(x, axis)
    agree = len({(len(b.shape), resized(b.shape, axis, 0)) for b in (x, indices)}) == 1
    expect(agree, f"the operands may differ only on axis {axis}")
    return k.compute(indices.shape, lambda i: x[reindexed(i, axis, (indices[i],))])


@operator(NEVER, in_place=True)
def update(
    k: KernelBuilder,
    state: Buffer,
    indices: Buffer,
    values: Buffer,
    rows: Buffer | None = None,
    *,
    axis: int,
) -> Buffer:
    """Overwrites, in place, the slices of `state` that `indices` name along `axis`.

    With `rows`, `values[b]` goes into `state[rows[b]]`, at `indices[b]`.
    """
    expect_index(indices)
    common_dtype(state, values)
    axis, batch = dimension(state, axis), rows.shape if rows else ()
    if rows:
        expect_index(rows)
        expect(len(batch) == 1 and axis > 0, "the rows have rank 1, and the axis is not theirs")
    fits = indices.shape and indices.shape[:-1] == batch
    expect(fits, "each row has its own indices" if rows else "the indices have rank 1")
    wanted = (*batch, *resized(state.shape, axis, indices.shape[-1])[len(batch) :])
    expect(values.shape == wanted, f"the values must have the shape {format_shape(wanted)}")
    axes, i = axes_over(values.shape)
    place = reindexed(i, axis, (indices[(*i[: len(batch)], i[axis])],))
    k.add(Block(axes, state[(rows[i[0]], *place[1:]) if rows else place], values[i]))
    return state


@operator(NEVER, in_place=True)
def assign(k: KernelBuilder, state: Buffer, values: Buffer) -> Buffer:
    """Overwrites all of `state`, in place."""
    expect(values.spec == state.spec, f"the values must be <{state.spec}>")
    axes, i = axes_over(values.shape)
    k.add(Block(axes, state[i], values[i]))
    return state
