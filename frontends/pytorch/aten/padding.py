"""Padding."""

from collections.abc import Sequence

from meshloom.core.sizes import Size
from meshloom.frontends.composites.padding import padded
from meshloom.frontends.graph import Value
from meshloom.frontends.pytorch.table import Call, rule


@rule("pad", "constant_pad_nd")
def pad_last(
    call: Call, x: Value, pad: Sequence[Size], value: float | None = None, mode: str = "constant"
) -> Value:
    """`pad` starts with the last dimension's widths."""
    widths = zip(pad[::2], pad[1::2], strict=True)
    margins = dict(zip(reversed(range(x.rank)), widths, strict=False))
    return padded(call.typed(x), margins, mode, 0 if value is None else value)


def _mode(mode: str, stem: str) -> None:
    @rule(*(f"{stem}_pad{rank}d" for rank in (1, 2, 3)))
    def convert(call: Call, x: Value, padding: Sequence[Size]) -> Value:
        return pad_last(call, x, padding, mode=mode)


_mode("reflect", "reflection")
_mode("replicate", "replication")
