"""Prints the host's time in a decode step up to its replay, apart from PyTorch's ops.

Run it as `PYTHONPATH=tests/support:benchmarks python -m mock_gpu.host_time`.
"""

import statistics
from time import perf_counter

import torch

import meshloom as ml
import mock_gpu
from mock_gpu import devices
from models import SHAPES, Decoder


def main(runs=5000):
    mock_gpu.install()
    inputs = torch.tensor([[3]], device="cuda"), torch.tensor([0], device="cuda")
    replays, times = [], []
    with ml.compile(Decoder(SHAPES["tiny"], 1, 16).eval(), inputs) as program:
        for _ in range(2):
            program(*inputs)
        devices.Graph.replay = lambda graph: replays.append(perf_counter())
        # The mock's time for these says nothing of a GPU's.
        torch.Tensor.copy_ = torch.Tensor.item = torch.Tensor.clone = lambda *arguments: 0
        for _ in range(runs):
            start = perf_counter()
            program(*inputs)
            times.append(replays.pop() - start)
    print(f"{1e6 * statistics.median(times):.1f} us, besides two copies and two reads of an index")


if __name__ == "__main__":
    main()
