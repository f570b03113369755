"""What is checked of a compiled program's placements: that they divide something, and fit."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

from meshloom.core import executable as ex
from meshloom.core.memory import over_limit
from meshloom.core.mesh import STAGE_AXIS
from meshloom.core.placement import R
from meshloom.runtime.session.capacity import footprints


def ports_by_role(executable: ex.Executable) -> dict[str, Sequence[ex.Port]]:
    """Each tensor that the user knows by name. A weight comes once for each stage that holds it."""
    outputs = executable.outputs
    if len(outputs) == 1:
        outputs = (replace(outputs[0], name="output"),)
    reads = ((read, w.tensor) for w in executable.weights for read in ex.reads(w.recipe))
    weights = [ex.Port(read.name, read.layout, tensor) for read, tensor in reads]
    inputs, states = executable.inputs, executable.states
    return {"input": inputs, "state": states, "output": outputs, "weight": weights}


def named_ports(executable: ex.Executable) -> list[ex.Port]:
    return [port for ports in ports_by_role(executable).values() for port in ports]


def warn_if_redundant(executable: ex.Executable) -> None:
    """If several workers each hold and compute everything that their stage does."""
    whole = all(entry == R for port in named_ports(executable) for entry in port.layout.placement)
    axes = {step.axis for step in executable.steps if isinstance(step, ex.Collective)}
    alone = axes <= ({STAGE_AXIS} if executable.is_pipeline else set())
    if len(executable.stages[0]) > 1 and whole and alone:
        warnings.warn("nothing is sharded, so every worker computes everything", stacklevel=4)


def check_memory(executable: ex.Executable, limit: int) -> None:
    held = footprints(executable, dict.fromkeys(executable.symbols, 1))
    needed = max(each.weights + each.state for each in held)
    if needed > limit:
        raise over_limit(
            needed, limit, "as it is placed", 'shard more of it, or leave that to "auto"'
        )
