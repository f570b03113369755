"""Rows of language models: the prefill of a prompt, and the decoding that follows it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

import rich
import torch
import transformers as hf

import meshloom as ml
from cpu.checkpoints import Checkpoint, open_checkpoint
from cpu.options import Options
from cpu.results import MESHLOOM, Result, Row, Target, checked_error
from cpu.timing import best_turns, seconds

_PROMPT_TOKENS, _CONTEXT = 256, 512
_TOKEN = 7
_STEPS, _STEPS_SECONDS = 16, 0.5


class _Format(NamedTuple):
    """`gguf` is llama.cpp's counterpart. `decode` and `prefill` are SmolLM2's targets."""

    dtype: str
    weights: str | None
    gguf: str
    decode: float
    prefill: float
    tolerance: float


# Rounding alone gives errors of about 0.02, 0.06 and 0.5. Unrelated logits give 1.4.
FORMATS = {
    "f32": _Format("f32", None, "F32", decode=1.15, prefill=1.15, tolerance=1e-3),
    "bf16": _Format("bf16", None, "BF16", decode=1.15, prefill=1.15, tolerance=0.1),
    "int8": _Format("bf16", "int8", "Q8_0", decode=1.3, prefill=1, tolerance=0.25),
    "int4": _Format("bf16", "int4", "Q4_0", decode=1.3, prefill=1, tolerance=0.8),
}


@dataclass(frozen=True)
class _Sequence:
    """A system's KV cache. Each call computes the next token's logits."""

    reset: Callable[[], object]
    prefill: Callable[[], object]
    decode: Callable[[], object]

    def prefill_turn(self) -> float:
        self.reset()
        return seconds(self.prefill)

    def decode_turn(self) -> float:
        times: list[float] = []
        while len(times) < _STEPS and sum(times) < _STEPS_SECONDS:
            times.append(seconds(self.decode))
        return sum(times) / len(times)


def _prompt(options: Options) -> list[int]:
    return list(range(1000, 1000 + options.width(_PROMPT_TOKENS)))


def _context(options: Options) -> int:
    return max(_CONTEXT, _PROMPT_TOKENS + 1 + _STEPS * options.rounds)


def _generator(model: Checkpoint, format: _Format, workers: int = 1) -> ml.Generator:
    generator: ml.Generator = ml.compile_generator(
        model.folder,
        context=_context(model.options),
        mesh=ml.Mesh(tp=workers),
        precision=ml.Precision(format.dtype, weights=format.weights),
        target="cpu",
    )
    return generator


def _meshloom(generator: ml.Generator, prompt: list[int]) -> _Sequence:
    prefill, decode = partial(generator.prefill, 0, prompt), partial(generator.decode, {0: _TOKEN})
    return _Sequence(generator.reset, prefill, decode)


def _llama_cpp(model: Checkpoint, format: _Format, stack: ExitStack) -> _Sequence:
    from llama_cpp import Llama

    options = model.options
    peer = Llama(
        str(model.gguf(format.gguf)),
        n_ctx=_context(options),
        n_threads=options.threads,
        n_threads_batch=options.threads,
        flash_attn=True,
        verbose=False,
    )
    stack.enter_context(closing(peer))
    peer.eval([_TOKEN])  # Pages the weights in.
    return _Sequence(peer.reset, partial(peer.eval, _prompt(options)), partial(peer.eval, [_TOKEN]))


def _transformers(model: Checkpoint) -> _Sequence:
    peer, caches = model.eager(), list[hf.DynamicCache]()

    def run(tokens: list[int]) -> object:
        return peer(torch.tensor([tokens]), None, None, caches[-1], logits_to_keep=1)

    return _Sequence(
        lambda: caches.append(hf.DynamicCache()),
        partial(run, _prompt(model.options)),
        partial(run, [_TOKEN]),
    )


def _errors(own: _Sequence, model: Checkpoint, format: _Format) -> list[float]:
    """Of the prefill and of the next step, without the logits' mean, which softmax ignores."""
    expected = model.eager_logits([*_prompt(model.options), _TOKEN])
    actual = [torch.tensor(call()).flatten() for call in (own.prefill, own.decode)]
    return [
        checked_error(got - got.mean(), wanted - wanted.mean(), format.tolerance)
        for got, wanted in zip(actual, expected, strict=True)
    ]


@cache
def _read_rate(size: int) -> float:
    """The most bytes a second that PyTorch reads from memory, in a sum or in a GEMV."""
    matrix, vector = torch.ones(size // 4 // 2048, 2048), torch.ones(2048)
    reads = (matrix.sum, partial(torch.mv, matrix, vector))
    return matrix.nbytes / min(seconds(read) for read in reads * 5)


def _print_profiles(generator: ml.Generator, prompt: list[int]) -> None:
    for start, tokens in ((0, prompt), (len(prompt), [_TOKEN])):
        positions = torch.arange(start, start + len(tokens))
        rich.print(generator.program.profile(torch.tensor([tokens]), positions))


def _language_model(name: str, format: _Format, options: Options) -> Iterator[Result]:
    model, prompt = open_checkpoint(name, options), _prompt(options)
    with _generator(model, format) as generator, ExitStack() as stack:
        systems = {MESHLOOM: _meshloom(generator, prompt)}
        prefill_error, decode_error = _errors(systems[MESHLOOM], model, format)
        if "llama.cpp" in options.peers:
            systems["llama.cpp"] = _llama_cpp(model, format, stack)
        if "eager" in options.peers and format.dtype == "f32":
            systems["transformers"] = _transformers(model)

        times = best_turns(
            {key: each.prefill_turn for key, each in systems.items()}, options.rounds
        )
        target = Target(format.prefill, ("llama.cpp",))
        yield Result(times, target, prefill_error, "prefill", len(prompt))

        times = best_turns({key: each.decode_turn for key, each in systems.items()}, options.rounds)
        rate, limit = sum(generator.report.weight_bytes) / times[MESHLOOM], options.width(1 << 30)
        note = f"{rate / _read_rate(limit):.0%} of {_read_rate(limit) / 1e9:.1f} GB/s"
        yield Result(times, replace(target, speedup=format.decode), decode_error, "decode", 1, note)
        if options.profile:
            _print_profiles(generator, prompt)


def _two_workers(options: Options) -> Iterator[Result]:
    """The workers share the threads that one has alone. With one thread, there is no peer."""
    model, format, prompt = open_checkpoint("smollm2", options), FORMATS["bf16"], _prompt(options)
    with ExitStack() as stack:
        workers = {MESHLOOM: 2, "one worker": 1} if options.threads > 1 else {MESHLOOM: 2}
        systems = {
            name: _meshloom(stack.enter_context(_generator(model, format, count)), prompt)
            for name, count in workers.items()
        }
        error = max(_errors(each, model, format)[1] for each in systems.values())
        times = best_turns({key: each.decode_turn for key, each in systems.items()}, options.rounds)
    yield Result(times, Target(0.9, ("one worker",)), error, "decode", 1)


ROWS: dict[str, Row] = {
    **{
        f"smollm2/{key}": partial(_language_model, "smollm2", each) for key, each in FORMATS.items()
    },
    "smollm2/tp2": _two_workers,
    **{
        f"llama-1b/{key}": partial(_language_model, "llama-1b", each._replace(decode=1, prefill=1))
        for key, each in FORMATS.items()
    },
}
