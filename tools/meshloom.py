"""The `meshloom` command. It imports the compiler only once its flags have been checked."""

import argparse
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NoReturn

from meshloom.core.errors import CompileError
from meshloom.tools import (
    compile,
    explain,
    generate,
    perplexity,
    profile,
    run,
    serve,
    shard,
    verify,
)
from meshloom.tools.command import add_version_flag, run_as_process, status_of
from meshloom.tools.pass_flags import given_pass_flags, pass_context_in
from meshloom.tools.sessions import in_session

# Each has `add_flags` and `run`, and its docstring is its help. So that help is quick, it imports
# libraries, the API and the runtime inside `run`.
_COMMANDS = {
    "generate": generate,
    "serve": serve,
    "perplexity": perplexity,
    "compile": compile,
    "shard": shard,
    "run": run,
    "explain": explain,
    "profile": profile,
    "verify": verify,
}


def main(argv: Sequence[str] | None = None) -> int:
    return status_of(lambda: _run(_parser().parse_args(argv)))


def script() -> NoReturn:
    run_as_process(main)


def _run(flags: argparse.Namespace) -> None:
    with in_session(flags), _pass_context(flags):
        flags.run(flags)


def _pass_context(flags: argparse.Namespace) -> AbstractContextManager[object]:
    if not (given := given_pass_flags(flags)):
        return nullcontext()
    from meshloom.runtime.saved.folder import is_saved

    if is_saved(Path(flags.model)):
        raise CompileError(f"{flags.model} is compiled already; leave out {given[0]}")
    return pass_context_in(flags)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="meshloom", description="Compile a model for a mesh of devices, and run it."
    )
    add_version_flag(parser)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, command in _COMMANDS.items():
        summary = str(command.__doc__).partition(". ")[0].removesuffix(".")
        own = commands.add_parser(name, help=summary, description=command.__doc__)
        own.set_defaults(run=command.run)
        command.add_flags(own)
    return parser


if __name__ == "__main__":
    script()
