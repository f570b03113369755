"""Keeping Python's garbage collector, and the finalisers that it runs, out of delicate work, and
out of work that builds large graphs: each collection looks at them, and at all of torch, to free
little.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
