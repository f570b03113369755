"""Ops that rearrange, repeat or join whole tensors."""

from collections.abc import Sequence

from meshloom.core.dtypes import DType
from meshloom.core.sizes import Size
from meshloom.dialects.relax.rules import resized
from meshloom.frontends.composites import shapes
from meshloom.frontends.graph import Value
from meshloom.frontends.pytorch.table import Call, axis_of, rule


@rule(
    *("view.default", "view_copy.default", "_unsafe_view", "view_as", "reshape", "reshape_as"),
    *("flatten", "unflatten", "ravel", "unsqueeze"),
    ignores=["size", "sizes", "shape", "other", "dim", "start_dim", "end_dim"],
)
def reshape(call: Call, x: Value) -> Value:
    return x.reshape(call.shape)


@rule("squeeze")
def squeeze(call: Call, x: Value, dim: int | Sequence[int] | None = None) -> Value:
    """A dynamic size that was kept must never be 1, for the result would then lose it."""
    dims = range(x.rank) if dim is None else [dim] if isinstance(dim, int) else dim
    assumptions = call.graph.assumptions
    for size in (x.shape[each] for each in dims if x.rank):
        if assumptions.example(size) > 1:
            assumptions.require(size - 2)
    return x.reshape(call.shape)


@rule("expand", "expand_as", "broadcast_to", ignores=["size", "other", "implicit"])
def expand(call: Call, x: Value) -> Value:
    return x.broadcast(call.shape)


@rule("permute", "permute_copy")
def permute(call: Call, x: Value, dim: Sequence[int]) -> Value:
    return x.transpose([axis_of(x, each) for each in dim])


@rule("transpose", "swapdims", "mT")
def transpose(call: Call, x: Value, dim0: int = -2, dim1: int = -1) -> Value:
    first, second = axis_of(x, dim0), axis_of(x, dim1)
    return x.transpose([{first: second, second: first}.get(d, d) for d in range(x.rank)])


@rule("t", "numpy_T")
def reverse_dimensions(call: Call, x: Value) -> Value:
    return x.transpose(range(x.rank)[::-1])


@rule("flip")
def flip(call: Call, x: Value, dim: Sequence[int]) -> Value:
    for axis in (axis_of(x, each) for each in dim if x.rank):
        x = shapes.flip(x, axis)
    return x


@rule("roll")
def roll(call: Call, x: Value, shifts: Sequence[Size], dim: Sequence[int]) -> Value:
    """Without dimensions, it rolls the flattened tensor."""
    x = x if dim and x.rank else x.flatten()
    for shift, axis in zip(shifts, (axis_of(x, each) for each in dim or [0]), strict=True):
        x = shapes.roll(x, axis, shift)
    return x.reshape(call.shape)


@rule("cat", "concat", "concatenate")
def concat(call: Call, tensors: Sequence[Value], dim: int) -> Value:
    """PyTorch passes over an operand of shape `[0]`, whatever the others' rank."""
    axis = dim % len(call.shape)
    parts = [
        call.typed(x).fit(resized(call.shape, axis, x.shape[axis]))
        for x in tensors
        if x.rank == len(call.shape)
    ]
    return shapes.concat(parts, axis)


@rule("diff")
def differences(
    call: Call, x: Value, n: int, dim: int, prepend: Value | None, append: Value | None
) -> Value:
    axis = axis_of(x, dim)
    if n == 0 or call.shape[axis] == 0:
        return call.typed(x).slice(axis, 0, call.shape[axis])
    x = concat(call, [each for each in (prepend, x, append) if each is not None], axis)
    for left in reversed(range(n)):
        later, earlier = (x.slice(axis, start, call.shape[axis] + left) for start in (1, 0))
        x = ~later.equals(earlier) if x.dtype is DType.BOOL else later - earlier
    return x


@rule("stack")
def stack(call: Call, tensors: Sequence[Value], dim: int) -> Value:
    shape = resized(call.shape, dim % len(call.shape), 1)
    return concat(call, [x.reshape(shape) for x in tensors], dim)


@rule("repeat")
def tile(call: Call, x: Value, repeats: Sequence[Size]) -> Value:
    return shapes.tile(x, repeats)


@rule("repeat_interleave.self_int", ignores=["output_size"])
def repeat(call: Call, x: Value, repeats: Size, dim: int | None) -> Value:
    if dim is None or x.rank == 0:
        x, dim = x.flatten(), 0
    return shapes.repeat(x, axis_of(x, dim), repeats)
