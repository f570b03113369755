"""The flags that several commands take."""

from __future__ import annotations

import argparse
import re
import runpy
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, cast

from meshloom.core.dtypes import DType
from meshloom.core.errors import CompileError
from meshloom.core.memory import parse_limit
from meshloom.core.mesh import Mesh
from meshloom.core.quantization import MIN_BLOCK, ROUNDED, format_name
from meshloom.core.targets import TARGET_NAMES
from meshloom.frontends.formats import is_model_file
from meshloom.tools.pass_flags import add_pass_flags

if TYPE_CHECKING:
    from meshloom.core.precision import Precision
    from meshloom.driver.options import CompileOptions, Shard


def at_least(least: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be {least} or more, not {text}")
        return int(text)

    return count


def _word(text: str) -> str:
    return text.strip().lower()


def _precision(text: str) -> str:
    return str(DType.spelled(text) or text)


def _stages(text: str) -> list[tuple[str, str]]:
    pairs = list(map(named("fc1=0,fc2=1"), text.split(",")))
    for path, stage in pairs:
        if not re.fullmatch(r"\s*-?[0-9]{1,9}\s*", stage):
            raise argparse.ArgumentTypeError(f'the stage of "{path}" is a number, not "{stage}"')
    return pairs


def add_compiler_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--mesh",
        metavar="pp=M,tp=N",
        help="the workers: M stages of a pipeline, each sharded over N (default: one worker)",
    )
    add(
        "--stages",
        type=_stages,
        action="extend",
        default=[],
        metavar="PATH=N,...",
        help="put modules, or globs of them, in stages (default: split evenly by weight)",
    )
    add(
        "--precision",
        type=_precision,
        choices=["bf16", "f16", "f32"],
        help="(default: the model's own)",
    )
    add(
        "--weights-dtype",
        type=format_name,
        choices=ROUNDED,
        help="quantise the weights of matmuls and embeddings (default: as floats)",
    )
    add(
        "--group-size",
        type=at_least(MIN_BLOCK),
        metavar="N",
        help="with --weights-dtype, a scale for every N elements (default: one for each channel, "
        "and 32 in int4)",
    )
    add(
        "--calibrate",
        action="append",
        metavar="FILE",
        help="keep in f32 the ops that would take the results past a tolerance, on this text or on "
        "the inputs in this .npz file; may be repeated",
    )
    add(
        "--calibrate-tolerance",
        type=float,
        metavar="ERROR",
        help="that tolerance, as a relative error (default: 1e-2)",
    )
    add(
        "--target",
        type=_word,
        choices=TARGET_NAMES,
        help="(default: cuda if there is a GPU)",
    )
    add(
        "--memory-limit",
        type=parse_limit,
        metavar="BYTES",
        help="the most weights, state and arena on a worker, such as 24GiB; implies --shard auto",
    )
    add_pass_flags(parser)


def add_auto_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--shard",
        choices=["auto"],
        help="let the compiler place the weights (default: transformers' plan, if it has one)",
    )


def _gpus(text: str) -> list[int]:
    if not re.fullmatch(r"\s*[0-9]{1,9}\s*(,\s*[0-9]{1,9}\s*)*", text):
        raise argparse.ArgumentTypeError(f'write it as 2,3, not "{text}"')
    return list(map(int, text.split(",")))


def add_session_flag(parser: argparse.ArgumentParser) -> None:
    """The command finds all four in `flags.session`."""
    add = parser.add_argument
    add(
        "--session",
        choices=["thread", "process", "torchrun"],
        help="what a worker is (default: process for several GPUs, else thread)",
    )
    add("--devices", type=_gpus, metavar="N,...", help="the GPUs to use (default: all)")
    add(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help="after which a worker counts as stuck (default: 600, and none for threads)",
    )
    add(
        "--threads",
        type=int,
        metavar="N",
        help="for all CPU workers together (default: OMP_NUM_THREADS, else the usable cores)",
    )


def add_input_flag(parser: argparse._ActionsContainer, purpose: str) -> None:
    parser.add_argument(
        "--input",
        type=named("x=x.npy"),
        action="append",
        default=[],
        metavar="NAME=FILE",
        help=f"{purpose}; an item of a nested argument has a name such as batch.mask",
    )


def add_weights_flags(parser: argparse._ActionsContainer, default: str) -> None:
    parser.add_argument(
        "--weights",
        metavar="PATH",
        help=f"a checkpoint, or a JSON file of chains of steps (default: {default})",
    )
    parser.add_argument(
        "--steps", metavar="FILE", help="a Python file to run, which registers steps for the chains"
    )


def weights_in(flags: argparse.Namespace) -> str | None:
    """Registers the user's steps too."""
    if flags.steps is not None:
        try:
            runpy.run_path(flags.steps)
        except Exception as error:
            raise CompileError(f"--steps {flags.steps}: {type(error).__name__}: {error}") from None
    return cast(str | None, flags.weights)


def _size(text: str) -> tuple[str, str]:
    name, value = named("batch=4")(text)
    if not re.fullmatch(r"\s*[0-9]{1,15}\s*", value):
        raise argparse.ArgumentTypeError(f'the size "{name}" is a number, not "{value}"')
    return name, value


def add_size_flag(parser: argparse._ActionsContainer, purpose: str, dest: str = "size") -> None:
    parser.add_argument(
        "--size",
        type=_size,
        action="append",
        default=[],
        dest=dest,
        metavar="SYMBOL=N",
        help=f"{purpose}; may be repeated",
    )


def sizes_in(given: list[tuple[str, str]]) -> dict[str, int]:
    return {name: int(value) for name, value in distinct("--size", given).items()}


def add_tune_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tune",
        action="store_true",
        help="first time other tilings on this machine, and remember the fastest",
    )


def mesh_in(flags: argparse.Namespace) -> Mesh | None:
    return None if flags.mesh is None else Mesh.parse(flags.mesh)


def options_in(flags: argparse.Namespace, shard: Shard | None) -> CompileOptions:
    """A flag that the command lacks takes its default."""
    from meshloom.driver.options import CompileOptions

    return CompileOptions(
        mesh=mesh_in(flags),
        shard=shard,
        memory_limit=flags.memory_limit,
        stages=_stages_in(flags),
        microbatches=getattr(flags, "microbatches", None),
        precision=_precision_in(flags),
        target=flags.target,
        arch=getattr(flags, "arch", None),
        tune=getattr(flags, "tune", False),
        session=getattr(flags, "session", None),
    )


def _precision_in(flags: argparse.Namespace) -> Precision:
    from meshloom.core.precision import Precision

    calls = None
    if files := flags.calibrate:
        from meshloom.tools.array_files import read_call
        from meshloom.tools.text_files import read_text

        calls = list(map(read_call if is_model_file(Path(flags.model)) else read_text, files))
    return Precision(
        flags.precision,
        weights=flags.weights_dtype,
        group_size=flags.group_size,
        calibrate=calls,
        tolerance=flags.calibrate_tolerance,
    )


def _stages_in(flags: argparse.Namespace) -> dict[str, int] | None:
    return {path: int(stage) for path, stage in distinct("--stages", flags.stages).items()} or None


def named(form: str) -> Callable[[str], tuple[str, str]]:
    """Reads `NAME=VALUE`."""

    def pair(text: str) -> tuple[str, str]:
        name, _, value = text.partition("=")
        if not (name.strip() and value):
            raise argparse.ArgumentTypeError(f'write it as {form}, not "{text}"')
        return name.strip(), value

    return pair


def distinct(flag: str, pairs: list[tuple[str, str]]) -> dict[str, str]:
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise CompileError(f'{flag} names "{name}" twice')
    return dict(pairs)
