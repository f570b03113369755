"""The manual's commands print what it shows, and its links lead somewhere."""

import doctest
import re
import runpy
import shlex
import subprocess
from pathlib import Path

import pytest
import tiny_llama

from meshloom.driver.pass_manager.registry import PASSES
from meshloom.tools import meshloom, opt

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
GUIDES = [DOCS / "usage.md", *sorted(DOCS.glob("guides/*.md"))]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAINS = {"meshloom": meshloom.main, "meshloom-opt": opt.main}


def session(page):
    """Each command of its `console` blocks, with the output shown after it."""
    blocks = re.findall(r"```console\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)
    return re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", "".join(blocks), re.MULTILINE)


def run(command, capsys):
    """Meshloom's own run in this process, since starting one takes seconds."""
    line, _, copy = command.partition(" | tee ")
    program, *arguments = shlex.split(line)
    if program not in MAINS:
        return subprocess.run(command, shell=True, check=True, capture_output=True).stdout.decode()
    assert MAINS[program](arguments) == 0, command
    printed = capsys.readouterr().out
    if copy:
        Path(copy).write_text(printed, encoding="utf-8")
    return printed


@pytest.mark.parametrize("page", ["internals/tutorial.md", "guides/inspecting.md"])
def test_commands_print_what_is_shown(page, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    assert session(page)
    for command, shown in session(page):
        printed = run(command, capsys)
        fits = doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS)
        assert fits, f"$ {command}\n{printed}"


def test_the_tutorial_runs_every_pass():
    lists = (
        re.search(r" -p '?([\w,-]+)", command) for command, _ in session("internals/tutorial.md")
    )
    assert PASSES.keys() <= {name for found in lists if found for name in found[1].split(",")}


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


def test_every_link_has_its_file_and_heading():
    broken = []
    for page in (*ROOT.glob("*.md"), *DOCS.rglob("*.md")):
        prose = re.sub(r"```.*?```|`.*?`", "", page.read_text("utf-8"), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def linked_pages(page):
    paths = re.findall(r"\]\(([^)#]+\.md)", page.read_text("utf-8"))
    return {(page.parent / path).resolve() for path in paths}


def test_the_index_lists_every_page_and_the_readme_every_guide():
    index, in_readme = DOCS / "README.md", linked_pages(ROOT / "README.md")
    assert linked_pages(index) | {index} == set(DOCS.rglob("*.md"))
    assert {index, *GUIDES} <= in_readme
    assert len(in_readme & set(DOCS.rglob("*.md"))) <= 16


@pytest.mark.parametrize("term", ["GEMV", "GQA", "RoPE", "TMA", "SPMD", "FlashAttention"])
def test_the_fields_words_can_be_searched_for(term):
    assert any(term in page.read_text("utf-8") for page in DOCS.glob("*/*.md"))


# The examples of the other two are commands, and files in examples/.
@pytest.mark.parametrize(
    "page",
    [page for page in GUIDES if page.stem not in ("inspecting", "extending")],
    ids=lambda page: page.stem,
)
def test_a_guides_example_prints_its_comments(page, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    code = re.search(r"## Example\n.*?```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)[1]
    if SMOLLM2 in code:
        code = code.replace(SMOLLM2, str(tiny_llama.save(tmp_path / "model")))
    Path("example.py").write_text(code, encoding="utf-8")
    runpy.run_path("example.py")
    printed, wanted = capsys.readouterr().out.splitlines(), re.findall(r"print\(.*\)  # (.*)", code)
    assert printed == wanted if wanted else printed


@pytest.mark.parametrize(
    ("page", "heading"), [("models.md", "Loops over time"), ("extending.md", "Recurrences")]
)
def test_the_recurrences_run(page, heading):
    text = (DOCS / "guides" / page).read_text("utf-8")
    code = re.search(rf"### {heading}\n.*?```python\n(.*?)```", text, re.DOTALL)[1]
    exec(compile(code, page, "exec"), {"__name__": "example"})


def test_the_custom_attention_is_one_kernel():
    page = (DOCS / "internals" / "kernels.md").read_text("utf-8")
    code = re.search(r"## Streamed matmuls\n.*?```python\n(.*?)```", page, re.DOTALL)[1]
    assert "assert (program.report.launches" in code
    exec(compile(code, "kernels.md", "exec"), {"__name__": "example"})
