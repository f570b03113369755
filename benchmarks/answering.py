"""Times encoder-decoders beside transformers, greedy and in f32, and checks their tokens."""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import transformers

import meshloom as ml
from meshloom.frontends.huggingface import Features, locate

TEXT_MODEL, SPEECH_MODEL = "google/flan-t5-small", "openai/whisper-tiny"
TEXT = "Translate to German: The house is wonderful, and we would like to live in it for years."
NEW_TOKENS = 48


def timed(answer: Callable[[], list[int]], runs: int) -> tuple[list[int], float]:
    """The tokens, and the median seconds of the runs after a first."""
    tokens, seconds = answer(), []
    for _ in range(runs):
        start = time.perf_counter()
        answer()
        seconds.append(time.perf_counter() - start)
    return tokens, statistics.median(seconds)


def compare(name: str, kind: Any, prompt: str, source: Callable[[], Any], runs: int) -> bool:
    """Both sides start from the text or the file."""
    peer = kind.from_pretrained(name, dtype=torch.float32)
    special = set(transformers.AutoTokenizer.from_pretrained(name).all_special_ids)

    def theirs() -> list[int]:
        made = peer.generate(source(), max_new_tokens=NEW_TOKENS, do_sample=False, num_beams=1)
        return [token for token in made[0].tolist() if token not in special]

    with ml.compile_generator(name, context=128, sampling=False, precision="f32") as model:

        def ours() -> list[int]:
            return [p.token for p in model.stream(prompt, NEW_TOKENS) if p.token not in special]

        (tokens, seconds), (wanted, peers) = timed(ours, runs), timed(theirs, runs)
        text = model.tokenizer.decode(tokens)
    same = "the same" if tokens == wanted else "DIFFERENT"
    print(f"{name}: {len(tokens)} tokens, {same}; {seconds:.3f} s, transformers {peers:.3f} s")
    print(f"  {text.strip()}", flush=True)
    return tokens == wanted


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recording", help="an audio file with up to 30 s of speech")
    parser.add_argument("--runs", type=int, default=5)
    flags = parser.parse_args(argv)
    tokenizer = transformers.AutoTokenizer.from_pretrained(TEXT_MODEL)
    features = Features(locate(SPEECH_MODEL, lambda *_: None).folder)
    run = partial(compare, runs=flags.runs)
    text = run(
        TEXT_MODEL,
        transformers.AutoModelForSeq2SeqLM,
        TEXT,
        lambda: tokenizer(TEXT, return_tensors="pt").input_ids,
    )
    speech = run(
        SPEECH_MODEL,
        transformers.AutoModelForSpeechSeq2Seq,
        flags.recording,
        lambda: torch.tensor(features.of(flags.recording))[None],
    )
    return int(not (text and speech))


if __name__ == "__main__":
    raise SystemExit(main())
