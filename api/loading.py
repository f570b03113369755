"""`load`. It imports no compiler, unless a training run is to change its mesh."""

from collections.abc import Sequence
from os import PathLike
from typing import Any

from meshloom.core.errors import ModelError
from meshloom.core.mesh import Mesh
from meshloom.core.targets import TargetName
from meshloom.driver.arguments import check_arguments
from meshloom.driver.options import CompileOptions, Progress, Shard
from meshloom.driver.session_choice import choose_session
from meshloom.inspection.program import start
from meshloom.runtime.saved.compiled import is_training_run, read_program
from meshloom.runtime.session.options import SessionChoice
from meshloom.runtime.session.program import folder_at
from meshloom.runtime.session.session import Session
from meshloom.training.resuming import resume


def load(
    path: str | PathLike[str],
    *,
    session: SessionChoice | Session = None,
    devices: Sequence[int] | None = None,
    timeout: float | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
    optimizer: Any = None,
    mesh: Mesh | None = None,
    shard: Shard | None = None,
    target: TargetName | None = None,
    memory_limit: int | str | None = None,
) -> Any:
    """Gives the `Program` that `Program.save` or `meshloom compile` wrote, or the `Trainer` that
    `Trainer.save` wrote. The folder holds code: load only what you trust.

    optimizer: for a trainer, one whose rates it follows, in place of the saved rates.
    mesh, shard, target, memory_limit: for a trainer, others than it was saved with. By default
        each placement stays with the mesh axis of its name.

    The other arguments are `compile`'s.
    """
    check_arguments(progress, session=session)
    folder, chosen = folder_at(path), choose_session(session, devices, timeout, threads)
    changes: dict[str, Any] = {
        "mesh": mesh,
        "shard": shard,
        "target": target,
        "memory_limit": memory_limit,
    }
    if is_training_run(folder):
        return resume(folder, CompileOptions(**changes, session=chosen), optimizer, progress)
    for name, value in (changes | {"optimizer": optimizer}).items():
        if value is not None:
            raise ModelError(f"{name}: {folder} is a program, and only a training run takes this")
    return start(*read_program(folder), chosen, progress)
