"""`verify`: comparing a compiled program with the unsharded f32 one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from meshloom.core.dtypes import DType
from meshloom.core.errors import CompileError, Error, ModelError
from meshloom.core.executable import Executable, reads
from meshloom.core.mesh import Mesh
from meshloom.core.precision import Precision, check_tolerance
from meshloom.core.targets import TargetName
from meshloom.dialects.dist import LOCAL_VIEW
from meshloom.dialects.local_call import LocalCallOp
from meshloom.dialects.relax.function import entry_function, parameters
from meshloom.dialects.relax.types import spec_of
from meshloom.driver import tuning
from meshloom.driver.annotate import Shard
from meshloom.driver.arguments import check_arguments
from meshloom.driver.building import Dynamic, build_copy, decide_precision, import_model
from meshloom.driver.options import Options, Progress
from meshloom.driver.reference.calls import check_inputs, flat_calls
from meshloom.driver.reference.evaluator import unsharded_kernel
from meshloom.driver.reference.sites import Sites, module_of
from meshloom.driver.staging import Staging
from meshloom.driver.weights import find_weights, meta_weights
from meshloom.frontends.formats import is_model_file
from meshloom.frontends.imported import Imported
from meshloom.inspection.verify.locating import judge
from meshloom.inspection.verify.observation import Comparison, Model
from meshloom.inspection.verify.samples import seeded_inputs, seeded_weights
from meshloom.inspection.verify.verdict import Verdict
from meshloom.llm.language_model import LanguageModel, silent
from meshloom.llm.spread import Spread
from meshloom.runtime.arrays import Array, to_numpy
from meshloom.runtime.saved.folder import is_saved
from meshloom.runtime.session.options import SessionChoice, check_kind
from meshloom.runtime.weights.checkpoint import Weights, combine

_TOLERANCES = {DType.BF16: 5e-2, DType.F16: 1e-2, DType.F32: 1e-4}
_QUANTIZED_TOLERANCES = {"int8": 1e-1, "fp8": 2e-1}
_TOKENS, _DECODED = 16, 2

Calls = Callable[[Executable], Sequence[Sequence[Array]]]
"""Gives the inputs of each call. Some can be made only once the program says what it takes."""


@dataclass
class Verification:
    """What is the same for every kind of model. It gathers its `notes` as it goes."""

    options: Options
    tolerance: float | None = None
    seed: int = 0
    session: SessionChoice = None
    progress: Progress = silent
    tune: bool = False
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        check_kind(self.session)
        if self.tolerance is None:
            self.tolerance = self.options.precision.tolerance
        else:
            self.tolerance = check_tolerance(self.tolerance)
        if not isinstance(self.seed, Integral) or self.seed < 0:
            raise CompileError(f"seed: expected an integer of 0 or more, not {self.seed!r}")

    def of_graph(
        self, imported: Imported, weights: Any, calls: Calls, reference: Imported | None = None
    ) -> Verdict:
        if weights is None and (missing := meta_weights(imported)):
            raise ModelError(f'verify runs the model, but "{missing[0]}" has no values')
        is_bare = weights is None and not (imported.convention.from_torch or imported.weights)
        if is_bare and not (reference and reference.weights):
            weights = seeded_weights(imported.module, self.seed)
            self.notes += ["the weights are seeded, since none were given"] * bool(weights)
        source = find_weights(imported, weights, complete=reference is None)
        if reference is None:
            return self._verdict(imported, source, calls)
        _check_reference(imported, reference)
        theirs = find_weights(reference, None, complete=False)
        other = Model(reference.module, combine(theirs, source), Sites(reference.module))
        return self._verdict(imported, combine(source, theirs), calls, other)

    def examples(
        self, imported: Imported, executable: Executable, sizes: Mapping[str, int] | None = None
    ) -> list[Array]:
        """The model's own, unless other sizes are asked for."""
        if imported.examples and not sizes:
            return list(map(to_numpy, imported.examples))
        return seeded_inputs(executable, self.seed, sizes or {})

    def of_language_model(
        self, name: str, prompt: object, spread: Spread, context: int | None = None
    ) -> Verdict:
        """`prompt` is text, tokens, or how many to draw. Its last tokens are decoded one by one."""
        if is_saved(Path(name)):
            raise ModelError(
                f"{name} is a saved program, which has no wide weights to compare with; "
                "verify the model that it came from"
            )
        if self.options.precision.calibrate:
            raise ModelError("calibrate: give the model as an nn.Module, with example inputs")
        model = LanguageModel(name, self.progress)
        tokens = self._tokens(model, _TOKENS if prompt is None else prompt)
        context = model.context_for(tokens, 0, context)
        imported, weights, self.options = model.step(context, spread, self.options)
        starts = [0, *range(max(len(tokens) - _DECODED, 1), len(tokens))]
        calls = [
            [np.array([tokens[start:stop]], np.int64), np.arange(start, stop, dtype=np.int64)]
            for start, stop in zip(starts, [*starts[1:], len(tokens)], strict=True)
        ]
        # Only the logits count: the least rounding can tip the choice between two tokens.
        return self._verdict(imported, weights, lambda _: calls, count=1)

    def _tokens(self, model: LanguageModel, prompt: object) -> list[int]:
        if isinstance(prompt, str):
            return model.tokenizer.encode(prompt)
        if isinstance(prompt, int) and prompt > 0:
            drawn = np.random.default_rng(self.seed).integers(model.vocabulary, size=prompt)
            return list(drawn.tolist())
        given = np.atleast_1d(np.squeeze(np.array(prompt, object)))
        if given.ndim != 1 or not all(isinstance(token, Integral) for token in given):
            raise ModelError("inputs: a language model takes a text, or one row of token ids")
        return list(map(int, given))

    def _verdict(
        self,
        imported: Imported,
        weights: Weights,
        calls: Calls,
        reference: Model | None = None,
        count: int | None = None,
    ) -> Verdict:
        if LOCAL_VIEW in imported.module.attributes:
            raise ModelError("the module is one worker's already; verify the one that it came from")
        options = decide_precision(imported, weights, self.options, self.session, self.progress)
        model = Model(imported.module, weights, Sites(imported.module, count))
        real = build_copy(imported, options, self.progress)
        given = list(calls(real))
        if reference is not None:
            _check_fit(reference, given)
        # What one call leaves in the state shows only in the next.
        given *= 2 if real.states and len(given) == 1 else 1
        if self.tune:
            trial = tuning.Trial(weights, given[:1], self.session)
            options = tuning.tune(imported.module, options, trial, self.progress)
            real = build_copy(imported, options, self.progress)
        self.notes += _unchecked((reference or model).sites)
        tolerance = _usual_tolerance(real, model) if self.tolerance is None else self.tolerance
        comparison = Comparison(model, reference or model, options, given, self.session)
        return judge(comparison, real, tolerance, self.notes, self.progress)


def _usual_tolerance(real: Executable, model: Model) -> float:
    """That of the coarsest float that the program stores, or that the model computes in."""
    loaded = (read for weight in real.weights for read in reads(weight.recipe))
    if formats := {read.quantized.format for read in loaded if read.quantized}:
        return max(_QUANTIZED_TOLERANCES[each] for each in formats)
    used = {tensor.dtype for tensor in real.tensors}
    used |= {spec_of(value).dtype for value in model.sites.values.values()}
    return max(_TOLERANCES[dtype] for dtype in {*used, DType.F32} & _TOLERANCES.keys())


def _unchecked(sites: Sites) -> list[str]:
    return [
        f'@{op.kernel_name} in "{module_of(op)}" fits only one worker\'s pieces, so the reference '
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


def _names_language_model(model: object) -> bool:
    if not isinstance(model, str | PathLike):
        return False
    return not is_model_file(Path(model))


def verify(
    model: Any,
    inputs: Any = None,
    *,
    mesh: Mesh | None = None,
    shard: Shard | None = None,
    precision: Precision | str | None = None,
    dynamic: Dynamic | None = None,
    target: TargetName | None = None,
    session: SessionChoice = None,
    weights: Any = None,
    progress: Progress | None = None,
    tune: bool = False,
    memory_limit: int | str | None = None,
    stages: Mapping[str, int] | None = None,
    microbatches: int | None = None,
    tolerance: float | None = None,
    calls: Sequence[Any] | None = None,
    reference: Any = None,
    seed: int = 0,
) -> Verdict:
    """Compares what `compile` would make of these arguments with the unsharded f32 model.

    model: also a Hugging Face name or folder, whose `inputs` are a text or token ids.
    tolerance: the relative error that a result may have. The default follows the precision.
    calls: the inputs of each call to make, in order. The default is `inputs`.
    reference: another model to compare with, such as one without hand-written kernels.
    seed: for inputs that are not given, and for the weights of IR.
    """
    check_arguments(progress, target=target, session=session, tune=tune)
    options = Options.to_run(target, precision)
    verification = Verification(options, tolerance, seed, session, progress or silent, tune)
    if _names_language_model(model):
        others = {"dynamic": dynamic, "weights": weights, "microbatches": microbatches}
        for name, value in (others | {"calls": calls, "reference": reference}).items():
            if value is not None:
                raise ModelError(f"{name}: a language model given by its name takes none")
        spread = Spread.of(mesh, shard, memory_limit, stages)
        return verification.of_language_model(str(model), inputs, spread)
    staging = Staging(stages, microbatches)
    imported = import_model(model, inputs, mesh, shard, dynamic, memory_limit, staging)
    other = None if reference is None else import_model(reference, inputs, None, None, dynamic)
    given = None if calls is None else flat_calls(imported, calls, "calls")
    examples = partial(verification.examples, imported)
    return verification.of_graph(imported, weights, lambda real: given or [examples(real)], other)
