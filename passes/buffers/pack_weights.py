"""Giving each weight the layout in memory that its kernels read best."""

from dataclasses import dataclass
from functools import lru_cache, partial

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from meshloom.core.errors import CompileError
from meshloom.core.executable import Recipe, Transform
from meshloom.dialects.dist import expect_local_view, mesh_of
from meshloom.dialects.recipes import LOAD, RecipeAttr, recipe_of
from meshloom.dialects.relax.function import parameters, update_signature
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.relax.types import TensorType, spec_of
from meshloom.dialects.rewriting import Kernels, editing_kernels
from meshloom.dialects.stages import entry_functions
from meshloom.dialects.tir.kernel import Kernel
from meshloom.dialects.tir.ops import FuncOp
from meshloom.passes.buffers.weight_layouts import MatmulRead, Packing, matmul_reads
from meshloom.passes.precision.retyping import with_input


@lru_cache(maxsize=1 << 12)
def _reading(kernel: Kernel, packings: tuple[Packing | None, ...]) -> Kernel:
    """The kernel on inputs that are packed in these ways."""
    for position, packing in enumerate(packings):
        if packing:
            packed = packing.buffer(kernel.inputs[position])
            kernel = with_input(kernel, position, [packed], partial(packing.element, packed))
    return kernel


def _is_packed(recipe: Recipe) -> bool:
    return isinstance(recipe, Transform) and recipe.step in ("panels", "words")


def _calls(function: func.FuncOp, kernels: Kernels) -> dict[CallTIROp, Kernel]:
    """Those whose loads can be rewritten, in order."""
    calls = (op for op in function.body.block.ops if isinstance(op, CallTIROp))
    return {c: kernels.of(c) for c in calls if isinstance(kernels.written[c.kernel_name], FuncOp)}


def _first_reads(
    calls: dict[CallTIROp, Kernel], weights: dict[SSAValue, Recipe]
) -> dict[SSAValue, MatmulRead]:
    found: dict[SSAValue, MatmulRead] = {}
    for call, kernel in calls.items():
        if positions := tuple(n for n, value in enumerate(call.inputs) if value in weights):
            for position, read in matmul_reads(kernel, positions).items():
                found.setdefault(call.inputs[position], read)
    return found


@dataclass(frozen=True)
class PackWeights(ModulePass):
    """Lays out the weights of matmuls and convolutions in panels of `panel` output columns.

    `[n, k]` becomes `[n / panel, k, panel]`, so one vector load gives several columns, and a sum
    reads consecutive memory. The loader makes the layout, as `relax.load` says, and every kernel
    that reads the weight is rewritten, so no other copy is resident. With `panel=0` there are no
    panels. The first matmul that reads a weight decides. A weight that a collective reads, or
    that is returned, is left as it is.
    """

    name = "pack-weights"
    panel: int = 0

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        expect_local_view(op, self.name)
        if self.panel < 0 or self.panel.bit_count() > 1:
            raise CompileError(f"{self.name}: a panel is 0 or a power of two, not {self.panel}")
        with editing_kernels(op) as kernels:
            for function in entry_functions(op):
                self._pack(function, kernels, op)

    def _pack(self, function: func.FuncOp, kernels: Kernels, module: ModuleOp) -> None:
        given, mesh = parameters(function), mesh_of(module)
        recipes: dict[SSAValue, Recipe] = {
            p.value: recipe
            for p in given
            if p.role == "weight" and not _is_packed(recipe := recipe_of(p, mesh))
        }
        if not (recipes and self.panel):
            return
        calls = _calls(function, kernels)
        reads, attributes = _first_reads(calls, recipes), [p.attributes for p in given]
        packings: dict[SSAValue, Packing] = {}
        for position, p in enumerate(given):
            if p.value not in recipes or any(use.operation not in calls for use in p.value.uses):
                continue
            spec = spec_of(p.value)
            if packing := Packing.of(len(spec.shape), reads.get(p.value), self.panel, 0):
                recipe = RecipeAttr(packing.recipe(recipes[p.value]))
                attributes[position] = {"relax.weight": StringAttr(p.name), LOAD: recipe}
                packed = Rewriter.replace_value_with_new_type(
                    p.value, TensorType(packing.spec(spec))
                )
                packings[packed] = packing
        for call, kernel in calls.items():
            if any(how := tuple(map(packings.get, call.inputs))):
                new = kernels.call(
                    call.kernel_name, _reading(kernel, how), call.inputs, call.result_types
                )
                new.location, new.attributes = call.location, call.attributes
                Rewriter.replace_op(call, new)
        update_signature(function, attributes)
