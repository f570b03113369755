"""Running totals: what a loop carries from step to step, where the steps may be regrouped."""

from __future__ import annotations

from collections.abc import Callable, Set
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from meshloom.core.dtypes import DType
from meshloom.core.sizes import has_variables
from meshloom.dialects.relax.scans import log_add_exp
from meshloom.dialects.tir.kernel import Block, Loop, blocks
from meshloom.dialects.tir.terms import (
    COMBINERS,
    Buffer,
    Term,
    apply,
    bitcast,
    cast,
    const,
    loads,
    select,
    walk,
)

_LOG_SUM_EXP = "logsumexp"
_FRACTION_BITS, _BIAS = 52, 1023

OverSteps: TypeAlias = Callable[[str, Term], Term]
"""Reduces a term over some consecutive steps, with a combiner."""


class RunningTotal(NamedTuple):
    """At each step, `block` combines `element` into its buffer."""

    block: Block
    combiner: str
    element: Term

    @property
    def is_scaled(self) -> bool:
        """A run's own product may overflow where the running one does not, as after a zero."""
        return self.combiner == "prod" and self.element.dtype.is_float

    @property
    def is_plain(self) -> bool:
        """Whether one reduction with its combiner stands for a run of steps."""
        return self.combiner in COMBINERS and not self.is_scaled

    def combined(self, earlier: Term, later: Term) -> Term:
        if self.combiner == _LOG_SUM_EXP:
            return log_add_exp(earlier, later)
        return apply(COMBINERS[self.combiner], earlier, later)

    def after(self, over_steps: OverSteps) -> Term:
        """The total after a run of steps, from the one before them."""
        before, element = self.block.target, self.element
        if self.is_plain:
            return self.combined(before, over_steps(self.combiner, element))
        if self.combiner == _LOG_SUM_EXP:
            least, greatest = element.dtype.limits
            shift = apply("min", apply("max", over_steps("max", element), least), greatest)
            weights = over_steps("sum", apply("exp", element - shift))
            return self.combined(before, apply("log", weights) + shift)
        mantissa, exponent = _split(cast(element, DType.F64))
        mantissa, more = _split(over_steps("prod", mantissa))
        # A zero or an infinity in the run decides its product, whatever the other factors are.
        is_number = apply("and", apply("ne", mantissa, 0), apply("lt", apply("abs", mantissa), 2))
        exponent = select(is_number, over_steps("sum", exponent) + more, const(0, DType.I64))
        return cast(_scaled(cast(before, DType.F64), mantissa, exponent), before.dtype)


def _split(value: Term) -> tuple[Term, Term]:
    """An f64 as `mantissa * 2^exponent`. Zeros, infinities and NaN are their own mantissas."""
    bits, unit = bitcast(value, DType.I64), 1 << _FRACTION_BITS
    field, fraction = (
        apply("and", apply("shr", bits, _FRACTION_BITS), 2047),
        apply("and", bits, unit - 1),
    )
    digits = select(apply("eq", field, 0), fraction * 2, fraction + unit)
    mantissa = cast(select(apply("lt", bits, 0), -digits, digits), DType.F64) * (1 / unit)
    is_own = apply("or", apply("eq", field, 2047), apply("eq", value, 0))
    return select(is_own, value, mantissa), select(is_own, const(0, DType.I64), field - _BIAS)


def _scaled(value: Term, mantissa: Term, exponent: Term) -> Term:
    """Its product with `mantissa * 2^exponent`. All factors lie on one side of 1, so no step leaves
    the range unless the result does.
    """
    falls = apply("lt", exponent, 0)
    value = select(falls, value * (mantissa * 0.5), value)
    steps = apply("min", select(falls, -(exponent + 1), exponent), (1 << 12) - 1)
    for bit in range(12):
        power, further = min(1 << bit, 512), value
        factor = select(falls, const(2.0**-power, value.dtype), const(2.0**power, value.dtype))
        for _ in range((1 << bit) // power):
            further *= factor
        value = select(apply("ne", apply("and", steps, 1 << bit), 0), further, value)
    return select(falls, value, value * mantissa)


def _running_total(block: Block, written: Set[Buffer]) -> RunningTotal | None:
    if block.reduce or any(has_variables(axis.extent) for axis in block.spatial):
        return None
    dtype, candidates = block.buffer.dtype, list[RunningTotal]()
    if block.accumulate and block.combiner:
        candidates.append(RunningTotal(block, block.combiner, block.value))
    combiners = (*COMBINERS, *[_LOG_SUM_EXP] * dtype.is_float)
    terms = () if block.accumulate else (t for t in walk(block.value) if t.dtype is dtype)
    for element in (t for t in terms if written.isdisjoint(read.buffer for read in loads(t))):
        for each in (RunningTotal(block, combiner, element) for combiner in combiners):
            orders = each.combined(block.target, element), each.combined(element, block.target)
            candidates += [each] * (block.value in orders)
    for each in candidates:
        is_apart = written.isdisjoint(access.buffer for access in loads(each.element))
        if not dtype.is_narrow and is_apart and replace(block, accumulate=False).defines_buffer:
            return each
    return None


def running_totals(loop: Loop) -> dict[Buffer, RunningTotal]:
    """The buffers that the loop changes only by an associative combiner, once a step."""
    written = [block.buffer for block in blocks(loop.body)]
    once = (s for s in loop.body if isinstance(s, Block) and written.count(s.buffer) == 1)
    found = (_running_total(block, set(written)) for block in once) if len(loop.axes) == 1 else ()
    return {each.block.buffer: each for each in found if each}
