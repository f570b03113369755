"""Sparing a decode step the launches of its small pointwise work."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeGuard

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, BlockArgument, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from meshloom.core.bounds import upper_bound
from meshloom.core.gpus import DEFAULT_GPU
from meshloom.core.sizes import Size, leaves, product, substitute
from meshloom.dialects.dist import expect_local_view
from meshloom.dialects.locations import fused_location
from meshloom.dialects.relax.function import CHECK, graph_functions, is_overwritten
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.rewriting import Kernels, editing_kernels
from meshloom.dialects.tir.kernel import Kernel
from meshloom.passes.analysis.attention import Attention
from meshloom.passes.analysis.nests import nests
from meshloom.passes.analysis.structure import matmuls
from meshloom.passes.fusion.merge import Wiring, fused_name, is_view, merge, merge_keeping
from meshloom.passes.schedule.gpu_tiles import FEW_ROWS

_MOST_ELEMENTS = 1024
"""For one token. They are one program's work."""


def _is_at_most(size: Size, limit: int) -> bool:
    """Where each symbol is 1."""
    ones = {name: 1 for name in leaves(size) if name.leaf.kind == "symbol"}
    most = upper_bound(substitute(size, ones))
    return most is not None and most <= limit


@dataclass
class _Joiner:
    kernels: Kernels
    block: Block

    def run(self) -> None:
        calls = [op for op in self.block.ops if isinstance(op, CallTIROp)]
        if (gemv := next(filter(self._is_gemv, calls), None)) is None:
            return
        # A reader goes before what it reads, which may then have no reader left.
        for call in filter(self._is_small, reversed(calls)):
            if not call.outputs[0].uses:
                Rewriter.erase_op(call)
            elif self._is_read_after(call.outputs[0], gemv) and (own := self._from_arguments(call)):
                gemv = self._joined(call, *own, gemv)

    def _is_gemv(self, call: CallTIROp) -> bool:
        if call.updated or CHECK in call.attributes or not self.kernels.is_tir(call):
            return False
        kernel = self.kernels.of(call)
        last = nests(kernel)[-1:] if kernel.is_flat else ()
        found = [match for nest in last if not Attention.match(nest) for match in matmuls(nest)]
        return bool(found) and _is_at_most(product(a.extent for a in found[0].rows), FEW_ROWS)

    def _is_small(self, op: object) -> TypeGuard[CallTIROp]:
        """Pointwise work of few elements, which reads and writes the same wherever it stands."""
        if not isinstance(op, CallTIROp) or op.parent is None or not self.kernels.is_tir(op):
            return False
        kernel = self.kernels.of(op)
        return (
            kernel.is_flat
            and len(op.outputs) == len(kernel.blocks) == 1
            and not (op.updated or CHECK in op.attributes or kernel.blocks[0].reduce)
            and not (is_view(kernel) or any(map(is_overwritten, (*op.inputs, *op.outputs))))
            and _is_at_most(product(kernel.outputs[0].shape), _MOST_ELEMENTS)
        )

    def _is_read_after(self, value: SSAValue, gemv: CallTIROp) -> bool:
        return all(gemv.is_before_in_block(use.operation) for use in value.uses)

    def _from_arguments(self, call: CallTIROp) -> tuple[Kernel, list[SSAValue]] | None:
        """A kernel for its result that reads only the function's arguments, and those."""
        found: tuple[Kernel, list[SSAValue]] | None = self.kernels.of(call), list(call.inputs)
        while found and (made := [v for v in found[1] if not isinstance(v, BlockArgument)]):
            if not self._is_small(source := made[0].owner):
                return None
            producer = self.kernels.of(source), list(source.inputs)
            found = _merged(
                partial(merge, generator="triton", rates=DEFAULT_GPU.rates),
                producer,
                found,
                made[0],
            )
        return found

    def _joined(
        self, call: CallTIROp, kernel: Kernel, inputs: list[SSAValue], gemv: CallTIROp
    ) -> CallTIROp:
        """The GEMV with the call's result as a further one, or as it was."""
        host = self.kernels.of(gemv), list(gemv.inputs)
        if not (merged := _merged(merge_keeping, (kernel, inputs), host, call.outputs[0])):
            return gemv
        joined = self.kernels.call(fused_name((gemv, call)), *merged)
        joined.location = fused_location((gemv, call)) or gemv.location
        Rewriter.insert_op(joined, InsertPoint.before(gemv))
        for old, new in zip((*gemv.outputs, *call.outputs), joined.outputs, strict=True):
            old.replace_all_uses_with(new)
            new.name_hint = old.name_hint
        Rewriter.erase_op(gemv)
        Rewriter.erase_op(call)
        return joined


def _merged(
    how: Callable[[Kernel, Kernel, Wiring], Kernel | None],
    first: tuple[Kernel, list[SSAValue]],
    second: tuple[Kernel, list[SSAValue]],
    between: SSAValue,
) -> tuple[Kernel, list[SSAValue]] | None:
    """Two kernels with their inputs, as one. `between` is the result of the first."""
    inputs = list(dict.fromkeys(v for v in (*second[1], *first[1]) if v is not between))
    wiring = tuple(
        tuple(None if value is between else inputs.index(value) for value in given)
        for _, given in (first, second)
    )
    kernel = how(first[0], second[0], wiring)
    return None if kernel is None else (kernel, inputs)


@dataclass(frozen=True)
class JoinLaunches(ModulePass):
    """Moves small pointwise work on a function's arguments into the launch of its first GEMV.

    A GPU takes over a microsecond for any launch, so a decode step would spend several on its
    rotary tables and its next position. They become extra outputs of the GEMV, and each is
    computed by a program beside those that stream the weights.
    """

    name = "join-launches"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        expect_local_view(op, self.name)
        with editing_kernels(op) as kernels:
            for function in graph_functions(op):
                _Joiner(kernels, function.body.block).run()
