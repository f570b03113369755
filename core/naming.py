"""Distinct identifiers from names that may repeat or hold any text."""

import keyword
import re
from collections.abc import Iterable


class Namer:
    """Hands out ASCII identifiers, each once, as close to the wanted name as it can."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = {*keyword.kwlist, *taken}
        self._counts: dict[str, int] = {}

    def __call__(self, wanted: str) -> str:
        stem = re.sub(r"\W+", "_", wanted, flags=re.ASCII).strip("_")
        name = stem = stem if stem.isidentifier() else f"v{stem}"
        while name in self._taken:
            self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name
