"""Rows of encoder-decoders: a whole greedy answer in f32, from the text or the file."""

import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from torch import Tensor

import meshloom as ml
from cpu.options import Options
from cpu.results import MESHLOOM, Result, Row, Target, WrongAnswer
from cpu.timing import best_turns, repeated
from meshloom.frontends.huggingface import Features, locate

_SENTENCE = "The house is wonderful, and we would like to live in it for many years."
_NEW_TOKENS = 48


def _answer(
    name: str, kind: Any, prompt: str, source: Callable[[], Tensor], options: Options
) -> Iterator[Result]:
    """`source` gives what the peer's encoder takes for that prompt."""
    peer = kind.from_pretrained(name, dtype=torch.float32)
    special = set(hf.AutoTokenizer.from_pretrained(name).all_special_ids)

    def theirs() -> list[int]:
        made = peer.generate(source(), max_new_tokens=_NEW_TOKENS, do_sample=False, num_beams=1)
        return [token for token in made[0].tolist() if token not in special]

    with ml.compile_generator(
        name, context=128, sampling=False, precision="f32", target="cpu", threads=options.threads
    ) as model:

        def ours() -> list[int]:
            return [p.token for p in model.stream(prompt, _NEW_TOKENS) if p.token not in special]

        tokens, wanted = ours(), theirs()
        text = model.tokenizer.decode(tokens).strip()
        if tokens != wanted:
            raise WrongAnswer(f'it says "{text}", and not "{model.tokenizer.decode(wanted)}"')
        turns = {peer: repeated(theirs) for peer in options.available(["eager"])}
        times = best_turns({MESHLOOM: repeated(ours), **turns}, options.rounds)
    yield Result(times, Target(1, ("eager",)), 0, note=f'{len(tokens)} tokens: "{text}"')


def _translation(options: Options) -> Iterator[Result]:
    name, text = "google/flan-t5-small", f"Translate to German: {_SENTENCE}"
    tokenizer = hf.AutoTokenizer.from_pretrained(name)

    def source() -> Tensor:
        return torch.tensor([tokenizer.encode(text)])

    return _answer(name, hf.AutoModelForSeq2SeqLM, text, source, options)


def _transcription(options: Options) -> Iterator[Result]:
    def speak(file: Path) -> None:
        subprocess.run(["espeak-ng", "-s", "140", "-w", file, _SENTENCE], check=True)

    name, file = "openai/whisper-tiny", str(options.cached("speech.wav", speak))
    features = Features(locate(name, lambda *_: None).folder)

    def source() -> Tensor:
        return torch.tensor(features.of(file))[None]

    return _answer(name, hf.AutoModelForSpeechSeq2Seq, file, source, options)


ROWS: dict[str, Row] = {"answers/flan-t5": _translation, "answers/whisper": _transcription}
