"""Sessions of workers, which run programs, functions and collectives. Imports no compiler code.

Names are imported on first use, so that a command can check its flags without NumPy.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from meshloom.runtime.collectives import backends, register_backend
    from meshloom.runtime.collectives.backend import Backend, Exchange, Membership
    from meshloom.runtime.session.functions import current_worker, register_function
    from meshloom.runtime.session.references import Reference
    from meshloom.runtime.session.session import Session

__all__ = [
    "Backend",
    "Exchange",
    "Membership",
    "Reference",
    "Session",
    "backends",
    "current_worker",
    "register_backend",
    "register_function",
]

_LAZY = {
    "Backend": "collectives.backend",
    "Exchange": "collectives.backend",
    "Membership": "collectives.backend",
    "Reference": "session.references",
    "Session": "session.session",
    "backends": "collectives",
    "current_worker": "session.functions",
    "register_backend": "collectives",
    "register_function": "session.functions",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module 'meshloom.runtime' has no attribute {name!r}")
    return getattr(import_module(f"meshloom.runtime.{_LAZY[name]}"), name)
