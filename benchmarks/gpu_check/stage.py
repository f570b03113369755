"""The process of one stage. It runs the cases that have no result yet."""

import faulthandler
import os
import platform
import shutil
import sys
import time
import traceback
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import torch

from gpu_check.results import Results
from gpu_check.stages import NO_GPU, RESTART, STAGES


def _versions() -> dict[str, str]:
    return {
        "GPU": f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}",
        "capability": "{}.{}".format(*torch.cuda.get_device_capability()),
        "CUDA": str(torch.version.cuda or torch.version.hip),
        "python": platform.python_version(),
        **{name: version(name) for name in ("meshloom", "torch", "triton", "numpy", "xdsl")},
    }


def main(name: str, folder: str, *flags: str) -> int:
    if not torch.cuda.is_available():
        return NO_GPU
    results, stage = Results(Path(folder)), STAGES[name]
    if not results.cases():
        versions = _versions()
        results.add({"versions": versions}, "; ".join(map(" ".join, versions.items())))
    os.environ["MESHLOOM_CACHE_DIR"] = "off"
    faulthandler.enable()
    from gpu_check import cases
    from gpu_check.comparing import MismatchError

    ended = {each["case"] for each in results.cases() if each["stage"] == name}
    for case, run in getattr(cases, stage.cases)(*stage.arguments, tiny="--tiny" in flags).items():
        if case in ended:
            continue
        evidence, start = results.evidence(name, case), time.monotonic()
        evidence.mkdir(parents=True)
        try:
            detail, figures = run(evidence)
        except MismatchError as error:
            results.add_case(name, case, "wrong", f"{error}\nsee {evidence}")
        except Exception:
            results.add_case(name, case, "failed", f"{traceback.format_exc()}see {evidence}")
            return RESTART
        else:
            seconds = round(time.monotonic() - start, 1)
            results.add_case(name, case, "passed", detail, seconds=seconds, figures=figures)
            shutil.rmtree(evidence)
    with suppress(OSError):
        results.evidence(name, "").rmdir()
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
