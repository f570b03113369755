"""An op's backward pass as a few small kernels.

Each has one result, so that it is sharded and fused as freely as an operator of the forward pass.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from meshloom.core.bounds import Ranges
from meshloom.core.sizes import leaves
from meshloom.dialects.tir.builder import KernelBuilder, axes_over
from meshloom.dialects.tir.kernel import Block, Kernel, Loop, Statement, blocks, buffers_used
from meshloom.dialects.tir.terms import Buffer, Load, Term, cast, const, sizes_in


class Backward(NamedTuple):
    """`given` stand for the op's operands, its results, and the cotangents of those that have one.

    A step reads those, and the results of earlier steps. `gradients` has an entry for each operand.
    """

    given: tuple[Buffer, ...]
    steps: tuple[Kernel, ...]
    gradients: tuple[Buffer | None, ...]


def combining_store(target: Load, value: Term, axes: Ranges) -> Statement:
    """Adds the value at each point to the target. Points that may collide take turns, in order."""
    names = {axis.var for axis in axes}
    alone = [e for e in sizes_in(target.index) if len(leaves(e) & names) == 1]
    apart = tuple(
        axis
        for axis in axes
        if any(
            axis.var not in leaves(e - axis.var) & leaves(e + axis.var)
            for e in alone
            if axis.var in leaves(e)
        )
    )
    summed = tuple(axis for axis in axes if axis.var not in target.leaves)
    turns = tuple(axis for axis in axes if axis not in apart + summed)
    block = Block(apart, target, value, summed, "sum", accumulate=True)
    return Loop(turns, (block,)) if turns else block


class GradientBuilder(KernelBuilder):
    """Writes the backward pass of one op. Each buffer becomes the result of a step, unless it is
    `private`: then every step that reads it computes it for itself.
    """

    def __init__(self, forward: Kernel, seeded: Sequence[bool]) -> None:
        super().__init__(forward.buffers)
        results = (b for b, has_one in zip(forward.outputs, seeded, strict=True) if has_one)
        self.cotangents = {b: self.buffer(b.shape, b.dtype, f"d_{b.name}") for b in results}
        self.inputs = (*forward.inputs, *forward.outputs, *self.cotangents.values())
        self.private: set[Buffer] = set()

    def append(self, statement: Statement) -> None:
        self._body.append(statement)

    def zeros(self, like: Buffer, name: str) -> Buffer:
        """In the wide type, for combining stores."""
        return self.compute(like.shape, lambda _: const(0, like.dtype.wide), name)

    def whole(self, write: Callable[[], Buffer]) -> Buffer:
        """What `write` gives, as one step."""
        start = len(self._body)
        result = write()
        self.private |= {block.buffer for block in blocks(tuple(self._body[start:]))} - {result}
        return result

    def rounded(self, wide: Buffer, like: Buffer) -> Buffer:
        """In the type of `like`, as part of the same step."""
        if wide.dtype is like.dtype:
            return wide
        self.private.update({wide} - set(self.inputs))
        return self.compute(like.shape, lambda i: cast(wide[i], like.dtype), f"d_{like.name}")

    def gradient(self, like: Buffer, element: Callable[..., Term]) -> Buffer:
        """Computes each element, in the type of `like`. A copy of a whole buffer is that buffer."""
        index = axes_over(like.shape)[1]
        value = cast(element(index), like.dtype)
        if isinstance(value, Load) and value.index == index and value.buffer.spec == like.spec:
            return value.buffer
        return self.compute(like.shape, lambda _: value, f"d_{like.name}")

    def backward(self, gradients: Sequence[Buffer | None]) -> Backward:
        kernel = self.finish(*dict.fromkeys(filter(None, gradients)))
        private = self.private.difference(gradients)
        results = dict.fromkeys(
            b.buffer for b in reversed(kernel.blocks) if b.buffer not in private
        )
        steps = tuple(step_for(kernel, result, private) for result in reversed(results))
        return Backward(self.inputs, steps, tuple(gradients))


def step_for(kernel: Kernel, result: Buffer, private: set[Buffer]) -> Kernel:
    own, kept = {result}, list[Statement]()
    for statement in reversed(kernel.body):
        if any(block.buffer in own for block in blocks((statement,))):
            own |= private.intersection(buffers_used((statement,)))
            kept.insert(0, statement)
    used = buffers_used(tuple(kept))
    inputs = tuple(buffer for buffer in used if buffer not in own)
    return Kernel(inputs, (result,), tuple(kept), tuple(b for b in used if b in own - {result}))
