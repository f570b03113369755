"""Giving the tensors between convolutions the channels-last layout that those read and write."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TypeAlias

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from meshloom.core.sizes import leaves
from meshloom.dialects.dist import expect_local_view
from meshloom.dialects.relax.function import parameters
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.rewriting import Kernels, editing_kernels
from meshloom.dialects.stages import entry_functions
from meshloom.dialects.tir.kernel import Block, Kernel, map_blocks
from meshloom.dialects.tir.terms import Buffer, Load, Term, loads
from meshloom.passes.analysis.nests import nests
from meshloom.passes.analysis.structure import has_at_most, matmuls

_FEW_COLUMNS = 7
"""A matmul with no more columns than these does not run its vectors across them."""

_Channels: TypeAlias = tuple[int | None, ...]
"""A dimension for each of a kernel's inputs, and then for each of its outputs."""


def _weight_factor(nest: Block, weights: set[Buffer]) -> Term | None:
    for match in matmuls(nest):
        for factor, own in ((match.left, match.rows), (match.right, match.columns)):
            read = {access.buffer for access in loads(factor)}
            if read and read <= weights and not has_at_most(own, _FEW_COLUMNS):
                return factor
    return None


def _channel_dimension(access: Load, weight: Term | None) -> int | None:
    """The one dimension that is indexed only by axes along which the weight varies."""
    if weight is None or access.operands:
        return None
    axes = (
        {name for name in leaves(entry) if name.leaf.kind == "var"}
        for entry in access.index
        if not isinstance(entry, Term)
    )
    found = [dim for dim, own in enumerate(axes) if own and own <= weight.leaves]
    return found[0] if len(found) == 1 else None


@lru_cache(maxsize=1 << 12)
def _channels(kernel: Kernel, weights: tuple[int, ...]) -> _Channels:
    """The dimensions that the kernel would like last. The inputs at `weights` are weights."""
    wishes: dict[Buffer, set[int | None]] = {buffer: set() for buffer in kernel.parameters}
    if kernel.is_flat and not kernel.is_in_place and weights:
        for nest in nests(kernel):
            weight = _weight_factor(nest, {kernel.inputs[n] for n in weights})
            for access in (*nest.reads, nest.target):
                wishes.get(access.buffer, set()).add(_channel_dimension(access, weight))
    agreed = {buffer: dims.pop() for buffer, dims in wishes.items() if len(dims) == 1}
    return tuple(map(agreed.get, kernel.inputs + kernel.outputs))


@lru_cache(maxsize=1 << 12)
def _with_last(kernel: Kernel, channels: _Channels) -> Kernel:
    """The kernel on buffers that have these dimensions moved to the end."""
    pairs = zip(kernel.inputs + kernel.outputs, channels, strict=True)
    moved = {buffer: dim for buffer, dim in pairs if dim is not None}
    new = {
        old: replace(old, shape=(*old.shape[:dim], *old.shape[dim + 1 :], old.shape[dim]))
        for old, dim in moved.items()
    }

    def rewrite(term: Term) -> Term:
        if not (isinstance(term, Load) and term.buffer in moved):
            return term
        at, dim = term.index, moved[term.buffer]
        return new[term.buffer][(*at[:dim], *at[dim + 1 :], at[dim])]

    inputs, outputs = (tuple(new.get(b, b) for b in bs) for bs in (kernel.inputs, kernel.outputs))
    body = map_blocks(kernel.body, lambda block: block.map_terms(rewrite))
    return replace(kernel, inputs=inputs, outputs=outputs, body=body)


def _choose(function: func.FuncOp, kernels: Kernels) -> None:
    weights = {p.value for p in parameters(function) if p.role == "weight"}
    ops = function.body.block.ops
    calls = {op: kernels.of(op) for op in ops if isinstance(op, CallTIROp) and kernels.is_tir(op)}
    wishes = {
        call: _channels(kernel, tuple(n for n, v in enumerate(call.inputs) if v in weights))
        for call, kernel in calls.items()
    }
    chosen: dict[SSAValue, int] = {}
    for call, wished in wishes.items():
        for value, dim in zip(call.outputs, wished[len(call.inputs) :], strict=True):
            users = [(use.operation, use.index) for use in value.uses]
            agree = all(op in wishes and wishes[op][n] == dim for op, n in users)
            rank = len(calls[call].outputs[value.index].shape)
            if agree and dim is not None and dim != rank - 1:
                chosen[value] = dim
    moves = {call: tuple(map(chosen.get, (*call.inputs, *call.outputs))) for call in calls}
    for call, dims in moves.items():
        if any(dim is not None for dim in dims):
            kernels.replace(call, _with_last(calls[call], dims))


@dataclass(frozen=True)
class ChooseLayouts(ModulePass):
    """Makes a tensor channels-last if only convolutions or matmuls with weights write and read it.

    Its *channels* are the one dimension that each of those indexes as it does its weight. Native
    code runs vectors along them where it writes and sums along them where it reads, so in this
    layout it transposes nothing. Inputs, results and what any other kernel uses stay as they are.
    """

    name = "choose-layouts"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        expect_local_view(op, self.name)
        with editing_kernels(op) as kernels:
            for function in entry_functions(op):
                _choose(function, kernels)
