"""The examples run, and print what their comments say."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "name", ["custom_op.py", "text_op.py", "graph.py", "find_silu.py", "session.py"]
)
def test_an_example_prints_its_comments(name, capsys):
    file = ROOT / "examples" / name
    runpy.run_path(str(file))
    wanted = re.findall(r"print\(.*\)  # (.*)", file.read_text(encoding="utf-8"))
    assert wanted and capsys.readouterr().out.splitlines() == wanted


@pytest.mark.parametrize("name", ["guides/extending.md", "reference/runtime.md"])
def test_the_manual_quotes_the_examples(name):
    examples = "".join(f.read_text(encoding="utf-8") for f in (ROOT / "examples").glob("*.py"))
    page = (ROOT / "docs" / name).read_text(encoding="utf-8")
    quoted = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert quoted and [code for code in quoted if code not in examples] == []
