"""What the model gives in its own framework, for the calls that it accepts."""

from collections.abc import Collection, Sequence
from typing import Any

from meshloom.core.errors import Error
from meshloom.frontends.failures import quiet
from meshloom.frontends.imported import Imported
from meshloom.runtime.arrays import Array, to_numpy, to_torch
from meshloom.runtime.weights.checkpoint import Weights

Calls = Sequence[Sequence[Array]]


class SourceError(Error):
    """The framework could not run the model. Its cause says why."""


def source_results(
    imported: Imported, weights: Weights, replaced: Collection[str], calls: Calls
) -> list[list[Array]]:
    """The weights named in `replaced` take the place of the model's own."""
    assert imported.source is not None
    given: Any = to_torch if imported.convention.from_torch else lambda array: array
    values = {name: given(weights[name].read()) for name in replaced}
    try:
        with quiet():
            results = imported.source.results(values, [list(map(given, each)) for each in calls])
        return [list(map(to_numpy, each)) for each in results]
    except Exception as error:
        raise SourceError from error
