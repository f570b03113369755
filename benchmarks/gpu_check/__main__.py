"""Checks Meshloom on this machine's GPU. Each stage is a process with a time limit of its own."""

import argparse
import fnmatch
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gpu_check.results import Results
from gpu_check.stages import NO_GPU, RESTART, STAGES, TOTAL_SECONDS


def _run_process(command: Sequence[str], seconds: float) -> int | None:
    """Its status, or None if the time ran out. Nothing that it started is left on the GPU."""
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True) as process:
        try:
            return process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _run_stage(
    name: str, seconds: float, end: float, results: Results, flags: Sequence[str]
) -> bool:
    """Whether it was over before the run's `end`. A fault spoils a CUDA context, so the cases
    after one go on in a new process.
    """
    command = [sys.executable, "-m", "gpu_check.stage", name, str(results.folder), *flags]
    deadline = time.monotonic() + seconds
    while (status := _run_process(command, min(deadline, end) - time.monotonic())) != 0:
        if status is None and end < deadline:
            return False
        if status == NO_GPU:
            raise SystemExit("error: gpu-check needs a GPU, and PyTorch sees none")
        ended = {each["case"] for each in results.cases() if each["stage"] == name}
        begun = {path.name for path in results.evidence(name, "").glob("*")} - ended
        how = f"after {seconds:g} s" if status is None else f"with status {status}"
        if begun or status != RESTART:
            case = min(begun, default="the process")
            where = f"; see {results.evidence(name, case)}" * bool(begun)
            results.add_case(name, case, "timed out" if status is None else "crashed", how + where)
            if status is None or not begun:
                break
    return True


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("gpu-check", description=__doc__)
    parser.epilog = f"stages: {', '.join(STAGES)}"
    add = parser.add_argument
    add("stages", nargs="*", help="names or globs (default: all that fit in ten minutes)")
    add("--out", type=Path, default=Path("build/gpu-check"), help="gets a folder for each run")
    add("--patience", type=float, default=1, metavar="X", help="multiplies the time limits")
    add("--tiny", action="store_true", help="shrink everything, to try the check itself")
    flags = parser.parse_args(argv)
    for pattern in flags.stages:
        if not fnmatch.filter(STAGES, pattern):
            parser.error(f'no stage matches "{pattern}"; there are {", ".join(STAGES)}')
    if not flags.patience > 0:
        parser.error("--patience must be more than 0")
    results = Results(flags.out / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
    results.folder.mkdir(parents=True)
    end = math.inf if flags.stages else time.monotonic() + TOTAL_SECONDS * flags.patience
    patterns = flags.stages or ["*"]
    left = [name for name in STAGES if any(fnmatch.fnmatch(name, each) for each in patterns)]
    while left:
        seconds = STAGES[left[0]].seconds * flags.patience
        if not _run_stage(left[0], seconds, end, results, ["--tiny"] * flags.tiny):
            break
        del left[0]
    if left:
        rest = f'STAGES="{" ".join(left)}"'
        results.add({"left": left}, f"the time is up; for the rest, run it again with {rest}")
    cases = results.cases()
    passed = sum(each["verdict"] == "passed" for each in cases)
    summary = f"{passed} of {len(cases)} cases passed; the results are in {results.folder}"
    results.add({"passed": passed, "cases": len(cases)}, summary)
    return int(passed < len(cases))


def _leave(number: int, frame: object) -> None:
    """`make` may pass on a signal that has already come, which must not cut the tidying short."""
    signal.signal(number, signal.SIG_IGN)
    sys.exit(128 + number)


if __name__ == "__main__":
    # A stage is in a session of its own, and would outlive `timeout` or a closed terminal.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) is signal.SIG_DFL:
            signal.signal(ending, _leave)
    sys.exit(main())
