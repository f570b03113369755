"""Runs Meshloom beside eager PyTorch and torch.compile, on the same weights in the same run.

It fails if Meshloom's answers are further from f32 than its peers' allow. A missed target is
reported, and is no failure.
"""

import argparse
import fnmatch
import json
import platform
import sys
import traceback
from collections.abc import Callable, Sequence
from functools import cache
from importlib.metadata import version
from typing import Any

import torch
from rich.console import Console
from rich.table import Table

import meshloom as ml
from goals import TARGETS, is_accurate
from settings import ON_GPU, Figures, Settings, empty_caches, release_memory
from starting import measure_compilation, measure_generate_start, measure_start
from steps import limits, measure_step
from workloads import decode, encode, prefill

_FIT_A_CPU = ("*-135m", "layers")


def _generate(name: str, settings: Settings) -> Figures:
    from generating import measure_generate

    return measure_generate(name, _measure(f"decode-{name}", settings)["meshloom"]["ms"], settings)


ROWS: dict[str, Callable[[Settings], Figures]] = {
    "decode-135m": lambda s: measure_step(decode("135m", 1, s), s),
    "decode-1b": lambda s: measure_step(decode("1b", 1, s), s),
    "decode-8b": lambda s: measure_step(decode("8b", 1, s), s),
    "batch-1b": lambda s: measure_step(decode("1b", 16, s), s),
    "prefill-8b": lambda s: measure_step(prefill("8b", 2048, s), s),
    "encoder": lambda s: measure_step(encode("bert", 32, 128, s), s),
    "generate-135m": lambda s: _generate("135m", s),
    "generate-1b": lambda s: _generate("1b", s),
    "start-135m": lambda s: measure_start("135m", s),
    "start-1b": lambda s: measure_start("1b", s),
    "start-8b": lambda s: measure_start("8b", s),
    "start-generate-135m": lambda s: measure_generate_start("135m", s),
    "layers": lambda s: measure_compilation("8b", 8, 80, s),
}


@cache
def _measure(row: str, settings: Settings) -> Figures:
    release_memory()
    return ROWS[row](settings)


def _parse(argv: Sequence[str] | None) -> tuple[list[str], Settings, bool]:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"rows: {', '.join(ROWS)}")
    add = parser.add_argument
    add("rows", nargs="*", help="names or globs (default: all that fit)")
    add("--mesh", metavar="tp=N", help="Meshloom's workers; the peers have one device")
    add("--precision", choices=["bf16", "f16", "f32"], help="(default: bf16 on a GPU, else f32)")
    add("--runs", type=int, default=30, metavar="N", help="calls in a median (default: 30)")
    add("--no-compile", action="store_true", help="leave out torch.compile, which is slow to start")
    add("--tune", action="store_true", help="let Meshloom search for tiles, except in the starts")
    add("--tiny", action="store_true", help="shrink the models, to try the benchmark itself")
    add("--json", action="store_true", help="print one object; the tables go to standard error")
    flags = parser.parse_args(argv)
    for pattern in flags.rows:
        if not fnmatch.filter(ROWS, pattern):
            parser.error(f'no row matches "{pattern}"; there are {", ".join(ROWS)}')
    if flags.runs < 1:
        parser.error("--runs must be 1 or more")
    default = ROWS if ON_GPU or flags.tiny else _FIT_A_CPU
    rows = [row for row in ROWS if any(fnmatch.fnmatch(row, p) for p in flags.rows or default)]
    settings = Settings(
        flags.precision or ("bf16" if ON_GPU else "f32"),
        ml.Mesh.parse(flags.mesh) if flags.mesh else ml.Mesh(),
        ("eager",) if flags.no_compile else ("eager", "torch.compile"),
        flags.runs,
        flags.tiny,
        flags.tune,
    )
    return rows, settings, flags.json


def _machine(settings: Settings) -> dict[str, str]:
    rates = limits(settings.precision)
    cpu = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    return {
        "device": torch.cuda.get_device_name() if ON_GPU else cpu,
        "copies": f"{rates.copy_rate / 1e9:.0f} GB/s",
        "multiplies": f"{rates.multiply_rate / 1e9:.0f} GFLOP/s",
        "precision": settings.precision,
        "workers": str(settings.mesh.size),
        "tiles": "tuned" if settings.tune else "default",
        **{library: version(library) for library in ("meshloom", "torch", "numpy")},
    }


def _targets(results: dict[str, Figures], settings: Settings) -> list[dict[str, Any]]:
    return [
        {
            "row": target.row,
            "figure": target.figure,
            "target": f">= {target.least}" if target.least else f"<= {target.most}",
            "measured": value,
            "verdict": target.verdict(value, settings),
        }
        for target in TARGETS
        if (value := results.get(target.row, {}).get(target.subject, {}).get(target.figure))
        is not None
    ]


def _table(lines: list[dict[str, Any]]) -> Table:
    columns = dict.fromkeys(column for line in lines for column in line)
    table = Table(*columns, box=None, padding=(0, 2, 0, 0))
    for line in lines:
        cells = (line.get(column, "") for column in columns)
        table.add_row(*(cell if isinstance(cell, str) else f"{cell:.4g}" for cell in cells))
    return table


def _run(rows: list[str], settings: Settings, as_json: bool) -> int:
    console, machine = Console(stderr=as_json, width=120, highlight=False), _machine(settings)
    console.print("; ".join(f"{name} {value}" for name, value in machine.items()))
    results: dict[str, Figures] = {}
    failed: dict[str, str] = {}
    for row in rows:
        try:
            results[row] = _measure(row, settings)
        except Exception:
            failed[row] = traceback.format_exc()
            console.print(f"\n{row} failed:\n{failed[row]}", markup=False, soft_wrap=True)
            continue
        console.print("", _table([{row: name, **each} for name, each in results[row].items()]))
    if targets := _targets(results, settings):
        console.print("", _table(targets))
    wrong = [row for row in results if not is_accurate(results[row])]
    if as_json:
        found = {"rows": results, "targets": targets, "wrong": wrong, "failed": failed}
        print(json.dumps({"machine": machine, **found}))
    if failed:
        raise ml.Error(f"{', '.join(failed)} did not run to the end")
    if wrong:
        raise ml.Error(f"the answers are out of line with the peers' in {', '.join(wrong)}")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    try:
        # Tiles that an earlier search has left in the cache would pass for the defaults.
        with empty_caches("MESHLOOM_CACHE_DIR"):
            return _run(*_parse(argv))
    except ml.Error as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
