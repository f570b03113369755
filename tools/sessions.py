"""Running a command in the session that its flags ask for."""

import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout

from meshloom.core.errors import Error


@contextmanager
def in_session(flags: argparse.Namespace) -> Iterator[None]:
    """Makes one value of `flags.session`, and keeps all ranks quiet but the first.

    Each rank does report its error: it may be its own, and torchrun stops the rest at once.
    """
    if "session" not in flags:
        yield
        return
    from meshloom.runtime.job import place_in_job
    from meshloom.runtime.session.options import SessionOptions

    flags.session = SessionOptions.of(
        flags.session, flags.devices, flags.timeout, threads=flags.threads
    )
    flags.rank = place_in_job().rank if flags.session.kind == "torchrun" else 0
    if flags.rank == 0:
        yield
        return
    try:
        with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):
            yield
    except Error as error:
        raise Error(f"rank {flags.rank}: {error}") from None
