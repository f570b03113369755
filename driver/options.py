"""The options that say what code a compilation makes. Checking them imports no compiler."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from meshloom.core.cards import Card
from meshloom.core.errors import CompileError
from meshloom.core.executable import Target
from meshloom.core.precision import OWN, Precision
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
    card: Card | None
    tuned: Picks = ()

    @staticmethod
    def as_tuned(target: Target, precision: Precision, card: Card | None) -> "Options":
        return Options(target, precision, card, recall(target, card))

    @staticmethod
    def to_run(target: str | None, precision: object, session: SessionChoice = None) -> "Options":
        """For this machine, provided that the target can run here."""
        wanted = _steered(Precision.of(precision))
        devices.require(chosen := parse_target(target))
        return Options.as_tuned(chosen, wanted, _card_here(chosen, session))

    @staticmethod
    def to_save(
        target: str | None, precision: object, arch: str | None, session: SessionChoice = None
    ) -> "Options":
        """For a card of this architecture, or else for this machine's, or else for sm_90."""
        wanted = _steered(Precision.of(precision))
        chosen = parse_target(target or (None if arch is None else "cuda"))
        if arch is not None and chosen == "cpu":
            raise CompileError(f'the target "cpu" has no architecture, so it cannot be {arch}')
        card = _card_here(chosen, session) if arch is None else Card.named(arch)
        return Options.as_tuned(chosen, wanted, card)


def _card_here(target: Target, session: SessionChoice) -> Card | None:
    devices.check_devices(target, gpus := SessionOptions.of(session).devices)
    return devices.common_card(gpus) if gpus else devices.card_for(target)
