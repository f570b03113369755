"""Noticing that a model reads what lies outside it: random numbers, and the clock."""

import datetime
import os
import random
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import numpy as np

from meshloom.frontends.pytorch.effects.holders import is_library
from meshloom.frontends.pytorch.effects.reachable import Reachable

_CLOCKS = [
    f"{name}{unit}" for name in ("time", "monotonic", "perf_counter") for unit in ("", "_ns")
]
_TIME, _ENTROPY = "the time", "the operating system's randomness"
_UNWATCHED = {
    _TIME: (datetime, datetime.datetime, datetime.date, *(getattr(time, n) for n in _CLOCKS)),
    _ENTROPY: (os.urandom,),
}
"""`datetime` cannot be patched, and `from time import time` keeps the function from before."""

_DRAWERS = "random", "secrets", "uuid", "numpy.random", "contextlib", __name__


@dataclass
class Readings:
    """`randomness` names a source that was drawn from, and `changing` what may have been read."""

    changing: list[str]
    randomness: str | None = None


@contextmanager
def watching_outside(model: Reachable) -> Iterator[Readings]:
    """What it gives is complete on leaving, when the global generators are as they were."""
    readings = Readings(
        [name for name, ways in _UNWATCHED.items() if any(map(model.includes, ways))]
    )
    thread = threading.get_ident()
    shared = Reachable(
        {"random": random._inst, "numpy.random": np.random.mtrand.get_bit_generator()}
    )

    def noticing(owner: object, name: str, notice: Callable[..., None]) -> Any:
        function = getattr(owner, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == thread and _is_asked_by_model():
                notice(*args, **kwargs)
            return function(*args, **kwargs)

        return patch.object(owner, name, call)

    def entropy(*_: object) -> None:
        readings.randomness = "the operating system"

    def seeding(generator: object, a: object = None, *_: object, **__: object) -> None:
        if a is None:
            entropy()

    def clock() -> None:
        readings.changing.append(_TIME)

    with ExitStack() as undo:
        undo.callback(shared.restore)
        undo.enter_context(noticing(os, "urandom", entropy))
        undo.enter_context(noticing(random, "_urandom", entropy))
        undo.enter_context(noticing(random.Random, "seed", seeding))
        for name in _CLOCKS:
            undo.enter_context(noticing(time, name, clock))
        yield readings
        readings.randomness = next(iter(shared.drawn_from()), readings.randomness)


def _is_asked_by_model() -> bool:
    frame: Any = sys._getframe()
    while (name := frame.f_globals.get("__name__", "")).startswith(_DRAWERS):
        frame = frame.f_back
    return not is_library(name)
