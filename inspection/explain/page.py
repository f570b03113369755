"""An explanation as one HTML page, which has no script and loads nothing."""

import keyword
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib.resources import files
from xml.etree.ElementTree import Element

from meshloom.core.layout import Layout
from meshloom.core.memory import rounded_bytes
from meshloom.core.placement import R
from meshloom.core.sizes import format_shape
from meshloom.core.targets import TRITON_TARGETS
from meshloom.inspection.explain import pictures, tables
from meshloom.inspection.explain.facts import Facts, Listing, Placed
from meshloom.inspection.explain.grouping import Fold, folded
from meshloom.inspection.explain.markup import Content, serialized, tag

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_FIGURES = frozenset({"count", "workers", "stage"})
_PROSE = frozenset({"why", "origin", "kept in f32"})
_MOST_NAMES = 6

_TOKENS = re.compile(
    r"(?P<comment>#\s.*)|(?P<value>%[\w.]+)|(?P<number>\b\d[\d.]*(?:e[+-]?\d+)?\b)"
    rf"|(?P<word>\b(?:tir|tl|np|arith|math)\.[\w.]+|\b(?:{'|'.join(keyword.kwlist)})\b)"
)


def _highlighted(code: str) -> Iterator[Content]:
    end = 0
    for match in _TOKENS.finditer(code):
        yield code[end : match.start()], tag("span", match[0], class_=match.lastgroup)
        end = match.end()
    yield code[end:]


def _column_class(title: str) -> str:
    if title in _FIGURES or title.endswith(" each"):
        return "figure"
    return "prose" if title in _PROSE else "name"


def _table(table: tables.TextTable, otherwise: str) -> Element:
    if not table.rows:
        return tag("p", otherwise)
    classes = list(map(_column_class, table.header))

    def row(kind: str, cells: Sequence[str]) -> Element:
        return tag(
            "tr", (tag(kind, cell, class_=c) for cell, c in zip(cells, classes, strict=True))
        )

    body = tag("tbody", (row("td", cells) for cells in table.rows))
    return tag("div", tag("table", tag("thead", row("th", table.header)), body), class_="panel")


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _tiles(facts: Facts) -> Element:
    report, estimate = facts.report, facts.estimate
    weights, state, arena = max(
        zip(report.weight_bytes, report.state_bytes, report.arena_bytes, strict=True), key=sum
    )
    sent = rounded_bytes(sum(each.bytes for each in report.collectives))
    tiles = [
        (
            "Memory a worker",
            rounded_bytes(weights + state + arena),
            f"{rounded_bytes(weights)} of it weights",
        ),
        ("Collectives a call", f"{len(report.collectives):,}", f"a worker puts in at most {sent}"),
        ("Launches a call", f"{report.launches:,}", f"of {_count(len(report.kernels), 'kernel')}"),
    ]
    if estimate:
        time = f"\N{ALMOST EQUAL TO} {tables.duration(estimate.seconds)}"
        tiles.append(("Estimated time a call", time, f"for {estimate.arch}; not measured"))
    parts = (
        tag("div", tag("dt", a), tag("dd", tag("b", b), c), class_="panel") for a, b, c in tiles
    )
    return tag("dl", parts, class_="tiles")


def _figure(picture: Element, layout: Layout, members: Sequence[Fold[Placed]]) -> Element:
    shape, dims = members[0].item.shape, pictures.shown_dims(layout)
    drawn = f", dimensions {dims[0]} and {dims[1]} drawn" if len(shape) > 2 else ""
    names = [
        tag(
            "li",
            tag("code", each.name),
            tag("small", tables.origin_text(each.origin)),
        )
        for each, _, _ in members[:_MOST_NAMES]
    ]
    if more := len(members[_MOST_NAMES:]):
        names.append(tag("li", tag("small", f"and {more} more")))
    heading = tag("h3", tag("code", str(layout)), tag("small", f"of {format_shape(shape)}{drawn}"))
    return tag("figure", heading, picture, tag("figcaption", tag("ul", names)), class_="panel")


def _placements(facts: Facts) -> Iterator[Content]:
    cut = defaultdict[Layout, list[Fold[Placed]]](list)
    for fold in tables.folded_tensors(facts):
        if set(fold.item.layout.placement) - {R}:
            cut[fold.item.layout].append(fold)
    if cut:
        yield tag("p", "Each worker's shard is in colour, within the whole tensor.")
        drawn = [pictures.over_mesh(layout, facts.sizes) for layout in cut]
        widest = max(int(picture.attrib["width"]) for picture in drawn)
        figures = map(_figure, drawn, cut, cut.values())
        yield tag("div", figures, class_="figures", style=f"--widest: {widest}px")
    yield _table(tables.tensors(facts), "There are no tensors.")


def _key(colour: str, words: str) -> Element:
    return tag("span", tag("i", style=f"background: {colour}"), words, class_="key")


def _memory(facts: Facts) -> Iterator[Content]:
    yield _table(tables.memory(facts), "")
    keys = "written by a kernel", "written by a collective"
    for arena in (each for each in facts.arenas if each.lodgers):
        size = tag("small", rounded_bytes(arena.bytes))
        heading = tag("h3", f"The arena of worker {arena.worker}", size)
        caption = map(_key, pictures.COLOURS, keys), "Point at a box for its name and size."
        picture = pictures.over_time(arena)
        yield tag("figure", heading, picture, tag("figcaption", caption), class_="panel chart")


def _time(facts: Facts) -> Iterator[Content]:
    if (estimate := facts.estimate) is None:
        yield tag("p", "There is no estimate.")
        return
    parts = {"kernels": estimate.computation, "collectives": estimate.communication}
    shares = list(zip(pictures.COLOURS, parts.items(), strict=False))
    bar = (
        tag("i", style=f"background: {colour}; flex: {seconds / (estimate.seconds or 1):.4f}")
        for colour, (_, seconds) in shares
    )
    keys = (_key(colour, f"{name}, {tables.duration(time)}") for colour, (name, time) in shares)
    yield tag(
        "p",
        tag("strong", "An estimate, not a measurement. "),
        f"The cost model adds up each op and collective at {estimate.basis}. "
        "Launches are free in it, and nothing overlaps.",
    )
    yield tag(
        "figure", tag("div", bar, class_="bar"), tag("figcaption", keys), class_="panel chart"
    )


def _code(title: str, sources: Sequence[str]) -> Element | None:
    code = tag("pre", _highlighted("\n\n\n".join(sources)), tabindex=0)
    return tag("div", tag("h4", title), code) if any(sources) else None


def _kernel(listing: Listing, host_language: str, is_first: bool) -> Element:
    modules = ", ".join(fold.item for fold in folded(listing.modules))
    summary = tag("code", listing.name), tag("small", _count(listing.calls, "call"))
    columns = _code("TIR", [listing.tir]), _code("Triton", listing.triton)
    return tag(
        "details",
        tag("summary", summary, tag("small", modules)),
        tag("div", columns, class_="beside"),
        _code(host_language, listing.host),
        class_="panel",
        open="" if is_first else None,
    )


def _kernels(facts: Facts, listings: Sequence[Listing]) -> Iterator[Content]:
    language = "LLVM IR" if facts.target == "cpu" else "NumPy"
    if facts.target not in TRITON_TARGETS and any(each.triton for each in listings):
        yield tag("p", f"This program runs the {language}. The Triton is what a GPU would get.")
    yield (_kernel(each, language, n == 0) for n, each in enumerate(listings))


def format_page(facts: Facts, listings: Sequence[Listing], title: str) -> str:
    sections: dict[str, Content] = {
        "Placements": _placements(facts),
        "Collectives": _table(tables.collectives(facts), "A call sends nothing between workers."),
        "Precision": _table(tables.wide(facts), "No op stayed in f32."),
        "Memory": _memory(facts),
        "Time": _time(facts),
        "Kernels": _kernels(facts, listings),
    }
    settings = (tag("li", name, tag("b", text)) for name, text in tables.settings(facts).items())
    style = Element("style")
    style.text = files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    head = (
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{title} - meshloom explain"),
        style,
    )
    main = (
        tag("header", tag("p", "meshloom explain"), tag("h1", title), tag("ul", settings)),
        _tiles(facts),
        (tag("p", f"Note: {note}.", class_="note") for note in tables.notes(facts)),
        tag("nav", (tag("a", name, href=f"#{name.lower()}") for name in sections)),
        (tag("section", tag("h2", name), body, id=name.lower()) for name, body in sections.items()),
    )
    page = tag("html", tag("head", head), tag("body", tag("main", main)), lang="en")
    return f"<!DOCTYPE html>\n{serialized(page, 'html')}\n"
