"""Serve a language model over HTTP, with OpenAI's API. SIGTERM lets open requests finish."""

import argparse
import os
import sys
from importlib.util import find_spec

from meshloom.core.errors import ExecutionError
from meshloom.core.mesh import Mesh
from meshloom.frontends.tensor_parallel import parallel_axis
from meshloom.llm.server.access import KEY_VARIABLE, Access, Address
from meshloom.llm.server.limits import Limits
from meshloom.llm.step_options import StepOptions
from meshloom.tools.command import collect_as_usual
from meshloom.tools.flags import (
    add_auto_flag,
    add_compiler_flags,
    add_session_flag,
    add_tune_flag,
    at_least,
    mesh_in,
    options_in,
)
from meshloom.tools.model_flags import USUAL_SLOTS, add_language_model, add_slot_flags, open_flagged
from meshloom.tools.terminal import progress_bars

_LAST_PORT = 65535
_LIBRARIES = "llguidance", "prometheus_client", "pydantic", "starlette", "uvicorn"


def _port(text: str) -> int:
    if (port := at_least(0)(text)) > _LAST_PORT:
        raise argparse.ArgumentTypeError(f"a port is at most {_LAST_PORT}")
    return port


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_language_model(parser)
    add("--name", metavar="TEXT", help="what clients call the model (default: MODEL)")
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=_port, default=8000, help="0 takes a free one (default: %(default)s)")
    keys = parser.add_mutually_exclusive_group().add_argument
    keys(
        "--api-key",
        metavar="KEY",
        help=f"what clients must send (default: {KEY_VARIABLE}, which ps does not show)",
    )
    keys("--no-api-key", action="store_true", help="need no key, even beyond loopback")
    add(
        "--allow-host",
        action="append",
        default=[],
        metavar="NAME",
        help="a host name by which clients reach the server; may be repeated",
    )
    add_slot_flags(parser, str(USUAL_SLOTS))
    add(
        "--cache-tokens",
        type=at_least(2),
        metavar="N",
        help="tokens in the KV cache, for all slots together (default: from the memory at hand)",
    )
    add(
        "--queue",
        type=at_least(0),
        default=Limits.queue,
        metavar="N",
        help="sequences that may wait for a slot; more get a 429 (default: %(default)s)",
    )
    add_compiler_flags(parser)
    add_auto_flag(parser)
    add_session_flag(parser)
    add_tune_flag(parser)


def run(flags: argparse.Namespace) -> None:
    parallel_axis(mesh_in(flags) or Mesh())
    if flags.session.kind == "torchrun":
        raise ExecutionError("a server runs on one host: use --session process, without torchrun")
    address, limits = Address.of(flags.host, flags.port), Limits(queue=flags.queue)
    key = os.environ.get(KEY_VARIABLE) if flags.api_key is None else flags.api_key
    access = Access(address, key, flags.allow_host, flags.no_api_key)
    if not all(map(find_spec, _LIBRARIES)):
        raise ExecutionError("the server needs more libraries: pip install 'meshloom[serve]'")
    # The port is taken first, so that no time goes into compiling for one that is in use.
    with address.bind() as listener:
        from meshloom.llm.saved_model import SavedModel
        from meshloom.llm.server.listening import Server
        from meshloom.llm.server.served_model import ServedModel

        with progress_bars() as progress:
            model = open_flagged(flags, progress)
            if model.features is not None:
                raise ExecutionError("the server takes text, and this is a model of speech")
            # A saved program keeps what it has: without a sampler, the host draws the tokens.
            is_new = not isinstance(model, SavedModel)
            slots = flags.slots or (USUAL_SLOTS if is_new else None)
            step = StepOptions(flags.context, slots, is_new, is_new, flags.cache_tokens)
            generator = model.compile(step, options_in(flags, flags.shard))
        with generator:
            collect_as_usual()
            name = flags.name or flags.model
            served = ServedModel(name, generator.engine, generator.tokenizer, limits)
            generator.engine.warm_up()
            Server(served, access, limits, lambda url: _announce(name, url)).run([listener])


def _announce(name: str, url: str) -> None:
    print(f"serving {name} at {url}", file=sys.stderr, flush=True)
