"""From `dist.auto` marks to annotations."""

from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from meshloom.core.cpus import DEFAULT_CPU, Cpu
from meshloom.core.errors import CompileError
from meshloom.core.gpus import DEFAULT_GPU, GPUS, Gpu
from meshloom.core.rates import Rates
from meshloom.core.targets import Target, target_of_arch
from meshloom.dialects.dist import AUTO, arenas_of, memory_limit_of, mesh_of, usual_sizes_of
from meshloom.dialects.relax.function import entry_function, parameters, update_signature
from meshloom.passes.planning.cost_model import CostModel
from meshloom.passes.planning.search import Search
from meshloom.passes.planning.space import Plan, Space
from meshloom.passes.planning.trial import Trial, write_plan
from meshloom.passes.sharding.propagation.inline_masks import inline_masks

_SEARCHES = 8

_TOLERANCE = 1e-3
"""An op may take another strategy than planned if the whole is slower by no more than this share.
"""


def _excess(trial: Trial, search: Search) -> int:
    needed = trial.held + search.holdings.arena(trial.plan)
    return 0 if search.limit is None else max(needed - search.limit, 0)


def _is_followed(trial: Trial, search: Search) -> bool:
    """Whether propagation does what was planned, or something that is as good."""
    return not trial.strays or (
        trial.even_cost.seconds <= search.cost(trial.plan).seconds * (1 + _TOLERANCE)
        and not any(search.space.sites[site].kind.holds for site, _, _ in trial.strays)
        and not _excess(trial, search)
    )


def _pinned(module: ModuleOp, search: Search, plan: Plan) -> Trial:
    """Annotates the ops that stray, until propagation follows the plan or that no longer helps."""
    # Propagation puts off a gather for as long as it can, which is seldom what was planned.
    pinned = search.space.gathering(plan)
    while True:
        trial = Trial.of(module, search.space, search.model, plan, pinned)
        strays = {site for site, _, _ in trial.strays}
        if strays <= pinned or _is_followed(trial, search):
            return trial
        pinned |= strays


def _best(module: ModuleOp, search: Search) -> Trial:
    """Searches again with what each trial has shown. If none is as planned, takes the least bad."""
    trials: list[Trial] = []
    for _ in range(_SEARCHES):
        plan = search.best()
        if search.holdings.arena_scale and any(plan == trial.plan for trial in trials):
            break
        trials.append(trial := _pinned(module, search, plan))
        if not _is_followed(trial, search):
            search.banned |= trial.strays
        elif not _excess(trial, search):
            return trial
        if _excess(trial, search):
            search.holdings.shards |= trial.shards
    return min(trials, key=lambda trial: (_excess(trial, search), trial.cost.seconds))


@dataclass(frozen=True)
class PlanSharding(ModulePass):
    """Chooses a placement for each argument that is marked `dist.auto`, from a cost model.

    It finds the fastest plan that spreads the large weights over the mesh, or, if the module has a
    `dist.memory_limit`, the fastest that fits. Annotations are kept. The plan is written as
    annotations of the arguments, and of the ops that `propagate-sharding` would otherwise run in
    another strategy. `arch` names the GPU or CPU whose nominal speeds are assumed, and
    `dist.usual_sizes` the values of symbols. For a CPU, `copy_rate` and `multiply_rate` are a
    core's measured bytes and FLOPs in a second.

    A plan's arena is known only once it is compiled. So if a program is over the limit, the driver
    adds its arena to `dist.arenas`, and this pass goes on to the next plan that should fit.
    """

    name = "plan-sharding"
    arch: str = DEFAULT_GPU.arch
    copy_rate: int = DEFAULT_CPU.copy_rate
    multiply_rate: int = DEFAULT_CPU.multiply_rate

    @staticmethod
    def of(target: Target) -> "PlanSharding":
        if isinstance(cpu := target.hardware, Cpu):
            return PlanSharding(cpu.arch, cpu.copy_rate, cpu.multiply_rate)
        return PlanSharding(target.gpu.arch) if target.arch in GPUS else PlanSharding()

    def _rates(self) -> Rates:
        if target_of_arch(self.arch) != "cpu":
            return Gpu.named(self.arch).rates
        if min(self.copy_rate, self.multiply_rate) <= 0:
            raise CompileError("plan-sharding: a rate must be positive")
        cpu = Cpu.named(self.arch)
        return replace(cpu, copy_rate=self.copy_rate, multiply_rate=self.multiply_rate).rates

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        function = entry_function(op)
        arguments = [parameter.attributes for parameter in parameters(function)]
        if not any(AUTO in attributes for attributes in arguments):
            return
        if mesh_of(op).size > 1:
            model = CostModel(self._rates(), usual_sizes_of(op))
            inline_masks(op)
            space = Space.of(op, model)
            best = _best(op, search := Search(space, model, memory_limit_of(op)))
            for nbytes in arenas_of(op):
                search.holdings.note_arena(best.plan, nbytes)
                best = _best(op, search)
            write_plan(op, space, best.plan, best.pinned)
        update_signature(function, [{k: v for k, v in a.items() if k != AUTO} for a in arguments])
