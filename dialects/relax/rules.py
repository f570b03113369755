"""The type and index rules that operators share."""

from meshloom.core.dtypes import DType
from meshloom.core.sizes import Shape, Size, format_shape
from meshloom.dialects.relax.operator import expect
from meshloom.dialects.tir.terms import Buffer, Subscript


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank, result = max(map(len, shapes)), []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        distinct = set(sizes) - {1}
        expect(len(distinct) <= 1, f"cannot broadcast {' with '.join(map(format_shape, shapes))}")
        result.append(distinct.pop() if distinct else 1)
    return tuple(result)


def broadcast_index(shape: Shape, index: Shape) -> Shape:
    """Where an operand of this shape is read, for the result's element at `index`."""
    trailing = index[len(index) - len(shape) :]
    return tuple(0 if size == 1 else entry for size, entry in zip(shape, trailing, strict=True))


def common_dtype(*buffers: Buffer) -> DType:
    dtypes = list(dict.fromkeys(buffer.dtype for buffer in buffers))
    expect(len(dtypes) == 1, f"operands must have one type, not {' and '.join(map(str, dtypes))}")
    return dtypes[0]


def expect_float(*buffers: Buffer) -> DType:
    dtype = common_dtype(*buffers)
    expect(dtype.is_float, f"it needs a float type, not {dtype}")
    return dtype


def expect_index(buffer: Buffer) -> None:
    expect(buffer.dtype in (DType.I32, DType.I64), f"indices are i32 or i64, not {buffer.dtype}")


def dimension(buffer: Buffer, axis: int) -> int:
    """Counts a negative axis from the end."""
    rank = len(buffer.shape)
    expect(-rank <= axis < rank, f"there is no axis {axis} in {format_shape(buffer.shape)}")
    return axis % rank


def resized(shape: Shape, axis: int, size: Size) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def reindexed(index: Shape, axis: int, entry: Subscript) -> Subscript:
    return (*index[:axis], *entry, *index[axis + 1 :])
