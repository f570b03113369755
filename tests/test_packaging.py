"""A wheel, and an install from a git URL, each run the main job outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import tiny_llama
import xdsl

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.slow


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def files_in(folder):
    found = (file for file in folder.rglob("*") if file.is_file() and file.suffix != ".pyc")
    return {file.relative_to(folder) for file in found}


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_an_installed_copy_generates(tmp_path, kind):
    source, environment = tmp_path / "source", tmp_path / "environment"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    pip = (sys.executable, "-m", "pip")
    if kind == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
        (package,) = tmp_path.glob("*.whl")
    else:
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
        for command in (["init"], ["add", "."], [*identity, "commit", "--message", "Test"]):
            run("git", *command, cwd=source)
        package = f"git+{source.as_uri()}"
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    run(*pip, "--python", environment / "bin" / "python", "install", "--no-deps", package)
    (installed,) = environment.glob("lib/*/site-packages/meshloom")
    folders = tomllib.loads((source / "pyproject.toml").read_text())["tool"]["setuptools"]
    for name, folder in folders["package-dir"].items():
        assert files_in(source / folder) <= files_in(installed.joinpath(*name.split(".")[1:]))
    shutil.rmtree(source)

    # On the path, this environment's dependencies are found, and its editable install is not.
    variables = os.environ | {"PYTHONPATH": str(Path(xdsl.__file__).parents[1])}
    model = tiny_llama.save(tmp_path / "model")
    flags = ["--mesh", "tp=2", "--session", "process", "--precision", "f32", "--target", "cpu"]
    flags += ["--prompt", "Hello", "--max-new-tokens", "4", "--json"]
    output = run(
        environment / "bin" / "meshloom", "generate", model, *flags, cwd=tmp_path, env=variables
    )
    expected, _ = tiny_llama.reference(model, tiny_llama.tokenizer()("Hello").input_ids, 4)
    assert json.loads(output)["tokens"] == expected
    example = ROOT / "examples" / "mlp.mlir"
    printed = run(
        environment / "bin" / "meshloom-opt", example, "-t", "triton", cwd=tmp_path, env=variables
    )
    assert "@triton.jit" in printed
