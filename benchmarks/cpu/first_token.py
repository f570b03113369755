"""The whole of `meshloom generate` for one token, in a new process, beside another checkout's."""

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

import transformers as hf

from cpu.checkpoints import open_checkpoint
from cpu.language import FORMATS
from cpu.options import Options
from cpu.results import MESHLOOM, Result, Row, Target, WrongAnswer
from cpu.timing import best_turns, seconds

_CHECKOUT = Path(__file__).parents[2]
_PROMPT = "1 2 3 4 5 6 7 8"
_COMMAND = "import sys; from meshloom.tools.meshloom import main; sys.exit(main())"


def _install(checkout: Path, site: Path) -> None:
    """Lays out its packages as pip would. The libraries are this environment's."""
    project = tomllib.loads((checkout / "pyproject.toml").read_text("utf-8"))
    for package, folder in project["tool"]["setuptools"]["package-dir"].items():
        shutil.copytree(checkout / folder, site.joinpath(*package.split(".")), dirs_exist_ok=True)
    compileall.compile_dir(site, quiet=1)


def _first_token(options: Options) -> Iterator[Result]:
    model = open_checkpoint("smollm2", options)
    prompt = hf.AutoTokenizer.from_pretrained(model.folder).encode(_PROMPT)
    logits = model.eager_logits(prompt)[-1]
    flags = ["--prompt", _PROMPT, "--max-new-tokens", "1", "--target", "cpu", "--json"]
    command = [sys.executable, "-c", _COMMAND, "generate", str(model.folder), *flags]
    errors: list[float] = []

    def generate(variables: dict[str, str]) -> None:
        output = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        if output.returncode:
            raise RuntimeError(output.stderr.strip())
        (token,) = json.loads(output.stdout)["tokens"]
        errors.append(float((logits.max() - logits[token]) / logits.std()))
        if errors[-1] > FORMATS["bf16"].tolerance:
            raise WrongAnswer(f"the token is {token}, and eager PyTorch's is {logits.argmax()}")

    def turn(variables: dict[str, str], is_cold: bool) -> float:
        if is_cold:
            shutil.rmtree(variables["MESHLOOM_CACHE_DIR"], ignore_errors=True)
        return seconds(partial(generate, variables))

    with tempfile.TemporaryDirectory() as folder:
        systems = {}
        for name, checkout in {MESHLOOM: _CHECKOUT, "baseline": options.baseline}.items():
            if checkout:
                _install(checkout, site := Path(folder, name, "site"))
                cache = f"{folder}/{name}/cache"
                systems[name] = {"MESHLOOM_CACHE_DIR": cache, "PYTHONPATH": str(site)}
        for part, speedup in (("cold", 1 / 1.2), ("warm", 1)):
            turns = {name: partial(turn, each, part == "cold") for name, each in systems.items()}
            times = best_turns(turns, options.rounds)
            yield Result(times, Target(speedup, ("baseline",)), max(errors), part)


ROWS: dict[str, Row] = {"first-token": _first_token}
