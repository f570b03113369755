"""Showing a kernel the mask that other ops compute for it, where that makes it a band."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from meshloom.core.bounds import Ranges, is_within
from meshloom.core.naming import Namer
from meshloom.dialects.relax.function import is_overwritten
from meshloom.dialects.relax.operator import TensorOp
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.relax.types import TensorType, spec_of
from meshloom.dialects.rewriting import Kernels, editing_kernels, kernel_name, rewrite_graphs
from meshloom.dialects.tir.kernel import Block, buffers_used
from meshloom.dialects.tir.terms import (
    Buffer,
    Const,
    Index,
    Load,
    Subscript,
    Term,
    loads,
    substitute_term,
    transform,
    walk,
)
from meshloom.passes.fusion.inlining import has_arithmetic
from meshloom.passes.sharding.axis_graph import strategies

_DEEPEST = 16
"""The most ops between a mask and its positions."""


class _Inliner:
    """Writes an element of a value in terms of indices, and of the `operands` that remain."""

    def __init__(self, kernels: Kernels, name: Namer) -> None:
        self._kernels, self._name = kernels, name
        self.operands: dict[SSAValue, Buffer] = {}
        self._known: dict[tuple[SSAValue, Subscript, Ranges], Term] = {}

    def element(self, value: SSAValue, index: Subscript, ranges: Ranges, depth: int = 0) -> Term:
        if (key := (value, index, ranges)) not in self._known:
            found = self._computed(*key, depth) if depth < _DEEPEST else None
            # Anything else is as well read from memory.
            if found is None or (
                loads(found) and not any(isinstance(t, Index) for t in walk(found))
            ):
                if value not in self.operands:
                    self.operands[value] = Buffer(self._name("x"), *spec_of(value))
                found = self.operands[value][index]
            self._known[key] = found
        return self._known[key]

    def _computed(
        self, value: SSAValue, index: Subscript, ranges: Ranges, depth: int
    ) -> Term | None:
        op = value.owner
        if not isinstance(op, TensorOp | CallTIROp) or any(
            map(is_overwritten, (value, *op.inputs))
        ):
            return None
        kernel = self._kernels.of(op)
        block, *others = kernel.body or [None]
        if others or not (isinstance(block, Block) and block.defines_buffer) or block.reduce:
            return None
        pairs = zip(index, block.buffer.shape, strict=True)
        is_inside = all(not isinstance(at, Term) and is_within(at, n, ranges) for at, n in pairs)
        if kernel.is_in_place or has_arithmetic(block.value) or not is_inside:
            return None
        sources = dict(zip(kernel.inputs, op.inputs, strict=True))

        def inlined(term: Term) -> Term:
            if not isinstance(term, Load):
                return term
            return self.element(sources[term.buffer], term.index, ranges, depth + 1)

        return transform(substitute_term(block.value, block.position(index)), inlined)


@dataclass
class InlineMask(RewritePattern):
    """The `joined` calls get their masks in any case, so that a ring skips the hidden keys."""

    kernels: Kernels
    joined: Collection[Operation] = ()

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: TensorOp | CallTIROp, rewriter: PatternRewriter) -> None:
        kernel = self.kernels.of(op)
        if sum(bool(block.reduce) for block in kernel.blocks) < 2 or not kernel.is_flat:
            return
        if kernel.is_in_place or not all(isinstance(t, TensorType) for t in op.result_types):
            return
        inliner = _Inliner(self.kernels, Namer(buffer.name for buffer in kernel.buffers))
        sources = dict(zip(kernel.inputs, op.inputs, strict=True))

        def inlined(block: Block) -> Block:
            def rewrite(term: Term) -> Term:
                if not (isinstance(term, Load) and term.buffer in sources):
                    return term
                found = inliner.element(sources[term.buffer], term.index, block.axes)
                is_position = any(isinstance(each, Index) for each in walk(found))
                return found if is_position or isinstance(found, Const) else term

            return block.map_terms(rewrite)

        if (body := tuple(map(inlined, kernel.blocks))) == kernel.body:
            return
        sources |= {buffer: value for value, buffer in inliner.operands.items()}
        used = buffers_used(body)
        masked = replace(kernel, inputs=tuple(b for b in sources if b in used), body=body)
        if op in self.joined or any(s.band and not s.is_ring for s in strategies(masked)):
            call = self.kernels.call(kernel_name(op), masked, [sources[b] for b in masked.inputs])
            call.attributes |= op.attributes
            rewriter.replace(op, call)


def inline_masks(module: ModuleOp) -> None:
    with editing_kernels(module) as kernels:
        rewrite_graphs(module, InlineMask(kernels))
