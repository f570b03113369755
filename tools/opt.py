"""The `meshloom-opt` command. It imports the compiler only once its flags have been checked."""

import argparse
import sys
from collections.abc import Sequence

from meshloom.tools.command import add_version_flag, status_of
from meshloom.tools.pass_flags import add_pass_flags


def main(argv: Sequence[str] | None = None) -> int:
    return status_of(lambda: _run(_parser().parse_args(argv)))


def _run(flags: argparse.Namespace) -> int:
    from meshloom.tools.opt_driver import run

    return run(flags)


def _count(text: str) -> int:
    if not text.strip().isdecimal():
        raise argparse.ArgumentTypeError(f'"{text}" is not a whole number')
    return int(text)


def _size(text: str) -> tuple[str, int]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f'"{text}" needs the form NAME=VALUE')
    return name.strip(), _count(value)


def _target(text: str) -> str:
    if "{" in text:
        raise argparse.ArgumentTypeError("a target has no options")
    return text.strip().lower()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="meshloom-opt",
        usage="%(prog)s [FILE] [-p PASSES] [-t mlir|triton|llvm|numpy] [--run] [flags]",
        description="Run passes on Meshloom's textual IR, and print or run the result.",
    )
    add_version_flag(parser)
    add = parser.add_argument
    add("input_file", nargs="?", default="-", metavar="FILE", help="(default: standard input)")
    add(
        "-p",
        "--passes",
        default="",
        help="passes between commas, each with its options: cse,to-mixed-precision{dtype=f16}; "
        "compile-cpu, compile-cuda and compile-interpret stand for all that a compilation runs",
    )
    add("--list-passes", action="store_true", help="print the passes and their options, and stop")
    add("--print-pipeline", action="store_true", help="print the passes that would run, and stop")
    add_pass_flags(parser)
    for title, flags in (("input", _add_input), ("output", _add_output), ("tests", _add_tests)):
        flags(parser.add_argument_group(f"for {title}"))
    return parser


def _add_switches(group: argparse._ArgumentGroup, purposes: dict[str, str]) -> None:
    for flag, purpose in purposes.items():
        group.add_argument(flag, action="store_true", help=purpose)


def _add_input(group: argparse._ArgumentGroup) -> None:
    group.add_argument("-f", "--frontend", choices=["mlir"], help="the input's format")
    _add_switches(
        group,
        {
            "--split-input-file": "treat the parts between `// -----` lines as separate modules",
            "--no-implicit-module": "insist on a builtin.module around the rest",
            "--allow-unregistered-dialect": "read ops and attributes of unknown dialects",
            "--disable-verify": "do not verify the input, nor the result of each pass",
        },
    )


def _add_output(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add(
        "-t",
        "--target",
        type=_target,
        choices=["mlir", "triton", "llvm", "numpy"],
        default="mlir",
        help="print the IR, which is the default, or the source of its kernels",
    )
    add("-o", "--output-file", metavar="FILE", help="written once everything has succeeded")
    _add_switches(
        group,
        {
            "--print-op-generic": "in MLIR's generic syntax",
            "--print-debuginfo": "with each op's location",
            "--print-no-properties": "with properties as attributes",
            "--syntax-highlight": "in colour",
            "--print-between-passes": "also print the IR between passes",
            "--run": "run the result on seeded inputs and print its outputs: as NumPy, as native "
            "code with -t llvm, or under Triton's interpreter if it has tile kernels "
            "or -t triton is given",
        },
    )
    add("--seed", type=_count, default=0, metavar="N", help="the seed for --run (default: 0)")
    add(
        "--size",
        type=_size,
        action="append",
        default=[],
        metavar="SYMBOL=N",
        help="a symbolic size for --run; may be repeated (default: 5)",
    )


def _add_tests(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--compare",
        metavar="FILE",
        help="fail unless the result is this module, whatever its names and locations",
    )
    _add_switches(
        group,
        {
            "--verify-diagnostics": "fail unless the errors are those of `expected-error` comments",
            "--parsing-diagnostics": "print a syntax error on standard output, and go on",
            "--shrink": "succeed only on an internal failure, as a reducer of test cases needs",
        },
    )


if __name__ == "__main__":
    sys.exit(main())
