"""From a request of the protocol to the engine's requests, and the reply that they will fill."""

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from meshloom.frontends.huggingface import Tokenizer
from meshloom.frontends.huggingface.text import Continuation
from meshloom.llm.engine.engine import Engine
from meshloom.llm.engine.requests import Request
from meshloom.llm.prompts import check_tokens
from meshloom.llm.sampling import SEEDS, Sampling
from meshloom.llm.server.choices import Choice, Offsets, Prompt, Utf8
from meshloom.llm.server.conversations import Conversations
from meshloom.llm.server.errors import ApiError, in_field
from meshloom.llm.server.grammars import Calling, Grammar
from meshloom.llm.server.limits import Limits
from meshloom.llm.server.protocol import Chat, Completion, Generation, Json, Message
from meshloom.llm.server.replies import ChatReply, CompletionReply, Reply
from meshloom.llm.server.vocabulary import Vocabulary

_COMPLETION_TOKENS = 16
"""The specification's default for a completion. A chat's answer may fill the context."""
_TOO_LONG = "context_length_exceeded"
_PIECE_CHARACTERS = 16 << 10
_ADDED_TOKENS = 16
"""The most that a tokenizer puts around a text."""


class ServedModel:
    """Any thread may call `prepare`, which can take a while for a long prompt or a large schema."""

    def __init__(self, name: str, engine: Engine, tokenizer: Tokenizer, limits: Limits) -> None:
        self.name, self.engine, self._tokenizer, self._limits = name, engine, tokenizer, limits
        self._conversations, markup = None, ""
        if tokenizer.has_chat_template:
            added = tokenizer.added_tokens
            ends = [added[token].content for token in engine.stop_tokens if token in added]
            self._conversations = Conversations(tokenizer.chat_template, ends)
            markup = self._conversations.call_format.write([("", {})] * 2)
        self._vocabulary = Vocabulary(tokenizer, engine.vocabulary, engine.stop_tokens, markup)
        # Encoding silences the process's logging for a while, which two threads would not undo.
        self._encoding = threading.Lock()
        # The first use may change the tokenizer's settings, which it cannot do while it decodes.
        tokenizer.encode("")
        # A generation config that the engine refuses is no fault of a client.
        engine.prepare(Request([0], 0))

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            message = f'this server has only the model "{self.name}"'
            raise ApiError(message, "model", "model_not_found", 404)

    def prepare(self, asked: Generation) -> Reply:
        if asked.stream_options is not None and not asked.stream:
            raise ApiError("this is only for a stream", "stream_options")
        if isinstance(asked, Chat):
            return self._chat(asked)
        assert isinstance(asked, Completion)
        return self._completion(asked)

    def _completion(self, asked: Completion) -> Reply:
        if asked.best_of not in (None, asked.n) and asked.best_of != 1:
            raise ApiError("this is not supported; ask for n choices and their logprobs", "best_of")
        if asked.echo and self.engine.takes_source:
            raise ApiError("an encoder-decoder does not continue its prompt", "echo")
        choices: list[Choice] = []
        for given in asked.prompt:
            prompt = self._prompt(given, asked)
            count = self._new_tokens(prompt, asked.max_tokens, _COMPLETION_TOKENS, "prompt")
            request = self._request(asked, prompt, count, asked.logprobs)
            if asked.echo:
                request = replace(request, prompt_logprobs=asked.logprobs)
            for each in _seeded(request, asked.n):
                job, text = self.engine.prepare(each), self._continuation(prompt, asked)
                shown = {"echo": asked.echo, "scores_end": True}
                choices.append(
                    Choice(len(choices), job, prompt, text, self._vocabulary, None, **shown)
                )
        self._check_logprobs(choices)
        return CompletionReply(asked, self.name, choices, self._vocabulary)

    def _chat(self, asked: Chat) -> Reply:
        if self._conversations is None:
            raise ApiError("the model has no chat template; use /v1/completions", "messages")
        if asked.top_logprobs and not asked.logprobs:
            raise ApiError("this needs logprobs to be true", "top_logprobs")
        if len(wanted := {asked.max_tokens, asked.max_completion_tokens} - {None}) > 1:
            raise ApiError("this differs from max_completion_tokens; give one", "max_tokens")
        schema, calling = self._schema(asked), _calling(asked, self._conversations)
        messages, tools = _described(asked), asked.tools if calling else []
        characters = sum(message.characters for message in asked.messages)
        rendered = partial(self._conversations.text, messages, tools)
        self._check_length(characters, rendered, "messages")
        with self._encoding, in_field("messages"):
            prompt = Prompt(self._conversations.encode(messages, tools))
        top = asked.top_logprobs if asked.logprobs else None
        usual = (
            self.engine.context if top is None else self._limits.logprobs // asked.n // (top + 1)
        )
        count = self._new_tokens(prompt, next(iter(wanted), None), usual, "messages")
        request = self._request(asked, prompt, count, top)
        grammar = None
        if schema is not None or calling is not None:
            if asked.ignore_eos:
                raise ApiError("an answer with a schema or tools has to end", "ignore_eos")
            grammar = Grammar.of(self._vocabulary, schema, calling)
        choices = []
        for index, each in enumerate(_seeded(request, asked.n)):
            text, calls = self._continuation(prompt, asked), calling.reader() if calling else None
            if grammar is not None:
                each = replace(each, constraint=grammar.copy())
                text = Continuation(self._vocabulary.decode, [], self._stops(asked), {})
            job = self.engine.prepare(each)
            choices.append(Choice(index, job, prompt, text, self._vocabulary, calls))
        self._check_logprobs(choices)
        return ChatReply(asked, self.name, choices, self._vocabulary)

    def _prompt(self, given: str | list[int], asked: Completion) -> Prompt:
        has_offsets = asked.echo and asked.logprobs is not None
        if isinstance(given, str):
            self._check_length(len(given), lambda: given, "prompt")
            with self._encoding, in_field("prompt"):
                offsets = self._tokenizer.offsets(given) if has_offsets else []
                return Prompt(self._tokenizer.encode(given), given, offsets)
        self._new_tokens(Prompt(given), 0, 0, "prompt")
        with in_field("prompt"):
            tokens = check_tokens("it", given, self.engine.vocabulary)
        pieces = [self._vocabulary.pieces[token] for token in tokens]
        offsets = list(map(Offsets().add, pieces)) if has_offsets else []
        # A last character that is not whole belongs to the answer, which completes it.
        text = Utf8("replace").decode(b"".join(pieces), final=asked.max_tokens == 0)
        return Prompt(tokens, text, offsets)

    def _schema(self, asked: Chat) -> Json | None:
        sizes = {
            "response_format": len(asked.response_format.model_dump_json().encode()),
            "tools": sum(len(tool.model_dump_json().encode()) for tool in asked.tools),
        }
        if (size := sum(sizes.values())) > (most := self._limits.schema_bytes):
            message = f"the schemas have {size} bytes, and the limit is {most}"
            raise ApiError(message, max(sizes, key=sizes.__getitem__), "schema_too_large")
        return asked.response_format.definition

    def _check_length(self, characters: int, text: Callable[[], str], param: str) -> None:
        """Refuses a text that cannot fit, without the time that all its tokens would take."""
        is_over = characters > (context := self.engine.context) * self._vocabulary.longest
        if not is_over and characters > max(context, _PIECE_CHARACTERS):
            with in_field(param):
                is_over = self._overflows(text)
        if is_over:
            message = f"{characters} characters are more than the context of {context} tokens holds"
            raise ApiError(message, param, _TOO_LONG)

    def _overflows(self, text: Callable[[], str]) -> bool:
        """Counts a piece at a time, and only until the context is full. Other requests may encode
        between two pieces. A piece counts for less than its tokens, since a cut makes some.
        """
        with self._encoding:
            whole, least = text(), 0
        for start in range(0, len(whole) - _PIECE_CHARACTERS, _PIECE_CHARACTERS):
            with self._encoding:
                count = len(self._tokenizer.encode(whole[start : start + _PIECE_CHARACTERS]))
            least += max(count - self._vocabulary.longest - _ADDED_TOKENS, count // 2)
            if least > self.engine.context:
                return True
        return False

    def _new_tokens(self, prompt: Prompt, wanted: int | None, usual: int, param: str) -> int:
        """`wanted`, or else as many of `usual` as fit."""
        if not (size := len(prompt.tokens)):
            raise ApiError("the prompt has no tokens", param)
        context = self.engine.context
        # An encoder-decoder's answer has a context of its own, and opens with one token.
        room = context - (1 if self.engine.takes_source else size)
        count = max(min(usual, room), 1) if wanted is None else wanted
        if size > context or count > room:
            message = (
                f"the model's maximum context length is {context} tokens, but the prompt has "
                f"{size} and the answer is to have {count}"
            )
            raise ApiError(message, param, _TOO_LONG)
        return count

    def _request(self, asked: Generation, prompt: Prompt, count: int, top: int | None) -> Request:
        with in_field("logit_bias"):
            check_tokens("it", map(int, asked.logit_bias), self.engine.vocabulary)
        with in_field("stop_token_ids"):
            check_tokens("it", asked.stop_token_ids, self.engine.vocabulary)
        # The nucleus always has the most likely token, and with a top_p of 0 no other.
        temperature = asked.temperature if asked.top_p else 0
        top_k = asked.top_k if asked.top_k > 0 else None
        return Request(
            prompt.tokens,
            count,
            Sampling.of(temperature, top_k, asked.top_p or None, asked.min_p),
            asked.seed,
            repetition_penalty=asked.repetition_penalty,
            presence_penalty=asked.presence_penalty,
            frequency_penalty=asked.frequency_penalty,
            logit_bias={int(token): bias for token, bias in asked.logit_bias.items()},
            stop_tokens=asked.stop_token_ids,
            ignore_eos=asked.ignore_eos,
            logprobs=top,
        )

    def _stops(self, asked: Generation) -> list[str]:
        return [*asked.stop, *self.engine.stop_strings]

    def _continuation(self, prompt: Prompt, asked: Generation) -> Continuation:
        before = [] if self.engine.takes_source else prompt.tokens
        return self._tokenizer.continuation(before, self._stops(asked))

    def _check_logprobs(self, choices: list[Choice]) -> None:
        count = sum(
            (top + 1) * ((each.request.max_new_tokens or 0) + each.echo * len(each.prompt.tokens))
            for each in choices
            if (top := each.request.logprobs) is not None
        )
        if count > (most := self._limits.logprobs):
            message = f"the answer could have {count} of them, and the limit is {most}"
            raise ApiError(f"{message}; ask for fewer tokens or choices", "logprobs")


def _seeded(request: Request, count: int) -> list[Request]:
    """A request for each choice. The first is what `n=1` gives."""
    seed = request.seed
    return [
        replace(request, seed=None if seed is None else (seed + n) % SEEDS) for n in range(count)
    ]


def _described(asked: Chat) -> list[Message]:
    """The messages, with what the response format says to the model about its purpose."""
    schema, (first, *rest) = asked.response_format.json_schema, asked.messages
    if schema is None or not schema.description:
        return asked.messages
    text = f"Answer in JSON: {schema.description}"
    if first.role in ("system", "developer"):
        return [first.model_copy(update={"content": f"{first.content}\n\n{text}"}), *rest]
    return [Message(role="system", content=text), first, *rest]


def _calling(asked: Chat, conversations: Conversations) -> Calling | None:
    functions = {tool.function.name: tool.function for tool in asked.tools}
    if len(functions) < len(asked.tools):
        raise ApiError("two tools have one name", "tools")
    choice, format = asked.tool_choice, conversations.call_format
    names = functions.keys() if choice.names is None else dict.fromkeys(choice.names).keys()
    for name in names - functions.keys():
        raise ApiError(f'"{name:.128}" is not among the tools', "tool_choice")
    is_required, is_json = choice.mode == "required", asked.response_format.definition is not None
    if is_required and not names:
        raise ApiError("a call is required, but there are no tools", "tool_choice")
    if choice.mode == "none" or not names:
        return None
    if is_json and not is_required and format.tag is None:
        message = "this model's tool calls cannot be told from an answer in JSON"
        raise ApiError(f'{message}; set tool_choice to "none" or "required"', "response_format")
    return Calling(
        format,
        [functions[name] for name in names],
        is_required,
        is_single=choice.is_single or not asked.parallel_tool_calls,
        after_text=not (is_required or is_json) and format.tag is not None,
    )
