"""The options that say what code a compilation makes. Checking them imports no compiler."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from meshloom.core.errors import CompileError
from meshloom.core.precision import OWN, Precision
from meshloom.core.targets import Target, target_of_arch
from meshloom.driver.pass_manager.context import PassContext
from meshloom.driver.tuned import Picks, recall
from meshloom.runtime.session.options import SessionChoice, SessionOptions
from meshloom.runtime.targets import devices
from meshloom.runtime.targets.devices import parse_target as parse_target

Progress: TypeAlias = Callable[[str, int, int], None]
"""Called with a stage's name, the steps done, and the steps in all."""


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


@dataclass(frozen=True)
class Options:
    """Every field is part of the key under which a compilation is cached."""

    target: Target
    precision: Precision
    tuned: Picks = ()

    @staticmethod
    def as_tuned(target: Target, precision: Precision) -> "Options":
        return Options(target, precision, recall(target))

    @staticmethod
    def to_run(target: str | None, precision: object, session: SessionChoice = None) -> "Options":
        """For this machine, provided that the target can run here."""
        wanted = _steered(Precision.of(precision))
        devices.require(name := parse_target(target))
        return Options.as_tuned(
            devices.target_here(name, SessionOptions.of(session).devices), wanted
        )

    @staticmethod
    def to_save(
        target: str | None, precision: object, arch: str | None, session: SessionChoice = None
    ) -> "Options":
        """For the hardware of this architecture, or else for this machine's."""
        wanted = _steered(Precision.of(precision))
        if arch is None:
            chosen = devices.target_here(parse_target(target), SessionOptions.of(session).devices)
        else:
            chosen = Target.named(parse_target(target or target_of_arch(arch)), arch)
        return Options.as_tuned(chosen, wanted)
