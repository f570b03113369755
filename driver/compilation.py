"""The driver: every entry point compiles a model through a `Compilation`.

In order: import, the decisions on precision, tuning, and the passes or the cache. A program that
is found in the cache by its model's identity needs no compiler, so the compiler is imported late.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from meshloom.core.executable import Executable
from meshloom.core.mesh import Mesh
from meshloom.driver.arguments import check_arguments
from meshloom.driver.cache import cached
from meshloom.driver.fitting import check_fit, explaining_limit
from meshloom.driver.options import CodeOptions, CompileOptions, Progress, silent
from meshloom.driver.placement_checks import warn_if_redundant
from meshloom.runtime.arrays import Array
from meshloom.runtime.collector import collector_paused
from meshloom.runtime.saved.compiled import Compiled, save_program
from meshloom.runtime.saved.weights import resident_from
from meshloom.runtime.weights.checkpoint import Weights
from meshloom.runtime.weights.traits import traits

if TYPE_CHECKING:
    from meshloom.frontends.imported import Imported


class Compilation(ABC):
    """One model, compiled once with one set of options. A subclass is a kind of model.

    `compile` and `save` lower the imported module in place, so each ends the compilation.
    """

    judged_results: int | None = None
    """How many of the first results have an error that counts, if not all. A language model's
    choice of token does not: the least rounding can tip it.
    """

    def __init__(self, options: CompileOptions, progress: Progress | None = None) -> None:
        check_arguments(progress)
        self.options, self.progress, self.code = options, progress or silent, options.code()

    @abstractmethod
    def import_with(self, options: CompileOptions) -> Imported:
        """A new module, annotated for these options' mesh."""

    @abstractmethod
    def find_weights(self) -> Weights:
        """The values of the module's weights."""

    @abstractmethod
    def trial_calls(self) -> Sequence[Sequence[Array]]:
        """The inputs of the calls that tuning times."""

    @abstractmethod
    def mesh(self) -> Mesh:
        """That of the options, or else the model's own."""

    def missing_weights(self) -> list[str]:
        """Those that have no values. With any, the program can be described but not run."""
        return []

    def identity(self, options: CompileOptions) -> tuple[object, ...] | None:
        """All that `import_with` depends on, if that is known without importing the model."""
        return None

    def complete(self, compiled: Compiled) -> Compiled:
        """With what this kind of model saves beside its executable."""
        return compiled

    @cached_property
    @collector_paused()
    def imported(self) -> Imported:
        return self.import_with(self.options)

    @cached_property
    @collector_paused()
    def weights(self) -> Weights:
        return self.find_weights()

    def compile(self) -> Compiled:
        with explaining_limit(self.recompile, self.mesh()):
            if self.options.tune:
                check_fit(
                    self._built_copy().description, self.recompile, self.options.session_options
                )
                self.tune(self.trial_calls())
            return self._build(self.options, lambda: (self.imported, self.decided()), self.progress)

    def save(self, folder: Path, sharded: bool = False) -> None:
        """Writes what `Program.save` would, without starting workers."""
        weights, compiled = self.weights, self.compile()
        resident = resident_from(compiled.description.executable, weights)
        save_program(compiled, resident, folder, sharded)

    def decided(self) -> CodeOptions:
        """Marks the imported module with its precision, and gives what is left for the passes."""
        return replace(self._marked, tuned=self.code.tuned)

    def executable(self) -> Executable:
        """What `compile` would give, but it leaves the imported module as it is."""
        with explaining_limit(self.recompile, self.mesh()):
            return self._built_copy(self.progress).description.executable

    def tune(self, calls: Sequence[Sequence[Array]]) -> None:
        """Times other tilings on these calls. What is compiled afterwards has the fastest."""
        from meshloom.driver.tuning import TimedCalls, tune

        trial = TimedCalls(self.weights, calls, self.options.session_options)
        tuned = tune(self.imported.module, self.decided(), trial, self.progress).tuned
        self.code = replace(self.code, tuned=tuned)

    def recompile(self, mesh: Mesh, *, automatic: bool = False, limited: bool = True) -> Compiled:
        """The same model on another mesh, to find one that fits."""
        options = self.options.on_mesh(mesh, automatic, limited)

        def prepare() -> tuple[Imported, CodeOptions]:
            return self._with_weights_noted(self.import_with(options)), self.code

        return self._build(options, prepare, None)

    def _with_weights_noted(self, imported: Imported) -> Imported:
        from meshloom.driver.marking import note_weights

        if not self.missing_weights():
            note_weights(imported.module, self.weights, self.code.precision)
        return imported

    def _traits(self) -> object:
        """What `note_weights` finds in a checkpoint's values, which no identity covers."""
        if self.missing_weights():
            return None
        return traits(self.weights, outliers=bool(self.code.precision.weights))

    @cached_property
    def _marked(self) -> CodeOptions:
        from meshloom.driver.building import build_copy
        from meshloom.driver.calibration import calibrated
        from meshloom.driver.marking import classified

        code = classified(self._with_weights_noted(self.imported), self.code)
        if self.missing_weights():
            return code
        session = self.options.session_options
        subject = self.imported, self.weights, code, session
        return calibrated(*subject, self.progress, build_copy, self.judged_results)

    def _built_copy(self, progress: Progress | None = None) -> Compiled:
        def copy() -> tuple[Imported, CodeOptions]:
            code = self.decided()
            return replace(self.imported, module=self.imported.module.clone()), code

        return self._build(self.options, copy, progress)

    def _build(
        self,
        options: CompileOptions,
        prepare: Callable[[], tuple[Imported, CodeOptions]],
        progress: Progress | None,
    ) -> Compiled:
        """`prepare` gives the module to lower. It is not called if the identity finds a program."""

        def lowered() -> Compiled:
            from meshloom.driver.building import lower
            from meshloom.driver.marking import classified

            imported, code = prepare()
            return lower(imported, classified(imported, code), progress)

        # What a rule of precision says shows only in the module, which then has to be made.
        if self.code.precision.has_rules or (identity := self.identity(options)) is None:
            from meshloom.driver.building import compile_imported

            return self.complete(compile_imported(*prepare(), progress))
        found = cached(
            (identity, self.code, self._traits()), lowered, Compiled.parts, Compiled.read
        )
        warn_if_redundant(found.description.executable)
        return self.complete(found)
