"""Recognising the calls that the loader can do instead, once, as one of its named steps."""

from collections.abc import Set
from functools import lru_cache

from xdsl.ir import SSAValue

from meshloom.core.bounds import Axis, Ranges, is_nonnegative
from meshloom.core.executable import Transform
from meshloom.core.sizes import Expr, Size, total
from meshloom.dialects.relax.operator import TensorOp
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.relax.rules import resized
from meshloom.dialects.rewriting import Kernels
from meshloom.dialects.tir.kernel import Block, Kernel
from meshloom.dialects.tir.terms import (
    Buffer,
    Load,
    Subscript,
    Term,
    cast,
    is_exact,
    sizes_in,
    substitute_term,
)
from meshloom.passes.analysis.masks import decided


def _is_element(term: Term, buffer: Buffer, index: Subscript, ranges: Ranges) -> bool:
    if not (isinstance(term, Load) and term.buffer is buffer and not term.operands):
        return False
    gaps = (a - b for a, b in zip(sizes_in(term.index), sizes_in(index), strict=True))
    return all(is_nonnegative(gap, ranges) and is_nonnegative(-gap, ranges) for gap in gaps)


def _cast(block: Block, source: Buffer) -> Transform | None:
    """The loader converts to integers only what they hold exactly."""
    dtype, (read, *others) = block.buffer.dtype, block.reads
    is_plain = not others and source.shape == block.buffer.shape
    if is_plain and _is_element(read, source, block.target.index, block.spatial):
        is_loadable = dtype.is_float or is_exact(source.dtype, dtype)
        if is_loadable and block.value is cast(read, dtype):
            return Transform("cast", (dtype.text,), ())
    return None


def _transpose(block: Block, source: Buffer) -> Transform | None:
    if not isinstance(read := block.value, Load):
        return None

    def dims(access: Load) -> list[tuple[Size | Term, Size]]:
        pairs = zip(access.index, access.buffer.shape, strict=True)
        return [(0 if size == 1 else at, size) for at, size in pairs]

    unused, order = dict(enumerate(dims(read))), []
    for wanted in dims(block.target):
        if (found := next((n for n, dim in unused.items() if dim == wanted), None)) is None:
            return None
        order.append(found)
        del unused[found]
    index = tuple(at for at, _ in dims(read))
    is_whole = not unused and _is_element(read, source, index, block.spatial)
    return Transform("transpose", tuple(order), ()) if is_whole else None


def _joins(block: Block, parts: tuple[Buffer, ...], dim: int) -> bool:
    """Whether each part, in turn, fills the next range of that dimension."""
    at, shape = block.target.index[dim], block.buffer.shape
    fit = all(resized(part.shape, dim, 0) == resized(shape, dim, 0) for part in parts)
    if not (fit and isinstance(at, Expr) and total(p.shape[dim] for p in parts) == shape[dim]):
        return False
    start: Size = 0
    for part in parts:
        ranges = tuple(Axis(at, part.shape[dim]) if a.var == at else a for a in block.spatial)
        value = decided(substitute_term(block.value, {at: at + start}), ranges)
        if not _is_element(value, part, block.target.index, ranges):
            return False
        start += part.shape[dim]
    return True


@lru_cache(maxsize=1 << 12)
def _step(kernel: Kernel) -> Transform | None:
    if not (kernel.is_flat and len(kernel.blocks) == len(kernel.outputs) == 1):
        return None
    (block,), parts = kernel.blocks, kernel.inputs
    if block.reduce or not (block.defines_buffer and block.reads):
        return None
    if any(len(part.shape) != len(block.buffer.shape) for part in parts):
        return None
    if len(parts) == 1:
        return _cast(block, *parts) or _transpose(block, *parts)
    dims = (dim for dim in range(len(block.buffer.shape)) if _joins(block, parts, dim))
    return next((Transform("concatenate", (dim,), ()) for dim in dims), None)


def is_stored_once(value: SSAValue, weights: Set[SSAValue]) -> bool:
    """Whether it is a weight with one use, so that transforming it leaves no second copy."""
    return value in weights and value.has_one_use()


def load_step(
    call: TensorOp | CallTIROp, kernels: Kernels, weights: Set[SSAValue]
) -> Transform | None:
    """The step, without its inputs. `weights` are the values that are known at load time."""
    if call.inputs and all(is_stored_once(value, weights) for value in call.inputs):
        return _step(kernels.of(call))
    return None
