"""The manual's commands print what it shows, and its links lead somewhere."""

import doctest
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from meshloom.driver.pass_manager.registry import PASSES
from meshloom.tools import meshloom, opt

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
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
    for page in (ROOT / "README.md", *DOCS.rglob("*.md")):
        prose = re.sub(r"```.*?```|`.*?`", "", page.read_text("utf-8"), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page.name for page in DOCS.glob("*.md") if f"(docs/{page.name})" not in readme] == []
