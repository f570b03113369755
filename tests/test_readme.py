"""The README's examples are the files in examples/, and what they print."""

import re
import runpy
import shlex
from pathlib import Path

from meshloom.tools.opt import main

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", README, re.DOTALL)


def lines(text):
    return [line.strip() for line in text.splitlines()]


def test_the_python_example_prints_its_comments(capsys):
    (code,), file = blocks("python"), ROOT / "examples" / "mlp.py"
    assert code in file.read_text(encoding="utf-8")
    runpy.run_path(str(file))
    assert lines(capsys.readouterr().out) == re.findall(r"# (.*)", code)


def test_the_ir_before_and_after(capsys, monkeypatch):
    before, after = blocks("mlir")
    (command,) = (block for block in blocks("sh") if block.startswith("meshloom-opt"))
    monkeypatch.chdir(ROOT)
    assert main(shlex.split(command)[1:]) == 0
    assert set(lines(before)) <= set(lines(Path("examples/mlp.mlir").read_text(encoding="utf-8")))
    assert set(lines(after)) <= set(lines(capsys.readouterr().out))
