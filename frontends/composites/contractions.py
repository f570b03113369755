"""Matmuls, convolution and attention."""

from collections.abc import Sequence

from meshloom.core.sizes import Shape, Size
from meshloom.frontends.graph import Value


def matmul(a: Value, b: Value) -> Value:
    """A vector is a row on the left and a column on the right. Leading dimensions broadcast."""
    left = a.reshape((1, *a.shape)) if a.rank == 1 else a
    right = b.reshape((*b.shape, 1)) if b.rank == 1 else b
    batch = a.graph.common_shape(left.shape[:-2], right.shape[:-2])
    left = left.aligned((*batch, left.shape[-2], right.shape[-2]))
    right = right.aligned((*batch, *right.shape[-2:]))
    product = a.graph.emit("matmul", left, right)
    *batch_sizes, rows, columns = product.shape
    return product.reshape((*batch_sizes, *[rows] * (a.rank > 1), *[columns] * (b.rank > 1)))


def linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    """`x` by the transpose of `weight`."""
    if weight.rank == 1:
        product = matmul(x, weight)
    else:
        product = x.graph.emit("linear", x.fit((*x.shape[:-1], weight.shape[1])), weight)
    return product if bias is None else product + bias


def add_product(product: Value, addend: Value, alpha: float = 1, beta: float = 1) -> Value:
    """`alpha * product + beta * addend`. With a beta of zero, not even a NaN of `addend` shows."""

    def scaled(value: Value, factor: float) -> Value:
        return value if alpha == beta == 1 else product.wide.like(value) * factor

    result = scaled(product, alpha)
    return result if beta == 0 else result + scaled(addend, beta)


def convolution(
    x: Value,
    weight: Value,
    bias: Value | None,
    lengths: Shape,
    *,
    strides: Sequence[int],
    padding: Sequence[Size],
    dilation: Sequence[int],
    groups: int = 1,
    transposed: bool = False,
) -> Value:
    """`[batch, in, ...]` to `[batch, out, *lengths]`. `padding` counts the zeros in front."""
    channels = weight.shape[0], weight.shape[1] * groups
    reads, gives = channels if transposed else channels[::-1]
    for length in lengths:
        x.graph.assumptions.require(length - 1)
    result = x.graph.emit(
        "convolution",
        x.fit((x.shape[0], reads, *x.shape[2:])),
        weight,
        shape=(x.shape[0], gives, *lengths),
        strides=tuple(strides),
        padding=tuple(padding),
        dilation=tuple(dilation),
        groups=groups,
        transposed=transposed,
    )
    return result if bias is None else result + bias.reshape(bias.shape + (1,) * len(lengths))


def attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    scale: float,
    causal: bool = False,
    seed: Value | None = None,
    dropout: float = 0.0,
) -> Value:
    """On `[..., heads, tokens, width]`. Key and value may have fewer heads; the rest broadcasts.

    With a `seed`, the weights get `dropout`.
    """
    key = key.fit((*key.shape[:-1], query.shape[-1]))
    value = value.fit((*value.shape[:-2], key.shape[-2], value.shape[-1]))
    graph, given = query.graph, (query, key, value)
    batch = graph.common_shape(*(x.shape[:-3] for x in given))
    counts = [x.shape[-3] if x.rank > 2 else 1 for x in given]
    (heads,) = graph.common_shape(*((count,) for count in counts))

    def with_heads(x: Value, count: Size) -> Value:
        if x.rank > 2 and x.shape[-3] not in (1, count):
            x = graph.emit("repeat", x, axis=x.rank - 3, times=count // x.shape[-3])
        return x.broadcast((*batch, count, *x.shape[-2:]))

    shared = counts[1] if counts[1] == counts[2] else heads
    operands = [with_heads(query, heads), with_heads(key, shared), with_heads(value, shared)]
    masks = [] if mask is None else [mask.aligned((*operands[0].shape[:-1], key.shape[-2]))]
    options = {"scale": float(scale), "causal": causal}
    if seed is None:
        result = graph.emit("attention", *operands, *masks, **options)
    else:
        result = graph.emit(
            "dropout_attention", *operands, seed, *masks, dropout=dropout, **options
        )
    return result.reshape(result.shape[-max(x.rank for x in given) :])
