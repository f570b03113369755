"""The edges of the buffer-axis graph: how an index makes a dimension follow an axis."""

from functools import lru_cache
from typing import NamedTuple

from meshloom.core.bounds import Axis, Ranges, is_nonnegative, is_within
from meshloom.core.sizes import (
    Call,
    Expr,
    Size,
    atoms,
    from_terms,
    has_variables,
    leaves,
    linear_in,
    of,
    terms,
    total,
)
from meshloom.passes.sharding.spans import Span


class Edge(NamedTuple):
    """The axis and the dimension share one digit, which lies in each as its span says.

    The index is `offset + outer * run + digit * scale + inner`, in terms of the span `in_dim`.
    """

    in_axis: Span
    in_dim: Span
    outer: Size = 0
    inner: Size = 0

    @property
    def is_proportional(self) -> bool:
        return self.in_axis.is_proportional and self.in_dim.is_proportional

    @property
    def is_plain(self) -> bool:
        return self.in_axis.is_plain and self.in_dim.is_plain

    @property
    def can_group(self) -> bool:
        """Whether the index is `axis // g`."""
        return self.in_axis.is_proportional and self.in_axis.scale != 1 and self.in_dim.is_plain


def _digit(digit: Expr, axis: Axis) -> Span | None:
    """Where `a`, `a // g`, `a % n` or `a // g % n` lies in the axis `a`."""
    scale: Size = 1
    length: Size | None = None
    rest: Size = digit
    if isinstance(call := digit.atom, Call) and call.function == "mod":
        rest, length = call.left, call.right
    if isinstance(rest, Expr) and isinstance(call := rest.atom, Call):
        rest, scale = call.left, call.right if call.function == "floordiv" else 0
    run = scale * (1 if length is None else length)
    if rest != axis.var or run == 0 or has_variables(run) or axis.extent % run != 0:
        return None
    count = axis.extent // run
    return Span(count, scale) if length is None else Span(length, scale, count)


@lru_cache(maxsize=1 << 14)
def edge(entry: Size, length: Size, axis: Axis, ranges: Ranges) -> Edge | None:
    """For an index `entry` into a dimension of `length` elements."""
    digits = [of(atom) for atom in atoms(entry) if axis.var in leaves(of(atom))]
    if len(digits) != 1 or 0 in (length, axis.extent) or has_variables(axis.extent):
        return None
    in_axis, parts = _digit(digits[0], axis), linear_in(entry, digits[0])
    if in_axis is None or parts is None or has_variables(parts[0]):
        return None
    scale, rest = parts
    in_dim = Span(in_axis.length, scale)
    if in_dim.run == length and is_within(rest, scale, ranges):
        return Edge(in_axis, in_dim, inner=rest)
    moving = [term for term in (from_terms([t]) for t in terms(rest)) if has_variables(term)]
    outer = total(term // in_dim.run for term in moving if term % in_dim.run == 0)
    if outer != 0:
        inner = rest - outer * in_dim.run
        if length % in_dim.run != 0 or not is_within(inner, scale, ranges):
            return None
        return Edge(in_axis, in_dim._replace(repeat=length // in_dim.run), outer, inner)
    start = rest - total(moving)
    for offset in (start, start - start % scale):
        inside = is_nonnegative(offset) and is_nonnegative(length - offset - in_dim.run)
        if inside and is_within(rest - offset, scale, ranges):
            in_dim = in_dim._replace(offset=offset, outside=length - in_dim.run)
            return Edge(in_axis, in_dim, inner=rest - offset)
    # A part of a concatenation: outside it the load gives zero, in a shard as in the whole.
    inside = is_nonnegative(-start) and is_nonnegative(axis.extent + start - length)
    if inside and entry == axis.var + start:
        return Edge(Span(length, offset=-start, outside=axis.extent - length), Span(length))
    return None
