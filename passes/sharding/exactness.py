"""Whether a partial sum keeps its zeros, infinities and NaN on its way through a kernel.

`(a + b) * c` is `a * c + b * c` only for some `c`. If `c` is infinite, or a divisor is zero, shares
of opposite signs give NaN. If `c` is negative or zero, a total of zero gets the wrong sign.
"""

import math
from collections.abc import Iterable
from functools import lru_cache

from meshloom.core.placement import Partial
from meshloom.dialects.tir.kernel import Kernel
from meshloom.dialects.tir.terms import Apply, Const, Term, loads, walk
from meshloom.passes.sharding.partials import as_accumulation
from meshloom.passes.sharding.strategy import Strategy


def are_safe_multipliers(values: Iterable[float]) -> bool:
    return all(0 < value < math.inf for value in values)


def regroups_stores(kernel: Kernel, strategy: Strategy) -> bool:
    """Whether workers would each add a part of a combining store's points. That gives up the order
    which such a store promises, and which only a gradient can do without.
    """
    blocks = zip(kernel.blocks, as_accumulation(kernel).blocks, strict=True)
    return any(old is not new and n in strategy.reducing for n, (old, new) in enumerate(blocks))


@lru_cache(maxsize=1 << 12)
def multiplier_operands(kernel: Kernel, strategy: Strategy) -> frozenset[int] | None:
    """The positions of the operands that scale a partial sum, each of which must be safe. None if
    the kernel itself has a multiplier that is not.

    One that the kernel reduces for itself, as softmax does its total, is the op's own affair.
    """
    pairs = enumerate(zip(kernel.inputs, strategy.operands, strict=True))
    partial = {b for n, (b, entry) in pairs if isinstance(entry, Partial)}
    exchanged, multipliers = dict(strategy.exchanges), list[Term]()

    def is_partial(term: Term) -> bool:
        return any(access.buffer in partial for access in loads(term))

    for number, block in enumerate(kernel.blocks):
        for term in walk(block.value) if (reads_partial := is_partial(block.value)) else ():
            if isinstance(term, Apply) and term.dtype.is_float and is_partial(term):
                if term.op == "neg":
                    return None
                if term.op in ("mul", "div"):
                    multipliers += [operand for operand in term.args if not is_partial(operand)]
        if (reads_partial or number in strategy.reducing) and block.buffer not in exchanged:
            partial.add(block.buffer)
    if not are_safe_multipliers(each.value for each in multipliers if isinstance(each, Const)):
        return None
    read = ({access.buffer for access in loads(each)} for each in multipliers)
    given = (buffers for buffers in read if buffers <= set(kernel.inputs))
    return frozenset(kernel.inputs.index(buffer) for buffers in given for buffer in buffers)
