"""Times `plan-sharding` on a Llama-70B shape, and prints what its plan sends and holds."""

import argparse
import time
from collections import Counter

import torch

import meshloom as ml
from meshloom.core.dtypes import DType
from meshloom.core.targets import Target
from meshloom.driver.building import build_executable
from meshloom.driver.pass_manager.pipeline import pipeline
from meshloom.inspection.report import describe
from meshloom.passes.planning.plan_sharding import PlanSharding
from models import Decoder, Shape


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=80)
    parser.add_argument("--mesh", type=ml.Mesh.parse, default="tp=8")
    parser.add_argument("--memory-limit")
    flags = parser.parse_args(arguments)
    with torch.device("meta"):
        model = Decoder(Shape(8192, 28672, flags.layers, 64, 8, 128256), 1, 4096).eval()
    inputs = torch.zeros(1, 1, dtype=torch.int64), torch.zeros(1, dtype=torch.int64)
    module = ml.trace(model, inputs, mesh=flags.mesh, shard="auto", memory_limit=flags.memory_limit)
    starts: list[float] = []
    executable = build_executable(
        module, "cpu", DType.BF16, lambda *_: starts.append(time.process_time())
    )
    step = [each.name for each in pipeline(Target.named("cpu"), DType.BF16)].index(
        PlanSharding.name
    )
    report = describe(executable, (), {})
    print(f"planning: {starts[step + 1] - starts[step]:.1f} s of {starts[-1] - starts[0]:.1f} s")
    print("collectives:", dict(Counter(collective.kind for collective in report.collectives)))
    print(f"weights on the fullest worker: {max(report.weight_bytes) / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
