"""The flags that make a pass context, which both commands take."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import TextIO

from meshloom.driver.pass_manager.context import Instrument, PassContext
from meshloom.driver.pass_manager.levels import MAX_LEVEL

_FLAGS = (
    "opt_level require_pass disable_pass pass_config time_passes print_before print_after "
    "print_changed verify_each dump_stages"
)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _setting(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(
            f'"{text}" has no "="; it needs the form NAME=VALUE, where NAME is PASS.OPTION'
        )
    return key.strip(), value.strip()


def add_pass_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("for the passes").add_argument

    def add_names(flag: str, purpose: str) -> None:
        add(flag, type=_names, action="extend", metavar="PASS,...", help=purpose)

    add(
        "-O",
        "--opt-level",
        type=int,
        choices=range(MAX_LEVEL + 1),
        help="0 runs only the passes that are needed, 1 also cleans up and plans memory, 2 fuses, "
        "and 3 merges collectives and overlaps launches (default: 3)",
    )
    add_names("--require-pass", "run these at any level")
    add_names("--disable-pass", "do not run these, even if they are required")
    add(
        "--pass-config",
        type=_setting,
        action="append",
        metavar="PASS.OPTION=VALUE",
        help="set an option of a pass; may be repeated, and the last one wins",
    )
    add_names("--print-before", "print the IR before these passes, or before all")
    add_names("--print-after", "print the IR after these passes, or after all")
    for flag, purpose in (
        ("--print-changed", "print the IR after each pass that changes it"),
        ("--time-passes", "print the time of each pass"),
        ("--verify-each", "verify the IR after each pass"),
    ):
        add(flag, action="store_const", const=True, help=purpose)
    add("--dump-stages", metavar="DIR", help="write the IR after each pass into this folder")


def given_pass_flags(flags: argparse.Namespace) -> list[str]:
    given = (name for name in _FLAGS.split() if getattr(flags, name, None) is not None)
    return [f"--{name.replace('_', '-')}" for name in given]


def pass_context_in(
    flags: argparse.Namespace, others: Sequence[Instrument] = (), times: TextIO | None = None
) -> PassContext:
    """`others` are further instruments, and `times` is where timings go."""
    # A repeated key moves to the end, so that it also beats other spellings of itself.
    config: dict[str, str] = {}
    for key, value in flags.pass_config or ():
        config.pop(key, None)
        config[key] = value
    return PassContext(
        MAX_LEVEL if flags.opt_level is None else flags.opt_level,
        required=flags.require_pass or (),
        disabled=flags.disable_pass or (),
        config=config,
        instruments=[*others, *_instruments(flags, times)],
    )


def _instruments(flags: argparse.Namespace, times: TextIO | None) -> list[Instrument]:
    """In an order in which IR is verified before it is printed, and only the passes are timed."""
    from meshloom import instruments

    found: list[Instrument] = []
    if flags.print_changed:
        found.append(instruments.PrintChanged())
    for kind, names in (
        (instruments.PrintAfter, flags.print_after),
        (instruments.PrintBefore, flags.print_before),
    ):
        if names:
            found.append(kind() if "all" in names else kind(*names))
    if flags.dump_stages is not None:
        found.append(instruments.DumpStages(flags.dump_stages))
    if flags.verify_each:
        found.append(instruments.VerifyEach())
    if flags.time_passes:
        found.append(instruments.Timing(file=times))
    return found
