"""The gradient of a kernel that has loops, or that overwrites its buffers.

One kernel runs the forward pass again, and keeps on a tape each value that a derivative needs and
that may be overwritten. Then it runs the statements backwards, with a gradient for each buffer.
"""

from collections.abc import Sequence
from dataclasses import replace

from meshloom.core.bounds import Axis, Ranges, is_nonnegative, point_count
from meshloom.core.errors import CompileError
from meshloom.core.sizes import Expr, Size, has_variables, substitute, var
from meshloom.dialects.tir.kernel import (
    Block,
    Kernel,
    Loop,
    Statement,
    blocks,
    buffers_used,
    map_blocks,
)
from meshloom.dialects.tir.terms import (
    COMBINERS,
    Buffer,
    Load,
    Term,
    apply,
    const,
    identity,
    replace_terms,
    widen,
)
from meshloom.passes.analysis.structure import used_by
from meshloom.passes.autodiff.chain_rule import pull_back
from meshloom.passes.autodiff.flat_kernels import summand_cotangents, varying_buffers
from meshloom.passes.autodiff.steps import Backward, GradientBuilder, combining_store

_Body = tuple[Statement, ...]


def _pairwise(block: Block) -> _Body:
    """A reduction that is not a sum, as a loop that combines two values at a time."""
    assert block.combiner
    step = apply(COMBINERS[block.combiner], block.target, block.value)
    start = Block(block.spatial, block.target, identity(block.combiner, block.value.dtype))
    each = Block(block.spatial, block.target, step)
    return (
        *[start] * (not block.accumulate),
        Loop(block.reduce, (each,)) if block.reduce else each,
    )


def _longest(extent: Size, around: Ranges) -> Size:
    """An extent may follow the loops around it, but a tape has one shape."""
    for name, count in reversed(around):
        ends = [substitute(extent, {name: at}) for at in (0, count - 1)]
        longest = [end for end in ends if is_nonnegative(end - extent, around)]
        extent = longest[0] if longest else extent
    if has_variables(extent):
        raise CompileError(f"the extent {extent} has no bound that is known before its loop")
    return point_count(extent)


def _reversed(body: _Body, values: dict[Expr, Size]) -> _Body:
    return (
        Kernel((), (), body, tuple(buffers_used(body)))
        .rewritten(lambda size: substitute(size, values))
        .body
    )


class _Sweeps:
    def __init__(self, k: GradientBuilder, kernel: Kernel, gradients: dict[Buffer, Buffer]) -> None:
        self._k, self._gradients = k, gradients
        self._written = {block.buffer for block in kernel.blocks}

    def _held(self, term: Term, axes: Ranges, around: Ranges, name: str) -> Load:
        shape = tuple(_longest(axis.extent, around) for axis in axes)
        return self._k.buffer(shape, term.dtype, name)[tuple(axis.var for axis in axes)]

    def of(self, body: _Body, around: Ranges) -> tuple[_Body, _Body]:
        """The statements with their tapes, and what undoes them."""
        forward: _Body = ()
        backward: _Body = ()
        for statement in body:
            if isinstance(statement, Loop):
                there, back = self._of_loop(statement, around)
            elif not isinstance(statement, Block):
                raise CompileError("the length of one of its loops depends on data")
            elif statement.combiner in (None, "sum"):
                there, back = self._of_block(statement, around)
            else:
                there, back = self.of(_pairwise(statement), around)
            forward, backward = forward + there, back + backward
        return forward, backward

    def _of_loop(self, loop: Loop, around: Ranges) -> tuple[_Body, _Body]:
        if loop.grid and loop.grid.conditions:
            raise CompileError("one of its launches has conditions")
        there, back = self.of(loop.body, around + loop.axes)
        turned = {axis.var: var(f"{axis.var.leaf.name}.back") for axis in loop.axes}
        axes = tuple(Axis(turned[name], extent) for name, extent in loop.axes)
        back = _reversed(back, {name: extent - 1 - turned[name] for name, extent in loop.axes})
        return (Loop(loop.axes, there),), (Loop(axes, back),) if back else ()

    def _of_block(self, block: Block, around: Ranges) -> tuple[_Body, _Body]:
        block = replace(block, vectorize=(), unroll=())
        if block.buffer not in self._gradients:
            return (block,), ()
        incoming = self._gradients[block.buffer][block.target.index]
        # The block may read the element that it writes, whose cotangent is therefore set aside.
        g = self._held(incoming, block.spatial, around, "g")
        back: list[Statement] = [Block(block.spatial, g, incoming)]
        if not block.accumulate:
            back.append(Block(block.spatial, incoming, const(0, g.dtype)))
        for read, cotangent in pull_back(summand_cotangents(block, g), self._gradients).items():
            target = self._gradients[read.buffer][read.index]
            back.append(combining_store(target, cotangent, block.axes))
        needed = (a for b in blocks(tuple(back)) for a in b.reads if a.buffer in self._written)
        tapes = {
            read: self._held(read, around + used_by(read, block.axes), around, "tape")
            for read in dict.fromkeys(needed)
        }
        records = (Block(used_by(read, block.axes), at, read) for read, at in tapes.items())
        return (*records, block), map_blocks(tuple(back), lambda each: _reading(each, tapes))


def _reading(block: Block, tapes: dict[Load, Load]) -> Block:
    replacements: dict[Term, Term] = dict(tapes.items())
    target = replace_terms(block.target, replacements)
    assert isinstance(target, Load)
    return replace(block, target=target, value=replace_terms(block.value, replacements))


def looping_backward(kernel: Kernel, wanted: Sequence[bool], seeded: Sequence[bool]) -> Backward:
    """Raises `CompileError` with the reason if the kernel has no gradient."""
    if kernel.is_in_place:
        raise CompileError("it updates an operand in place")
    k = GradientBuilder(kernel, seeded)
    inputs = [buffer for buffer, is_wanted in zip(kernel.inputs, wanted, strict=True) if is_wanted]
    varying = varying_buffers(kernel, inputs)

    def start(buffer: Buffer) -> Buffer:
        if (given := k.cotangents.get(buffer)) is None:
            return k.zeros(buffer, f"d_{buffer.name}")
        return k.compute(buffer.shape, lambda i: widen(given[i]), f"d_{buffer.name}")

    gradients = {buffer: start(buffer) for buffer in kernel.buffers if buffer in varying}
    forward, backward = _Sweeps(k, kernel, gradients).of(kernel.body, ())
    for statement in forward + backward:
        k.append(statement)
    results = {buffer: k.rounded(gradients[buffer], buffer) for buffer in inputs}
    whole = k.finish(*results.values())
    used = buffers_used(whole.body)
    read = tuple(buffer for buffer in k.inputs if buffer in used and buffer not in kernel.outputs)
    step = replace(whole, inputs=read)
    return Backward(k.inputs, (step,), tuple(map(results.get, kernel.inputs)))
