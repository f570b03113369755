"""Finding the values of symbols from the shapes that use them."""

from collections.abc import Iterable

from meshloom.core.sizes import Expr, Size, leaves, linear_in, substitute


def bind_symbols(pairs: Iterable[tuple[Size, Size]]) -> dict[Expr, Size]:
    """Solves `declared == actual` for each symbol that some pair determines linearly.

    The caller checks the solution against every pair: pairs may contradict each other.
    """
    values: dict[Expr, Size] = {}
    pending = sorted(pairs, key=lambda pair: isinstance(pair[0], Expr) and pair[0].atom is None)
    while True:
        known = len(values)
        for declared, actual in pending:
            unknown = [name for name in leaves(declared) if name not in values]
            if len(unknown) != 1 or unknown[0].leaf.kind != "symbol":
                continue
            parts = linear_in(declared, unknown[0])
            if parts is None or unknown[0] in leaves(*parts):
                continue
            scale, rest = (substitute(part, values) for part in parts)
            if scale != 0:
                values[unknown[0]] = (actual - rest) // scale
        if len(values) == known:
            return values
