"""The `meshloom` command."""

import contextlib
import io
import json
import math
import os
import subprocess
import sys

import pytest
import tiny_llama
import torch
import transformers

from meshloom.runtime.session.session import ProgramSession
from meshloom.tools.meshloom import main

# This lists on standard error each module that the command imports.
TRACED = [sys.executable, "-X", "importtime", "-m", "meshloom.tools.meshloom"]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_llama.save(tmp_path_factory.mktemp("llama"))


def arguments(model, *flags):
    return ["generate", str(model), "--prompt", "Hello", "--target", "cpu", *flags]


def expected(folder, prompt, count):
    tokenizer = tiny_llama.tokenizer()
    tokens, _ = tiny_llama.reference(folder, tokenizer.encode(prompt), count)
    return tokens, tokenizer.decode(tokens, skip_special_tokens=True)


def test_only_the_continuation_goes_to_standard_output(llama, capsys):
    assert main(arguments(llama, "--context", "12")) == 0
    out, err = capsys.readouterr()
    assert out == expected(llama, "Hello", 8)[1] + "\n"
    assert "importing...\n" in err and "8 tokens, " in err and "\x1b" not in err


def test_more_tokens_than_fit_the_context_are_an_error(llama, capsys):
    assert main(arguments(llama, "--max-new-tokens", "20", "--context", "12")) == 1
    err = capsys.readouterr().err
    assert "error: stopped after 8 of 20 new tokens: the context of 12 is full" in err
    assert main(arguments(llama, "--max-new-tokens", "20", "--context", "12", "--json")) == 1
    out, err = capsys.readouterr()
    result = json.loads(out)
    assert (result["tokens"], result["text"]) == expected(llama, "Hello", 8)
    assert result["finish"] == "context" and "the context of 12 is full" in err


def test_json(llama, capsys):
    assert (
        main(arguments(llama, "--max-new-tokens", "6", "--chat", "--mesh", "tp=2", "--json")) == 0
    )
    result = json.loads(capsys.readouterr().out)
    assert (result["tokens"], result["text"]) == expected(llama, "[user]Hello[assistant]", 6)
    assert result["tokens_per_second"] > 0 and result["compile_seconds"] > 0
    assert len(result["weight_bytes"]) == 2


def test_a_conversation_comes_from_flags_a_file_or_standard_input(
    llama, capsys, monkeypatch, tmp_path
):
    monkeypatch.setenv("MESHLOOM_CACHE_DIR", str(tmp_path))
    said = [{"role": "system", "content": "Sé"}, {"role": "user", "content": "Hi"}]
    (listed := tmp_path / "a.json").write_text(json.dumps(said, ensure_ascii=False), "utf-16")
    (lines := tmp_path / "a.jsonl").write_text("\r\n".join(map(json.dumps, said)), "utf-8-sig")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Hi\r\n")))
    wanted = expected(llama, "[system]Sé[user]Hi[assistant]", 3)[0]
    ways = ["--system", "Sé"], ["--messages", str(listed)], ["--messages", str(lines)]
    for count, flags in enumerate(ways, 1):
        common = "--target", "cpu", "--logprobs", "--max-new-tokens", str(count)
        assert main(["generate", str(llama), *common, *flags]) == 0
        out, err = capsys.readouterr()
        result = json.loads(out)
        assert result["tokens"] == wanted[:count] and ("importing" in err) == (count == 1)
        assert len(result["logprobs"]) == count
        assert len(result["prompt_logprobs"]) == result["prompt_tokens"] - 1


def test_perplexity_scores_each_token_once(llama, capsys, tmp_path):
    (file := tmp_path / "text.txt").write_text(text := "A text of three parts.")
    assert main(["perplexity", str(llama), str(file), "--context", "9", "--json"]) == 0
    model = transformers.AutoModelForCausalLM.from_pretrained(llama)
    parts = (torch.tensor([tiny_llama.tokenizer().encode(text[n : n + 9])]) for n in (0, 8, 16))
    loss = sum(model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in parts) / 21
    wanted = {"perplexity": math.exp(loss), "loss": loss, "tokens": 21}
    assert json.loads(capsys.readouterr().out) == pytest.approx(wanted, rel=1e-4)


def test_a_batch_is_printed_in_order(llama, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("MESHLOOM_CACHE_DIR", str(tmp_path))
    first, second = expected(llama, "Hello", 5)[0], expected(llama, "é", 5)[0]
    flags = "--prompt", "é", "--max-new-tokens", "5", "--stop-token", str(second[1])
    texts = [tiny_llama.tokenizer().decode(tokens) for tokens in (first, second[:2])]
    assert main(arguments(llama, *flags)) == 0
    assert capsys.readouterr().out == f"{texts[0]}\n{texts[1]}\n"
    assert main(arguments(llama, *flags, "--json")) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["tokens"], result["text"]) == ([first, second[:2]], texts)
    assert (result["prompt_tokens"], result["finish"]) == ([5, 2], ["length", "stop"])


def test_a_memory_limit_has_the_compiler_plan(llama, capsys):
    flags = "--max-new-tokens", "4", "--mesh", "tp=2", "--shard", "auto", "--memory-limit", "1GB"
    for target in ("cpu", "numpy"):
        assert main(arguments(llama, *flags, "--json", "--target", target)) == 0
        out, err = capsys.readouterr()
        assert json.loads(out)["tokens"] == expected(llama, "Hello", 4)[0]
    # The plan for native code follows this machine's rates, and NumPy's follows fixed ones.
    assert "warning: nothing is sharded" in err
    assert main(arguments(llama, "--mesh", "tp=2", "--memory-limit", "1KiB")) == 1
    assert "over the memory limit of 1,024 bytes" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--shard", "best"], "--shard: invalid choice"),
        (["--memory-limit", "much"], 'text such as "24GiB"'),
        (["--mesh", "tp"], "mesh: cannot read"),
        (["--mesh", "tp=0"], "must be 1 or more"),
        (["--mesh", "dp=2"], "one tensor-parallel axis"),
        (["--precision", "int8"], "--precision: invalid choice"),
        (["--max-new-tokens", "0"], "must be 1 or more"),
        (["--context", "many"], "--context: invalid"),
        (["--prompt", ""], "the prompt is empty"),
        (["--top-p", "1.5"], "top-p must be a number above 0"),
        (["--help"], "usage: meshloom generate"),
    ],
)
def test_flags_are_answered_before_any_heavy_import(flags, message):
    command = [*TRACED, *arguments("absent", *flags)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert message in result.stdout + result.stderr and "Traceback" not in result.stderr
    assert (result.returncode == 0) == (flags == ["--help"])
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "argparse" in imported and not imported & {"numpy", "torch", "xdsl", "transformers"}


def test_version(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out.startswith("meshloom 0.")


@pytest.mark.parametrize(
    ("folder", "flags", "message"),
    [
        ("absent", [], "there is no folder"),
        (".", ["--context", "4"], "the prompt has 5 tokens, but the context holds 4"),
        (".", ["--prompt", "a" * 129], "the context holds 128"),
        (".", ["--prompt", "\udcff"], "cannot tokenise the prompt"),
    ],
)
def test_an_error_is_one_line(llama, capsys, folder, flags, message):
    assert main(arguments(llama / folder, *flags)) == 1
    out, err = capsys.readouterr()
    assert not out and err.startswith("error: ") and message in err and err.count("\n") == 1


def test_an_interrupt(llama, capsys, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(ProgramSession, "repeat", interrupt)
    assert main(arguments(llama)) == 130
    assert capsys.readouterr().err.endswith("interrupted\n")


def test_a_closed_pipe(llama, capsys):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe, contextlib.redirect_stdout(pipe):
        assert main(arguments(llama)) == 141
    assert "error" not in capsys.readouterr().err.lower()
