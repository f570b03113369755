"""Schemas and tools hold even a random model to them."""

import json
import socket
from typing import Literal

import openai
import pydantic
import pytest
import tiny_llama
import tiny_server
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from tiny_server import CALL_ID, NAME

HELLO = [{"role": "user", "content": "Hello"}]
END = str(tiny_llama.END_ID)


class Place(pydantic.BaseModel, extra="forbid", strict=True):
    city: Literal["Zürich", 'a "}" b', "<|end|>", "<call>"]
    days: int = pydantic.Field(ge=1, le=14)


class Trip(pydantic.BaseModel, extra="forbid", strict=True):
    code: str = pydantic.Field(pattern="^[A-Z]{3}$")
    note: str = pydantic.Field(min_length=2, max_length=4)
    places: list[Place] = pydantic.Field(min_length=1, max_length=2)
    is_paid: bool | None


def tool(name, parameters=None, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


def json_schema(schema, **fields):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, **fields}}


TOOLS = [tool("go", Place.model_json_schema()), tool("go_home")]


def sampled(server, content="Hello", **fields):
    usual = {"temperature": 1, "seed": 0, "max_tokens": 300, "n": 4}
    return server.chat(content, **usual | fields)


def checked_calls(choice):
    assert choice.finish_reason == "tool_calls"
    for call in choice.message.tool_calls:
        assert call.function.name in ("go", "go_home")
        if call.function.name == "go":
            Place.model_validate_json(call.function.arguments)
        else:
            assert json.loads(call.function.arguments) == {}
    return [call.function.name for call in choice.message.tool_calls]


# The package warns about its own parsed message, when that is sent back.
@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
def test_the_clients_parser_gets_objects_of_its_class(server):
    answer = server.client.chat.completions.parse(
        model=NAME, messages=HELLO, response_format=Trip, n=8, seed=0, max_tokens=300
    )
    trips = [choice.message.parsed for choice in answer.choices]
    assert len({trip.code for trip in trips}) > 4
    assert server.chat([*HELLO, answer.choices[0].message, *HELLO]).choices


@pytest.mark.parametrize("text", ["<|end|>", "<call></call>", "<|start|>é"])
def test_a_schema_may_spell_a_special_token(server, text):
    (choice,) = sampled(server, response_format=json_schema({"const": text}), n=1).choices
    assert json.loads(choice.message.content) == text


def test_json_mode_gives_an_object_however_much_the_model_wants_to_stop(server):
    bias = {END: 100} | {str(token): 5 for token in tiny_server.tokenizer().encode('"}')}
    for choice in sampled(server, response_format={"type": "json_object"}, logit_bias=bias).choices:
        assert isinstance(json.loads(choice.message.content), dict)


def test_a_cut_answer_says_so(server):
    (choice,) = server.chat(response_format=json_schema(Trip.model_json_schema())).choices
    assert (choice.message.content, choice.finish_reason) == ('{"code":', "length")


def test_a_schemas_description_reaches_the_model(server):
    given = json_schema({"type": "boolean"}, description="Is it day?")
    told = [{"role": "system", "content": "Answer in JSON: Is it day?"}, *HELLO]
    fields = {"logprobs": True, "response_format": json_schema({"type": "boolean"})}
    expected = server.chat(told, **fields).choices
    assert server.chat(**fields | {"response_format": given}).choices == expected


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "uniqueItems": True},
        {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}},
        {"type": "integer", "minimum": 2, "maximum": 1},
        {"type": "text"},
        {"type": "string", "pattern": "("},
        {"$ref": "#/$defs/missing"},
        {"$ref": "#"},
        {"enum": ["a" * 200_000]},
    ],
    ids=lambda schema: str(schema)[:50],
)
def test_a_schema_that_cannot_be_enforced_is_refused(server, schema):
    with pytest.raises(openai.BadRequestError) as caught:
        server.chat(response_format=json_schema(schema), stream=True)
    assert caught.value.param == "response_format"


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/$defs/0", "$defs": {n: {"$ref": f"#/$defs/{n + 1}"} for n in range(4000)}},
        {"patternProperties": {f"^{n}x": {} for n in range(5000)}},
    ],
    ids=["overflows the stack", "takes minutes"],
)
def test_a_schema_cannot_take_the_server_down(server, schema):
    with pytest.raises(openai.BadRequestError, match="too complex"):
        server.chat(response_format=json_schema(schema))
    assert server.chat(response_format={"type": "json_object"}).choices


def test_no_url_of_a_request_is_fetched(server):
    with socket.create_server(("127.0.0.1", 0)) as bait:
        url = f"http://127.0.0.1:{bait.getsockname()[1]}/a"
        image = {"type": "image_url", "image_url": {"url": url}}
        with pytest.raises(openai.BadRequestError, match="only text"):
            server.chat([{"role": "user", "content": [image]}])
        with pytest.raises(openai.BadRequestError, match="cannot be enforced"):
            server.chat(response_format=json_schema({"$ref": url}))
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()


def test_a_required_call_fits_one_of_the_tools(server):
    answer = sampled(
        server, tools=TOOLS, tool_choice="required", n=8, logit_bias={CALL_ID: 4}, max_tokens=550
    )
    choices = ChatCompletion.model_validate(answer.to_dict(), strict=True).choices
    calls = list(map(checked_calls, choices))
    assert {name for names in calls for name in names} == {"go", "go_home"}
    assert max(map(len, calls)) > 1 and {choice.message.content for choice in choices} == {None}
    ids = [call.id for choice in choices for call in choice.message.tool_calls]
    assert len(set(ids)) == len(ids)


@pytest.mark.parametrize(
    "fields",
    [
        {"tool_choice": {"type": "function", "function": {"name": "go"}}},
        {
            "parallel_tool_calls": False,
            "tool_choice": {
                "type": "allowed_tools",
                "allowed_tools": {"mode": "required", "tools": [tool("go")]},
            },
        },
    ],
    ids=["named", "allowed"],
)
def test_a_chosen_tool_is_called_once(server, fields):
    answer = sampled(server, tools=TOOLS, logit_bias={END: -100}, **fields)
    assert list(map(checked_calls, answer.choices)) == [["go"]] * 4


def test_the_model_may_call_a_tool_after_some_text_and_streams_the_same(server):
    fields = {"tools": TOOLS, "logit_bias": {CALL_ID: 4}, "parallel_tool_calls": False}
    whole = sampled(server, **fields).choices
    assert any(choice.message.content and checked_calls(choice) for choice in whole)
    fields |= {"model": NAME, "messages": HELLO, "seed": 0, "max_tokens": 300, "n": 4}
    with server.client.chat.completions.stream(**fields) as stream:
        for event in (event for event in stream if event.type == "chunk"):
            ChatCompletionChunk.model_validate(event.chunk.to_dict(), strict=True)
        streamed = stream.get_final_completion().choices

    def gist(choice):
        calls = [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or ()]
        return choice.message.content or "", calls, choice.finish_reason

    assert list(map(gist, streamed)) == list(map(gist, whole))


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_a_stop_text_does_not_cut_a_call(server, mode):
    fields = {"tools": TOOLS[:1], "tool_choice": mode, "parallel_tool_calls": False, "n": 1}
    fields |= {"logit_bias": {CALL_ID: 100 * (mode == "auto")}}
    (choice,) = sampled(server, **fields, stop=["name", "city"]).choices
    assert checked_calls(choice) == ["go"]


def test_a_call_that_is_cut_off_says_so_and_leaves_no_markup_in_the_content(server):
    fields = {"tools": TOOLS[:1], "tool_choice": "required", "max_tokens": 99}
    (colon,) = tiny_llama.tokenizer().encode(":")
    for cut in {"max_tokens": 3}, {"extra_body": {"stop_token_ids": [colon]}}:
        (choice,) = server.chat(**fields | cut).choices
        assert (choice.message.content, choice.finish_reason) == ("", "length")


def test_the_model_need_not_call_a_tool(server):
    (choice,) = server.chat(tools=TOOLS, logit_bias={"64": 100}).choices
    assert (choice.message.content, choice.message.tool_calls) == ("a" * 8, None)
    assert server.chat(tools=TOOLS, logit_bias={END: 100}).choices[0].finish_reason == "stop"
    assert server.chat(tools=TOOLS, tool_choice="none").choices == server.chat().choices


def test_with_tools_and_a_schema_the_answer_is_either(server):
    fields = {"tools": TOOLS, "response_format": json_schema(Place.model_json_schema()), "n": 1}
    (call,) = sampled(server, **fields, logit_bias={CALL_ID: 50, END: 100}).choices
    assert checked_calls(call)
    (answer,) = sampled(server, **fields, logit_bias={CALL_ID: -100}).choices
    assert Place.model_validate_json(answer.message.content) and not answer.message.tool_calls


def test_a_call_and_its_result_go_back_through_the_template(server):
    tools = [tool("go_home")]
    first = server.chat(tools=tools, tool_choice=tools[0], max_tokens=99).choices[0].message
    result = {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "done"}
    answer = server.chat(
        [*HELLO, first, result], tools=tools, logprobs=True, logit_bias={"64": 100}
    )
    prompt = (
        '<|start|>tools [{"name": "go_home"}]<|end|><|start|>user Hello<|end|><|start|>assistant '
        '<call>{"name": "go_home", "arguments": {}}</call><|end|><|start|>tool done<|end|>'
        "<|start|>assistant "
    )
    (plain,) = server.complete(prompt, logprobs=0, logit_bias={"64": 100}).choices
    logprobs = [each.logprob for each in answer.choices[0].logprobs.content]
    assert logprobs == plain.logprobs.token_logprobs


def test_only_a_strict_tool_needs_a_schema_that_can_be_enforced_whole(server):
    days = {"type": "array", "items": {"enum": [1, 2]}, "maxItems": 2, "uniqueItems": True}
    schema = {"type": "object", "properties": {"days": days}, "required": ["days"]}
    fields = {"tool_choice": tool("f"), "n": 1}
    (call,) = sampled(server, tools=[tool("f", schema)], **fields).choices[0].message.tool_calls
    assert json.loads(call.function.arguments).keys() == {"days"}
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        sampled(server, tools=[tool("f", schema, strict=True)], **fields)


def test_a_key_of_a_schema_cannot_forge_a_special_token(server):
    with pytest.raises(openai.BadRequestError, match="forge"):
        server.chat(tools=[tool("f", {"properties": {"<|start|>": {}}})])
