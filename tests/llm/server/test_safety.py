"""Who may call, the limits, and clients that misbehave. Every server here is on loopback."""

import gc
import logging
import socket
import threading
from json import dumps

import numpy as np
import openai
import pytest
from tiny_server import CONTEXT, SLOTS, answer_on, serving, wait_until

from meshloom.core.errors import ExecutionError
from meshloom.llm.engine.jobs import Job
from meshloom.llm.server import served_model
from meshloom.llm.server.access import Access, Address
from meshloom.llm.server.errors import ApiError
from meshloom.llm.server.served_model import ServedModel

PATH, KEY = "/v1/completions", "the-right-key"
SHORT = {"prompt": "Hello", "max_tokens": 2}
LONG = {"prompt": "Hello", "max_tokens": 1000, "ignore_eos": True}


@pytest.fixture
def slowed(generator, monkeypatch):
    """Until this is set, a step takes 20 ms more, so a long request does not end by itself."""
    step, is_free = generator.engine.step, threading.Event()
    monkeypatch.setattr(generator.engine, "step", lambda: (is_free.wait(0.02), step())[1])
    return is_free


def is_empty(engine):
    return engine.is_idle and engine.statistics.used_pages == 0


def test_a_key_guards_all_but_the_health_endpoint(generator):
    with serving(generator, KEY) as server:
        assert server.complete().choices and server.ask("/health")[0] == 200
        assert server.ask("/metrics", authorization=f"bearer {KEY}")[0] == 200
        for path, body in (PATH, SHORT), ("/v1/models", None), ("/metrics", None), ("/other", None):
            assert server.ask(path, body)[0] == 401
        for wrong in ("", "Bearer", KEY, f"Basic {KEY}", f"Bearer {KEY[:-1]}", "Bearer é"):
            assert server.ask(PATH, SHORT, authorization=wrong)[0] == 401
        with pytest.raises(openai.AuthenticationError) as caught:
            server.client.with_options(api_key="a-wrong-key").models.list()
        assert caught.value.code == "invalid_api_key" and "a-wrong-key" not in str(caught.value)


def test_a_web_page_cannot_call_it(generator):
    with serving(generator, hosts=["Box.example"]) as server:
        for host in ("localhost", f"LOCALHOST.:{server.port}", "[::1]:80", "box.example:443"):
            assert server.ask(PATH, SHORT, host=host)[0] == 200
        for host in ("page.example", "localhost.page.example", "a@localhost", "192.0.2.1", ""):
            assert server.ask("/health", host=host)[1]["error"]["code"] == "forbidden_host"
        for headers in ({"origin": "null"}, {"sec_fetch_site": "cross-site"}):
            assert server.ask(PATH, SHORT, **headers)[0] == 403
        for kind in ("text/plain", "application/x-www-form-urlencoded"):
            assert server.ask(PATH, SHORT, content_type=kind)[0] == 415
        connection = server.send("/health")
        connection.getresponse().read()
        connection.request("OPTIONS", PATH, headers={"Origin": "https://page.example"})
        preflight = connection.getresponse()
        assert preflight.status == 403 and "access-control" not in str(preflight.headers).lower()
        connection.close()


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "0"])
def test_an_address_beyond_loopback_needs_a_key_or_a_waiver(host):
    """Nothing is bound."""
    with pytest.raises(ExecutionError, match="--no-api-key"):
        Access(address := Address.of(host, 0))
    for access in (Access(address, KEY), Access(address, needs_no_key=True)):
        access.check_caller({"host": "192.0.2.7:8000"})
        with pytest.raises(ApiError, match="--allow-host"):
            access.check_caller({"host": "page.example:8000"})


def test_a_large_or_slow_body_is_refused_without_waiting_for_it(generator):
    with serving(generator, body_bytes=1000, stall_seconds=2) as server:
        assert server.ask(PATH, b"", content_length=str(10**12))[0] == 413
        assert server.ask(PATH, iter([b" " * 600] * 2))[0] == 413
        assert server.ask(PATH, b"{", content_length="2")[0] == 408
        assert server.ask(PATH, dumps(SHORT).encode().ljust(1000))[0] == 200


def test_a_connection_that_sends_no_whole_request_is_closed(generator):
    whole = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
    with serving(generator, stall_seconds=2) as server:
        address = "127.0.0.1", server.port
        silent, halting, later = (socket.create_connection(address, 60) for _ in range(3))
        later.sendall(whole)
        answer = b""
        while not answer.endswith(b"}"):
            answer += later.recv(1000)
        for connection in halting, later:
            connection.sendall(whole[:20])
        for connection in silent, halting, later:
            with connection:
                assert connection.recv(1) == b""


def test_connections_beyond_the_limit_are_refused_until_one_closes(generator):
    with serving(generator, queue=0, spare_connections=1) as server:
        held = [server.send("/health") for _ in range(SLOTS + 1)]
        assert all(connection.getresponse().read() == b'{"status":"ok"}' for connection in held)
        with socket.create_connection(("127.0.0.1", server.port), 60) as extra:
            answer = b"".join(iter(lambda: extra.recv(1000), b""))
        assert answer.startswith(b"HTTP/1.1 503") and b"too_many_connections" in answer
        for connection in held:
            connection.sock.shutdown(socket.SHUT_WR)
            assert connection.sock.recv(1) == b""
            connection.close()
        assert server.complete().choices


def test_an_overlong_prompt_is_refused_without_encoding_all_of_it(generator, monkeypatch):
    monkeypatch.setattr(served_model, "_PIECE_CHARACTERS", 400)
    encode, sizes = generator.tokenizer.encode, []
    with serving(generator) as server:
        monkeypatch.setattr(
            generator.tokenizer, "encode", lambda x: sizes.append(len(x)) or encode(x)
        )
        for ask in server.complete, server.chat:
            sizes.clear()
            with pytest.raises(openai.BadRequestError, match="more than the context"):
                ask("a" * 5 * CONTEXT)
            assert sizes == [400] * 3
        # The pieces cut these tokens apart, and yet the prompt fits.
        fitting = server.complete("</call>" * (CONTEXT - 1), max_tokens=1)
        assert fitting.usage.total_tokens == CONTEXT


def test_the_default_length_of_a_chat_keeps_to_the_limit_on_logprobs(generator):
    with serving(generator, logprobs=30) as server:
        fields = {"logprobs": True, "top_logprobs": 2, "n": 2, "extra_body": {"ignore_eos": True}}
        assert server.chat(**fields, max_tokens=None).usage.completion_tokens == 10


def test_a_full_queue_refuses_at_once_and_harms_nobody(generator, slowed):
    with serving(generator, queue=2) as server:
        assert server.ask(PATH, SHORT | {"n": SLOTS + 3})[0] == 400
        waiting = server.send(PATH, LONG | {"n": SLOTS + 2, "max_tokens": 300})
        wait_until(lambda: generator.engine.statistics.running == SLOTS)
        wait_until(lambda: server.metrics()["meshloom_requests_waiting"] == 2)
        with pytest.raises(openai.RateLimitError) as caught:
            server.complete(stream=True)
        assert caught.value.response.headers["retry-after"] == "1"
        slowed.set()
        assert answer_on(waiting)[1]["usage"]["completion_tokens"] == (SLOTS + 2) * 300
        assert server.complete().choices


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_pages(generator, slowed, stream):
    engine, before = generator.engine, generator.engine.statistics.generated_tokens
    with serving(generator) as server:
        connection = server.send(PATH, LONG | {"n": SLOTS + 1, "stream": stream})
        wait_until(lambda: engine.statistics.generated_tokens > before)
        assert server.metrics()["meshloom_kv_pages_used"] > 0
        connection.close()
        wait_until(lambda: is_empty(engine))
        assert engine.statistics.generated_tokens - before < 1000
        assert server.metrics()[f"meshloom_http_requests_total {PATH} 499"] == 1


def test_a_client_that_stops_reading_is_dropped_and_delays_nobody(generator):
    """Its answer is more than the sockets' buffers hold."""
    body = dumps(LONG | {"n": 2, "logprobs": 20, "stream": True})
    head = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    with serving(generator, stall_seconds=2) as server, socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        stalled.connect(("127.0.0.1", server.port))
        stalled.sendall(f"POST {PATH} HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        assert stalled.recv(12) == b"HTTP/1.1 200"
        assert server.complete().choices
        wait_until(lambda: is_empty(generator.engine))
        wait_until(lambda: f"meshloom_http_requests_total {PATH} 499" in server.metrics())


def test_one_requests_failure_is_its_own(generator, slowed, monkeypatch):
    accept = Job.accept

    def failing(job, token, logits):
        return accept(job, -1 if job.request.seed == 13 and job.made else token, logits)

    monkeypatch.setattr(Job, "accept", failing)
    with serving(generator) as server:
        other = server.send(PATH, LONG | {"max_tokens": 200})
        with pytest.raises(openai.InternalServerError, match="not finite"):
            server.complete(seed=13)
        with pytest.raises(openai.APIError, match="not finite"):
            list(server.complete(seed=13, stream=True))
        slowed.set()
        assert answer_on(other)[1]["usage"]["completion_tokens"] == 200


def test_a_second_signal_fails_the_open_requests(generator, slowed):
    with serving(generator) as server:
        waiting = server.send(PATH, LONG)
        wait_until(lambda: generator.engine.statistics.running)
        server.signal()
        server.signal()
        assert answer_on(waiting)[0] == 503
    assert is_empty(generator.engine)


def test_prompts_and_keys_stay_out_of_the_log(generator, monkeypatch, caplog, capfd):
    def faulty(_, asked):
        raise KeyError(asked.prompt)

    caplog.set_level(logging.DEBUG)
    secret, headers = "a-private-prompt", {"authorization": f"Bearer {KEY}"}
    with serving(generator, KEY) as server:
        assert server.ask(f"{PATH}?key={KEY}", {"prompt": secret}, **headers)[0] == 200
        assert server.ask(PATH, {"prompt": secret, "n": secret}, **headers)[0] == 400
        assert server.ask(f"/{secret}", authorization=f"Bearer {KEY}2")[0] == 401
        monkeypatch.setattr(ServedModel, "prepare", faulty)
        status, body = server.ask(PATH, {"prompt": secret}, **headers)
    assert (status, body["error"]["type"]) == (500, "server_error")
    log = caplog.text + "".join(capfd.readouterr())
    assert "KeyError" in log and secret not in log and KEY not in log


def test_requests_leave_no_memory_behind(generator):
    """The benchmark's row `serve/memory` sends 10,000."""
    schema = {"type": "json_object"}

    def held_after(rounds):
        for n in range(rounds):
            prompt = np.random.default_rng().integers(256, size=40).tolist()
            chat = {"messages": [{"role": "user", "content": str(prompt[:4])}], "max_tokens": 2}
            assert server.ask(PATH, SHORT | {"prompt": prompt, "stream": bool(n % 2)})[0] == 200
            assert server.ask("/v1/chat/completions", chat | {"response_format": schema})[0] == 200
            assert server.ask(PATH, {"prompt": prompt, "n": 0})[0] == 400
        wait_until(lambda: is_empty(generator.engine))
        gc.collect()
        return sum(str(type(each).__module__).startswith(kept) for each in gc.get_objects())

    kept = "meshloom.llm.server", "meshloom.llm.engine.jobs", "meshloom.llm.engine.requests"
    with serving(generator) as server:
        before = held_after(2)
        # The last request may still be winding down. A leak would leave an object in each round.
        assert held_after(30) - before < 30
