"""The page of `meshloom explain --html`, as a browser lays it out."""

import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from meshloom.core.layout import place
from meshloom.core.mesh import Mesh
from meshloom.core.placement import parse_placement
from meshloom.inspection.explain.markup import serialized
from meshloom.inspection.explain.pictures import over_mesh
from meshloom.tools.meshloom import main

MLP = Path(__file__).parents[2] / "examples" / "mlp.mlir"
NAME = "</title></svg><script>document.title='run'</script><img src=x>&amp; é{0}"

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser")
QUIET = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)

# The page allows no script, so one around it takes the measurements, at two widths.
MEASURE = """
onload = () => {
  const found = [...document.querySelectorAll("iframe")].map(frame => {
    const page = frame.contentDocument, all = selector => [...page.querySelectorAll(selector)];
    const box = element => element.getBoundingClientRect().toJSON();
    return {
      text: page.body.innerText,
      tags: all("*").map(element => element.localName),
      loaded: frame.contentWindow.performance.getEntriesByType("resource").length,
      overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
      pieces: all("#placements figure").map(figure => ({
        text: figure.innerText,
        parts: [...figure.querySelectorAll("g")].map(g => [...g.children].slice(0, 2).map(box)),
      })),
      arena: all("#memory svg rect").map(box),
      code: all("details[open] .beside pre").map(pre => ({text: pre.innerText, ...box(pre)})),
    };
  });
  document.body.textContent = JSON.stringify(found);
};
"""


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    text = MLP.read_text(encoding="utf-8").replace("fc1.weight", NAME)
    text = text.replace("[batch, 32], f32>\n", f'[batch, 32], f32> loc("{NAME}\x1b")\n')
    (model := folder / "<b>model.mlir").write_text(text, encoding="utf-8")
    flags = "--target", "cpu", "--size", "batch=8", "--html", str(folder / "page.html")
    assert main(["explain", str(model), *flags]) == 0
    return (folder / "page.html").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def measured(page, tmp_path_factory):
    if BROWSER is None:
        pytest.skip("needs chromium on PATH")
    folder = tmp_path_factory.mktemp("browser")
    frames = "".join(
        f'<iframe width={n} srcdoc="{html.escape(page)}"></iframe>' for n in (1280, 400)
    )
    around = f"<!DOCTYPE html><meta charset=utf-8><script>{MEASURE}</script>{frames}"
    (file := folder / "around.html").write_text(around, encoding="utf-8")
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    flags = [*QUIET.split(), *["--no-sandbox"] * is_root, f"--user-data-dir={folder / 'profile'}"]
    command = [BROWSER, *flags, "--dump-dom", file.as_uri()]
    done = subprocess.run(command, check=True, capture_output=True, encoding="utf-8", timeout=600)
    return json.loads(html.unescape(re.search("<body>(.*)</body>", done.stdout, re.DOTALL)[1]))


def test_the_page_refers_to_nothing_outside_it(page):
    assert set(re.findall(r'\b(?:href|src)="(.)', page)) == {"#"}
    assert not re.search(r"https?:|url\(|@import|<script|\x1b", page)


def test_names_stay_text_in_a_browser(measured):
    wide, _ = measured
    assert f"inferred from {NAME}" in wide["text"] and f"{NAME}\\x1b" in wide["text"]
    assert "<b>model.mlir" in wide["text"]
    assert {"script", "img"}.isdisjoint(wide["tags"]) and wide["loaded"] == 0


def test_each_worker_is_drawn_with_its_half(measured):
    def shares(name):
        (figure,) = (each for each in measured[0]["pieces"] if name in each["text"])
        return [
            [round((part[a] - whole[b]) / whole[size], 2) for a, b, size in sides]
            for whole, part in figure["parts"]
        ]

    sides = [(a, "left", "width") for a in ("left", "right")]
    sides += [(a, "top", "height") for a in ("top", "bottom")]
    assert shares("of [32, 16]") == [[0, 1, 0, 0.5], [0, 1, 0.5, 1]]
    assert shares("fc2.weight") == [[0, 0.5, 0, 1], [0.5, 1, 0, 1]]


def test_the_arena_and_the_kernels_are_laid_out(measured):
    wide, narrow = measured
    hidden, partial, _ = wide["arena"]
    assert hidden["left"] < partial["left"]
    assert hidden["height"] == pytest.approx(2 * partial["height"], rel=0.02)
    tir, triton = wide["code"]
    assert tir["text"].startswith("tir.func") and triton["text"].startswith("@triton.jit")
    assert tir["top"] == triton["top"] and tir["right"] <= triton["left"]
    assert narrow["code"][0]["bottom"] <= narrow["code"][1]["top"]
    assert wide["overflow"] == narrow["overflow"] == 0


@pytest.mark.parametrize(
    ("shape", "mesh", "placed"),
    [
        ((1 << 34, 8), Mesh(dp=64, tp=64), "S[1], S[0]"),
        ((4000,), Mesh(tp=2), "S[0: 1000 times 4]"),
        ((2, 0, 4, 4), Mesh(a=2, b=2, c=2), "S[0], S[2], S[3]"),
        ((), Mesh(tp=3), "P(sum)"),
    ],
    ids=str,
)
def test_any_layout_gives_a_small_picture(shape, mesh, placed):
    picture = over_mesh(place(shape, mesh, parse_placement(placed)), {})
    assert len(picture.findall("g")) == min(mesh.size, 32)
    assert len(serialized(picture, "xml")) < 40_000
