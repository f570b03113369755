"""What each rank does for test_cuda.py: every way out of a session that has a CUDA graph."""

import os
import sys

import numpy as np
import pytest
import torch.distributed as dist
from graphs import Graph
from mock_gpu import devices

import meshloom as ml

RANK, FOLDER = int(sys.argv[1]), sys.argv[2]
X = np.ones((2, 4), np.float32)


def join(name):
    dist.init_process_group("gloo", f"file://{FOLDER}/{name}", rank=RANK, world_size=2)


def replayed(**options):
    g = Graph()
    module, shard = g.module(g.sum(g.input("x", 2, 4), axes=(1,))), {"x": "S[1]", "output": "R"}
    program = ml.compile(module, mesh=ml.Mesh(tp=2), shard=shard, session="torchrun", **options)
    for _ in range(3):
        assert program(X).tolist() == [4, 4]
    # As a traceback or a debugger would.
    kept.extend(devices.graphs)
    return program


def interrupt(graph):
    raise KeyboardInterrupt


kept = []
os.environ["LOCAL_RANK"] = str(RANK)
join("first")
replayed().close()

program = replayed()
with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
    patch.setattr(devices.Graph, "replay", interrupt)
    program(X)

program = replayed()
with pytest.MonkeyPatch.context() as patch, pytest.raises(ml.Error, match="ZeroDivisionError"):
    patch.setattr(devices.Graph, "replay", lambda graph: 1 / 0)
    program(X)

with pytest.raises(ml.Error, match="2 ranks on 1 GPU, and NCCL does not let ranks 0 and 1 share"):
    replayed(devices=[0])

program = replayed()
dist.destroy_process_group()
program.close()

join("second")
left_open = replayed()
