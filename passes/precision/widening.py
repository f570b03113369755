"""Kernels that read a quantised weight, and decode each element where they use it."""

from dataclasses import replace
from functools import lru_cache

from meshloom.core.dtypes import DType
from meshloom.core.naming import Namer
from meshloom.core.quantization import Format, WeightEncoding
from meshloom.core.sizes import Size
from meshloom.dialects.tir.kernel import Block, Kernel
from meshloom.dialects.tir.terms import Buffer, Subscript, Term, apply, bitcast, cast
from meshloom.passes.precision.retyping import with_input

_AS_F16: dict[Format, tuple[int, int, float]] = {
    "fp8": (1 << 7, ~0x4000, 2.0**8),
    "fp4": (1 << 9, ~0x7000, 2.0**14),
}
"""A small float is an f16 whose exponent lacks its top bits, and so has too small a bias. For each
format: the shift that puts it there, the mask for the copies of its sign, and the factor it lacks.
"""


def _value(byte: Term, format: Format) -> Term:
    """Exact in f16 and in bf16."""
    if format not in _AS_F16:
        return byte
    shift, mask, _ = _AS_F16[format]
    return bitcast(apply("and", cast(byte, DType.I16) * shift, mask), DType.F16)


@lru_cache(maxsize=1 << 12)
def widening(kernel: Kernel, position: int, encoding: WeightEncoding) -> Kernel:
    """The kernel with the encoding's parts, and then any groups, in place of one input.

    A scale that holds for a whole sum multiplies the sum, and not each term.
    """
    weight, name = kernel.inputs[position], Namer(buffer.name for buffer in kernel.buffers)
    counts = tuple(size // n for size, n in zip(weight.shape, encoding.block, strict=True))
    parts = {
        part: Buffer(name(part), weight.shape if part == "values" else counts, dtype)
        for part, dtype in encoding.parts.items()
    }
    groups = Buffer(name("groups"), (weight.shape[encoding.grouped],), DType.I32)
    inputs = [*parts.values(), *[groups] * encoding.reordered]

    def block_of(index: Subscript) -> Subscript:
        def along(dim: int, at: Size | Term) -> Size | Term:
            if counts[dim] == 1:
                return 0
            if encoding.reordered and dim == encoding.grouped:
                return groups[at]
            return at if isinstance(at, Term) else at // encoding.block[dim]

        return tuple(along(*each) for each in enumerate(index))

    def level(index: Subscript) -> Term:
        found = _value(parts["values"][index], encoding.format)
        if not encoding.zero_points:
            return found
        return cast(found, DType.F32) - cast(parts["zeros"][block_of(index)], DType.F32)

    def scale(index: Subscript) -> Term:
        found = cast(parts["scales"][block_of(index)], DType.F32)
        return found * _AS_F16[encoding.format][2] if encoding.format in _AS_F16 else found

    ((block, read),) = ((b, r) for b in kernel.blocks for r in b.reads if r.buffer is weight)
    factor = scale(read.index)
    if not block.reduce or not factor.leaves.isdisjoint(axis.var for axis in block.reduce):
        return with_input(kernel, position, inputs, lambda i: cast(level(i), DType.F32) * scale(i))
    sums = replace(block.buffer, name=name("sums"))[block.target.index]
    at = kernel.body.index(block)
    split = replace(block, target=sums), Block(block.spatial, block.target, sums * factor)
    body = (*kernel.body[:at], *split, *kernel.body[at + 1 :])
    kernel = replace(kernel, body=body, scratch=(sums.buffer, *kernel.scratch))
    return with_input(kernel, position, inputs, level)
