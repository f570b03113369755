"""Bands: reductions whose mask hides all but the part of their axis near the sharded one.

Windowed attention is one. A worker reduces only over the keys that its own queries can see, so it
reads the keys and values through a window, as a convolution reads its input. Without such a mask,
a softmax can still take the keys a shard at a time, around a ring.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from meshloom.core.bounds import Axis, Ranges, simplify
from meshloom.core.dtypes import DType
from meshloom.core.sizes import FUNCTIONS, Expr, Size
from meshloom.dialects.relax.rules import resized
from meshloom.dialects.tir.kernel import Block, Kernel
from meshloom.dialects.tir.terms import (
    Apply,
    Buffer,
    Const,
    Index,
    Load,
    Term,
    index_value,
    substitute_term,
    transform,
)
from meshloom.passes.analysis.masks import MaskBound, visible_range
from meshloom.passes.sharding.accumulators import Accumulators
from meshloom.passes.sharding.halos import Interval, Reach, Window
from meshloom.passes.sharding.strategy import Band, Strategy

_POSITIONS = (DType.I64, DType.I32)
_ARITHMETIC = "min", "max", "floordiv", "cast", "add", "sub", "mul"


def _size(term: Term | None) -> Size | None:
    """The term as a size, if it is arithmetic on indices alone."""
    if term is None or term.dtype not in _POSITIONS:
        return None
    if isinstance(term, Const | Index):
        return term.size if isinstance(term, Index) else int(term.value)
    # Bits that are mixed, as a generator's are, reach the same terms by very many paths.
    if not (isinstance(term, Apply) and term.op in _ARITHMETIC):
        return None
    op, left, right = term.op, _size(term.args[0]), _size(term.args[-1])
    if left is None or right is None:
        return None
    if op in ("min", "max") or (op == "floordiv" and isinstance(right, int) and right > 0):
        return FUNCTIONS[op](left, right)
    return {"cast": left, "add": left + right, "sub": left - right, "mul": left * right}.get(op)


def _folded(term: Term) -> Term:
    """A sum of indices as one, for which a comparison is easier to solve."""
    is_sum = isinstance(term, Apply) and term.op in ("add", "sub", "mul")
    size = _size(term) if is_sum and term.dtype is DType.I64 else None
    return term if size is None else index_value(size)


def _nonzero(term: Term, key: Expr) -> MaskBound:
    match term:
        case Apply(dtype, "cast", (operand,)) if dtype.is_float and operand.dtype.is_float:
            return _nonzero(operand, key)
        case Apply(_, "mul", (left, right)):
            return _nonzero(left, key) & _nonzero(right, key)
        case Apply(_, "exp", (Apply(_, "sub", (score, shift)),)) if key not in shift.leaves:
            return visible_range(score, -math.inf, key)
        case Apply(_, "exp", (score,)):
            return visible_range(score, -math.inf, key)
    return visible_range(term, 0, key)


def _visible(block: Block, key: Expr) -> tuple[Size | None, Size | None]:
    """The ends of the keys outside which the block's reduction takes in only its identity."""
    value, bound = transform(block.value, _folded), MaskBound()
    if block.combiner == "sum":
        bound = _nonzero(value, key)
    elif block.combiner == "max":
        bound = visible_range(value, -math.inf, key)
    start, stop = (size and simplify(size, block.axes) for size in map(_size, bound[:2]))
    return start, stop


def band_of(kernel: Kernel, queries: Strategy, keys: Strategy) -> Band | None:
    """How the reductions that `keys` would split can instead run beside the part of `queries`."""
    own = dict(queries.axes)
    if not (kernel.is_flat and keys.reducing and own.keys() >= keys.reducing):
        return None
    lengths = {dict(kernel.blocks[number].axes)[key] for number, key in keys.axes}
    lengths |= {buffer.shape[dim] for buffer, dim in keys.scratch}
    is_plain = all(f.edge.is_plain and f.position < len(kernel.inputs) for f in keys.factors)
    if lengths != {keys.length} or not is_plain or queries.overlaps(keys):
        return None

    def window(is_start_needed: bool) -> Window | None:
        reaches = []
        for number, key in ((n, key) for n, key in keys.axes if n in keys.reducing):
            start, stop = _visible(block := kernel.blocks[number], key)
            if stop is None or (start := start if is_start_needed else stop) is None:
                return None
            axis = Axis(own[number], dict(block.axes)[own[number]])
            ranges = tuple(each for each in block.axes if each.var != key)
            reaches.append(Reach(Interval(start, stop), axis, ranges))
        return Window.of(reaches, queries.length)

    fields = keys.length, keys.axes, keys.scratch, keys.reducing
    if band := window(is_start_needed=True):
        return Band(band, *fields)
    is_streamed = all(n in keys.reducing or n < min(keys.reducing) for n, _ in keys.axes)
    if not (is_streamed and keys.scratch and Accumulators.of(kernel, keys.reducing)):
        return None
    reach = window(is_start_needed=False)
    return Band(Window(Interval(0, reach.positions.stop if reach else keys.length)), *fields, True)


def narrowed(kernel: Kernel, band: Band, scratch: Mapping[Buffer, int], keys: Interval) -> Kernel:
    """The kernel for these keys alone. `scratch` has the buffers with a dimension of keys."""

    def shifted(term: Term) -> Term:
        if not (isinstance(term, Load) and term.buffer in scratch):
            return term
        index, dim = list(term.index), scratch[term.buffer]
        entry = index[dim]
        assert not isinstance(entry, Term)
        index[dim] = entry - keys.start
        return term.buffer[tuple(index)]

    def narrow(block: Block, key: Expr) -> Block:
        def axes(old: Ranges) -> Ranges:
            return tuple(Axis(key, keys.length) if axis.var == key else axis for axis in old)

        moved = {key: key + keys.start}
        target, value = (substitute_term(term, moved) for term in (block.target, block.value))
        assert isinstance(target, Load)
        block = replace(block, target=target, value=value).map_terms(shifted)
        return replace(block, spatial=axes(block.spatial), reduce=axes(block.reduce))

    axes = dict(band.axes)
    body = tuple(narrow(b, axes[n]) if n in axes else b for n, b in enumerate(kernel.blocks))
    shapes = {b: replace(b, shape=resized(b.shape, dim, keys.length)) for b, dim in scratch.items()}
    return replace(kernel, body=body).with_buffers(shapes)
