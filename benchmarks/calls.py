"""Times a call of a tiny program in each kind of local session, beside eager PyTorch."""

import argparse
import statistics
import timeit
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

import meshloom as ml


def _microseconds(call: Callable[[], object], runs: int) -> float:
    return 1e6 * statistics.median(timeit.repeat(call, number=1, repeat=runs))


@torch.no_grad()
def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5000)
    flags = parser.parse_args(arguments)
    model, x = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8)), torch.randn(2, 8)
    print(f"eager PyTorch: {_microseconds(partial(model, x), flags.runs):.0f} us")
    for session in ("thread", "process"):
        for workers in (1, 2):
            mesh, shard = ml.Mesh(tp=workers), {"0.weight": "S[0]"}
            with ml.compile(model, (x,), mesh=mesh, shard=shard, session=session) as program:
                torch.testing.assert_close(program(x), model(x))
                median = _microseconds(partial(program, x), flags.runs)
            print(f"{session}, tp={workers}: {median:.0f} us")


if __name__ == "__main__":
    main()
