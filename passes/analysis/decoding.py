"""How a kernel's terms decode a quantised operand."""

from functools import lru_cache

from meshloom.core.dtypes import DType
from meshloom.dialects.tir.kernel import Kernel
from meshloom.dialects.tir.terms import Buffer, Load, Term


def _is_at_block(shared: Load, values: Load) -> bool:
    """Whether `shared` has an element for each block of `values`, and this is that of its block."""
    if len(shared.index) != len(values.index) or shared.buffer.shape == values.buffer.shape:
        return False
    dims = zip(shared.index, values.index, shared.buffer.shape, values.buffer.shape, strict=True)
    return all(
        (ours, count) in ((0, 1), (at, size))
        or (not isinstance(at, Term) and count != 0 and ours == at // (size // count or 1))
        for ours, at, count, size in dims
    )


@lru_cache(maxsize=1 << 12)
def block_parameters(kernel: Kernel) -> frozenset[Buffer]:
    """The inputs, such as scales and zero points, that a block of an input's bytes shares."""
    found = set()
    for block in kernel.blocks:
        reads = [read for read in block.reads if read.buffer in kernel.inputs]
        for values in (read for read in reads if read.dtype is DType.I8):
            found |= {read.buffer for read in reads if _is_at_block(read, values)}
    return frozenset(found)
