"""Whether moving a producer down to its reader would raise the peak of memory."""

from xdsl.ir import Operation, OpResult, SSAValue

from meshloom.core.sizes import product
from meshloom.dialects.relax.types import spec_of
from meshloom.passes.analysis.streaming import expected

_LARGE = 1 << 21
"""The elements from which an operand matters more than one more pass over a result."""


def _elements(value: SSAValue) -> int:
    return expected(product(spec_of(value).shape))


def would_hold_longer(source: Operation, reader: Operation) -> bool:
    """Whether a large operand of `source` would then live beside one as large that it has nothing
    to do with, as each chunk of a model's logits would beside the next.
    """
    large = [x for x in source.operands if isinstance(x, OpResult) and _elements(x) >= _LARGE]
    between: list[Operation] = []
    while large and (op := (between or [source])[-1].next_op) not in (None, reader):
        assert op is not None
        between.append(op)
    made = (x for op in between for x in op.results if x not in reader.operands)
    largest = max(map(_elements, made), default=0)
    return any(
        4 * largest >= 3 * _elements(x)
        and not any(source.is_before_in_block(use.operation) for use in x.uses)
        for x in large
    )
