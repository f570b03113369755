"""Deciding, by running a model on the user's batches, which of its ops must stay in f32."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import takewhile

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from meshloom.core.dtypes import DType
from meshloom.core.errors import CompileError
from meshloom.core.executable import Executable, KeptWide
from meshloom.dialects.relax.marks import mark, marked_rule
from meshloom.dialects.relax.types import spec_of
from meshloom.driver.options import CodeOptions, Progress
from meshloom.driver.pass_manager.pipeline import graph_passes
from meshloom.driver.pass_manager.runner import run_passes
from meshloom.driver.reference.calls import flat_calls, results_of
from meshloom.driver.reference.deviation import deviation
from meshloom.driver.reference.evaluator import Evaluator
from meshloom.driver.reference.sites import module_of, name_of, source_of
from meshloom.frontends.imported import Imported
from meshloom.passes.planning.plan_sharding import PlanSharding
from meshloom.passes.precision.classify import Computation
from meshloom.passes.precision.culprits import fewest_wide
from meshloom.passes.precision.to_mixed_precision import ConvertMarked
from meshloom.passes.probes import graph_ops, is_cast, numbered, origin
from meshloom.runtime.arrays import Array
from meshloom.runtime.session.options import SessionChoice
from meshloom.runtime.weights.checkpoint import Weights

Build = Callable[[Imported, CodeOptions], Executable]


def _is_narrow(value: SSAValue) -> bool:
    """A quantised weight lies in bytes."""
    return (dtype := spec_of(value).dtype).is_narrow or dtype is DType.I8


def _keep_wide(module: ModuleOp, positions: Iterable[int]) -> None:
    ops = graph_ops(module)
    for position in positions:
        mark(ops[position], "never")


@dataclass
class _Trials:
    """The error of the model's results over all batches, when only some candidates are 16-bit."""

    imported: Imported
    weights: Weights
    options: CodeOptions
    batches: Sequence[Sequence[Array]]
    session: SessionChoice
    build: Build
    count: int | None

    @cached_property
    def candidates(self) -> list[int]:
        """The positions of the ops that conversion makes 16-bit, and that the user has not marked.

        Canonical forms can give an op a 16-bit operand, and can merge it with an equal op, so the
        module is converted both with and without them.
        """
        own, direct = graph_ops(self.imported.module), numbered(self.imported.module)
        ConvertMarked(self.options.precision).apply(Context(), direct)
        narrowed = {
            origin(op)
            for module in (direct, self._converted(numbered(self.imported.module)))
            for op in graph_ops(module)
            if not is_cast(op) and any(map(_is_narrow, op.operands))
        }
        return [
            position
            for position, op in enumerate(own)
            if position in narrowed and isinstance(op, Computation) and not marked_rule(op)
        ]

    @cached_property
    def wanted(self) -> list[list[Array]]:
        evaluator = Evaluator(self.imported.module, self.weights, wide=True)
        wanted = [evaluator.call(inputs)[: self.count] for inputs in self.batches]
        for number, results in enumerate(wanted):
            if any((array != array).any() for array in results):
                raise CompileError(f"calibrate[{number}]: the model gives NaN even in f32")
        return wanted

    def evaluated(self, narrow: frozenset[int]) -> float:
        """Op by op on one worker, which needs no compilation."""
        evaluator = Evaluator(self._converted(self._marked(narrow)), self.weights, wide=False)
        return self._error(map(evaluator.call, self.batches))

    def compiled(self, narrow: frozenset[int]) -> float:
        executable = self.build(replace(self.imported, module=self._marked(narrow)), self.options)
        results, fault = results_of(executable, self.weights, self.session, self.batches)
        return math.inf if fault else self._error(results)

    def _marked(self, narrow: frozenset[int]) -> ModuleOp:
        _keep_wide(module := self.imported.module.clone(), set(self.candidates) - narrow)
        return module

    def _converted(self, module: ModuleOp) -> ModuleOp:
        passes = graph_passes(self.options.target, self.options.precision)
        run_passes([*takewhile(lambda step: not isinstance(step, PlanSharding), passes)], module)
        return module

    def _error(self, results: Iterable[Sequence[Array]]) -> float:
        """Checks of indices follow the model's own results."""
        calls = zip(results, self.wanted, strict=True)
        pairs = (pair for given, wanted in calls for pair in zip(given, wanted, strict=False))
        return max((deviation(*pair) for pair in pairs), default=0.0)


def _decide(trials: _Trials, tolerance: float, progress: Progress | None) -> dict[int, float]:
    done, candidates = 0, frozenset(trials.candidates)

    def counted(measure: Callable[[frozenset[int]], float]) -> Callable[[frozenset[int]], float]:
        def count(narrow: frozenset[int]) -> float:
            nonlocal done
            if progress:
                progress("calibrating", done, done + 1)
            done += 1
            return measure(narrow)

        return cache(count)

    evaluated, compiled = counted(trials.evaluated), counted(trials.compiled)
    kept = fewest_wide(trials.candidates, evaluated, tolerance)
    # Sharding and fusion round a little differently, and it is the real program that must pass.
    if kept is None or compiled(candidates.difference(kept)) > tolerance:
        kept = fewest_wide(trials.candidates, compiled, tolerance)
    if kept is None:
        raise CompileError(
            f"calibrate: the tolerance {tolerance:g} cannot be met: with every op in f32 that "
            f"calibration may choose, the error is still {compiled(frozenset()):.3g}; raise the "
            "tolerance, or look for 16-bit types in the model, its overrides and its results"
        )
    if progress:
        progress("calibrating", done, done)
    return kept


def calibrated(
    imported: Imported,
    weights: Weights,
    options: CodeOptions,
    session: SessionChoice,
    progress: Progress | None,
    build: Build,
    count: int | None = None,
) -> CodeOptions:
    """Marks the ops to keep in a classified module. The options get them in place of batches.

    Only the first `count` results are measured, by default all.
    """
    precision = options.precision
    if precision.calibrate is None or precision.tolerance is None:
        return options
    batches = flat_calls(imported, precision.calibrate, "calibrate")
    plain = replace(options, precision=precision.changed(calibrate=None, tolerance=None))
    trials = _Trials(imported, weights, plain, batches, session, build, count)
    kept, ops = _decide(trials, precision.tolerance, progress), graph_ops(imported.module)
    _keep_wide(imported.module, kept)
    narrow = " and ".join(str(kind) for kind in (precision.dtype, precision.weights) if kind)
    records = tuple(
        KeptWide(
            module_of(ops[position]),
            name_of(ops[position]),
            source_of(ops[position]),
            f"in {narrow} "
            + ("a result is not finite" if math.isinf(error) else f"the error is {error:.3g}"),
        )
        for position, error in kept.items()
    )
    return replace(plain, precision=plain.precision.changed(kept_wide=records))
