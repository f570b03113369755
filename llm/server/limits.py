"""How much a request may ask for. The guide states each of these."""

from dataclasses import dataclass

MAX_CHOICES = 128
"""In one request: its prompts times `n`."""
MAX_TOP_LOGPROBS = 20
MAX_STOPS = 32
MAX_STOP_LENGTH = 256
MAX_LISTED_TOKENS = 1024
"""In `logit_bias`, and in `stop_token_ids`."""
MAX_MESSAGES = 4096
MAX_TOOLS = 128


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 4 << 20
    schema_bytes: int = 128 << 10
    """The JSON of a request's tools and response format together."""
    logprobs: int = 1 << 20
    """The most numbers that an answer could hold."""
    queue: int = 256
    """Sequences that are open beyond the engine's slots."""
    spare_connections: int = 512
    """Connections that are open beyond one for each slot and each place in the queue."""
    stall_seconds: float = 30
    """For a client to send its request, or to take any of an answer that is waiting for it."""
