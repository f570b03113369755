"""The optimisers' kernel: one pass over a parameter, its gradient and its moments."""

from collections.abc import Callable, Iterator
from functools import cache, reduce
from operator import add
from typing import TypeAlias

from meshloom.core.dtypes import DType
from meshloom.dialects.syntax import Spec
from meshloom.dialects.tir.builder import KernelBuilder, axes_over
from meshloom.dialects.tir.kernel import Block, Kernel, buffers_used
from meshloom.dialects.tir.terms import Buffer, Term, apply, cast, select
from meshloom.training.optimizers import Coefficients, Method

PARAMETER, GRADIENT, COEFFICIENTS, FACTOR, APPLIES = (
    "parameter",
    "gradient",
    "coefficients",
    "factor",
    "applies",
)
"""With the moments' names, those of the kernels' operands. `factor` unscales and clips."""

_Read: TypeAlias = Callable[[str], Term]
"""Gives the element of a tensor, or a coefficient, by its name."""


def _new_values(method: Method, read: _Read) -> Iterator[tuple[str, Term]]:
    """In the order of the updates, so each reads the new values of those before it."""
    parameter = read(PARAMETER)
    gradient = read(GRADIENT) * (read(FACTOR) * read("sign"))
    if not method.decoupled:
        decayed = gradient + read("penalty") * parameter
        gradient = select(apply("eq", read("penalty"), 0), gradient, decayed)
    direction = gradient
    if method.moments:
        first, *squares = method.moments
        yield first, read(first) * read("keep") + gradient * read("take")
        direction = gradient + read(first) * read("keep") if method.nesterov else read(first)
        if squares:
            second, *greatest = squares
            square = gradient * read("take_square") * gradient
            yield second, read(second) * read("keep_square") + square
            for name in greatest:
                yield name, apply("max", read(name), read(second))
            spread = apply("sqrt", read(squares[-1])) * apply("div", 1, read("correction"))
            direction = direction / (spread + read("epsilon"))
    yield PARAMETER, parameter * read("shrink") - direction * read("rate")


@cache
def update(method: Method, spec: Spec, coefficients: Spec, group: int) -> Kernel:
    """For one parameter of the group with this number. A step that is skipped changes nothing."""
    buffers = {name: Buffer(name, *spec) for name in (PARAMETER, GRADIENT, *method.moments)}
    table = Buffer(COEFFICIENTS, *coefficients)
    factor, applies = Buffer(FACTOR, (), table.dtype), Buffer(APPLIES, (), DType.BOOL)
    axes, i = axes_over(spec.shape)

    def read(name: str) -> Term:
        if name in buffers:
            return buffers[name][i]
        found = factor[()] if name == FACTOR else table[group, Coefficients._fields.index(name)]
        return cast(found, spec.dtype)

    new = {buffers[name]: value for name, value in _new_values(method, read)}
    blocks = tuple(Block(axes, x[i], select(applies[()], value, x[i])) for x, value in new.items())
    return Kernel(tuple(dict.fromkeys((*new, *buffers_used(blocks)))), tuple(new), blocks)


@cache
def scalar_sum(count: int, dtype: DType) -> Kernel:
    k = KernelBuilder([Buffer(f"x{n}", (), dtype) for n in range(count)])
    return k.finish(k.compute((), lambda _: reduce(add, (x[()] for x in k.inputs))))
