"""The `meshloom` command. It imports the compiler only once its flags have been checked."""

import argparse
import json
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.metadata import version

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TimeElapsedColumn

from meshloom.core.errors import Error, ExecutionError
from meshloom.core.mesh import Mesh
from meshloom.frontends.tensor_parallel import parallel_axis

# What a shell reports for a process that these signals end.
_INTERRUPTED, _PIPE_CLOSED = 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    flags = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            flags.run(flags)
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:
        # Python flushes once more as it exits, and would report the same failure then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="meshloom", description="Compile a model for a mesh of devices, and run it."
    )
    parser.add_argument("--version", action="version", version=f"meshloom {version('meshloom')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    generate = commands.add_parser(
        "generate",
        help="continue a prompt with a language model",
        description="Continue a prompt greedily. Only the new text goes to standard output.",
    )
    generate.set_defaults(run=_generate)
    add = generate.add_argument
    add("model", metavar="MODEL", help="a name on the Hugging Face Hub, or a local folder")
    add("--prompt", required=True, metavar="TEXT", help="the text to continue")
    add("--chat", action="store_true", help="answer the prompt, through the chat template")
    add("--max-new-tokens", type=_at_least(1), default=128, metavar="N", help="(default: 128)")
    add(
        "--context",
        type=_at_least(2),
        metavar="N",
        help="tokens in the KV cache (default: enough for all, up to the model's limit)",
    )
    add("--mesh", metavar="tp=N", help="the workers to shard over (default: one)")
    add("--precision", choices=["bf16", "f16", "f32"], help="(default: the checkpoint's)")
    add("--target", choices=["cpu", "cuda", "interpret"], help="(default: cuda if there is a GPU)")
    add(
        "--session",
        choices=["thread", "process"],
        help="what a worker is (default: process for several GPUs, else thread)",
    )
    add("--json", action="store_true", help="print one object with the text, tokens and figures")
    return parser


def _at_least(least: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be {least} or more, not {text}")
        return int(text)

    return count


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print("warning:", *str(message).split(), file=sys.stderr)


@contextmanager
def _progress() -> Iterator[Callable[[str, int, int], None]]:
    """A bar for each stage on a terminal, and elsewhere a line as it starts."""
    console, tasks = Console(stderr=True), dict[str, TaskID]()
    columns = "{task.description}", BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    with Progress(
        *columns, console=console, redirect_stdout=False, disable=not console.is_interactive
    ) as bars:

        def report(stage: str, done: int, total: int) -> None:
            if stage not in tasks:
                tasks[stage] = bars.add_task(stage)
                if bars.disable:
                    print(f"{stage}...", file=sys.stderr)
            bars.update(tasks[stage], completed=done, total=total)

        yield report


@dataclass
class _Timings:
    """The tokens so far, and the time that each took without that of printing it."""

    tokens: list[int] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)

    def watch(self, tokens: Iterator[int]) -> Iterator[int]:
        start = time.perf_counter()
        for token in tokens:
            self.seconds.append(time.perf_counter() - start)
            self.tokens.append(token)
            yield token
            start = time.perf_counter()

    @property
    def decode_rate(self) -> float:
        """The first token comes from the prefill, so a single token has no rate."""
        decodes = self.seconds[1:]
        return len(decodes) / sum(decodes) if decodes else 0.0


def _generate(flags: argparse.Namespace) -> None:
    mesh = Mesh() if flags.mesh is None else Mesh.parse(flags.mesh)
    parallel_axis(mesh)
    if not flags.prompt:
        raise ExecutionError("the prompt is empty")
    from meshloom.generation import LanguageModel

    with _progress() as progress:
        model = LanguageModel(flags.model, progress)
        prompt = model.tokenizer.encode(flags.prompt, chat=flags.chat)
        context = model.context_for(prompt, flags.max_new_tokens, flags.context)
        start = time.perf_counter()
        generator = model.compile(
            context,
            mesh=mesh,
            precision=flags.precision,
            target=flags.target,
            session=flags.session,
        )
    compile_seconds, timings = time.perf_counter() - start, _Timings()
    with generator:
        weight_bytes = list(generator.program.report.weight_bytes)
        tokens = timings.watch(generator.generate(prompt, flags.max_new_tokens))
        pieces = model.tokenizer.stream(prompt, tokens)
        if flags.json:
            result = {
                "text": "".join(pieces),
                "tokens": timings.tokens,
                "prompt_tokens": len(prompt),
                "tokens_per_second": timings.decode_rate,
                "prefill_seconds": timings.seconds[0],
                "compile_seconds": compile_seconds,
                "weight_bytes": weight_bytes,
            }
            print(json.dumps(result), flush=True)
            return
        _print_stream(pieces)
    print(
        f"{len(timings.tokens)} tokens, {timings.decode_rate:.1f} a second; "
        f"prefill {timings.seconds[0]:.2f} s; compilation {compile_seconds:.1f} s; "
        f"weights {' + '.join(f'{n / 2**20:.1f}' for n in weight_bytes)} MiB",
        file=sys.stderr,
    )


def _print_stream(pieces: Iterator[str]) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        for piece in pieces:
            print(piece.encode(encoding, "replace").decode(encoding), end="", flush=True)
    finally:
        print(flush=True)


if __name__ == "__main__":
    sys.exit(main())
