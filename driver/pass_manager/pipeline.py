"""Which passes a compilation runs for a target, and in which order."""

from collections.abc import Mapping, Sequence

from xdsl.passes import ModulePass
from xdsl.transforms.common_subexpression_elimination import CommonSubexpressionElimination

from meshloom.core.dtypes import DType
from meshloom.core.precision import OWN, Precision
from meshloom.core.targets import Target
from meshloom.driver.pass_manager.context import PassContext
from meshloom.driver.pass_manager.registry import FoldConstants, anchor_of
from meshloom.lowering.legalize_ops import LegalizeOps
from meshloom.lowering.triton.convert_tir_to_tile import ConvertTIRToTile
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
from meshloom.passes.precision.to_mixed_precision import ConvertMarked
from meshloom.passes.schedule.chain_launches import ChainLaunches
from meshloom.passes.schedule.cpu.vectorize import VectorizeBlocks
from meshloom.passes.schedule.schedule_kernels import ScheduleKernels
from meshloom.passes.sharding.accumulate_locally import AccumulateLocally
from meshloom.passes.sharding.local_view.lower_to_local_view import LowerGlobalViewToLocalView
from meshloom.passes.sharding.merge_collectives import MergeCollectives
from meshloom.passes.sharding.propagation.propagate_sharding import PropagateSharding
from meshloom.passes.simplify.canonicalize import Canonicalize
from meshloom.passes.stages.connect_stages import ConnectStages
from meshloom.passes.stages.split_stages import SplitStages


def _with_added(passes: Sequence[ModulePass]) -> list[ModulePass]:
    waiting, found = list(PassContext.current().added), []
    for step in passes:
        found += [step, *(each for each in waiting if anchor_of(type(each)) == step.name)]
        waiting = [each for each in waiting if anchor_of(type(each)) != step.name]
    return found


def graph_passes(target: Target, precision: Precision | DType | None) -> list[ModulePass]:
    """From an annotated relax module to one worker's fused kernels."""
    passes: list[ModulePass] = [Canonicalize(), FoldConstants(), CommonSubexpressionElimination()]
    passes.append(CheckIndices())
    if (precision := Precision.of(precision)) != OWN:
        passes += [ConvertMarked(precision), Canonicalize()]
    passes.append(PlanSharding.of(target))
    passes += [PropagateSharding(), SplitStages(strict=False)]
    passes += [LegalizeOps(), LowerGlobalViewToLocalView(), CheckArithmetic(), AccumulateLocally()]
    passes += [MergeCollectives(), GroupMatmuls()]
    passes += [FuseKernels.of(target), LiftWeightTransforms()]
    passes += [ConnectStages(), MergeCollectives(), JoinUpdates()]
    return _with_added([*passes, *[JoinLaunches()] * (target.generator == "triton")])


def kernel_passes(target: Target, tuned: Mapping[str, int] | None = None) -> list[ModulePass]:
    """From there to a module that `assemble` takes. `tuned` picks tilings by their names."""
    is_native = target.generator == "llvm"
    schedule = ScheduleKernels.of(target, tuned or {})
    panel = target.cpu.panel if is_native else 0
    passes: list[ModulePass] = [ChooseLayouts()] if is_native else []
    passes.append(PackWeights(panel, tensor_cores=target.generator == "triton"))
    passes += [AliasViews(), schedule, CompactBuffers(), Recompute(), PlanMemory()]
    if is_native:
        passes.append(VectorizeBlocks(target.cpu.arch))
    if target.generator == "triton":
        passes += [ConvertTIRToTile(), *[ChainLaunches()] * target.gpu.has_dependent_launch]
    return _with_added(passes)


def pipeline(
    target: Target,
    precision: Precision | DType | None = None,
    tuned: Mapping[str, int] | None = None,
) -> list[ModulePass]:
    return graph_passes(target, precision) + kernel_passes(target, tuned)
