"""Times the cpu target beside its peers, and checks its answers against eager PyTorch.

It fails if an answer is wrong or a row cannot run. A missed target is reported, and is no failure.
"""

import argparse
import gc
import os
import sys
import traceback
from collections.abc import Sequence
from fnmatch import fnmatch
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import torch
import transformers as hf

from cpu import answers, experts, first_token, language, networks, operators, serving, training
from cpu.options import PEERS, Options
from cpu.results import HEADING

ROWS = operators.ROWS | networks.ROWS | language.ROWS | answers.ROWS | first_token.ROWS
ROWS |= experts.ROWS | serving.ROWS | training.ROWS


def _matches(row: str, pattern: str) -> bool:
    return any(fnmatch(name, pattern) for name in (row, *row.split("/")))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"rows: {' '.join(ROWS)}")
    add = parser.add_argument
    add("rows", nargs="*", help="names, either half of a name, or globs (default: all)")
    add("--threads", type=int, default=torch.get_num_threads(), metavar="N", help="of each system")
    add("--peers", default=",".join(PEERS), metavar="A,B", help="or none (default: %(default)s)")
    add("--baseline", type=Path, metavar="FOLDER", help="a checkout, as the peer of first-token")
    add("--rounds", type=int, default=5, metavar="N", help="a system's most turns (default: 5)")
    add("--profile", action="store_true", help="also print the time of each of Meshloom's kernels")
    add("--tiny", action="store_true", help="shrink the work, to try the benchmark itself")
    add(
        "--cache",
        type=Path,
        default="~/.cache/meshloom-benchmarks",
        metavar="FOLDER",
        help="keeps generated checkpoints and compiled programs (default: %(default)s)",
    )
    return parser


def _parse(argv: Sequence[str] | None) -> tuple[list[str], Options]:
    parser = _parser()
    flags = parser.parse_intermixed_args(argv)
    for pattern in flags.rows:
        if not any(_matches(row, pattern) for row in ROWS):
            parser.error(f'no row matches "{pattern}"; there are {", ".join(ROWS)}')
    if min(flags.threads, flags.rounds) < 1:
        parser.error("--threads and --rounds must be 1 or more")
    if flags.baseline and not (flags.baseline / "pyproject.toml").exists():
        parser.error(f"--baseline: {flags.baseline} is no checkout: it has no pyproject.toml")
    peers = []
    for peer in [] if flags.peers == "none" else flags.peers.split(","):
        if peer not in PEERS:
            parser.error(f'there is no peer "{peer}"; there are {", ".join(PEERS)}')
        if all(map(find_spec, PEERS[peer])):
            peers.append(peer)
        else:
            print(f'{peer} is not installed; pip install -e ".[bench]" adds it')
    rows = [row for row in ROWS if any(_matches(row, pattern) for pattern in flags.rows or ["*"])]
    return rows, Options(
        threads=flags.threads,
        peers=tuple(peers),
        rounds=flags.rounds,
        tiny=flags.tiny,
        profile=flags.profile,
        cache=flags.cache.expanduser(),
        baseline=flags.baseline,
    )


def _run_row(row: str, options: Options) -> bool:
    """A row that fails does not cost the others their results."""
    gc.collect()
    torch.manual_seed(0)
    try:
        for result in ROWS[row](options):
            print(result.line(row, judged=not options.tiny), flush=True)
    except Exception as error:
        traceback.print_exc()
        print(f"{row} FAILED: {error}", flush=True)
        return False
    return True


def main(argv: Sequence[str] | None = None) -> int:
    rows, options = _parse(argv)
    torch.set_num_threads(options.threads)
    variables = {
        "OMP_NUM_THREADS": str(options.threads),
        # Tiles that a search has left in the user's cache would pass for the defaults.
        "MESHLOOM_CACHE_DIR": str(options.cache / "meshloom"),
    }
    vectors = torch.backends.cpu.get_cpu_capability()
    print(f"{vectors}; threads: {options.threads}; torch {torch.__version__}\n{HEADING.rstrip()}")
    with patch.dict(os.environ, variables), torch.no_grad():
        failed = [row for row in rows if not _run_row(row, options)]
    if failed:
        print(f"error: these rows failed: {', '.join(failed)}", file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    hf.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    hf.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    sys.exit(main())
