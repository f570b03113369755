"""Whole commands, each in a new process: `generate` for one token, and `explain` at two depths."""

import compileall
import json
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import transformers as hf

from cpu.checkpoints import open_checkpoint
from cpu.language import FORMATS
from cpu.options import Options
from cpu.results import MESHLOOM, Result, Row, Target, WrongAnswer
from cpu.timing import best_turns, seconds

_CHECKOUT = Path(__file__).parents[2]
_PROMPT = "1 2 3 4 5 6 7 8"


def _install(checkout: Path, folder: Path) -> dict[str, str]:
    """Lays out its packages as pip would, with their bytecode, and gives the variables that
    select them. The libraries are this environment's.
    """
    site = folder / "site"
    project = tomllib.loads((checkout / "pyproject.toml").read_text("utf-8"))
    for package, source in project["tool"]["setuptools"]["package-dir"].items():
        shutil.copytree(checkout / source, site.joinpath(*package.split(".")), dirs_exist_ok=True)
    compileall.compile_dir(site, quiet=1)
    return {"PYTHONPATH": str(site), "MESHLOOM_CACHE_DIR": str(folder / "cache")}


def _meshloom(arguments: list[str], variables: dict[str, str]) -> Any:
    command = [sys.executable, "-P", "-m", "meshloom.tools.meshloom", *arguments, "--json"]
    output = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    if output.returncode:
        raise RuntimeError(output.stderr.strip())
    return json.loads(output.stdout)


def _first_token(options: Options) -> Iterator[Result]:
    model = open_checkpoint("smollm2", options)
    prompt = hf.AutoTokenizer.from_pretrained(model.folder).encode(_PROMPT)
    logits = model.eager_logits(prompt)[-1]
    flags = ["--prompt", _PROMPT, "--max-new-tokens", "1", "--target", "cpu"]
    errors: list[float] = []

    def generate(variables: dict[str, str]) -> None:
        (token,) = _meshloom(["generate", str(model.folder), *flags], variables)["tokens"]
        errors.append(float((logits.max() - logits[token]) / logits.std()))
        if errors[-1] > FORMATS["bf16"].tolerance:
            raise WrongAnswer(f"the token is {token}, and eager PyTorch's is {logits.argmax()}")

    def turn(variables: dict[str, str], is_cold: bool) -> float:
        if is_cold:
            shutil.rmtree(variables["MESHLOOM_CACHE_DIR"], ignore_errors=True)
        return seconds(partial(generate, variables))

    with tempfile.TemporaryDirectory() as folder:
        systems = {MESHLOOM: _install(_CHECKOUT, Path(folder, "own"))}
        if options.baseline:
            systems["baseline"] = _install(options.baseline, Path(folder, "baseline"))
        for part, speedup in (("cold", 2), ("warm", 1)):
            turns = {name: partial(turn, each, part == "cold") for name, each in systems.items()}
            times = best_turns(turns, options.rounds)
            yield Result(times, Target(speedup, ("baseline",)), max(errors), part)


def _depth(options: Options) -> Iterator[Result]:
    """The report on a pipeline of Llama-3-70B's layers, beside that on a tenth of them."""
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "vocab_size": 128256}
    sizes |= {"num_attention_heads": 64, "num_key_value_heads": 8}

    def turn(layers: int) -> float:
        with tempfile.TemporaryDirectory() as folder:
            settings = sizes | {"num_hidden_layers": layers, "dtype": "bfloat16"}
            hf.AutoConfig.for_model("llama", **settings).save_pretrained(folder)
            arguments = ["explain", folder, "--mesh", "pp=4,tp=2", "--target", "cpu"]
            return seconds(partial(_meshloom, arguments, {"MESHLOOM_CACHE_DIR": "off"}))

    turns = {MESHLOOM: partial(turn, options.width(80)), "8 layers": partial(turn, 8)}
    yield Result(best_turns(turns, options.rounds), Target(0.5, ("8 layers",)), 0)


ROWS: dict[str, Row] = {"first-token": _first_token, "depth": _depth}
