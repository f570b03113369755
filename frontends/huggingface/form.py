"""What a model's own code asks of the step that runs it. It imports no framework."""

from dataclasses import dataclass

PAGE_SIZE = 16
"""The tokens in a page of the KV cache."""

_TILE = 16
_WIDEST_CHUNK = 512


@dataclass(frozen=True)
class Form:
    """The default is a step of fixed shapes, for any number of rows and of tokens."""

    growing: bool = False
    """The model takes the number of earlier tokens for a size. So a step has one row, and its
    keys are exactly those so far.
    """

    stepwise: bool = False
    """A step has one token in a row, as where a layer updates a state by code of its own."""

    window: int | None = None
    """The narrowest window through which a layer attends."""

    rescaled_after: int | None = None
    """In a longer sequence than this, the rotary frequencies depend on its length."""

    restarts: bool = False
    """Those frequencies then hold for the earlier tokens too, whose keys must be made again."""

    source: tuple[int, ...] | None = None
    """The shape of what an encoder takes: that of a recording's features, or empty for tokens."""

    least_span: int | None = None
    """A step computes on all the cache that it is given before it attends, as latent attention
    does. So it is given only a span as long as its sequences need, of at least so many tokens.
    """

    def chunk(self, context: int) -> int | None:
        """The most tokens that a step may have in a row, if fewer than the context."""
        if self.stepwise:
            return 1
        return self._slack if self.capacity(self.window, context) < context else None

    def capacity(self, window: int | None, context: int) -> int:
        """The tokens that a layer holds. A chunk must not overwrite what its first token sees."""
        if window is None:
            return context
        return min(context, -(-(window + self._slack) // _TILE) * _TILE)

    def least_pages(self, context: int) -> int:
        """The narrowest page table of a step, or 0 if it always has a whole context's."""
        is_shorter = self.least_span is not None and self.least_span < context
        return (self.least_span or 0) // PAGE_SIZE if is_shorter else 0

    def rescales(self, context: int) -> bool:
        return self.rescaled_after is not None and context > self.rescaled_after

    @property
    def _slack(self) -> int:
        return min(max(self.window or 0, _TILE), _WIDEST_CHUNK)
