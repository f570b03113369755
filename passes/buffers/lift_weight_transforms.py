"""Moving work on weights alone to load time."""

from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Attribute, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from meshloom.core.executable import Recipe, reads
from meshloom.dialects.dist import expect_local_view, mesh_of
from meshloom.dialects.recipes import LOAD, RecipeAttr, recipe_of
from meshloom.dialects.relax.function import parameters, update_signature
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.rewriting import Kernels, editing_kernels, rewrite_graphs
from meshloom.dialects.stages import entry_functions
from meshloom.passes.buffers.load_steps import load_step


@dataclass
class LiftCall(RewritePattern):
    """The call's result becomes a new argument. `attributes` lists the arguments that remain."""

    kernels: Kernels
    recipes: dict[SSAValue, Recipe]
    attributes: dict[SSAValue, dict[str, Attribute]]

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: CallTIROp, rewriter: PatternRewriter) -> None:
        sources = tuple(op.inputs)
        step = load_step(op, self.kernels, self.recipes.keys())
        if step is None:
            return
        recipe = replace(step, inputs=tuple(self.recipes[source] for source in sources))
        assert op.parent is not None
        weight = rewriter.insert_block_argument(op.parent, len(op.parent.args), op.outputs[0].type)
        weight.name_hint = sources[0].name_hint
        name = "+".join(read.name for read in reads(recipe))
        self.recipes[weight] = recipe
        self.attributes[weight] = {"relax.weight": StringAttr(name), LOAD: RecipeAttr(recipe)}
        rewriter.replace(op, [], [weight])
        for source in sources:
            del self.attributes[source]


@dataclass(frozen=True)
class LiftWeightTransforms(ModulePass):
    """Replaces casts, transposes and concatenations of weights with new weights.

    Each new weight says in `relax.load` how the loader makes it, so only the result is resident.
    """

    name = "lift-weight-transforms"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        expect_local_view(op, self.name)
        functions, mesh = entry_functions(op), mesh_of(op)
        before = [parameter for function in functions for parameter in parameters(function)]
        recipes: dict[SSAValue, Recipe] = {
            p.value: recipe_of(p, mesh) for p in before if p.role == "weight"
        }
        attributes: dict[SSAValue, dict[str, Attribute]] = {p.value: p.attributes for p in before}
        with editing_kernels(op) as kernels:
            rewrite_graphs(op, LiftCall(kernels, recipes, attributes))
        for function in functions:
            block = function.body.block
            for argument in reversed(block.args):
                if argument not in attributes:
                    block.erase_arg(argument)
            update_signature(function, [attributes[argument] for argument in block.args])
