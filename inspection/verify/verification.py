"""Comparing a compiled program with the unsharded f32 one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral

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
from meshloom.driver.weights import find_weights
from meshloom.frontends.imported import Imported
from meshloom.inspection.verify.locating import judge
from meshloom.inspection.verify.observation import Comparison, Model
from meshloom.inspection.verify.samples import seeded_inputs, seeded_weights
from meshloom.inspection.verify.verdict import Verdict
from meshloom.runtime.arrays import Array, to_numpy
from meshloom.runtime.targets import devices
from meshloom.runtime.weights.checkpoint import combine

_TOLERANCES = {DType.BF16: 5e-2, DType.F16: 1e-2, DType.F32: 1e-4}
_QUANTIZED_TOLERANCES = {"int8": 1e-1, "fp8": 2e-1, "int4": 5e-1, "fp4": 5e-1}

Calls = Callable[[Executable], Sequence[Sequence[Array]]]
"""Gives the inputs of each call. Some can be made only once the program says what it takes."""


@dataclass
class Verification:
    """What is the same for every kind of model. It gathers its `notes` as it goes."""

    tolerance: float | None = None
    seed: int = 0
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.tolerance is not None:
            self.tolerance = check_tolerance(self.tolerance)
        if not isinstance(self.seed, Integral) or self.seed < 0:
            raise CompileError(f"seed: expected an integer of 0 or more, not {self.seed!r}")

    def of_graph(
        self, compilation: GraphCompilation, calls: Calls, reference: Imported | None = None
    ) -> Verdict:
        imported, weights = compilation.imported, compilation.given_weights
        if missing := compilation.missing_weights():
            raise ModelError(f'verify runs the model, but "{missing[0]}" has no values')
        is_bare = weights is None and not (imported.convention.from_torch or imported.weights)
        if is_bare and not (reference and reference.weights):
            weights = seeded_weights(imported.module, self.seed)
            self.notes += ["the weights are seeded, since none were given"] * bool(weights)
        compilation.weights = source = find_weights(imported, weights, complete=reference is None)
        if reference is None:
            return self.verdict(compilation, calls)
        _check_reference(imported, reference)
        theirs = find_weights(reference, None, complete=False)
        other = Model(reference.module, combine(theirs, source), Sites(reference.module))
        compilation.weights = combine(source, theirs)
        return self.verdict(compilation, calls, other)

    def examples(
        self, imported: Imported, executable: Executable, sizes: Mapping[str, int] | None = None
    ) -> list[Array]:
        """The model's own, unless other sizes are asked for."""
        if imported.examples and not sizes:
            return list(map(to_numpy, imported.examples))
        return seeded_inputs(executable, self.seed, sizes or {})

    def verdict(
        self,
        compilation: Compilation,
        calls: Calls,
        reference: Model | None = None,
        count: int | None = None,
    ) -> Verdict:
        """Of the first `count` results, by default all."""
        devices.require(compilation.code.target.name)
        if LOCAL_VIEW in (module := compilation.imported.module).attributes:
            raise ModelError("the module is one worker's already; verify the one that it came from")
        real = compilation.executable()
        model, given = Model(module, compilation.weights, Sites(module, count)), list(calls(real))
        if reference is not None:
            _check_fit(reference, given)
        # What one call leaves in the state shows only in the next.
        given *= 2 if real.states and len(given) == 1 else 1
        if compilation.options.tune:
            compilation.tune(given[:1])
            real = compilation.executable()
        self.notes += _unchecked((reference or model).sites)
        asked = self.tolerance, compilation.code.precision.tolerance, _usual_tolerance(real, model)
        tolerance = next(each for each in asked if each is not None)
        code, session = compilation.decided(), compilation.options.session_options
        comparison = Comparison(model, reference or model, code, given, session)
        return judge(comparison, real, tolerance, self.notes, compilation.progress)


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
