"""What is learnt from each kind of chat template, and how calls in its format are read."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest
import tiny_llama
import tiny_server
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from meshloom.frontends.huggingface import Tokenizer
from meshloom.frontends.huggingface.chat import ChatTemplate
from meshloom.llm.server.conversations import Conversations
from meshloom.llm.server.errors import ApiError
from meshloom.llm.server.grammars import Calling, Grammar
from meshloom.llm.server.protocol import Chat, Function
from meshloom.llm.server.tool_calls import HERMES, CallFormat, CallReader
from meshloom.llm.server.vocabulary import Vocabulary


def template(calls="", tools="{{ tools | tojson if tools }}", check=""):
    turn = "[{{ m.role }}]" + check + "{{ m.content }}{% if m.tool_calls %}" + calls
    return (
        tools + "{% for m in messages %}" + turn + "{% endif %}<|end|>\n{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{% endif %}"
    )


def each_call(body):
    return "{% for c in m.tool_calls %}{% set f = c.function %}" + body + "{% endfor %}"


ONE_ONLY = "{{ raise_exception('one call only') if m.tool_calls[1:] }}"
OWN_FORMATS = {
    "tags": (
        each_call("{{ '\n<tool_call>\n' + f | tojson + '\n</tool_call>' }}"),
        HERMES,
    ),
    "bare": (
        ONE_ONLY + each_call('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'),
        CallFormat('{"name": "', '", "parameters": ', None, "}"),
    ),
    "list": (
        "[CALLS] {{ m.tool_calls | map(attribute='function') | list | tojson }}",
        CallFormat('[CALLS] [{"name": "', '", "arguments": ', '}, {"name": "', "}]"),
    ),
    "special": (
        each_call("<call>{{ f.name }}{{ f.arguments | tojson }}"),
        CallFormat("<call>", "", "<call>", ""),
    ),
}
XML = each_call("<f={{ f.name }}>{% for k, v in f.arguments | items %}<{{ k }}>{{ v }}{% endfor %}")
NO_SYSTEM = "{{ raise_exception('no system role') if m.role == 'system' }}"
CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
HISTORY = [
    {"role": "system", "content": "Rule"},
    {"role": "user", "content": "Ask", "name": "Ann"},
    {"role": "assistant", "tool_calls": [CALL, CALL | {"id": "b"}]},
    {"role": "tool", "tool_call_id": "a", "content": "One"},
    {"role": "tool", "tool_call_id": "b", "content": "Two"},
]


def conversations(source):
    return Conversations(ChatTemplate(tiny_server.tokenizer(source)), [tiny_llama.END])


def prompt(source, messages, tools=()):
    asked = Chat.model_validate({"messages": messages, "tools": list(tools)})
    tokens = conversations(source).encode(asked.messages, asked.tools)
    return tiny_server.tokenizer().decode(tokens)


@pytest.mark.parametrize("kind", OWN_FORMATS)
def test_the_format_of_calls_is_learnt_from_the_template(kind):
    calls, format = OWN_FORMATS[kind]
    assert conversations(template(calls)).call_format == format


@pytest.mark.parametrize("source", [template(tools=""), template(XML)], ids=["no tools", "XML"])
def test_what_the_template_cannot_show_is_written_into_the_messages(source):
    text = prompt(source, HISTORY, [{"type": "function", "function": {"name": "f"}}])
    system, user, calls, results, _ = text.split("<|end|>\n")
    assert system.startswith('[system]Rule\n\nYou can call these tools:\n<tools>\n{"name": "f"}\n')
    assert user == "[user]Ann: Ask"
    call = '<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>'
    assert calls == f"[assistant]{call}\n{call}"
    one, two = (f"<tool_response>\n{each}\n</tool_response>" for each in ("One", "Two"))
    assert results == f"[user]{one}\n\n{two}"


def test_a_system_message_joins_the_users_if_the_template_has_no_such_role():
    source = template(tools="", check=NO_SYSTEM + "{{ m.name + '>' if m.name }}")
    assert prompt(source, HISTORY[:2]) == "[user]Ann>Rule\n\nAsk<|end|>\n[assistant]"


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    tiny_server.tokenizer().save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    return Tokenizer(folder)


def read(reader, text, seed):
    """Feeds it in random pieces."""
    cuts = sorted(random.Random(seed).sample(range(len(text) + 1), len(text) // 3))
    content, calls = "", []
    for start, end in zip([0, *cuts], [*cuts, None], strict=True):
        more, parts = reader.add(text[start:end], is_last=end is None)
        content += more
        for part in parts:
            calls += [[part.name, ""]] * (part.name is not None)
            calls[part.index][1] += part.arguments
    return content, [(name, json.loads(arguments)) for name, arguments in calls]


def accepts(grammar, tokens):
    for token in (*tokens, tiny_llama.END_ID):
        if not grammar.allowed()[token]:
            return False
        grammar.accept(token)
    return True


@pytest.mark.parametrize("kind", OWN_FORMATS)
def test_the_grammar_and_the_reader_agree_on_each_format(tokenizer, kind):
    format = OWN_FORMATS[kind][1]
    calls = [("f", {"x": '\\"}{'}), ("f.g", {})][: 2 if format.between else 1]
    functions = [Function(name="f", parameters={"properties": {"x": {}}}), Function(name="f.g")]
    calling = Calling(format, functions, False, False, after_text=format.tag is not None)
    vocabulary = Vocabulary(tokenizer, 264, [tiny_llama.END_ID], format.write(calls))
    before, text = "So <b> " if format.tag else "", format.write(calls)

    def allows(text, **changes):
        grammar = Grammar.of(vocabulary, None, replace(calling, **changes))
        return accepts(grammar, tokenizer.encode(text))

    assert allows(before + text) and allows(text, is_required=True)
    assert not any(allows(format.write([call])) for call in [("g", {}), ("f", {"y": 1})])
    assert not allows(format.opening + "f") and not allows("No", is_required=True)
    for seed in range(20):
        assert read(calling.reader(), before + text, seed) == (before.rstrip(), calls)
    for plain in ("No call ", format.opening[:3], "" if format.tag else f"Like {text}"):
        assert allows(plain) and read(calling.reader(), plain, 0) == (plain, [])


def test_text_after_a_call_ends_the_answer_and_does_not_become_another_call(tokenizer):
    calling, call = (
        Calling(HERMES, [Function(name="f")], True, False, False),
        HERMES.write([("f", {})]),
    )
    vocabulary = Vocabulary(tokenizer, 264, [tiny_llama.END_ID])
    for after, count, is_over in [
        ("\n<tool", 1, False),
        ("\n<b>", 1, True),
        (f"\n\n{call}", 2, False),
    ]:
        assert accepts(Grammar.of(vocabulary, None, calling), tokenizer.encode(call + after))
        reader = calling.reader()
        assert (read(reader, call + after, 0), reader.is_over) == (
            ("", [("f", {})] * count),
            is_over,
        )
    assert not accepts(
        Grammar.of(vocabulary, None, calling), tokenizer.encode(f"{call}<tool_call>?")
    )


def test_a_call_that_is_cut_off_is_not_whole():
    reader = CallReader(HERMES, after_text=True)
    _, (part,) = reader.add(HERMES.opening + "f" + HERMES.middle + '{"x": {}', is_last=True)
    assert (part.name, part.arguments, reader.has_whole_calls) == ("f", '{"x": {}', False)


def test_sentencepieces_spaces_and_bytes_are_matched_as_they_decode(tmp_path):
    pieces = ["</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", '"', "a", "▁a"]
    ids = {piece: n for n, piece in enumerate(pieces)}
    backend = Backend(models.BPE(ids, [("▁", "a")], byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(tmp_path)
    vocabulary = Vocabulary(Tokenizer(tmp_path), len(pieces), [0])
    grammar, made = Grammar.of(vocabulary, {"const": "é a"}, None), []
    while made[-1:] != [0]:
        made.append(int(np.flatnonzero(grammar.allowed())[-1]))
        grammar.accept(made[-1])
    assert vocabulary.decode(made) == '"é a"' and ids["▁a"] in made
    euros = [ids[f"<0x{byte:02X}>"] for byte in "€€€".encode()]
    assert list(Tokenizer(tmp_path).stream(euros[:5], euros[5:])) == ["€", "€"]


def test_a_tokenizer_of_whole_words_names_its_tokens_but_takes_no_schema(tmp_path):
    backend = Backend(models.WordLevel({"</s>": 0, "▁word": 1}, "</s>"))
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(tmp_path)
    vocabulary = Vocabulary(Tokenizer(tmp_path), 3, [0])
    assert list(map(vocabulary.name, range(3))) == ["</s>", " word", ""]
    with pytest.raises(ApiError, match="byte-level"):
        Grammar.of(vocabulary, {}, None)
