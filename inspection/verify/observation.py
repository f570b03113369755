"""Running a compiled program with some of its values as extra results, beside the reference."""

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from meshloom.core.executable import Executable
from meshloom.core.sizes import evaluate, product
from meshloom.dialects.relax.types import spec_of
from meshloom.driver.options import CodeOptions
from meshloom.driver.pass_manager.pipeline import pipeline
from meshloom.driver.pass_manager.runner import run_passes
from meshloom.driver.reference.calls import results_of
from meshloom.driver.reference.deviation import deviation
from meshloom.driver.reference.evaluator import Evaluator
from meshloom.driver.reference.sites import Sites
from meshloom.lowering.assemble import assemble
from meshloom.passes.probes import ProbePoint, expose, numbered
from meshloom.passes.stages.split_stages import SplitStages
from meshloom.runtime.arrays import Array
from meshloom.runtime.collector import collector_paused
from meshloom.runtime.session.options import SessionChoice
from meshloom.runtime.session.signature import bind_inputs
from meshloom.runtime.weights.checkpoint import Weights

MAX_ELEMENTS = 1 << 26
"""Of all the values that one run observes, over all its calls. Any more take another run."""


class Model(NamedTuple):
    """A flat module before any pass."""

    module: ModuleOp
    weights: Weights
    sites: Sites


class Errors(NamedTuple):
    """`outputs` has the worst call's for each result. `sites` is by call and site."""

    outputs: list[float]
    sites: dict[tuple[int, ProbePoint], float]


@dataclass
class Comparison:
    """The `calls` are made in order, from zeroed state. One program is loaded at a time."""

    model: Model
    reference: Model
    options: CodeOptions
    calls: Sequence[Sequence[Array]]
    session: SessionChoice
    source: Sequence[Sequence[Array]] | None = None
    """The results of each call in the model's own framework, if it has one."""

    joined: int | None = None
    """The calls from this one on are measured together with the first, so that a result of few
    elements is not judged by one that happens to lie near zero.
    """

    def up_to(self, count: int) -> "Comparison":
        """With only the first calls."""
        return replace(self, calls=self.calls[:count], source=self.source and self.source[:count])

    @cached_property
    def wanted(self) -> Sequence[Sequence[Array]]:
        """The reference's results in each call."""
        return self.source or self.evaluated

    @cached_property
    def evaluated(self) -> list[list[Array]]:
        """Those of the imported graph, op by op."""
        evaluator = self._evaluator()
        return [evaluator.call(inputs)[: len(self.model.sites.results)] for inputs in self.calls]

    def deviations(self, results: Sequence[Sequence[Array]]) -> list[list[float]]:
        """For each call, the error of each of the model's results."""

        def error(call: int, n: int) -> float:
            actual, wanted = results[call][n], self.wanted[call][n]
            if self.joined is not None and call >= self.joined and actual.shape == wanted.shape:
                actual = np.append(results[0][n], actual)
                wanted = np.append(self.wanted[0][n], wanted)
            return deviation(actual, wanted)

        count = len(self.model.sites.results)
        return [[error(call, n) for n in range(count)] for call in range(len(self.calls))]

    def run(self, executable: Executable) -> tuple[list[list[Array]], str | None]:
        return results_of(executable, self.model.weights, self.session, self.calls)

    @cached_property
    def is_reference_nan(self) -> bool:
        """Unless it is, a NaN that both sides have on the way is masked later, and so harmless."""
        return any((array != array).any() for arrays in self.wanted for array in arrays)

    def errors_of(self, executable: Executable, exposed: Sequence[ProbePoint] = ()) -> Errors:
        """`exposed` are the sites of the executable's last results."""
        results, _ = self.run(executable)
        outputs = [max(each) for each in zip(*self.deviations(results), strict=True)]
        found, counterparts = (
            Errors(outputs, {}),
            self.model.sites.counterparts(self.reference.sites),
        )

        def compare(
            call: int, seen: dict[ProbePoint, list[Array]], value: SSAValue, wide: Array
        ) -> None:
            if (site := counterparts.get(value)) is not None and site in seen:
                errors = (deviation(each, wide, not self.is_reference_nan) for each in seen[site])
                found.sites[call, site] = max(errors)

        evaluator = self._evaluator()
        for call, given in enumerate(results if exposed else ()):
            seen: dict[ProbePoint, list[Array]] = {}
            for site, array in zip(exposed, given[-len(exposed) :], strict=True):
                seen.setdefault(site, []).append(array)
            evaluator.call(self.calls[call], partial(compare, call, seen))
        return found

    def _evaluator(self) -> Evaluator:
        return Evaluator(self.reference.module, self.reference.weights, wide=True)

    def observe(self, sites: Set[ProbePoint]) -> Errors:
        with collector_paused():
            module = self._placed.clone()
            exposed = expose(module, self.model.sites.ops, sites)
            run_passes(self._passes[1], module)
            executable = assemble(module, self.options.target)
        return self.errors_of(executable, exposed)

    def windows(self, executable: Executable) -> Iterator[set[ProbePoint]]:
        """All sites, in runs that fit in memory."""
        sizes = [bind_inputs(executable, [x.shape for x in inputs]) for inputs in self.calls]
        window, used = set[ProbePoint](), 0
        for site, value in self.model.sites.values.items():
            count = sum(evaluate(product(spec_of(value).shape), each) for each in sizes)
            if window and used + count > MAX_ELEMENTS:
                yield window
                window, used = set(), 0
            window.add(site)
            used += count
        if window:
            yield window

    @cached_property
    def _passes(self) -> tuple[list[ModulePass], list[ModulePass]]:
        """Those that decide types, placements and stages, and those that follow."""
        options = self.options
        passes = pipeline(options.target, options.precision, dict(options.tuned))
        decided = 1 + next(n for n, step in enumerate(passes) if isinstance(step, SplitStages))
        return passes[:decided], passes[decided:]

    @cached_property
    def _placed(self) -> ModuleOp:
        module = numbered(self.model.module)
        run_passes(self._passes[0], module)
        return module
