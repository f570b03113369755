"""Texts and conversations as people save them."""

import json

import pytest

import meshloom as ml
from meshloom.tools.text_files import read_messages, read_text

MESSAGES = [{"role": "system", "content": "Sé\u2028"}, {"role": "user", "content": "Hi"}]
LINES = [json.dumps(message, ensure_ascii=False) for message in MESSAGES]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_any_line_end_and_mark(tmp_path, end, encoding):
    (file := tmp_path / "chat").write_bytes(end.join([*LINES, ""]).encode(encoding))
    assert read_text(str(file)) == "\n".join([*LINES, ""])
    assert read_messages(str(file)) == MESSAGES


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n".join([*LINES, "{role"]), "is not JSON: .* line 3 column 2"),
        (json.dumps({"system": "Be brief.", "messages": MESSAGES}), 'has "system", but only'),
        (json.dumps({"tools": [{}], "messages": MESSAGES}), 'has "tools", but only'),
        ("", "is no list of"),
    ],
)
def test_nothing_of_a_conversation_is_dropped(tmp_path, text, message):
    (file := tmp_path / "chat").write_text(text, "utf-8")
    with pytest.raises(ml.Error, match=message):
        read_messages(str(file))
