"""What is checked of a compiled program's placements: that they divide something, and fit."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace

from meshloom.core import executable as ex
from meshloom.core.memory import over_limit
from meshloom.core.mesh import STAGE_AXIS
from meshloom.core.placement import R
from meshloom.core.sizes import Expr
from meshloom.runtime.session.capacity import Footprint, footprints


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


def fullest_worker(executable: ex.Executable, sizes: Mapping[Expr, int]) -> Footprint:
    """A symbol that is not in `sizes` counts as 1."""
    return max(footprints(executable, dict.fromkeys(executable.symbols, 1) | {**sizes}), key=sum)


def check_memory(held: Footprint, limit: int, is_planned: bool = False) -> None:
    if sum(held) <= limit:
        return
    parts = "weights, state and arena"
    if is_planned:
        remedy = "use more workers, a lower precision, smaller inputs or fewer fixed placements"
        raise over_limit(sum(held), limit, "in the tightest plan that was found", parts, remedy)
    remedy = 'shard more of it, or leave that to "auto"'
    raise over_limit(sum(held), limit, "as it is placed", parts, remedy)
