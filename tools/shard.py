"""Write a saved program with one file of weights for each worker. It starts no workers."""

import argparse
import sys

from meshloom.core.errors import CompileError
from meshloom.tools import compile


def add_flags(parser: argparse.ArgumentParser) -> None:
    compile.add_flags(parser, "a saved program, or anything that `compile` takes")


def run(flags: argparse.Namespace) -> None:
    from meshloom.runtime.saved.compiled import read_program, save_program
    from meshloom.runtime.saved.folder import check_destination, is_saved
    from meshloom.runtime.saved.weights import resident_from
    from meshloom.runtime.session.program import folder_at

    if not (flags.model and is_saved(source := folder_at(flags.model))):
        compile.run(flags, sharded=True)
        return
    add_flags(plain := argparse.ArgumentParser())
    for name, default in vars(plain.parse_args(["MODEL", "-o", "DIR"])).items():
        if name not in ("model", "output") and getattr(flags, name) != default:
            raise CompileError(
                f"{source} is compiled already; leave out --{name.replace('_', '-')}, "
                "or shard the model that it came from"
            )
    check_destination(folder := folder_at(flags.output))
    compiled, weights = read_program(source)
    resident = resident_from(compiled.description.executable, weights)
    save_program(compiled, resident, folder, sharded=True)
    print(f"saved {folder}, with a file for each worker", file=sys.stderr)
