"""`load`. It imports no compiler."""

from collections.abc import Sequence
from os import PathLike

from meshloom.driver.arguments import check_arguments
from meshloom.driver.options import Progress
from meshloom.driver.session_choice import choose_session
from meshloom.inspection.program import Program, start
from meshloom.runtime.saved.compiled import read_program
from meshloom.runtime.session.options import SessionChoice
from meshloom.runtime.session.program import folder_at
from meshloom.runtime.session.session import Session


def load(
    path: str | PathLike[str],
    *,
    session: SessionChoice | Session = None,
    devices: Sequence[int] | None = None,
    timeout: float | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Program:
    """Loads what `Program.save` or `meshloom compile` wrote. It holds code: load only what you
    trust. The other arguments are `compile`'s.
    """
    check_arguments(progress, session=session)
    chosen = choose_session(session, devices, timeout, threads)
    return start(*read_program(folder_at(path)), chosen, progress)
