"""Running matmuls in 16 bits, and the numerically sensitive ops in f32."""

import runpy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.utils.arg_spec import ArgSpec

from meshloom.core.dtypes import DType
from meshloom.core.errors import CompileError
from meshloom.core.precision import Precision
from meshloom.passes.precision.classify import classify
from meshloom.passes.precision.convert import convert
from meshloom.passes.simplify.flatten import flatten


@contextmanager
def _registering(path: str | None) -> Iterator[None]:
    """What a file registers holds only for the pass that names it."""
    before = dict(Precision.registered)
    try:
        if path is not None:
            try:
                runpy.run_path(path)
            except Exception as error:
                raise CompileError(f"to-mixed-precision: cannot run {path}: {error}") from error
        yield
    finally:
        Precision.registered = before


@dataclass(frozen=True)
class ToMixedPrecision(ModulePass):
    """Converts each operator by its class, casting each value once. Results keep their types.

    Matmuls, attention and embedding tables always convert. Exponentials, norms, sums and residual
    additions never do. The rest convert if their operands already have. All accumulate in f32.
    What constants or weights take out of range stays in f32, as do the angles of a sine and the
    steps of a norm or softmax. With `dtype=f32`, 16-bit operators are converted to f32.

    The options are those of `Precision`. An override is `"NAME=RULE"`, and `rules` is a Python file
    that calls `Precision.register`.
    """

    name = "to-mixed-precision"
    dtype: Literal["bf16", "f16", "f32"] | None = "bf16"
    overrides: tuple[str, ...] = ()
    rules: str | None = None
    missing: Literal["ignore", "warn", "error"] = "warn"
    weights: str | None = None
    group_size: int | None = None
    partial_sums: str | None = None
    results: str | None = None

    @staticmethod
    def of(precision: Precision) -> "ToMixedPrecision":
        """Without the overrides, which may be functions."""
        names = ("dtype", "missing", "weights", "group_size", "partial_sums", "results")
        values = {name: getattr(precision, name) for name in names}
        written: dict[str, Any] = {
            k: v.text if isinstance(v, DType) else v for k, v in values.items()
        }
        return ToMixedPrecision(**written)

    @property
    def precision(self) -> Precision:
        pairs = [entry.rpartition("=") for entry in self.overrides]
        for name, _, rule in pairs:
            if not name:
                raise CompileError(f'{self.name}: write an override as "NAME=RULE", not "{rule}"')
        return Precision(
            self.dtype,
            overrides={name: rule for name, _, rule in pairs},
            missing=self.missing,
            weights=self.weights,
            group_size=self.group_size,
            partial_sums=self.partial_sums,
            results=self.results,
        )

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        precision = self.precision
        flatten(op)
        with _registering(self.rules):
            classify(op, precision)
        convert(op, precision)


def configured(precision: Precision, options: Mapping[str, Any]) -> Precision:
    """A compilation's precision, with these options of the pass in place of its own."""
    if "rules" in options:
        raise CompileError("to-mixed-precision.rules: in a compilation, call Precision.register")
    wanted = replace(ToMixedPrecision.of(precision), **options).precision
    return precision.changed(**{name: getattr(wanted, name) for name in options})


@dataclass(frozen=True)
class ConvertMarked(ModulePass):
    """`to-mixed-precision` in a compilation, which classifies the ops before it changes any."""

    name = ToMixedPrecision.name
    precision: Precision

    def spec(self, *, include_default: bool = False) -> ArgSpec:
        return ToMixedPrecision.of(self.precision).spec(include_default=include_default)

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        assert not self.precision.overrides, "the overrides must be marks by now"
        convert(op, self.precision)
