"""Changing the types in which a kernel's tensors are stored, and not those that it computes in."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from meshloom.core.dtypes import DType
from meshloom.core.naming import Namer
from meshloom.dialects.tir.builder import axes_over
from meshloom.dialects.tir.kernel import Block, Kernel, map_blocks
from meshloom.dialects.tir.terms import Apply, Buffer, Load, Subscript, Term, cast, transform


def with_input(
    kernel: Kernel, position: int, buffers: Sequence[Buffer], element: Callable[[Subscript], Term]
) -> Kernel:
    """The kernel with `buffers` in place of one input, whose elements `element` computes."""
    old = kernel.inputs[position]

    def read(term: Term) -> Term:
        if isinstance(term, Load) and term.buffer is old:
            return cast(element(term.index), old.dtype)
        return term

    inputs = (*kernel.inputs[:position], *buffers, *kernel.inputs[position + 1 :])
    body = map_blocks(kernel.body, lambda block: block.map_terms(read))
    return Kernel(inputs, kernel.outputs, body, kernel.scratch)


def retyped(kernel: Kernel, inputs: Sequence[DType], outputs: Sequence[DType]) -> Kernel:
    """Inputs are converted as they are read, and outputs once they are complete."""
    for position, dtype in enumerate(inputs):
        new = replace(kernel.inputs[position], dtype=dtype)
        if new is not kernel.inputs[position]:
            kernel = with_input(kernel, position, [new], new.__getitem__)
    name = Namer(buffer.name for buffer in kernel.buffers)
    results, body, scratch = list(kernel.outputs), list(kernel.body), list(kernel.scratch)
    for position, (old, dtype) in enumerate(zip(kernel.outputs, outputs, strict=True)):
        if dtype is not old.dtype:
            results[position] = rounded = Buffer(name("rounded"), old.shape, dtype)
            axes, index = axes_over(old.shape)
            body.append(Block(axes, rounded[index], cast(old[index], dtype)))
            scratch.append(old)
    return Kernel(kernel.inputs, tuple(results), tuple(body), tuple(scratch))


def unrounded(kernel: Kernel) -> Kernel:
    """The kernel with f32 in place of its 16-bit outputs and scratch."""
    narrow = (b for b in (*kernel.outputs, *kernel.scratch) if b not in kernel.inputs)
    wide = {b: replace(b, dtype=DType.F32) for b in narrow if b.dtype.is_narrow}

    def read(term: Term) -> Term:
        if isinstance(term, Load) and term.buffer in wide:
            return cast(wide[term.buffer][term.index], term.dtype)
        return term

    def write(block: Block) -> Block:
        value = transform(block.value, read)
        index = tuple(transform(e, read) if isinstance(e, Term) else e for e in block.target.index)
        if block.buffer in wide:
            exact = value.args[0] if isinstance(value, Apply) and value.op == "cast" else value
            value = cast(exact, DType.F32)
        return replace(block, target=wide.get(block.buffer, block.buffer)[index], value=value)

    outputs, scratch = (
        tuple(wide.get(b, b) for b in side) for side in (kernel.outputs, kernel.scratch)
    )
    return Kernel(kernel.inputs, outputs, map_blocks(kernel.body, write), scratch)
