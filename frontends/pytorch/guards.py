"""Telling the conditions on sizes that a model depends on from those of PyTorch's kernels.

While it traces, PyTorch asks whether sizes are 1 to find out whether a tensor is contiguous, and
records "not 1" as a guard. Meshloom has no strides, and such a guard would refuse a batch of one
for nothing. But the model's own `if n == 1` gives the very same guard, so its decisions are
recorded as it makes them.
"""

import inspect
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from unittest.mock import patch

import sympy  # type: ignore[import-untyped]
import torch
from torch.export import ExportedProgram
from torch.fx.experimental import _config as shape_config

from meshloom.core.errors import ModelError


@contextmanager
def any_sizes() -> Iterator[None]:
    """Stops tracing from taking each dynamic size for at least 2, which it does without a guard."""
    with shape_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        yield


@contextmanager
def recorded_decisions() -> Iterator[list[sympy.Basic]]:
    """Collects the conditions on which the model's Python code branches while it is traced."""
    decisions: list[sympy.Basic] = []

    def recording(name: str) -> AbstractContextManager[object]:
        decide = getattr(torch.SymBool, name)

        def record(condition: torch.SymBool) -> object:
            outcome = decide(condition)
            if _is_asked_by_model():
                decisions.append(condition.node.expr if outcome else ~condition.node.expr)
            return outcome

        return patch.object(torch.SymBool, name, record)

    with recording("__bool__"), recording("__int__"):
        yield decisions


def _is_asked_by_model() -> bool:
    """PyTorch's layers and functions count as part of the model, and the rest of it does not."""
    frames = traceback.walk_stack(inspect.currentframe())
    modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    # The truth of a `SymInt` is asked for by way of the module `torch` itself.
    asker = next(name for name in modules if name not in (__name__, "torch"))
    return not asker.startswith("torch.") or asker.startswith(("torch.nn.", "torch.functional"))


def _guards(program: ExportedProgram) -> list[sympy.Basic]:
    values = (node.meta.get("val") for node in program.graph.find_nodes(op="placeholder"))
    sizes: Iterator[object] = (
        n for value in values if isinstance(value, torch.Tensor) for n in value.shape
    )
    shape_env = next((n.node.shape_env for n in sizes if isinstance(n, torch.SymInt)), None)
    return [guard.expr for guard in shape_env.guards] if shape_env else []


def given_guards(program: ExportedProgram) -> list[sympy.Basic]:
    """The guards of a program that the user exported, any of which may be the model's decision."""
    guards = _guards(program)
    if program._guards_code and not guards:
        raise ModelError(
            f"the exported program assumes {program._guards_code[0]}, which cannot be read back "
            "from a saved program; compile the module, or the program as export returns it"
        )
    return guards


def shape_guards(program: ExportedProgram) -> list[sympy.Basic]:
    """The guards on which the shapes of ops' results may depend: all but those of the form `!=`."""
    return [g for g in _guards(program) if g.atoms(sympy.Rel) != g.atoms(sympy.Ne)]
