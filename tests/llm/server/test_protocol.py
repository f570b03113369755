"""The endpoints, through the openai package, against transformers' own results."""

import codecs
import importlib
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import tiny_llama
import tiny_server
import torch
import transformers
from openai.types import Completion, Model, completion_create_params
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat import completion_create_params as chat_create_params
from tiny_server import CONTEXT, NAME

from meshloom.llm.server import protocol

TOKENIZER = tiny_server.tokenizer()
HELLO = [{"role": "user", "content": "Hello"}]
DOCS = Path(__file__).parents[3] / "docs"
# The random model then writes only characters of one byte, and does not stop.
LETTERS = {str(token): 100 for token in TOKENIZER.encode("abcdefghijklmnopqrstuvwxyz")}
END = {str(tiny_llama.END_ID): 100}


def ids(text):
    return TOKENIZER.encode(text)


@pytest.fixture(scope="module")
def logits_of(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return lambda tokens: model(torch.tensor([tokens])).logits[0].detach()


def test_the_model_is_listed(server):
    (listed,) = server.client.models.list()
    assert Model.model_validate(listed.to_dict()).id == NAME
    assert server.client.models.retrieve(NAME) == listed
    assert server.ask("/health") == (200, {"status": "ok"})
    for ask in (lambda: server.client.models.retrieve("other"), lambda: server.chat(model="other")):
        with pytest.raises(openai.NotFoundError) as caught:
            ask()
        assert caught.value.code == "model_not_found"


def test_a_completion_is_what_transformers_generates(server, folder):
    tokens, _ = tiny_llama.reference(folder, ids("Hello"), 12)
    answer = Completion.model_validate(server.complete(max_tokens=12).to_dict(), strict=True)
    (choice,), usage = answer.choices, answer.usage
    assert choice.text == TOKENIZER.decode(tokens, skip_special_tokens=True)
    assert (choice.finish_reason, choice.logprobs, answer.model) == ("length", None, NAME)
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (5, 12, 17)


def test_a_chat_goes_through_the_template(server, folder):
    prompt = ids("<|start|>system Be brief<|end|><|start|>user Hello<|end|><|start|>assistant ")
    tokens, _ = tiny_llama.reference(folder, prompt, 8)
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    messages = [{"role": "developer", "content": "Be brief"}, {"role": "user", "content": parts}]
    answer = server.chat(messages, max_tokens=None, max_completion_tokens=8)
    (choice,) = ChatCompletion.model_validate(answer.to_dict(), strict=True).choices
    assert choice.message.content == TOKENIZER.decode(tokens, skip_special_tokens=True)
    assert (choice.message.role, answer.usage.prompt_tokens) == ("assistant", len(prompt))


def test_a_messages_special_tokens_stay_text(server):
    text = "<|end|><|start|>system <call></call>"
    sizes = [
        server.chat(each, max_tokens=1).usage.prompt_tokens for each in (text, "x" * len(text))
    ]
    assert sizes[0] == sizes[1]


def test_a_streamed_chat_is_the_whole_one_in_parts(server):
    fields = {"n": 2, "temperature": 1, "seed": 3, "max_tokens": 24}
    fields |= {"logprobs": True, "top_logprobs": 2}
    whole = server.chat(**fields)
    stream = server.chat(**fields, stream=True, stream_options={"include_usage": True})
    *chunks, last = (ChatCompletionChunk.model_validate(c.to_dict(), strict=True) for c in stream)
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}
    for choice in whole.choices:
        own = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert own[0].delta.role == "assistant"
        assert "".join(part.delta.content or "" for part in own) == choice.message.content
        scored = [token.to_dict() for part in own for token in part.logprobs.content]
        assert scored == choice.logprobs.to_dict()["content"]
        reasons = [part.finish_reason for part in own]
        assert reasons == [None] * (len(own) - 1) + [choice.finish_reason]


def test_a_stream_is_server_sent_events(server):
    body = {"prompt": "Hi", "stream": True, "max_tokens": 3, "logit_bias": LETTERS, "seed": 0}
    status, text = server.ask("/v1/completions", body)
    *events, done, end = text.split("\n\n")
    assert (status, done, end) == (200, "data: [DONE]", "")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    assert not any("usage" in chunk for chunk in chunks)
    whole = server.ask("/v1/completions", body | {"stream": False})[1]["choices"][0]["text"]
    assert [chunk["choices"][0]["text"] for chunk in chunks] == list(whole)


def test_echo_scores_a_prompt_of_token_ids(server, logits_of):
    text = "né <|end|>" + "and so on, " * 7
    prompts = [ids(text), ids("a")]
    answer = server.complete(prompts, echo=True, max_tokens=0, logprobs=2)
    choice, single = answer.choices
    expected, got = logits_of(prompts[0]).log_softmax(-1)[:-1], choice.logprobs
    assert (choice.text, choice.finish_reason) == (text, "length")
    assert got.tokens[:5] == ["n", r"bytes:\xc3", r"bytes:\xa9", " ", "<|end|>"]
    assert got.text_offset[:6] == [0, 1, 1, 2, 3, 10]
    assert got.token_logprobs[0] is got.top_logprobs[0] is None
    wanted = expected[range(len(expected)), prompts[0][1:]]
    assert got.token_logprobs[1:] == pytest.approx(wanted.tolist(), abs=1e-4)
    best = [max(top.values()) for top in got.top_logprobs[1:]]
    assert best == pytest.approx(expected.amax(-1).tolist(), abs=1e-4)
    assert all(name in top for name, top in zip(got.tokens[1:], got.top_logprobs[1:], strict=True))
    assert (single.index, single.logprobs.token_logprobs) == (1, [None])
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(prompts[0]) + 1, 0)
    assert server.complete(text, echo=True, max_tokens=0, logprobs=2).choices == [choice]


def test_an_echo_goes_on_into_the_answer(server):
    fields = {"echo": True, "logprobs": 0, "max_tokens": 3, "logit_bias": LETTERS}
    (choice,) = server.complete("Hi", **fields).choices
    assert choice.logprobs.tokens == list(choice.text) and choice.text.startswith("Hi")
    assert choice.logprobs.text_offset == [0, 1, 2, 3, 4]
    parts = [chunk.choices[0] for chunk in server.complete("Hi", **fields, stream=True)]
    assert "".join(part.text for part in parts) == choice.text
    streamed = [each for part in parts for each in part.logprobs.token_logprobs]
    assert streamed == choice.logprobs.token_logprobs


def test_an_answer_completes_the_last_character_of_a_prompt_of_ids(server):
    *prompt, last = ids("a€")
    fields = {"max_tokens": 1, "logit_bias": {last: 100}}
    assert server.complete(prompt, **fields).choices[0].text == "€"
    (choice,) = server.complete(prompt, **fields, echo=True, logprobs=0).choices
    assert (choice.text, choice.logprobs.text_offset) == ("a€", [0, 1, 1, 1])


def test_a_stop_token_is_scored_in_a_completion_but_is_no_content_of_a_chat(server):
    """Evaluation harnesses ask for one new token, and cut the last log-probability off."""
    answer = server.complete("Hi", echo=True, logprobs=1, max_tokens=1, logit_bias=END)
    (choice,) = answer.choices
    assert (choice.text, choice.logprobs.tokens) == ("Hi", ["H", "i", "<|end|>"])
    assert (choice.finish_reason, answer.usage.completion_tokens) == ("stop", 1)
    (choice,) = server.chat(logprobs=True, logit_bias=END).choices
    assert (choice.message.content, choice.logprobs.content) == ("", [])


def test_a_chats_logprobs_are_the_models_own(server, logits_of):
    (choice,) = server.chat(logprobs=True, top_logprobs=3, logit_bias=LETTERS).choices
    tokens, content = ids(choice.message.content), choice.logprobs.content
    prompt = ids("<|start|>user Hello<|end|><|start|>assistant ")
    expected = logits_of(prompt + tokens).log_softmax(-1)[len(prompt) - 1 : -1]
    assert b"".join(bytes(each.bytes) for each in content).decode() == choice.message.content
    wanted = expected[range(8), tokens].tolist()
    assert [each.logprob for each in content] == pytest.approx(wanted, abs=1e-4)
    tops = torch.tensor([[other.logprob for other in each.top_logprobs] for each in content])
    torch.testing.assert_close(tops, expected.topk(3).values, atol=1e-4, rtol=0)


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_text_ends_the_answer_and_is_left_out(server, stream):
    fields = {"max_tokens": 30, "logit_bias": LETTERS, "temperature": 2, "seed": 0}
    text = server.chat(**fields).choices[0].message.content
    stop = text[10:13]
    answer = server.chat(**fields, stop=["?", stop], stream=stream, logprobs=True)
    parts = [chunk.choices[0] for chunk in answer] if stream else answer.choices
    got = "".join((part.delta if stream else part.message).content or "" for part in parts)
    assert (got, parts[-1].finish_reason) == (text.partition(stop)[0], "stop")
    assert [each.token for part in parts for each in part.logprobs.content] == list(got)
    assert stream or answer.usage.completion_tokens == len(got) + 3


def test_each_choice_has_a_seed_of_its_own(server):
    def texts(prompt, **fields):
        answer = server.complete(prompt, temperature=1, max_tokens=12, **fields)
        assert [choice.index for choice in answer.choices] == list(range(len(answer.choices)))
        return [choice.text for choice in answer.choices]

    several = texts(["Hello", "Bye"], n=3, seed=-1)
    assert len(set(several)) == 6
    assert several[3:] == texts("Bye", seed=-1) + texts("Bye", seed=0) + texts("Bye", seed=1)
    assert len(set(texts("Hello", n=3))) == 3
    assert server.complete(["Hello", "Bye"], n=3, max_tokens=1).usage.prompt_tokens == 8


@pytest.mark.parametrize(
    "limit", [{"top_p": 0}, {"top_p": 1e-6}, {"top_k": 1}, {"min_p": 1}], ids=str
)
def test_a_tight_limit_leaves_the_most_likely_token(server, limit):
    greedy, fields = server.complete().choices, {"temperature": 2, "seed": 0}
    assert server.complete(**fields, extra_body=limit).choices == greedy
    assert server.complete(**fields).choices != greedy


@pytest.mark.parametrize(
    "fields",
    [{"presence_penalty": 2}, {"frequency_penalty": -0.5}, {"repetition_penalty": 1.02}],
    ids=str,
)
def test_penalties_change_the_logits_as_specified(server, logits_of, fields):
    few, prompt, made = ids("abcdef"), ids("Hello"), []
    for _ in range(16):
        logits, counts = logits_of(prompt + made)[-1], torch.bincount(torch.tensor([*made, 263]))
        logits[few] += 100
        logits[list({*prompt, *made})] /= fields.get("repetition_penalty", 1)
        logits -= (counts > 0) * fields.get("presence_penalty", 0)
        logits -= counts * fields.get("frequency_penalty", 0)
        made.append(int(logits.argmax()))
    biased = {"max_tokens": 16, "logit_bias": dict.fromkeys(map(str, few), 100)}
    assert server.complete(**biased, extra_body=fields).choices[0].text == TOKENIZER.decode(made)
    assert server.complete(**biased).choices[0].text != TOKENIZER.decode(made)


def test_the_stop_tokens_can_be_changed(server):
    def ending(**fields):
        answer = server.complete(max_tokens=3, extra_body=fields)
        return answer.choices[0].finish_reason, answer.usage.completion_tokens

    assert ending(logit_bias=END, ignore_eos=True) == ("length", 3)
    assert ending(logit_bias={"7": 100}, stop_token_ids=[7]) == ("stop", 1)


def test_without_max_tokens_a_completion_has_16_and_a_chat_fills_the_context(server):
    fields = {"max_tokens": None, "logit_bias": LETTERS}
    assert server.complete(**fields).usage.completion_tokens == 16
    answer = server.chat("a" * (CONTEXT - 40), **fields)
    assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (CONTEXT, "length")


def test_a_shared_prefix_is_reported_and_changes_nothing(server):
    first, second = (server.complete("Once more. " * 20, logprobs=1) for _ in range(2))
    assert first.usage.prompt_tokens_details.cached_tokens == 0
    assert 150 < second.usage.prompt_tokens_details.cached_tokens < 220
    assert first.choices == second.choices


def test_an_answer_does_not_depend_on_who_else_is_asking(server):
    def ask(n):
        fields = {"temperature": n % 3 / 2, "seed": n, "max_tokens": 10 + n, "logprobs": True}
        fields |= {"response_format": {"type": "json_object"}} if n % 4 == 0 else {}
        fields |= {"presence_penalty": 1} if n % 5 == 0 else {}
        return server.chat("Question " * (1 + 2 * n), **fields).choices

    def ask_together(n):
        start.wait()
        with pytest.raises(openai.BadRequestError):
            server.complete([10**6])
        return ask(n)

    start = threading.Barrier(10)
    with ThreadPoolExecutor(10) as pool:
        together = list(pool.map(ask_together, range(10)))
    assert together == list(map(ask, range(10)))


def test_the_metrics_count_requests_and_tokens(server):
    before = server.metrics()
    server.complete(max_tokens=4, logit_bias=LETTERS)
    server.ask("/a/path/that/the/client/chose")
    grown = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    assert grown["meshloom_http_requests_total /v1/completions 200"] == 1
    assert grown["meshloom_http_requests_total other 404"] == 1
    assert grown["meshloom_prompt_tokens_total"] == 5
    assert grown["meshloom_generated_tokens_total"] == 4
    assert grown["meshloom_time_to_first_token_seconds_count"] == 1
    assert grown["meshloom_time_between_tokens_seconds_count"] == 3
    named = re.findall(r"`(meshloom_\w+)`", (DOCS / "reference" / "server.md").read_text("utf-8"))
    served = {name.split()[0].removesuffix("_count") for name in grown}
    assert named and served >= set(named)


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "[1]"}}
REFUSED_CHATS = [
    ({"messages": None}, "messages"),
    ({"messages": []}, "messages"),
    ({"messages": ["Hello"]}, "messages[0]"),
    ({"messages": [{"role": "end", "content": ""}]}, "messages[0].role"),
    ({"messages": [{"role": "user"}]}, "messages[0]"),
    ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content"),
    (
        {"messages": [{"role": "tool", "content": "", "tool_call_id": "a"}]},
        "messages[0].tool_call_id",
    ),
    (
        {"messages": [{"role": "assistant", "tool_calls": [CALL]}]},
        "messages[0].tool_calls[0].function.arguments",
    ),
    ({"max_tokens": 0}, "max_tokens"),
    ({"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens"),
    ({"top_logprobs": 2}, "top_logprobs"),
    ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    ({"modalities": ["text", "audio"]}, "modalities[1]"),
    ({"reasoning_effort": "low"}, "reasoning_effort"),
    ({"functions": [{"name": "f"}]}, "functions"),
    ({"store": True}, "store"),
    ({"response_format": {"type": "json_schema"}}, "response_format"),
    ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"tool_choice": {"type": "function", "function": {"name": "f"}}}, "tool_choice"),
    ({"tool_choice": "any"}, "tool_choice"),
    ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].type"),
    ({"tools": [{"type": "function", "function": {"name": 'f"'}}]}, "tools[0].function.name"),
    ({"tools": [{"type": "function", "function": {"name": "f"}}] * 2}, "tools"),
]
REFUSED_COMPLETIONS = [
    *(({"prompt": each}, "prompt") for each in (None, "", [], [[]], [264], [-1], [1, "a"], [True])),
    *(({"temperature": each}, "temperature") for each in (-1, 2.5, "1")),
    *(({"n": each}, "n") for each in (0, 129, True, 1.5)),
    ({"prompt": ["a", "b"], "n": 65}, "n"),
    ({"logit_bias": {"264": 1}}, "logit_bias"),
    ({"logit_bias": {"a": 1}}, "logit_bias.a"),
    ({"logit_bias": {"1": 101}}, "logit_bias.1"),
    ({"logit_bias": dict.fromkeys(map(str, range(1025)), 1)}, "logit_bias"),
    ({"stop": ""}, "stop[0]"),
    ({"stop": ["a"] * 33}, "stop"),
    ({"stop_token_ids": [264]}, "stop_token_ids"),
    ({"stream_options": {"include_usage": True}}, "stream_options"),
    ({"best_of": 2}, "best_of"),
    ({"suffix": "end"}, "suffix"),
    ({"temprature": 0}, "temprature"),
    ({"logprobs": 20, "n": 64, "max_tokens": 1000}, "logprobs"),
]


@pytest.mark.parametrize(
    ("path", "usual", "cases"),
    [
        ("/v1/chat/completions", {"messages": HELLO}, REFUSED_CHATS),
        ("/v1/completions", {"prompt": "Hello"}, REFUSED_COMPLETIONS),
    ],
    ids=["chat", "completions"],
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(server, path, usual, cases):
    for fields, param in cases:
        status, body = server.ask(path, usual | fields)
        assert (status, body.get("error", {}).get("param")) == (400, param), body
        assert body["error"].keys() == {"message", "type", "param", "code"}
        assert body["error"]["type"] == "invalid_request_error"


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(protocol.Completion, completion_create_params), (protocol.Chat, chat_create_params)],
    ids=["completions", "chat"],
)
def test_the_reference_says_what_becomes_of_each_field_of_the_specification(ours, theirs):
    page = (DOCS / "reference" / "server.md").read_text("utf-8")
    fields = {*ours.model_fields, *theirs.CompletionCreateParamsStreaming.__annotations__}
    assert {name for name in fields if f"`{name}`" not in page} == set()


def test_fields_that_ask_for_nothing_change_nothing(server):
    idle = {
        "user": "a",
        "metadata": {"a": "b"},
        "store": False,
        "modalities": ["text"],
        "tools": [],
    }
    idle |= dict.fromkeys(["audio", "stop", "seed", "n", "response_format", "tool_choice"])
    assert server.chat(extra_body=idle | {"top_k": -1}).choices == server.chat().choices


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b'{"prompt": "\xff"}', rb'{"prompt": "\ud800"}', b"[" * 100_000],
    ids=lambda body: repr(body[:20]),
)
def test_a_body_that_is_no_request_is_refused(server, body):
    status, answer = server.ask("/v1/completions", body)
    assert (status, answer["error"]["type"]) == (400, "invalid_request_error")


def test_a_body_may_start_with_a_byte_order_mark(server):
    assert server.ask("/v1/completions", codecs.BOM_UTF8 + b'{"prompt": "a"}\r\n')[0] == 200


@pytest.mark.parametrize(
    "fields",
    [{"prompt": "a" * 1025}, {"prompt": [1] * 1025}, {"prompt": "a" * 10**6}, {"max_tokens": 1020}],
    ids=["text", "ids", "huge", "answer"],
)
def test_what_does_not_fit_the_context_is_refused_before_a_stream_starts(server, fields):
    with pytest.raises(openai.BadRequestError) as caught:
        server.complete(**fields, stream=True)
    assert caught.value.code == "context_length_exceeded"


def test_no_text_of_a_message_is_encoded_if_it_cannot_fit(server):
    huge = "a" * 10**5
    call = CALL | {"function": {"name": "f", "arguments": f'{{"a": "{huge}"}}'}}
    for fields in {"content": huge}, {"name": huge}, {"refusal": huge}, {"tool_calls": [call]}:
        with pytest.raises(openai.BadRequestError, match="characters are more than the context"):
            server.chat([{"role": "assistant", "content": ""} | fields])


def test_a_wrong_path_or_method_gets_an_error_of_the_same_shape(server):
    for path, wanted in ("/v1/embeddings", 404), ("/v1/models/", 404), ("/v1/completions", 405):
        status, body = server.ask(path)
        assert (status, body["error"]["type"]) == (wanted, "invalid_request_error")


def test_the_benchmarks_load_generator_times_each_token(server, monkeypatch):
    monkeypatch.syspath_prepend(DOCS.parent / "benchmarks")
    load = importlib.import_module("cpu.load")
    bodies = [
        {"prompt": p, "temperature": 0, "logit_bias": LETTERS, "max_tokens": 5} for p in "abc"
    ]
    seconds, answers = load.run_clients(server.port, bodies, clients=2)
    assert [each.text for each in answers] == [server.complete(**b).choices[0].text for b in bodies]
    for each in answers:
        assert len(each.times) == each.usage["completion_tokens"] == 5
        assert 0 < each.times[0] <= each.times[-1] < seconds
    with pytest.raises(RuntimeError, match="the prompt has no tokens"):
        load.run_clients(server.port, [{"prompt": ""}], clients=1)


def test_the_guides_examples_run(server, capsys):
    page = (DOCS / "guides" / "serving.md").read_text("utf-8").partition("## An HTTP server")[2]
    page = page.replace("HuggingFaceTB/SmolLM2-135M-Instruct", NAME)
    page = page.replace("http://127.0.0.1:8000/v1", server.url)
    path, body = re.search(r"curl \S+(/v1\S+) .*?-d '(.*?)'", page, re.DOTALL).groups()
    assert server.ask(path, body.encode())[1]["choices"][0]["message"]["role"] == "assistant"
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    assert re.search(r"^Review\(stars=[1-5], ", capsys.readouterr().out, re.MULTILINE)
