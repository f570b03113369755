"""The options of a compilation, as one value. Making and checking it imports no compiler."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, TypeAlias

from meshloom.core.errors import CompileError
from meshloom.core.mesh import Mesh
from meshloom.core.precision import OWN, Precision
from meshloom.core.targets import Target, TargetName, target_of_arch
from meshloom.driver.arguments import check_arguments
from meshloom.driver.pass_manager.context import PassContext
from meshloom.driver.session_choice import choose_session, options_of
from meshloom.driver.tuned import Picks, recall
from meshloom.runtime.session.options import SessionChoice, SessionOptions
from meshloom.runtime.session.session import Session
from meshloom.runtime.targets import devices
from meshloom.runtime.targets.peak_rates import measured

Shard: TypeAlias = Mapping[str, str] | Literal["auto"]

Progress: TypeAlias = Callable[[str, int, int], None]
"""Called with a phase's name, the steps done, and the steps in all."""


def silent(stage: str, done: int, total: int) -> None:
    """The `Progress` that shows nothing."""


@dataclass(frozen=True)
class CodeOptions:
    """What the passes make of a module. Every field is part of its key in the cache."""

    target: Target
    precision: Precision
    tuned: Picks = ()

    @staticmethod
    def as_tuned(target: Target, precision: Precision) -> "CodeOptions":
        """With the tilings that earlier searches have picked."""
        return CodeOptions(target, precision, recall(target))


@dataclass(frozen=True, kw_only=True)
class CompileOptions:
    """What the user asked for. `meshloom.compile` documents the fields; None is each default.

    `arch` names the hardware to compile for, in place of this machine's. An open session supplies
    the default mesh and target.
    """

    mesh: Mesh | None = None
    shard: Shard | None = None
    memory_limit: int | str | None = None
    stages: Mapping[str, int] | None = None
    microbatches: int | None = None
    precision: Precision | str | None = None
    target: TargetName | None = None
    arch: str | None = None
    tune: bool = False
    session: SessionChoice | Session = None

    def __post_init__(self) -> None:
        check_arguments(**{name: v for name, v in vars(self).items() if name != "precision"})
        if isinstance(session := self.session, Session):
            vars(self).update(mesh=self.mesh or session.mesh, target=self.target or session.target)

    @staticmethod
    def from_keywords(given: Mapping[str, Any]) -> "CompileOptions":
        """From the arguments of a public function, by the names that they have in `compile`."""
        own = {each.name: given[each.name] for each in fields(CompileOptions) if each.name in given}
        check_arguments(given["progress"], session=own["session"])
        workers = map(given.get, ("devices", "timeout", "threads"))
        own["session"] = choose_session(own["session"], *workers)
        return CompileOptions(**own)

    @property
    def session_options(self) -> SessionOptions:
        """Calibration and tuning run on workers of their own, of the session's kind."""
        return options_of(self.session)

    def code(self) -> CodeOptions:
        """Settles the defaults, from this machine and from the current pass context."""
        precision, gpus = _steered(Precision.of(self.precision)), self.session_options.devices
        if self.arch is None:
            target = devices.target_here(devices.parse_target(self.target), gpus)
            # The ranks of a job must agree on the plan, and each would measure something else.
            if target.name == "cpu" and self._plans and self.session_options.kind != "torchrun":
                target = replace(target, hardware=measured(target.cpu))
        else:
            name = devices.parse_target(self.target or target_of_arch(self.arch))
            target = Target.named(name, self.arch)
        return CodeOptions.as_tuned(target, precision)

    @property
    def _plans(self) -> bool:
        """Whether the compiler is asked to choose placements."""
        named = self.shard.values() if isinstance(self.shard, Mapping) else [self.shard]
        return "auto" in named or (self.shard is None and self.memory_limit is not None)

    def on_mesh(self, mesh: Mesh, automatic: bool, limited: bool) -> "CompileOptions":
        """For another mesh. Without the memory limit, placements that it made automatic stay so."""
        automatic |= self.shard is None and self.memory_limit is not None
        shard, limit = "auto" if automatic else self.shard, self.memory_limit if limited else None
        return replace(self, mesh=mesh, shard=shard, memory_limit=limit)


def _steered(precision: Precision) -> Precision:
    """What the pass context makes of it. A model's import depends on it, and not only the pass."""
    context, name = PassContext.current(), "to-mixed-precision"
    if "target" in context.config.get("schedule-kernels", {}):
        raise CompileError("schedule-kernels.target: in a compilation, set the target itself")
    if name in context.disabled:
        return OWN
    if name in context.required and precision == OWN:
        precision = Precision()
    if name in context.config:
        from meshloom.passes.precision.to_mixed_precision import configured

        return configured(precision, context.config[name])
    return precision
