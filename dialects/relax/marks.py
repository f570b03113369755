"""The attributes that tell later passes, above all `to-mixed-precision`, about one op or weight.

| attribute           | on         | says                                                       |
| `relax.precision`   | op, call   | its rule, such as `"never"` or `"always:f32:f16"`          |
| `relax.op`          | call       | the user's operator that it is a use of                    |
| `relax.class`       | call       | that operator's own rule, which any other beats            |
| `dist.partial_sums` | op, call   | the type in which its partial sums cross workers           |
| `relax.narrowed`    | op, call   | it rounds to f16 what the source model did not, and what   |
| `relax.top_k`       | call       | it is what `relax.topk` became, with these options         |
| `relax.check`       | call       | it only looks for faults, and stays where it is            |
| `relax.backward`    | op, call   | it is part of the backward pass                            |
| `relax.recomputed`  | op         | it repeats a forward op, for the reader with this number   |
| `relax.magnitude`   | weight     | the greatest magnitude among its finite values             |
| `relax.outliers`    | weight     | a few of this vector's values are far above the rest       |
| `relax.floats`      | module     | the weights that were not quantised, each with the reason  |
"""

from xdsl.dialects.builtin import DictionaryAttr, FloatAttr, IntegerAttr, StringAttr, UnitAttr
from xdsl.ir import Attribute, Operation

from meshloom.core.dtypes import DType
from meshloom.core.errors import CompileError
from meshloom.core.precision import Rule, parse_dtype
from meshloom.dialects.relax.function import CHECK
from meshloom.dialects.relax.options import OptionsAttr
from meshloom.dialects.syntax import require

PRECISION, PARTIAL_SUMS, MAGNITUDE = "relax.precision", "dist.partial_sums", "relax.magnitude"
OWN_NAME, OWN_CLASS, NARROWED = "relax.op", "relax.class", "relax.narrowed"
TOP_K = "relax.top_k"
OUTLIERS, LEFT_AS_FLOATS = "relax.outliers", "relax.floats"
BACKWARD, RECOMPUTED = "relax.backward", "relax.recomputed"

ON_OP: dict[str, type[Attribute]] = {
    **dict.fromkeys((PRECISION, PARTIAL_SUMS, OWN_NAME, OWN_CLASS, NARROWED), StringAttr),
    CHECK: UnitAttr,
    TOP_K: OptionsAttr,
    BACKWARD: UnitAttr,
    RECOMPUTED: IntegerAttr,
}
ON_WEIGHT: dict[str, type[Attribute]] = {MAGNITUDE: FloatAttr, OUTLIERS: UnitAttr}


def mark(op: Operation, rule: Rule | str) -> None:
    """Gives one op a rule, which beats overrides and registrations."""
    op.attributes[PRECISION] = StringAttr(str(Rule.of(rule)))


def keep_mark(name: str, old: Operation, new: Operation) -> None:
    if name in old.attributes:
        new.attributes[name] = old.attributes[name]


def marked_rule(op: Operation, attribute: str = PRECISION) -> Rule | None:
    given = op.attributes.get(attribute)
    return Rule.of(given.data) if isinstance(given, StringAttr) else None


def partial_sums_of(op: Operation) -> DType | None:
    given = op.attributes.get(PARTIAL_SUMS)
    return (
        parse_dtype(given.data, "type for partial sums") if isinstance(given, StringAttr) else None
    )


def left_as_floats(module: Operation) -> dict[str, str]:
    given = module.attributes.get(LEFT_AS_FLOATS)
    reasons = given.data.items() if isinstance(given, DictionaryAttr) else ()
    return {name: reason.data for name, reason in reasons if isinstance(reason, StringAttr)}


def verify_marks(op: Operation) -> None:
    try:
        marked_rule(op), marked_rule(op, OWN_CLASS), partial_sums_of(op)
    except CompileError as error:
        require(False, str(error))
