"""Merging a producer's kernel into its consumer's."""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache

from meshloom.core.bounds import typical, typical_points
from meshloom.core.naming import Namer
from meshloom.core.rates import Rates
from meshloom.core.sizes import Call, Size, atoms, has_variables, of, product
from meshloom.core.targets import CodeGenerator
from meshloom.dialects.relax.operator import TensorOp
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.tir.kernel import Block, Kernel, buffers_used, map_blocks, statements
from meshloom.dialects.tir.terms import Buffer, Load, sizes_in, walk
from meshloom.passes.analysis.cost import Work, is_slower, work_of
from meshloom.passes.analysis.nests import nests
from meshloom.passes.fusion.bias_rounding import round_once
from meshloom.passes.fusion.inlining import has_arithmetic, inline_pointwise, inlined_into
from meshloom.passes.fusion.multi_output import multi_output
from meshloom.passes.fusion.stencils import chain, in_strips, recomputed, with_stages

MAX_TERMS = 256
MAX_CHEAP_TERMS = 24
MAX_DIVISIONS = 12


@lru_cache(maxsize=1 << 12)
def _size(kernel: Kernel) -> int:
    return len(list(walk(*(block.value for block in kernel.blocks))))


def _divisions(size: Size) -> int:
    """Each reshape of a transpose that is inlined can double this."""
    calls = (atom for atom in atoms(size) if isinstance(atom, Call))
    moving = (c for c in calls if has_variables(of(c)))
    return sum(1 + _divisions(call.left) + _divisions(call.right) for call in moving)


def _is_manageable(kernel: Kernel) -> bool:
    indices = (sizes_in(read.index) for block in kernel.blocks for read in block.reads)
    return _size(kernel) <= MAX_TERMS and all(
        sum(map(_divisions, i)) <= MAX_DIVISIONS for i in indices
    )


def is_view(kernel: Kernel) -> bool:
    """Whether it only moves elements."""
    return is_cheap(kernel) and isinstance(kernel.blocks[0].value, Load)


@lru_cache(maxsize=1 << 12)
def is_cheap(kernel: Kernel) -> bool:
    """Whether every consumer may as well compute it again: it does no float arithmetic."""
    if (
        kernel.is_in_place
        or not kernel.is_flat
        or len(kernel.blocks) != 1
        or kernel.blocks[0].reduce
    ):
        return False
    return _size(kernel) <= MAX_CHEAP_TERMS and not has_arithmetic(kernel.blocks[0].value)


def _work(kernel: Kernel, generator: CodeGenerator) -> list[Work]:
    if found := in_strips(kernel, generator):
        first, *others = map(work_of, found.stages)
        return [first, *(replace(each, launches=0) for each in others)]
    return list(map(work_of, nests(recomputed(kernel))))


def fused_name(calls: Iterable[TensorOp | CallTIROp]) -> str:
    names = (op.kernel_name if isinstance(op, CallTIROp) else op.OPERATOR.name for op in calls)
    parts = (re.sub(r"_\d+$", "", part) for name in names for part in name.split("."))
    return ".".join(dict.fromkeys(parts))


Wiring = tuple[tuple[int | None, ...], ...]
"""For the inputs of a producer and of its consumer, their positions among the merged kernel's
inputs, or None for a result of the producer that is not one of its own inputs.
"""


def _in_sequence(producer: Kernel, consumer: Kernel, wiring: Wiring) -> Kernel | None:
    """One after the other. The producer's result is the last output."""
    if not producer.is_flat or _size(producer) + _size(consumer) > MAX_TERMS:
        return None
    name, wired = Namer(), dict[int | None, Buffer]()

    def renamed(buffer: Buffer) -> Buffer:
        return replace(buffer, name=name(buffer.name.rstrip("_0123456789") or "t"))

    def connected(kernel: Kernel, ends: dict[Buffer, int | None]) -> Kernel:
        for buffer, end in ends.items():
            if end not in wired:
                wired[end] = renamed(replace(buffer, name="t") if end is None else buffer)
        own = {buffer: renamed(buffer) for buffer in kernel.buffers if buffer not in ends}
        return kernel.with_buffers(own | {buffer: wired[end] for buffer, end in ends.items()})

    first = connected(producer, dict(zip(producer.parameters, (*wiring[0], None), strict=False)))
    second = connected(consumer, dict(zip(consumer.inputs, wiring[1], strict=True)))
    inputs = tuple(wired[position] for position in range(len(wired.keys() - {None})))
    outputs, scratch = second.outputs + first.outputs, first.scratch + second.scratch
    return Kernel(inputs, outputs, first.body + second.body, scratch)


def _into_loops(kernel: Kernel, between: Buffer) -> Kernel | None:
    """The kernel starts with pointwise work, which its loops then do where they need it."""
    first, *rest = kernel.body
    if not (isinstance(first, Block) and first.buffer is between and first.defines_buffer):
        return None
    scopes = {s: around for s, around in statements(tuple(rest)) if isinstance(s, Block)}
    reads = [(read, b) for b in scopes for read in b.reads if read.buffer is between]
    if first.reduce or any(read.operands for read, _ in reads) or kernel.is_in_place:
        return None
    # A block that stands in two loops has no one scope.
    if len(scopes) < len(kernel.blocks) - 1 or any(b.buffer is between for b in scopes):
        return None
    uses = sum(typical_points(scopes[b] + b.axes) for _, b in reads)
    if has_arithmetic(first.value) and uses > typical(product(between.shape)):
        return None
    body = map_blocks(tuple(rest), lambda block: inlined_into(block, first, scopes[block]))
    merged = replace(kernel, body=body, scratch=kernel.scratch[:-1])
    return merged if between not in buffers_used(body) and _is_manageable(merged) else None


@lru_cache(maxsize=1 << 12)
def merge(
    producer: Kernel, consumer: Kernel, wiring: Wiring, generator: CodeGenerator, rates: Rates
) -> Kernel | None:
    """The two as one kernel, if that is still one launch, and is no slower by the cost model.

    On `numpy`, any chain is one launch. Otherwise only one that can be `recomputed` is.
    """
    if (both := _in_sequence(producer, consumer, wiring)) is None:
        return None
    *outputs, between = both.outputs
    both = replace(both, outputs=tuple(outputs), scratch=(*both.scratch, between))
    if not consumer.is_flat:
        return _into_loops(both, between)
    if generator == "numpy" and chain(both) and _is_manageable(staged := with_stages(both)):
        return round_once(staged)
    merged = inline_pointwise(both)
    if not _is_manageable(merged) or len(nests(recomputed(merged))) != 1:
        return None
    if not is_cheap(producer):
        apart = _work(producer, generator) + _work(consumer, generator)
        if is_slower(_work(merged, generator), apart, rates):
            return None
    return round_once(merged)


@lru_cache(maxsize=1 << 12)
def merge_keeping(producer: Kernel, consumer: Kernel, wiring: Wiring) -> Kernel | None:
    """Like `merge`, with the producer's result as a further one of the kernel."""
    both = _in_sequence(producer, consumer, wiring) if consumer.is_flat else None
    return both if both and _is_manageable(both) and multi_output(both) else None
