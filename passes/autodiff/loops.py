"""The gradient of a kernel that has loops, or that overwrites its buffers.

One kernel runs the forward pass again, and keeps on a tape each value that a derivative needs and
that may be overwritten. Then it runs the statements backwards, with a gradient for each buffer.
A gradient that sums over the steps, or over rows, would tie those rows to one program. So its
terms are kept on tapes too, and a later kernel sums them, as a matmul does for a weight.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from operator import add
from typing import NamedTuple

from meshloom.core.bounds import Axis, Ranges, is_nonnegative, point_count
from meshloom.core.errors import CompileError
from meshloom.core.sizes import Expr, Size, has_variables, substitute, var
from meshloom.dialects.tir.builder import axes_over
from meshloom.dialects.tir.kernel import (
    Block,
    Kernel,
    Loop,
    Statement,
    blocks,
    buffers_used,
    map_blocks,
    statements,
)
from meshloom.dialects.tir.terms import (
    COMBINERS,
    Buffer,
    Load,
    Term,
    apply,
    const,
    identity,
    loads,
    replace_terms,
    widen,
)
from meshloom.passes.analysis.structure import used_by
from meshloom.passes.autodiff.chain_rule import pull_back
from meshloom.passes.autodiff.flat_kernels import summand_cotangents, varying_buffers
from meshloom.passes.autodiff.steps import Backward, GradientBuilder, combining_store, step_for
from meshloom.passes.fusion.loop_bodies import with_fused_steps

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


def _start(gradient: Buffer, cotangent: Buffer | None = None) -> Block:
    axes, i = axes_over(gradient.shape)
    return Block(axes, gradient[i], widen(cotangent[i]) if cotangent else const(0, gradient.dtype))


def _without_zeros(body: _Body) -> _Body:
    """A buffer of zeros, to all of which the next block that uses it adds, is that block's sum."""
    found = list(body)
    for zeros in body:
        if not (isinstance(zeros, Block) and zeros.defines_buffer and not zeros.reduce):
            continue
        if zeros.value is not const(0, zeros.value.dtype) or zeros not in found:
            continue
        start = found.index(zeros)
        users = (
            n for n in range(start + 1, len(found)) if zeros.buffer in buffers_used((found[n],))
        )
        if not ((at := next(users, None)) and isinstance(adding := found[at], Block)):
            continue
        first = replace(adding, accumulate=False, combiner="sum" if adding.reduce else None)
        is_unread = all(read.buffer is not zeros.buffer for read in adding.reads)
        if adding.combiner == "sum" and is_unread and first.defines_buffer:
            found[at] = first
            del found[start]
    return tuple(found)


def _without_unread(body: _Body, kept: Collection[Buffer]) -> _Body:
    live, count = set(kept), -1
    while count < (count := len(live)):
        live.update(r.buffer for b in blocks(body) if b.buffer in live for r in b.reads)

    def pruned(part: _Body) -> Iterator[Statement]:
        for each in part:
            if isinstance(each, Loop) and (inner := tuple(pruned(each.body))):
                yield Loop(each.axes, inner, tuple(b for b in each.scratch if b in live))
            elif isinstance(each, Block) and each.buffer in live:
                yield each

    return tuple(pruned(body))


class _Sum(NamedTuple):
    """A part of an input's gradient, which adds `value` to `target` at each point of the axes."""

    target: Load
    value: Term
    axes: Ranges


class _Sweeps:
    """`sums` are left for later kernels."""

    def __init__(self, k: GradientBuilder, kernel: Kernel, gradients: dict[Buffer, Buffer]) -> None:
        self._k, self._gradients = k, gradients
        self._written = Counter(block.buffer for block in kernel.blocks)
        self._local: Sequence[Buffer] = ()
        self._temporary: list[Buffer] = []
        self.sums: list[_Sum] = []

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
        outer = self._local, self._temporary
        self._local, self._temporary = loop.scratch, []
        there, back = self.of(loop.body, around + loop.axes)
        own = [self._gradients[buffer] for buffer in loop.scratch if buffer in self._gradients]
        back = _without_zeros((*map(_start, own), *back))
        scratch = *own, *self._temporary
        self._local, self._temporary = outer
        turned = {axis.var: var(f"{axis.var.leaf.name}.back") for axis in loop.axes}
        axes = tuple(Axis(turned[name], extent) for name, extent in loop.axes)
        back = _reversed(back, {name: extent - 1 - turned[name] for name, extent in loop.axes})
        return (Loop(loop.axes, there, loop.scratch),), (Loop(axes, back, scratch),) if back else ()

    def _of_block(self, block: Block, around: Ranges) -> tuple[_Body, _Body]:
        block = replace(block, vectorize=(), unroll=())
        if block.buffer not in self._gradients:
            return (block,), ()
        g = incoming = self._gradients[block.buffer][block.target.index]
        back: list[Statement] = []
        is_only = block.defines_buffer and self._written[block.buffer] == 1
        is_only &= all(read.buffer is not block.buffer for read in block.reads)
        if not (is_only and (block.buffer in self._local or not around)):
            # The block may read the element that it writes, whose cotangent is therefore set aside.
            g = self._held(incoming, block.spatial, around, "g")
            self._temporary.append(g.buffer)
            back.append(Block(block.spatial, g, incoming))
            if not block.accumulate:
                back.append(Block(block.spatial, incoming, const(0, g.dtype)))
        axes, sums = around + block.axes, list[_Sum]()
        is_box = not any(has_variables(axis.extent) for axis in axes)
        for read, cotangent in pull_back(summand_cotangents(block, g), self._gradients).items():
            target = self._gradients[read.buffer][read.index]
            is_summed = bool(read.operands) or len(used_by(read, axes)) < len(axes)
            if is_box and is_summed and read.buffer not in self._written:
                sums.append(_Sum(target, cotangent, axes))
            else:
                back.append(combining_store(target, cotangent, block.axes))
        terms = [t for b in blocks(tuple(back)) for t in (b.target, b.value)]
        terms += (term for each in sums for term in (each.target, each.value))
        tapes = {
            read: self._held(read, around + used_by(read, block.axes), around, "tape")
            for read in loads(*terms)
            if read.buffer in self._written
        }
        records = [Block(used_by(read, block.axes), at, read) for read, at in tapes.items()]
        back = list(map_blocks(tuple(back), lambda each: _reading(each, tapes)))
        if sums:
            kept = self._held(g, around + block.spatial, around, "tape")
            back.insert(0, Block(block.spatial, kept, incoming))
            taped: dict[Term, Term] = {**tapes, g: kept}  # type: ignore[dict-item]
            for target, value, _ in sums:
                index = (
                    replace_terms(e, taped) if isinstance(e, Term) else e for e in target.index
                )
                self.sums.append(
                    _Sum(target.buffer[tuple(index)], replace_terms(value, taped), axes)
                )
        return (*records, block), tuple(back)


def _reading(block: Block, tapes: dict[Load, Load]) -> Block:
    replacements: dict[Term, Term] = dict(tapes.items())
    target = replace_terms(block.target, replacements)
    assert isinstance(target, Load)
    return replace(block, target=target, value=replace_terms(block.value, replacements))


def looping_backward(kernel: Kernel, wanted: Sequence[bool], seeded: Sequence[bool]) -> Backward:
    """Raises `CompileError` with the reason if the kernel has no gradient."""
    if kernel.is_in_place:
        raise CompileError("it updates an operand in place")
    k = GradientBuilder(kernel := with_fused_steps(kernel), seeded)
    inputs = [buffer for buffer, is_wanted in zip(kernel.inputs, wanted, strict=True) if is_wanted]
    varying, local = varying_buffers(kernel, inputs), _loop_scratch(kernel.body)

    gradients = {
        buffer: k.buffer(buffer.shape, buffer.dtype.wide, f"d_{buffer.name}")
        for buffer in kernel.buffers
        if buffer in varying
    }
    starts = [_start(d, k.cotangents.get(b)) for b, d in gradients.items() if b not in local]
    forward, backward = (sweeps := _Sweeps(k, kernel, gradients)).of(kernel.body, ())
    body, direct = (*forward, *starts, *backward), buffers_used(backward)
    results, steps = dict[Buffer, Buffer](), list[Kernel]()
    for buffer in inputs:
        own = [each for each in sweeps.sums if each.target.buffer is gradients[buffer]]
        steps += (sums := [_summed(k, each) for each in own])
        parts = [step.outputs[0] for step in sums]
        parts += [gradients[buffer]] * (gradients[buffer] in direct or not parts)
        results[buffer] = k.gradient(
            buffer, lambda i, parts=parts: reduce(add, (x[i] for x in parts))
        )
        if results[buffer] not in parts:
            steps.append(step_for(k.finish(results[buffer]), results[buffer], set()))
    written = {block.buffer for block in blocks(body)}
    read = (*results.values(), *(buffer for step in steps for buffer in step.inputs))
    outputs = tuple(buffer for buffer in dict.fromkeys(read) if buffer in written)
    body = _without_zeros(_without_unread(body, outputs))
    used, local = buffers_used(body), _loop_scratch(body)
    given = tuple(buffer for buffer in used if buffer not in written)
    scratch = tuple(buffer for buffer in used if buffer not in {*given, *outputs, *local})
    first = [Kernel(given, outputs, body, scratch)] * bool(outputs)
    return Backward(k.inputs, (*first, *steps), tuple(map(results.get, kernel.inputs)))


def _loop_scratch(body: _Body) -> set[Buffer]:
    return {b for each, _ in statements(body) if isinstance(each, Loop) for b in each.scratch}


def _summed(k: GradientBuilder, part: _Sum) -> Kernel:
    total = k.buffer(part.target.buffer.shape, part.target.dtype, part.target.buffer.name)
    adding = combining_store(total[part.target.index], part.value, part.axes)
    body = _without_zeros((_start(total), adding))
    return Kernel(tuple(b for b in buffers_used(body) if b is not total), (total,), body)
