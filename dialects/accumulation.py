"""A function whose start runs once for each microbatch, and is compiled only once.

An argument with `relax.accumulator = n` is a state that lasts for one call. The ops up to the last
update of such a state run `n` times, with `MICROBATCH` counting from 0. The rest then runs once.
"""

from functools import cache
from typing import NamedTuple

from xdsl.dialects import func
from xdsl.dialects.builtin import IntegerAttr
from xdsl.ir import Operation, SSAValue

from meshloom.core.sizes import symbol
from meshloom.dialects.relax.function import argument_attributes, updated_by
from meshloom.dialects.syntax import Spec
from meshloom.dialects.tir.builder import axes_over
from meshloom.dialects.tir.kernel import Block, Kernel
from meshloom.dialects.tir.terms import COMBINERS, Buffer, apply, is_less, select

ACCUMULATOR = "relax.accumulator"
MICROBATCH = symbol("microbatch_number")


@cache
def accumulating(spec: Spec, combiner: str) -> Kernel:
    """It takes the accumulator and one microbatch's value, of which the first replaces it."""
    total, part, (axes, i) = Buffer("total", *spec), Buffer("part", *spec), axes_over(spec.shape)
    value = select(is_less(MICROBATCH, 1), part[i], apply(COMBINERS[combiner], total[i], part[i]))
    return Kernel((total, part), (total,), (Block(axes, total[i], value),))


class Accumulation(NamedTuple):
    """`updates` has the op that updates each accumulator, in order. The first `length` ops of the
    function run once for each of the `microbatches`.
    """

    updates: dict[SSAValue, Operation]
    length: int = 0
    microbatches: int = 1

    @staticmethod
    def of(function: func.FuncOp) -> "Accumulation":
        found = Accumulation({})
        for position, op in enumerate(function.body.block.ops):
            for state in (op.operands[n] for n in updated_by(op)):
                if isinstance(count := argument_attributes(state).get(ACCUMULATOR), IntegerAttr):
                    found.updates[state] = op
                    found = Accumulation(found.updates, position + 1, count.value.data)
        return found
