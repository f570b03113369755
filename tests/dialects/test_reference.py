"""docs/reference/ir.md: its examples work."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from meshloom.dialects.text.module import parse
from meshloom.inspection.intermediate_ir import run_module
from meshloom.tools.opt import main

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "reference" / "ir.md").read_text()
EXAMPLES = re.findall(r"```mlir\n(.*?)```", PAGE, re.DOTALL)


@pytest.mark.parametrize("text", EXAMPLES, ids=range(len(EXAMPLES)))
def test_example_parses_and_runs(text):
    (result,) = run_module(parse(text))
    assert np.isfinite(result).all() and result.any()


@pytest.mark.parametrize("command", re.findall(r"^meshloom-opt (.*)", PAGE, re.MULTILINE))
def test_command_succeeds(command, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert main(shlex.split(command)) == 0
