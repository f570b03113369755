"""Measures what calls allocate, beside the report's figures and beside eager PyTorch."""

import argparse
import gc
import json
import tracemalloc
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from fnmatch import fnmatch
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile

import meshloom as ml
from meshloom.core.executable import Executable, Launch
from meshloom.core.memory import rounded_bytes
from meshloom.core.sizes import evaluate
from meshloom.core.targets import TARGET_NAMES, TRITON_TARGETS
from meshloom.runtime.session.signature import bind_inputs
from models import SHAPES, EncoderLayer, Shape


@dataclass(frozen=True)
class Case:
    """`options` are those of `ml.compile`."""

    model: nn.Module
    inputs: tuple[Tensor, ...]
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Figures:
    """In bytes. What is measured leaves out the weights, the inputs and the results.

    live: the largest set of intermediates that the first worker needs at once.
    arena: the report's figure, on the worker that has most.
    first_call: the most that all workers hold in the first call, which makes their arenas.
    later_call: the most that a further call adds to that.
    eager: the most that PyTorch holds in a call.
    """

    live: int
    arena: int
    first_call: int
    later_call: int
    eager: int


def _encoder(layers: int, tiny: bool, **options: Any) -> Case:
    shape = SHAPES["tiny"] if tiny else Shape(256, 1024, layers, 4, 4, 0)
    model = nn.Sequential(*(EncoderLayer(shape) for _ in range(layers)))
    return Case(model, (torch.randn(8, 16 if tiny else 512, shape.hidden),), options)


class _Formula(nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *tensors: Tensor) -> Tensor:
        return self.function(*tensors)


def _attention(tiny: bool) -> Case:
    model = _Formula(lambda q, k, v: (q @ k.mT / 4).softmax(-1) @ v)
    return Case(model, tuple(torch.randn(1, 2, 64 if tiny else 8192, 16) for _ in range(3)))


def _on_image(model: nn.Module, tiny: bool) -> Case:
    side = 64 if tiny else 4096
    return Case(model, (torch.randn(1, side, side),))


def _row_sum(x: Tensor) -> Tensor:
    return ((x * 2 + 1).tanh() * x).sum(-1)


ROWS: dict[str, Callable[[bool], Case]] = {
    "layers-2": lambda tiny: _encoder(2, tiny),
    "layers-20": lambda tiny: _encoder(20, tiny),
    "layers-2-dp4": lambda tiny: _encoder(2, tiny, mesh=ml.Mesh(dp=4), shard={"input": "S[0]"}),
    "attention": _attention,
    "row-sum": lambda tiny: _on_image(_Formula(_row_sum), tiny),
    "pools": lambda tiny: _on_image(
        nn.Sequential(nn.MaxPool2d(3, 1, 1), nn.AvgPool2d(3, 1, 1)), tiny
    ),
}
"""Each is told whether to be tiny."""


def _live_bytes(executable: Executable, inputs: tuple[Tensor, ...]) -> int:
    """From the steps alone. A tensor and the one that overwrites it count once."""
    values = bind_inputs(executable, [tuple(each.shape) for each in inputs])
    values |= executable.mesh.rank_values(0)
    uses: dict[int, list[int]] = {}
    for number, step in enumerate(executable.steps):
        for used in step.tensors if isinstance(step, Launch) else (step.source, step.target):
            uses.setdefault(executable.owner(used), []).append(number)
    live: list[set[tuple[int, int]]] = [set() for _ in executable.steps]
    for position, steps in uses.items():
        if (tensor := executable.tensors[position]).offset is not None:
            for held in live[steps[0] : steps[-1] + 1]:
                held.add((evaluate(tensor.offset, values), evaluate(tensor.nbytes, values)))
    return max((sum(nbytes for _, nbytes in held) for held in live), default=0)


def _torch_peak(call: Callable[[], Tensor], on_gpu: bool) -> int:
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return -call().nbytes + torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        result = call()
    record: Any = profiler.profiler
    events = sorted(record.kineto_results.events(), key=lambda event: event.start_ns())
    changes = (event.nbytes() for event in events if event.name() == "[memory]")
    return max(int(max(accumulate(changes, initial=0))) - result.nbytes, 0)


def _numpy_peak(call: Callable[[], Tensor]) -> int:
    """Python's own objects count too."""
    gc.collect()
    tracemalloc.start()
    try:
        result = call()
        return max(tracemalloc.get_traced_memory()[1] - result.nbytes, 0)
    finally:
        tracemalloc.stop()


@torch.no_grad()
def measure(case: Case, target: Any) -> Figures:
    """Raises if the program's result is not the model's."""
    on_gpu = target == "cuda"
    model = case.model.eval().to("cuda" if on_gpu else "cpu")
    inputs = tuple(each.to("cuda" if on_gpu else "cpu") for each in case.inputs)
    with ml.compile(model, inputs, target=target, session="thread", **case.options) as program:

        def peak() -> int:
            if target not in TRITON_TARGETS:
                return _numpy_peak(lambda: program(*inputs))
            return _torch_peak(lambda: program(*inputs), on_gpu)

        first, later, executable = peak(), peak(), program.session.executable
        torch.testing.assert_close(program(*inputs), model(*inputs), rtol=1e-3, atol=1e-3)
    eager = _torch_peak(lambda: model(*inputs), on_gpu)
    return Figures(
        _live_bytes(executable, inputs), max(program.report.arena_bytes), first, later, eager
    )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=["*"], help=f"globs over {', '.join(ROWS)}")
    parser.add_argument("--target", choices=TARGET_NAMES, default="cpu")
    parser.add_argument("--tiny", action="store_true", help="small sizes, to try the benchmark")
    parser.add_argument("--json", action="store_true")
    flags = parser.parse_args(arguments)
    names = [name for name in ROWS if any(fnmatch(name, glob) for glob in flags.rows)]
    if not names:
        parser.error(f"no such row; there are {', '.join(ROWS)}")
    torch.manual_seed(0)
    rows = {name: asdict(measure(ROWS[name](flags.tiny), flags.target)) for name in names}
    if flags.json:
        print(json.dumps(rows))
        return
    print(f"{'row':16}", *(f"{column.replace('_', ' '):>12}" for column in rows[names[0]]))
    for name, row in rows.items():
        print(f"{name:16}", *(f"{rounded_bytes(figure):>12}" for figure in row.values()))


if __name__ == "__main__":
    main()
