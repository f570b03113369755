"""The files under tests/filecheck: their RUN lines pass, and their pipelines keep results."""

import io
import re
import shlex
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from meshloom.dialects.text.module import parse
from meshloom.driver.pass_manager.registry import PASSES
from meshloom.inspection.intermediate_ir import run_module
from meshloom.tools.opt import main

ROOT = Path(__file__).parent / "filecheck"
FILES = sorted(ROOT.rglob("*.mlir"))
PROGRAMS = Path(sys.executable).parent
TOLERANCES = {"to-mixed-precision": 3e-2}


def run_lines(path):
    return re.findall(r"^// RUN: (.*)$", path.read_text(), re.MULTILINE)


def stages(line):
    return [shlex.split(stage) for stage in line.split(" | ")]


def run_stage(words, text):
    """The stage's output. `meshloom-opt` runs in this process, since starting it takes seconds."""
    program, *arguments = words
    if program != "meshloom-opt":
        done = subprocess.run(
            [PROGRAMS / program, *arguments], input=text, capture_output=True, text=True
        )
        assert done.returncode == 0, f"{done.stdout}{done.stderr}\nits input was:\n{text}"
        return done.stdout
    stdin = io.TextIOWrapper(io.BytesIO(text.encode()))
    with mock.patch("sys.stdin", stdin), redirect_stdout(io.StringIO()) as output:
        assert main(arguments) == 0, shlex.join(words)
    return output.getvalue()


def run_file(path):
    assert run_lines(path), f"{path} has no RUN line"
    for line in run_lines(path):
        text = ""
        for words in stages(line):
            text = run_stage([word.replace("%s", str(path)) for word in words], text)


@pytest.mark.parametrize("path", FILES, ids=lambda path: str(path.relative_to(ROOT)))
def test_run_lines(path):
    run_file(path)


@pytest.mark.parametrize(
    "text",
    [
        "builtin.module {}",
        "// RUN: meshloom-opt %s | filecheck %s\n// CHECK: absent\nbuiltin.module {}",
        "// RUN: meshloom-opt %s -p absent | filecheck %s --allow-empty\n// CHECK-NOT: absent",
    ],
    ids=["no RUN line", "last stage fails", "first stage fails"],
)
def test_a_bad_file_fails(text, tmp_path):
    (path := tmp_path / "bad.mlir").write_text(text)
    with pytest.raises(AssertionError):
        run_file(path)


def test_run_lines_work_in_a_shell():
    path = ROOT / "dist" / "syntax.mlir"
    line = run_lines(path)[-1].replace("%s", shlex.quote(str(path)))
    script = f"PATH={shlex.quote(str(PROGRAMS))}; {line}"
    subprocess.run(["bash", "-o", "pipefail", "-c", script], check=True)


def test_every_pass_has_a_folder():
    assert PASSES.keys() <= {path.parent.name for path in FILES}


def runnable_cases():
    """Each case of each pass folder, under each of its file's pipelines that should succeed."""
    for path in FILES:
        commands = [stages(line)[0] for line in run_lines(path) if path.parent.name in PASSES]
        pipelines = [c[c.index("-p") + 1] for c in commands if "--verify-diagnostics" not in c]
        for number, passes in enumerate(pipelines):
            for case in path.read_text().split("// -----"):
                name = re.findall(r"^ *func\.func @(\w+)", case, re.MULTILINE)[-1]
                label = f"{path.relative_to(ROOT)}:{name}:{number}"
                yield pytest.param(case, passes, TOLERANCES.get(path.parent.name, 1e-5), id=label)


@pytest.mark.parametrize(("case", "passes", "tolerance"), list(runnable_cases()))
def test_pipeline_keeps_results(case, passes, tolerance):
    text = run_stage(["meshloom-opt", "-p", passes], case)
    assert run_stage(["meshloom-opt"], text) == text
    expected, result = run_module(parse(case)), parse(text)
    # Tile kernels are Triton's alone, so native code starts from the case itself.
    native = run_module(parse(case) if "tile.kernel" in text else result, "cpu")
    for outputs in (run_module(result), native):
        kept = outputs[: len(expected)] if "differentiate" in passes else outputs
        for before, after in zip(expected, kept, strict=True):
            assert (after.shape, after.dtype) == (before.shape, before.dtype)
            np.testing.assert_allclose(
                after.astype(float), before.astype(float), tolerance, tolerance, equal_nan=False
            )
