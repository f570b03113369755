"""What lies where in a worker's arena, step by step."""

from dataclasses import replace

from meshloom.core import executable as ex
from meshloom.inspection.explain.facts import Arena, Lodger
from meshloom.inspection.report import Amounts


def arena_of(executable: ex.Executable, amounts: Amounts, workers: tuple[int, ...]) -> Arena:
    """For the one of these workers whose arena is largest."""
    sizes = amounts.on_each(executable.arena_bytes)
    worker = max(workers, key=sizes.__getitem__)
    lodgers: dict[int, Lodger] = {}
    clock = 0
    for step in executable.steps:
        if isinstance(step, ex.Launch):
            used = step.tensors if amounts.runs(step.kernel, worker) else ()
            label = " in ".join((step.kernel.name, *step.modules[-1:]))
        else:
            used, label = (step.source, step.target), f"{step.kind} over {step.axis}"
        held = [executable.owner(each) for each in used if executable.holds(worker, each)]
        if not held or (isinstance(step, ex.Launch) and len(held) < len(used)):
            continue
        for position in held:
            tensor = executable.tensors[position]
            if position in lodgers:
                own = lodgers[position]
                # Each launch of a call names all of its tensors, also one that overwrites another.
                older = (lodgers[n] for n in held[: held.index(position)] if n in lodgers)
                waits = any(
                    e.offset == own.offset and e.first < own.first for e in older if e.bytes
                )
                lodgers[position] = replace(own, first=clock if waits else own.first, last=clock)
            elif tensor.offset is not None:
                offset, size = (amounts.on_each(n)[worker] for n in (tensor.offset, tensor.nbytes))
                is_received = isinstance(step, ex.Collective)
                lodgers[position] = Lodger(clock, clock, offset, size, label, is_received)
        clock += 1
    return Arena(worker, sizes[worker], clock, tuple(filter(lambda x: x.bytes, lodgers.values())))
