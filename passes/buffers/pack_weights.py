"""Giving each weight the layout in memory that its kernels read best."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TypeGuard

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from meshloom.core.bounds import is_nonnegative
from meshloom.core.errors import CompileError
from meshloom.core.executable import Recipe, Transform, reads
from meshloom.core.mesh import Mesh
from meshloom.core.sizes import Size, total
from meshloom.dialects.dist import arenas_of, expect_local_view, memory_limit_of, mesh_of
from meshloom.dialects.recipes import LOAD, RecipeAttr, recipe_of
from meshloom.dialects.relax.function import parameters, update_signature
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.relax.types import TensorType, spec_of
from meshloom.dialects.rewriting import Kernels, editing_kernels
from meshloom.dialects.stages import entry_functions
from meshloom.dialects.tir.builder import KernelBuilder
from meshloom.dialects.tir.kernel import Block, Kernel, map_blocks
from meshloom.dialects.tir.terms import Apply, Buffer, Term, apply, cast, loads, unwidened
from meshloom.passes.buffers.weight_layouts import MatmulRead, Packing, matmul_reads


def _unrounded(block: Block, values: set[Buffer]) -> Block:
    """A matmul's block, with the weights that it decodes from `values` left in f32."""

    def exact(factor: Term) -> Term:
        match unwidened(factor):
            case Apply(dtype, "cast", (decoded,)) if dtype.is_narrow:
                if any(access.buffer in values for access in loads(decoded)):
                    return cast(decoded, factor.dtype)
        return factor

    value = block.value
    if block.reduce and isinstance(value, Apply) and value.op == "mul":
        return replace(block, value=apply("mul", *map(exact, value.args)))
    return block


@lru_cache(maxsize=1 << 12)
def _rewritten(
    kernel: Kernel, packings: tuple[Packing | None, ...], exact: tuple[int, ...]
) -> Kernel:
    """The kernel on packed inputs. Those at the positions `exact` are decoded to f32."""
    values = {kernel.inputs[position] for position in exact}
    kernel = replace(kernel, body=map_blocks(kernel.body, lambda b: _unrounded(b, values)))
    for position, packing in enumerate(packings):
        kernel = packing.applied(kernel, position) if packing else kernel
    return kernel


def _is_packed(recipe: Recipe) -> bool:
    return isinstance(recipe, Transform) and recipe.step in ("panels", "words")


def _value_bits(recipe: Recipe) -> int:
    """Those of each element, if the weight is a quantised one's values, or else 0."""
    parts = [read.quantized for read in reads(recipe)]
    bits = [how.bits if how and how.part == "values" else 0 for how in parts]
    return max(bits) if all(bits) else 0


class _Packer:
    def __init__(
        self, function: func.FuncOp, kernels: Kernels, mesh: Mesh, limit: int | None
    ) -> None:
        self._function, self._kernels, self._limit = function, kernels, limit
        self._recipes: dict[SSAValue, Recipe] = {
            p.value: recipe
            for p in parameters(function)
            if p.role == "weight" and not _is_packed(recipe := recipe_of(p, mesh))
        }
        self._bits = {weight: _value_bits(recipe) for weight, recipe in self._recipes.items()}

    def run(self, panel: int, tensor_cores: bool) -> None:
        if not (panel or any(self._bits.values())):
            return
        for weight in (weight for weight, bits in self._bits.items() if bits % 8):
            self._copy_for_other_ops(weight)
        ops = self._function.body.block.ops
        calls = {op: self._matmul_reads(op) for op in ops if self._is_rewritable(op)}
        first = {c.inputs[n]: read for c in reversed(calls) for n, read in calls[c].items()}
        exact = {
            call: tuple(n for n in found if self._bits[call.inputs[n]] and not tensor_cores)
            for call, found in calls.items()
        }
        old = {call: self._kernels.of(call) for call in calls}
        packings = self._retype(first, panel)
        for call, kernel in old.items():
            new = _rewritten(kernel, tuple(map(packings.get, call.inputs)), exact[call])
            if new is not kernel:
                self._kernels.replace(call, new, call.result_types)

    def _is_rewritable(self, op: Operation) -> TypeGuard[CallTIROp]:
        return isinstance(op, CallTIROp) and self._kernels.is_tir(op)

    def _matmul_reads(self, call: CallTIROp) -> dict[int, MatmulRead]:
        positions = tuple(n for n, value in enumerate(call.inputs) if value in self._recipes)
        return matmul_reads(self._kernels.of(call), positions) if positions else {}

    def _copy_for_other_ops(self, weight: SSAValue) -> None:
        """A collective gets its values a byte each, from a kernel that unpacks them for it."""
        for use in [use for use in weight.uses if not self._is_rewritable(use.operation)]:
            builder = KernelBuilder([source := Buffer("values", *spec_of(weight))])
            kernel = builder.finish(builder.compute(source.shape, source.__getitem__))
            copy = self._kernels.call("unpack", kernel, [weight])
            copy.location = use.operation.location
            Rewriter.insert_op(copy, InsertPoint.before(use.operation))
            use.operation.operands[use.index] = copy.outputs[0]

    def _packings(
        self, first: dict[SSAValue, MatmulRead], panel: int
    ) -> dict[SSAValue, Packing | None]:
        """A weight goes without panels if their padding would pass the memory limit."""
        free = [w for w in self._recipes if all(self._is_rewritable(u.operation) for u in w.uses)]

        def packing(weight: SSAValue, panel: int) -> Packing | None:
            rank = len(spec_of(weight).shape)
            return Packing.of(rank, first.get(weight), panel, self._bits[weight] % 8)

        def nbytes(value: SSAValue, how: Packing | None) -> Size:
            return (how.spec(spec_of(value)) if how else spec_of(value)).nbytes

        chosen = {weight: packing(weight, 0) for weight in free}
        resident = (p.value for p in parameters(self._function) if p.role != "input")
        held = total(nbytes(value, chosen.get(value)) for value in resident)
        for weight in free:
            padded = packing(weight, panel)
            more = held + nbytes(weight, padded) - nbytes(weight, chosen[weight])
            if self._limit is None or more == held or is_nonnegative(self._limit - more):
                chosen[weight], held = padded, more
        return chosen

    def _retype(self, first: dict[SSAValue, MatmulRead], panel: int) -> dict[SSAValue, Packing]:
        """Gives the weights their packed types and recipes. The result has the new arguments."""
        packings, attributes, chosen = {}, [], self._packings(first, panel)
        for p in parameters(self._function):
            spec, packing = spec_of(p.value), chosen.get(p.value)
            if packing is None:
                attributes.append(p.attributes)
                continue
            recipe = RecipeAttr(packing.recipe(self._recipes[p.value]))
            attributes.append({"relax.weight": StringAttr(p.name), LOAD: recipe})
            packed = TensorType(packing.spec(spec))
            packings[Rewriter.replace_value_with_new_type(p.value, packed)] = packing
        update_signature(self._function, attributes)
        return packings


@dataclass(frozen=True)
class PackWeights(ModulePass):
    """Lays out the weights of matmuls and convolutions in panels of `panel` output columns.

    `[n, k]` becomes `[n / panel, k, panel]`, so one vector load gives several columns, and a sum
    reads consecutive memory. The loader makes the layout, as `relax.load` says, and every kernel
    that reads the weight is rewritten, so no other copy is resident. With `panel=0` there are no
    panels. The first matmul that reads a weight decides. A weight that a collective reads, or
    that is returned, is left as it is. So is one whose padding would pass the memory limit.

    Values of 4 bits are packed eight to an i32 along the summed dimension, with or without panels.
    A matmul rounds what it decodes to its other operand's 16-bit type only for `tensor_cores`.
    """

    name = "pack-weights"
    panel: int = 0
    tensor_cores: bool = False

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        expect_local_view(op, self.name)
        if self.panel < 0 or self.panel.bit_count() > 1:
            raise CompileError(f"{self.name}: a panel is 0 or a power of two, not {self.panel}")
        if (limit := memory_limit_of(op)) is not None:
            limit -= sum(arenas_of(op)[-1:])
        with editing_kernels(op) as kernels:
            for function in entry_functions(op):
                _Packer(function, kernels, mesh_of(op), limit).run(self.panel, self.tensor_cores)
