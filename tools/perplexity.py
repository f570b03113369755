"""Measure how well a language model predicts a text. Lower is better, so it judges a precision."""

import argparse
import json
import math

from meshloom.core.errors import ExecutionError
from meshloom.llm.step_options import StepOptions
from meshloom.tools.flags import (
    add_auto_flag,
    add_compiler_flags,
    add_session_flag,
    at_least,
    options_in,
)
from meshloom.tools.model_flags import add_language_model, open_flagged
from meshloom.tools.terminal import progress_bars
from meshloom.tools.text_files import read_text


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_language_model(parser)
    add = parser.add_argument
    add("text", metavar="FILE", help="the text, or - for standard input")
    add(
        "--context",
        type=at_least(2),
        metavar="N",
        help="score a longer text in parts of N tokens (default: 4096, up to the model's limit)",
    )
    add_compiler_flags(parser)
    add_auto_flag(parser)
    add_session_flag(parser)
    add("--json", action="store_true", help="print one object with the figures")


def run(flags: argparse.Namespace) -> None:
    text = read_text(flags.text)
    with progress_bars() as progress:
        model = open_flagged(flags, progress)
        if len(tokens := model.tokenizer.encode(text)) < 2:
            raise ExecutionError("the text needs at least two tokens, since the first is given")
        context = flags.context or model.usual_context
        # Some models predict nothing well without the token that starts a text.
        start = tokens[:1] if tokens[:1] == model.tokenizer.encode("")[:1] else []
        start = start if context > 2 else []
        body, size = tokens[len(start) :], context - len(start)
        # A part begins with the last token of the one before, so each token is scored once.
        starts, total = range(0, max(len(body) - 1, 1), size - 1), 0.0
        with model.compile(
            StepOptions(context, scoring=True), options_in(flags, flags.shard)
        ) as generator:
            for number, at in enumerate(starts):
                scores = generator.logprobs([*start, *body[at : at + size]])
                total += scores[len(start) if at else 0 :].sum()
                progress("scoring", number + 1, len(starts))
    count = len(tokens) - 1
    loss = float(-total / count)
    perplexity = math.exp(min(loss, 700))
    figures = {"perplexity": perplexity, "loss": loss, "tokens": count}
    print(json.dumps(figures) if flags.json else f"{perplexity:.4f}, over {count} tokens")
