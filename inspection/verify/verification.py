"""Comparing a compiled program with the model that it came from."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Integral
from typing import NamedTuple

from meshloom.core.dtypes import DType
from meshloom.core.errors import CompileError, Error, ModelError
from meshloom.core.executable import Executable, reads
from meshloom.core.precision import check_tolerance
from meshloom.dialects.dist import LOCAL_VIEW
from meshloom.dialects.local_call import LocalCallOp
from meshloom.dialects.relax.function import entry_function, parameters
from meshloom.dialects.relax.types import spec_of
from meshloom.driver.compilation import Compilation
from meshloom.driver.graph_compilation import GraphCompilation
from meshloom.driver.reference.calls import check_inputs
from meshloom.driver.reference.evaluator import unsharded_kernel
from meshloom.driver.reference.sites import Sites, module_of
from meshloom.driver.weights import find_weights, meta_weights
from meshloom.frontends.failures import summary
from meshloom.frontends.imported import Imported, Source
from meshloom.inspection.verify.locating import Standard, judge
from meshloom.inspection.verify.observation import Comparison, Model
from meshloom.inspection.verify.predictions import named_logits
from meshloom.inspection.verify.samples import resized_calls, seeded_inputs, seeded_weights
from meshloom.inspection.verify.source import SourceError, source_results
from meshloom.inspection.verify.verdict import Verdict
from meshloom.runtime.arrays import Array, to_numpy
from meshloom.runtime.targets import devices
from meshloom.runtime.weights.checkpoint import Weights, combine
from meshloom.runtime.weights.traits import traits


class _Limits(NamedTuple):
    """The relative error; and for logits, the KL divergence and the share of clear misses."""

    error: float
    kl: float
    misses: float


_LIMITS: dict[DType | str, _Limits] = {
    DType.F32: _Limits(1e-4, 1e-4, 0),
    DType.F16: _Limits(1e-2, 1e-3, 0),
    DType.BF16: _Limits(5e-2, 3e-2, 0.02),
    "int8": _Limits(1e-1, 4e-2, 0.05),
    "fp8": _Limits(2e-1, 1e-1, 0.1),
    **dict.fromkeys(("int4", "fp4"), _Limits(5e-1, 5e-1, 0.25)),
}
_GRAPH = "the imported graph in f32"

Calls = Callable[[Executable], Sequence[Sequence[Array]]]
"""Gives the inputs of each call. Some can be made only once the program says what it takes."""


@dataclass
class Verification:
    """What is the same for every kind of model. It gathers its `notes` as it goes."""

    tolerance: float | None = None
    seed: int = 0
    max_kl: float | None = None
    logits: bool = False
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.tolerance is not None:
            self.tolerance = check_tolerance(self.tolerance)
        if self.max_kl is not None:
            self.max_kl = check_tolerance(self.max_kl, "max_kl", "a KL divergence")
        if not isinstance(self.seed, Integral) or self.seed < 0:
            raise CompileError(f"seed: expected an integer of 0 or more, not {self.seed!r}")

    def of_graph(
        self,
        compilation: GraphCompilation,
        calls: Calls,
        reference: Imported | None = None,
        resizes: bool = False,
    ) -> Verdict:
        """If it `resizes`, calls of other sizes follow the given ones."""
        imported, weights = compilation.imported, compilation.given_weights
        if missing := compilation.missing_weights():
            raise ModelError(f'verify runs the model, but "{missing[0]}" has no values')
        is_bare = weights is None and not (imported.convention.from_torch or imported.weights)
        if is_bare and not (reference and reference.weights):
            weights = seeded_weights(imported.module, self.seed)
            self.notes += ["the weights are seeded, since none were given"] * bool(weights)
        compilation.weights = source = find_weights(imported, weights, complete=reference is None)
        if reference is None:
            model = _Reference(imported, source, weights is not None)
            return self._verdict(compilation, calls, model, resizes=resizes)
        _check_reference(imported, reference)
        theirs = find_weights(reference, None, complete=False)
        other = _Reference(reference, combine(theirs, source), bool(meta_weights(reference)))
        compilation.weights = combine(source, theirs)
        return self._verdict(compilation, calls, other, resizes=resizes)

    def examples(
        self, imported: Imported, executable: Executable, sizes: Mapping[str, int] | None = None
    ) -> list[Array]:
        """The model's own, unless other sizes are asked for."""
        if imported.examples and not sizes:
            return list(map(to_numpy, imported.examples))
        return seeded_inputs(executable, self.seed, sizes or {})

    def of_step(
        self, compilation: Compilation, calls: Sequence[Sequence[Array]], source: Source, first: int
    ) -> Verdict:
        """Of a language model, whose first result is its logits. `first` calls are looked into."""
        self.logits, imported = True, replace(compilation.imported, source=source)
        reference = _Reference(imported, compilation.weights, False)
        return self._verdict(compilation, lambda _: calls, reference, observed=first)

    def _verdict(
        self,
        compilation: Compilation,
        calls: Calls,
        reference: _Reference,
        *,
        resizes: bool = False,
        observed: int | None = None,
    ) -> Verdict:
        devices.require(compilation.code.target.name)
        if LOCAL_VIEW in (module := compilation.imported.module).attributes:
            raise ModelError("the module is one worker's already; verify the one that it came from")
        real = compilation.executable()
        model = Model(module, compilation.weights, Sites(module, compilation.judged_results))
        given = list(calls(real))
        other, more = model, resized_calls(real, given[0]) if resizes else []
        if (theirs := reference.imported.module) is not module:
            other, more = Model(theirs, reference.weights, Sites(theirs)), []
            _check_fit(other, given)
        # What one call leaves behind shows only in the next.
        observed = observed or max(len(given), 1 + bool(real.states))
        given *= 2 if len(given) == 1 else 1
        if compilation.options.tune:
            compilation.tune(given[:1])
            real = compilation.executable()
        self.notes += _unchecked(other.sites)
        more, source = self._run_source(reference, given, more)
        code, session = compilation.decided(), compilation.options.session_options
        comparison = Comparison(model, other, code, given + more, session, source, len(given))
        standard = self._standard(compilation, _usual_limits(real, model, compilation))
        verdict = judge(comparison, real, standard, observed, self.notes, compilation.progress)
        name = reference.imported.source.name if source and reference.imported.source else _GRAPH
        return replace(verdict, reference=name, calls=len(comparison.calls))

    def _run_source(
        self, reference: _Reference, given: list[Sequence[Array]], more: list[list[Array]]
    ) -> tuple[list[list[Array]], list[list[Array]] | None]:
        """Those of `more` that suit the model, and its results in all the calls."""
        imported, weights, replaces = reference
        if imported.source is None:
            return more, None
        own = (p.name for p in parameters(entry_function(imported.module)) if p.role == "weight")
        run = partial(source_results, imported, weights, list(own) if replaces else [])

        def suits(call: Sequence[Array]) -> bool:
            with suppress(SourceError):
                return not any((array != array).any() for array in run([call])[0])
            return False

        more = list(filter(suits, more))
        try:
            return more, run(given + more)
        except SourceError as error:
            cause = summary(error.__cause__ or error)
            self.notes.append(
                f"{imported.source.name} cannot run the model ({cause}), "
                "so the reference shares the importer with the program"
            )
            return [], None

    def _standard(self, compilation: Compilation, usual: _Limits) -> Standard:
        """Who allows a greater error allows more of the predictions too."""
        asked = self.tolerance, compilation.code.precision.tolerance, usual.error
        tolerance = next(each for each in asked if each is not None)
        growth = max(tolerance / usual.error, 1) ** 2
        max_kl = usual.kl * growth if self.max_kl is None else self.max_kl
        misses = min(max(usual.misses, max_kl / 2), 1) if max_kl > usual.kl else usual.misses
        results = compilation.imported.convention.results
        logits = (
            [0] if self.logits else list(named_logits(results, compilation.imported.result_name))
        )
        return Standard(tolerance, logits, max_kl, misses)


class _Reference(NamedTuple):
    """If it `replaces`, its source model runs on these weights, and not on its own."""

    imported: Imported
    weights: Weights
    replaces: bool


def _usual_limits(real: Executable, model: Model, compilation: Compilation) -> _Limits:
    """Those of the coarsest numbers that the program rounds to, or that the model computes in.

    The reference has a quantised checkpoint's own values, which it may dequantise in f16.
    """
    loaded = (read.quantized for weight in real.weights for read in reads(weight.recipe))
    exact = (
        () if compilation.code.precision.weights else traits(compilation.weights, outliers=False)
    )
    used: set[DType | str] = {DType.F16 if q.source in exact else q.format for q in loaded if q}
    used |= {DType.F32, *(tensor.dtype for tensor in real.tensors)}
    used |= {spec_of(value).dtype for value in model.sites.values.values()}
    return max(_LIMITS[each] for each in used & _LIMITS.keys())


def _unchecked(sites: Sites) -> list[str]:
    return [
        f'@{op.kernel_name} in "{module_of(op)}" fits only one worker\'s shards, so the reference '
        "runs it as written; to check the kernel itself, give a reference model without it"
        for op in sites.ops
        if isinstance(op, LocalCallOp) and unsharded_kernel(op) is None
    ]


def _check_reference(imported: Imported, reference: Imported) -> None:
    def signature(each: Imported) -> tuple[int, int]:
        function = entry_function(each.module)
        inputs = sum(p.role == "input" for p in parameters(function))
        return inputs, len(function.function_type.outputs)

    if (theirs := signature(reference)) != (own := signature(imported)):
        raise ModelError(
            "reference: it has {} inputs and {} results, and the model {} and {}".format(
                *theirs, *own
            )
        )


def _check_fit(reference: Model, calls: Sequence[Sequence[Array]]) -> None:
    try:
        for inputs in calls:
            check_inputs(reference.module, inputs)
    except Error as error:
        raise ModelError(f"reference: {error}") from None
