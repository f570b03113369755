"""Rows of `meshloom serve` under load, beside `generate` and llama.cpp's batched decoding."""

import os
import random
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from http.client import HTTPConnection

import numpy as np
import torch

import meshloom as ml
from cpu.checkpoints import Checkpoint, open_checkpoint
from cpu.language import FORMATS
from cpu.load import Answer, Json, latencies, run_clients
from cpu.options import Options
from cpu.results import MESHLOOM, Result, Row, Target, WrongAnswer, checked_error
from cpu.timing import best_turns, seconds

_CLIENTS, _PROMPT_TOKENS, _NEW_TOKENS, _PREFIX_TOKENS = 8, 16, 128, 1000
_PEER_CONTEXT = 256
_REQUESTS, _MOST_GROWTH = 10_000, 4 << 20
_COUNTING = ", ".join(map(str, range(1, 5)))
"""A prompt that SmolLM2 continues without end, since `generate` stops where the model does."""


@contextmanager
def _server(model: Checkpoint, format: str, *flags: str) -> Iterator[int]:
    """Gives its port."""
    dtype, weights = FORMATS[format][:2]
    command = [sys.executable, "-P", "-m", "meshloom.tools.meshloom", "serve", str(model.folder)]
    command += ["--port", "0", "--target", "cpu", "--precision", dtype, *flags]
    command += ["--weights-dtype", weights] if weights else []
    variables = {name: value for name, value in os.environ.items() if name != "MESHLOOM_API_KEY"}
    with subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = ""
            for line in process.stderr or ():
                if found := re.fullmatch(r"serving .*:(\d+)/v1\n", line):
                    yield int(found[1])
                    return
                said += line
            raise RuntimeError(f"the server did not start: {said}")
        finally:
            process.terminate()


def _fresh(count: int) -> list[int]:
    """Tokens that the prefix cache has not seen."""
    return random.choices(range(100, 8000), k=count)


def _body(prompt: str | list[int], count: int) -> Json:
    return {"prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True}


def _error(port: int, model: Checkpoint, format: str) -> float:
    """Of the log-probabilities of the ten most likely tokens after a prompt."""
    prompt = list(range(1000, 1000 + _PROMPT_TOKENS))
    _, (answer,) = run_clients(port, [_body(prompt, 1) | {"logprobs": 10}], 1)
    (top,) = answer.choices[0]["logprobs"]["top_logprobs"]
    expected = model.eager_logits(prompt)[-1].log_softmax(0).topk(len(top)).values
    return checked_error(torch.tensor(list(top.values())), expected, FORMATS[format].tolerance)


def _llama_cpp(model: Checkpoint, format: str, count: int, stack: ExitStack) -> Callable[[], float]:
    """The same work with no server around it: one batch for the prompts, and one for each token."""
    import llama_cpp as llama

    path, threads = model.gguf(FORMATS[format].gguf), model.options.threads
    loaded = stack.enter_context(closing(llama.Llama(str(path), n_ctx=32, verbose=False)))
    settings = llama.llama_context_default_params()
    settings.n_ctx, settings.n_seq_max = _CLIENTS * _PEER_CONTEXT, _CLIENTS
    settings.n_threads = settings.n_threads_batch = threads
    settings.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_ENABLED
    stack.callback(llama.llama_free, context := llama.llama_init_from_model(loaded.model, settings))
    stack.callback(llama.llama_batch_free, batch := llama.llama_batch_init(settings.n_batch, 0, 1))

    def step(rows: list[list[int]], start: int) -> list[list[int]]:
        width = len(rows[0])
        batch.n_tokens = len(rows) * width
        for at, token in enumerate(token for row in rows for token in row):
            batch.token[at], batch.pos[at] = token, start + at % width
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, at // width
            batch.logits[at] = at % width == width - 1
        if status := llama.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode gave {status}")
        logits = np.ctypeslib.as_array(
            llama.llama_get_logits(context), (len(rows), loaded.n_vocab())
        )
        return [[int(token)] for token in logits.argmax(1)]

    def generate(count: int) -> None:
        llama.llama_memory_clear(llama.llama_get_memory(context), False)
        rows = step([_fresh(_PROMPT_TOKENS) for _ in range(_CLIENTS)], 0)
        for position in range(_PROMPT_TOKENS, _PROMPT_TOKENS + count - 1):
            rows = step(rows, position)

    generate(2)  # Pages the weights in.
    return lambda: seconds(partial(generate, count)) / _CLIENTS


def _one_client(port: int, model: Checkpoint, format: str, error: float) -> Result:
    """Both rates count the time of the prompt too."""
    count, answers = model.options.width(_NEW_TOKENS), list[Answer]()
    precision = ml.Precision(FORMATS[format].dtype, weights=FORMATS[format].weights)

    def served() -> float:
        answers.extend(run_clients(port, [_body(_COUNTING, count)], 1)[1])
        return answers[-1].times[-1] / count

    def generated() -> float:
        pieces: list[object] = []
        return seconds(lambda: pieces.extend(generator.stream(_COUNTING, count))) / len(pieces)

    settings: Json = {"precision": precision, "sampling": False, "target": "cpu"}
    with ml.compile_generator(model.folder, **settings) as generator:
        for warm_up in served, generated, answers.clear:
            warm_up()
        times = best_turns({MESHLOOM: served, "generate": generated}, model.options.rounds)
    return Result(times, Target(0.95, ("generate",)), error, "1 client", 1, latencies(answers))


def _many_clients(port: int, model: Checkpoint, format: str, error: float) -> Result:
    count, answers = model.options.width(_NEW_TOKENS), list[Answer]()
    bodies = [_body(_fresh(_PROMPT_TOKENS), count) for _ in range(_CLIENTS)]
    if (
        run_clients(port, bodies[:1], 1)[1][0].text
        != run_clients(port, bodies, _CLIENTS)[1][0].text
    ):
        raise WrongAnswer("an answer in a crowd differs from that alone")

    def turn(clients: int, kept: list[Answer]) -> float:
        bodies = [_body(_fresh(_PROMPT_TOKENS), count) for _ in range(clients)]
        taken, more = run_clients(port, bodies, clients)
        kept += more
        return taken / clients

    with ExitStack() as stack:
        turns: dict[str, Callable[[], float]] = {MESHLOOM: partial(turn, _CLIENTS, answers)}
        turns["one client"] = partial(turn, 1, [])
        if "llama.cpp" in model.options.peers:
            turns["llama.cpp"] = _llama_cpp(model, format, count, stack)
        times = best_turns(turns, model.options.rounds)
    target = Target(3.5, ("one client",)) if format == "f32" else Target(1.15, ("llama.cpp",))
    return Result(times, target, error, f"{_CLIENTS} clients", count, latencies(answers))


def _cached_prefix(port: int, options: Options, error: float) -> Result:
    size, prefix, cached = options.width(_PREFIX_TOKENS), list[int](), list[int]()

    def first_token(is_new: bool) -> float:
        prefix[:] = _fresh(size) if is_new else prefix
        _, (answer,) = run_clients(port, [_body(prefix + _fresh(_PROMPT_TOKENS), 1)], 1)
        cached.append(answer.usage["prompt_tokens_details"]["cached_tokens"])
        return answer.times[0]

    turns = {"uncached": partial(first_token, True), MESHLOOM: partial(first_token, False)}
    best_turns(turns, 1)  # Compiles the kernels for these sizes.
    times = best_turns(turns, options.rounds)
    note = f"{cached[-1]} of {size + _PROMPT_TOKENS} tokens cached"
    return Result(times, Target(10, ("uncached",)), error, "prefix", note=note)


def _under_load(format: str, options: Options) -> Iterator[Result]:
    model = open_checkpoint("smollm2", options)
    with _server(model, format) as port:
        error = _error(port, model, format)
        yield _one_client(port, model, format, error)
        yield _many_clients(port, model, format, error)
        yield _cached_prefix(port, options, error)


def _resident_bytes(port: int) -> float:
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/metrics")
        text = connection.getresponse().read().decode()
    return float(re.findall(r"^process_resident_memory_bytes (.+)", text, re.MULTILINE)[0])


def _memory(options: Options) -> Iterator[Result]:
    """With a tiny model, and a cache that the first requests fill. Growth fails the row."""
    model, count = open_checkpoint("smollm2", replace(options, tiny=True)), options.width(_REQUESTS)

    def send(count: int) -> float:
        bodies = [_body(_fresh(random.randint(1, 40)), random.randint(1, 4)) for _ in range(count)]
        for body in bodies[::3]:
            body |= {"temperature": 1, "logprobs": 2, "stop": "stop"}
        return run_clients(port, bodies, _CLIENTS)[0] / count

    with _server(model, "f32", "--context", "64", "--slots", str(_CLIENTS)) as port:
        error = _error(port, model, "f32")
        send(count // 5)
        before, taken, after = _resident_bytes(port), send(count), _resident_bytes(port)
    note = f"{before / 2**20:.1f} MiB, and {after / 2**20:.1f} after {count} more requests"
    if after - before > _MOST_GROWTH:
        raise WrongAnswer(f"the server's memory grows: {note}")
    yield Result({MESHLOOM: taken}, Target(), error, note=note)


ROWS: dict[str, Row] = {
    **{f"serve/{format}": partial(_under_load, format) for format in ("f32", "bf16", "int8")},
    "serve/memory": _memory,
}
