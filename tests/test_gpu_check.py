"""`make gpu-check`, against the mock driver."""

import importlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

ROOT = Path(__file__).parents[1]
MAKE = [
    "make",
    "-s",
    "--no-print-directory",
    "gpu-check",
    f"PYTHON={sys.executable}",
    "WHEELS=none",
]


SITE = """
import os, sys

sys.modules.update(dict.fromkeys(["llvmlite", "onnx", "scipy"]))
if os.environ.get("MOCK_GPU") and "gpu_check" not in sys.orig_argv:
    import mock_gpu

    mock_gpu.install()
"""


def check(folder, *flags, **variables):
    """It must do without the libraries that `make gpu-wheels` does not gather."""
    (folder / "sitecustomize.py").write_text(SITE)
    paths = os.pathsep.join(filter(None, (str(folder), os.environ.get("PYTHONPATH"))))
    ended = subprocess.run(
        [*MAKE, f"STAGES=--out {folder / 'out'} {' '.join(flags)}"],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": paths} | variables,
        capture_output=True,
        text=True,
    )
    lines = [line for f in folder.glob("out/*/*.jsonl") for line in f.read_text().splitlines()]
    return ended, list(map(json.loads, lines))


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return lambda name: importlib.import_module(f"gpu_check.{name}")


def test_without_a_gpu_it_says_so_and_fails(tmp_path):
    ended, records = check(tmp_path, CUDA_VISIBLE_DEVICES="", PYTHONPATH="")
    assert ended.returncode and "needs a GPU, and PyTorch sees none" in ended.stderr
    assert records == []


@pytest.mark.gpu
def test_each_kind_of_stage_passes(tmp_path):
    stages = ["kernel", "ops", "model", "nccl", "quantised", "paged", "training"]
    stages.append("benchmark-decode-1b")
    ended, (first, *cases, last) = check(tmp_path, "--tiny", "--patience 20", *stages)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert first["versions"]["torch"].startswith(torch.__version__.partition("+")[0])
    assert list(dict.fromkeys(case["stage"] for case in cases)) == stages
    assert last == {"passed": len(cases), "cases": len(cases)}
    assert "torch.compile" in cases[-1]["figures"]["rows"]["decode-1b"]
    assert "over torch.compile" in cases[-1]["detail"]
    (text,) = tmp_path.glob("out/*/results.txt")
    assert text.read_text() == ended.stdout and len(list(text.parent.iterdir())) == 2


@pytest.mark.gpu
def test_a_wrong_result_leaves_its_kernels_and_its_smallest_input(module, monkeypatch, tmp_path):
    def sensitive(x, y):
        return x + y if torch.compiler.is_exporting() else x + y * (x < 3)

    comparing = module("comparing")
    calls = [(torch.arange(float(n)), torch.ones(n)) for n in (2, 5, 9)]
    rows = {"x": {0: "n"}, "y": {0: "n"}}
    case = comparing.against_eager(comparing.Function(sensitive), calls, 0, dynamic=rows)
    monkeypatch.setattr(module("cases"), "one_kernel", lambda tiny: {"add": case})
    assert module("stage").main("kernel", str(tmp_path)) == 0
    (found,) = module("results").Results(tmp_path).cases()
    assert found["verdict"] == "wrong" and "has 4 at [3], in place of 3; 2 of 5" in found["detail"]
    assert len(torch.load(tmp_path / "kernel/add/inputs.pt")[0]) == 5
    assert "@triton.jit" in (tmp_path / "kernel/add/add.py").read_text()


@pytest.mark.gpu
def test_a_peer_that_fails_leaves_meshlooms_time(module, monkeypatch, tmp_path):
    monkeypatch.setitem(importlib.import_module("systems").SYSTEMS, "eager", lambda *_: 1 / 0)
    (case,) = module("cases").benchmark("decode-135m", tiny=True).values()
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        case(tmp_path)
    assert re.search(r"^meshloom: [\d.]+ ms$", (tmp_path / "log.txt").read_text(), re.MULTILINE)


STAGE = """
import os, signal, sys, time
from pathlib import Path
from gpu_check.results import Results

name, results = sys.argv[1], Results(Path(sys.argv[2]))
for case in {"kernel": ["dies", "after"], "ops": ["hangs"], "model": ["later"]}[name]:
    if not (evidence := results.evidence(name, case)).exists():
        evidence.mkdir(parents=True)
        if case == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(600 * (case == "hangs"))
        results.add_case(name, case, "passed", "")
"""


def test_a_crash_or_a_hang_loses_nothing_else(module, monkeypatch, tmp_path):
    parent = module("__main__")
    real = parent._run_process

    def run_process(command, seconds):
        return real([command[0], "-c", STAGE, *command[3:]], 5 if "ops" in command else seconds)

    monkeypatch.setenv("PYTHONPATH", str(ROOT / "benchmarks"))
    monkeypatch.setattr(parent, "_run_process", run_process)
    assert parent.main(["kernel", "ops", "model", "--out", str(tmp_path)]) == 1
    cases = module("results").Results(next(tmp_path.iterdir())).cases()
    assert [case["verdict"] for case in cases] == ["crashed", "passed", "timed out", "passed"]


def test_a_run_without_names_ends_in_time_and_says_what_is_left(module, monkeypatch, tmp_path):
    parent, clock = module("__main__"), [0]

    def run_process(command, seconds):
        clock[0] += min(seconds, 55)
        return 0 if seconds >= 55 else None

    monkeypatch.setattr(parent, "_run_process", run_process)
    monkeypatch.setattr(parent, "time", SimpleNamespace(monotonic=lambda: clock[0], strftime=str))
    assert parent.main(["--out", str(tmp_path / "default")]) == 0 and clock == [600]
    (text,) = tmp_path.glob("default/*/results.txt")
    assert f'STAGES="{" ".join(list(parent.STAGES)[10:])}"' in text.read_text()
    assert parent.main(["*", "--out", str(tmp_path / "named")]) == 0
    assert clock == [600 + 55 * len(parent.STAGES)]


HANGING = """
import os, sys, time

if "gpu_check.stage" in sys.orig_argv:
    time.sleep(0.5)
    print(os.getpid(), flush=True)
    time.sleep(60)
    os._exit(0)
"""


def test_a_run_that_is_ended_takes_its_stage_along(tmp_path):
    """The shell would expand this glob to the folders `tests`, `tools` and `training`."""
    (tmp_path / "sitecustomize.py").write_text(HANGING)
    with subprocess.Popen(
        [*MAKE, f"STAGES=t* --out {tmp_path}"],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as make:
        assert make.stdout.readline().strip().isdigit()
        os.killpg(make.pid, signal.SIGTERM)
        # The pipe stays open for as long as the stage lives.
        make.communicate(timeout=30)
