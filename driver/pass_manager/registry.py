"""The built-in passes by name, in the order of a compilation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.passes import ModulePass
from xdsl.transforms.common_subexpression_elimination import CommonSubexpressionElimination
from xdsl.transforms.dead_code_elimination import DeadCodeElimination

from meshloom.core.sizes import evaluate_shape
from meshloom.dialects.tir.kernel import Kernel
from meshloom.lowering.legalize_ops import LegalizeOps
from meshloom.lowering.numpy.printer import numpy_library, print_numpy
from meshloom.lowering.triton.convert_tir_to_tile import ConvertTIRToTile
from meshloom.passes.autodiff.differentiate import Differentiate
from meshloom.passes.buffers.alias_views import AliasViews
from meshloom.passes.buffers.choose_layouts import ChooseLayouts
from meshloom.passes.buffers.compact_buffers import CompactBuffers
from meshloom.passes.buffers.lift_weight_transforms import LiftWeightTransforms
from meshloom.passes.buffers.pack_weights import PackWeights
from meshloom.passes.buffers.plan_memory import PlanMemory
from meshloom.passes.buffers.recompute import Recompute
from meshloom.passes.check_arithmetic import CheckArithmetic
from meshloom.passes.check_indices import CheckIndices
from meshloom.passes.fusion.fuse_kernels import FuseKernels
from meshloom.passes.fusion.group_matmuls import GroupMatmuls
from meshloom.passes.fusion.join_launches import JoinLaunches
from meshloom.passes.fusion.joint_updates import JoinUpdates
from meshloom.passes.planning.plan_sharding import PlanSharding
from meshloom.passes.precision.to_mixed_precision import ToMixedPrecision
from meshloom.passes.schedule.chain_launches import ChainLaunches
from meshloom.passes.schedule.cpu.vectorize import VectorizeBlocks
from meshloom.passes.schedule.schedule_kernels import ScheduleKernels
from meshloom.passes.sharding.accumulate_locally import AccumulateLocally
from meshloom.passes.sharding.local_view.lower_to_local_view import LowerGlobalViewToLocalView
from meshloom.passes.sharding.merge_collectives import MergeCollectives
from meshloom.passes.sharding.propagation.propagate_sharding import PropagateSharding
from meshloom.passes.simplify import fold_constants
from meshloom.passes.simplify.canonicalize import Canonicalize
from meshloom.passes.stages.connect_stages import ConnectStages
from meshloom.passes.stages.split_stages import SplitStages
from meshloom.runtime.arrays import Array, numpy_dtype


def _evaluate(kernel: Kernel, inputs: Sequence[Array]) -> Array:
    namespace: dict[str, Any] = {}
    exec(numpy_library().module([print_numpy(kernel, "fold", "fold").source]), namespace)
    (output,) = kernel.outputs
    result = np.empty(evaluate_shape(output.shape, {}), numpy_dtype(output.dtype))
    with np.errstate(all="ignore"):
        namespace["fold"](*inputs, result)
    return result


@dataclass(frozen=True)
class FoldConstants(fold_constants.FoldConstants):
    """Replaces an operator on small constants with its value, computed by its NumPy kernel."""

    evaluator = _evaluate


PASSES: dict[str, type[ModulePass]] = {
    each.name: each
    for each in (
        Canonicalize,
        CommonSubexpressionElimination,
        DeadCodeElimination,
        FoldConstants,
        Differentiate,
        CheckIndices,
        ToMixedPrecision,
        PlanSharding,
        PropagateSharding,
        SplitStages,
        LegalizeOps,
        LowerGlobalViewToLocalView,
        CheckArithmetic,
        AccumulateLocally,
        MergeCollectives,
        GroupMatmuls,
        FuseKernels,
        LiftWeightTransforms,
        ConnectStages,
        JoinUpdates,
        JoinLaunches,
        ChooseLayouts,
        PackWeights,
        AliasViews,
        ScheduleKernels,
        CompactBuffers,
        Recompute,
        PlanMemory,
        VectorizeBlocks,
        ConvertTIRToTile,
        ChainLaunches,
    )
}


def anchor_of(kind: type[ModulePass]) -> str:
    """The built-in pass after which a compilation runs a required pass that it otherwise lacks."""
    return getattr(kind, "after", "cse")
