"""From the errors of a program's values to a verdict, with the first op that diverges."""

import math
from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from meshloom.core.executable import Executable
from meshloom.driver.options import Progress
from meshloom.driver.reference.sites import module_of, name_of, source_of
from meshloom.inspection.verify.observation import Comparison
from meshloom.inspection.verify.predictions import compare_predictions
from meshloom.inspection.verify.verdict import Parting, Verdict
from meshloom.passes.probes import ProbePoint

_Errors = Mapping[tuple[int, ProbePoint], float]

_EMPTY = "the results have no elements, so nothing was compared"
_NAN = "the reference has NaN too, so these inputs or the model itself are at fault"
_MISIMPORTED = (
    "the imported graph, run op by op in f32, differs from the source model too, so the cause lies "
    "in the import, or in the source's own rounding; the table of modules compares with that graph"
)
_HIDDEN = (
    "the fault goes away when every value is observed, so it is in fusion, scheduling or memory "
    "planning; the place named is the first whose value is wrong when the ops before it are not "
    "observed, and the table of modules does not show it"
)


def _first(errors: _Errors, causes: Set[int], tolerance: float) -> tuple[int, ProbePoint] | None:
    parted = (key for key, error in errors.items() if error > tolerance)
    return min((key for key in parted if key[1].position in causes), default=None)


def _bisected(comparison: Comparison, causes: Set[int], tolerance: float) -> _Errors:
    """The errors at the earliest cut through the graph that shows the fault.

    Only the values that cross the cut are observed, so all before it is compiled as it really is.
    """
    sites = comparison.model.sites
    cuts = sorted({site.position + 1 for site in sites.values if site.position in causes})
    found: _Errors = {}
    while cuts:
        middle = len(cuts) // 2
        errors = comparison.observe(sites.crossing(cuts[middle])).sites
        if _first(errors, causes, tolerance) is None:
            cuts = cuts[middle + 1 :]
        else:
            cuts, found = cuts[:middle], errors
    return found


class Standard(NamedTuple):
    """What a program is held to. `logits` are positions among the results."""

    tolerance: float
    logits: Sequence[int]
    max_kl: float
    max_misses: float


def judge(
    comparison: Comparison,
    real: Executable,
    standard: Standard,
    observed: int,
    notes: list[str],
    progress: Progress,
) -> Verdict:
    """All calls decide. Values are observed in the first `observed`, or up to one that fails."""
    tolerance, logits, *limits = standard
    results, refusal = comparison.run(real)
    by_call = comparison.deviations(results)
    outputs = [max(each) for each in zip(*by_call, strict=True)]
    pairs = [(a[n], b[n]) for a, b in zip(results, comparison.wanted, strict=True) for n in logits]
    predictions = compare_predictions(pairs, *limits)
    notes = notes + [_NAN] * comparison.is_reference_nan
    notes += [_EMPTY] * (not any(array.size for each in comparison.wanted for array in each))
    failed = (n for n, errors in enumerate(by_call, 1) if max(errors, default=0) > tolerance)
    comparison = comparison.up_to(max(observed, next(failed, 0)))
    modules, first = _locate(comparison, real, outputs, tolerance, notes, progress)
    names = ["output"] if len(outputs) == 1 else [f"output.{n}" for n in range(len(outputs))]
    errors = dict(zip(names, outputs, strict=True))
    return Verdict(tolerance, errors, modules, first, notes, predictions, refusal)


def _locate(
    comparison: Comparison,
    real: Executable,
    outputs: Sequence[float],
    tolerance: float,
    notes: list[str],
    progress: Progress,
) -> tuple[dict[str, float], Parting | None]:
    """The error of each module, and where the program first parts. It may add a note."""
    sites, windows = comparison.model.sites, list(comparison.windows(real))
    progress("comparing", 0, len(windows) + 1)
    errors: dict[tuple[int, ProbePoint], float] = {}
    is_reproduced = True
    for done, window in enumerate(windows, 1):
        progress("comparing", done, len(windows) + 1)
        # What earlier windows saw is seen again, this time from ops that are not observed.
        seen = comparison.observe(window | sites.crossing(min(window).position))
        is_reproduced &= max(seen.outputs, default=0) > tolerance
        again = (key for key in seen.sites.keys() & errors.keys() if errors[key] <= tolerance)
        is_reproduced &= all(seen.sites[key] <= 2 * tolerance for key in again)
        errors = seen.sites | errors
    modules: dict[str, float] = {}
    for (_, site), error in sorted(errors.items(), key=lambda item: item[0][1]):
        name = module_of(sites.ops[site.position])
        modules[name] = max(error, modules.pop(name, 0.0))

    first = None
    failing = [v for v, e in zip(sites.results, outputs, strict=True) if e > tolerance]
    if failing and _is_misimported(comparison, tolerance):
        notes.append(_MISIMPORTED)
    elif failing:
        causes = sites.leading_to(failing)
        suspects: _Errors = errors if is_reproduced else {}
        if _first(suspects, causes, tolerance) is None:
            suspects = _bisected(comparison, causes, tolerance)
            notes += [_HIDDEN] * (bool(suspects) and not is_reproduced)
        # Rounding that passes the tolerance on the way is not what made a result infinite.
        overflows = {key: e for key, e in suspects.items() if e == max(outputs) == math.inf}
        if key := _first(overflows, causes, tolerance) or _first(suspects, causes, tolerance):
            op = sites.ops[key[1].position]
            first = Parting(module_of(op), name_of(op), source_of(op), key[0], suspects[key])
    progress("comparing", len(windows) + 1, len(windows) + 1)
    return modules, first


def _is_misimported(comparison: Comparison, tolerance: float) -> bool:
    if comparison.source is None or comparison.is_reference_nan:
        return False
    return max(map(max, comparison.deviations(comparison.evaluated))) > tolerance
