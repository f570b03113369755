"""What `verify` found, and its text."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from meshloom.inspection.text_table import printable, table
from meshloom.inspection.verify.predictions import Predictions


@dataclass(frozen=True)
class Parting:
    """The first op whose value is past the tolerance. `call` counts from 0."""

    module: str
    op: str
    source: str
    call: int
    error: float


@dataclass(frozen=True)
class Verdict:
    """It is true if it has `passed`. Every error is relative, and the worst of all calls.

    outputs: the error of each result of the real program.
    modules: the worst error among each module's own ops, in the order in which they end.
    first: where the two programs part, if they do.
    notes: what was made up, and what could not be checked.
    predictions: how logits compare, if the model gives any.
    refusal: the error that a call of the program raises, as for an overflow of f16.
    reference: what the results were compared with.
    calls: how many were made.
    """

    tolerance: float
    outputs: dict[str, float]
    modules: dict[str, float]
    first: Parting | None
    notes: list[str]
    predictions: Predictions | None = None
    refusal: str | None = None
    reference: str = ""
    calls: int = 0

    @property
    def error(self) -> float:
        return max(self.outputs.values(), default=0.0)

    @property
    def passed(self) -> bool:
        predicts = self.predictions is None or self.predictions.passed
        return self.error <= self.tolerance and predicts and not self.refusal

    def __bool__(self) -> bool:
        return self.passed

    @property
    def summary(self) -> str:
        if self.error <= self.tolerance:
            text = f"the error {_figure(self.error)} is within the tolerance {self.tolerance:g}"
            if self.refusal:
                return f"{text}, but a call is refused: {printable(self.refusal.splitlines()[0])}"
            return text if self.passed else f"{text}, but the logits have {self.predictions}"
        text = f"the error {_figure(self.error)} is past the tolerance {self.tolerance:g}"
        if math.isinf(self.error):
            text = "a result has NaN, or an infinity that the reference lacks"
        if (first := self.first) is None:
            return text
        where = f'{first.op} in "{first.module}"' + f" at {first.source}" * bool(first.source)
        where += f", in call {first.call}" * (first.call > 0)
        return f"{text}\n  first parts at {printable(where)}: {_figure(first.error)}"

    def tables(self) -> str:
        def rows(errors: dict[str, float]) -> list[tuple[str, str, str]]:
            return [(n, _figure(e), "past" * (e > self.tolerance)) for n, e in errors.items()]

        parts = [
            table(("module", "error", ""), rows(self.modules)),
            table(("result", "error", ""), rows(self.outputs)),
            f"compared with {self.reference} in {self.calls} call{'s' * (self.calls != 1)}"
            + f"\nthe logits have {self.predictions}" * bool(self.predictions),
            "\n".join(f"note: {printable(note)}" for note in self.notes),
        ]
        return "\n\n".join(filter(None, parts))

    def __str__(self) -> str:
        return f"{self.tables()}\n\n{'passed' if self.passed else 'failed'}: {self.summary}"

    def as_json(self) -> dict[str, Any]:
        """JSON has no infinity, so such an error is None."""

        def plain(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: plain(item) for key, item in value.items()}
            return None if value == math.inf else value

        return dict(plain({"passed": self.passed, "error": self.error, **asdict(self)}))


def _figure(error: float) -> str:
    return "not finite" if math.isinf(error) else f"{error:.2e}"
