"""What a language model's step is compiled for, besides the compiler's own options."""

from dataclasses import dataclass

from meshloom.llm.sampling import whole_number

MAX_SLOTS = 4096


@dataclass(frozen=True)
class StepOptions:
    """`None` leaves a size to the model, and to the memory at hand.

    context: the most tokens of one sequence.
    slots: the most sequences that run at once.
    sampling: the workers can draw samples.
    scoring: a step can give the logits of all its tokens.
    cache_tokens: the tokens that the KV cache holds, for all slots together.
    """

    context: int | None = None
    slots: int | None = None
    sampling: bool = False
    scoring: bool = False
    cache_tokens: int | None = None

    def __post_init__(self) -> None:
        if self.context is not None:
            whole_number("the context", self.context, 2)
        if self.slots is not None:
            whole_number("slots", self.slots, 1, MAX_SLOTS)
        if self.cache_tokens is not None:
            whole_number("the cache's tokens", self.cache_tokens, self.context or 2)
