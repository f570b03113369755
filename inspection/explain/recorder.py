"""Watching a compilation for what the executable no longer shows."""

from collections.abc import Iterator

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from meshloom.core.dtypes import DType
from meshloom.core.mesh import Mesh
from meshloom.dialects.dist import LOCAL_VIEW, mesh_of
from meshloom.dialects.relax.function import entry_function
from meshloom.dialects.relax.operator import NEVER
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.rewriting import Kernels, kernel_name
from meshloom.driver.pass_manager.context import Instrument
from meshloom.inspection.explain import origins
from meshloom.inspection.explain.causes import site_of
from meshloom.inspection.explain.facts import Origin, Wide
from meshloom.passes.precision.classify import Computation
from meshloom.passes.precision.decisions import Decision, convertible_operands, decide
from meshloom.passes.precision.to_mixed_precision import ConvertMarked
from meshloom.passes.precision.views import is_view
from meshloom.passes.schedule.schedule_kernels import ScheduleKernels
from meshloom.passes.sharding.propagation.propagate_sharding import PropagateSharding


def _candidates(
    module: ModuleOp, dtype: DType | None
) -> Iterator[tuple[Computation, Decision, Wide]]:
    """The ops that compute on f32. Views and casts compute nothing."""
    if dtype is None or not dtype.is_narrow:
        return
    for op, decision in decide(module, Kernels(module), dtype).items():
        kinds = {spec_of(op.inputs[n]).dtype for n in convertible_operands(op, dtype)}
        if DType.F32 in kinds and not is_view(op) and kernel_name(op) != "cast":
            yield op, decision, Wide(site_of(op), decision.reason)


class PassRecorder(Instrument):
    """For one compilation.

    named: what the module states itself, and `origins` what the planner and inference added.
    placed: a copy in which every value has a placement, unless the module was one worker's.
    fused: a copy from before the kernels are tiled.
    """

    def __init__(self, module: ModuleOp) -> None:
        self.module = module
        self.named = origins.stated(entry_function(module))
        self.origins: dict[str, Origin] = {}
        self.wide: list[Wide] = []
        self.placed: ModuleOp | None = None
        self.fused: ModuleOp | None = None
        self._decisions: list[tuple[Computation, Decision, Wide]] = []
        self._anchors: origins.Anchors = {}
        self._stated: dict[str, str] = {}

    def before_pass(self, step: ModulePass, module: ModuleOp) -> None:
        if isinstance(step, ConvertMarked):
            self._decisions = list(_candidates(module, step.precision.dtype))
        elif isinstance(step, PropagateSharding):
            function = entry_function(module)
            self._anchors, self._stated = origins.anchors(function), origins.stated(function)
        elif isinstance(step, ScheduleKernels):
            self.fused = module.clone()

    def after_pass(self, step: ModulePass, module: ModuleOp) -> None:
        if isinstance(step, ConvertMarked):
            # An op that is converted is replaced by another.
            found = self._decisions
            self.wide = [wide for op, (rule, _), wide in found if op.parent or rule.kind is NEVER]
        elif isinstance(step, PropagateSharding) and LOCAL_VIEW not in module.attributes:
            self.placed = module.clone()
            if mesh_of(module) != Mesh():
                self._note_origins(entry_function(module))

    def _note_origins(self, function: func.FuncOp) -> None:
        planned = self._stated.keys() - self.named.keys() - set(origins.result_names(function))
        self.origins = dict.fromkeys(planned, Origin("planned"))
        self.origins |= origins.inferred(function, self._stated, self._anchors)
