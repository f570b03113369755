"""Prints the host's time in a decode step up to its replay, apart from the mock's own.

Run it as `PYTHONPATH=tests/support:benchmarks python -m mock_gpu.host_time`.
"""

import statistics
from time import perf_counter

import torch

import meshloom as ml
import mock_gpu
from mock_gpu import devices
from models import SHAPES, Decoder


def main(runs=2000):
    mock_gpu.install()
    inputs = torch.tensor([[3]], device="cuda"), torch.tensor([0], device="cuda")
    marks, inside = [], []

    def excluded(function):
        def call(*arguments):
            start = perf_counter()
            result = function(*arguments)
            inside.append(perf_counter() - start)
            return result

        return call

    with ml.compile(Decoder(SHAPES["tiny"], 1, 16).eval(), inputs) as program:
        for _ in range(2):
            program(*inputs)
        devices.Graph.replay = lambda graph: marks.append(
            (perf_counter(), sum(inside), len(inside))
        )
        torch.Tensor.copy_, torch.Tensor.item = map(
            excluded, (torch.Tensor.copy_, torch.Tensor.item)
        )
        times = []
        for _ in range(runs):
            inside.clear()
            start = perf_counter()
            program(*inputs)
            end, mocked, calls = marks.pop()
            times.append(end - start - mocked)
    print(f"{1e6 * statistics.median(times):.1f} us, and {calls} calls of PyTorch")


if __name__ == "__main__":
    main()
