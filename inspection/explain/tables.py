"""The tables and sentences that the terminal and the page both show, with layers folded."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePath
from typing import NamedTuple

from meshloom.core.memory import rounded_bytes
from meshloom.core.sizes import format_shape, in_order
from meshloom.inspection.explain.facts import Estimate, Facts, OpLocation, Origin, Placed, Wide
from meshloom.inspection.explain.grouping import Fold, folded

_ROLES = "weight", "state", "input", "output"
_ORIGINS = {
    "named": "named",
    "default plan": "the default plan",
    "planned": "planned",
    "inferred": "inferred",
    "tied": "tied",
    "default": "whole by default",
    "unknown": "",
}


class TextTable(NamedTuple):
    header: tuple[str, ...]
    rows: list[tuple[str, ...]]

    @staticmethod
    def of(header: str, rows: list[tuple[object, ...]]) -> "TextTable":
        """Leaves out the columns that are empty."""
        texts = [tuple(map(str, row)) for row in rows]
        columns = [c for c in zip(header.split(", "), *texts, strict=True) if any(c[1:])]
        titles, *kept = zip(*columns, strict=True) if columns else [()]
        return TextTable(titles, kept)


def duration(seconds: float) -> str:
    units = ("s", 1), ("ms", 1e-3), ("us", 1e-6)
    unit, size = next((each for each in units if seconds >= each[1]), ("ns", 1e-9))
    return f"{seconds / size:,.1f} {unit}"


def span(amounts: list[int]) -> str:
    return " to ".join(dict.fromkeys(map(rounded_bytes, (min(amounts), max(amounts)))))


def _lines(sites: Iterable[OpLocation]) -> str:
    """`model.py:65,66`, without the folders."""
    found = defaultdict[str, dict[str, None]](dict)
    for file, _, line in (site.source.rpartition(":") for site in sites if site.source):
        found[PurePath(file).name][line] = None
    return " ".join(f"{file}:{','.join(lines)}" for file, lines in found.items())


def origin_text(origin: Origin) -> str:
    names = [f"{name} ({axis})" if origin.sources[1:] else name for axis, name in origin.sources]
    word = "to" if origin.how == "tied" else "from"
    sources = f" {word} {', '.join(names)}" if names else ""
    return _ORIGINS[origin.how] + sources + f", as {origin.asked}" * bool(origin.asked)


def settings(facts: Facts) -> dict[str, str]:
    sizes = ", ".join(f"{name} = {facts.sizes[name]}" for name in in_order(facts.sizes))
    found = {
        "mesh": str(facts.mesh) or "one worker",
        "target": " on ".join(filter(None, (facts.target, facts.arch))),
        "precision": facts.precision,
        "sizes": sizes,
    }
    return {name: text for name, text in found.items() if text}


def estimate_text(estimate: Estimate) -> str:
    return (
        f"{duration(estimate.computation)} in kernels and {duration(estimate.communication)} in "
        f"collectives, by the cost model at {estimate.basis}; not measured"
    )


def memory(facts: Facts) -> TextTable:
    report, is_pipeline = facts.report, len(facts.stages) > 1
    parts = report.weight_bytes, report.state_bytes, report.arena_bytes
    figures = *parts, list(map(sum, zip(*parts, strict=True)))
    return TextTable.of(
        "stage, workers, weights each, state each, arena each, total each",
        [
            (
                stage if is_pipeline else "",
                len(workers),
                *(span([each[worker] for worker in workers]) for each in figures),
            )
            for stage, workers in enumerate(facts.stages)
        ],
    )


def folded_tensors(facts: Facts) -> list[Fold[Placed]]:
    def order(fold: Fold[Placed]) -> tuple[object, ...]:
        return _ROLES.index(fold.item.role), fold.item.stages, fold.item.name

    return sorted(folded(facts.tensors), key=order)


def tensors(facts: Facts) -> TextTable:
    is_divided = len(facts.stages[0]) > 1
    return TextTable.of(
        "count, tensor, placement, origin, role, type, bytes each, layers, stages",
        [
            (
                count,
                each.name,
                each.layout if is_divided else "",
                origin_text(each.origin) if is_divided else "",
                each.role,
                f"{each.dtype}{format_shape(each.shape)}",
                rounded_bytes(each.bytes),
                layers,
                ", ".join(map(str, each.stages)),
            )
            for each, count, layers in folded_tensors(facts)
        ],
    )


def collectives(facts: Facts) -> TextTable:
    """A merged collective has a further row for each further cause."""
    rows: list[tuple[object, ...]] = []
    for each, count, layers in folded(facts.collectives):
        first: tuple[object, ...] = count, each.kind, each.axis, rounded_bytes(each.bytes)
        for cause, _, inner in folded(each.causes):
            site = cause.site
            rows.append((*first, site.op, site.module, layers or inner, _lines([site]), cause.why))
            first = ("",) * len(first)
    return TextTable.of(
        "count, collective, axis, bytes each, op, module, layers, source, why", rows
    )


def wide(facts: Facts) -> TextTable:
    """The ops of a module that have one reason share a row. `count` is that of the ops."""
    groups = defaultdict[tuple[str, str, str], list[Fold[Wide]]](list)
    for fold in folded(facts.wide):
        groups[fold.item.site.module, fold.layers, fold.item.reason].append(fold)
    rows: list[tuple[object, ...]] = []
    for (module, layers, reason), folds in groups.items():
        sites, count = [fold.item.site for fold in folds], sum(fold.count for fold in folds)
        ops = ", ".join(dict.fromkeys(site.op for site in sites))
        rows.append((count, ops, module, layers, _lines(sites), reason))
    return TextTable.of("count, kept in f32, module, layers, source, why", rows)


def notes(facts: Facts) -> list[str]:
    return [fold.item for fold in folded(facts.notes)]
