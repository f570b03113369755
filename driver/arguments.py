"""Refusing arguments of the wrong kind, before they fail somewhere inside."""

from meshloom.core.errors import CompileError


def check_arguments(progress: object = None, **others: object) -> None:
    """Each of the `others` is checked where it is used, but an array cannot even be compared."""
    if not (progress is None or callable(progress)):
        raise CompileError(
            f"progress: expected a function of a phase's name, the steps done and the steps in "
            f"all, not {progress!r}"
        )
    for name, value in others.items():
        if getattr(value, "ndim", 0):
            raise CompileError(f"{name}: this cannot be an array or a tensor")
