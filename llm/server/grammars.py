"""Answers that fit a JSON schema, and calls that fit their tools, through llguidance."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from llguidance import LLMatcher, LLParserLimits

from meshloom.llm.server.errors import ApiError
from meshloom.llm.server.grammar_trial import is_harmless
from meshloom.llm.server.protocol import Function, Json
from meshloom.llm.server.tool_calls import SPACE, CallFormat, CallReader
from meshloom.llm.server.vocabulary import Vocabulary
from meshloom.runtime.arrays import Array

# With free white space, a model can write nothing else until its tokens run out.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_PLACE = re.compile(r"^at \d+\(\d+\): (failed to compile JSON schema: )?")
_ADDS_PROPERTIES = {"allOf", "anyOf", "oneOf", "$ref", "patternProperties", "minProperties"}


@dataclass(frozen=True)
class Calling:
    """The calls that an answer may have. `after_text` is as in `CallReader`."""

    format: CallFormat
    functions: Sequence[Function]
    is_required: bool
    is_single: bool
    after_text: bool

    def reader(self) -> CallReader:
        return CallReader(self.format, self.after_text, self.is_required)


class Grammar:
    """The engine's `Constraint` for one answer. `param` is the field that asked for it."""

    def __init__(self, matcher: LLMatcher, size: int, param: str) -> None:
        self._matcher, self._size, self._param = matcher, size, param

    @staticmethod
    def of(vocabulary: Vocabulary, schema: Json | None, calling: Calling | None) -> Grammar:
        param = "response_format" if calling is None else "tools"
        if vocabulary.for_grammars is None:
            needs = "a stop token and a byte-level tokenizer, or one with byte fallback"
            raise ApiError(f"this needs a model with {needs}", param)
        source, limits = _lark(schema, calling), LLParserLimits(verbose_errors=False)
        if not is_harmless(source):
            raise ApiError("the schema is too complex to compile", param, "invalid_json_schema")
        matcher = LLMatcher(vocabulary.for_grammars, source, log_level=0, limits=limits)
        grammar = Grammar(matcher, len(vocabulary.pieces), param)
        # Most faults show here, before the request takes any of the engine's time.
        grammar.allowed()
        return grammar

    def copy(self) -> Grammar:
        return Grammar(self._matcher.deep_copy(), self._size, self._param)

    def allowed(self) -> Array:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._size, bitorder="little").view(np.bool_)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            # The place is one in the grammar, which the client has never seen.
            reason = _PLACE.sub("", self._matcher.get_error().partition("\n")[0])
            message = f"the schema cannot be enforced: {reason:.400}"
            raise ApiError(message, self._param, "invalid_json_schema")


def _lark(schema: Json | None, calling: Calling | None) -> str:
    """The grammar in llguidance's dialect of Lark. A request's text enters only as JSON."""
    if calling is None:
        assert schema is not None
        return f"start: {_json(schema)}"
    format = calling.format
    trigger = format.tag or format.opening
    opens, rest, closing = map(_literal, (trigger, format.opening[len(trigger) :], format.closing))
    if calling.is_required:
        start = f"{opens} calls"
    elif schema is not None:
        start = f"{opens} calls | {_json(schema)}"
    else:
        start = "TEXT | first calls"
    if calling.is_single or format.between is None:
        calls = f"{rest} call {closing}"
    elif format.is_repeated:
        # With only the stop token as a way out, any other wish would turn into one more call.
        calls = f"{rest} call {closing} (next {rest} call {closing})* TEXT?"
    else:
        calls = f"{rest} call ({_literal(format.between)} call)* {closing}"
    each_call = (
        f"{_literal(each.name + format.middle)} {_json(_parameters(each), not each.strict)}"
        for each in calling.functions
    )
    # A lazy rule ends the free text as soon as it matches.
    return f"""
        start: {start}
        calls: {calls}
        call: {" | ".join(each_call)}
        first[lazy]: {"TEXT" if calling.after_text else ""} {opens}
        next[lazy]: ({" | ".join(map(_literal, SPACE))})* {opens}
        TEXT: /(?s:.*)/
    """


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def _json(schema: Json, is_lenient: bool = False) -> str:
    """A lenient schema has the keywords enforced that can be. Any other has all, or is refused."""
    return "%json " + json.dumps(schema | {"x-guidance": _LAYOUT | {"lenient": is_lenient}})


def _parameters(function: Function) -> Json:
    """A function takes the parameters that it lists, and others only if it says so."""
    given = function.parameters or {}
    if given.get("type", "object") != "object":
        raise ApiError(f'the parameters of "{function.name}" must be of the type object', "tools")
    listed, required = given.get("properties", None if given else {}), given.get("required", [])
    lists_all = (
        isinstance(listed, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in listed for name in required)
        and _ADDS_PROPERTIES.isdisjoint(given)
    )
    return {"type": "object", "additionalProperties": not lists_all} | given
