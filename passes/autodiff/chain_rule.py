"""The chain rule on scalars, with PyTorch's conventions at ties, zeros and infinities.

A cotangent is the gradient of the loss with respect to a value. It has that value's wide type.
"""

import math
from collections.abc import Callable, Collection, Sequence

from meshloom.core.sizes import has_variables
from meshloom.dialects.tir.terms import (
    Apply,
    Buffer,
    Const,
    Load,
    Term,
    apply,
    cast,
    const,
    loads,
    select,
    walk,
    widen,
)


def only_where(condition: Term, term: Term) -> Term:
    return select(condition, term, const(0, term.dtype))


def except_where(condition: Term, term: Term) -> Term:
    return select(condition, const(0, term.dtype), term)


def scaled(cotangent: Term, factor: Term, op: str = "mul") -> Term:
    """`cotangent * factor`, or their quotient. A cotangent of zero gives zero even beside an
    infinity or a NaN, so a branch that a mask hides adds nothing to a gradient.
    """
    if _is_ordinary(factor):
        return apply(op, cotangent, factor)
    # A mask stays outermost, where schedules look for it.
    match cotangent:
        case Apply(_, "select", (condition, then, Const(_, 0))):
            return only_where(condition, scaled(then, factor, op))
        case Apply(_, "select", (condition, Const(_, 0), otherwise)):
            return except_where(condition, scaled(otherwise, factor, op))
    return except_where(apply("eq", cotangent, 0), apply(op, cotangent, factor))


def _is_ordinary(factor: Term) -> bool:
    """A constant that is finite and not zero, or a size."""
    if isinstance(factor, Const):
        return math.isfinite(factor.value) and factor.value != 0
    return not (loads(factor) or any(map(has_variables, factor.leaves)))


def _extreme(g: Term, a: Term, b: Term, a_loses: Term, b_loses: Term) -> tuple[Term, Term]:
    share = select(apply("eq", a, b), g * 0.5, g)
    return except_where(a_loses, share), except_where(b_loses, share)


def _power(g: Term, y: Term, a: Term, b: Term) -> tuple[Term, Term]:
    lower = const(b.value - 1, b.dtype) if isinstance(b, Const) else b - 1
    is_flat = apply("and", apply("eq", a, 0), apply("le", 0, b))
    return (
        except_where(apply("eq", b, 0), scaled(g, b * apply("pow", a, lower))),
        except_where(is_flat, scaled(g, y * apply("log", a))),
    )


def _truncated(x: Term) -> Term:
    return select(apply("lt", x, 0), apply("ceil", x), apply("floor", x))


_DERIVATIVES: dict[str, Callable[..., Sequence[Term]]] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "neg": lambda g, y, x: (-g,),
    "mul": lambda g, y, a, b: (scaled(g, b), scaled(g, a)),
    "div": lambda g, y, a, b: (scaled(g, b, "div"), scaled(g, -y / b)),
    "fmod": lambda g, y, a, b: (g, scaled(g, -_truncated(a / b))),
    "pow": _power,
    "max": lambda g, y, a, b: _extreme(g, a, b, apply("lt", a, b), apply("lt", b, a)),
    "min": lambda g, y, a, b: _extreme(g, a, b, apply("lt", b, a), apply("lt", a, b)),
    "abs": lambda g, y, x: (select(apply("lt", 0, x), g, only_where(apply("lt", x, 0), -g)),),
    "exp": lambda g, y, x: (scaled(g, y),),
    "log": lambda g, y, x: (scaled(g, x, "div"),),
    "sqrt": lambda g, y, x: (scaled(g, y * 2, "div"),),
    "rsqrt": lambda g, y, x: (scaled(g, y * y * y * -0.5),),
    "sin": lambda g, y, x: (scaled(g, apply("cos", x)),),
    "cos": lambda g, y, x: (scaled(g, -apply("sin", x)),),
    "tanh": lambda g, y, x: (scaled(g, apply("sub", 1, y * y)),),
    "erf": lambda g, y, x: (scaled(g, apply("exp", -x * x) * (2 / math.sqrt(math.pi))),),
    "floor": lambda g, y, x: (const(0, g.dtype),),
    "ceil": lambda g, y, x: (const(0, g.dtype),),
    "detach": lambda g, y, x, stand_in: (const(0, g.dtype), g),
    "cast": lambda g, y, x: (cast(g, x.dtype),),
    "select": lambda g, y, c, a, b: (g, only_where(c, g), except_where(c, g)),
}
"""From a result's cotangent, the result and the operands, to the cotangent of each operand."""


def pull_back(seeds: Sequence[tuple[Term, Term]], varying: Collection[Buffer]) -> dict[Load, Term]:
    """Given some terms with their cotangents, the cotangent of each load of a `varying` buffer."""
    order, active = list(walk(*(root for root, _ in seeds))), set[Term]()
    for term in order:
        if isinstance(term, Load):
            varies = term.buffer in varying
        elif isinstance(term, Apply) and term.op == "detach":
            varies = term.args[1] in active
        else:
            varies = not active.isdisjoint(term.operands)
        active.update([term] * (varies and term.dtype.is_float))
    cotangents: dict[Term, Term] = {}

    def add(term: Term, cotangent: Term) -> None:
        if term in active:
            cotangents[term] = cotangents[term] + cotangent if term in cotangents else cotangent

    for seed in seeds:
        add(*seed)
    for term in reversed(order):
        if isinstance(term, Apply) and term in cotangents:
            values = (widen(each) if each.dtype.is_float else each for each in (term, *term.args))
            for pair in zip(
                term.args, _DERIVATIVES[term.op](cotangents[term], *values), strict=True
            ):
                add(*pair)
    return {t: cotangents[t] for t in order if isinstance(t, Load) and t in cotangents}
