"""Continue prompts with a language model. Only the new text goes to standard output."""

from __future__ import annotations

import argparse
import json
import sys
import time
from collections.abc import Iterator
from typing import Any

from meshloom.core.errors import Error, ExecutionError
from meshloom.core.mesh import Mesh
from meshloom.frontends.tensor_parallel import parallel_axis
from meshloom.llm.prompts import NEW_TOKENS, Piece
from meshloom.llm.sampling import Sampling, whole_number
from meshloom.llm.step_options import StepOptions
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
from meshloom.tools.text_files import read_messages, read_text

_PENALTIES = "repetition", "presence", "frequency"


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_language_model(parser)
    given = parser.add_mutually_exclusive_group().add_argument
    given(
        "--prompt",
        action="append",
        metavar="TEXT",
        help="the text to continue; repeat it for a batch (default: standard input)",
    )
    given(
        "--messages",
        metavar="FILE",
        help='a conversation to reply to, as a JSON list of {"role": ..., "content": ...}',
    )
    given(
        "--audio",
        action="append",
        metavar="FILE",
        help="a recording for a model of speech; repeat it for several",
    )
    add("--chat", action="store_true", help="answer the prompt, through the chat template")
    add("--system", metavar="TEXT", help="a system message; it implies --chat")
    add(
        "--max-new-tokens",
        type=at_least(1),
        metavar="N",
        help=f"(default: {NEW_TOKENS}, or as many as fit the context)",
    )
    add_slot_flags(parser, f"all prompts, up to {USUAL_SLOTS}")
    add(
        "--temperature",
        type=float,
        metavar="T",
        help="sample at this temperature (default: 0, which is greedy; 1 with the next three)",
    )
    add("--top-k", type=at_least(1), metavar="K", help="sample among the K most likely tokens")
    add(
        "--top-p",
        type=float,
        metavar="P",
        help="sample among the fewest tokens whose probabilities add up to P",
    )
    add("--min-p", type=float, metavar="P", help="leave out tokens below P times the most likely")
    add(
        "--repetition-penalty",
        type=float,
        metavar="R",
        help="weaken the logits of all tokens so far by this factor (default: the model's)",
    )
    for kind, how in (("presence", "once"), ("frequency", "for each time")):
        text = f"subtract this from the logit of a token that was generated, {how}"
        add(f"--{kind}-penalty", type=float, metavar="X", help=text)
    add("--seed", type=int, metavar="N", help="makes sampling repeatable (default: a fresh one)")
    add(
        "--stop",
        action="append",
        default=[],
        metavar="TEXT",
        help="end before this text; may be repeated",
    )
    add(
        "--stop-token",
        type=at_least(0),
        action="append",
        default=[],
        metavar="ID",
        help="end after this token, as after the model's own; may be repeated",
    )
    add_compiler_flags(parser)
    add_auto_flag(parser)
    add_session_flag(parser)
    add_tune_flag(parser)
    add("--json", action="store_true", help="print one object with the text, tokens and figures")
    add(
        "--logprobs",
        action="store_true",
        help="add the log-probabilities of the prompt's and the new tokens; it implies --json",
    )


class _Record:
    """Each prompt's pieces so far, and the time of each step. Workers run on while one prints."""

    def __init__(self, prompts: int) -> None:
        self.pieces: list[list[Piece]] = [[] for _ in range(prompts)]
        self._steps: list[tuple[float, dict[int, int]]] = []

    def watch(self, pieces: Iterator[Piece]) -> Iterator[Piece]:
        """A step has one piece of a prompt. It is noted with how many of those came before."""
        start = time.perf_counter()
        for piece in pieces:
            before, start = start, time.perf_counter()
            is_new = not self._steps or piece.prompt in self._steps[-1][1]
            seconds, counts = (0.0, {}) if is_new else self._steps.pop()
            counts[piece.prompt] = len(self.pieces[piece.prompt])
            self._steps.append((seconds + start - before, counts))
            self.pieces[piece.prompt].append(piece)
            yield piece

    @property
    def prefill_seconds(self) -> float:
        return sum(seconds for seconds, counts in self._steps if 0 in counts.values())

    @property
    def decode_rate(self) -> float:
        """A prompt's first token comes from its prefill, so a single token has no rate."""
        decodes = [step for step in self._steps if 0 not in step[1].values()]
        tokens = sum(len(counts) for _, counts in decodes)
        return tokens / sum(seconds for seconds, _ in decodes) if decodes else 0.0


def run(flags: argparse.Namespace) -> None:
    parallel_axis(mesh_in(flags) or Mesh())
    given = _prompts_in(flags)
    if not all(flags.stop):
        raise ExecutionError("--stop is empty")
    sampling = Sampling.of(flags.temperature, flags.top_k, flags.top_p, flags.min_p)
    whole_number("the seed", flags.seed or 0, 0)
    from meshloom.llm.logit_rules import LogitRules
    from meshloom.llm.saved_model import SavedModel

    penalties = {f"{kind}_penalty": getattr(flags, f"{kind}_penalty") for kind in _PENALTIES}
    LogitRules().changed(**penalties)
    with progress_bars() as progress:
        model = open_flagged(flags, progress)
        if (model.features is None) != (flags.audio is None):
            raise ExecutionError("a model of speech takes --audio, and no other model does")
        for recording in flags.audio or ():
            assert model.features is not None
            model.features.of(recording)
        prompts = [[] if flags.audio else model.tokenizer.encode(p, chat=flags.chat) for p in given]
        wanted, usual = flags.max_new_tokens or NEW_TOKENS, min(len(prompts), USUAL_SLOTS)
        slots = flags.slots or (None if isinstance(model, SavedModel) else usual)
        sized = [[0]] if flags.audio else prompts
        context = max(model.context_for(p, wanted, flags.context) for p in sized)
        start = time.perf_counter()
        options = options_in(flags, flags.shard)
        context = flags.context or max(context, model.longest_context(options, slots))
        step = StepOptions(context, slots, sampling.temperature > 0, flags.logprobs)
        generator = model.compile(step, options)
    compile_seconds, record = time.perf_counter() - start, _Record(len(prompts))
    failure: Error | None = None
    with generator:
        scores: list[list[float]] | None = None
        if flags.logprobs:
            has_any = generator.decoder.source is None
            scores = [generator.logprobs(each).tolist() if has_any else [] for each in prompts]
        pieces = generator.stream(
            flags.audio or prompts,
            flags.max_new_tokens,
            temperature=flags.temperature,
            top_k=flags.top_k,
            top_p=flags.top_p,
            min_p=flags.min_p,
            seed=flags.seed,
            stop=flags.stop,
            stop_tokens=flags.stop_token,
            logprobs=flags.logprobs,
            **penalties,
        )
        if flags.json or flags.logprobs:
            try:
                list(record.watch(pieces))
            except Error as error:
                if not any(record.pieces):
                    raise
                failure = error
        else:
            _print_in_order(record.watch(pieces), len(prompts))
    weight_bytes = list(generator.report.weight_bytes)
    if flags.json or flags.logprobs:
        figures = {
            "tokens_per_second": record.decode_rate,
            "prefill_seconds": record.prefill_seconds,
            "compile_seconds": compile_seconds,
            "weight_bytes": weight_bytes,
        }
        print(json.dumps(_results(prompts, record.pieces, scores) | figures), flush=True)
        if failure is not None:
            raise failure
        return
    print(
        f"{sum(map(len, record.pieces))} tokens, {record.decode_rate:.1f} a second; "
        f"prefill {record.prefill_seconds:.2f} s; compilation {compile_seconds:.1f} s; "
        f"weights {' + '.join(f'{n / 2**20:.1f}' for n in weight_bytes)} MiB",
        file=sys.stderr,
    )


def _prompts_in(flags: argparse.Namespace) -> list[Any]:
    """Texts, conversations or recordings."""
    if flags.audio is not None:
        if flags.chat or flags.system is not None:
            raise ExecutionError("--audio takes neither --chat nor --system")
        return list(flags.audio)
    system = [] if flags.system is None else [{"role": "system", "content": flags.system}]
    if flags.messages is not None:
        messages = read_messages(flags.messages)
        if system and messages[0].get("role") == "system":
            raise ExecutionError(f"{flags.messages} has a system message; leave out --system")
        return [system + messages]
    if flags.prompt is None and (sys.stdin is None or sys.stdin.isatty()):
        raise ExecutionError("give a prompt with --prompt, with --messages or on standard input")
    # As in the shell's $(...), the end of the last line is no part of the text.
    texts = flags.prompt or [read_text("-").removesuffix("\n")]
    if not all(texts):
        raise ExecutionError("the prompt is empty")
    return [[*system, {"role": "user", "content": text}] if system else text for text in texts]


def _results(
    prompts: list[list[int]], pieces: list[list[Piece]], scores: list[list[float]] | None
) -> dict[str, Any]:
    """With several prompts, each value is a list with an entry for each."""
    lists: dict[str, list[Any]] = {
        "text": ["".join(piece.text for piece in own) for own in pieces],
        "tokens": [[piece.token for piece in own] for own in pieces],
        "finish": [own[-1].finish if own else None for own in pieces],
        "prompt_tokens": list(map(len, prompts)),
    }
    if scores is not None:
        lists["prompt_logprobs"] = scores
        lists["logprobs"] = [[piece.logprob for piece in own] for own in pieces]
    return lists if prompts[1:] else {key: value for key, (value,) in lists.items()}


def _print_in_order(pieces: Iterator[Piece], count: int) -> None:
    """A continuation streams once those before it have ended. A newline follows each."""
    encoding = sys.stdout.encoding or "utf-8"
    unprinted, has_ended, current = [""] * count, [False] * count, 0

    def show(text: str) -> None:
        print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)

    try:
        for piece in pieces:
            unprinted[piece.prompt] += piece.text
            has_ended[piece.prompt] = piece.finish is not None
            while current < count:
                text, unprinted[current] = unprinted[current], ""
                show(text + "\n" * has_ended[current])
                if not has_ended[current]:
                    break
                current += 1
    finally:
        show("".join(f"{text}\n" for text in unprinted[current:]))
