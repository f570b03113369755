"""Reading a part of a tensor. An index outside its dimension is an error when the program runs."""

from collections.abc import Sequence

from meshloom.core.bounds import is_nonnegative
from meshloom.core.sizes import Size, maximum, minimum, product
from meshloom.frontends.composites.shapes import moved
from meshloom.frontends.graph import Operand, Value


def from_front(x: Value, axis: int, index: Size) -> Size:
    """Counts a negative index from the end."""
    return index + x.shape[axis] if x.graph.assumptions.is_negative(index) else index


def all_from_front(x: Value, axis: int, indices: Value) -> Value:
    """One that is outside either way is left as it is, so that the error names it."""
    wrapped = indices + x.shape[axis]
    return wrapped.where((indices < 0) & (wrapped >= 0), indices)


def piece(x: Value, axis: int, start: Size, length: Size) -> Value:
    """A slice that every call must have room for."""
    x.graph.assumptions.require(start)
    x.graph.assumptions.require(x.shape[axis] - start - length)
    return x.slice(axis, start, length)


def checked(indices: Value, length: Size) -> Value:
    """The same indices. Looking them up in their own range has them checked."""
    return indices.graph.emit("take", indices.graph.positions((length,), 0), indices)


def merged(x: Value, axis: int, indices: Sequence[Value]) -> tuple[Value, Value]:
    """`x` with the dimensions from `axis` on that `indices` name as one, and the index into it."""
    if len(indices) == 1:
        return x, indices[0]
    end = axis + len(indices)
    flat = checked(indices[0], x.shape[axis])
    for size, index in zip(x.shape[axis + 1 : end], indices[1:], strict=True):
        flat = flat * size + checked(index, size)
    return x.reshape((*x.shape[:axis], product(x.shape[axis:end]), *x.shape[end:])), flat


def _is_grid(x: Value, axis: int, rows: Sequence[Value], columns: Value) -> bool:
    """Whether the indices name columns and rows apart, and no fewer rows than `x` has, as in
    upsampling. Each row is then gathered once, and copied whole from there.
    """
    if not (columns.rank and set(columns.shape[:-1]) <= {1}):
        return False
    if not all(each.rank > 1 and each.shape[-1] == 1 for each in rows):
        return False
    shape = x.graph.common_shape(*(each.shape for each in rows))
    held = product(x.shape[axis : axis + len(rows)])
    return len(shape) >= columns.rank and is_nonnegative(product(shape) - held)


def take_jointly(x: Value, axis: int, indices: Sequence[Value]) -> Value:
    """Looks up the dimensions from `axis` on, one for each of `indices`, which broadcast."""
    *others, last = indices
    if others and _is_grid(x, axis, others, last):
        columns = x.graph.emit("take", x, last.flatten(), axis=axis + len(others))
        return take_jointly(columns, axis, [each.reshape(each.shape[:-1]) for each in others])
    return x.graph.emit("take", *merged(x, axis, indices), axis=axis)


def cropped(x: Value, like: Value, but: int | None = None) -> Value:
    """The leading elements of `x`, as many as `like` has in each dimension but one."""
    for axis in (each for each in range(x.rank) if each != but):
        x = piece(x, axis, 0, like.shape[axis])
    return x


def gather(x: Value, axis: int, indices: Value) -> Value:
    """Each row along `axis` is looked up with its own row of `indices`, which may have fewer."""
    return x.graph.emit("take_along", cropped(x, indices, but=axis), indices, axis=axis)


def one_hot(x: Value, classes: Size) -> Value:
    """Booleans, with a last dimension of `classes`."""
    return checked(x, classes).reshape((*x.shape, 1)).equals(x.graph.positions((classes,), 0))


def triangle(x: Value, diagonal: Operand, upper: bool) -> Value:
    """Zero on the other side of a diagonal of the last two dimensions."""
    rows, columns = (x.graph.positions(x.shape, axis) for axis in (-2, -1))
    edge = rows if diagonal == 0 else rows + diagonal
    return x.where(edge <= columns if upper else columns <= edge, 0)


def diagonal(x: Value, offset: int = 0) -> Value:
    """The last two dimensions become one."""
    rows, columns = x.shape[-2:]
    top, left = max(-offset, 0), max(offset, 0)
    length = x.graph.assumptions.simplify(maximum(minimum(rows - top, columns - left), 0))
    steps = x.graph.positions((length,), 0)
    flat, places = x.reshape((*x.shape[:-2], rows * columns)), steps * (columns + 1)
    return x.graph.emit("take", flat, places + (top * columns + left), axis=x.rank - 2)


def windows(x: Value, axis: int, count: Size, length: Size, step: Size) -> Value:
    """`count` runs along `axis`, `step` apart. Their elements lie along a new last dimension."""
    starts, taps = (x.graph.positions((count, length), dim) for dim in (0, 1))
    taken = x.graph.emit("take", x, starts * step + taps, axis=axis)
    return moved(taken, axis + 1, x.rank)
