"""Compiling a grammar once in a process of its own, before the server does.

Even a small schema can overflow llguidance's stack, or keep it busy for minutes, and a thread
can be neither caught nor stopped then. As a program, this file imports nothing of Meshloom.
"""

import resource
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

from llguidance import LLMatcher, LLTokenizer

_SECONDS = 1
"""Of CPU time, so that a busy machine refuses no more than an idle one."""
_STACK_BYTES = 2 << 20
"""Well below what the server's threads have."""


@lru_cache(64)
def is_harmless(source: str) -> bool:
    """It may still be invalid."""
    command = [sys.executable, "-P", __file__]
    # Ctrl-C at the terminal is for the server, which lets this request finish.
    done = subprocess.run(command, input=source.encode(), capture_output=True, process_group=0)
    if done.returncode > 0:
        done.check_returncode()
    return done.returncode == 0


def _compile(source: str) -> None:
    LLMatcher(LLTokenizer("byte"), source, log_level=0).compute_bitmask()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.setitimer(signal.ITIMER_PROF, _SECONDS)
    threading.stack_size(_STACK_BYTES)
    ThreadPoolExecutor(1).submit(_compile, sys.stdin.buffer.read().decode()).result()
