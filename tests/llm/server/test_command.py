"""`meshloom serve` as a process: its start, its signals, and the death of a worker."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import openai
import pytest
from tiny_server import NAME, Endpoint, answer_on

from meshloom.tools.meshloom import main

KEY = "a-key-from-the-environment"
LONG = {"max_tokens": 1000, "extra_body": {"ignore_eos": True}, "stream": True}


@pytest.fixture(scope="module")
def saved(generator, tmp_path_factory):
    generator.step.save(path := tmp_path_factory.mktemp("saved") / "program")
    return path


@contextmanager
def started(model, *flags):
    command = [sys.executable, "-P", "-m", "meshloom.tools.meshloom", "serve", str(model), *flags]
    command += ["--port", "0", "--name", NAME]
    variables = os.environ | {"MESHLOOM_API_KEY": KEY}
    with subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, text=True) as process:
        try:
            lines = []
            while not (line := process.stderr.readline()).startswith("serving "):
                assert line, "".join(lines)
                lines.append(line)
            assert line.startswith(f"serving {NAME} at http://127.0.0.1:")
            yield process, Endpoint(line.split()[-1], KEY)
        finally:
            process.kill()


def test_sigterm_lets_the_open_requests_finish(saved):
    with started(saved) as (process, server):
        assert server.ask("/v1/models")[0] == 401
        stream = server.complete(**LONG, n=6, stream_options={"include_usage": True})
        process.terminate()
        assert list(stream)[-1].usage.completion_tokens == 6000
        assert (process.wait(60), process.stderr.read()) == (0, "")


def test_a_dead_worker_fails_the_open_requests_and_ends_the_server(saved):
    with started(saved, "--session", "process") as (process, server):
        tasks = Path(f"/proc/{process.pid}/task").glob("*/children")
        (worker,) = (int(pid) for task in tasks for pid in task.read_text().split())
        assert server.complete().choices
        os.kill(worker, signal.SIGSTOP)
        whole = server.send("/v1/completions", {"prompt": "a"}, authorization=f"Bearer {KEY}")
        stream = server.complete(**LONG)
        os.kill(worker, signal.SIGKILL)
        with pytest.raises(openai.APIError, match="workers have failed"):
            list(stream)
        assert answer_on(whole)[0] in (500, 503)
        assert process.wait(60) == 1
        assert process.stderr.read().startswith("error: worker 0 died of signal 9")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--host", "0.0.0.0"], "other machines can reach --host 0.0.0.0"),
        (["--api-key", ""], "not empty"),
        (["--api-key", "two words"], "without spaces"),
        (["--allow-host", "http://box/"], "takes a name"),
    ],
    ids=["address", "empty key", "spaces", "URL"],
)
def test_unsafe_flags_are_refused_before_anything_is_bound(flags, message, capsys, monkeypatch):
    monkeypatch.delenv("MESHLOOM_API_KEY", raising=False)
    monkeypatch.setattr(socket.socket, "bind", lambda *_: pytest.fail("it was bound"))
    assert main(["serve", "no/such/model", *flags]) == 1
    assert message in capsys.readouterr().err


def test_a_port_in_use_is_refused_before_the_model_is_read(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "no/such/model", "--port", str(taken.getsockname()[1])]) == 1
    assert "Address already in use" in capsys.readouterr().err
