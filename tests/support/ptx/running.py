"""Control flow. All threads that are at the same instruction run it together."""

import numpy as np

import ptx.arithmetic
import ptx.tensor_cores  # noqa: F401
from ptx.machine import INSTRUCTIONS, Fault, Machine, instruction, items

_THREADS_AT_ONCE = 1 << 14
_OF_A_WARP = {"shfl", "redux", "ldmatrix", "stmatrix", "movmatrix", "mma", "wgmma"}


def run(module, launch):
    """The last CTAs go first."""
    batch = max(_THREADS_AT_ONCE // module.threads, 1)
    with np.errstate(all="ignore"):
        for first in reversed(range(0, launch.ctas, batch)):
            machine = Machine(module, launch, range(first, min(first + batch, launch.ctas)))
            _run_function(machine, np.ones(machine.count, bool))


def _run_function(machine, threads):
    blocks, waiting = machine.function.blocks, {0: threads}
    while waiting:
        ready = (n for n in sorted(waiting) if _has_converged(machine, blocks[n], n, waiting))
        number = min(waiting) if len(waiting) == 1 else next(ready, min(waiting))
        threads, block = waiting.pop(number), blocks[number]
        everyone, leaving = None if threads.all() else threads, np.zeros_like(threads)
        for each in block.instructions:
            machine.mask = everyone
            if each.guard:
                chosen = (machine.get(each.guard[0], "pred") != each.guard[1]) & threads
                if not chosen.any():
                    continue
                machine.mask = None if chosen.all() else chosen
            if each.name[0] in ("bra", "ret"):
                leaving = threads if machine.mask is None else machine.mask
                continue
            try:
                INSTRUCTIONS[each.name[0]](machine, each.name, *each.operands)
            except Exception as error:
                raise Fault(f"{machine.function.name}: {error!r} in `{each.text}`") from error
        for successor, group in ((block.successor, leaving), (number + 1, threads & ~leaving)):
            if successor is not None and successor < len(blocks) and group.any():
                waiting[successor] = waiting.get(successor, False) | group


def _has_converged(machine, block, number, waiting):
    """Whether all the threads that the block's instructions work with have reached it."""
    names = {each.name[0] for each in block.instructions}
    size = machine.module.threads if "bar" in names else 32 if names & _OF_A_WARP else 1
    others = np.logical_or.reduce([group for n, group in waiting.items() if n != number])
    return not (waiting[number].reshape(-1, size).any(1) & others.reshape(-1, size).any(1)).any()


@instruction("call")
def _call(machine, name, results, callee, arguments):
    caller, registers, callee = (
        machine.function,
        machine.registers,
        machine.module.functions[callee],
    )
    threads = np.ones(machine.count, bool) if machine.mask is None else machine.mask

    def copy(source, names, target, others):
        for one, other in zip(names, others, strict=True):
            size = min(source.variables[one], target.variables[other])
            old, new = machine.places[source.name, one], machine.places[target.name, other]
            machine.local[threads, new : new + size] = machine.local[threads, old : old + size]

    copy(caller, items(arguments), callee, callee.parameters)
    machine.function, machine.registers = callee, {}
    _run_function(machine, threads)
    machine.function, machine.registers = caller, registers
    copy(callee, callee.results, caller, items(results))


@instruction("bar", "fence", "createpolicy", "griddepcontrol")
def _nothing(machine, name, *operands):
    """Threads run in lockstep, launches run in turn, and there is no cache."""
