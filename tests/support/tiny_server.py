"""A tiny chat model with tools, and a server for it in a thread, on a free port of loopback."""

import queue
import signal
import threading
import time
from contextlib import contextmanager
from functools import partial
from http.client import HTTPConnection
from json import dumps, loads
from urllib.parse import urlsplit

import openai
import tiny_llama
from prometheus_client.parser import text_string_to_metric_families

from meshloom.llm.server.access import Access, Address
from meshloom.llm.server.limits import Limits
from meshloom.llm.server.listening import Server
from meshloom.llm.server.served_model import ServedModel

NAME, CONTEXT, SLOTS = "team/tiny", 1024, 4
START, START_ID, CALL_ID = "<|start|>", 257, 258
TEMPLATE = """\
{% if tools %}<|start|>tools {{ tools | map(attribute='function') | list | tojson }}{{ eos_token }}\
{% endif %}\
{% for m in messages %}<|start|>{{ m.role }} {{ m.content }}\
{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}\
{{ eos_token }}{% endfor %}\
{% if add_generation_prompt %}<|start|>assistant {% endif %}"""


def tokenizer(template=TEMPLATE):
    made = tiny_llama.tokenizer()
    made.add_special_tokens({"extra_special_tokens": [START, "<call>"]})
    made.add_tokens(["</call>"])
    made.chat_template = template
    return made


def save(folder):
    """Like many models, it has more logits than its tokenizer has tokens."""
    tiny_llama.save(folder, vocab_size=264, max_position_embeddings=CONTEXT)
    tokenizer().save_pretrained(folder)
    return folder


class Endpoint:
    """A running server, from the outside."""

    def __init__(self, url, key="unused"):
        self.url, self.port = url, urlsplit(url).port
        self.client = openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=120)

    def complete(self, prompt="Hello", **fields):
        fields = {"model": NAME, "temperature": 0, "max_tokens": 8} | fields
        return self.client.completions.create(prompt=prompt, **fields)

    def chat(self, content="Hello", **fields):
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        fields = {"model": NAME, "temperature": 0, "max_tokens": 8} | fields
        return self.client.chat.completions.create(messages=messages, **fields)

    def send(self, path, body=None, **headers):
        """The open connection. Without a body, the request is a GET."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = dumps(body).encode() if isinstance(body, dict) else body
        named = {name.replace("_", "-").title(): value for name, value in headers.items()}
        method = "GET" if body is None else "POST"
        connection.request(method, path, data, {"Content-Type": "application/json"} | named)
        return connection

    def ask(self, path, body=None, **headers):
        """The status and the body, parsed if it is JSON."""
        return answer_on(self.send(path, body, **headers))

    def metrics(self):
        families = text_string_to_metric_families(self.ask("/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        return {" ".join([each.name, *each.labels.values()]): each.value for each in samples}


def answer_on(connection):
    response = connection.getresponse()
    text = response.read().decode()
    connection.close()
    is_json = response.headers["content-type"] == "application/json"
    return response.status, loads(text) if is_json else text


@contextmanager
def serving(generator, key=None, hosts=(), **limits):
    address, limits, urls = Address.of("127.0.0.1", 0), Limits(**limits), queue.SimpleQueue()
    model = ServedModel(NAME, generator.engine, generator.tokenizer, limits)
    server = Server(model, Access(address, key, hosts), limits, urls.put)
    with address.bind() as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        endpoint = Endpoint(urls.get(timeout=60), key or "unused")
        endpoint.signal = partial(server.handle_exit, signal.SIGTERM, None)
        try:
            with endpoint.client:
                yield endpoint
        finally:
            server.should_exit = True
            thread.join(60)
    assert not thread.is_alive()


def wait_until(condition):
    end = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.02)
