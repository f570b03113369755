"""Call a saved program once, on .npy files, and write its results to an .npz file."""

import argparse

from meshloom.tools.flags import add_input_flag, add_session_flag, distinct
from meshloom.tools.terminal import progress_bars


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("program", metavar="DIR", help="a saved program")
    add_input_flag(parser, "one for each input")
    add("-o", "--output", required=True, metavar="FILE", help="holds output, or output.0 and so on")
    add_session_flag(parser)


def run(flags: argparse.Namespace) -> None:
    files = distinct("--input", flags.input)
    from meshloom.inspection.program import start
    from meshloom.runtime.saved.compiled import read_program
    from meshloom.runtime.session.program import folder_at
    from meshloom.tools.array_files import read_inputs, write_outputs

    compiled, weights = read_program(folder_at(flags.program))
    inputs = read_inputs(compiled.description.executable, files)
    with progress_bars() as progress:
        program = start(compiled, weights, flags.session, progress)
    with program:
        outputs = program.session.call(inputs)
    if flags.rank == 0:
        write_outputs(flags.output, outputs)
