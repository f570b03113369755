"""Turning integer arithmetic on positions, such as an inlined `arange`, into index polynomials.

A load at such an index is then a vector and not a gather, and the prover settles its checks.
"""

from collections import Counter
from dataclasses import replace
from functools import partial
from operator import add, floordiv, mul, sub

from meshloom.core.bounds import Ranges, simplify
from meshloom.core.dtypes import DType
from meshloom.core.sizes import Size, terms
from meshloom.dialects.tir.kernel import Block
from meshloom.dialects.tir.terms import (
    Apply,
    Const,
    Index,
    Load,
    Term,
    index_value,
    is_less,
    reductions,
    select,
    transform,
    walk,
)

_SMALL = 1 << 24
"""With no greater coefficient, a position cannot wrap around as the integers of a hash do."""

_OPERATIONS = {"add": add, "sub": sub, "mul": mul, "floordiv": floordiv}


def _position(term: Size | Term) -> Size | None:
    match term:
        case Index(_, size):
            found = size
        case Const(DType.I64, value):
            found = int(value)
        case _:
            return None
    return found if all(abs(scale) <= _SMALL for _, scale in terms(found)) else None


def _folded(term: Term, ranges: Ranges) -> Term:
    match term:
        case Load(_, buffer, index) if term.operands:
            known = ((entry, _position(entry)) for entry in index)
            return buffer[tuple(entry if size is None else size for entry, size in known)]
        case Apply(_, "select", args):
            return select(*args)
        case Apply(DType.BOOL, "and" | "or" as op, args):
            for ours, other in (args, args[::-1]):
                if isinstance(ours, Const):
                    return other if bool(ours.value) == (op == "and") else ours
        case Apply(_, op, (first, second)):
            left, right = _position(first), _position(second)
            if left is None or right is None:
                return term
            if op in ("lt", "le"):
                outcome = is_less(left, right + (op == "le"), ranges)
                return outcome if isinstance(outcome, Const) else term
            is_linear = op != "mul" or isinstance(left, int) or isinstance(right, int)
            is_defined = op != "floordiv" or (isinstance(right, int) and right > 0)
            if op in _OPERATIONS and is_linear and is_defined:
                result = index_value(simplify(_OPERATIONS[op](left, right), ranges))
                return term if _position(result) is None else result
    return term


def with_positions(nest: Block) -> Block:
    if not any(isinstance(term, Index) for term in walk(nest.value)):
        return nest
    inner = dict.fromkeys(axis for term in reductions(nest.value) for axis in term.axes)
    extents = Counter(axis.var for axis in inner)
    ranges = (*nest.spatial, *(axis for axis in inner if extents[axis.var] == 1))
    return replace(nest, value=transform(nest.value, partial(_folded, ranges=ranges)))
