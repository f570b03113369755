"""Scaling a matmul's result by a norm's factor, in place of each element of its rows.

The matmul then need not wait for the sum of squares, and the two can share a loop.
"""

from dataclasses import replace

from meshloom.dialects.tir.kernel import Block
from meshloom.dialects.tir.terms import (
    Apply,
    Const,
    Term,
    cast,
    const,
    reductions,
    replace_terms,
    select,
)
from meshloom.passes.analysis.structure import Matmul, matmuls, used_by
from meshloom.passes.fusion.inlining import as_one_term


def _factors(term: Term, match: Matmul) -> tuple[Term, Term] | None:
    """The term as a norm's factor and the rest, without the roundings that followed the norm."""
    wide = match.term.dtype
    match term:
        case Apply(dtype, "cast", (operand,)) if dtype.is_float and operand.dtype.is_float:
            return _factors(operand, match) if operand.dtype.wide is wide else None
        case Apply(_, "select", (mask, Const(value=0), row)) if not used_by(mask, match.term.axes):
            # A row that may not exist, such as the last of a dynamic number of them.
            if inner := _factors(row, match):
                factor, rest = (select(mask, const(0, wide), each) for each in inner)
                return factor, rest
        case Apply(_, "mul", args):
            for ours, other in (args, args[::-1]):
                if _is_norm(ours, match):
                    return ours, cast(other, wide)
                if inner := _factors(ours, match):
                    return inner[0], inner[1] * cast(other, wide)
    return None


def _is_norm(term: Term, match: Matmul) -> bool:
    """Only the inverse root of a sum of squares will do. Rows whose squares are finite are small
    enough to be multiplied before they are scaled, and another factor would not promise that.
    """
    if not (isinstance(term, Apply) and term.op == "rsqrt" and term.dtype is match.term.dtype):
        return False
    found = reductions(term)
    body = found[-1].body if found and found[-1].combiner == "sum" else None
    squares = isinstance(body, Apply) and body.op == "mul" and body.args[0] is body.args[1]
    return squares and not used_by(term, match.term.axes)


def fold_norms(nest: Block) -> Block:
    folded: dict[Term, Term] = {}
    for match in matmuls(nest):
        if match.term.dtype.is_float and (found := _factors(match.left, match)):
            factor, rest = found
            summed = Block((), nest.target, rest * match.right, match.term.axes, "sum")
            folded[match.term] = as_one_term(summed).value * factor
    result = replace(nest, value=replace_terms(nest.value, folded))
    return result if len(matmuls(result)) == len(matmuls(nest)) else nest
