"""Rows of training: a step with AdamW, its peak memory, and what fully sharded training sends.

Each system has a process of its own, so that its memory is its own.
"""

import gc
import multiprocessing
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import rich
import torch
import transformers as hf
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import meshloom as ml
from cpu.checkpoints import open_checkpoint
from cpu.options import Options
from cpu.results import MESHLOOM, Result, Row, Target, checked_error
from cpu.timing import best_turns, seconds

Batch: TypeAlias = dict[str, Tensor]
Step: TypeAlias = Callable[[], float]

PEERS = "eager", "torch.compile"
_RATE, _WORKERS = 1e-5, 4


@dataclass(frozen=True)
class Work:
    """`make` gives a model without dropout and a batch. On a GPU, matmuls are in bf16."""

    make: Callable[[], tuple[Any, Batch]]
    device: str = "cpu"


def language_model(name: str, rows: int, length: int, options: Options) -> tuple[Any, Batch]:
    model = open_checkpoint(name, options).eager()
    model.config.use_cache = False
    torch.manual_seed(0)  # Only the first process draws numbers to write a checkpoint.
    ids = torch.randint(model.config.vocab_size, (rows, options.length(length)))
    return model, {"input_ids": ids, "labels": ids}


def _minilm(options: Options) -> tuple[Any, Batch]:
    model = hf.AutoModelForSequenceClassification.from_pretrained(
        "sentence-transformers/all-MiniLM-L6-v2",
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
    )
    ids, labels = torch.randint(1000, 20000, (8, options.width(128))), torch.randint(2, (8,))
    return model, {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}


def _resnet50(options: Options) -> tuple[Any, Batch]:
    model = hf.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    side = options.length(224)
    return model, {"pixel_values": torch.randn(8, 3, side, side), "labels": torch.randint(99, (8,))}


def _meshloom(model: Any, batch: Batch, work: Work, options: Options) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), _RATE)
    where: dict[str, Any] = {
        "target": work.device,
        "precision": None if work.device == "cpu" else "bf16",
    }
    trainer = ml.compile_training(model, batch, optimizer=optimizer, **where)
    for parameter in model.parameters():
        parameter.data = torch.empty(0)
    if options.profile:
        rich.print(trainer.profile(**batch))
    return lambda: float(trainer.step(**batch))


def _pytorch(model: Any, batch: Batch, work: Work, is_compiled: bool) -> Step:
    optimizer = torch.optim.AdamW(model.to(work.device).parameters(), _RATE, fused=True)
    forward = torch.compile(model, dynamic=False) if is_compiled else model

    def step() -> float:
        with torch.autocast(work.device, torch.bfloat16, enabled=work.device != "cpu"):
            loss = forward(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.detach())

    return step


_STEPS: list[Step] = []
"""In a system's process, its step."""


def _start(system: str, work: Work, options: Options) -> list[float]:
    """Gives the first two losses. The second shows what the first step did."""
    hf.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    hf.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    torch.manual_seed(0)
    model, batch = work.make()
    model, batch = model.train(), {name: x.to(work.device) for name, x in batch.items()}
    if system == MESHLOOM:
        _STEPS.append(_meshloom(model, batch, work, options))
    else:
        _STEPS.append(_pytorch(model, batch, work, system != "eager"))
    gc.collect()
    return [_STEPS[0](), _STEPS[0]()]


def _turn() -> float:
    return seconds(_STEPS[0])


def _peak_bytes() -> int:
    found = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) << 10


def measure_steps(work: Work, speedup: float, share: float, options: Options) -> Iterator[Result]:
    """With a `share`, also the peak of each process's memory, of which Meshloom may take that."""
    context = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        systems = {
            name: stack.enter_context(ProcessPoolExecutor(1, context))
            for name in dict.fromkeys([MESHLOOM, "eager", *options.available(PEERS)])
        }

        def ask(name: str, function: Callable[..., Any], *arguments: object) -> Any:
            return systems[name].submit(function, *arguments).result()

        losses = {name: torch.tensor(ask(name, _start, name, work, options)) for name in systems}
        tolerance = 1e-3 if work.device == "cpu" else 2e-2
        error = checked_error(losses[MESHLOOM], losses["eager"], tolerance)
        times = best_turns({name: partial(ask, name, _turn) for name in systems}, options.rounds)
        yield Result(times, Target(speedup, PEERS), error, "step")
        if share:
            peaks = {name: ask(name, _peak_bytes) for name in systems}
            yield Result(peaks, Target(1 / share, PEERS), error, "memory", are_bytes=True)


def _row(
    make: Callable[[Options], tuple[Any, Batch]], speedup: float, share: float, options: Options
) -> Iterator[Result]:
    return measure_steps(Work(partial(make, options)), speedup, share, options)


def _sent(kind: str, nbytes: int) -> float:
    """By one worker of a ring, which puts in so many bytes."""
    shares = {"all_gather": _WORKERS, "all_reduce": 2}.get(kind, 1)
    return nbytes * shares * (_WORKERS - 1) / _WORKERS


class _Collectives(TorchDispatchMode):  # type: ignore[no-untyped-call]
    sent = 0.0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "c10d":
            kind = {"_allgather_base_": "all_gather", "_reduce_scatter_base_": "reduce_scatter"}
            self.sent += _sent(kind[op.overloadpacket.__name__], args[1].nbytes)
        return op(*args, **(kwargs or {}))


def _sent_by_fsdp(model: Any, batch: Batch) -> float:
    """Rank 0 of `fully_shard`, a unit for each layer, in a process group that moves nothing."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=_WORKERS, store=FakeStore())
    try:
        mesh = init_device_mesh("cpu", (_WORKERS,))
        for unit in (*model.model.layers, model):
            fully_shard(unit, mesh=mesh)
        with torch.enable_grad(), _Collectives() as seen:  # type: ignore[no-untyped-call]
            model(**{name: x[:1] for name, x in batch.items()}).loss.backward()
    finally:
        torch.distributed.destroy_process_group()
    return float(seen.sent)


_SMOLLM2 = partial(language_model, "smollm2", 4, 256)


def _fully_sharded(options: Options) -> Iterator[Result]:
    model, batch = _SMOLLM2(options)
    optimizer = torch.optim.AdamW(model.train().parameters(), _RATE)
    where: dict[str, Any] = {"mesh": ml.Mesh(dp=_WORKERS), "shard": {"*": "S[0]"}, "target": "cpu"}
    with ml.compile_training(model, batch, optimizer=optimizer, **where) as trainer:
        error = checked_error(trainer.step(**batch), model(**batch).loss, 1e-4)
    report, quarter = trainer.report, 3 * sum(p.nbytes for p in model.parameters()) / _WORKERS
    held = {MESHLOOM: max(report.state_bytes), "even share": quarter}
    yield Result(held, Target(1 / 1.1, ("even share",)), error, "state", are_bytes=True)
    sent = {MESHLOOM: sum(_sent(each.kind, each.bytes) for each in report.collectives)}
    sent["FSDP"] = _sent_by_fsdp(model, batch)
    yield Result(sent, Target(1, ("FSDP",)), error, "sent", are_bytes=True)


ROWS: dict[str, Row] = {
    "training/135m": partial(_row, _SMOLLM2, 1.15, 0.7),
    "training/encoder": partial(_row, _minilm, 1, 0),
    "training/convnet": partial(_row, _resnet50, 1, 0),
    "training/fsdp": _fully_sharded,
}
