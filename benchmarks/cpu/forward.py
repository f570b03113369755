"""One call of a module in f32, on Meshloom, eager PyTorch, torch.compile and ONNX Runtime."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeAlias

import rich
import torch
from torch import Tensor, nn

import meshloom as ml
from cpu.options import Options
from cpu.results import MESHLOOM, Result, Target, checked_error
from cpu.timing import best_turns, repeated

Call: TypeAlias = Callable[[], object]

_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Forward:
    """`model` gives one tensor. `onnx` finds the same model as a file."""

    model: nn.Module
    inputs: tuple[Tensor, ...]
    onnx: Callable[[], Path] | None = None

    def export(self, path: Path) -> None:
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(self.model, self.inputs, path, dynamo=False)


def _eager(work: Forward, options: Options) -> Call:
    return partial(work.model, *work.inputs)


def _torch_compile(work: Forward, options: Options) -> Call:
    """Freezing lets it fold and prepack the weights, as the other systems do."""
    from torch._inductor import config

    torch.compiler.reset()
    call = partial(torch.compile(work.model, dynamic=False), *work.inputs)
    with config.patch({"freezing": True, "cpp.threads": options.threads}):
        call()
    return call


def _onnxruntime(work: Forward, options: Options) -> Call:
    import onnxruntime

    assert work.onnx
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = options.threads
    # Its threads still spin within a call, but not through the next system's turn.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(work.onnx(), settings, ["CPUExecutionProvider"])
    ports = zip(session.get_inputs(), work.inputs, strict=True)
    return partial(session.run, None, {port.name: tensor.numpy() for port, tensor in ports})


_PEERS = {"eager": _eager, "torch.compile": _torch_compile, "onnxruntime": _onnxruntime}


def measure_forward(work: Forward, target: Target, options: Options) -> Result:
    work.model.eval()
    with ml.compile(work.model, work.inputs, target="cpu") as program:
        error = checked_error(program(*work.inputs), work.model(*work.inputs), _TOLERANCE)
        calls: dict[str, Call] = {MESHLOOM: partial(program, *work.inputs)}
        for peer in options.available(target.peers or ["eager"]):
            calls[peer] = _PEERS[peer](work, options)
        seconds = best_turns({name: repeated(call) for name, call in calls.items()}, options.rounds)
        if options.profile:
            rich.print(program.profile(*work.inputs))
    return Result(seconds, target, error)
