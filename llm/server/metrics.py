"""The server's figures for Prometheus. No label has a value that a client chooses."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from meshloom.llm.engine.engine import Engine

_SECONDS = [digit * 10.0**power for power in range(-3, 3) for digit in (1, 2.5, 5)]
_GAUGES = {
    "running": ("requests_running", "Sequences that are being computed."),
    "waiting": ("requests_waiting", "Sequences that wait for a slot or for pages."),
    "pages": ("kv_pages", "Pages of the KV cache."),
    "used_pages": ("kv_pages_used", "Pages that running sequences hold."),
    "cached_pages": ("kv_pages_cached", "Pages that hold a prefix for later requests."),
}
_COUNTERS = {
    "prompt_tokens": "Tokens of prompts.",
    "cached_tokens": "Tokens of prompts that came from the prefix cache.",
    "generated_tokens": "New tokens.",
    "steps": "Steps of the engine.",
    "preemptions": "Sequences that gave up their pages, to be recomputed later.",
}


class Metrics(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine, self.registry = engine, CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.responses = Counter(
            "meshloom_http_requests",
            "Requests that have ended. The status is 499 if the client left.",
            ["route", "status"],
            registry=self.registry,
        )
        self.first_token = self._seconds("time_to_first_token", "From a request's arrival.")
        self.between_tokens = self._seconds("time_between_tokens", "Within one sequence.")

    def collect(self) -> Iterator[Metric]:
        statistics = self._engine.statistics
        for field, (name, text) in _GAUGES.items():
            yield GaugeMetricFamily(f"meshloom_{name}", text, getattr(statistics, field))
        for field, text in _COUNTERS.items():
            yield CounterMetricFamily(f"meshloom_{field}", text, getattr(statistics, field))

    def _seconds(self, name: str, text: str) -> Histogram:
        return Histogram(f"meshloom_{name}_seconds", text, buckets=_SECONDS, registry=self.registry)
