"""Times a training step of the Llama-3.2-1B shape in bf16 on one GPU, beside PyTorch's.

The systems are loaded at the same time, which takes a GPU of 80 GB.
"""

import argparse
from functools import partial
from pathlib import Path

import torch

from cpu.options import Options
from cpu.results import HEADING
from cpu.training import PEERS, Work, language_model, measure_steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="shrink the work")
    tiny, cache = parser.parse_args().tiny, Path("~/.cache/meshloom-benchmarks").expanduser()
    if not torch.cuda.is_available():
        parser.exit(1, "training/1b is not measured: there is no GPU\n")
    options = Options(torch.get_num_threads(), PEERS, 5, tiny, False, cache, None)
    work = Work(partial(language_model, "llama-1b", 4, 512, options), "cuda")
    print(HEADING)
    for result in measure_steps(work, 1, 0, options):
        print(result.line("training/1b", judged=not tiny))


if __name__ == "__main__":
    main()
