"""A request's messages and tools, in the form that the model's chat template takes.

Templates differ in what they can show. That is found out by trying each on sample conversations, so
no model is known by name. What a template would drop is written into the text of the messages.
"""

import json
from collections.abc import Collection, Sequence
from contextlib import suppress

from pydantic_core import from_json

from meshloom.core.errors import ModelError
from meshloom.frontends.huggingface.chat import ChatTemplate
from meshloom.llm.server.errors import ApiError
from meshloom.llm.server.protocol import Json, Message, Tool
from meshloom.llm.server.tool_calls import HERMES, CallFormat

_MARK, _NAME, _ARGUMENTS = "sample_text", "sample_tool", {"sample_key": "sample_value"}
_QUESTION = {"role": "user", "content": "Hello"}
_PARAMETERS = {
    "type": "object",
    "properties": {"sample_key": {"type": "string", "description": "A key."}},
    "required": ["sample_key"],
}
_TOOLS = [
    {
        "type": "function",
        "function": {"name": _NAME, "description": "A tool.", "parameters": _PARAMETERS},
    }
]
_TOOL_GUIDE = """\
You can call these tools:
<tools>
{tools}
</tools>
To call one, write its name and its arguments as JSON, like this:
{example}"""


class Conversations:
    """`ends` are the texts of the model's stop tokens."""

    def __init__(self, template: ChatTemplate, ends: Collection[str]) -> None:
        self._template, self._ends = template, ends
        self._shows_system = _MARK in self._render({"role": "system", "content": _MARK}, _QUESTION)
        self._named_roles = self._roles_with_names()
        own = self._own_format()
        result = {"role": "tool", "content": _MARK, "tool_call_id": "sample000", "name": _NAME}
        answered = self._render(_QUESTION, _calling(1), result, tools=_TOOLS)
        self._shows_calls = own is not None and _MARK in answered
        # A template that writes arguments as XML or Python would also ask the model for those.
        is_other_format = own is None and _ARGUMENTS["sample_key"] in answered
        self._shows_tools = _NAME in self._render(_QUESTION, tools=_TOOLS) and not is_other_format
        self.call_format = own or HERMES

    def encode(self, messages: Sequence[Message], tools: Sequence[Tool]) -> list[int]:
        return self._template.encode(*self._for_template(messages, tools))

    def text(self, messages: Sequence[Message], tools: Sequence[Tool]) -> str:
        """What `encode` gives the tokens of. A template may leave out a part of a message."""
        return self._template.render(*self._for_template(messages, tools))

    def _for_template(
        self, messages: Sequence[Message], tools: Sequence[Tool]
    ) -> tuple[list[Json], list[Json] | None]:
        listed = [tool.model_dump(exclude_unset=True) for tool in tools]
        turns = self._turns(messages)
        if listed and not self._shows_tools:
            guide = _TOOL_GUIDE.format(
                tools="\n".join(
                    json.dumps(each["function"], ensure_ascii=False) for each in listed
                ),
                example=self.call_format.write([("NAME", {"PARAMETER": "VALUE"})]),
            )
            own = [turns.pop(0)["content"]] if turns[0]["role"] == "system" else []
            turns.insert(0, {"role": "system", "content": "\n\n".join([*own, guide])})
        shown = listed if listed and self._shows_tools else None
        return self._with_known_roles(turns), shown

    def _turns(self, messages: Sequence[Message]) -> list[Json]:
        turns, called = list[Json](), dict[str | None, str]()
        for number, message in enumerate(messages):
            role = "system" if message.role == "developer" else message.role
            turn: Json = {
                "role": role,
                "content": (message.content or "") + (message.refusal or ""),
            }
            if role == "tool":
                if message.tool_call_id not in called:
                    param = f"messages[{number}].tool_call_id"
                    raise ApiError("no earlier message has a tool call with this id", param)
                turn |= {"tool_call_id": message.tool_call_id, "name": called[message.tool_call_id]}
            elif message.name and role in self._named_roles:
                turn["name"] = message.name
            elif message.name:
                turn["content"] = f"{message.name}: {turn['content']}"
            called |= {call.id: call.function.name for call in message.tool_calls}
            calls = _calls_of(message, f"messages[{number}]")
            if calls and self._shows_calls:
                turn["tool_calls"] = calls
            elif calls:
                functions = (call["function"] for call in calls)
                written = self.call_format.write((f["name"], f["arguments"]) for f in functions)
                turn["content"] = f"{turn['content']}\n{written}".lstrip()
            turns.append(turn)
        return turns

    def _with_known_roles(self, turns: list[Json]) -> list[Json]:
        """A role that the template lacks joins the user's turn, as turns may have to alternate."""
        lacking = {"system"} if not self._shows_system else set()
        lacking |= {"tool"} if not self._shows_calls else set()
        known, was_lacking = list[Json](), False
        for turn in turns:
            if is_lacking := turn["role"] in lacking:
                text = turn["content"]
                if turn["role"] == "tool":
                    text = f"<tool_response>\n{text}\n</tool_response>"
                turn = {"role": "user", "content": text}
            if (
                (is_lacking or was_lacking)
                and known
                and known[-1]["role"] == turn["role"] == "user"
            ):
                before = known.pop()
                turn = before | turn | {"content": f"{before['content']}\n\n{turn['content']}"}
            known.append(turn)
            was_lacking = is_lacking
        return known

    def _render(self, *messages: Json, tools: list[Json] | None = None, opens: bool = True) -> str:
        """Nothing, if the template refuses them."""
        with suppress(ModelError):
            return self._template.render(messages, tools, opens)
        return ""

    def _roles_with_names(self) -> set[str]:
        roles = ["system"] * self._shows_system + ["user", "assistant", "user"]
        text = self._render(
            *({"role": r, "content": "Hello", "name": f"{_MARK}_{r}"} for r in roles)
        )
        return {role for role in roles if f"{_MARK}_{role}" in text}

    def _own_format(self) -> CallFormat | None:
        """The text around the names and arguments, where the template writes one call, or two."""
        match self._around_calls(1), self._around_calls(2):
            case _, [opening, middle, between, again, closing] if again == middle:
                return CallFormat(opening, middle, between, closing)
            case [opening, middle, closing], _:
                return CallFormat(opening, middle, None, closing)
        return None

    def _around_calls(self, count: int) -> list[str]:
        reply = {"role": "assistant", "content": _MARK}
        before, _, after = self._render(_QUESTION, reply, tools=_TOOLS, opens=False).partition(
            _MARK
        )
        text = self._render(_QUESTION, _calling(count), tools=_TOOLS, opens=False)
        starts = before.rstrip(), self._render(_QUESTION, tools=_TOOLS).rstrip()
        if not (start := next((each for each in starts if each and text.startswith(each)), None)):
            return []
        text, around = text.removeprefix(start).removesuffix(after).strip(), list[str]()
        for end in self._ends:
            text = text.partition(end)[0].rstrip()
        for _ in range(count):
            lead, name, text = text.partition(_NAME)
            spaced, tight = (json.dumps(_ARGUMENTS, separators=(",", gap)) for gap in (": ", ":"))
            middle, arguments, text = text.partition(spaced if spaced in text else tight)
            if not (lead and name and arguments) or _NAME in middle:
                return []
            around += lead, middle
        return [] if _NAME in text else [*around, text]


def _calling(count: int) -> Json:
    function = {"name": _NAME, "arguments": _ARGUMENTS}
    calls = [
        {"id": f"sample{n:03}", "type": "function", "function": function} for n in range(count)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _calls_of(message: Message, place: str) -> list[Json]:
    """The protocol has the arguments as a text, and templates take an object."""
    calls = []
    for number, call in enumerate(message.tool_calls):
        try:
            arguments = from_json(call.function.arguments or "{}", cache_strings=False)
        except ValueError:
            arguments = None
        if not isinstance(arguments, dict):
            param = f"{place}.tool_calls[{number}].function.arguments"
            raise ApiError("expected a JSON object", param)
        function = {"name": call.function.name, "arguments": arguments}
        calls.append({"id": call.id, "type": "function", "function": function})
    return calls
