"""Whether moving a producer down to its reader would raise the peak of memory."""

from itertools import takewhile

from xdsl.ir import Operation, OpResult, SSAValue

from meshloom.core.sizes import product
from meshloom.dialects.relax.types import spec_of
from meshloom.passes.analysis.streaming import expected

_LARGE = 1 << 21
"""The elements from which an operand matters more than one more pass over a result."""

_FAR = 16


def _elements(value: SSAValue) -> int:
    return expected(product(spec_of(value).shape))


def would_hold_longer(source: Operation, reader: Operation, is_cheap: bool) -> bool:
    """Whether a large operand of `source` would then live beside one as large that it has nothing
    to do with, as each chunk of a model's logits would beside the next. If `source` is cheap, its
    own result is not worth storing unless that is far smaller.
    """
    least = max(_LARGE, _FAR * _elements(source.results[0]) * is_cheap)
    large = [x for x in source.operands if isinstance(x, OpResult) and _elements(x) >= least]
    between: list[Operation] = []
    while large and (op := (between or [source])[-1].next_op) not in (None, reader):
        assert op is not None
        between.append(op)

    def largest_after_last_use(value: SSAValue) -> int:
        users = {use.operation for use in value.uses}
        if any(user is reader or reader.is_before_in_block(user) for user in users):
            return 0
        alone = takewhile(lambda op: op not in users, reversed(between))
        made = (x for op in alone for x in op.results if x not in reader.operands)
        return max(map(_elements, made), default=0)

    return any(4 * largest_after_last_use(x) >= 3 * _elements(x) for x in large)
