"""The requests of OpenAI's API, as far as the server honours them. Any other field is refused."""

import codecs
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import from_json

from meshloom.llm.server.errors import ApiError
from meshloom.llm.server.limits import (
    MAX_CHOICES,
    MAX_LISTED_TOKENS,
    MAX_MESSAGES,
    MAX_STOP_LENGTH,
    MAX_STOPS,
    MAX_TOOLS,
    MAX_TOP_LOGPROBS,
)

T = TypeVar("T")
Json = dict[str, Any]

_List = Annotated[list[T], Field(fail_fast=True)]
_Name = Annotated[str, Field(pattern=r"^[a-zA-Z0-9_.-]{1,128}$")]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Top = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
_Token = Annotated[str, Field(pattern=r"^(0|[1-9][0-9]{0,8})$")]

_MAX_FIELDS = 256
_INSTEAD = {"functions": "tools", "function_call": "tool_choice, and tool_calls in a message"}


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_the_default(cls, given: object) -> object:
        if not isinstance(given, dict):
            raise ValueError("expected an object")
        # Each unknown field would cost an error of its own.
        if len(given) > _MAX_FIELDS:
            raise ValueError(f"no object of a request has {len(given)} fields")
        return {key: value for key, value in given.items() if value is not None}


class StreamOptions(_Object):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Generation(_Object):
    """What both endpoints take."""

    model: str | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    temperature: Annotated[float, Field(ge=0, le=2)] = 1
    top_p: _Share = 1
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] | None = None
    presence_penalty: _Penalty = 0
    frequency_penalty: _Penalty = 0
    logit_bias: dict[_Token, Annotated[float, Field(ge=-100, le=100)]] = {}
    stop: Annotated[_List[_Stop], Field(max_length=MAX_STOPS)] = []
    stream: bool = False
    stream_options: StreamOptions | None = None
    # OpenAI has none of these, but other servers agree on their names.
    top_k: Annotated[int, Field(ge=-1, lt=1 << 31)] = 0
    min_p: _Share = 0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    stop_token_ids: Annotated[_List[int], Field(max_length=MAX_LISTED_TOKENS)] = []
    ignore_eos: bool = False
    # This cannot change an answer.
    user: str | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_several(cls, given: object) -> object:
        return [given] if isinstance(given, str) else given

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _is_short(cls, given: object) -> object:
        if isinstance(given, dict) and len(given) > MAX_LISTED_TOKENS:
            raise ValueError(f"at most {MAX_LISTED_TOKENS} tokens may have a bias")
        return given

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            given = from_json(
                body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False, cache_strings=False
            )
        except ValueError as error:
            raise ApiError(f"the body is not JSON in UTF-8: {error}") from None
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise _refusal(error) from None

    @property
    def choices(self) -> int:
        return self.n

    @property
    def has_schemas(self) -> bool:
        return False


def _prompts(given: object) -> list[object]:
    def is_prompt(item: object) -> bool:
        is_ids = isinstance(item, list) and all(type(token) is int for token in item)
        return is_ids or isinstance(item, str)

    if is_prompt(given):
        return [given]
    if not (isinstance(given, list) and all(map(is_prompt, given))):
        raise ValueError("expected a text, a list of token ids, or a list of either")
    return given


class Completion(Generation):
    prompt: Annotated[list[str | list[int]], BeforeValidator(_prompts)]
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    echo: bool = False
    logprobs: _Top | None = None
    best_of: int | None = None
    suffix: Literal[""] = ""

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_none(cls, given: object) -> object:
        return None if given is False else given

    @property
    def choices(self) -> int:
        return self.n * len(self.prompt)


def _joined(content: object) -> object:
    """The text of a list of parts. Nothing that another kind of part names is ever fetched."""
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        match part:
            case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case _:
                raise ValueError('only text is supported: {"type": "text", "text": ...}')
    return "".join(texts)


class CalledFunction(_Object):
    name: _Name
    arguments: str
    # The openai package adds this to what it receives.
    parsed_arguments: Any = None


class ToolCall(_Object):
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction
    index: int | None = None


class Message(_Object):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | None, BeforeValidator(_joined)] = None
    name: str | None = None
    refusal: str | None = None
    tool_calls: _List[ToolCall] = []
    tool_call_id: str | None = None
    # Clients send these back with an earlier answer, whose content they only describe.
    annotations: Any = None
    parsed: Any = None

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        is_reply = self.tool_calls or self.refusal is not None
        if is_reply and self.role != "assistant":
            raise ValueError("only the assistant's messages have tool_calls or a refusal")
        if self.content is None and not is_reply:
            raise ValueError("the message has no content")
        if (self.role == "tool") != (self.tool_call_id is not None):
            raise ValueError("a tool's message has a tool_call_id, and no other does")
        return self

    @property
    def characters(self) -> int:
        """Of all its texts that may reach the prompt."""
        texts = [self.content, self.name, self.refusal, self.tool_call_id]
        for call in self.tool_calls:
            texts += call.id, call.function.name, call.function.arguments
        return sum(len(text or "") for text in texts)


class Function(_Object):
    name: _Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


class Tool(_Object):
    type: Literal["function"]
    function: Function


class ToolChoice(_Object):
    """All its forms as one. The default of `names` is all tools."""

    mode: Literal["none", "auto", "required"]
    names: list[str] | None = None
    is_single: bool = False


def _tool_choice(given: object) -> Json:
    def name(tool: object) -> str:
        match tool:
            case {"type": "function", "function": {"name": str(found)}}:
                return found
        raise ValueError(
            'expected "none", "auto", "required", {"type": "function", "function": {"name": ...}} '
            "or allowed_tools"
        )

    match given:
        case "none" | "auto" | "required":
            return {"mode": given}
        case {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(tools)}}:
            return {"mode": mode, "names": list(map(name, tools))}
    return {"mode": "required", "names": [name(given)], "is_single": True}


class NamedSchema(_Object):
    name: str | None = None
    description: str | None = None
    definition: Json = Field({}, alias="schema")
    strict: bool = False


class ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _fits_its_type(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('the type "json_schema" has a field json_schema, and no other does')
        return self

    @property
    def definition(self) -> Json | None:
        """The schema of the answer, unless it is free text."""
        if self.json_schema is not None:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class Chat(Generation):
    messages: Annotated[_List[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: _Top = 0
    response_format: ResponseFormat = ResponseFormat(type="text")
    tools: Annotated[_List[Tool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Annotated[ToolChoice, BeforeValidator(_tool_choice)] = ToolChoice(mode="auto")
    parallel_tool_calls: bool = True
    # Only the value that asks for nothing.
    modalities: _List[Literal["text"]] = []
    store: Literal[False] = False
    verbosity: Literal["medium"] = "medium"
    # These cannot change an answer.
    metadata: Json | None = None
    prediction: Json | None = None
    prompt_cache_key: str | None = None
    prompt_cache_options: Json | None = None
    prompt_cache_retention: str | None = None
    safety_identifier: str | None = None
    service_tier: str | None = None

    @property
    def has_schemas(self) -> bool:
        return bool(self.tools) or self.response_format.definition is not None


def _refusal(error: ValidationError) -> ApiError:
    first = error.errors(include_url=False, include_input=False)[0]
    steps = (f"[{step}]" if isinstance(step, int) else f".{step:.60}" for step in first["loc"])
    param = "".join(steps).removeprefix(".").removesuffix(".[key]") or None
    match first["type"]:
        case "extra_forbidden":
            instead = _INSTEAD.get(str(first["loc"][-1]))
            advice = f"use {instead}" if instead else "leave it out"
            return ApiError(f"this field is not supported; {advice}", param, "unknown_parameter")
        case "missing":
            return ApiError("this field is required", param, "missing_required_parameter")
    reason = first["msg"].removeprefix("Value error, ").replace(" after validation", "")
    return ApiError(reason[0].lower() + reason[1:], param, "invalid_value")
