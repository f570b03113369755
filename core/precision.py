"""What the user asks of a compilation's element types."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from enum import Enum
from numbers import Real
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias, get_args

from meshloom.core.convention import listed_calls
from meshloom.core.dtypes import DType
from meshloom.core.errors import CompileError
from meshloom.core.executable import KeptWide
from meshloom.core.quantization import MIN_BLOCK, ROUNDED, Format, format_name

Missing: TypeAlias = Literal["ignore", "warn", "error"]

FLOATS = (DType.F32, DType.F16, DType.BF16)


class PrecisionClass(Enum):
    ALWAYS = "always"
    FOLLOW = "follow"
    NEVER = "never"


def parse_dtype(text: object, what: str = "precision", among: Sequence[DType] = FLOATS) -> DType:
    dtype = DType.spelled(str(getattr(text, "__name__", text)))
    if dtype is None or dtype not in among:
        *others, last = map(str, among)
        raise CompileError(f'there is no {what} "{text}"; there are {", ".join(others)} and {last}')
    return dtype


def check_tolerance(
    tolerance: object, name: str = "tolerance", kind: str = "a relative error"
) -> float:
    if isinstance(tolerance, bool) or not (
        isinstance(tolerance, Real) and 0 <= float(tolerance) < math.inf
    ):
        raise CompileError(f"{name}: expected {kind} such as 1e-2, not {tolerance!r}")
    return float(tolerance)


class Rule(NamedTuple):
    """An op's class and types, written `class[:accumulation[:output]]`. Each has its default."""

    kind: PrecisionClass
    accumulation: DType | None = None
    output: DType | None = None

    @staticmethod
    def of(given: object) -> Rule:
        """From its text, or from a tuple of the same parts."""
        parts = given.split(":") if isinstance(given, str) else given
        if isinstance(parts, list | tuple):
            parts = [part.strip().lower() if isinstance(part, str) else part for part in parts]
        classes = {name: kind for kind in PrecisionClass for name in (kind, kind.value)}
        if not (isinstance(parts, list | tuple) and 0 < len(parts) <= 3 and parts[0] in [*classes]):
            raise CompileError(
                f'{given!r} is no precision class; write "always", "follow" or "never", '
                'or add the accumulation and output types: "always:f32:f16"'
            )
        accumulation, output = (*parts[1:], None, None)[:2]
        wide = DType.F32, DType.F64
        return Rule(
            classes[parts[0]],
            parse_dtype(accumulation, "accumulation type", wide) if accumulation else None,
            parse_dtype(output, "output type") if output else None,
        )

    def __str__(self) -> str:
        return f"{self.kind.value}:{self.accumulation or ''}:{self.output or ''}".rstrip(":")


class Operand(NamedTuple):
    """A symbolic size is its text."""

    shape: tuple[int | str, ...]
    dtype: str


class Op(NamedTuple):
    """What a user's function is told of an op. `module` is its module's path, or ""."""

    name: str
    module: str
    operands: tuple[Operand, ...]
    results: tuple[Operand, ...]
    options: Mapping[str, Any]


Choice: TypeAlias = Rule | Callable[[Op], object]


def _choice(key: object, given: object) -> Choice:
    if not isinstance(key, str) or not key:
        raise CompileError(f"precision: {key!r} must be the name of an op, a module or a weight")
    try:
        return given if callable(given) else Rule.of(given)
    except CompileError as error:
        raise CompileError(f'precision: "{key}": {error}') from None


@dataclass(frozen=True, init=False)
class Precision:
    """`Precision("f16", overrides={"lm_head": "never"})`

    dtype: "f16", "bf16" or "f32". None leaves the model's own types.
    overrides: op names, kernel names, module paths or weights, or globs of those two, each to a
        class ("always", "follow", "never"), to `(class, accumulation type, output type)`, or to a
        function of the op that returns either, or None for the default.
    missing: what a kernel without a class causes: "ignore", "warn" or "error". It is not converted.
    weights: "int8", "fp8" or "int4", to quantise the weights of matmuls and lookups.
    group_size: how many of a channel's elements share a scale. By default all of them do, and 32
        in int4.
    partial_sums: the type in which the partial sums of 16-bit matmuls cross workers. The default
        is f32; "bf16" sends half as much, and rounds each worker's share.
    results: the type of the float results. By default they keep their own.
    calibrate: the inputs of some calls. The few ops that would take the results' relative error on
        them past `tolerance`, by default 1e-2, stay in f32.
    """

    dtype: DType | None
    overrides: tuple[tuple[str, Choice], ...]
    missing: Missing
    weights: Format | None
    group_size: int | None
    partial_sums: DType | None
    results: DType | None
    calibrate: tuple[Any, ...] | None = field(repr=False)
    tolerance: float | None
    kept_wide: tuple[KeptWide, ...]
    """What calibration decided. It takes the place of the batches in a compilation's options."""

    registered: ClassVar[dict[str, Choice]] = {}

    def __init__(
        self,
        dtype: object = "bf16",
        *,
        overrides: Mapping[str, object] | None = None,
        missing: Missing = "warn",
        weights: str | None = None,
        group_size: int | None = None,
        partial_sums: object = None,
        results: object = None,
        calibrate: Iterable[Any] | None = None,
        tolerance: float | None = None,
    ) -> None:
        def optional(text: object, what: str) -> DType | None:
            return None if text is None else parse_dtype(text, what)

        if not isinstance(overrides := {} if overrides is None else overrides, Mapping):
            raise CompileError('precision: overrides must be a dict, such as {"lm_head": "never"}')
        if str(missing) not in get_args(Missing):
            raise CompileError(
                f'precision: missing is "ignore", "warn" or "error", not {missing!r}'
            )
        if (weights := None if weights is None else format_name(weights)) not in (None, *ROUNDED):
            raise CompileError(f'precision: weights is "int8", "fp8" or "int4", not {weights!r}')
        if group_size is not None and not (type(group_size) is int and group_size >= MIN_BLOCK):
            raise CompileError(f"precision: a group has {MIN_BLOCK} or more, not {group_size!r}")
        if group_size and not weights:
            raise CompileError('precision: a group size needs weights of "int8", "fp8" or "int4"')
        vars(self).update(
            weights=weights,
            group_size=group_size,
            dtype=optional(dtype, "precision"),
            overrides=tuple((key, _choice(key, given)) for key, given in overrides.items()),
            missing=missing,
            partial_sums=optional(partial_sums, "type for partial sums"),
            results=optional(results, "type for results"),
        )
        vars(self).update(calibrate=None, tolerance=None, kept_wide=())
        if calibrate is not None:
            if not (self.weights or (self.dtype and self.dtype.is_narrow)):
                raise CompileError(
                    'precision: calibrate is for "f16", "bf16" and quantised weights'
                )
            wanted = check_tolerance(1e-2 if tolerance is None else tolerance)
            vars(self).update(calibrate=listed_calls(calibrate, "calibrate"), tolerance=wanted)
        elif tolerance is not None:
            raise CompileError("precision: a tolerance needs inputs to measure on; add calibrate=")

    @staticmethod
    def of(given: object) -> Precision:
        """Whatever `precision=` takes."""
        return given if isinstance(given, Precision) else Precision(given)

    @classmethod
    def register(cls, name: str, rule: object) -> None:
        """Gives every op or kernel of this name a rule, as in `overrides`. None removes it."""
        if rule is None:
            cls.registered.pop(name, None)
        else:
            cls.registered[name] = _choice(name, rule)

    def changed(self, **fields: object) -> Precision:
        """A copy. The fields are as they are held, not as the constructor takes them."""
        vars(new := copy(self)).update(fields)
        return new

    @property
    def conversion(self) -> dict[str, int | str]:
        """The arguments that still count once the rules are marks on a module's ops."""
        names = "dtype", "weights", "group_size", "partial_sums", "results"
        given = {name: value for name in names if (value := getattr(self, name))}
        return {name: v.text if isinstance(v, DType) else v for name, v in given.items()}

    @property
    def without_rules(self) -> Precision:
        """What is left to do once the ops are marked with their rules."""
        return self if self == OWN else self.changed(overrides=(), missing="ignore")

    @property
    def has_rules(self) -> bool:
        return bool(self.overrides or self.registered)


OWN = Precision(None)
"""The model's own types."""
