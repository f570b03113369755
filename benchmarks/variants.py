"""Times the tests' random graphs beside eager PyTorch, and lists the worst ratios.

Each graph is a near variant of something that a schedule looks for. Its sizes are doubled until
eager PyTorch takes a few milliseconds. A wrong answer fails the run.
"""

import argparse
import runpy
import sys
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from cpu.timing import best_turns, repeated, seconds

_GENERATOR = runpy.run_path(str(Path(__file__).parents[1] / "tests/support/near_variants.py"))
_DRAWERS = {drawer.__name__: drawer for drawer in _GENERATOR["DRAWERS"]}
_LARGEST_SCALE = 1 << 12


def _grown(drawer: Callable[..., Any], seed: int, least: float) -> Any:
    scale = 1
    while True:
        case = _GENERATOR["Case"](drawer, seed, scale)
        call = partial(case, case.inputs(case.sizes))
        if scale == _LARGEST_SCALE or min(seconds(call), seconds(call)) >= least:
            return case
        scale *= 2


def _timed(case: Any, rounds: int) -> dict[str, float]:
    inputs = case.inputs(case.sizes)
    with case.compiled(inputs, "cpu") as program:
        case.compare(program(inputs), inputs)
        systems = {"meshloom": program, "eager": case}
        return best_turns({n: repeated(partial(f, inputs)) for n, f in systems.items()}, rounds)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("kinds", nargs="*", help=f"of {', '.join(_DRAWERS)} (default: all)")
    add("--seeds", type=int, default=20, metavar="N", help="graphs of each kind (default: 20)")
    add("--first", type=int, default=1, metavar="N", help="the first seed (default: 1)")
    add("--worst", type=int, default=10, metavar="N", help="how many to list (default: 10)")
    add("--rounds", type=int, default=3, metavar="N", help="a system's turns (default: 3)")
    add("--milliseconds", type=float, default=2, help="the least for eager PyTorch (default: 2)")
    flags, rows, failed = parser.parse_args(argv), [], 0
    for kind in set(flags.kinds) - _DRAWERS.keys():
        parser.error(f'there is no kind "{kind}"; there are {", ".join(_DRAWERS)}')
    for kind in flags.kinds or _DRAWERS:
        for seed in range(flags.first, flags.first + flags.seeds):
            case = _grown(_DRAWERS[kind], seed, flags.milliseconds / 1e3)
            try:
                rows.append((_timed(case, flags.rounds), f"{kind} {seed}", case))
            except Exception:
                failed += 1
                print(f"{kind} {seed} FAILED: {case}\n{traceback.format_exc(-1)}", flush=True)
    rows.sort(key=lambda row: row[0]["eager"] / row[0]["meshloom"])
    print(f"{'graph':<16} {'meshloom':>12} {'eager':>12} {'ratio':>8}  choices")
    for times, name, case in rows[: flags.worst]:
        own, eager = times["meshloom"] * 1e3, times["eager"] * 1e3
        print(f"{name:<16} {own:9.2f} ms {eager:9.2f} ms {eager / own:7.2f}x  {case}")
    return int(failed > 0)


if __name__ == "__main__":
    with torch.no_grad():
        sys.exit(main())
