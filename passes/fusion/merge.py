"""Merging a producer's kernel into its consumer's."""

from dataclasses import replace
from functools import lru_cache

from meshloom.core.naming import Namer
from meshloom.core.sizes import Call, Size, atoms, has_variables, of
from meshloom.dialects.tir.kernel import Kernel
from meshloom.dialects.tir.terms import Apply, Buffer, Load, sizes_in, walk
from meshloom.passes.fusion.inlining import inline_pointwise
from meshloom.passes.fusion.structure import nests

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
    return _size(kernel) <= MAX_CHEAP_TERMS and not any(
        isinstance(term, Apply) and term.dtype.is_float and term.op not in ("cast", "select")
        for term in walk(kernel.blocks[0].value)
    )


@lru_cache(maxsize=1 << 12)
def merge(
    producer: Kernel, consumer: Kernel, wiring: tuple[tuple[int | None, ...], ...]
) -> Kernel | None:
    """The two as one kernel, if that is still one launch.

    `wiring` gives, for the inputs of each, their position among the merged kernel's inputs, or
    None for the producer's result.
    """
    if not (producer.is_flat and consumer.is_flat) or _size(producer) + _size(consumer) > MAX_TERMS:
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

    first = connected(producer, dict(zip(producer.parameters, (*wiring[0], None), strict=True)))
    second = connected(consumer, dict(zip(consumer.inputs, wiring[1], strict=True)))
    inputs = tuple(wired[position] for position in range(len(wired) - 1))
    scratch = (*first.scratch, wired[None], *second.scratch)
    merged = inline_pointwise(Kernel(inputs, second.outputs, first.body + second.body, scratch))
    return merged if _is_manageable(merged) and len(nests(merged)) == 1 else None
