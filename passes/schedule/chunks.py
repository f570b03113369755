"""A long scan as chunks that run side by side, each from the total of those before it."""

from dataclasses import replace

from meshloom.core.bounds import Axis, is_nonnegative
from meshloom.core.dtypes import DType
from meshloom.core.naming import Namer
from meshloom.core.sizes import Size, ceildiv, minimum, var
from meshloom.dialects.tir.kernel import Bind, Block, Kernel, Loop, Statement, buffers_used
from meshloom.dialects.tir.terms import Buffer, Load, Term, is_less, select, substitute_term
from meshloom.passes.analysis.running import RunningTotal, running_totals

_CHUNK = 512


def _step_dimension(block: Block, step: Axis) -> int | None:
    """Where its buffer has one slice for each step, so that a store past the last is dropped."""
    pairs = list(zip(block.target.index, block.buffer.shape, strict=True))
    return pairs.index(step) if step in pairs else None


def _is_exact(total: RunningTotal) -> bool:
    """Whether regrouping changes nothing that a result in f32 could show."""
    return total.combiner in ("min", "max") or total.block.buffer.dtype is not DType.F32


def _chunked(kernel: Kernel, position: int, name: Namer) -> Kernel | None:
    loop = kernel.body[position]
    if not isinstance(loop, Loop) or loop.scratch or loop.grid:
        return None
    totals, steps = running_totals(loop), [s for s in loop.body if isinstance(s, Block)]
    if not totals or len(steps) < len(loop.body) or not all(map(_is_exact, totals.values())):
        return None
    (step,), results = loop.axes, [block for block in steps if block.buffer not in totals]
    dims = [_step_dimension(block, step) for block in results]
    read = {access.buffer for block in steps for access in block.reads}
    later = {*kernel.parameters, *buffers_used(kernel.body[position + 1 :])}
    if not dims or None in dims or is_nonnegative(_CHUNK - step.extent):
        return None
    if not (read.isdisjoint(block.buffer for block in results) and later.isdisjoint(totals)):
        return None
    dim, chunk = dims[0] or 0, Axis(var("chunk.number"), ceildiv(step.extent, _CHUNK))
    moved = {step.var: chunk.var * _CHUNK + step.var}

    def for_chunks(buffer: Buffer, label: str) -> Buffer:
        shape = (*buffer.shape[:dim], chunk.extent, *buffer.shape[dim:])
        return Buffer(name(label), shape, buffer.dtype)

    def of_chunk(buffer: Buffer, access: Load, at: Size = chunk.var) -> Load:
        return buffer[(*access.index[:dim], at, *access.index[dim:])]

    carries = {buffer: for_chunks(buffer, "carries") for buffer in totals}
    sums = {buffer: for_chunks(buffer, "totals") for buffer in totals}
    body: list[Statement] = []
    for buffer, total in totals.items():
        own, spatial, at = total.block.target, total.block.spatial, chunk.var - 1
        axes, element = (
            (*spatial[:dim], chunk, *spatial[dim:]),
            substitute_term(total.element, moved),
        )
        within = (Axis(step.var, _CHUNK),)
        body.append(Block(axes, of_chunk(sums[buffer], own), element, within, total.combiner))
        before = total.combined(*(of_chunk(each[buffer], own, at) for each in (carries, sums)))
        start = select(is_less(chunk.var, 1), own, before)
        body.append(Loop((chunk,), (Block(spatial, of_chunk(carries[buffer], own), start),)))

    def with_carries(term: Term) -> Term:
        is_carried = isinstance(term, Load) and term.buffer in carries
        return (
            of_chunk(carries[term.buffer], term) if isinstance(term, Load) and is_carried else term
        )

    def in_chunk(block: Block) -> Block:
        target, value = (substitute_term(term, moved) for term in (block.target, block.value))
        assert isinstance(target, Load)
        axes = (*block.spatial[:dim], chunk, *block.spatial[dim:])
        return replace(block, spatial=axes, target=target, value=value).map_terms(with_carries)

    body.append(Loop((Axis(step.var, minimum(_CHUNK, step.extent)),), tuple(map(in_chunk, steps))))
    return replace(
        kernel,
        body=(*kernel.body[:position], *body, *kernel.body[position + 1 :]),
        scratch=(*kernel.scratch, *sums.values(), *carries.values()),
    )


def in_chunks(kernel: Kernel) -> Kernel:
    """Rewrites each loop that only keeps running totals, and stores what follows from them."""
    if any(isinstance(statement, Bind) for statement in kernel.body):
        return kernel
    name = Namer(buffer.name for buffer in kernel.buffers)
    for position in reversed(range(len(kernel.body))):
        kernel = _chunked(kernel, position, name) or kernel
    return kernel
