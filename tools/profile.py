"""Time each kernel and collective of a language model's step. The step fills the cache's end."""

import argparse
import json

from meshloom.core.errors import ExecutionError
from meshloom.core.mesh import Mesh
from meshloom.frontends.tensor_parallel import parallel_axis
from meshloom.tools.flags import (
    add_auto_flag,
    add_compiler_flags,
    add_session_flag,
    add_tune_flag,
    at_least,
    mesh_in,
    options_in,
)
from meshloom.tools.model_flags import add_language_model, open_flagged
from meshloom.tools.terminal import progress_bars

_CONTEXT = 1024


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_language_model(parser)
    add(
        "--context",
        type=at_least(2),
        metavar="N",
        help=f"tokens in the KV cache (default: {_CONTEXT}, up to the model's limit)",
    )
    add(
        "--tokens",
        type=at_least(1),
        default=1,
        metavar="N",
        help="new tokens in the step (default: 1, which is decoding)",
    )
    add_compiler_flags(parser)
    add_auto_flag(parser)
    add_session_flag(parser)
    add_tune_flag(parser)
    add("--trace", metavar="FILE", help="also write a Chrome trace")
    add("--json", action="store_true", help="print one object in place of the table")


def run(flags: argparse.Namespace) -> None:
    parallel_axis(mesh_in(flags) or Mesh())
    from rich.console import Console

    from meshloom.llm.step_inputs import ending_at
    from meshloom.llm.step_options import StepOptions

    with progress_bars() as progress:
        model = open_flagged(flags, progress)
        context = model.context_for([0], max(_CONTEXT, flags.tokens) - 1, flags.context)
        if flags.tokens > context:
            raise ExecutionError(f"--tokens is {flags.tokens}, but the context holds {context}")
        generator = model.compile(StepOptions(context), options_in(flags, flags.shard))
    with generator:
        # Attention's bytes count the whole cache, so the step must attend to all of it.
        profile = generator.step.profile(*ending_at(generator.decoder, context, flags.tokens))
    if flags.json:
        print(json.dumps(profile.as_dict()), flush=True)
    else:
        Console().print(profile)
    if flags.trace is not None and flags.rank == 0:
        profile.save_trace(flags.trace)
