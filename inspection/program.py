"""A compiled model, loaded on its workers."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Any, Self

from meshloom.core.errors import ExecutionError
from meshloom.driver.compilation import Compilation
from meshloom.driver.fitting import Recompile, check_fit
from meshloom.driver.options import Progress
from meshloom.driver.session_choice import options_of
from meshloom.inspection.profile import Profile, take_profile
from meshloom.inspection.report import Report, describe
from meshloom.runtime.arrays import to_numpy
from meshloom.runtime.saved.compiled import Compiled, save_program
from meshloom.runtime.session.options import SessionChoice
from meshloom.runtime.session.program import Flatten, LoadedProgram, Unflatten, folder_at
from meshloom.runtime.session.session import ProgramSession, Session, open_session
from meshloom.runtime.targets import devices
from meshloom.runtime.weights.checkpoint import Weights

if TYPE_CHECKING:
    from meshloom.frontends.imported import Imported
    from meshloom.inspection.explain.explanation import Explanation


class Program(LoadedProgram[ProgramSession]):
    """Made by `compile` or `load`. Call it as you would the model, with whole tensors.

    Torch tensors in give torch tensors out, on the same device; arrays give arrays. `close`, or
    leaving a `with` block, stops the workers.
    """

    def __init__(
        self,
        session: ProgramSession | str,
        report: Report,
        flatten: Flatten | None,
        unflatten: Unflatten | None,
        compiled: Compiled,
    ) -> None:
        super().__init__(session, compiled, flatten, unflatten)
        self.report = report

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Times each kernel and collective of this call. The state changes as in one call."""
        return take_profile(self.session, [to_numpy(x) for x in self._flatten(args, kwargs)])

    def explain(self) -> "Explanation":
        """Why it holds and sends what it does. This runs the passes again, and needs no workers."""
        from meshloom.inspection.explain.explanation import explain, replay

        description = self._compiled.description
        threads = None if isinstance(self._session, str) else self._session.threads
        has_plan = description.decoder is not None
        return explain(description, replay(self._compiled), has_plan, threads)

    def narrowed(self, fixed: Mapping[str, Any], result: int) -> Self:
        """A view with the same workers and state, that has some arguments fixed and one result."""
        view = copy.copy(self)
        view._flatten = lambda args, kwargs: self._flatten(args, {**fixed, **kwargs})
        view._unflatten = lambda results: results[result]
        return view

    def save(self, path: str | PathLike[str], *, sharded: bool = False) -> None:
        """Writes a folder for `load`, with the weights that the workers hold, but not the state.

        If `sharded`, each worker's weights are a file of their own.
        """
        if self.session.is_closed:
            raise ExecutionError(
                "cannot save a program that is closed, since its workers held the weights; "
                "call `save` before `close`, or inside the `with` block"
            )
        folder = folder_at(path)
        self.session.with_weights(lambda held: save_program(self._compiled, held, folder, sharded))


def start(
    compiled: Compiled,
    weights: Weights,
    session: SessionChoice | Session,
    progress: Progress | None,
    flatten: Callable[[Sequence[Any], Mapping[str, Any]], list[Any]] | None = None,
    unflatten: Callable[[Sequence[Any]], Any] | None = None,
    recompile: Recompile | None = None,
) -> Program:
    """`flatten` and `unflatten` know the model's own containers, where the model is at hand.
    `recompile` serves to find a mesh that fits, if this one does not.
    """
    description = compiled.description
    executable = description.executable
    report = describe(executable, description.examples, description.aliases)
    check_fit(description, recompile, options_of(session))
    opened = open_session(executable, weights, session, progress and partial(progress, "loading"))
    return Program(opened, report, flatten, unflatten, compiled)


def compile_and_start(compilation: Compilation, imported: "Imported | None" = None) -> Program:
    """With `imported`, calls take and give the model's own kinds of container."""
    if missing := compilation.missing_weights():
        return without_weights(compilation.compile(), missing)
    devices.require(compilation.code.target.name)
    weights, compiled = compilation.weights, compilation.compile()
    flatten, unflatten = (imported.flatten, imported.unflatten) if imported else (None, None)
    session, progress = compilation.options.session, compilation.progress
    return start(compiled, weights, session, progress, flatten, unflatten, compilation.recompile)


def without_weights(compiled: Compiled, missing: Sequence[str]) -> Program:
    """A program with a report and no workers. `missing` are the weights that have no values."""
    description = compiled.description
    report = describe(description.executable, description.examples, description.aliases)
    more = f" and {len(missing) - 1} more" * (len(missing) > 1)
    reason = (
        f'the program has no weights, only its report: "{missing[0]}"{more} came from the meta '
        "device; compile it again with `weights=` a checkpoint"
    )
    return Program(reason, report, None, None, compiled)
