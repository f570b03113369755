"""SVG pictures of a tensor that is cut over a mesh, and of an arena over time."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import count, product
from xml.etree.ElementTree import Element

from meshloom.core.layout import Layout
from meshloom.core.memory import rounded_bytes
from meshloom.core.placement import Partial, R
from meshloom.core.sizes import Expr, evaluate, evaluate_shape
from meshloom.inspection.explain.facts import Arena
from meshloom.inspection.explain.markup import Content, tag

COLOURS = ("#4477aa", "#ee7733", "#228833", "#aa3377", "#33aacc", "#ccaa22", "#7755bb", "#cc3311")
_ABSENT, _INK = "#e4e6ea", "#555c66"

MOST_COLUMNS, MOST_ROWS = 8, 4
_MOST_SPANS = 64
_LETTER = 6.4
"""Pixels: about the width of one in a label."""
_LEAST_GAP = 5
"""Pixels. Lines that would be closer are left out."""


def label(x: float, y: float, words: str, **style: object) -> Element:
    usual = {"font_family": "sans-serif", "font_size": 11, "fill": _INK}
    return tag("text", words, x=x, y=y, **(usual | style))


def svg(width: float, height: float, title: str, *content: Content) -> Element:
    box = f"0 0 {width:.0f} {height:.0f}"
    size = {"width": round(width), "height": round(height), "viewBox": box}
    return tag("svg", content, role="img", aria_label=title, **size)


def shown_dims(layout: Layout) -> list[int]:
    """At most two: those that are cut come first, and then the last that are longer than 1."""
    dims = range(len(layout.shape))
    ranked = sorted(dims, key=lambda d: (layout.division(d) is None, layout.shape[d] == 1, -d))
    return sorted(ranked[:2])


def _extents(spans: Sequence[range], scale: float) -> list[tuple[float, float]]:
    """Starts and lengths. Of very many spans, each one that is drawn stands for several."""
    held = [span for span in spans if span]
    stride = math.ceil(len(held) / _MOST_SPANS) or 1
    groups = (held[n : n + stride] for n in range(0, len(held), stride))
    return [(group[0].start * scale, sum(map(len, group)) * scale) for group in groups]


def _borders(layout: Layout, dim: int, values: Mapping[Expr, int], scale: float) -> Iterator[float]:
    """Between elements if there is room, or else between units, such as heads, and segments."""
    length, part = evaluate(layout.shape[dim], values), layout.division(dim)
    if scale >= _LEAST_GAP:
        yield from (n * scale for n in range(1, length))
    elif part and evaluate(part.cut.period, values) * scale >= _LEAST_GAP:
        start = 0
        for segment in part.cut.segments * evaluate(part.cut.repeat, values):
            unit, size = evaluate(segment.unit, values), evaluate(segment.length, values)
            step = unit if unit * scale >= _LEAST_GAP else size or 1
            yield from (n * scale for n in range(start, start + size, step) if n)
            start += size


def shard_picture(
    layout: Layout, values: Mapping[Expr, int], box: tuple[float, float, float, float], colour: str
) -> Element:
    """The whole tensor in the box `(x, y, width, height)`, with one worker's part in colour.

    `values` gives the symbols and the worker's coordinates. A partial result is pale.
    """
    x, y, width, height = box
    shape, ranges = evaluate_shape(layout.shape, values), layout.ranges(values)
    extents, borders = [[(0.0, height)], [(0.0, width)]], [list[float](), list[float]()]
    for side, dim in zip((1, 0), reversed(shown_dims(layout)), strict=False):
        scale = (height, width)[side] / (shape[dim] or 1)
        extents[side] = _extents(ranges[dim], scale)
        borders[side] = list(_borders(layout, dim, values, scale))
    holds = all(any(spans) for spans in ranges)
    parts = product(*extents) if holds else ()
    held = "".join(
        f"M{left:.2f} {top:.2f}h{w:.2f}v{h:.2f}h{-w:.2f}z" for (top, h), (left, w) in parts
    )
    lines = [f"M0 {at:.2f}h{width:g}" for at in borders[0]]
    lines += [f"M{at:.2f} 0v{height:g}" for at in borders[1]]
    is_partial = any(isinstance(entry, Partial) for entry in layout.placement)
    return tag(
        "g",
        tag("rect", width=width, height=height, fill=_ABSENT, class_="absent"),
        tag("path", d=held, fill=colour, opacity=0.45 if is_partial else None) if held else None,
        tag("path", d="".join(lines), stroke="white", class_="rule") if lines else None,
        transform=f"translate({x:g} {y:g})",
    )


def _side(length: int) -> int:
    """Long dimensions are drawn by their logarithm."""
    return max(12, min(14 * length, round(30 + 5 * math.log2(length or 1)), 104))


def over_mesh(layout: Layout, sizes: Mapping[Expr, int]) -> Element:
    """The tensor once for each worker, in rows along the mesh's last axis, as far as they fit.

    Workers that hold the same shard have the same colour.
    """
    mesh, shape = layout.mesh, evaluate_shape(layout.shape, sizes)
    lengths = [shape[dim] for dim in shown_dims(layout)]
    height, width = map(_side, (1, 1, *lengths)[-2:])
    across = next((n for n in reversed(mesh.shape) if n > 1), 1)
    columns, rows = min(across, MOST_COLUMNS), min(mesh.size // across, MOST_ROWS)
    cutting = [axis for axis, entry in enumerate(layout.placement) if entry != R]
    panels = []
    for row, column in product(range(rows), range(columns)):
        worker = row * across + column
        values = {**sizes, **mesh.rank_values(worker)}
        named = zip(mesh.axes, mesh.shape, mesh.coordinates(worker), strict=True)
        local = evaluate_shape(layout.local_shape, values)
        where = " ".join(f"{axis}={at}" for axis, size, at in named if size > 1)
        held = " \N{MULTIPLICATION SIGN} ".join(str(local[dim]) for dim in shown_dims(layout))
        panels.append((row, column, values, where, held))
    step = (
        max(width, *(math.ceil(_LETTER * len(text)) for panel in panels for text in panel[3:])) + 12
    )
    shapes = []
    for row, column, values, where, held in panels:
        x, y = column * step, row * (height + 44)
        colour = COLOURS[evaluate(mesh.joined(cutting)[0], values) % len(COLOURS)]
        shapes += [
            label(x, y + 11, where),
            shard_picture(layout, values, (x, y + 17, width, height), colour),
            label(x, y + height + 31, held),
        ]
    bottom = rows * (height + 44) - 8
    if hidden := mesh.size - len(panels):
        shapes.append(label(0, (bottom := bottom + 18) - 4, f"and {hidden:,} more workers"))
    return svg(columns * step - 12, bottom, f"{layout} on {mesh}", shapes)


def _ticks(most: int, wanted: int, base: int) -> range:
    """Round numbers from 0 up to `most`, at most about `wanted` of them."""
    steps = (factor * base**power for power in count() for factor in (1, 2, 5) if factor < base)
    return range(0, most + 1, next(step for step in steps if step * wanted >= most))


def over_time(arena: Arena, width: int = 1040, height: int = 240) -> Element:
    """A box for each tensor: its steps across, and its bytes upwards."""
    left, top = 66, 10
    across, up = (width - left - 10) / (arena.steps or 1), height / (arena.bytes or 1)
    shapes = []
    for offset in _ticks(arena.bytes, 6, 2):
        y = top + height - offset * up
        line = f"M{left} {y:.2f}H{width - 10}"
        shapes.append(tag("path", d=line, stroke=_ABSENT, class_="grid"))
        shapes.append(label(left - 8, y + 4, rounded_bytes(offset), text_anchor="end"))
    for step in _ticks(arena.steps - 1, 16, 10):
        x = left + (step + 0.5) * across
        shapes.append(label(x, top + height + 16, str(step), text_anchor="middle"))
    for each in arena.lodgers:
        x, w = left + each.first * across, (each.last - each.first + 1) * across
        h = max(each.bytes * up, 1.0)
        y = top + height - each.offset * up - h
        steps = f"steps {each.first} to {each.last}" if each.last > each.first else "one step"
        about = f"{each.label}\n{rounded_bytes(each.bytes)} at byte {each.offset:,}, {steps}"
        edge = {"stroke": "white", "class_": "rule"} if min(w, h) >= _LEAST_GAP else {}
        box = {"x": x, "y": y, "width": w, "height": h, "fill": COLOURS[each.is_received]}
        shapes.append(tag("rect", tag("title", about), **box, **edge))
        # In its last step, a result may already lie on top of it.
        room, name = int((w - across - 8) / _LETTER), each.label.partition(" ")[0]
        if h >= 16 and room >= min(len(name), 6):
            name = name if len(name) <= room else f"{name[: room - 1]}\N{HORIZONTAL ELLIPSIS}"
            shapes.append(label(x + 5, y + 13, name, fill="white", class_="inside"))
    caption = "step: a kernel launch or a collective"
    shapes.append(label((left + width) / 2, top + height + 34, caption, text_anchor="middle"))
    return svg(width, top + height + 40, f"the arena of worker {arena.worker} over time", shapes)
