"""Searching for the fastest tilings, by timing each kernel inside the whole program.

Round `n` gives every kernel its tiling `n` at once, so a search takes as many rounds as the longest
list of tilings, however many kernels there are.
"""

import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp

from meshloom.core.errors import ExecutionError
from meshloom.core.executable import Executable
from meshloom.core.sizes import evaluate
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.rewriting import Kernels
from meshloom.dialects.tir.ops import FuncOp
from meshloom.driver.options import CodeOptions, Progress
from meshloom.driver.pass_manager.pipeline import graph_passes, kernel_passes
from meshloom.driver.pass_manager.runner import run_passes
from meshloom.driver.tuned import remember
from meshloom.lowering.assemble import assemble, entry_ops, step_origins
from meshloom.passes.schedule.choices import choice_name, scheduled
from meshloom.runtime.arrays import Array
from meshloom.runtime.session.options import SessionChoice
from meshloom.runtime.session.session import open_session
from meshloom.runtime.session.signature import bind_inputs
from meshloom.runtime.weights.checkpoint import Weights

_CLEAR_GAIN = 0.97
"""A tiling must take less than this share of the default's time, or the gain may be noise."""


class TimedCalls(NamedTuple):
    """What a search runs: the inputs of one or more calls, in a session of this kind."""

    weights: Weights
    calls: Sequence[Sequence[Array]]
    session: SessionChoice


class _Site(NamedTuple):
    """A choice among that many `tilings`, which the trial's `call` meets at these `ops`."""

    tilings: int
    call: int
    ops: list[int]


@dataclass(frozen=True)
class _Search:
    fused: ModuleOp
    options: CodeOptions
    trial: TimedCalls

    def build(self, picks: Mapping[str, int]) -> tuple[Executable, list[int]]:
        """The executable, and for each of its steps the position of the op that it runs."""
        module, target = self.fused.clone(), self.options.target
        run_passes(kernel_passes(target, {**dict(self.options.tuned), **picks}), module)
        return assemble(module, target), step_origins(module, target.name)

    def sites(self) -> dict[str, _Site]:
        """The choices that the trial meets, and that no earlier search has settled."""
        executable, kernels, target = self.build({})[0], Kernels(self.fused), self.options.target
        settled, ranks = dict(self.options.tuned), executable.mesh.rank_values(0)
        shapes = ([each.shape for each in inputs] for inputs in self.trial.calls)
        sizes = [{**bind_inputs(executable, each), **ranks} for each in shapes]
        found: dict[str, _Site] = {}
        for position, op in enumerate(entry_ops(self.fused)):
            if not (
                isinstance(op, CallTIROp) and isinstance(kernels.written[op.kernel_name], FuncOp)
            ):
                continue
            kernel = kernels.of(op)
            choices = () if kernel.is_scheduled else scheduled(kernel, target, {}).choices
            for number, (conditions, tilings) in enumerate(choices):
                name = choice_name(kernel, target, number)
                holds = [all(evaluate(b - a, each) >= 0 for a, b in conditions) for each in sizes]
                if tilings > 1 and any(holds) and name not in settled:
                    found.setdefault(name, _Site(tilings, holds.index(True), [])).ops.append(
                        position
                    )
        return found

    def time(self, sites: Mapping[str, _Site], picks: Mapping[str, int]) -> dict[str, float]:
        """The seconds that the ops of each site take."""
        executable, ops = self.build(picks)
        seconds: dict[tuple[int, int], float] = defaultdict(float)
        with closing(open_session(executable, self.trial.weights, self.trial.session)) as session:
            for call in sorted({site.call for site in sites.values()}):
                for op, time in zip(ops, session.time_steps(self.trial.calls[call]), strict=True):
                    seconds[call, op] += time or 0.0
        return {name: sum(seconds[s.call, op] for op in s.ops) for name, s in sites.items()}


def tune(
    module: ModuleOp, options: CodeOptions, trial: TimedCalls, progress: Progress | None
) -> CodeOptions:
    """The options with the fastest tilings for the trial, which are also remembered."""
    search = _Search(module.clone(), options, trial)
    run_passes(graph_passes(options.target, options.precision), search.fused)
    sites = search.sites()
    rounds = max((site.tilings for site in sites.values()), default=0)
    times: dict[str, dict[int, float]] = {name: {} for name in sites}
    for pick in range(rounds):
        if progress:
            progress("tuning", pick, rounds)
        tried = {name: site for name, site in sites.items() if pick < site.tilings}
        try:
            found = search.time(tried, dict.fromkeys(tried, pick))
        except ExecutionError as error:
            if pick == 0:
                raise
            reason = str(error).strip().splitlines()[-1]
            warnings.warn(f"tuning skips round {pick + 1} of {rounds}: {reason}", stacklevel=2)
            continue
        for name, seconds in found.items():
            times[name][pick] = seconds * (_CLEAR_GAIN if pick == 0 else 1)
    best = {name: min(each, key=each.__getitem__) for name, each in times.items()}
    if best:
        remember(options.target, best)
    if progress and rounds:
        progress("tuning", rounds, rounds)
    return replace(options, tuned=tuple(sorted({**dict(options.tuned), **best}.items())))
