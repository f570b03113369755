"""Prints the host's time in a decode step up to its replay, apart from PyTorch's ops.

Run it as `PYTHONPATH=tests/support:benchmarks python -m mock_gpu.host_time`.
"""

import statistics
import tempfile
from dataclasses import replace
from pathlib import Path
from time import perf_counter
from unittest.mock import patch

import numpy as np
import tiny_llama
import torch
import transformers

import meshloom as ml
import mock_gpu
from meshloom.llm.engine.requests import Request
from mock_gpu import devices
from models import SHAPES, Decoder


def _until_replay(step, runs):
    """The median, in microseconds. No kernel runs."""
    replays, times = [], []
    with patch.object(devices.Graph, "replay", lambda graph: replays.append(perf_counter())):
        for _ in range(runs):
            replays.clear()
            start = perf_counter()
            step()
            times += [end - start for end in replays[:1]]
    return 1e6 * statistics.median(times)


def _call():
    inputs = torch.tensor([[3]], device="cuda"), torch.tensor([0], device="cuda")
    with ml.compile(Decoder(replace(SHAPES["tiny"], layers=1), 1, 16).eval(), inputs) as program:
        for _ in range(2):
            program(*inputs)
        # The mock's time for these says nothing of a GPU's.
        stubs = dict.fromkeys(("copy_", "item", "clone"), lambda *arguments: 0)
        with patch.multiple(torch.Tensor, **stubs):
            return _until_replay(lambda: program(*inputs), 5000)


def _round(steps=2000):
    from meshloom.runtime.targets.cuda import CudaDevice

    def fetch(device, sources):
        zeros = [np.zeros(source.shape, np.int64) for source in sources]
        return lambda: zeros

    sizes = {"num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 16}
    sizes |= {"num_hidden_layers": 1, "intermediate_size": 16, "max_position_embeddings": 4096}
    with tempfile.TemporaryDirectory() as folder:
        tiny_llama.save(Path(folder), **sizes)
        with ml.compile_generator(folder, slots=2, sampling=False) as model:
            model.engine.add(Request([5], steps + 1, ignore_eos=True))
            model.engine.step()
            with patch.object(CudaDevice, "fetch", fetch):
                return _until_replay(model.engine.step, steps)


def main():
    mock_gpu.install()
    transformers.logging.disable_progress_bar()
    print(f"a call: {_call():.1f} us, besides two copies and two reads of an index")
    print(f"a round of the engine: {_round():.1f} us, while the GPU has earlier steps to run")


if __name__ == "__main__":
    main()
