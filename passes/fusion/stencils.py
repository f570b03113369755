"""Chains: nests that each read the one before through a window, as stencils and pools do."""

import math
from dataclasses import replace
from functools import lru_cache, partial, reduce
from itertools import pairwise, product
from typing import NamedTuple

from meshloom.core.bounds import Axis, Ranges, typical, upper_bound
from meshloom.core.sizes import Expr, linear_in
from meshloom.core.targets import CodeGenerator
from meshloom.dialects.tir.kernel import Block, Kernel
from meshloom.dialects.tir.terms import (
    COMBINERS,
    Load,
    Reduce,
    Term,
    apply,
    reductions,
    substitute_term,
    transform,
    walk,
)
from meshloom.passes.analysis.attention import Attention
from meshloom.passes.analysis.nests import has_one_tiling, nests, pays_to_inline
from meshloom.passes.analysis.structure import has_at_most, matmuls
from meshloom.passes.buffers.regions import highest, lowest
from meshloom.passes.fusion.inlining import as_one_term, has_arithmetic, inline, inline_pointwise

SHORT_WINDOW = 3
"""A longer window that does not overlap the next is more likely a head than a pool."""

_MOST_TAPS = 27
_MOST_RECOMPUTED_TERMS = 768
"""These bound the code that is written out. The cost model says whether it is worth running."""


class Slide(NamedTuple):
    """At `i`, a reader needs its producer's `axis` from `stride * i + low` to `... + high`."""

    axis: Axis
    stride: int = 1
    low: int = 0
    high: int = 0

    @property
    def width(self) -> int:
        return self.high - self.low + 1

    @property
    def overlaps(self) -> bool:
        return self.width > self.stride


class Chain(NamedTuple):
    """A track is an axis that all stages can walk together, with a slide for each stage."""

    stages: tuple[Block, ...]
    tracks: tuple[tuple[Slide, ...], ...]


def _taps(reader: Block) -> Ranges:
    """Its reduction axes, each with the greatest extent that any of its reductions gives it."""
    bounds: dict[Expr, list[int | None]] = {}
    for axis in (*reader.reduce, *(a for term in reductions(reader.value) for a in term.axes)):
        bounds.setdefault(axis.var, []).append(upper_bound(axis.extent))
    known = {name: each for name, each in bounds.items() if None not in each}
    return tuple(Axis(name, max(n or 1 for n in each)) for name, each in known.items())


def _slide(axis: Axis, dim: int, along: Axis, reads: list[Load], taps: Ranges) -> Slide | None:
    strides, ends = set(), []
    for read in reads:
        entry = read.index[dim]
        parts = None if isinstance(entry, Term) else linear_in(entry, along.var)
        if parts is None or not isinstance(parts[0], int) or parts[0] <= 0:
            return None
        strides.add(parts[0])
        ends += [lowest(parts[1], taps), highest(parts[1], taps)]
    offsets = [end for end in ends if isinstance(end, int)]
    if len(strides) != 1 or len(offsets) < len(ends):
        return None
    return Slide(axis, strides.pop(), min(offsets), max(offsets))


@lru_cache(maxsize=1 << 12)
def _slides(producer: Block, reader: Block) -> dict[Axis, Slide]:
    """For those of the reader's axes that walk one of the producer's."""
    reads, taps = [read for read in reader.reads if read.buffer is producer.buffer], _taps(reader)
    if not reads or not producer.defines_buffer:
        return {}
    return {
        along: slide
        for axis in producer.spatial
        for along in reader.spatial
        if (slide := _slide(axis, producer.target.index.index(axis.var), along, reads, taps))
    }


def _windows(producer: Block, reader: Block) -> list[Slide]:
    """The slides that take a few neighbours. Those that join parts of a row do not count."""

    def is_near(slide: Slide, along: Axis) -> bool:
        times = 2 if slide.width <= SHORT_WINDOW else 4
        return slide.width > 1 and times * slide.width <= typical(along.extent) * slide.stride

    found = [slide for along, slide in _slides(producer, reader).items() if is_near(slide, along)]
    return found if found[1:] else [s for s in found if s.overlaps or s.width <= SHORT_WINDOW]


def _is_stage(block: Block, readers: list[Block]) -> bool:
    windows = [slide for reader in readers for slide in _windows(block, reader)]
    if block.reduce or reductions(block.value):
        return bool(windows)
    return has_arithmetic(block.value) and any(slide.overlaps for slide in windows)


def with_stages(kernel: Kernel) -> Kernel:
    """Inlines pointwise work, except that which overlapping windows would compute again."""
    return inline(kernel, lambda block, readers: not (block.reduce or _is_stage(block, readers)))


def _has_windows(kernel: Kernel) -> bool:
    found = kernel.blocks
    pairs = ((a, b) for n, a in enumerate(found) if a.buffer in kernel.scratch for b in found[n:])
    return kernel.is_flat and any(_windows(*pair) for pair in pairs)


def _track(stages: tuple[Block, ...], axis: Axis) -> tuple[Slide, ...] | None:
    track = [Slide(axis)]
    for producer, reader in reversed(list(pairwise(stages))):
        if (slide := _slides(producer, reader).get(track[0].axis)) is None:
            return None
        track.insert(0, slide)
    return tuple(track)


@lru_cache(maxsize=1 << 12)
def chain(kernel: Kernel) -> Chain | None:
    """The kernel as stages, each of which only the next one reads."""
    if kernel.is_in_place or not _has_windows(kernel):
        return None
    kernel = inline(with_stages(kernel), lambda *a: not _is_stage(*a) and pays_to_inline(*a))
    stages = tuple(map(as_one_term, kernel.blocks))
    results = [stage.buffer for stage in stages]
    for n, stage in enumerate(stages):
        sources = {read.buffer for read in stage.reads}.intersection(results)
        if sources != set(results[:n][-1:]) or results.count(stage.buffer) > 1:
            return None
        if not stage.defines_buffer or not has_one_tiling(stage) or Attention.match(stage):
            return None
    links = list(pairwise(stages))
    if not links or not all(a.buffer in kernel.scratch and _windows(a, b) for a, b in links):
        return None
    tracks = tuple(filter(None, (_track(stages, axis) for axis in stages[-1].spatial)))
    return Chain(stages, tracks) if tracks else None


def in_strips(kernel: Kernel, generator: CodeGenerator) -> Chain | None:
    """The chain, if the target runs its stages a strip at a time, and not `recomputed`."""
    if generator == "triton" or (found := chain(kernel)) is None:
        return None
    if generator == "numpy":
        return found
    for n, stage in enumerate(found.stages):
        walked = [track[n].axis for track in found.tracks]
        whole = tuple(axis for axis in stage.spatial if axis not in walked)
        if matmuls(stage) or len(set(walked)) < len(walked) or not has_at_most(whole, _MOST_TAPS):
            return None
    return found if recomputed(kernel) is not kernel else None


def _unrolled(term: Term) -> Term:
    if not isinstance(term, Reduce) or term.dtype.is_narrow:
        return term
    extents = [axis.extent if isinstance(axis.extent, int) else 0 for axis in term.axes]
    if min(extents) < 1 or math.prod(extents) > _MOST_TAPS:
        return term
    names = [axis.var for axis in term.axes]
    points = (dict(zip(names, point, strict=True)) for point in product(*map(range, extents)))
    taps = (substitute_term(term.body, point) for point in points)
    return reduce(partial(apply, COMBINERS[term.combiner]), taps)


@lru_cache(maxsize=1 << 12)
def recomputed(kernel: Kernel) -> Kernel:
    """A short chain without matmuls as one block, which computes the overlaps again.

    Its windows are written out, so that equal loads are one term. Any other kernel is unchanged.
    """
    if chain(kernel) is None or not (found := nests(kernel))[1:] or any(map(matmuls, found)):
        return kernel
    body = tuple(replace(nest, value=transform(nest.value, _unrolled)) for nest in found)
    sizes = [len(nest.reads) for nest in body]
    if reductions(*(nest.value for nest in body)) or math.prod(sizes) > _MOST_RECOMPUTED_TERMS:
        return kernel
    whole = inline_pointwise(replace(kernel, body=tuple(nest.simplified() for nest in body)))
    terms = len(list(walk(*(block.value for block in whole.blocks))))
    return whole if terms <= _MOST_RECOMPUTED_TERMS else kernel
