"""The steps of one worker's share of a call. They pass values to each other by buffers."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from xdsl.ir import SSAValue

from meshloom.core.sizes import Shape
from meshloom.dialects.ccl import CollectiveOp
from meshloom.dialects.tir.builder import axes_over
from meshloom.dialects.tir.kernel import Block, Kernel, Loop, Statement, blocks, buffers_used
from meshloom.dialects.tir.terms import Buffer, Term


class Compute(NamedTuple):
    """A kernel without a `name` is a part of the call's own, and takes its name."""

    kernel: Kernel
    name: str | None = None

    @staticmethod
    def of(name: str, target: Buffer, element: Callable[[Shape], Term]) -> "Compute":
        """The kernel that fills `target`, from the buffers that `element` reads."""
        axes, index = axes_over(target.shape)
        block = Block(axes, target[index], element(index)).simplified()
        inputs = tuple(dict.fromkeys(access.buffer for access in block.reads))
        return Compute(Kernel(inputs, (target,), (block,)), name)


class Communicate(NamedTuple):
    """`collective` makes the op from its operand."""

    source: Buffer
    target: Buffer
    collective: Callable[[SSAValue], CollectiveOp]


LocalStep: TypeAlias = Compute | Communicate


def _only(body: Iterable[Statement], needed: set[Buffer]) -> tuple[Statement, ...]:
    kept = (replace(s, body=_only(s.body, needed)) if isinstance(s, Loop) else s for s in body)
    return tuple(
        s
        for s in kept
        if (s.body if isinstance(s, Loop) else not isinstance(s, Block) or s.buffer in needed)
    )


def computing(
    outputs: Sequence[Buffer], body: tuple[Statement, ...], given: Sequence[Buffer] = ()
) -> Kernel:
    """The statements that the outputs depend on, if they are `given` some buffers."""
    body = _only(body, {block.buffer for block in blocks(body)}.difference(given))
    needed = set(outputs)
    while not needed.issuperset(used := buffers_used(_only(body, needed))):
        needed.update(used)
    written = {block.buffer for block in blocks(body)}
    draft = Kernel((), tuple(outputs), _only(body, needed))
    scratch = tuple(buffer for buffer in used if buffer in written and buffer not in draft.buffers)
    return replace(draft, inputs=tuple(b for b in used if b not in written), scratch=scratch)
