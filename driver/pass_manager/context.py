"""What steers the passes: a level, passes to require or disable, their options, and instruments.

It imports the compiler only to check names, so a cached program still starts without it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self

from meshloom.core.errors import CompileError
from meshloom.driver.pass_manager.levels import LEVELS, MAX_LEVEL

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp
    from xdsl.passes import ModulePass


class Instrument:
    """Watches the passes that run in a `PassContext`. Override any hook; none may change the IR.

    A context's instruments nest: `exit` and `after_pass` are called in the reverse order.
    """

    def enter(self) -> None:
        """The context is entered."""

    def exit(self) -> None:
        """The context is left, perhaps by an exception. It follows each `enter` that returned."""

    def should_run(self, step: ModulePass, module: ModuleOp) -> bool:
        """False skips the pass. It is not asked of a pass that is required or needed."""
        return True

    def before_pass(self, step: ModulePass, module: ModuleOp) -> None:
        """The pass is about to run on the module."""

    def after_pass(self, step: ModulePass, module: ModuleOp) -> None:
        """The pass has run, and has changed the module in place."""


# Each thread and each task has its own stack, on which every entry has its instruments' exits.
_ENTERED = ContextVar[tuple[tuple["PassContext", ExitStack], ...]]("pass contexts", default=())


@dataclass(frozen=True, init=False, eq=False)
class PassContext:
    """`with PassContext(opt_level=1, required=["fuse-kernels"]): compile(...)`

    opt_level: 0 to 3. An optional pass runs if its own level is no higher.
    required: names of passes that run at any level, or passes of your own.
    disabled: names of passes that do not run, even if they are required.
    config: `"PASS.OPTION"` to a value of the option's type, or to its text.
    instruments: `Instrument`s. With any, the disk cache is not used.

    Only the innermost context of the calling thread counts.
    """

    opt_level: int
    required: tuple[str, ...]
    disabled: frozenset[str]
    config: Mapping[str, Mapping[str, object]]
    """By pass, and then by option."""
    instruments: tuple[Instrument, ...]
    added: tuple[ModulePass, ...]
    """The required passes that a compilation does not have of itself."""

    def __init__(
        self,
        opt_level: int = MAX_LEVEL,
        *,
        required: Iterable[str | ModulePass] = (),
        disabled: Iterable[str] = (),
        config: Mapping[str, object] | None = None,
        instruments: Iterable[Instrument] = (),
    ) -> None:
        if type(opt_level) is not int or not 0 <= opt_level <= MAX_LEVEL:
            raise CompileError(f"the optimisation level is 0 to {MAX_LEVEL}, not {opt_level!r}")
        if not isinstance(config := {} if config is None else config, Mapping):
            raise CompileError('config: expected a dict, such as {"fuse-kernels.rolling": False}')
        for each in (watching := _listed(instruments, "instruments")):
            if not isinstance(each, Instrument):
                raise CompileError(f"instruments: {each!r} is no instance of meshloom.Instrument")
        vars(self).update(opt_level=opt_level, instruments=watching, added=())
        vars(self).update(required=(), disabled=frozenset(), config=MappingProxyType({}))
        wanted, unwanted = _listed(required, "required"), _listed(disabled, "disabled")
        if wanted or unwanted or config:
            from meshloom.driver.pass_manager.names import resolve

            vars(self).update(resolve(wanted, unwanted, config)._asdict())

    @staticmethod
    def current() -> PassContext:
        """The calling thread's innermost context, or else the default."""
        return entered[-1][0] if (entered := _ENTERED.get()) else _DEFAULT

    def __enter__(self) -> Self:
        with ExitStack() as exits:
            for instrument in self.instruments:
                instrument.enter()
                exits.callback(instrument.exit)
            _ENTERED.set((*_ENTERED.get(), (self, exits.pop_all())))
        return self

    def __exit__(self, *_: object) -> None:
        entered = _ENTERED.get()
        if not entered or entered[-1][0] is not self:
            raise CompileError("only the innermost pass context of this thread can be left")
        _ENTERED.set(entered[:-1])
        entered[-1][1].close()

    @contextmanager
    def watched_by(self, instrument: Instrument) -> Iterator[None]:
        """This context with one more instrument, the outermost. No hook enters or leaves."""
        vars(watched := copy(self)).update(instruments=(instrument, *self.instruments))
        before = _ENTERED.set((*_ENTERED.get(), (watched, ExitStack())))
        try:
            yield
        finally:
            _ENTERED.reset(before)

    @property
    def key(self) -> tuple[object, ...] | None:
        """What it adds to a compilation's key in the cache, or None if the passes must really run:
        an instrument has to see them, and no key knows the code of a user's pass.
        """
        if self.instruments or any(step.name not in LEVELS for step in self.added):
            return None
        config = sorted((name, sorted(options.items())) for name, options in self.config.items())
        return self.opt_level, sorted(self.required), sorted(self.disabled), config


def _listed(given: object, what: str) -> tuple[Any, ...]:
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        raise CompileError(f"{what}: expected a list, such as [{given!r}]")
    return tuple(given)


_DEFAULT = PassContext()
