"""Draws the manual's pictures with the code of `meshloom explain`. Run it to renew them."""

from pathlib import Path

from meshloom.core.layout import place
from meshloom.core.mesh import Mesh
from meshloom.core.placement import parse_placement
from meshloom.dialects.text.module import parse
from meshloom.driver.building import build_executable
from meshloom.driver.placement_checks import ports_by_role
from meshloom.inspection.explain.markup import serialized, tag
from meshloom.inspection.explain.pictures import COLOURS, label, over_mesh, shard_picture, svg

CELL, LINE = 14, 20

CUTS = (
    ("S[0]", 10, 4, "10 elements"),
    ("S[0: 3 x 4]", 12, 4, "fewer heads than workers"),
    ("S[0: 9 x 2]", 18, 2, "9 query heads"),
    ("S[0: ~3 x 2]", 6, 2, "their 3 key heads"),
    ("S[0: 2 times 6]", 12, 2, "gate and up in one weight"),
    ("S[0: 9 x 2 | ~3 x 2 | ~3 x 2]", 30, 2, "Q, K and V in one weight"),
)
GRIDS = ("S[0], R", "R, S[1]", "S[0], S[1]", "S[0], S[0]")


def text(x, y, words, family="sans-serif"):
    return label(x, y, words, font_family=family, font_size=12, fill="black")


def held(x, y, shape, mesh, placed, worker):
    rows, columns = (1, *shape)[-2:]
    layout, box = place(shape, mesh, parse_placement(placed)), (x, y, CELL * columns, CELL * rows)
    return shard_picture(layout, mesh.rank_values(worker), box, COLOURS[worker])


def picture(width, height, title, shapes):
    whole = svg(width, height, title, tag("rect", width=width, height=height, fill="white"), shapes)
    whole.set("xmlns", "http://www.w3.org/2000/svg")
    return f"{serialized(whole, 'xml')}\n"


def cuts():
    shapes, y = [], 10
    for placed, length, workers, meaning in CUTS:
        shapes += [text(10, y + 10, placed, "monospace"), text(10, y + 26, meaning)]
        for worker in range(workers):
            shapes.append(text(240, y + 11, f"worker {worker}"))
            shapes.append(held(300, y, (length,), Mesh(tp=workers), placed, worker))
            y += CELL + 1
        y += LINE
    return picture(730, y - 10, "cuts of one dimension", shapes)


def grids():
    mesh = Mesh(dp=2, tp=2)
    shapes = [
        text(120 + 110 * w, 20, "dp={}, tp={}".format(*mesh.coordinates(w))) for w in range(4)
    ]
    for row, placed in enumerate(GRIDS):
        y = 30 + row * (4 * CELL + LINE)
        shapes.append(text(10, y + 2 * CELL, placed, "monospace"))
        shapes += [held(120 + 110 * w, y, (4, 6), mesh, placed, w) for w in range(mesh.size)]
    return picture(550, 20 + len(GRIDS) * (4 * CELL + LINE), "a matrix on two axes", shapes)


def mlp():
    """The weights of examples/mlp.mlir, as `meshloom explain --html` draws them."""
    source = (Path(__file__).parents[2] / "examples" / "mlp.mlir").read_text(encoding="utf-8")
    shapes, x, height = [], 10, 0
    for port in ports_by_role(build_executable(parse(source), "cpu"))["weight"]:
        drawn = over_mesh(port.layout, {})
        shapes.append(text(x, 20, f"{port.name}: {port.layout}", "monospace"))
        shapes.append(tag("g", drawn, transform=f"translate({x} 30)"))
        x, height = x + int(drawn.get("width")) + 36, max(height, int(drawn.get("height")))
    return picture(x - 26, height + 40, "the weights of an MLP on two workers", shapes)


PICTURES = {"cuts.svg": cuts, "grids.svg": grids, "mlp.svg": mlp}

if __name__ == "__main__":
    for name, draw in PICTURES.items():
        Path(__file__).with_name(name).write_text(draw(), encoding="utf-8")
